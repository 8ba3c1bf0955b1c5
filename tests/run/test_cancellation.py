"""Every entry point, cancelled at every step. Unawaited coroutines fail as warnings."""

import asyncio
import contextlib
import gc

import anyio
import pytest
from helpers import idle
from loops import now, task_count
from sweep import WAYS, cancel_after, sweep

from runpool import (
    Aborted,
    Adaptive,
    Breaker,
    JobCancelled,
    Limiter,
    Queue,
    Rate,
    Rejected,
    Retry,
    RetryAfter,
    current_job,
    for_each,
    map_concurrent,
    map_settled,
    stream_concurrent,
    stream_settled,
)

RETRY = Retry(backoff=1, jitter=False)


class World:
    def __init__(self, adopted, **options):
        self.tokens = anyio.CapacityLimiter(2) if adopted else None
        self.limit = Limiter(self.tokens or 2, rate=Rate(3), per_key=1, **options)
        self.running = self.started = self.reading = 0
        self.started_when_cancelled = None
        self.returned, self.seen = [], []

    def note_cancelled(self):
        self.started_when_cancelled = self.started

    async def job(self, item=0):
        self.started += 1
        self.running += 1
        try:
            await anyio.lowlevel.checkpoint()
            await anyio.sleep(item % 2)
        except asyncio.CancelledError:
            if asyncio.current_task().get_name().startswith("runpool"):  # not the caller's own
                await anyio.lowlevel.checkpoint()
                await anyio.sleep(0.125)
            self.running -= 1  # so the count stays up if that clean-up is cut short
            raise
        except BaseException:
            self.running -= 1
            raise
        self.running -= 1
        return item

    async def tidy(self, item):
        try:
            await self.job(item)
        finally:
            self.running += 1
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.25)
            self.running -= 1
        self.returned.append(item)

    async def flaky(self, item=0):
        await self.job(item)
        if current_job().attempt == 1:
            raise RetryAfter(1) if item % 2 else OSError

    async def source(self):
        self.reading += 1
        try:
            for item in range(4):
                await anyio.lowlevel.checkpoint()
                yield item
        finally:
            self.reading -= 1

    def record(self, settled):
        self.seen.append(settled.item)


async def a_plain_map(w):
    assert await map_concurrent(w.job, range(7), concurrency=2) == list(range(7))


async def a_map_with_clean_up(w):
    await map_settled(w.tidy, w.source(), limiter=w.limit, key=None, on_settled=w.record)


async def a_map_with_every_option(w):
    await for_each(w.flaky, range(3), limiter=w.limit, key=bool, retry=RETRY, timeout=5)


async def an_aborted_map(w):
    with contextlib.suppress(Aborted):
        await for_each(
            w.job, [1] * 9, limiter=w.limit, key=None, cancel_scope=anyio.move_on_after(1.25)
        )


async def nested_maps(w):
    await for_each(lambda _: for_each(w.limit(w.job, key=None), range(2)), range(2))


async def a_wrapper(w):
    await w.limit(w.flaky, retry=RETRY, timeout=5, key="k")(1)
    await w.limit.run(w.flaky, key=None, retry=RETRY)


async def blocks(w):
    w.limit.per_key = None
    async with w.limit:
        w.limit.per_key = 1
        await w.job(1)
    async with w.limit.slot(key="k"):
        await w.job()
    with contextlib.suppress(anyio.WouldBlock):
        async with w.limit.slot(key=None, wait=False):
            await w.job()


async def an_ordered_stream(w):
    async with stream_concurrent(w.job, w.source(), limiter=w.limit, key=None, buffer=2) as results:
        assert [each async for each in results] == [0, 1, 2, 3]


async def a_stream_left_early(w):
    options = {"ordered": False, "concurrency": 2, "on_settled": w.record}
    async with stream_settled(w.tidy, range(9), **options) as results:
        await anext(results)


