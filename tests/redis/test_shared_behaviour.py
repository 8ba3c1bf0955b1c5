"""One suite for `Limiter` and `RedisLimiter`, so that Python and Lua cannot drift apart.

The local limiter runs on a jumping clock and must be exact. Redis has the real clock, so
times are in ticks there, and a start must fall in the right one.
"""

import inspect
from contextlib import asynccontextmanager

import anyio
import pytest
from helpers import background, echo, idle
from loops import BACKENDS, run, settle
from outcome import Error, Value

from runpool import (
    Bucket,
    Deadlock,
    JobCancelled,
    Limiter,
    Queue,
    Rate,
    Retry,
    RetryAfter,
    current_job,
    for_each,
    map_concurrent,
    map_settled,
    stream_concurrent,
)
from runpool.redis import RedisLimiter

T = 0.2  # one tick


class Kit:
    def __init__(self, url):
        self.url, self.starts, self.origin = url, [], None

    @asynccontextmanager
    async def limiter(self, **limits):
        if self.url is None:
            yield (limit := Limiter(**limits))
        else:
            async with RedisLimiter.connect(self.url, name="shared", **limits) as limit:
                yield limit
                assert (await limit.statistics()).active == 0
        assert idle(limit)

    def job(self, ticks=0):
        async def job(item=None):
            self.origin = self.origin or [anyio.current_time()]
            self.starts.append((item, (anyio.current_time() - self.origin[0]) / T))
            await anyio.sleep(ticks * T)
            return item

        return job

    async def settle(self):
        await (settle() if self.url is None else anyio.sleep(0.015))

    async def call(self, method, *args, **options):
        result = method(*args, **options)
        return await result if inspect.isawaitable(result) else result

    async def set(self, limit, name, value):
        if self.url is None:
            setattr(limit, name, value)
        else:
            await getattr(limit, f"set_{name}")(value)

    def check(self, ticks, items=None):
        tolerance = 1e-6 if self.url is None else 0.49
        assert [time for _, time in self.starts] == pytest.approx(ticks, abs=tolerance)
        assert items is None or [item for item, _ in self.starts] == list(items)


@pytest.fixture(
    params=[(kind, b) for kind in ("local", "redis") for b in BACKENDS[:2]], ids="-".join
)
def play(request):
    kind, backend = request.param
    url = request.getfixturevalue("redis").url if kind == "redis" else None
    return lambda scenario, **given: run(
        backend, lambda: scenario(Kit(url), **given), jumping=url is None
    )


def shared(scenario):
    """Turn `scenario(kit, ...)` into a test that takes `play` in place of `kit`."""

    def test(play, **given):
        play(scenario, **given)

    signature = inspect.signature(scenario)
    first, *rest = signature.parameters.values()
    test.__signature__ = signature.replace(parameters=[first.replace(name="play"), *rest])
    return test


def tokens(amount):
    return {"tokens": amount}


@pytest.mark.parametrize(
    ("limits", "ticks"),
    [
        ({"concurrency": 2}, [0, 0, 1, 1, 2]),
        ({"rate": Rate(2, per=2 * T)}, [0, 0, 2, 2, 4]),
        ({"rate": Rate(3, per=3 * T, smooth=True)}, [0, 1, 2, 3]),
        ({"rate": Rate(0.5, per=T, smooth=True)}, [0, 2, 4]),
        ({"rate": Rate(2.5, per=2.5 * T, smooth=True)}, [0, 1, 2, 3, 4]),
        ({"rate": Rate(2, per=T, from_finish=True)}, [0, 0, 2, 2, 4]),
        ({"rate": Bucket(3, refill=2, every=2 * T)}, [0, 0, 0, 2, 2, 4]),
        ({"rate": [Rate(2, per=T), Rate(3, per=3 * T)]}, [0, 0, 1, 3, 3, 4]),
        ({"per_key": 2}, [0, 0, 1, 1, 2]),
        ({"per_key_rate": Rate(1, per=T, from_finish=True)}, [0, 2, 4]),
        ({"per_key_rate": Bucket(2, refill=1, every=T)}, [0, 0, 1, 2]),
    ],
)
@shared
async def test_start_times(kit, limits, ticks):
    async with kit.limiter(**limits) as limit:
        await for_each(kit.job(1), range(len(ticks)), limiter=limit, key="k")
    kit.check(ticks, range(len(ticks)))


@shared
async def test_every_face_takes_it(kit):
    async with kit.limiter(concurrency=1) as limit:
        assert await map_concurrent(echo, range(300), limiter=limit) == list(range(300))
        async with stream_concurrent(echo, "abc", limiter=limit) as results:
            assert [each async for each in results] == ["a", "b", "c"]
        async with Queue(limiter=limit) as queue:
            assert await queue.group().add_all([echo] * 3) == [None] * 3
        assert await limit(echo)(1) == await limit.run(echo, 1) == 1
        async with limit:
            assert limit.active_count == 1
        assert (await kit.call(limit.statistics)).succeeded == 309


