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
from redis_helpers import is_free, until

from runpool import (
    Adaptive,
    Breaker,
    Bucket,
    Deadlock,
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

    async def reaches(self, limit, active, pending):
        """Wait for these counts, and for Redis to have answered all that led to them."""
        await until(lambda: echo((limit.active_count, limit.pending_count) == (active, pending)))
        await self.call(limit.statistics)

    def check(self, ticks, items=None):
        tolerance = 1e-6 if self.url is None else 0.49
        assert [time for _, time in self.starts] == pytest.approx(ticks, abs=tolerance)
        assert items is None or [item for item, _ in self.starts] == list(items)


@pytest.fixture(params=BACKENDS[:2])
def backend(request):
    return request.param


@pytest.fixture(params=["local", "redis"])
def play(request, backend):
    url = request.getfixturevalue("redis").url if request.param == "redis" else None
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
        ({"per_key": lambda key: 2}, [0, 0, 1, 1, 2]),
        ({"per_key_rate": lambda key: Rate(1, per=T, from_finish=True)}, [0, 2, 4]),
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


# Limits by key


async def frees(limit, keys, **options):
    return [await is_free(limit, key=key, **options) for key in keys]


@shared
async def test_each_key_has_the_limits_that_its_function_gives(kit):
    rates = {"a": Rate(1, per=600), "b": [Bucket(2), Rate(9, per=600)]}
    async with kit.limiter(per_key={"c": 1, "d": 2}.get, per_key_rate=rates.get) as limit:
        assert await frees(limit, "aabbbeee") == [1, 0, 1, 1, 0, 1, 1, 1]
        async with limit.slot(key="c"), limit.slot(key="d"), limit.slot(key="e"):
            assert await frees(limit, "cde") == [0, 1, 1]
            with pytest.raises(Deadlock):
                await limit.run(echo, key="c")


@pytest.mark.parametrize("option", ["per_key", "per_key_rate"])
@shared
async def test_a_fault_in_the_function_fails_that_job_and_spends_nothing(kit, option):
    async with kit.limiter(rate=Bucket(2), **{option: lambda k: {"a": None, "b": "9"}[k]}) as limit:
        _, bad, missing = await map_settled(echo, "abc", limiter=limit, key=str)
        assert (type(bad.error), type(missing.error)) == (TypeError, KeyError)
        assert await frees(limit, "aa") == [1, 0]


@pytest.mark.parametrize("limits", [{"per_key": 1}, {"per_key_rate": lambda key: Bucket(1)}])
@shared
async def test_a_job_must_give_a_key_or_none(kit, limits):
    async with kit.limiter(**limits) as limit:
        with pytest.raises(ValueError, match="no key was given"):
            await limit.run(echo)
        async with limit.slot(key=None):
            assert await is_free(limit, key=None)


@pytest.mark.parametrize("before", [1, lambda key: 1])
@pytest.mark.parametrize("after", [2, lambda key: 2])
@shared
async def test_a_new_cap_applies_to_the_keys_in_use(kit, before, after):
    async with kit.limiter(per_key=before) as limit, background() as tasks:
        for _ in range(3):
            tasks.group.start_soon(limit(anyio.sleep_forever, key="k"))
        await kit.reaches(limit, 1, 2)
        with pytest.raises(ZeroDivisionError):
            await kit.set(limit, "per_key", lambda key: 1 / 0)
        assert (limit.per_key, limit.per_key_rate) == (before, None)
        await kit.set(limit, "per_key", after)
        await kit.reaches(limit, 2, 1)
        assert (limit.per_key, await is_free(limit, key="k")) == (after, False)
        await kit.set(limit, "per_key", None)
        await kit.reaches(limit, 3, 0)
        assert limit.per_key is None
        tasks.group.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Rate(9, per=600), Rate(3, per=600)),
        (Rate(9, per=600), Rate(3, per=900)),
        (Rate(9, per=600), [Rate(3, per=300), Rate(9, per=600)]),
        (Rate(9, per=600, from_finish=True), Rate(3, per=900, from_finish=True)),
        (Bucket(9), Bucket(3, refill=1, every=600)),
        (Rate(9, per=600), Bucket(3, refill=1, every=600)),
        (Bucket(9, refill=1, every=600), Rate(3, per=600)),
    ],
)
@pytest.mark.parametrize("by_function", [(False, False), (True, True), (False, True)])
@shared
async def test_a_keys_past_use_counts_under_its_new_rates(kit, before, after, by_function):
    before, after = (
        (lambda key, rates=rates: rates) if wrap else rates
        for rates, wrap in zip((before, after), by_function, strict=True)
    )
    async with kit.limiter(per_key_rate=before) as limit:
        assert await frees(limit, ["idle", "idle", "busy"]) == [1, 1, 1]
        async with limit.slot(key="busy"):
            await kit.set(limit, "per_key_rate", after)
        assert limit.per_key_rate == after
        assert await frees(limit, ["idle", "idle", "busy", "busy"]) == [1, 0, 1, 0]


