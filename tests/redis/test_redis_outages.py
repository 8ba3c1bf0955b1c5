"""RedisLimiter while the server or the network fails."""

import itertools
import re
import time

import anyio
import pytest
from helpers import Probe, echo, idle
from redis_helpers import Worker, connect, counts, is_free, proxy_to, until
from redis_servers import Server

from runpool import (
    Bucket,
    Limiter,
    Queue,
    Rate,
    Retry,
    RetryAfter,
    current_job,
    for_each,
    map_settled,
)
from runpool.redis import LeaseLost, StoreUnavailable

FAILURES = pytest.mark.parametrize(
    ("fail", "recover"), [(Server.kill, Server.start), (Server.freeze, Server.thaw)]
)


def log(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "runpool"]


@pytest.mark.parametrize("op", [b'"ask"', b'"release"', b'"refill"'])
async def test_a_lost_reply_is_harmless(two_backends, redis, op, caplog):
    async with proxy_to(redis) as proxy, connect(proxy, concurrency=1, rate=Bucket(3)) as limit:
        proxy.cut_after = op
        await for_each(echo, range(3), limiter=limit)
        await limit.refill(1)
        assert [await is_free(limit) for _ in range(2)] == [True, False]
        await counts(limit, 0, 0)
    assert (proxy.cut_after, log(caplog)) == (None, [])


async def test_a_command_that_is_repeated_much_later_is_harmless(two_backends, redis):
    limits = {"concurrency": 2, "rate": Bucket(5)}
    async with proxy_to(redis) as proxy, connect(proxy, **limits) as limit:
        await for_each(echo, range(4), limiter=limit)
        await limit.refill(1)
        async with limit:
            calls = re.findall(rb'{"epoch".*', proxy.sent)
            keys = [
                f"runpool:{part}"
                for part in ("2:{t}:state", "2:{t}:order", "1:{t}:state", "1:{t}:leases")
            ]
            sha = re.search(rb"[0-9a-f]{40}", proxy.sent)[0].decode()
            assert len(calls) > 4
            for call in [*calls, *reversed(calls)]:
                assert "epoch" in redis.cli("EVALSHA", sha, 4, *keys, call.decode().strip())
            await counts(limit, 1, 0)
        assert [await is_free(limit) for _ in range(2)] == [True, False]


async def test_a_waiter_that_is_cut_off_is_passed_over_and_keeps_its_place(two_backends, redis):
    probe = Probe(0)
    async with proxy_to(redis) as proxy, connect(proxy, concurrency=1) as waiter:
        async with connect(redis, concurrency=1) as holder, anyio.create_task_group() as group:
            async with holder:
                group.start_soon(waiter.run, probe, "cut off")
                await counts(holder, 1, 1)
                proxy.blocked = True
                proxy.drop()
            with anyio.fail_after(3):
                await holder.run(probe, "passes")
            async with holder:
                group.start_soon(holder.run, probe, "later")
                proxy.blocked = False
                await counts(waiter, 1, 2)
    assert probe.items == ["passes", "cut off", "later"]


async def test_a_hundred_drops_in_a_row(two_backends, redis):
    probe = Probe(0.001)
    async with proxy_to(redis) as proxy, connect(proxy, concurrency=2) as limit:
        async with limit, anyio.create_task_group() as group:
            group.start_soon(lambda: for_each(probe, iter(int, 1), limiter=limit, concurrency=3))
            for _ in range(100):
                done = len(probe.starts)
                proxy.drop()
                await until(lambda done=done: echo(len(probe.starts) > done + 1))
            group.cancel_scope.cancel()
        await counts(limit, 0, 0)
        assert len(redis.cli("CLIENT", "LIST").splitlines()) <= 4
    assert probe.peak == 1


@FAILURES
async def test_new_jobs_wait_out_an_outage(two_backends, redis, caplog, fail, recover):
    probe = Probe(0)
    async with connect(redis, concurrency=2, lease=2) as limit, anyio.create_task_group() as group:
        fail(redis)
        group.start_soon(lambda: for_each(probe, range(5), limiter=limit))
        await until(lambda: echo(log(caplog)))
        assert not await is_free(limit)
        with pytest.raises(StoreUnavailable):
            await limit.statistics()
        await anyio.sleep(0.3)
        assert probe.starts == []
        recover(redis)
    assert probe.items == list(range(5))
    assert ["has lost" in line for line in log(caplog)] == [True, False]