@shared
async def test_priority_then_arrival_and_no_overtaking(kit):
    async with kit.limiter(concurrency=2) as limit, background() as tasks:
        for item, options in enumerate([{}, {"weight": 2}, {}, {"priority": -1.5}]):
            tasks.group.start_soon(limit(kit.job(1), **options), item)
            await kit.settle()
        await limit.run(kit.job(0), "urgent", priority=0.5)
    kit.starts[3:] = sorted(kit.starts[3:])
    kit.check([0, 0, 1, 2, 2], [0, "urgent", 1, 2, 3])


@shared
async def test_a_queue_keeps_its_order_while_it_waits_for_the_limiter(kit):
    async with kit.limiter(concurrency=1) as limit, Queue(2, limiter=limit) as queue, limit:
        jobs = {name: queue.add(kit.job(), name) for name in "abcde"}
        await kit.settle()
        queue.add(kit.job(), "front", front=True)
        queue.add(kit.job(), "high", priority=1)
        jobs["e"].priority = 2
        jobs["b"].cancel()
        queue.pause(T)
    kit.check([0] * 6, ["e", "high", "front", "a", "c", "d"])


@shared
async def test_costs_are_charged_together_and_in_turn(kit):
    rates = [Rate(2, per=T), Rate(10, per=2 * T, unit="tokens")]
    async with kit.limiter(rate=rates) as limit:
        results = await map_settled(kit.job(), [6, 11, 10, 1, 1, 1], limiter=limit, cost=tokens)
    assert isinstance(results[1], Error)
    kit.check([0, 2, 4, 4, 5], [6, 10, 1, 1, 1])


@shared
async def test_a_large_cost_behind_many_small_ones(kit):
    async with kit.limiter(rate=Rate(300, per=4 * T, unit="tokens")) as limit:
        await for_each(echo, [1] * 299, limiter=limit, cost=tokens, concurrency=300)
        await for_each(kit.job(), [1, 300], limiter=limit, cost=tokens)
    kit.check([0, 4])


@pytest.mark.parametrize(
    ("rate", "real", "tick"),
    [
        (Rate(100, per=3 * T, unit="tokens"), 40, 1),
        (Rate(100, per=3 * T, unit="tokens"), 41, 3),
        (Rate(100, per=3 * T, unit="tokens", from_finish=True), 40, 1),
        (Rate(100, per=5 * T, unit="tokens", smooth=True), 40, 2),
        (Bucket(100, refill=20, every=2 * T, unit="tokens"), 40, 1),
        (Bucket(120, refill=10, every=1.5 * T, unit="tokens"), 90, 4.5),
    ],
)
@shared
async def test_correct_cost(kit, rate, real, tick):
    async def job():
        await kit.job(1)()
        current_job().correct_cost(tokens=real)

    async with kit.limiter(rate=rate) as limit, background() as tasks:
        tasks.group.start_soon(limit(job, cost=tokens(80)))
        await kit.settle()
        await limit.run(kit.job(), cost=tokens(60))
    kit.check([0, tick])


@shared
async def test_a_smooth_rate_spends_a_refund_that_comes_after_its_pause(kit):
    rate = Rate(100, per=10 * T, unit="tokens", smooth=True)
    async with kit.limiter(rate=rate) as limit:
        async with limit.slot(cost=tokens(30)) as job:
            await kit.job(3)()
            job.correct_cost(tokens=10)
        await for_each(kit.job(), [30, 10, 10], limiter=limit, cost=tokens)
    kit.check([0, 3, 4, 5])


@pytest.mark.parametrize(
    ("rate", "ticks"),
    [
        (Rate(5, per=2 * T, unit="tokens"), [0, 0, 0, 0, 2]),
        (Rate(5, per=2 * T, unit="tokens", from_finish=True), [0, 0, 0, 0, 2]),
        (Rate(5, per=2 * T, unit="tokens", smooth=True), [0, 0, 0, 2, 2]),
        (Bucket(5, refill=5, every=2 * T, unit="tokens"), [0, 0, 0, 0, 2]),
    ],
)
@shared
async def test_a_cost_of_nothing_spends_nothing(kit, rate, ticks):
    async with kit.limiter(rate=rate) as limit:
        await for_each(kit.job(), [0, 0, 5, 0, 1], limiter=limit, cost=tokens)
    kit.check(ticks)


@shared
async def test_a_cost_of_nothing_can_be_corrected(kit):
    async with kit.limiter(rate=Rate(5, per=2 * T, unit="tokens")) as limit:
        async with limit.slot(cost=tokens(0)) as job:
            await kit.job()()
            job.correct_cost(tokens=6)
        await limit.run(kit.job(), cost=tokens(0))
    kit.check([0, 2])


@pytest.mark.parametrize("per_key", [{"per_key": 1}, {"per_key_rate": Rate(1, per=2 * T)}])
@shared
async def test_a_busy_key_uses_up_none_of_a_maps_room(kit, per_key):
    async with kit.limiter(**per_key) as limit:
        await for_each(kit.job(2), "aaabcb", limiter=limit, key=str, concurrency=3)
    kit.starts.sort()
    kit.check([0, 2, 4, 0, 2, 0], "aaabbc")


