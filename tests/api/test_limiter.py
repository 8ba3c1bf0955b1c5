import asyncio
import contextlib
import dataclasses
import inspect
import math
import subprocess
import sys
import threading

import anyio
import pytest
import trio
from helpers import Probe, background, boom, checkpoints, echo, idle
from loops import BACKENDS, OTHER_LOOP, now, on_trio, run, settle, task_count

from runpool import (
    JobCancelled,
    Limiter,
    Queue,
    Rate,
    Retry,
    Statistics,
    current_job,
    for_each,
    map_settled,
)


async def hold(limit, seconds):
    async with limit:
        await anyio.sleep(seconds)


async def test_every_way_in_shares_the_cap_in_arrival_order(clock):
    limit, probe = Limiter(2), Probe()

    async def block(item):
        async with limit:
            await probe(item)

    async def slot(item):
        async with limit.slot():
            await probe(item)

    ways = [block, slot, limit(probe), lambda item: limit.run(probe, item)] * 2
    async with background() as tasks:
        for item, way in enumerate(ways):
            await tasks.start(item, way, item)
        assert (limit.active_count, limit.pending_count) == (2, 6)
        assert "2 active, 6 pending" in repr(limit)
    assert sorted(probe.starts) == [(item, item // 2) for item in range(8)]
    assert idle(limit)


async def test_the_wrapper_keeps_name_docstring_and_signature_and_works_on_methods(clock):
    limit = Limiter(1)

    class Client:
        @limit(priority=lambda self, path, *, query="": len(query))
        async def get(self, path: str, *, query: str = "") -> str:
            """Fetch."""
            return self, path, query, limit.active_count

    client = Client()
    assert await client.get("/", query="q") == (client, "/", "q", 1)
    assert (Client.get.__name__, Client.get.__doc__) == ("get", "Fetch.")
    assert str(inspect.signature(client.get)) == "(path: str, *, query: str = '') -> str"
    assert inspect.iscoroutinefunction(Client.get)


async def test_a_wrappers_keyword_arguments_are_never_taken_for_options(clock):
    async def job(**kwargs):
        return kwargs

    kwargs = {"timeout": "x", "key": [], "fn": 1, "name": 2, "self": 3}
    assert await Limiter(1)(job, priority=lambda **_: 1)(**kwargs) == kwargs


async def test_higher_priority_first_then_arrival_and_light_jobs_do_not_overtake(clock):
    limit, probe = Limiter(3), Probe()
    async with background() as tasks:
        await tasks.start(0, limit.run, probe, "first", weight=2)
        await tasks.start(1, limit.run, probe, "heavy", weight=3)
        await tasks.start(2, limit.run, probe, "light")
        await tasks.start(3, limit.run, probe, "low", priority=-1, weight=3)
        await tasks.start(4, limit.run, probe, "urgent", priority=0.5)
    assert probe.starts == [("first", 0), ("urgent", 0), ("heavy", 1), ("light", 2), ("low", 3)]


async def test_cancelling_a_heavy_waiter_lets_those_behind_it_through(clock):
    limit, probe = Limiter(2), Probe(10)
    async with background() as tasks:
        await tasks.start("a", limit.run, probe, "a")
        await tasks.start("heavy", limit.run, probe, "heavy", weight=2)
        await tasks.start("b", limit.run, probe, "b")
        await anyio.sleep(1)
        tasks.scopes["heavy"].cancel()
    assert probe.starts == [("a", 0), ("b", 1)]


async def test_huge_weights_cost_no_more_than_small_ones(clock):
    limit, probe = Limiter(10**12), Probe()
    await for_each(probe, range(4), limiter=limit, weight=5 * 10**11)
    assert probe.times == [0, 0, 1, 1]


async def test_a_holder_that_re_enters_goes_to_the_back(clock):
    limit, probe = Limiter(1), Probe()

    async def greedy():
        for _ in range(2):
            async with limit:
                await probe("greedy")

    async with background() as tasks:
        await tasks.start("greedy", greedy)
        for item in range(20):
            await tasks.start(item, limit.run, probe, item)
    assert probe.items == ["greedy", *range(20), "greedy"]


@pytest.mark.parametrize("release_first", [True, False])
@pytest.mark.parametrize("native", [True, False])
async def test_release_and_cancellation_in_one_tick(clock, release_first, native):
    limit, probe = Limiter(1, rate=Rate(2, per=100)), Probe()
    async with background() as tasks:
        async with limit:
            if native and not on_trio():
                cancel = (task := asyncio.create_task(limit.run(probe, "b"))).cancel
                await settle()
            else:
                await tasks.start("b", limit.run, probe, "b")
                cancel, task = tasks.scopes["b"].cancel, None
            await tasks.start("c", limit.run, probe, "c")
            if not release_first:
                cancel()
        cancel()
    assert probe.starts == [("c", 0)]
    assert idle(limit)
    assert task is None or task.cancelled()


async def test_resizing_starts_waiters_at_once_or_lets_holders_finish(clock):
    limit, probe = Limiter(1), Probe(10)
    async with background() as tasks:
        for item in range(6):
            await tasks.start(item, limit.run, probe, item)
        await anyio.sleep(1)
        limit.concurrency = 3
        await anyio.sleep(1)
        limit.concurrency = 1
        assert limit.concurrency == 1
    assert probe.times == [0, 1, 1, 11, 21, 31]


@pytest.mark.parametrize("change", ["resize", "pause"])
async def test_a_grant_is_taken_back_if_the_limits_change_before_it_starts(clock, change):
    limit, probe = Limiter(1), Probe()
    async with background() as tasks:
        async with limit:
            for item in range(3):
                await tasks.start(item, limit.run, probe, item)
        if change == "resize":
            limit.concurrency = 3
            limit.concurrency = 1
        else:
            limit.pause(5)
    start = 0 if change == "resize" else 5
    assert probe.starts == [(item, start + item) for item in range(3)]


async def test_a_waiter_that_a_smaller_cap_can_never_fit_fails_and_blocks_nobody(clock):
    limit, probe = Limiter(3), Probe()
    async with background() as tasks:
        await tasks.start("a", limit.run, probe, "a")
        await tasks.start("heavy", limit.run, probe, "heavy", weight=3)
        await tasks.start("fits", limit.run, probe, "fits", weight=2)
        limit.concurrency = 2
    assert "never fit" in str(tasks.errors["heavy"])
    assert probe.starts == [("a", 0), ("fits", 1)]


async def test_clear_queue_fails_every_waiter_and_spares_holders(clock):
    limit, probe = Limiter(1), Probe()
    async with background() as tasks:
        await tasks.start("backing off", limit.run, boom, retry=Retry(backoff=50))
        await tasks.start("holder", limit.run, probe, "holder")
        await tasks.start("run", limit.run, probe)
        await tasks.start("block", hold, limit, 1)
        await tasks.start("map", map_settled, probe, range(5), limiter=limit)
        assert limit.clear_queue() == 4
        assert limit.pending_count == 0
    assert set(tasks.errors) == {"backing off", "run", "block", "map"}
    assert all("cleared" in error.reason for error in tasks.errors.values())
    assert (probe.items, probe.cancelled) == (["holder"], [])
    assert limit.statistics().cancelled == 4


@pytest.mark.parametrize(("count", "cleared"), [(2, False), (3, True)])
async def test_a_map_at_the_limiters_cap_is_waiting_if_it_has_input_left(clock, count, cleared):
    limit = Limiter(2)
    async with background() as tasks:
        await tasks.start("map", for_each, Probe(), range(count), limiter=limit)
        assert limit.clear_queue() == cleared
    assert isinstance(tasks.errors.get("map"), JobCancelled) == cleared


async def test_a_slot_that_will_not_wait(clock):
    limit, events = Limiter(1), []
    async with limit.slot(wait=False, key="k", priority=2) as job:
        assert (job.key, job.priority, job.attempt, job.index, job.id) == ("k", 2, 1, None, None)
        limit.subscribe(events.append)
        with pytest.raises(anyio.WouldBlock):
            async with limit.slot(wait=False):
                pass
        assert [event.kind for event in events] == ["rejected"]
    assert limit.statistics() == Statistics(0, 0, 1, 0, 0, False, False, False, rejected=1)


async def test_a_slot_serves_one_block_at_a_time(clock):
    slot = Limiter(5).slot()
    for _ in range(2):
        async with slot:
            with pytest.raises(RuntimeError, match="already in use"):
                await slot.__aenter__()


async def test_a_block_may_be_left_by_another_task(clock):
    limit = Limiter(1)
    async with background() as tasks:
        await tasks.start("enter", limit.__aenter__)
    await limit.__aexit__(None, None, None)
    assert idle(limit)
    with pytest.raises(RuntimeError, match="more often"):
        await limit.__aexit__(None, None, None)


async def test_a_block_may_outlast_the_worker_that_entered_it(clock):
    limit = Limiter(2)
    async with contextlib.AsyncExitStack() as stack:
        await for_each(stack.enter_async_context, [limit, limit.slot()])
        assert limit.active_count == 2
    assert idle(limit)


async def test_statistics(clock):
    limit = Limiter(1)
    await limit.run(echo)
    with pytest.raises(ValueError):
        async with limit:
            await boom()
    with anyio.move_on_after(1):
        await hold(limit, 5)
    with anyio.move_on_after(1):
        await limit.run(anyio.sleep, 5)
    async with background() as tasks:
        await tasks.start(0, hold, limit, 1)
        assert not limit.statistics().saturated
        await tasks.start(1, hold, limit, 1)
        stats = limit.statistics()
    assert stats == Statistics(1, 1, 1, 1, 2, paused=False, rate_limited=False, saturated=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.active = 0


async def test_pauses_end_at_the_latest_deadline_or_on_resume(clock):
    limit, probe = Limiter(), Probe()
    limit.pause(5)
    limit.pause(2)
    assert limit.statistics().paused
    await limit.run(probe)
    assert not limit.statistics().paused
    async with background() as tasks:
        limit.pause()
        limit.pause(1)
        await tasks.start(0, limit.run, probe)
        await anyio.sleep(100)
        limit.resume()
    assert probe.times == [5, 106]


async def test_entering_is_a_checkpoint_and_there_is_no_background_task(clock):
    limit, before = Limiter(1, rate=Rate(2)), task_count()
    with checkpoints():
        await limit.run(echo)
    with checkpoints():
        async with limit:
            pass
    async with background() as tasks:
        await tasks.start(0, limit.run, echo)
        assert task_count() == before + 1
    with anyio.CancelScope() as scope:
        scope.cancel()
        await limit.run(boom)
    assert scope.cancelled_caught


@pytest.mark.parametrize("native", [False, True])
async def test_an_adopted_limiter_shares_its_tokens_in_turn(clock, native):
    tokens = trio.CapacityLimiter(1) if native and on_trio() else anyio.CapacityLimiter(1)
    limit, probe = Limiter(tokens), Probe()

    async def outsider(name):
        async with tokens:
            await probe(name)

    async with background() as tasks:
        await tasks.start(0, outsider, "x")
        for name in "abc":
            await tasks.start(name, limit.run, probe, name)
        assert (tokens.statistics().tasks_waiting, limit.statistics().saturated) == (1, True)
        await tasks.start(1, outsider, "y")
        await anyio.sleep(1.5)
        tasks.scopes["c"].cancel()
    assert probe.starts == [("x", 0), ("a", 1), ("y", 2), ("b", 3)]
    assert tokens.borrowed_tokens == 0
    with pytest.raises(ValueError, match="weight must be 1"):
        await limit.run(echo, weight=2)


async def test_an_adopted_token_is_taken_last_and_not_waited_for_in_vain(clock):
    tokens = anyio.CapacityLimiter(1)
    limit = Limiter(tokens, rate=Rate(1, per=10))
    await limit.run(echo)
    async with background() as tasks:
        await tasks.start("waiter", limit.run, echo)
        assert (tokens.borrowed_tokens, tokens.statistics().tasks_waiting) == (0, 0)
        async with tokens:
            await anyio.sleep(11)
            assert tokens.statistics().tasks_waiting == 1
            limit.clear_queue()
            await settle()
            assert tokens.statistics().tasks_waiting == 0
    assert isinstance(tasks.errors["waiter"], JobCancelled)
    assert tokens.borrowed_tokens == 0


async def test_a_finished_pool_does_not_wait_for_another_callers_token(clock):
    tokens = anyio.CapacityLimiter(1)
    limit = Limiter(tokens)
    async with background() as tasks, tokens:
        async with Queue(limiter=limit):
            await tasks.start(0, limit.run, echo)
        await anyio.sleep(1)
    assert (now(), tasks.errors) == (1, {})


async def test_a_map_follows_an_adopted_limiter_whoever_resizes_it(clock):
    tokens, probe = anyio.CapacityLimiter(1), Probe()
    limit = Limiter(tokens)
    async with background() as tasks:
        await tasks.start("map", for_each, probe, range(6), limiter=limit)
        tokens.total_tokens = 3
        await anyio.sleep(1.5)
        limit.concurrency = 1
    assert (probe.times, tokens.total_tokens, limit.concurrency) == ([0, 1, 1, 1, 2, 3], 1, 1)


@pytest.mark.needs_trio
def test_an_adopted_limiter_stays_on_its_backend():
    limit = Limiter(anyio.CapacityLimiter(1))
    run("asyncio", limit.run, echo)
    run("asyncio", limit.run, echo)
    with pytest.raises(RuntimeError, match="belongs to asyncio"):
        run("trio", limit.run, echo)


@pytest.mark.parametrize("first", BACKENDS)
@pytest.mark.parametrize("second", BACKENDS[:2])
def test_one_limiter_serves_one_loop_after_another(first, second):
    limit, probe = Limiter(2), Probe()

    async def cancelled_while_contended():
        with anyio.move_on_after(0.5):
            await for_each(limit(probe), range(9))

    async def whole():
        await for_each(probe, range(4), limiter=limit)
        return now()

    run(first, cancelled_while_contended)
    assert run(second, whole) == 2
    assert probe.peak == 2


@pytest.mark.parametrize("cause", ["rate", "pause", "pause outside a loop"])
def test_history_and_pauses_carry_over_to_a_clock_with_another_origin(cause):
    limit = Limiter(rate=Rate(1, per=60) if cause == "rate" else None)

    async def first():
        await anyio.sleep(1000.1)
        await limit.run(echo)
        if cause == "pause":
            limit.pause(60)

    async def second():
        await limit.run(echo)
        return now()

    run("asyncio", first)
    if cause == "pause outside a loop":
        limit.pause(60)
    assert limit.statistics().paused == (cause != "rate")
    assert 50 < run(OTHER_LOOP, second) <= 60


async def test_a_second_loop_is_refused_while_there_are_holders(clock):
    limit, errors = Limiter(5), []

    def elsewhere():
        errors.append(limit.statistics().active)
        try:
            run("asyncio", limit.run, echo)
        except RuntimeError as error:
            errors.append(str(error))

    async with limit:
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    assert errors[0] == 1
    assert "another event loop" in errors[1]
    assert idle(limit)


async def test_option_functions_get_a_wrappers_keyword_arguments(clock):
    @Limiter()(key=lambda url, host="default": (url, host))
    async def job(url, host=None):
        return current_job().key

    assert await job("u", host="h") == ("u", "h")


async def test_a_blocks_ending_is_reported_as_it_was(clock):
    limit, events = Limiter(), []
    limit.subscribe(lambda e: e.run_time is not None and events.append((e.kind, type(e.error))))
    for block in (lambda: limit, limit.slot):
        with pytest.raises(ValueError):
            async with block():
                await boom()
        with anyio.move_on_after(1):
            async with block():
                await anyio.sleep(2)
    assert events == [("failed", ValueError), ("cancelled", type(None))] * 2


async def test_each_block_gives_back_its_own_slot(clock):
    a, b, times = Limiter(9), Limiter(9), []
    a.subscribe(lambda event: event.kind == "succeeded" and times.append(event.run_time))

    async def job(_):
        await a.__aenter__()
        await anyio.sleep(1)
        async with b, a.slot() as slot:
            await anyio.sleep(2)
            await a.__aexit__(None, None, None)
            assert (a.active_count, b.active_count, slot.index) == (2, 1, 0)

    async with background() as tasks:
        await tasks.start(0, hold, a, 10)
        await anyio.sleep(1)
        await for_each(job, [0])
    assert times == [3, 2, 10]


async def test_a_maps_own_concurrency_counts_jobs_not_weights(clock):
    probe = Probe()
    await for_each(probe, range(4), concurrency=2, limiter=Limiter(10), weight=5)
    assert probe.times == [0, 0, 1, 1]


async def test_a_waiter_too_heavy_for_the_cap_that_its_queue_falls_back_to(clock):
    limit = Limiter(100)
    async with Queue(limiter=limit) as queue:
        queue.add(anyio.sleep, 1, weight=60)
        heavy = queue.add(echo, weight=60)
        await settle()
        limit.concurrency = math.inf
        with pytest.raises(ValueError, match="weight of 60 can never fit a concurrency of 32"):
            await heavy


@pytest.mark.parametrize("door", ["run", "block", "map"])
def test_a_limiter_outlives_a_loop_that_was_closed_with_callers_waiting(door):
    program = f"""if True:
        import asyncio, gc, runpool

        limit = runpool.Limiter(2, rate=runpool.Rate(100))

        async def block():
            async with limit:
                await asyncio.sleep(100)

        doors = dict(
            run=lambda: limit.run(asyncio.sleep, 100),
            block=block,
            map=lambda: runpool.for_each(asyncio.sleep, [100] * 3, limiter=limit),
        )
        loop = asyncio.new_event_loop()
        tasks = [loop.create_task(doors["{door}"]()) for _ in range(5)]
        loop.run_until_complete(asyncio.sleep(0.02))
        loop.close()
        del tasks
        for _ in range(2):
            print(asyncio.run(runpool.map_concurrent(limit(asyncio.sleep), [0] * 3)))
            gc.collect()
        print(limit.active_count, limit.pending_count)
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout.splitlines() == ["[None, None, None]"] * 2 + ["0 0"], ran.stderr