@shared
async def test_a_cost_is_corrected_across_a_change_of_its_keys_rates(kit):
    async with kit.limiter(per_key_rate=lambda key: Rate(10, per=600, unit="tokens")) as limit:
        async with limit.slot(key="k", cost=tokens(8)) as job:
            await kit.set(limit, "per_key_rate", lambda key: Rate(10, per=900, unit="tokens"))
            job.correct_cost(tokens=3)
        assert [await is_free(limit, key="k", cost=tokens(n)) for n in (8, 7, 1)] == [0, 1, 0]


@shared
async def test_a_key_is_paused_and_resumed(kit):
    async with kit.limiter() as limit, background() as tasks:
        await kit.call(limit.pause, key="a")
        await kit.call(limit.pause, 600, key=("b", 1))
        tasks.group.start_soon(limit(echo, key="a"))
        await kit.reaches(limit, 0, 1)
        await kit.call(limit.resume)
        assert await frees(limit, ["a", ("b", 1), "c", None]) == [0, 0, 1, 1]
        await kit.call(limit.resume, key="a")
        await kit.reaches(limit, 0, 0)
        assert await frees(limit, ["a", ("b", 1)]) == [1, 0]


# Servers that push back


@pytest.mark.parametrize("key", [None, "k"])
@shared
async def test_a_refused_job_keeps_its_place_and_its_attempts(kit, key):
    async def job(item):
        started.append(item)
        if item in (1, 2) and current_job().attempt == 1:
            raise RetryAfter(0.01)

    started = []
    async with kit.limiter(concurrency=1) as limit:
        await for_each(job, range(6), limiter=limit, key=key, retry=Retry(1), concurrency=4)
    assert started == [0, 1, 1, 2, 2, 3, 4, 5]


async def fail():
    raise ConnectionError


async def trip(limit, key):
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await limit.run(fail, key=key)


def breaker_events(limit):
    seen = []
    limit.subscribe(lambda e: e.kind.startswith("breaker") and seen.append((e.kind, e.key)))
    return seen


