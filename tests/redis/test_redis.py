"""RedisLimiter while Redis is healthy."""

import enum
import itertools
import math
import pickle
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import anyio
import numpy
import pytest
from helpers import Probe, echo, idle
from loops import run
from redis_helpers import Worker, connect, counts, is_free, proxy_to, until
from sweep import WAYS, cancel_after

from runpool import (
    Bucket,
    Limiter,
    Queue,
    Rate,
    RetryAfter,
    RunpoolError,
    batched,
    for_each,
    map_concurrent,
)
from runpool.redis import LeaseLost, RedisLimiter, StoreUnavailable


def test_cap_and_rate_hold_across_processes_whose_clocks_disagree(redis):
    options = {"concurrency": 3, "rate": [20, 0.5], "jobs": 25, "seconds": 0.02}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(redis, backend, skew=skew, **options))
            for backend, skew in [("asyncio", 3600), ("trio", -3600), ("asyncio", 0), ("trio", 7)]
        ]
        timeline = sorted(event for worker in workers for event in worker.timeline())
    assert max(itertools.accumulate(1 if what == "start" else -1 for _, what in timeline)) == 3
    starts = [time for time, what in timeline if what == "start"]
    assert len(starts) == 100
    assert min(late - early for early, late in zip(starts, starts[20:], strict=False)) >= 0.5


async def test_priority_then_arrival_is_global(two_backends, redis):
    with ExitStack() as stack:
        async with connect(redis, concurrency=1) as limit, limit:
            workers = []
            for priority in (0, 0, 5, -1, 0):
                worker = Worker(redis, concurrency=1, seconds=0, priority=priority)
                workers.append(stack.enter_context(worker))
                await counts(limit, 1, len(workers))
        starts = [worker.timeline()[0] for worker in workers]
    assert sorted(range(5), key=starts.__getitem__) == [2, 0, 1, 4, 3]


async def test_batches_are_charged_in_full_and_fill_while_they_ask(two_backends, redis):
    async def call(items):
        sizes.append(len(items))

    sizes, budget = [], Bucket(30, unit="tokens")
    async with connect(redis, concurrency=1, rate=budget) as limit:
        one = batched(call, 10, wait=0, limiter=limit, cost={"tokens": 2})
        async with anyio.create_task_group() as tasks, limit.slot(cost={"tokens": 0}):
            for _ in range(15):
                tasks.start_soon(one, None)
                await anyio.sleep(0.005)
        assert sum(sizes) == 15 and len(sizes) <= 3
        with pytest.raises(anyio.WouldBlock):
            async with limit.slot(cost={"tokens": 1}, wait=False):
                pass


async def test_nothing_is_sent_while_idle_or_waiting(real_clock, redis):
    async def job():
        started.set()
        await anyio.sleep_forever()

    started = anyio.Event()
    limits = {"concurrency": 1, "rate": Rate(2, per=60), "per_key": 1}
    async with connect(redis, **limits) as a, connect(redis, **limits) as b:
        async with anyio.create_task_group() as group:
            for limit in (a, b, a, b):
                group.start_soon(limit(job, key="k"))
            await started.wait()
            for limit in (a, b):  # so that the news of that start has been sent
                await counts(limit, 1, 3)
            redis.cli("CONFIG", "RESETSTAT")
            await anyio.sleep(0.5)
            assert set(redis.command_stats()) == {"config|resetstat"}
            group.cancel_scope.cancel()


async def test_a_call_that_redis_asks_for_carries_what_the_granted_job_has_to_say(
    real_clock, redis
):
    async with (
        proxy_to(redis) as proxy,
        connect(redis, concurrency=3) as a,
        connect(proxy, concurrency=3) as b,
        anyio.create_task_group() as group,
    ):
        async with a.slot(weight=3):
            for _ in range(2):
                group.start_soon(brief_block, b)
            await counts(b, 1, 2)
            proxy.sent = b""
        await counts(a, 0, 0)  # b is sent one of its two grants, and is asked to call for the other
    first_ops = proxy.sent.split(b'"ops": ')[1]
    assert first_ops.startswith(b'[["release"')


async def brief_block(limit):
    async with limit:
        pass


async def test_a_long_job_keeps_its_slot(two_backends, redis):
    async with connect(redis, concurrency=1, lease=0.9) as a, connect(redis, concurrency=1) as b:
        async with a:
            for _ in range(5):
                await anyio.sleep(0.5)
                assert not await is_free(b)