async def a_queue(w):
    async with Queue(limiter=w.limit, max_pending=1, retry=RETRY) as queue:
        jobs = [await queue.put(w.job, item, key=None) for item in range(4)]
        await queue.wait_until(lambda stats: stats.pending == 0)
        await jobs[-1]
        await queue.join()
        queue.add(w.flaky, key=None)


async def a_group(w):
    async with Queue(1) as queue:
        await queue.group().add_all([w.job, w.job])
        job = queue.add(w.tidy, 1)
        await anyio.sleep(0.25)
        job.cancel()
        with contextlib.suppress(JobCancelled):
            await job
        await queue.group().add_all([w.job]).settled()


async def probes(w):
    async def down_at_first(item):
        await w.job(0)
        if now() < 2:
            raise ConnectionError

    await for_each(down_at_first, range(2), limiter=w.limit, key=None, retry=RETRY)


async def probes_of_a_key(w):
    async def down_twice():
        await w.job(0)
        if current_job().attempt < 3:
            raise ConnectionError

    await w.limit.run(down_twice, key="k", retry=RETRY)


async def an_adaptive_map(w):
    await for_each(w.flaky, range(3), concurrency=Adaptive(max=2, on=OSError), retry=RETRY)


async def bounded_waits(w):
    w.limit.pause(1, key="b")
    with contextlib.suppress(Rejected):
        await w.limit.run(w.job, key="b")
    await w.limit.run(w.job, key="b")


OPTIONS = {
    probes: {"breaker": Breaker(ConnectionError, failures=1)},
    probes_of_a_key: {"breaker": Breaker(ConnectionError, failures=1)},
    bounded_waits: {"max_wait": 0.75, "max_pending": 2},
}
SCENARIOS = [
    *OPTIONS,
    an_adaptive_map,
    a_plain_map,
    a_map_with_clean_up,
    a_map_with_every_option,
    an_aborted_map,
    nested_maps,
    a_wrapper,
    blocks,
    an_ordered_stream,
    a_stream_left_early,
    a_queue,
    a_group,
]
# A block's body may catch a task.cancel(), so its jobs go on until the error leaves the body.
HAVE_A_BODY = {an_ordered_stream, a_stream_left_early, a_queue, a_group}


@pytest.mark.parametrize(("backend", "way"), WAYS)
@pytest.mark.parametrize(
    ("scenario", "adopted"),
    [(each, False) for each in SCENARIOS] + [(a_wrapper, True), (a_map_with_clean_up, True)],
)
def test_nothing_is_left_behind(backend, way, scenario, adopted):
    async def trial(steps):
        w = World(adopted, **OPTIONS.get(scenario, {}))

        async def guarded():
            try:
                await scenario(w)
            finally:
                assert (w.running, w.reading) == (0, 0), "something outlives the call"

        async def neighbour():
            for _ in range(2):
                async with w.tokens or contextlib.nullcontext():
                    await anyio.sleep(0.25)
                await w.limit.run(anyio.sleep, 0.5, key="k")

        with anyio.fail_after(100):  # a stranded neighbour would wait for ever
            async with anyio.create_task_group() as group:
                group.start_soon(neighbour)
                finished = await cancel_after(steps, way, guarded, w.note_cancelled)
        assert idle(w.limit)
        assert w.tokens is None or w.tokens.borrowed_tokens == 0
        assert scenario is a_group or sorted(w.seen) == sorted(w.returned)
        if not finished and not (way.startswith("task") and scenario in HAVE_A_BODY):
            assert w.started == w.started_when_cancelled, "a job started after the cancellation"
        await anyio.sleep(5)
        for key in (None, "k"):  # a cancelled probe must not leave a breaker stuck
            with anyio.fail_after(0.125):
                await w.limit.run(anyio.sleep, 0, key=key)
        await anyio.sleep(1)
        start, before = now(), task_count()
        await for_each(anyio.sleep, [1, 1], limiter=w.limit, key=None)
        assert (now() - start, task_count()) == (1, before), "capacity was lost"
        return finished

    sweep(backend, trial)
    gc.collect()
