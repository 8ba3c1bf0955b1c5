"""A transport leaves its slot for the next request, and keeps it from nobody else."""

import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from helpers import idle

from runpool import Adaptive, Limiter, Rate, Rejected, Retry, sync
from runpool._run import shelf
from runpool.httpx import AsyncTransport, Transport


class Stream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, torn=False):
        self.torn = torn

    def __iter__(self):
        if self.torn:
            raise httpx.ReadError("torn")
        yield b"reply"

    async def __aiter__(self):
        for chunk in self:
            yield chunk


def respond(request):
    path = request.url.path
    if path == "/unreachable":
        raise httpx.ConnectError("unreachable")
    status = 429 if path == "/refused" else 200
    return httpx.Response(status, headers={"Retry-After": "999"}, stream=Stream(path == "/torn"))


SERVER = httpx.MockTransport(respond)


def get(host="a", path=""):
    return httpx.Request("GET", f"http://{host}/{path}")


def history(seed, portal, listened_to):
    """What a user sees of some random steps. A limiter with a subscriber shelves nothing."""

    def call(fn, *args):
        try:
            return fn(*args) if portal is None else portal.call(fn, *args)
        except (Rejected, httpx.TransportError) as error:
            return type(error)

    def send(path=""):
        transport = rng.choice([first] * 9 + [heavy])
        method = transport.handle_request if portal is None else transport.handle_async_request
        response = call(method, get(rng.choice("aaaaab"), path))
        if isinstance(response, type):
            return response
        held.append(response)
        return response.status_code

    def end(method):
        if held:
            response = held.pop(rng.randrange(len(held)))
            return call(getattr(response, method if portal is None else f"a{method}"))

    def change(name, *values):
        call(setattr, limit, name, rng.choice(values))

    def other_job():
        return call(partial(limit.run, int if portal is None else anyio.lowlevel.checkpoint, key=1))

    def resume():
        for key in (None, "a:80", "b:80"):
            call(partial(limit.resume, key=key))

    rng, held, seen, shelved = random.Random(seed), [], [], 0
    limit = (sync.Limiter if portal is None else Limiter)(3, max_wait=0)
    if listened_to:
        limit.subscribe(lambda _: None)
    kind = Transport if portal is None else AsyncTransport
    first, heavy = kind(limit, SERVER), kind(limit, SERVER, weight=2)
    steps = [
        *[send, partial(end, "read"), partial(end, "close")] * 9,
        *[partial(send, path) for path in ("torn", "unreachable", "refused")],
        partial(change, "concurrency", 2, 3, 5),
        partial(change, "per_key", None, 1, 2),
        partial(change, "rate", None, None, None, Rate(10**6)),
        lambda: call(partial(limit.pause, key=rng.choice([None, "a:80"]))),
        *[other_job, resume, resume, resume],
    ]
    for _ in range(300):
        seen.append((rng.choice(steps)(), limit.active_count, call(limit.statistics)))
        shelved += bool((limit._inner if portal is None else limit)._scheduler.shelved)
    while held:
        end("close")
    assert idle(limit) and bool(shelved) != listened_to
    return seen


@pytest.mark.parametrize("backend", ["blocking", "asyncio", "trio"])
@pytest.mark.parametrize("seed", range(8))
def test_it_behaves_as_a_limiter_that_shelves_nothing(backend, seed):
    with start_blocking_portal(backend.replace("blocking", "asyncio")) as portal:
        portal = None if backend == "blocking" else portal
        assert history(seed, portal, False) == history(seed, portal, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda limit: limit.pause(),
        lambda limit: limit.pause(key="a:80"),
        lambda limit: setattr(limit, "concurrency", 1),
        lambda limit: setattr(limit, "per_key", 1),
        lambda limit: setattr(limit, "rate", Rate(1, per=99)),
        lambda limit: setattr(limit, "per_key_rate", Rate(1, per=99)),
    ],
)
def test_a_limit_that_is_set_during_a_request_holds_for_the_next(change):
    limit = sync.Limiter(2, max_wait=0)
    transport = Transport(limit, SERVER)
    first, second = transport.handle_request(get()), transport.handle_request(get())
    change(limit)
    first.close()
    with pytest.raises(Rejected):
        transport.handle_request(get())
    second.close()


def test_a_thread_that_takes_a_shelved_job_needs_nothing_of_the_loop():
    limit, go_on = sync.Limiter(1), threading.Event()
    client = httpx.Client(transport=Transport(limit, SERVER))
    client.send(get())
    sync._loop.this_process().loop.post(go_on.wait, 20)
    try:
        with ThreadPoolExecutor(1) as threads:
            threads.submit(lambda: [client.send(get()) for _ in range(9)]).result(10)
    finally:
        go_on.set()
    assert limit.statistics().succeeded == 10


@pytest.mark.parametrize("cap", [1, 3, 9])
def test_threads_keep_to_the_cap_and_each_success_is_counted(cap):
    def work(seed):
        rng = random.Random(seed)
        for _ in range(1500):
            block = limit.slot() if rng.random() < 0.01 else client.stream("GET", "http://a")
            with block:
                inside.append(seed)
                counts.add(len(inside))
                inside.remove(seed)

    limit, inside, counts, interval = sync.Limiter(cap), [], set(), sys.getswitchinterval()
    client = httpx.Client(transport=Transport(limit, SERVER))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4), timeout=100))
    finally:
        sys.setswitchinterval(interval)
    assert max(counts) <= cap and limit.statistics().succeeded == 6000 and idle(limit)


