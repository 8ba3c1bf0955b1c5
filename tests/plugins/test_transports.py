"""Each test runs on httpx and httpx2, with the async transport on two backends and the blocking."""

import gc
import gzip
import importlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import anthropic
import anyio
import httpx
import httpx2
import openai
import pytest
from anyio.from_thread import start_blocking_portal
from hard_server import completion
from helpers import idle
from loopback import serve
from redis_servers import free_port, wait_for
from sweep import WAYS, cancel_after, sweep

import runpool.httpx
import runpool.httpx2
from runpool import Adaptive, Breaker, Limiter, Rate, Rejected, Retry, for_each, sync
from runpool._base.replies.reading import LONGEST_BODY
from runpool.redis import RedisLimiter, StoreUnavailable

pytestmark = pytest.mark.turns("package")

QUICK = Retry(3, backoff=0)


class Face:
    """Drives either kind of client from a blocking test."""

    def __init__(self, package, portal):
        self.httpx, self.portal = importlib.import_module(package), portal
        self.ours, self.events = importlib.import_module(f"runpool.{package}"), []

    def call(self, owner, method, *args, **kwargs):
        if self.portal is None:
            return getattr(owner, method)(*args, **kwargs)
        method = f"a{method}" if method in ("close", "read") else method
        return self.portal.call(partial(getattr(owner, method), *args, **kwargs))

    def open(self, limits=(), **options):
        blocking = self.portal is None
        self.limit = (sync.Limiter if blocking else Limiter)(**dict(limits))
        self.limit.subscribe(self.events.append)
        transport = (self.ours.Transport if blocking else self.ours.AsyncTransport)(
            self.limit, **options
        )
        kind = self.httpx.Client if blocking else self.httpx.AsyncClient
        self.client = kind(transport=transport, follow_redirects=True)

    def request(self, method, url, *, stream=False, **options):
        request = self.client.build_request(method, url, **options)
        return self.call(self.client, "send", request, stream=stream)

    def body(self):
        async def chunks():
            yield b"once"

        return iter([b"once"]) if self.portal is None else chunks()

    def told(self, *kinds):
        return [event for event in self.events if event.kind in kinds]


@pytest.fixture(params=["httpx", "httpx2"])
def package(request):
    return request.param


@pytest.fixture(params=["blocking", "asyncio", "trio"])
def face(request, package):
    with start_blocking_portal(request.param.replace("blocking", "asyncio")) as portal:
        yield (face := Face(package, None if request.param == "blocking" else portal))
        face.call(face.client, "close")
        assert idle(face.limit)
        assert len(face.told("started")) == len(
            face.told("retrying", "succeeded", "failed", "cancelled")
        )


@contextmanager
def answering(*replies):
    """A server that gives these statuses and headers in turn, and then 200."""

    def respond(path, body=None):
        seen.append((time.monotonic(), path, body))
        status, headers = replies[len(seen) - 1] if len(seen) <= len(replies) else (200, {})
        return status, f"reply {len(seen)}", headers

    seen = []
    with serve(respond) as server:
        yield server.url, seen


def test_each_request_on_the_wire_is_a_job_keyed_by_host_and_port(face):
    face.open({"concurrency": 1, "per_key": 1})
    with answering((302, {"Location": "/there"}), (404, {})) as (url, seen):
        assert face.request("GET", url).status_code == 404
    assert [event.key for event in face.told("succeeded")] == [url.removeprefix("http://")] * len(
        seen
    )
    assert len(seen) == 2


def test_options_may_be_functions_of_the_request(face):
    tokens = {"cost": lambda request: {"tokens": len(request.content)}}
    face.open(
        {"rate": Rate(9, per=99, unit="tokens"), "max_wait": 0}, key=lambda r: r.method, **tokens
    )
    with answering() as (url, seen):
        face.request("POST", url, content=b"12345")
        with pytest.raises(Rejected):
            face.request("POST", url, content=b"12345")
    assert (len(seen), face.told("started")[0].key) == (1, "POST")


