from contextlib import AsyncExitStack

import anyio
import pytest
from helpers import Probe, background, boom, echo, idle
from loops import now

from runpool import (
    Deadlock,
    Limiter,
    Queue,
    Retry,
    for_each,
    map_concurrent,
    map_settled,
    stream_concurrent,
)
from runpool._base.loops import current_loop


async def direct(limit):
    await limit.run(echo)


async def block(limit):
    async with limit:
        pass


async def nested_map(limit):
    await map_settled(echo, range(3), limiter=limit)


async def wrapped_in_a_map(limit):
    await map_settled(limit(echo), range(3), retry=Retry())


async def two_maps_deep(limit):
    await map_settled(nested_map, [limit])


async def slow_input(limit):
    async def items():
        await anyio.sleep(0.25)
        yield 1

    await for_each(echo, items(), limiter=limit)


async def stream(limit):
    async with stream_concurrent(limit(echo), range(3)) as results:
        await anyio.sleep(0.25)
        await anext(results)


async def queue(limit):
    async with Queue(limiter=limit) as inner:
        inner.add(echo)


WAYS = pytest.mark.parametrize(
    "way", [direct, block, nested_map, wrapped_in_a_map, two_maps_deep, slow_input, stream, queue]
)


@WAYS
async def test_the_last_holder_to_wait_gets_deadlock_and_the_other_goes_on(clock, way):
    limit = Limiter(2)

    async def holder(delay):
        async with limit:
            await anyio.sleep(delay)
            await way(limit)

    async with background() as tasks:
        await tasks.start("first", holder, 1)
        await tasks.start("last", holder, 2)
    assert {name: type(error) for name, error in tasks.errors.items()} == {"last": Deadlock}
    assert idle(limit)


@WAYS
async def test_deadlock_is_neither_retried_nor_an_outcome(clock, way):
    limit = Limiter(2)
    with pytest.raises(Deadlock, match="limiter or queue of its own"):
        await map_settled(way, [limit] * 2, limiter=limit, retry=Retry(backoff=10))
    assert now() < 1
    assert idle(limit)


@WAYS
async def test_nesting_is_fine_while_some_holder_can_finish(clock, way):
    limit = Limiter(2)
    async with background() as tasks:
        await tasks.start("busy", limit.run, anyio.sleep, 5)
        await limit.run(way, limit)
    assert now() == 5


async def test_a_task_that_a_holder_merely_spawned_just_waits(clock):
    limit, probe = Limiter(1), Probe()

    async def job():
        group.start_soon(limit.run, probe)
        group.start_soon(nested_map, limit)
        await anyio.sleep(3)

    async with anyio.create_task_group() as group:
        await limit.run(job)
    assert probe.times == [3]


async def test_a_wait_that_was_given_up_no_longer_counts(clock):
    limit = Limiter(2)

    async def gives_up(way):
        async with limit:
            await anyio.sleep(1)
            with anyio.move_on_after(1):
                await way(limit)
            await anyio.sleep(5)

    for way in (direct, nested_map, stream):
        async with background() as tasks, limit:
            await tasks.start("other", gives_up, way)
            await anyio.sleep(3)
            await direct(limit)
        assert not tasks.errors


async def test_a_key_deadlocks_by_itself_while_other_keys_run(clock):
    limit = Limiter(per_key=1)
    async with background() as tasks:
        await tasks.start("other", limit.run, anyio.sleep, 9, key="b")
        async with limit.slot(key="a"):
            await limit.run(echo, key="c")
            with pytest.raises(Deadlock):
                await limit.run(echo, key="a")
            with pytest.raises(Deadlock):
                await for_each(echo, [1], limiter=limit, key="a")
            assert now() == 0
            await limit.run(echo, key="b")


async def test_two_limiters_taken_in_opposite_orders(clock):
    a, b = Limiter(1), Limiter(1)

    async def both(outer, inner, delay):
        async with outer:
            await anyio.sleep(delay)
            await inner.run(echo)

    async with background() as tasks:
        await tasks.start("first", both, a, b, 1)
        await tasks.start("last", both, b, a, 2)
    assert list(tasks.errors) == ["last"]


async def test_weights_that_free_slots_cannot_cover(clock):
    limit = Limiter(3)
    async with limit.slot(weight=2):
        await limit.run(echo)
        with pytest.raises(Deadlock):
            await limit.run(echo, weight=2)