@pytest.mark.parametrize("key", [None, "k"])
@shared
async def test_a_breaker_opens_probes_one_at_a_time_and_closes(kit, key):
    async def job(item):
        started.append(item)
        await anyio.sleep(T / 4)
        at_once.append(limit.active_count)
        if len(started) == 1:
            raise ConnectionError

    started, at_once = [], []
    async with kit.limiter(breaker=Breaker(ConnectionError, failures=2)) as limit:
        events = breaker_events(limit)
        await trip(limit, key)
        assert events == [("breaker_opened", key)]
        assert await is_free(limit, key="other") == (key is not None)
        await for_each(job, range(5), limiter=limit, key=key, retry=Retry(2))
    assert at_once[:2] == [1, 1] and sorted(started[1:]) == [0, 1, 2, 3, 4]
    assert events == [("breaker_opened", key), ("breaker_closed", key)]


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("begun", [False, True])
@shared
async def test_a_cancelled_probe_makes_way_for_another(kit, key, begun):
    async with kit.limiter(breaker=Breaker(ConnectionError, failures=2)) as limit:
        events = breaker_events(limit)
        await trip(limit, key)
        await kit.call(limit.pause, 0 if begun else None)
        async with background() as tasks:
            tasks.group.start_soon(limit(anyio.sleep_forever, key=key))
            await (kit.reaches(limit, 1, 0) if begun else anyio.sleep(1.2))
            tasks.group.cancel_scope.cancel()
        await kit.call(limit.resume)
        with anyio.fail_after(20):
            await limit.run(echo, key=key)
    assert events[-1] == ("breaker_closed", key)


@shared
async def test_a_breaker_that_has_given_up_refuses_and_spends_nothing(kit):
    async def recovers():
        return isinstance((await map_settled(echo, [0], limiter=limit))[0], Value)

    breaker = Breaker(ConnectionError, failures=2, give_up=0)
    async with kit.limiter(rate=Bucket(4), breaker=breaker) as limit:
        await trip(limit, None)
        with pytest.raises(Rejected) as refused:
            await limit.run(echo)
        assert refused.value.reason == "unavailable"
        await until(recovers)
        assert await frees(limit, [None, None]) == [1, 0]


@pytest.mark.parametrize("max_pending", [0, 2])
@shared
async def test_only_callers_that_really_wait_fill_max_pending(kit, max_pending):
    async def caller(n):
        try:
            async with limit:
                served.append(n)
                await go.wait()
        except Rejected as error:
            shed.append(error.reason)

    served, shed, kinds, go, fit = [], [], [], anyio.Event(), 4 + max_pending
    async with kit.limiter(concurrency=4, rate=Bucket(fit + 1), max_pending=max_pending) as limit:
        limit.subscribe(lambda event: kinds.append(event.kind))
        async with background() as tasks:
            for n in range(10):
                tasks.group.start_soon(caller, n)
            await until(lambda: echo(len(shed) >= 10 - fit))
            stats = await kit.call(limit.statistics)
            assert (stats.active, stats.pending, stats.rejected) == (4, max_pending, 10 - fit)
            go.set()
        assert (len(served), shed) == (fit, ["full"] * (10 - fit))
        assert (kinds.count("queued"), kinds.count("rejected")) == (fit, 10 - fit)
        assert await frees(limit, [None, None]) == [1, 0]


@pytest.mark.parametrize("max_wait", [0, 5 * T])
@shared
async def test_a_caller_that_has_waited_too_long_has_spent_nothing(kit, max_wait):
    async with kit.limiter(rate=Bucket(2), max_wait=max_wait) as limit:
        await limit.run(echo)
        await kit.call(limit.pause)
        with pytest.raises(Rejected) as refused:
            await limit.run(echo)
        await kit.call(limit.resume)
        assert (refused.value.reason, await frees(limit, [None, None])) == ("waited", [1, 0])
        assert (await kit.call(limit.statistics)).rejected == 2


@pytest.mark.parametrize(("cap", "most"), [(2, 50), (50, 3)])
@shared
async def test_an_adaptive_map_works_beside_the_limiters_cap(kit, cap, most):
    async def job(item):
        at_once.append(limit.active_count)
        await anyio.sleep(0.002)
        if item % 20 == 7 and current_job().attempt == 1:
            raise RetryAfter(0.01)
        return item

    at_once = []
    async with kit.limiter(concurrency=cap) as limit:
        options = {"limiter": limit, "concurrency": Adaptive(max=most), "retry": Retry()}
        assert await map_concurrent(job, range(60), **options) == list(range(60))
    assert 1 < max(at_once) <= min(cap, most)
