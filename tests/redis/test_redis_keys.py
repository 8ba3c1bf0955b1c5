"""Limits and pauses by key, and shedding, where several processes or an outage come into it."""

import random
from contextlib import AsyncExitStack

import anyio
import pytest
from helpers import echo, idle
from redis_helpers import Worker, connect, counts, is_free, proxy_to, until

from runpool import (
    Adaptive,
    Breaker,
    Bucket,
    Limiter,
    Rate,
    Rejected,
    RetryAfter,
    for_each,
    map_settled,
)
from runpool.redis import LeaseLost, StoreUnavailable

STATE, ORDER = "runpool:2:{t}:state", "runpool:2:{t}:order"


def always(value):
    return lambda key: value


async def frees(limit, keys, **options):
    return [await is_free(limit, key=key, **options) for key in keys]


async def in_outage(limit):
    async def refused():
        try:
            await limit.statistics()
        except StoreUnavailable:
            return True

    await until(refused)


async def test_an_adaptive_is_refused(two_backends, redis):
    refused = pytest.raises(TypeError, match="put it on the map")
    for option in ("concurrency", "per_key"):
        for value in (Adaptive(), Adaptive):
            with refused:
                connect(redis, **{option: value})
    async with connect(redis, per_key=always(Adaptive())) as limit:
        for call in (limit.set_concurrency, limit.set_per_key):
            with refused:
                await call(Adaptive())
        with refused:
            await limit.run(echo, key="k")


@pytest.mark.parametrize(
    "option", ["per_key", "per_key_rate", "breaker", "max_pending", "max_wait"]
)
def test_bad_options_are_refused_before_connecting(redis, option):
    with pytest.raises(TypeError, match=option):
        connect(redis, **{option: "3"})


# Processes that disagree


@pytest.mark.parametrize("other", [None, 3])
async def test_a_function_and_a_value_cannot_both_join(two_backends, redis, other):
    async with connect(redis, per_key=always(3)):
        with pytest.raises(ValueError, match="per_key=by function"):
            async with connect(redis, per_key=other):
                pass


@pytest.mark.parametrize("loose", [None, 5])
async def test_the_strictest_cap_holds_while_its_process_has_jobs(two_backends, redis, loose):
    async with connect(redis, per_key=always(1)) as a, connect(redis, per_key=always(loose)) as b:
        async with a.slot(key="k"):
            assert not await is_free(b, key="k")
        await counts(a, 0, 0)
        async with anyio.create_task_group() as tasks, b.slot(key="k"):
            assert await is_free(b, key="k")
            async with anyio.create_task_group() as strict:
                strict.start_soon(a(echo, key="k"))
                await counts(b, 1, 1)
                tasks.start_soon(b(echo, key="k"))
                await counts(b, 1, 2)
                strict.cancel_scope.cancel()
            await counts(b, 1, 0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Rate(4, per=600), Rate(2, per=600)),
        (Rate(4, per=600), Rate(2, per=900)),
        (Bucket(4), Bucket(2)),
        (Bucket(4), Rate(2, per=600)),
    ],
)
async def test_rates_that_take_turns_forget_nothing(two_backends, redis, first, second):
    async with (
        connect(redis, per_key_rate=always(first)) as a,
        connect(redis, per_key_rate=always(second)) as b,
    ):
        started = []
        for limit in [a, b] * 6:
            started.append(await is_free(limit, key="k"))
            await counts(limit, 0, 0)
    assert started[:2] == [True, True] and not any(started[3::2])
    assert 3 <= sum(started) <= 4


async def test_a_rate_counts_the_jobs_of_a_process_that_gives_none(two_backends, redis):
    async with (
        connect(redis, per_key_rate=always(Rate(3, per=600))) as a,
        connect(redis, per_key_rate=always(None)) as b,
        a.slot(key="k"),
    ):
        assert await frees(b, "kkk") == [1, 1, 0]


@pytest.mark.parametrize("before", [None, 9])
async def test_a_process_without_the_function_fails_its_keyed_jobs(two_backends, redis, before):
    async def waiter():
        with pytest.raises(ValueError, match=r"this one has none.*set_per_key\("):
            await b.run(echo, key="k")

    async with connect(redis, per_key=before) as a, connect(redis, per_key=before) as b:
        async with b.slot(key="k"), anyio.create_task_group() as tasks:
            await b.pause(key="k")
            tasks.start_soon(waiter)
            await counts(a, 1, 1)
            await a.set_per_key(always(1))
            await counts(a, 1, 0)
            await waiter()
            await b.resume(key="k")
            assert [await is_free(a, key="k"), await is_free(b, key=None)] == [False, True]
            await b.set_per_key(always(2))
            assert await is_free(b, key="k")


