"""How a job is stepped.

A task runs a coroutine by calling its `send` again and again. Each call runs the code up to the
next await, and comes back with a *request* for the event loop: a future to wait for on asyncio, a
trap on trio. When the wait is over, the task sends in the *reply*, or throws in an error.

`await job()` would pass those straight through. We stand in between and pass them by hand, since
that allows two things which otherwise take a task for each job, at several times the cost:

- Each step runs inside the job's own `Context`, so jobs that share a task share no variables.
- The guard gets a look at the job before each wait, to cancel it as soon as it leaves a shield.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from operator import attrgetter
from types import CoroutineType, coroutine
from typing import Any

from .._base.errors import NotAwaitable
from .._base.loops import Task, unprotected
from .._base.raising import own_frames_dropped
from .guard import Guard
from .job import JobRecord, running

_RETURNED = object()  # what `_call_each` yields in place of a request when a job has returned

# Is given a job that has returned, and whether it ever waited. Gives the next to run, if any.
NextJob = Callable[[Any, bool], JobRecord | None]


class Steps:
    """Await this to run `job`, which has begun, and then any that `next_job` supplies.

    A job's result is left in its `value`, and its error is raised.
    """

    # The first four are the generator's own methods, so this layer costs no Python call. It is
    # here for the two properties, by which debuggers follow a task's awaits into the job.
    __slots__ = ("__next__", "_calls", "close", "send", "throw")

    def __init__(
        self,
        job: JobRecord,
        task: Task,
        guard: Guard | None,
        next_job: NextJob | None = None,
        context: Context | None = None,
    ) -> None:
        self._calls = calls = _call_each(job)
        context = job.context.copy() if context is None else context
        steps = _step(calls, job, context, task, guard, next_job)
        self.__next__, self.send = steps.__next__, steps.send
        self.throw, self.close = steps.throw, steps.close

    def __await__(self) -> Any:
        return self

    cr_frame = property(attrgetter("_calls.gi_frame"))
    cr_await = property(attrgetter("_calls.gi_yieldfrom"))


def _step(
    calls: Generator[Any, Any, None],
    job: Any,
    context: Context,
    task: Any,
    guard: Guard | None,
    next_job: NextJob | None,
) -> Generator[Any, Any, None]:
    send = calls.send
    # To serve a call from one of the job's threads, trio lends the task that thread's context for
    # a while. The job's own must not be laid over it. asyncio's tasks have no such attribute.
    own = getattr(task, "context", None)
    if guard is not None:
        guard.stepped = calls
    request = context.run(send, None)
    while True:
        if job.charge is not None and job.charge.start is None:
            job.submitter.scheduler.record_start(job)
        waited = request is not _RETURNED
        while request is not _RETURNED:
            if guard is not None:
                guard.awaited = request
                if guard.watching:
                    guard.before_wait()
            try:
                resume, reply = send, (yield request)
            except BaseException as error:
                # Thrown once we are out of this block, or the job would seem to be handling it.
                resume, reply = calls.throw, own_frames_dropped(error)
            try:
                lent = own is not None and task.context is not own
                request = resume(reply) if lent else context.run(resume, reply)
            finally:
                del reply  # an error that comes back out has this frame in its traceback
        if next_job is None or (job := next_job(job, waited)) is None:
            break
        context = job.context.copy()
        request = context.run(send, job)
    if guard is not None:
        guard.stepped = guard.awaited = None


@unprotected
@coroutine
def _call_each(job: JobRecord) -> Generator[Any, Any, None]:
    """Call each job that is sent in. One generator for all saves a StopIteration for each."""
    announce = running.set
    while True:
        announce((job, job.index))
        call = job.fn(*job.args)
        job.value = yield from (call if type(call) is CoroutineType else _awaited(job.fn, call))
        job = yield _RETURNED


async def _awaited(fn: object, result: Awaitable[Any] | object) -> Any:
    if inspect.isawaitable(result):
        return await result
    raise NotAwaitable(
        f"fn must return an awaitable, but {getattr(fn, '__qualname__', type(fn).__name__)} "
        f"returned {type(result).__name__}: make it an 'async def' that returns its result or, "
        "if it blocks, pass runpool.in_thread(fn)"
    )