@pytest.mark.parametrize("role", ["holder", "waiter"])
async def test_a_killed_process_is_gone_within_a_lease_and_a_heartbeat(two_backends, redis, role):
    async with connect(redis, concurrency=1, lease=1.2) as limit:
        if role == "waiter":
            await limit.pause()
        with Worker(redis, concurrency=1, lease=1.2, seconds=99) as worker:
            await counts(limit, role == "holder", role == "waiter")
            worker.process.kill()
            await limit.resume()
            with anyio.fail_after(1.2 + 0.2 + 0.6):
                await limit.run(echo)
        await counts(limit, 0, 0)


async def test_a_stopped_holder_loses_its_slot_and_learns_of_it_on_waking(two_backends, redis):
    async with connect(redis, concurrency=1, lease=1) as limit:
        with Worker(redis, two_backends, concurrency=1, lease=1, seconds=99) as worker:
            await worker.says("start")
            worker.process.send_signal(signal.SIGSTOP)
            async with limit:
                worker.process.send_signal(signal.SIGCONT)
                await worker.says("lost")
                await counts(limit, 1, 0)


async def test_a_stopped_waiter_does_not_act_on_a_stale_grant(two_backends, redis):
    async with connect(redis, concurrency=1, lease=1) as limit:
        await limit.pause()
        with Worker(redis, two_backends, concurrency=1, lease=1, seconds=0) as worker:
            await counts(limit, 0, 1)
            worker.process.send_signal(signal.SIGSTOP)
            await limit.resume()
            async with limit:
                worker.process.send_signal(signal.SIGCONT)
                await counts(limit, 1, 1)
                released = time.monotonic()
            assert float((await worker.says("start"))[1]) > released


@pytest.mark.parametrize(("backend", "way"), [each for each in WAYS if "twice" in each.id])
@pytest.mark.parametrize("from_connecting", [False, True])
def test_cancellation_at_any_step_leaks_nothing(redis, backend, way, from_connecting):
    limits = {"concurrency": 2, "per_key": 1, "lease": 600}

    async def jobs(limit):
        await limit.run(echo, key="k")
        async with limit.slot(key=None):
            await anyio.lowlevel.checkpoint()
        await for_each(echo, "aab", limiter=limit, key=str)

    async def whole():
        async with connect(redis, **limits) as limit:
            await jobs(limit)

    async def main():
        async with connect(redis, **limits) as limit:
            for steps in itertools.count(step=5 if from_connecting else 1):
                scenario = whole if from_connecting else lambda: jobs(limit)
                finished = await cancel_after(steps, way, scenario, pause=0.001)
                stats = await limit.statistics()
                assert (stats.active, stats.pending, idle(limit)) == (0, 0, True)
                if finished:
                    return steps

    assert run(backend, main, jumping=False) > 5
    assert redis.cli("DBSIZE") == "0"


async def test_leaving_the_block_gives_everything_back_at_once(real_clock, redis):
    errors = []

    async def outlives(limit):
        try:
            await limit.run(anyio.sleep_forever)
        except RunpoolError as error:
            errors.append(type(error))

    async with connect(redis, concurrency=1) as other, anyio.create_task_group() as group:
        with pytest.raises(KeyError):
            async with connect(redis, concurrency=1) as limit:
                for _ in range(2):
                    group.start_soon(outlives, limit)
                await counts(limit, 1, 1)
                await anyio.sleep(0.01)
                raise KeyError
        assert await is_free(other)
    assert set(errors) == {LeaseLost, StoreUnavailable}
    for attempt in (limit.statistics, lambda: limit.run(echo)):
        with pytest.raises(StoreUnavailable, match="block has ended"):
            await attempt()


async def test_different_limits_are_refused_unless_overwritten(real_clock, redis):
    rates = [Rate(5, per=60), Bucket(9, unit="tokens")]
    async with connect(redis, concurrency=2, rate=rates) as first:
        respelt = [Bucket(9.0, unit="tokens"), Rate(5.0, per=timedelta(minutes=1))]
        async with connect(redis, concurrency=2.0, rate=respelt, lease=5):
            pass
        with pytest.raises(
            ValueError, match=r"concurrency=2, rate=.*Rate.* asks for concurrency=3"
        ):
            async with connect(redis, concurrency=3):
                pass
        async with connect(redis, concurrency=3, overwrite=True):
            await until(lambda: echo(first.concurrency == 3))
        assert (first.rate, "concurrency=3" in repr(first)) == (None, True)
    async with connect(redis, concurrency=4) as later:
        assert later.concurrency == 4