async def test_a_value_overrules_functions_until_one_is_set_again(two_backends, redis):
    async def job(name):
        started.append(name)

    started, own = [], always(1)
    async with connect(redis, per_key=always(1)) as a, connect(redis, per_key=own) as b:
        await a.set_per_key(2)
        async with b.slot(key="k"), anyio.create_task_group() as tasks:
            assert (b.per_key, await is_free(b, key="k")) == (2, True)
            await b.pause(key="k")
            for n in range(3):
                tasks.start_soon(b(job, key="k"), n)
                await counts(a, 1, n + 1)
            await a.set_per_key(always(1))
            await a.resume(key="k")
            await counts(b, 1, 3)
            assert (b.per_key, started) == (own, [])
            await a.set_per_key(None)
    assert sorted(started) == [0, 1, 2]


async def test_a_job_too_costly_for_another_processs_rate_fails(two_backends, redis):
    async with (
        connect(redis, per_key_rate=always(Rate(5, unit="t"))) as a,
        connect(redis, per_key_rate=always(Rate(50, unit="t"))) as b,
        a.slot(key="k", cost={"t": 1}),
    ):
        with pytest.raises(ValueError, match="another process gives its key"):
            await b.run(echo, key="k", cost={"t": 6})


async def test_caps_hold_and_all_jobs_end_while_the_limits_keep_changing(two_backends, redis):
    async def job(key):
        running[key] += 1
        assert running[key] <= 3
        await anyio.sleep(0.002)
        running[key] -= 1

    async def meddle():
        while True:
            limit, cap = rng.choice(limits), rng.randint(1, 3)
            await limit.set_per_key(rng.choice([cap, always(cap)]))
            rate = rng.choice(rates)
            await limit.set_per_key_rate(rng.choice([rate, always(rate)]))

    rng, running = random.Random(1), dict.fromkeys("abc", 0)
    rates = [None, Rate(9, per=0.02), Rate(5, per=0.01, from_finish=True), Bucket(5, 5, 0.01)]
    async with AsyncExitStack() as stack:
        options = {"per_key": always(3), "per_key_rate": always(None)}
        limits = [await stack.enter_async_context(connect(redis, **options)) for _ in range(3)]
        async with anyio.create_task_group() as meddler:
            meddler.start_soon(meddle)
            with anyio.fail_after(60):
                async with anyio.create_task_group() as tasks:
                    for each in limits:
                        tasks.start_soon(
                            lambda e=each: for_each(job, "abc" * 60, limiter=e, key=str)
                        )
            meddler.cancel_scope.cancel()
    await until(lambda: echo(redis.cli("DBSIZE") == "0"))


# Recoveries


@pytest.mark.parametrize("mishap", ["flush", "lost order", "dropped connection"])
async def test_limits_by_function_hold_through_a_recovery(two_backends, redis, mishap):
    options = {"per_key": always(1), "lease": 6}
    async with proxy_to(redis) as proxy, connect(proxy, **options) as a:
        async with connect(redis, **options | {"per_key": always(None)}) as b, a.slot(key="k"):
            if mishap == "dropped connection":
                proxy.drop()
            else:
                redis.cli(*["FLUSHALL"] if mishap == "flush" else ["DEL", ORDER])
            await counts(a, 1, 0)
            await until(lambda: is_free(b, key="other"))
            assert not await is_free(b, key="k")


async def test_a_dead_processs_limits_go_with_its_lease(two_backends, redis):
    async with connect(redis, per_key=always(None)) as limit:
        with Worker(redis, seconds=99, lease=3, caps={"k": 1}, key="k") as worker:
            await worker.says("start")
            assert not await is_free(limit, key="k")
        await until(lambda: is_free(limit, key="k"))


async def test_a_lost_lease_cancels_only_jobs_whose_key_has_a_cap(two_backends, redis):
    async def job(key):
        if limit.active_count == 2:
            redis.kill()
        try:
            await (anyio.sleep_forever() if key == "capped" else lost.wait())
        finally:
            lost.set()

    lost = anyio.Event()
    async with connect(redis, per_key={"capped": 1}.get, lease=2) as limit:
        capped, free = await map_settled(job, ["capped", "free"], limiter=limit, key=str)
    assert (type(capped.error), free.unwrap()) == (LeaseLost, None)


