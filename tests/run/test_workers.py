"""What a job keeps of its caller, though on asyncio its task is in none of the caller's scopes."""

import asyncio
import math
import sys

import anyio
import pytest
from helpers import echo, idle
from loops import now, stall

from runpool import Limiter, Queue, Rate, RunpoolError, for_each, map_concurrent, stream_concurrent


async def in_a_map(job, items, limiter=None):
    return await map_concurrent(job, items, concurrency=2, limiter=limiter)


async def in_a_stream(job, items, limiter=None):
    async with stream_concurrent(job, items, concurrency=2, limiter=limiter) as results:
        return [each async for each in results]


async def in_a_queue(job, items, limiter=None):
    async with Queue(2, limiter=limiter) as queue:
        return [await each for each in [queue.add(job, item) for item in items]]


async def in_a_map_in_a_map(job, items, limiter=None):
    return (await in_a_map(lambda _: in_a_map(job, items, limiter), [0]))[0]


DOORS = pytest.mark.parametrize("door", [in_a_map, in_a_stream, in_a_queue, in_a_map_in_a_map])


async def deadline_after(seconds):
    await anyio.sleep(seconds)
    return anyio.current_effective_deadline()


@DOORS
async def test_a_job_sees_its_callers_deadline(clock, door):
    assert await door(deadline_after, [0]) == [math.inf]
    with anyio.fail_after(50) as scope:
        assert await door(deadline_after, [1, 1, 1]) == [scope.deadline] * 3


@DOORS
@pytest.mark.parametrize("seconds", [0.005, 0.015, 0.1])
async def test_it_sees_it_to_the_last_moment(clock, door, seconds):
    async def job(_):
        while now() < seconds - 0.0005:
            seen.append(anyio.current_effective_deadline())
            await anyio.sleep(0.001)

    seen = []
    with anyio.move_on_after(seconds) as scope:
        await door(job, [0])
    assert seen and max(seen) <= scope.deadline + 0.021


@DOORS
async def test_a_cancellation_comes_out_bare(clock, door):
    """Not in a group, which the caller's `except` for a cancellation would miss."""
    with anyio.move_on_after(1), pytest.raises(BaseException) as caught:
        await door(anyio.sleep, [5, 5, 5])
    assert caught.type is anyio.get_cancelled_exc_class()


@DOORS
@pytest.mark.parametrize("stalls", [0, 10])
async def test_a_deadline_that_is_put_off_cancels_nothing(clock, door, stalls):
    async def job(item):
        scope.deadline = 500
        stall(stalls)
        return await deadline_after(20)

    with anyio.CancelScope(deadline=5) as scope:
        assert await door(job, [0]) == [500]
    assert not scope.cancel_called


@DOORS
@pytest.mark.parametrize("at_first", [50, math.inf])
async def test_a_deadline_that_is_brought_forward_holds(clock, door, at_first):
    async def job(item):
        begun.append(now())
        scope.deadline = 2.5
        await anyio.sleep(1)

    begun = []
    with anyio.CancelScope(deadline=at_first) as scope:
        await door(job, range(99))
    assert (scope.cancelled_caught, now(), begun) == (True, 2.5, [0, 0, 1, 1, 2, 2])


@DOORS
@pytest.mark.parametrize("at_first", [2.5, 50])
async def test_jobs_that_never_wait_do_not_run_on_past_it(clock, door, at_first):
    async def job(item):
        scope.deadline = 2.5
        stall(1)

    with anyio.CancelScope(deadline=at_first) as scope:
        await door(job, range(99))
    assert scope.cancelled_caught and now() <= (3 if at_first == 2.5 else 6)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it has no eager tasks")
@DOORS
async def test_a_factory_that_starts_tasks_at_once(asyncio_clock, door):
    class Mine(asyncio.Task): ...

    async def job(item):
        return item, type(asyncio.current_task())

    asyncio.get_running_loop().set_task_factory(asyncio.create_eager_task_factory(Mine))
    assert await door(job, range(500)) == [(n, Mine) for n in range(500)]
    await for_each(echo, range(500), limiter=(limit := Limiter(3)))
    assert idle(limit)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="it has no await graph")
async def test_the_await_graph_leads_from_a_job_to_its_caller(asyncio_clock):
    async def job(_):
        return [each.future for each in asyncio.capture_call_graph().awaited_by]

    assert await map_concurrent(job, [0]) == [[asyncio.current_task()]]


@pytest.mark.parametrize("inner", [in_a_map, in_a_stream])
async def test_a_job_that_calls_a_map_does_not_use_up_its_worker(clock, inner):
    async def job(_):
        await inner(echo, range(3))
        return anyio.get_current_task().name.upper()

    assert len(set(await in_a_map(job, range(9)))) <= 2


@DOORS
@pytest.mark.parametrize("name", ["runpool worker", "runpool timer"])
async def test_cancelling_the_pools_own_tasks_hangs_nothing(asyncio_clock, door, name):
    """As a shutdown does that cancels every task but the main one, even before they have begun."""

    async def job(item):
        await anyio.sleep(0.1)
        return item

    for passes in range(12):
        limit = Limiter(2, rate=Rate(1, per=1))
        caller = asyncio.create_task(door(job, range(6), limit))
        for _ in range(passes):
            await asyncio.sleep(0)
        for task in asyncio.all_tasks():
            if task.get_name().startswith(name):
                task.cancel()

        await asyncio.wait([caller], timeout=60)
        assert caller.done() and idle(limit)
        assert isinstance(caller.exception(), RunpoolError) or caller.result() == list(range(6))