async def test_changes_at_the_same_moment_both_hold(real_clock, redis):
    async with connect(redis) as a, connect(redis) as b:
        async with anyio.create_task_group() as group:
            group.start_soon(a.set_concurrency, 7)
            group.start_soon(b.set_rate, Rate(3))
        await a.statistics()
        assert (a.concurrency, a.rate) == (7, Rate(3))


async def test_pauses_and_spent_rates_reach_and_outlive_other_processes(real_clock, redis):
    limits = {"rate": Rate(3, per=60)}
    async with connect(redis, **limits) as limit:
        with pytest.raises(RetryAfter):
            async with limit.slot(key="slow"):
                raise RetryAfter(60)
    async with connect(redis, **limits) as limit:
        assert [await is_free(limit, key=key) for key in ("slow", "b", "c", "d")] == [0, 1, 1, 0]


async def test_keys_are_versioned_share_one_tag_and_expire(two_backends, redis):
    rates = [Rate(5, per=0.3), Rate(5, per=0.3, from_finish=True), Bucket(5, refill=5, every=0.3)]
    with Worker(redis, seconds=99, lease=0.5, concurrency=1, jobs=2, per_key=1) as worker:
        await worker.says("start")
    for name, budget in [("other", []), ("budget", [Bucket(9, unit="t")])]:
        async with connect(redis, name=name, rate=rates + budget, per_key_rate=rates) as limit:
            await for_each(
                echo, range(4), limiter=limit, key=str, cost={"t": 1} if budget else None
            )
            await limit.pause(0.3)
            keys = redis.cli("KEYS", f"*{{{name}}}*").split()
        assert {f"runpool:2:{{{name}}}:state", f"runpool:2:{{{name}}}:order"} < set(keys)
        assert all(key.startswith(("runpool:2:{", "runpool:1:{")) for key in keys)
    await until(lambda: echo(all("{budget}" in key for key in redis.cli("KEYS", "*").split())), 5)
    state = "runpool:2:{budget}:state"
    assert redis.cli("TTL", state) == "-1"
    async with connect(redis, name="budget", rate=rates + budget, per_key_rate=rates) as limit:

        async def only_the_budget_is_left():
            await limit.statistics()
            kinds = [field.partition(":")[0] for field in redis.cli("HKEYS", state).split()]
            return sorted(kinds) == ["begun", "client", "core", "meter"]

        await until(only_the_budget_is_left)
        await limit.refill(9, unit="t")
    assert redis.cli("KEYS", "*") == ""