@FAILURES
async def test_or_they_raise(two_backends, redis, fail, recover):
    async with connect(redis, lease=2, on_outage="raise") as limit:
        fail(redis)
        for _ in range(2):
            results = await map_settled(echo, range(40), limiter=limit)
            assert {type(each.error) for each in results} == {StoreUnavailable}
        recover(redis)
        await counts(limit, 0, 0)
        assert await limit.run(echo, 1) == 1


@FAILURES
async def test_or_they_use_a_local_limiter_meanwhile(two_backends, redis, fail, recover):
    local, probe = Limiter(2, rate=Rate(99, unit="tokens")), Probe(0.02)
    rates = [Rate(99, unit="tokens"), Rate(99, unit="calls")]
    cost = {"tokens": 1, "calls": 1}

    async def job(item):
        await probe(item)
        current_job().correct_cost(tokens=2, calls=2)
        if item == 0 and current_job().attempt == 1:
            raise RetryAfter(0.05)

    async with connect(redis, concurrency=5, rate=rates, lease=2, on_outage=local) as limit:
        fail(redis)
        await for_each(job, range(8), limiter=limit, cost=cost, retry=Retry())
        assert (probe.peak, len(probe.starts)) == (2, 9)
        async with limit.slot(cost=cost):
            recover(redis)
            await counts(limit, 1, 0)
            await for_each(probe, range(8), limiter=limit, cost=cost)
    assert (probe.peak, idle(local)) == (4, True)


@pytest.mark.parametrize("on_outage", ["wait", "raise", "local"])
async def test_jobs_that_came_and_went_in_an_outage_leave_nothing(two_backends, redis, on_outage):
    options = {"on_outage": Limiter() if on_outage == "local" else on_outage, "lease": 2}
    async with connect(redis, concurrency=2, **options) as limit:
        redis.freeze()
        with anyio.move_on_after(2):
            async with anyio.create_task_group() as group:
                for _ in range(3):
                    group.start_soon(lambda: map_settled(echo, [0], limiter=limit))
                    await anyio.sleep(0.05)
        redis.thaw()
        await until(lambda: is_free(limit, weight=2), 5)
        await counts(limit, 0, 0)


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_grant_that_never_arrives_spends_nothing(two_backends, redis, cancelled):
    async with proxy_to(redis) as proxy, connect(proxy, rate=Bucket(3)) as limit:
        async with connect(redis, rate=Bucket(3)) as other, anyio.create_task_group() as group:
            await other.pause()
            group.start_soon(limit.run, echo)
            await counts(other, 0, 1)
            proxy.muted = True
            await other.resume()
            await counts(other, 1, 0)
            await anyio.sleep(0.4)  # by when its charge has been given a time
            if cancelled:
                group.cancel_scope.cancel()
            proxy.muted = False
            proxy.drop()
        await counts(limit, 0, 0)
        assert [await is_free(limit) for _ in range(4)] == [True, True, cancelled, False]


async def test_a_long_queue_is_refused_job_by_job(two_backends, redis):
    errors = []
    async with connect(redis, concurrency=2, on_outage="raise") as limit:
        async with Queue(limiter=limit, on_error=lambda _, error: errors.append(error)) as queue:
            redis.kill()
            for _ in range(2000):
                queue.add(echo)
    assert [type(error) for error in errors] == [StoreUnavailable] * 2000


@pytest.mark.parametrize("granted_by", ["redis", "fallback", "fallback, raised early"])
async def test_retry_after_holds_on_either_side_of_an_outage(two_backends, redis, granted_by):
    async def back():
        redis.start()
        await counts(limit, 0, 0) if "early" in granted_by else await counts(limit, 1, 0)

    async with connect(redis, lease=3, on_outage=Limiter()) as limit:
        if granted_by != "redis":
            redis.kill()
        with pytest.raises(RetryAfter):
            async with limit.slot(key="k"):
                if granted_by == "redis":
                    redis.kill()
                elif granted_by == "fallback":
                    await back()
                raise RetryAfter(30)
        if "early" in granted_by:
            await back()
        await limit.run(echo, key="other")
        assert not await is_free(limit, key="k")


