"""`Stop`: what is in flight is finished and kept, and nothing else starts."""

import gc
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import anyio
import pytest
from batch_calls import Calls
from helpers import echo, idle
from loopback import serve
from loops import now
from process_helpers import UNDER_WINE, signal_myself
from sweep import WAYS, cancel_after, sweep

from runpool import (
    Aborted,
    Checkpoint,
    Limiter,
    Rate,
    Retry,
    Stop,
    batched,
    for_each,
    map_concurrent,
    map_settled,
    stream_settled,
    sync,
)


class Paid:
    def __init__(self, seconds=10):
        self.seconds, self.begun, self.done = seconds, [], []

    async def call(self, item):
        self.begun.append(item)
        await anyio.sleep(self.seconds)
        self.done.append(item)
        return item


async def stopped(call, *requests):
    """Give the `Aborted` or the result of `call(stop)`. Each request is a time and a grace."""

    async def request(when, grace):
        await anyio.sleep(when)
        stop.request(grace)

    stop = Stop()
    async with anyio.create_task_group() as tasks:
        for each in requests:
            tasks.start_soon(request, *each)
        try:
            return await call(stop)
        except Aborted as error:
            return error
        finally:
            tasks.cancel_scope.cancel()


async def generate(items):
    for item in items:
        yield item


@pytest.mark.parametrize("kind", [list, iter, generate])
@pytest.mark.parametrize("door", [map_concurrent, map_settled])
async def test_running_jobs_finish_and_no_other_starts(clock, door, kind):
    paid = Paid()
    call = lambda stop: door(paid.call, kind(range(99)), concurrency=3, stop=stop)  # noqa: E731
    error = await stopped(call, (15, None))
    assert "asked to stop" in str(error) and now() == 20
    assert sorted(error.finished) == sorted(paid.begun) == sorted(paid.done) == list(range(6))


@pytest.mark.parametrize("items", [range(6), set(range(6)), dict.fromkeys(range(6)).keys()])
async def test_nothing_is_raised_if_nothing_was_left_undone(clock, items):
    call = lambda stop: map_concurrent(Paid().call, items, concurrency=3, stop=stop)  # noqa: E731
    assert await stopped(call, (15, None)) == list(range(6))


@pytest.mark.parametrize(
    ("requests", "ends"),
    [([(5, 0)], 5), ([(5, 2)], 7), ([(5, 50), (6, 1)], 7), ([(5, 1), (5.5, 50)], 6)],
)
async def test_the_rest_are_cancelled_after_the_shortest_grace(clock, requests, ends):
    paid = Paid(100)
    error = await stopped(lambda stop: for_each(paid.call, range(3), stop=stop), *requests)
    assert (type(error), paid.done, now()) == (Aborted, [], pytest.approx(ends, abs=0.01))


@pytest.mark.parametrize("kind", [list, generate])
async def test_a_call_that_begins_afterwards_starts_nothing(clock, kind):
    stop, paid = Stop(), Paid()
    assert not stop.requested
    stop.request()
    with pytest.raises(Aborted):
        await map_settled(paid.call, kind(range(3)), stop=stop)
    assert (stop.requested, paid.begun, await map_settled(echo, [], stop=stop)) == (True, [], [])


async def test_a_job_may_ask_for_it_though_no_job_ever_waits(clock):
    async def job(item):
        begun.append(item)
        if item == 5:
            stop.request()

    stop, begun = Stop(), []
    with pytest.raises(Aborted):
        await for_each(job, range(1000), stop=stop)
    assert begun == list(range(6))


async def test_a_job_that_would_be_retried_is_left_undone_and_harms_no_other(clock):
    async def job(item):
        await anyio.sleep(5 + 5 * item)
        if item == 0:
            raise ConnectionError

    retry = Retry(backoff=0)
    error = await stopped(
        lambda stop: map_concurrent(job, [0, 1], retry=retry, stop=stop), (1, None)
    )
    assert (list(error.finished), now()) == ([1], 10)


async def test_a_stream_yields_what_was_in_flight_and_then_raises(clock):
    async def call(stop):
        async with stream_settled(Paid().call, range(99), concurrency=2, stop=stop) as results:
            async for each in results:
                seen.append(each.value)

    seen = []
    assert (type(await stopped(call, (15, None))), seen) == (Aborted, [0, 1, 2, 3])


async def test_a_stream_that_is_left_just_after_the_request_raises_too(clock):
    stop = Stop()
    with pytest.raises(Aborted, match="asked to stop"):
        async with stream_settled(Paid().call, range(99), stop=stop) as results:
            await anext(results)
            stop.request()