async def test_a_function_is_not_set_during_an_outage(two_backends, redis):
    async with connect(redis, per_key=(own := always(1))) as limit:
        redis.kill()
        with pytest.raises(StoreUnavailable):
            await limit.set_per_key(always(2))
        assert limit.per_key is own


async def test_keys_used_once_leave_nothing_behind(two_backends, redis):
    async def job(key):
        if key % 10 == 0:
            raise RetryAfter(0.05)

    async def as_it_was():
        await limit.statistics()
        return (redis.cli("HLEN", STATE), redis.cli("ZCARD", ORDER)) == before

    options = {"per_key": always(1), "per_key_rate": lambda key: Rate(1 + key, per=0.05)}
    async with connect(redis, on_outage=Limiter(), **options) as limit:
        before = redis.cli("HLEN", STATE), redis.cli("ZCARD", ORDER)
        await map_settled(job, range(1000), limiter=limit, key=int)
        await until(as_it_was)
        standby = limit._limits._standby
        assert not (limit._scheduler.keys.states or limit._limits._tokens)
        assert not (standby._pauses or standby._passed_on)


# Pauses, and the local limiter that stands in


async def test_a_process_can_pause_a_key_that_its_function_fails_for(two_backends, redis):
    async with connect(redis, per_key={}.__getitem__) as a, connect(redis, per_key=always(1)) as b:
        await a.pause(key="k")
        assert await frees(b, "kx") == [0, 1]
        await a.resume(key="k")
        assert await is_free(b, key="k")
        with pytest.raises(TypeError, match="shared through Redis"):
            await a.pause(key=object())
    assert redis.cli("DBSIZE") == "0"


async def test_the_standby_follows_each_keys_pause_and_resume(two_backends, redis):
    local = Limiter()
    async with connect(redis) as other:
        await other.pause(key="earlier")
        async with connect(redis, on_outage=local) as limit:
            await limit.pause(key="own")
            for key in ("later", "resumed"):
                await other.pause(600, key=key)
            for key in ("refused", "forgiven"):
                with pytest.raises(RetryAfter):
                    async with limit.slot(key=key):
                        raise RetryAfter(600)
            await limit.statistics()
            for key in ("resumed", "forgiven"):
                await other.resume(key=key)
            await until(lambda: is_free(local, key="forgiven"))
            redis.kill()
            await in_outage(limit)
            assert await frees(limit, ["earlier", "own", "later", "refused"]) == [0] * 4
            assert await frees(limit, ["resumed", "forgiven", None]) == [1] * 3
    assert await frees(local, ["earlier", "own"]) == [1, 1]


async def test_the_standby_learns_of_a_resume_that_it_missed(two_backends, redis):
    local = Limiter()
    async with proxy_to(redis) as proxy, connect(redis) as other:
        await other.pause(key="k")
        await other.pause()
        async with connect(proxy, on_outage=local) as limit:
            await until(lambda: echo(local.statistics().paused))
            proxy.blocked = True
            proxy.drop()
            await in_outage(limit)
            assert not await is_free(limit, key="k")
            await other.resume(key="k")
            await other.resume()
            await other.pause(1)
            proxy.blocked = False
            await until(lambda: is_free(local, key="k"))


@pytest.mark.parametrize("slots", [0, 3])
async def test_max_pending_holds_in_an_outage(two_backends, redis, slots):
    async def caller():
        try:
            await limit.run(anyio.sleep_forever)
        except Rejected as error:
            shed.append(error.reason)

    shed = []
    async with connect(
        redis, max_pending=2, on_outage=Limiter(slots) if slots else "wait"
    ) as limit:
        redis.kill()
        await in_outage(limit)
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(caller)
            await until(lambda: echo(len(shed) + limit.active_count >= 6))
            assert (limit.active_count, limit.pending_count) == (slots, 2)
            assert set(shed) == {"full"}
            tasks.cancel_scope.cancel()
        assert idle(limit)


async def test_a_caller_that_the_breaker_holds_is_not_shed_for_those_that_ask(two_backends, redis):
    async def fail():
        raise ConnectionError

    breaker = Breaker(ConnectionError, failures=1)
    async with connect(redis, max_pending=1, breaker=breaker) as limit:
        with pytest.raises(ConnectionError):
            await limit.run(fail, key="down")
        async with anyio.create_task_group() as tasks:
            for key in ["up"] * 5 + ["down"] + ["up"] * 5:
                tasks.start_soon(limit(echo, key=key))
        assert (await limit.statistics()).succeeded == 11
        assert not limit._callers._undecided