async def test_grants_that_a_cut_off_process_missed_do_not_start_together(two_backends, redis):
    options, probe = {"rate": Rate(1, per=0.1), "lease": 12}, Probe(0)
    async with proxy_to(redis) as proxy, connect(proxy, **options) as limit:
        async with connect(redis, **options) as other, anyio.create_task_group() as group:
            group.start_soon(lambda: for_each(probe, range(8), limiter=limit))
            await until(lambda: echo(probe.starts))
            proxy.blocked = True
            proxy.drop()
            await anyio.sleep(0.5)
            assert (await other.statistics()).pending >= 5
            proxy.blocked = False
    assert min(b - a for a, b in itertools.pairwise(probe.times)) >= 0.1


async def test_an_outage_neither_loses_nor_repeats_a_charge_or_a_failed_call(two_backends, redis):
    options = {"rate": Bucket(10, unit="t"), "lease": 1.2}
    async with proxy_to(redis) as proxy, connect(proxy, **options) as limit:
        async with connect(redis, **options) as other:
            for lapses, real in [(False, 4), (True, 1)]:
                async with limit.slot(cost={"t": 1}) as job:
                    proxy.blocked = True
                    proxy.drop()
                    with pytest.raises(StoreUnavailable):
                        await limit.pause()
                    job.correct_cost(t=real)
                    await counts(other, 0 if lapses else 1, 0)
                    proxy.blocked = False
                    await counts(limit, 1, 0)
        assert [await is_free(limit, cost={"t": n}) for n in (6, 5)] == [False, True]


async def test_a_short_outage_harms_no_job(two_backends, redis, caplog):
    async with connect(redis, concurrency=1, lease=6) as limit, limit:
        redis.freeze()
        await anyio.sleep(2)
        redis.thaw()
        await counts(limit, 1, 0)


@pytest.mark.parametrize("way", ["run", "block", "map"])
async def test_a_cut_off_holder_is_cancelled_before_its_slot_is_given_away(
    two_backends, redis, way
):
    times = {}

    async def job(_=None):
        proxy.blocked = True
        proxy.drop()
        group.start_soon(other.run, lambda: echo(times.setdefault("next", time.monotonic())))
        try:
            await anyio.sleep_forever()
        finally:
            times["cancelled"] = time.monotonic()

    async with proxy_to(redis) as proxy, connect(proxy, concurrency=1, lease=1.5) as limit:
        async with connect(redis, concurrency=1, lease=0.6) as other:
            async with anyio.create_task_group() as group:
                with pytest.raises(LeaseLost):
                    if way == "block":
                        async with limit:
                            await job()
                    await (limit.run(job) if way == "run" else for_each(job, [0], limiter=limit))
        assert times["cancelled"] < times["next"]
        proxy.blocked = False
        await limit.run(echo)


@pytest.mark.parametrize(
    "options", [{"concurrency": 1, "on_lease_lost": "continue"}, {"rate": Rate(9), "per_key": 1}]
)
async def test_jobs_that_may_continue_or_hold_no_capped_slot_go_on(two_backends, redis, options):
    async with connect(redis, lease=0.6, **options) as limit, limit.slot(key=None):
        redis.freeze()
        await anyio.sleep(0.8)
        redis.thaw()
        await anyio.sleep(1)
        await counts(limit, 1, 0)


def restart(server):
    server.kill()
    server.start()


def restart_with_data(server):
    server.cli("SAVE")
    restart(server)


@pytest.mark.parametrize(
    "mishap",
    [restart, restart_with_data, lambda s: s.cli("FLUSHALL"), lambda s: s.cli("SCRIPT", "FLUSH")],
    ids=["restart", "restart with data", "flushall", "script flush"],
)
async def test_the_cap_holds_through_a_loss_of_state(two_backends, redis, mishap):
    async with connect(redis, concurrency=1, lease=6) as limit:
        with Worker(redis, concurrency=1, lease=6, seconds=2.5) as holder:
            await holder.says("start")
            async with anyio.create_task_group() as group:
                group.start_soon(limit.run, lambda: echo(starts.append(time.monotonic())))
                starts = []
                await counts(limit, 1, 1)
                mishap(redis)
                group.start_soon(limit.run, echo)  # this process notices first
            assert float((await holder.says("end"))[1]) < starts[0]
            assert holder.process.stdout.read() == ""


