"""Jobs that really wait, and jobs after which a worker's task cannot be used again."""

import asyncio
import weakref

import anyio
import trio
from bench_core import FLOOR, OURS, with_aioitertools, with_nursery, with_runpool, with_streamable
from harness import AT_ONCE, race, table, worker_loop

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


async def tasks_started(backend, contender, job):
    """Counted from outside, since a job that noted its task would make its worker retire."""
    started = 0

    class Spawns(trio.abc.Instrument):
        def task_spawned(self, task):
            nonlocal started
            started += 1

    def counted(*args, **options):
        nonlocal started
        started += 1
        return create_task(*args, **options)

    if backend == "trio":
        trio.lowlevel.add_instrument(Spawns())
    else:  # not a task factory, under which runpool gives each job a task
        loop = asyncio.get_running_loop()
        create_task, loop.create_task = loop.create_task, counted
    await contender(job, range(ITEMS))
    return started


NURSERY = {"nursery + CapacityLimiter": with_nursery}
TASK_GROUPS = {
    "TaskGroup + Semaphore": with_task_group,
    "TaskGroup + Semaphore, acquired before each task is made": with_task_group_acquiring_first,
}
RACES = [
    (
        "wait on a future",
        "asyncio",
        waits_on_a_future,
        {FLOOR: worker_loop, "streamable": with_streamable, "aioitertools": with_aioitertools},
    ),
    ("sleep for 1 µs", "trio", sleeps_on_trio, {FLOOR: worker_loop} | NURSERY),
    ("also keep state by task", "asyncio", keeps_state_on_asyncio, TASK_GROUPS),
    (
        "wait on a future, under a task factory",
        "asyncio",
        waits_on_a_future,
        {
            OURS: under_a_task_factory(with_runpool),
            "TaskGroup + Semaphore": under_a_task_factory(with_task_group),
        },
    ),
    ("also keep state by task", "trio", keeps_state_on_trio, NURSERY),
]


def run():
    rows = []
    for jobs, backend, job, others in RACES:
        contenders = {OURS: with_runpool} | others
        times = race(backend, contenders, ITEMS, ROUNDS, job=job)
        for name, contender in contenders.items():
            tasks = anyio.run(tasks_started, backend, contender, job, backend=backend)
            figures = f"{times[name]:.1f}", f"{times[name] / times[OURS]:.2f}x", f"{tasks:,}"
            rows.append([jobs, backend, name, *figures])
    return table(
        ["jobs that", "backend", "contender", "µs an item", "relative to runpool", "tasks"], rows
    )