@pytest.mark.parametrize("ending", ["read", "close", "drop"])
def test_a_streamed_response_holds_its_slot_until_it_is_closed(face, ending):
    face.open(transport=None)
    with answering() as (url, _):
        response = face.request("GET", url, stream=True)
        assert face.limit.active_count == 1
        if ending == "drop":
            del response
            gc.collect()
            wait_for(lambda: not face.limit.active_count)
        else:
            face.call(response, ending)
            assert face.limit.active_count == 0
            face.call(response, "close")
    assert len(face.told("succeeded")) == 1


@pytest.mark.parametrize("status", [200, 429, 503])
def test_a_response_that_fails_midway_gives_its_slot_back_once(face, status):
    def cut_short():
        with listener.accept()[0] as connection:
            connection.recv(9999)
            connection.sendall(b"HTTP/1.1 %d X\r\nContent-Length: 99\r\n\r\nhalf" % status)

    face.open({"breaker": Breaker((), failures=1)})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=cut_short).start()
        with pytest.raises(face.httpx.RemoteProtocolError):
            face.request("GET", f"http://127.0.0.1:{listener.getsockname()[1]}")
    (failed,) = face.told("failed")
    assert isinstance(failed.error, runpool.RetryAfter) == (status == 429)
    assert len(face.told("breaker_opened")) == (status != 429)


def test_a_dropped_response_frees_its_slot_though_nothing_else_runs_the_collector(
    face, monkeypatch
):
    monkeypatch.setattr("runpool._http.dropped._TICK", 0.02)
    face.open({"concurrency": 1})
    gc.disable()
    try:
        with answering() as (url, seen):
            for _ in range(2):
                cycle = [face.request("GET", url, stream=True)]
                cycle.append(cycle)
                del cycle
            face.request("GET", url)
    finally:
        gc.enable()
    assert len(seen) == 3


def test_a_mocks_response_which_arrives_closed(face):
    face.open(transport=face.httpx.MockTransport(lambda _: face.httpx.Response(200, text="mock")))
    assert face.request("GET", "https://example.invalid").text == "mock"
    assert face.told("succeeded")[0].key == "example.invalid:443"


@pytest.mark.parametrize("status", [429, 503])
def test_a_named_time_pauses_the_host_even_without_retry(face, status):
    face.open()
    with answering((status, {"retry-after-ms": 200})) as (url, seen):
        response = face.request("GET", url)
        assert (response.status_code, response.text) == (status, "reply 1")
        face.request("GET", url)
    assert seen[1][0] - seen[0][0] >= 0.2


@pytest.mark.parametrize(
    ("method", "status", "sent"),
    [("POST", 429, 3), ("GET", 502, 3), ("PUT", 504, 3), ("POST", 503, 1), ("GET", 501, 1)],
)
def test_what_is_sent_again_and_the_last_response_is_returned(face, method, status, sent):
    face.open(retry=QUICK)
    with answering(*[(status, {"Retry-After": 0})] * 9) as (url, seen):
        response = face.request(method, url, content=None if method == "GET" else b"body")
    assert (response.status_code, response.text, len(seen)) == (status, f"reply {sent}", sent)
    assert len({body for _, _, body in seen}) == 1


def test_a_body_that_cannot_be_replayed_is_sent_once(face):
    face.open(retry=QUICK)
    with answering((429, {"Retry-After": 0})) as (url, _):
        response = face.request("PUT", url, content=face.body(), headers={"Content-Length": "4"})
    assert response.status_code == 429


def test_a_failed_connect_is_retried_and_raised_as_itself(face):
    face.open(retry=QUICK)
    with pytest.raises(face.httpx.ConnectError):
        face.request("POST", f"http://127.0.0.1:{free_port()}", content=b"body")
    with pytest.raises(face.httpx.UnsupportedProtocol):
        face.request("GET", "gopher://127.0.0.1")
    assert len(face.told("started")) == 3 + 1


