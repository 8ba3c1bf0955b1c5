"""Jobs that really wait, and jobs after which a worker's task cannot be used again."""

import asyncio
import weakref

import trio
from bench_core import with_nursery, with_runpool, with_streamable
from harness import AT_ONCE, race, table

import runpool

ITEMS, ROUNDS = 20_000, 5

state_by_task = weakref.WeakKeyDictionary()


async def waits_on_a_future(item):
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    loop.call_soon(future.set_result, item)
    return await future


async def sleeps_on_trio(item):
    await trio.sleep(1e-6)
    return item


async def keeps_state_on_asyncio(item):
    state_by_task[asyncio.current_task()] = item
    return await waits_on_a_future(item)


async def keeps_state_on_trio(item):
    state_by_task[trio.lowlevel.current_task()] = item
    return await sleeps_on_trio(item)


async def calls_a_map(item):
    return (await runpool.map_concurrent(waits_on_a_future, [item]))[0]


def under_a_task_factory(contender):
    async def run(job, items):
        loop = asyncio.get_running_loop()
        loop.set_task_factory(lambda loop, coro, **more: asyncio.Task(coro, loop=loop, **more))
        return await contender(job, items)

    return run


async def with_task_group(job, items):
    semaphore, results = asyncio.Semaphore(AT_ONCE), [None] * len(items)

    async def limited(index, item):
        async with semaphore:
            results[index] = await job(item)

    async with asyncio.TaskGroup() as tasks:
        for index, item in enumerate(items):
            tasks.create_task(limited(index, item))
    return results


async def with_task_group_acquiring_first(job, items):
    semaphore, results = asyncio.Semaphore(AT_ONCE), [None] * len(items)

    async def limited(index, item):
        try:
            results[index] = await job(item)
        finally:
            semaphore.release()

    async with asyncio.TaskGroup() as tasks:
        for index, item in enumerate(items):
            await semaphore.acquire()
            tasks.create_task(limited(index, item))
    return results


STATE = "keep state by task"
ACQUIRING_FIRST = "TaskGroup + Semaphore, acquired before each task is made"
RACES = [
    ("wait on a future", "asyncio", waits_on_a_future, "streamable", with_streamable),
    (STATE, "asyncio", keeps_state_on_asyncio, "TaskGroup + Semaphore", with_task_group),
    (STATE, "asyncio", keeps_state_on_asyncio, ACQUIRING_FIRST, with_task_group_acquiring_first),
    (STATE, "trio", keeps_state_on_trio, "nursery + CapacityLimiter", with_nursery),
    ("each call a map", "asyncio", calls_a_map, "TaskGroup + Semaphore", with_task_group),
]


def row(jobs, backend, job, peer, theirs, ours=with_runpool):
    mine, other = race(backend, {"ours": ours, peer: theirs}, ITEMS, ROUNDS, job=job).values()
    return [jobs, backend, f"{mine:.1f}", peer, f"{mine / other:.2f}x"]


def run():
    factory = map(under_a_task_factory, (with_task_group, with_runpool))
    last = "run under a task factory", "asyncio", waits_on_a_future, "TaskGroup + Semaphore"
    rows = [row(*each) for each in [*RACES, (*last, *factory)]]
    return table(["jobs that", "backend", "runpool, µs", "beside", "runpool / it"], rows)