@shared
async def test_a_maps_own_cap_holds_when_its_keys_come_free_together(kit):
    async with kit.limiter(per_key=1) as limit, background() as tasks:
        for key in "abc":
            tasks.group.start_soon(limit(anyio.sleep, key=key), T)
        await kit.settle()
        await for_each(kit.job(1), "abc", limiter=limit, key=str, concurrency=1)
    kit.check([0, 1, 2])


@pytest.mark.parametrize(("key", "ticks"), [(None, [0, 2, 2]), (str, [0, 0, 2])])
@shared
async def test_retry_after_pauses_everyone_or_the_key(kit, key, ticks):
    async def job(item):
        await kit.job()(item)
        if len(kit.starts) == 1:
            raise RetryAfter(2 * T)

    async with kit.limiter(concurrency=1) as limit:
        await for_each(job, "ab", limiter=limit, key=key, retry=Retry())
    kit.check(ticks)


@shared
async def test_a_cancelled_waiter_has_spent_nothing_and_an_impatient_one_is_refused(kit):
    async with kit.limiter(concurrency=1, rate=Rate(2, per=99)) as limit:
        async with background() as tasks, limit.slot(wait=False):
            tasks.group.start_soon(limit.run, kit.job(), "cancelled")
            await kit.settle()
            with pytest.raises(anyio.WouldBlock):
                async with limit.slot(wait=False):
                    pass
            tasks.group.cancel_scope.cancel()
        async with limit.slot(wait=False):
            pass
    kit.check([])


@shared
async def test_pause_resume_refill_and_statistics(kit):
    async with kit.limiter(rate=Bucket(2)) as limit, background() as tasks:
        await limit.run(kit.job())
        await kit.call(limit.pause)
        tasks.group.start_soon(lambda: for_each(kit.job(), range(4), limiter=limit))
        await anyio.sleep(T)
        stats = await kit.call(limit.statistics)
        assert (stats.active, stats.pending, stats.paused) == (0, 4, True)
        await kit.call(limit.resume)
        await anyio.sleep(T)
        stats = await kit.call(limit.statistics)
        assert (stats.pending, stats.rate_limited, stats.saturated) == (3, True, True)
        await kit.call(limit.refill, 9)
        await kit.settle()
        await kit.call(limit.pause, T)
        await kit.call(limit.refill, 1)
    kit.check([0, 1, 2, 2, 3])


@shared
async def test_live_changes(kit):
    async def batch():
        results.extend(await map_settled(kit.job(2), [5, 9, 2, 1], limiter=limit, cost=tokens))

    results = []
    async with (
        kit.limiter(concurrency=1, rate=Rate(10, per=99, unit="tokens")) as limit,
        background() as tasks,
    ):
        tasks.group.start_soon(batch)
        await anyio.sleep(T)
        await kit.set(limit, "concurrency", 4)
        await kit.set(limit, "rate", Rate(7, per=3 * T, unit="tokens"))
        assert (limit.concurrency, limit.rate) == (4, Rate(7, per=3 * T, unit="tokens"))
    assert [type(each) for each in results] == [Value, Error, Value, Value]
    kit.check([0, 1, 3], [5, 2, 1])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Rate(2, per=60), [Rate(99, per=0.01), Rate(2, per=60)]),
        ([Rate(99, per=0.01), Rate(2, per=60)], Rate(2, per=60)),
        ([Rate(99, per=0.01), Rate(5, per=60)], Rate(2, per=30)),
        (Rate(2, per=0.01, from_finish=True), Rate(1, per=60, from_finish=True)),
        (Bucket(2), [Bucket(99, refill=99, every=0.01), Bucket(2)]),
        (Bucket(2), Bucket(2, refill=1, every=T)),
    ],
)
@shared
async def test_a_live_change_forgets_no_use(kit, before, after):
    async with kit.limiter(rate=before) as limit:
        await limit.run(echo)
        async with limit:
            await anyio.sleep(1.5 * T)
            await kit.set(limit, "rate", after)
        with pytest.raises(anyio.WouldBlock):
            async with limit.slot(wait=False):
                pass


@shared
async def test_clear_queue_deadlock_timeouts_and_events(kit):
    async def waiter():
        with pytest.raises(JobCancelled):
            await limit.run(echo)

    kinds = []
    async with kit.limiter(concurrency=1) as limit, background() as tasks:
        async with limit:
            with pytest.raises(Deadlock):
                await limit.run(echo)
            with pytest.raises(Deadlock):
                await for_each(echo, [1], limiter=limit)
            tasks.group.start_soon(waiter)
            await kit.settle()
            assert limit.clear_queue() == 1
        limit.subscribe(lambda event: kinds.append(event.kind))
        with pytest.raises(TimeoutError):
            await limit.run(anyio.sleep, 9, timeout=0.01)
    assert kinds == ["queued", "started", "empty", "failed", "idle"]