def test_a_caller_that_comes_just_as_a_job_is_shelved_gets_its_slot(monkeypatch):
    def allowed_until_now(*arguments):
        allowed = is_allowed(*arguments)
        waiters.append(threads.submit(limit.run, int))
        while not limit.pending_count:
            pass
        return allowed

    limit, waiters, is_allowed = sync.Limiter(1), [], shelf._is_allowed
    response = Transport(limit, SERVER).handle_request(get())
    monkeypatch.setattr(shelf, "_is_allowed", allowed_until_now)
    with ThreadPoolExecutor(1) as threads:
        response.close()
        try:
            assert waiters[0].result(10) == 0
        finally:
            limit.clear_queue()


def test_a_reader_whose_response_was_closed_does_not_end_the_next_request():
    limit = sync.Limiter(1)
    transport = Transport(limit, SERVER)
    first = transport.handle_request(get(path="torn"))
    first.close()
    second = transport.handle_request(get())
    with pytest.raises(httpx.ReadError):
        list(first.stream)
    first.stream.close()
    assert limit.active_count == 1
    second.close()
    assert limit.statistics().succeeded == 2 and idle(limit)


def test_the_limiter_moves_on_to_another_loop():
    limit = Limiter(1)
    client = httpx.AsyncClient(transport=AsyncTransport(limit, SERVER))
    for n, backend in enumerate(["asyncio", "trio", "trio", "asyncio"], 1):
        anyio.run(client.send, get(), backend=backend)
        assert limit.statistics().succeeded == n and idle(limit)
    limit.concurrency = Adaptive()
    assert limit.statistics().succeeded == 4 and idle(limit)


async def test_a_later_subscriber_hears_nothing_of_it(clock):
    limit, kinds = Limiter(1), []
    client = httpx.AsyncClient(transport=AsyncTransport(limit, SERVER))
    await client.send(get())
    limit.subscribe(lambda event: kinds.append(event.kind))
    await client.send(get())
    assert kinds == ["queued", "started", "empty", "succeeded", "idle"]


@pytest.mark.parametrize("listened_to", [False, True])
@pytest.mark.parametrize(("key", "status"), [(None, 200), ("forgotten when idle", 429)])
async def test_whether_an_earlier_success_excuses_a_refusal(clock, key, status, listened_to):
    def rations(request):
        return httpx.Response(next(statuses), headers={"Retry-After": "1"}, stream=Stream())

    limit, statuses = Limiter(1), iter([200, 429, 200])
    if listened_to:
        limit.subscribe(lambda _: None)
    transport = AsyncTransport(limit, httpx.MockTransport(rations), Retry(1), key=key)
    client = httpx.AsyncClient(transport=transport)
    assert [(await client.send(get())).status_code for _ in range(2)] == [200, status]


def test_it_keeps_neither_the_request_nor_the_limiter_alive():
    limit, request = sync.Limiter(1), get()
    Transport(limit, SERVER).handle_request(request).close()
    references = weakref.ref(request), weakref.ref(limit._inner._scheduler)
    del request
    sync.Limiter().run(int)  # the loop has finished with it
    gc.collect()
    assert references[0]() is None
    del limit
    gc.collect()
    assert references[1]() is None


async def test_a_cancelled_task_sends_nothing_even_to_a_transport_that_never_waits(clock):
    limit, sent = Limiter(1), []
    server = httpx.MockTransport(lambda request: sent.append(request) or respond(request))
    client = httpx.AsyncClient(transport=AsyncTransport(limit, server))
    await client.send(get())
    with anyio.CancelScope() as scope:
        scope.cancel()
        await client.send(get())
    assert scope.cancelled_caught and len(sent) == 1
    assert limit.statistics().cancelled == 1 and idle(limit)


@pytest.mark.parametrize(("option", "value"), [("per_key", 1), ("per_key_rate", Rate(1, per=99))])
def test_a_function_of_the_key_is_asked_again_once_the_key_was_idle(option, value):
    table = {}
    limit = sync.Limiter(max_wait=0, **{option: table.get})
    transport = Transport(limit, SERVER)
    transport.handle_request(get()).close()
    table["a:80"] = value
    response = transport.handle_request(get())
    with pytest.raises(Rejected):
        transport.handle_request(get())
    response.close()


def test_a_subscriber_that_comes_during_a_request_hears_when_all_is_idle():
    limit, kinds = sync.Limiter(2), []
    transport = Transport(limit, SERVER)
    first, second = transport.handle_request(get()), transport.handle_request(get())
    first.close()
    limit.subscribe(lambda event: kinds.append(event.kind))
    second.close()
    assert kinds == ["succeeded", "idle"]


async def test_a_transport_need_not_be_hashable_and_is_not_kept_alive(clock):
    class Unhashable(AsyncTransport):
        __hash__ = None

    limit = Limiter(1)
    reference = weakref.ref(transport := Unhashable(limit, SERVER))
    with pytest.raises(httpx.ConnectError):
        await transport.handle_async_request(get(path="unreachable"))
    await (await transport.handle_async_request(get())).aclose()
    del transport
    gc.collect()
    assert reference() is None and idle(limit)