@pytest.mark.parametrize("heavy_is_first_at_once", [True, False])
async def test_a_holder_stuck_behind_a_heavy_waiter(clock, heavy_is_first_at_once):
    limit = Limiter(2)
    async with background() as tasks, limit:
        if not heavy_is_first_at_once:
            await tasks.start("busy", limit.run, anyio.sleep, 1)
            await tasks.start("light", limit.run, anyio.sleep, 1)
        await tasks.start("heavy", limit.run, echo, weight=2)
        await limit.run(echo, priority=1) if heavy_is_first_at_once else None
        with pytest.raises(Deadlock):
            await limit.run(echo)
    assert not tasks.errors


async def test_lowering_the_cap_can_close_the_trap(clock):
    limit = Limiter(2)
    async with background() as tasks:
        await tasks.start("busy", limit.run, anyio.sleep, 5)
        await tasks.start("nested", limit.run, direct, limit)
        limit.concurrency = 1
    assert isinstance(tasks.errors["nested"], Deadlock)


async def test_many_holders_are_searched_without_recursion(clock):
    limit = Limiter(1200)

    async def job(item):
        await anyio.sleep(1 if item else 2)
        await limit.run(echo)

    with pytest.raises(Deadlock, match="index 0"):
        await map_concurrent(job, range(1200), limiter=limit)


@WAYS
async def test_a_holder_whose_wait_has_just_been_cancelled_is_no_longer_stuck(clock, way):
    limit = Limiter(2)
    async with background() as tasks, limit:
        await tasks.start("other", limit.run, way, limit)
        await anyio.sleep(1)
        tasks.scopes["other"].cancel()
        await direct(limit)
    assert not tasks.errors


async def test_a_nested_job_that_comes_back_from_its_backoff(clock):
    limit, retry = Limiter(2), Retry(backoff=10)
    async with background() as tasks:
        await tasks.start("map", limit.run, lambda: for_each(boom, [0], limiter=limit, retry=retry))
        await limit.run(direct, limit)
    assert isinstance(tasks.errors["map"], Deadlock)


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_streams_consumer_needs_only_the_next_result(clock, ordered):
    async def job(item):
        await (direct(limit) if item else anyio.sleep(5))

    limit = Limiter(1)
    async with limit, stream_concurrent(job, [0, 1], ordered=ordered) as results:
        await anext(results)
        assert now() == 5
        with pytest.raises(Deadlock):
            await anext(results)


@pytest.mark.parametrize("way", [direct, nested_map])
async def test_a_wait_that_has_ended_leaves_no_record(clock, way):
    limit = Limiter(2)
    async with background() as tasks, limit:
        await tasks.start("busy", limit.run, anyio.sleep, 1)
        await way(limit)
        assert current_loop().waits == {}
    assert current_loop().held == {}


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("first_takes", [0, 1])
async def test_a_streams_consumer_is_not_stuck_behind_a_later_heavy_item(
    clock, ordered, first_takes
):
    limit, options = Limiter(3), {"ordered": ordered, "weight": lambda item: 3 if item else 1}
    async with stream_concurrent(Probe(first_takes), [0, 1], limiter=limit, **options) as results:
        async with limit.slot(priority=1):
            assert await anext(results) == 0
        assert await anext(results) == 1


@pytest.mark.parametrize("manager", [lambda limit: limit, lambda limit: limit.slot()])
@pytest.mark.parametrize("by_hand", [True, False])
async def test_a_slot_may_be_handed_to_the_task_that_is_to_leave_it(clock, manager, by_hand):
    limit, probe = Limiter(2), Probe()

    async def work(entered):
        await probe()
        await entered.__aexit__(None, None, None)

    async with anyio.create_task_group() as group:
        for _ in range(5):
            if by_hand:
                await (entered := manager(limit)).__aenter__()
            else:
                await (entered := AsyncExitStack()).enter_async_context(manager(limit))
            group.start_soon(work, entered)
    assert probe.times == [0, 0, 1, 1, 2]
    assert idle(limit)


async def test_a_deadline_does_not_put_off_the_deadlock(clock):
    limit = Limiter(1)
    async with limit:
        with pytest.raises(Deadlock), anyio.move_on_after(5):
            await direct(limit)
    assert now() == 0


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_nested_input_that_needs_the_full_outer_limiter(clock, streamed):
    limit = Limiter(1)

    async def items():
        yield 0
        yield await limit.run(echo)

    async def outer(_):
        if streamed:
            async with stream_concurrent(echo, items()) as results:
                return [each async for each in results]
        return await map_settled(echo, items())

    with pytest.raises(Deadlock):
        await map_settled(outer, [0], limiter=limit)
    assert idle(limit)