async def test_a_restart_from_an_old_snapshot_forgets_no_holder(two_backends, redis):
    options = {"concurrency": 1, "lease": 3}
    async with connect(redis, **options) as a, connect(redis, **options) as b:
        async with a:
            redis.cli("SAVE")
        await counts(a, 0, 0)
        async with anyio.create_task_group() as group, b:
            await counts(a, 1, 0)
            restart(redis)
            group.start_soon(a.run, probe := Probe(0))
            await anyio.sleep(1.2)
            assert probe.starts == []
        assert len(probe.starts) == 1


@pytest.mark.parametrize("fail", [Server.kill, Server.freeze])
async def test_connecting_to_a_dead_server_fails_whatever_on_outage_says(two_backends, redis, fail):
    fail(redis)
    with pytest.raises(StoreUnavailable, match="cannot use Redis"), anyio.fail_after(8):
        async with connect(redis, on_outage=Limiter()):
            pass


@pytest.mark.parametrize("fail", [Server.kill, Server.freeze])
async def test_leaving_the_block_does_not_hang_without_redis(two_backends, redis, fail):
    async with connect(redis, lease=2) as limit:
        await limit.run(fail := (lambda fail=fail: echo(fail(redis))))
        began = anyio.current_time()
    assert anyio.current_time() - began < 5


@pytest.mark.parametrize("way", ["block", "run", "map"])
def test_on_asyncio_clean_up_has_until_the_lease_ends(redis, way, caplog):
    steps = []

    async def main():
        async def job(_=None):
            proxy.blocked = True
            proxy.drop()
            try:
                await anyio.sleep_forever()
            finally:
                await anyio.lowlevel.checkpoint()
                steps.append("began")
                await anyio.sleep(5)  # within the usual ten seconds
                steps.append("outlived the lease")

        async with proxy_to(redis) as proxy, connect(proxy, concurrency=1, lease=2) as limit:
            with pytest.raises(LeaseLost):
                if way == "block":
                    async with limit:
                        await job()
                await (limit.run(job) if way == "run" else for_each(job, [0], limiter=limit))

    anyio.run(main)
    assert steps == ["began"]
    assert "clean-up" in caplog.text


async def test_an_aborted_script_costs_no_more_than_a_flush(two_backends, redis):
    options = {"concurrency": 1, "rate": Bucket(3), "lease": 3}
    async with connect(redis, **options) as holder, connect(redis, **options) as other, holder:
        await counts(other, 1, 0)
        # This op fails in the script when an earlier one has already written to the line.
        link = other._limits.link
        link.send("ask", {"token": "stray", "rank": "0" * 16, "weight": 1})
        link.send("no such op")
        await until(lambda: echo("errorstat_ERR" in redis.cli("INFO", "errorstats")))
        link._outbox[:] = [["look"] for _ in link._outbox]
        await counts(other, 1, 0)
        await anyio.sleep(1)
        assert not await is_free(other)
    async with connect(redis, **options) as limit:
        assert [await is_free(limit) for _ in range(3)] == [True, True, False]


async def test_another_process_lifts_a_pause_from_the_fallback_too(two_backends, redis):
    local = Limiter()
    async with connect(redis, on_outage=local) as limit, connect(redis) as other:
        with pytest.raises(RetryAfter):
            async with limit:
                raise RetryAfter(600)
        await limit.statistics()
        assert local.statistics().paused
        await other.resume()
        await until(lambda: echo(not local.statistics().paused), 3)


async def test_a_process_that_comes_back_late_does_not_undo_newer_limits(two_backends, redis):
    async with proxy_to(redis) as proxy, connect(proxy, concurrency=10, lease=0.6) as late:
        await late.set_concurrency(5)
        proxy.blocked = True
        proxy.drop()
        await until(lambda: echo(redis.cli("KEYS", "*") == ""))
        async with connect(redis, concurrency=2) as newer:
            proxy.blocked = False
            await counts(late, 0, 0)
            await counts(newer, 0, 0)
            assert (late.concurrency, newer.concurrency) == (2, 2)