def test_overload_tells_a_breaker_whatever_its_on(face):
    face.open({"breaker": Breaker(KeyError, failures=2, give_up=0)}, retry=QUICK)
    with answering(*[(502, {})] * 9) as (url, seen):
        assert face.request("GET", url).text == "reply 2"
        with pytest.raises(Rejected):
            face.request("GET", url)
    assert len(seen) == 2


def test_overload_tells_an_adaptive_and_other_errors_do_not(face):
    face.open({"concurrency": Adaptive(), "max_wait": 0})
    with answering(*[(404, {})] * 11, *[(504, {})] * 11) as (url, seen), pytest.raises(Rejected):
        for _ in range(22):  # until it makes one wait
            face.request("GET", url)
    assert len(seen) > 11


def streaming(face, status, chunks, headers=()):
    """An inner transport whose responses come in these chunks, and a list of those still open."""

    class Stream(face.httpx.SyncByteStream, face.httpx.AsyncByteStream):
        def __iter__(self):
            return chunks()

        async def __aiter__(self):
            for chunk in chunks():
                yield chunk

        def close(self):
            unclosed.discard(self)

        async def aclose(self):
            self.close()

    def respond(request):
        unclosed.add(stream := Stream())
        return face.httpx.Response(status, headers=headers, stream=stream)

    unclosed = set()
    return face.httpx.MockTransport(respond), unclosed


@pytest.mark.parametrize(("size", "pause"), [(40_000, 0), (1, 0.13)], ids=["large", "dripping"])
def test_only_the_start_of_an_errors_body_is_read_ahead(face, size, pause):
    def chunks():
        for _ in range(4):
            time.sleep(pause)
            read.append(b"x" * size)
            yield read[-1]

    read, (inner, unclosed) = [], streaming(face, 503, chunks)
    face.open(transport=inner, retry=Retry(2, backoff=0))
    response = face.request("GET", "http://example.invalid", stream=True)
    assert len(read) <= 2 * 2 and len(unclosed) == 1
    assert face.call(response, "read") == b"x" * 4 * size and not unclosed


@pytest.mark.parametrize("layers", [1, 2])
def test_a_compressed_body_is_read_but_not_a_bomb(face, layers):
    body = b'{"code": "insufficient_quota"}' + bytes(20_000_000)
    for _ in range(layers):
        body = gzip.compress(body)
    encoding = {"Content-Encoding": ", ".join(["gzip"] * layers)}
    face.open(transport=streaming(face, 429, lambda: iter([body]), encoding)[0])
    tracemalloc.start()
    try:
        face.call(face.request("GET", "http://example.invalid", stream=True), "close")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert ("insufficient_quota" in str(face.told("failed")[0].error)) == (layers == 1)


def test_the_servers_words_are_short_on_one_line_and_hold_no_credential(face):
    words = "Key sk-12345678 is\nover its quota, see https://x.invalid/a?sig=77 " + "and " * 999
    face.open({"breaker": Breaker(failures=1, give_up=0)})
    with serve(lambda _: (529, words, {})) as server:
        face.request("GET", server.url + "?q=88", headers={"Authorization": "Bearer sk-12345678"})
        with pytest.raises(Rejected, match=r"529 Key \*+ is over its quota") as raised:
            face.request("GET", server.url)
    assert len(str(raised.value)) < 500 and not re.search("sig=|q=88", str(raised.value))


def test_an_auth_may_renew_its_token_through_the_same_client(face):
    class Renewing(face.httpx.Auth):
        def sync_auth_flow(self, request):
            yield request
            face.client.get(url)
            yield request

        async def async_auth_flow(self, request):
            yield request
            await face.client.get(url)
            yield request

    face.open({"concurrency": 1, "max_wait": 5})
    with answering((401, {})) as (url, _):
        assert face.call(face.client, "get", url, auth=Renewing()).text == "reply 3"