async def test_a_scripts_work_does_not_grow_with_a_rate_or_a_cost(two_backends, redis):
    async def commands(size):
        async with connect(redis, name=str(size), rate=Rate(size, per=60, unit="t")) as limit:
            await for_each(echo, range(size // 2), limiter=limit, cost={"t": 1}, concurrency=200)
            await limit.statistics()
            redis.cli("CONFIG", "RESETSTAT")
            assert not await is_free(limit, cost={"t": size})
            assert await is_free(limit, cost={"t": size // 2})
            await limit.statistics()
            return redis.command_stats()["hget"]["calls"]

    assert await commands(20_000) < 300


class Colour(enum.Enum):
    RED = 1


async def test_names_keys_and_units_stay_text_and_never_collide(two_backends, redis):
    texts = [
        "a",
        "{a}",
        "a}",
        "a:b",
        "a%3Ab",
        "a|",
        "a b",
        "A",
        "é",
        "e\u0301",
        "日本",
        "\0",
        "\ud800",
    ]
    others = ["", "1", 1, 1.5, b"a", ("a", "b"), ("a,s.b",), (("a",), "b"), (), (None,)]
    keys = [*texts, *others, uuid.UUID(int=1), Colour.RED]
    limits = {"per_key_rate": Rate(1, per=60, unit="{ü}: x")}
    cost = {"{ü}: x": 1}
    async with connect(redis, **limits) as a, connect(redis, **limits) as b:
        assert all([await is_free(a, key=key, cost=cost) for key in keys])
        assert not any([await is_free(b, key=key, cost=cost) for key in [*keys, 1.0, True]])
        with pytest.raises(TypeError, match="shared through Redis"):
            await a.run(echo, key=object(), cost=cost)
    for expected in (True, False):
        for name in texts:
            async with connect(redis, name=name, rate=Bucket(1)) as limit:
                assert await is_free(limit) == expected


async def test_a_stopped_waiter_does_not_keep_other_keys_waiting(two_backends, redis):
    options, probe = {"per_key_rate": Rate(1, per=0.1), "lease": 6}, Probe(0)
    async with connect(redis, **options) as limit, proxy_to(redis) as proxy:
        async with connect(proxy, **options) as other, anyio.create_task_group() as group:
            group.start_soon(lambda: for_each(echo, range(99), limiter=other, key="a"))
            await anyio.sleep(0.25)
            proxy.blocked = True
            proxy.drop()
            with anyio.fail_after(3.5):  # a heartbeat for each would take seven seconds
                await for_each(probe, range(8), limiter=limit, key="b")
            group.cancel_scope.cancel()


async def test_an_impatient_job_is_not_refused_because_the_script_took_a_break(two_backends, redis):
    async with connect(redis, rate=Rate(400, per=0.6, unit="t")) as limit:
        free = await map_concurrent(
            lambda _: is_free(limit, cost={"t": 1}), range(399), concurrency=399
        )
        assert all(free)
        await anyio.sleep(0.4)
        assert await is_free(limit, cost={"t": 1})
        await anyio.sleep(0.3)
        assert await is_free(limit, cost={"t": 399})


async def test_a_long_queue_sends_redis_only_what_it_has_room_for(real_clock, redis):
    async with connect(redis, concurrency=2) as a, connect(redis, concurrency=2) as b:
        async with Queue(3, limiter=a) as queue:
            for _ in range(500):
                queue.add(Probe(0.2))
            await counts(b, 2, 1)
            assert (await a.statistics()).pending == queue.clear() == 498


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": ""}, "name must be"),
        ({"name": 5}, "name must be"),
        ({"lease": 0}, "lease must be"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"on_outage": "ignore"}, "on_outage"),
        ({"on_lease_lost": Limiter()}, "on_lease_lost must be"),
        ({"url": 6379}, "url must be"),
        *[
            ({"url": url}, "url must look like")
            for url in (
                "localhost:6379",
                "redis://",
                "redis://u:hunter/2@h",
                "redis://u:1#hunter@h",
                "redis://u:1?hunter@h",
            )
        ],
    ],
)
async def test_bad_input(two_backends, options, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        async with RedisLimiter.connect(**{"url": "unix:///nowhere", "name": "t"} | options):
            pass
    assert "hunter" not in str(caught.value)


def test_it_is_made_by_connect_and_its_errors_pickle():
    with pytest.raises(TypeError, match=r"RedisLimiter\.connect"):
        RedisLimiter("redis://", name="t")
    for error in (LeaseLost("why"), StoreUnavailable("why")):
        assert pickle.loads(pickle.dumps(error)).args == ("why",)


def test_coredis_is_optional():
    code = (
        "import sys, runpool\n"
        "assert not {'coredis', 'tqdm', 'trio'} & set(sys.modules)\n"
        "sys.modules['coredis'] = None\n"
        "import runpool.redis"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: runpool.redis needs coredis: install" in result.stderr


async def test_a_process_that_restarts_with_the_first_limits_joins_the_live_ones(real_clock, redis):
    async with connect(redis, concurrency=10) as first:
        await first.set_concurrency(5)
        for asked in (10, 5):
            async with connect(redis, concurrency=asked) as restarted:
                assert restarted.concurrency == 5
        with pytest.raises(ValueError, match="in use with concurrency=5"):
            async with connect(redis, concurrency=7):
                pass


async def test_live_limits_survive_a_flush_that_a_newcomer_finds_first(two_backends, redis):
    async with connect(redis, concurrency=10, lease=3) as first:
        await first.set_concurrency(5)
        redis.cli("FLUSHALL")
        async with connect(redis, concurrency=10, lease=3) as newcomer:
            assert (first.concurrency, newcomer.concurrency) == (5, 5)


async def test_one_name_in_two_databases_is_two_limiters(two_backends, redis):
    async with connect(redis, concurrency=1) as first, first:
        with anyio.fail_after(3):
            async with connect(f"{redis.url}/3", concurrency=1) as second:
                assert await is_free(second)


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


async def test_keys_that_are_equal_are_one_key_whatever_their_types(two_backends, redis):
    alike = [
        [1, numpy.int64(1), Decimal(1), Fraction(1), numpy.float32(1), 1 + 0j],
        [0.5, Decimal("0.5"), Fraction(1, 2), numpy.float32(0.5)],
        [Decimal("0.1"), Fraction(1, 10)],
        [0.1],
        [math.inf, Decimal("Infinity")],
        [10**400, Decimal(10**400)],
        [Rights(0), Rights.READ & Rights.WRITE],
        [Rights.READ | Rights.WRITE],
    ]
    async with connect(redis, per_key_rate=Bucket(1)) as limit:
        for keys in alike:
            assert [await is_free(limit, key=key) for key in keys] == [True] + [False] * len(
                keys[1:]
            )


async def test_a_loop_that_is_always_slow_still_starts_its_jobs(two_backends, redis):
    async def hog():
        while True:
            time.sleep(0.15)
            await anyio.lowlevel.checkpoint()

    async with connect(redis, rate=Rate(9)) as limit, anyio.create_task_group() as group:
        group.start_soon(hog)
        with anyio.fail_after(20):
            assert await limit.run(echo, 1) == 1
        group.cancel_scope.cancel()


async def test_processes_that_start_together_count_the_time_that_has_passed(two_backends, redis):
    options, free = {"rate": Rate(1, per=1.5), "lease": 0.6}, []

    async def join():
        async with connect(redis, **options) as limit:
            await anyio.sleep(0.6)
            free.append(await is_free(limit))

    async with connect(redis, **options) as limit:
        await limit.run(echo)
    await anyio.sleep(1.1)
    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(join)
    assert free.count(True) == 1


async def test_a_call_that_is_held_up_does_not_set_the_clock_back(two_backends, redis):
    async with connect(redis, rate=Rate(1, per=1)) as limit, anyio.create_task_group() as group:
        await limit.run(echo)
        await limit.statistics()
        redis.freeze()
        group.start_soon(limit.statistics)
        await anyio.sleep(1.1)
        redis.thaw()
        assert await is_free(limit)


@pytest.mark.parametrize("queued", [False, True])
async def test_a_correction_is_charged_after_the_lease_has_run_out(two_backends, redis, queued):
    options = {"rate": Bucket(10, unit="t"), "lease": 0.6}
    async with proxy_to(redis) as proxy, connect(proxy, **options) as limit:
        async with connect(redis, **options) as other, limit.slot(cost={"t": 1}) as job:
            job.correct_cost(t=2)
            await counts(limit, 1, 0)
            proxy.blocked = True
            proxy.drop()
            await counts(other, 0, 0)
            proxy.blocked = queued
            if not queued:
                await counts(limit, 1, 0)
            job.correct_cost(t=7)
            proxy.blocked = False
            await counts(limit, 1, 0)
        assert [await is_free(limit, cost={"t": n}) for n in (4, 3)] == [False, True]


@pytest.mark.parametrize("from_finish", [False, True])
async def test_a_change_to_from_finish_or_back_counts_running_jobs(
    two_backends, redis, from_finish
):
    async with connect(redis, rate=Rate(1, per=0.2, from_finish=not from_finish)) as limit, limit:
        await limit.set_rate(Rate(1, per=0.2, from_finish=from_finish))
        await anyio.sleep(0.3)
        assert await is_free(limit) != from_finish


async def test_a_refund_never_comes_out_of_another_jobs_charge(two_backends, redis):
    async with connect(redis, rate=Rate(100, per=0.4, unit="t")) as limit:
        async with limit.slot(cost={"t": 100}) as first:
            await anyio.sleep(0.55)
            await limit.statistics()
            await limit.run(echo, cost={"t": 100})
            await limit.set_rate(Rate(100, per=60, unit="t"))
            first.correct_cost(t=0)
        assert not await is_free(limit, cost={"t": 100})


async def test_a_higher_cap_for_each_key_wakes_those_who_wait(two_backends, redis):
    async with connect(redis, per_key=1) as limit, limit.slot(key="k") as job:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: limit.run(echo, key="k"))
            await counts(limit, 1, 1)
            job.correct_cost()
            async with connect(redis, per_key=5, overwrite=True):
                await counts(limit, 1, 0)


async def test_a_flush_does_not_forget_the_limits_that_the_name_began_with(two_backends, redis):
    async with connect(redis, concurrency=10, lease=3) as creator:
        await creator.set_concurrency(5)
        async with connect(redis, concurrency=5, lease=3) as later:
            redis.cli("FLUSHALL")
            await counts(later, 0, 0)
            async with connect(redis, concurrency=10, lease=3) as restarted:
                assert restarted.concurrency == 5
