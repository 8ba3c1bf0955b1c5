"""Runs the same jobs through each of runpool's entry points, and through the control.

The control is what people write without runpool: an `asyncio.TaskGroup`, a `Semaphore` and
`asyncio.timeout`. Libraries are written and tested for that, so it sets the standard.

A job has to be cancelled at a known point, such as in the middle of a query, however slow the
machine. So the loop's clock is stopped until every job is there, and no timeout can come early.
"""

import asyncio
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from unittest import mock

import anyio

import runpool

TIMEOUT = 0.01  # of the loop's clock, which is stopped until the jobs are in place
PATIENCE = 10  # real seconds to wait for what should happen at once; only a failure uses them up


def eventually(condition):
    """Block until the condition holds or patience runs out, and say which."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


class Clock:
    """Stands in for `loop.time`. It can be stopped and started from any thread."""

    def __init__(self):
        self.read = time.monotonic

    def stop(self):
        now = self.read()
        self.read = lambda: now

    def start(self):
        lost = time.monotonic() - self.read()
        self.read = lambda: time.monotonic() - lost


@contextmanager
def stoppable_clock():
    """Give every asyncio loop a `Clock`, including the one that `runpool.sync` makes."""
    clock = Clock()
    with mock.patch.object(asyncio.BaseEventLoop, "time", lambda _: clock.read()):
        yield clock


# Each entry point runs every item, and returns what each job returned or raised, in order.


async def captured(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error


def unwrapped(outcome):
    return outcome.error if hasattr(outcome, "error") else outcome.value


async def in_tasks(fn, items):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(captured(fn(item))) for item in items]
    return [task.result() for task in tasks]


def limited(job, concurrency, timeout=None):
    slots = asyncio.Semaphore(concurrency)

    async def run(item):
        async with slots, asyncio.timeout(timeout):
            return await job(item)

    return run


async def through_control(job, items, concurrency, timeout=None):
    return await in_tasks(limited(job, concurrency, timeout), items)


async def through_map(job, items, concurrency, timeout=None):
    outcomes = await runpool.map_settled(job, items, concurrency=concurrency, timeout=timeout)
    return [unwrapped(each) for each in outcomes]


async def through_stream(job, items, concurrency, timeout=None):
    options = {"concurrency": concurrency, "timeout": timeout, "buffer": len(items)}
    async with runpool.stream_settled(job, items, **options) as results:
        return [unwrapped(each.outcome) async for each in results]


async def through_queue(job, items, concurrency, timeout=None):
    async with runpool.Queue(concurrency, timeout=timeout, on_error=lambda *_: None) as queue:
        jobs = [queue.add(job, item) for item in items]
        return [await captured(each) for each in jobs]


async def through_run(job, items, concurrency, timeout=None):
    limit = runpool.Limiter(concurrency)
    return await in_tasks(lambda item: limit.run(job, item, timeout=timeout), items)


async def through_wrapper(job, items, concurrency, timeout=None):
    return await in_tasks(runpool.Limiter(concurrency)(job, timeout=timeout), items)


async def through_sync(job, items, concurrency, timeout=None):
    """The jobs run on another loop, so they cannot use a client that belongs to this one."""
    options = {"concurrency": concurrency, "timeout": timeout}
    outcomes = await asyncio.to_thread(runpool.sync.map_settled, job, items, **options)
    return [unwrapped(each) for each in outcomes]


ENTRIES = {
    "control": through_control,
    "map": through_map,
    "stream": through_stream,
    "queue": through_queue,
    "run": through_run,
    "wrapper": through_wrapper,
    "sync": through_sync,
}


async def all_at_once(entry, job, items, **options):
    """Run every item together, until all have returned or one has failed."""
    count = len(items)
    if entry == "control":
        run = limited(job, count)
        async with asyncio.TaskGroup() as group:
            for item in items:
                group.create_task(run(item))
    elif entry == "map":
        await runpool.map_concurrent(job, items, concurrency=count, **options)
    elif entry == "stream":
        async with runpool.stream_concurrent(job, items, concurrency=count, **options) as results:
            async for _ in results:
                pass
    elif entry == "queue":
        async with runpool.Queue(count, fail_fast=True) as queue:
            for item in items:
                queue.add(job, item)
    else:
        assert entry == "sync"
        await asyncio.to_thread(runpool.sync.map_concurrent, job, items, concurrency=count)


# Each way of cancelling starts a job for every item, and cancels them all once `await in_place()`
# has returned. The jobs never end by themselves.


@asynccontextmanager
async def when(in_place, action=lambda: None):
    async def act():
        await in_place()
        action()

    task = asyncio.create_task(act())
    try:
        yield
    finally:
        await task


class SiblingError(Exception):
    pass


async def by_sibling(entry, job, items, in_place):
    async def job_or_sibling(item):
        if item is None:
            await in_place()
            raise SiblingError
        await job(item)

    try:
        await all_at_once(entry, job_or_sibling, [*items, None])
    except* SiblingError:
        pass


async def by_timeout(entry, job, items, in_place):
    async with when(in_place):  # it starts the clock, and that is enough
        results = await ENTRIES[entry](job, items, len(items), TIMEOUT)
    assert [type(each) for each in results] == [TimeoutError] * len(items), results


async def by_cancel_scope(entry, job, items, in_place):
    scope = anyio.CancelScope()
    async with when(in_place, scope.cancel):
        with suppress(runpool.Aborted):
            await all_at_once(entry, job, items, cancel_scope=scope)


async def by_enclosing_scope(entry, job, items, in_place):
    scope = anyio.CancelScope()
    async with when(in_place, scope.cancel):
        with scope:
            await all_at_once(entry, job, items)
    assert scope.cancelled_caught


async def by_enclosing_timeout(entry, job, items, in_place):
    async with when(in_place):
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT) as timeout:
                await all_at_once(entry, job, items)
    assert timeout.expired()


async def by_task_cancel(entry, job, items, in_place):
    task = asyncio.create_task(all_at_once(entry, job, items))
    async with when(in_place, task.cancel):
        await asyncio.wait([task])
    assert task.cancelled()


async def by_job_cancel(entry, job, items, in_place):
    async with asyncio.TaskGroup() if entry == "control" else runpool.Queue(len(items)) as owner:
        if entry == "control":
            run = limited(job, len(items))
            handles = [owner.create_task(run(item)) for item in items]
        else:
            handles = [owner.add(job, item) for item in items]
        await in_place()
        for handle in handles:
            assert handle.cancel()


async def by_leaving(entry, job, items, in_place):
    async with runpool.stream_concurrent(
        lambda item: in_place() if item is None else job(item),
        [None, *items],
        concurrency=len(items) + 1,
    ) as results:
        await anext(results)


# name: (the way, the entry points that have it, the control's nearest way)
WAYS = {
    "sibling": (by_sibling, ["map", "stream", "queue", "sync"], by_sibling),
    "timeout": (by_timeout, ["map", "stream", "queue", "run", "wrapper", "sync"], by_timeout),
    "cancel_scope": (by_cancel_scope, ["map", "stream"], by_task_cancel),
    "enclosing_scope": (by_enclosing_scope, ["map", "stream", "queue"], by_enclosing_scope),
    "enclosing_timeout": (by_enclosing_timeout, ["map", "stream", "queue"], by_enclosing_timeout),
    "task_cancel": (by_task_cancel, ["map", "stream", "queue"], by_task_cancel),
    "job_cancel": (by_job_cancel, ["queue"], by_job_cancel),
    "leaving": (by_leaving, ["stream"], by_job_cancel),
}