def test_a_check_can_veto_a_resend_or_ask_for_one(face):
    def check(response):
        if response.status_code == 429:
            raise LookupError(response.text)
        if "X-Busy" in response.headers:
            raise runpool.RetryAfter(0)

    face.open(retry=QUICK, check=check)
    with answering((200, {"X-Busy": 1}), (200, {}), (429, {})) as (url, seen):
        assert face.request("POST", url, content=b"body").text == "reply 2"
        with pytest.raises(LookupError, match="reply 3"):
            face.request("GET", url)
    assert len(seen) == 3


async def test_an_async_check_may_read_the_body(two_backends):
    async def check(response):
        if await response.aread() == b"reply 1":
            raise runpool.RetryAfter(0)

    transport = runpool.httpx.AsyncTransport(limit := Limiter(1), retry=QUICK, check=check)
    with answering() as (url, _):
        async with httpx.AsyncClient(transport=transport) as client:
            assert (await client.get(url)).text == "reply 2" and idle(limit)


async def test_the_default_transport_has_no_cap_of_its_own(two_backends, package):
    barrier = threading.Barrier(120, timeout=60)
    transport = importlib.import_module(f"runpool.{package}").AsyncTransport(Limiter())
    with serve(lambda path: (200, str(barrier.wait()), {})) as server:
        async with importlib.import_module(package).AsyncClient(
            transport=transport, timeout=60
        ) as client:
            await for_each(client.get, [server.url] * 120, concurrency=120)
    assert server.most_at_once == 120


@pytest.mark.parametrize("chunk", [b"chunk", bytes(LONGEST_BODY)], ids=["small", "large"])
@pytest.mark.parametrize(("backend", "way"), WAYS)
def test_cancelled_at_any_step_it_gives_back_its_slot_and_connections(backend, way, chunk):
    class Slow(httpx.AsyncByteStream):
        is_closing = is_released = False

        async def __aiter__(self):
            for _ in range(2):
                await anyio.lowlevel.checkpoint()
                yield chunk

        async def aclose(self):
            if not self.is_closing:  # as in httpcore, only the first call does anything
                self.is_closing = True
                await anyio.lowlevel.checkpoint()
                self.is_released = True

    async def trial(steps):
        async def respond(request):
            await anyio.lowlevel.checkpoint()
            bodies[status := next(statuses)] = Slow()
            return httpx.Response(status, stream=bodies[status])

        async def scenario():
            await client.get("http://example.invalid")

        limit, statuses, kinds, bodies = Limiter(1), iter([429, 502, 200]), [], {}
        limit.subscribe(lambda event: kinds.append(event.kind))
        transport = runpool.httpx.AsyncTransport(limit, httpx.MockTransport(respond), QUICK)
        client = httpx.AsyncClient(transport=transport)
        finished = await cancel_after(steps, way, scenario)
        endings = sum(kind in ("succeeded", "failed", "cancelled") for kind in kinds)
        assert idle(limit) and endings == kinds.count("queued")
        bodies.pop(200, None)  # that one is the client's to close
        assert [status for status, body in bodies.items() if not body.is_released] == []
        return finished

    sweep(backend, trial)


async def test_an_error_in_closing_a_reply_reaches_the_caller_as_itself(clock):
    class Stuck(httpx.ByteStream):
        async def aclose(self):
            raise httpx.CloseError("stuck")

    inner = httpx.MockTransport(lambda request: httpx.Response(502, stream=Stuck(b"")))
    transport = runpool.httpx.AsyncTransport(limit := Limiter(1), inner)
    with pytest.raises(httpx.CloseError, match="stuck"):
        await httpx.AsyncClient(transport=transport).get("http://example.invalid")
    assert idle(limit)


MESSAGE = json.dumps({"type": "message", "role": "assistant", "content": [], "usage": {}})


@pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
@pytest.mark.parametrize("blocking", [False, True])
def test_an_sdks_own_retries_go_through_the_limiter(sdk, blocking):
    def respond(path, body):
        with lock:
            is_first = body not in seen
            seen.append(body)
            status = (500, 429, 200)[len(seen) % 3] if is_first else 200
        time.sleep(0.005)
        text = completion("hello") if sdk is openai else MESSAGE
        return status, text, {"retry-after-ms": 10, "Content-Type": "application/json"}

    def ask(n):
        create = client.chat.completions.create if sdk is openai else client.messages.create
        return create(model="echo", max_tokens=9, messages=[{"role": "user", "content": str(n)}])

    async def main():
        async with client:
            await for_each(ask, range(30))

    seen, lock, kinds = [], threading.Lock(), []
    limit = (sync.Limiter if blocking else Limiter)(3)
    limit.subscribe(lambda event: kinds.append(event.kind))
    kind = getattr(sdk, "Async" * (not blocking) + ("OpenAI" if sdk is openai else "Anthropic"))
    with serve(respond) as server:
        if blocking:
            http = httpx2.Client(transport=runpool.httpx2.Transport(limit))
            with kind(api_key="none", base_url=server.url, http_client=http) as client:
                sync.for_each(ask, range(30))
        else:
            http = httpx2.AsyncClient(transport=runpool.httpx2.AsyncTransport(limit))
            client = kind(api_key="none", base_url=server.url, http_client=http)
            anyio.run(main)
    assert kinds.count("started") == len(seen) > 30 and server.most_at_once <= 3 and idle(limit)


async def test_on_a_redis_limiter_until_its_block_ends(two_backends, redis, server):
    async with RedisLimiter.connect(redis.url, name="t", per_key=1) as limit:
        client = httpx.AsyncClient(transport=runpool.httpx.AsyncTransport(limit))
        await for_each(client.get, [server.url] * 9)
    assert server.most_at_once == 1
    await client.aclose()
    async with httpx.AsyncClient(transport=runpool.httpx.AsyncTransport(limit)) as client:
        with pytest.raises(StoreUnavailable, match="Use it only inside that"):
            await client.get(server.url)


def test_misuse_says_what_to_do():
    for make, words in [
        (lambda: runpool.httpx.AsyncTransport(sync.Limiter()), "use Transport and a Client"),
        (lambda: runpool.httpx.Transport(Limiter()), "use AsyncTransport and an AsyncClient"),
        (lambda: runpool.httpx.AsyncTransport(8), r"must be a runpool\.Limiter"),
        (lambda: runpool.httpx2.AsyncTransport(Limiter(), httpx.AsyncHTTPTransport()), "httpx2"),
        (lambda: runpool.httpx.AsyncTransport(Limiter(), httpx.HTTPTransport()), "AsyncHTTP"),
        (lambda: runpool.httpx.AsyncTransport(Limiter(), retry=3), "must be a Retry"),
        (lambda: runpool.httpx.AsyncTransport(Limiter(), check=3), "check must be"),
        (lambda: runpool.httpx.Transport(sync.Limiter(), check=anyio.sleep), "check must be"),
    ]:
        with pytest.raises(TypeError, match=words):
            make()


@pytest.mark.parametrize(
    ("extra", "needs"), [("httpx", "httpx"), ("httpx2", "httpx2"), ("otel", "opentelemetry")]
)
def test_a_missing_extra_is_named(extra, needs):
    code = f"import sys; sys.modules[{needs!r}] = None; import runpool, runpool.{extra}"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"install runpool's '{extra}' extra" in errors


def test_the_manuals_job_for_aiohttp():
    async def main():
        async with aiohttp.ClientSession() as names["session"]:
            return await runpool.map_concurrent(names["fetch"], [url], concurrency=1, retry=Retry())

    page = (Path(__file__).parents[2] / "docs" / "replies.md").read_text("utf-8")
    (recipe,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    names = {"runpool": runpool}
    exec(recipe, names)
    with answering((429, {"Retry-After": 0})) as (url, _):
        assert anyio.run(main) == [b"reply 2"]