def test_and_so_does_a_blocking_one():
    stop = Stop()
    with pytest.raises(Aborted), sync.stream_settled(abs, range(999), stop=stop) as results:
        next(results)
        stop.request()


@pytest.mark.parametrize("retry", [None, Retry()])
@pytest.mark.parametrize("door", [map_concurrent, map_settled])
async def test_a_job_whose_own_map_is_stopped_is_left_undone(clock, door, retry, tmp_path):
    async def call(stop):
        async def job(seconds):
            paid = quick if seconds == 10 else slow
            return await map_concurrent(paid.call, range(30 // seconds), concurrency=1, stop=stop)

        return await door(job, [10, 30], stop=stop, retry=retry, checkpoint=kept)

    quick, slow, kept = Paid(10), Paid(30), Checkpoint(tmp_path / "run.db", version=1)
    error = await stopped(call, (5, None))
    assert (list(error.finished), quick.done, slow.done, now()) == ([1], [0], [0], 30)
    assert not list(kept.failures())


async def test_a_map_inside_a_running_job_finishes_unless_it_has_the_stop_too(clock):
    async def job(_):
        return await map_concurrent(Paid().call, range(3), concurrency=1)

    error = await stopped(lambda stop: map_settled(job, "ab", concurrency=1, stop=stop), (5, None))
    assert (error.finished[0].value, now()) == ([0, 1, 2], 30)


@pytest.mark.parametrize("waits", [False, True])
async def test_an_input_that_fails_as_it_is_closed_cuts_no_job_short(clock, waits):
    async def items():
        try:
            yield 0
            await anyio.sleep(100 * waits)
            yield 1
        finally:
            raise KeyError

    paid = Paid()
    with pytest.RaisesGroup(KeyError):
        await stopped(
            lambda stop: map_settled(paid.call, items(), concurrency=1 + waits, stop=stop),
            (5, None),
        )
    assert paid.done == [0]


WAITING = {
    "a wrapper's cap": lambda call: Limiter(2)(call),
    "a wrapper's rate": lambda call: Limiter(rate=Rate(2, per=1000))(call),
    "a wrapper in a wrapper": lambda call: Limiter(8)(Limiter(2)(call)),
    "a batch": lambda call: batched(lambda items: map_concurrent(call, items), 2, concurrency=1),
}


@pytest.mark.parametrize("where", WAITING)
async def test_a_job_that_only_waits_is_not_running(clock, where):
    paid = Paid()
    job = WAITING[where](paid.call)
    error = await stopped(
        lambda stop: map_settled(job, range(9), concurrency=9, stop=stop), (5, None)
    )
    assert sorted(error.finished) == sorted(paid.begun) == sorted(paid.done)
    assert (len(paid.done), now()) == (2, pytest.approx(10, abs=0.1))


@pytest.mark.parametrize("where", WAITING)
async def test_but_one_that_has_been_served_is_not_made_to_pay_again(clock, where):
    async def job(item):
        return [await limited(item), await limited(-item)]

    paid = Paid()
    limited = WAITING[where](paid.call)
    error = await stopped(
        lambda stop: map_settled(job, range(1, 9), concurrency=9, stop=stop), (15, None)
    )
    assert sorted(n for each in error.finished.values() for n in each.value) == sorted(paid.begun)


async def test_the_call_that_a_last_failure_makes_room_for_is_not_sent(clock):
    async def job(item):
        begun.append(item)
        await anyio.sleep(1)
        raise KeyError

    begun = []
    with pytest.raises(Aborted):
        await map_settled(Limiter(1)(job), range(9), max_failures=2)
    assert len(begun) == 2


async def test_nor_is_a_waiting_job_running_for_max_failures(clock):
    async def job(item):
        if item == 3:
            await anyio.sleep(1)
            raise KeyError
        await limited(item)

    paid = Paid()
    limited = Limiter(rate=Rate(1, per=1000))(paid.call)
    with pytest.raises(Aborted, match="max_failures=1"):
        await map_settled(job, range(9), max_failures=1)
    assert (len(paid.done), now()) == (1, 10)


async def test_an_item_that_backs_off_from_its_batch_only_waits(clock):
    one = batched(Calls(busy={1: 1}), 2, retry=Retry(backoff=20, jitter=False))
    error = await stopped(lambda stop: map_settled(one, range(2), stop=stop), (5, None))
    assert (list(error.finished), now()) == ([0], 5)


@pytest.mark.parametrize("grace", [None, 0, 0.5])
@pytest.mark.parametrize(("backend", "way"), WAYS)
def test_cancelling_a_map_that_is_stopping_at_any_step(backend, way, grace):
    async def trial(steps):
        async def job(item):
            if item == 2:
                stop.request(grace)
            await inner.run(paid.call, item)

        async def call():
            with suppress(Aborted):
                await map_settled(job, range(9), limiter=limit, stop=stop)

        stop, paid, limit, inner = Stop(), Paid(0.1), Limiter(3), Limiter(1)
        finished = await cancel_after(steps, way, call)
        assert idle(limit) and idle(inner) and len(paid.begun) <= 3
        return finished

    sweep(backend, trial)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: Stop().request(-1), ValueError, "grace must be"),
        (lambda: Stop().request("5"), TypeError, "grace must be"),
        (lambda: sync.for_each(abs, [], stop=threading.Event()), TypeError, "stop must be"),
        (lambda: stream_settled(echo, [], stop=Stop), TypeError, "stop must be"),
    ],
)
def test_bad_input_is_refused_at_once(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


async def test_a_stop_holds_none_of_its_calls(clock):
    stop, paid = Stop(), Paid(0)
    await map_settled(paid.call, range(3), stop=stop)
    gone, paid = weakref.ref(paid), None
    await anyio.sleep(1)
    gc.collect()
    assert gone() is None and not stop.requested


@pytest.mark.parametrize("asker", ["signal", "thread"])
@pytest.mark.parametrize("backend", ["asyncio", "trio", "sync"])
def test_requests_at_random_moments_harm_nothing(backend, asker):
    async def job(item):
        begun.append(item)
        await anyio.sleep(0)
        return item

    def trial():
        limit = Limiter(3)
        options = {"stop": stop, "limiter": limit}
        if backend == "sync":
            sync.map_concurrent(job, range(10**9), **options)
        anyio.run(lambda: map_concurrent(job, range(10**9), **options), backend=backend)

    if UNDER_WINE and (backend, asker) == ("asyncio", "signal"):
        pytest.skip("Wine fails a write to asyncio's wake-up socket during another thread's")
    chance = random.Random(0)
    before = signal.signal(signal.SIGTERM, lambda *_: stop.request())
    try:
        for _ in range(170):
            stop, begun = Stop(), []
            send = stop.request if asker == "thread" else lambda: signal_myself(signal.SIGTERM)
            (timer := threading.Timer(chance.uniform(0, 0.004), send)).start()
            with pytest.raises(Aborted) as caught:
                trial()
            timer.join()
            assert list(caught.value.finished) == sorted(begun)
    finally:
        signal.signal(signal.SIGTERM, before)


SCRIPT = Path(__file__).parents[1] / "support" / "stopped_batch.py"
TROUBLE = {"an outage": (503, {}), "a pause": (429, {"Retry-After": "600"})}


@pytest.mark.skipif(sys.platform == "win32", reason="no process can send another SIGTERM")
@pytest.mark.turns("during")
@pytest.mark.parametrize("during", ["calls", "an outage", "a pause", "a rate"])
@pytest.mark.parametrize("whose", ["map", "wrapper", "transport"])
@pytest.mark.parametrize("backend", ["asyncio", "trio", "sync"])
def test_after_sigterm_nothing_is_paid_for_twice(backend, whose, during, tmp_path):
    def respond(path, *_):
        with lock:
            is_eighth_paid = len(paid) >= 8
            if is_first_run and is_eighth_paid and during in TROUBLE:
                return TROUBLE[during][0], "", TROUBLE[during][1]
            paid.append(path)
            if len(paid) == 8:
                midway.set()
        time.sleep(0.1)
        return 200, "", {}

    def start(rate):
        arguments = backend, whose, server.url, tmp_path / "answers.db", str(rate)
        return subprocess.Popen([sys.executable, SCRIPT, *arguments], stdout=subprocess.PIPE)

    paid, lock, midway, is_first_run = [], threading.Lock(), threading.Event(), True
    with serve(respond) as server:
        with start(8 if during == "a rate" else 9999) as first:
            try:
                assert midway.wait(30)
                time.sleep(0 if during == "calls" else 0.4)
                first.terminate()
                assert first.communicate(timeout=20)[0].strip() == b"stopped"
            finally:
                first.kill()
        is_first_run = False
        with start(9999) as second:
            assert second.communicate()[0].strip() == b"24"
    assert len(paid) == len(set(paid)) == 24
