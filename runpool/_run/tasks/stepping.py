"""How a job is stepped.

A task runs a coroutine by calling its `send` again and again. Each call runs the code up to the
next await, and comes back with a *request* for the event loop: a future to wait for on asyncio, a
trap on trio. When the wait is over, the task sends in the *reply*, or throws in an error.

`await job()` would pass those straight through. We stand in between and pass them by hand, since
that allows two things which otherwise take a task for each job, at several times the cost:

- Each step runs inside the job's own `Context`, so jobs that share a task share no variables.
- The guard gets a look at the job before each wait, to cancel it as soon as it leaves a shield.

The price is that `python -m asyncio ps` stops here. It reads another process's memory, and cannot
follow a job that is stepped by hand.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from functools import partial
from operator import attrgetter
from types import CoroutineType, coroutine
from typing import Any

from anyio.lowlevel import cancel_shielded_checkpoint
from outcome import Error

from ..._base.checks import name_of
from ..._base.errors import WrongResult
from ..._base.loops import unprotected
from ..._base.raising import own_frames_dropped
from ..job import JobRecord, running
from ..responses import NOT_RESPONSES, is_to_read, read_ahead, read_returned
from .guard import NOTHING, Guard

_RETURNED = object()  # what `_call_each` yields in place of a request when a job has returned

# Is given a job that has returned, and whether it ever waited. Gives the next to run, if any.
NextJob = Callable[[Any, bool], JobRecord | None]
# Is called before that. May give an awaitable, in which an async input can supply the next item.
Fetch = Callable[[Any], Awaitable[None] | None]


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
        guard: Guard | None,
        next_job: NextJob | None = None,
        context: Context | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        self._calls = calls = _call_each(job)
        context = job.context.copy() if context is None else context
        steps = _step(calls, job, context, guard, next_job, fetch)
        self.__next__, self.send = partial(steps.send, None), steps.send
        self.throw, self.close = steps.throw, steps.close

    def __await__(self) -> Any:
        return self

    cr_frame = property(attrgetter("_calls.gi_frame"))
    cr_await = property(attrgetter("_calls.gi_yieldfrom"))


def _step(
    calls: Generator[Any, Any, None],
    job: Any,
    context: Context,
    guard: Guard | None,
    next_job: NextJob | None,
    fetch: Fetch | None,
) -> Generator[Any, Any, None]:
    send = calls.send
    # To serve a call from one of the job's threads, trio lends the task that thread's context for
    # a while. The job's own must not be laid over it. asyncio's tasks have no such attribute.
    runner = job if guard is None else guard
    own = getattr(runner.task, "context", None)
    if guard is not None:
        guard.stepped = calls
    request, reply = context.run(send, None), None
    while True:
        if job.charge is not None and job.charge.start is None:
            job.scheduler.record_start(job)
        waited = request is not _RETURNED
        while request is not _RETURNED:
            if guard is not None:
                guard.awaited = request
                if guard.watching:
                    guard.before_wait()
            try:
                reply = yield request
            except BaseException as error:
                thrown = own_frames_dropped(error)
            else:
                if own is None or runner.task.context is own:
                    request = context.run(send, reply)
                else:
                    request = send(reply)
                continue
            # Thrown from outside the except block, or the job would seem to be handling it.
            try:
                if own is None or runner.task.context is own:
                    request = context.run(calls.throw, thrown)
                else:
                    request = calls.throw(thrown)
            finally:
                del thrown  # if it comes back out, this frame is in its traceback
        if next_job is None:
            break
        if own is not None and type(reply) is Error:
            # That is how trio ends a sleep. Until its next pass the error's frames refer to the
            # task, which would pass for state that the job has left behind.
            reply = None
            yield from cancel_shielded_checkpoint().__await__()
        if fetch is not None and waited and (fetching := fetch(job)) is not None:
            yield from fetching.__await__()
        if (job := next_job(job, waited)) is None:
            break
        context = job.context.copy()
        request = context.run(send, job)
    if guard is not None:
        guard.stepped, guard.awaited = None, NOTHING


@unprotected
@coroutine
def _call_each(job: JobRecord) -> Generator[Any, Any, None]:
    """Call each job that is sent in. One generator for all saves a StopIteration for each."""
    announce = running.set
    while True:
        announce((job, job.index))
        call = job.fn(*job.args)
        job.value = yield from (call if type(call) is CoroutineType else awaited(job.fn, call))
        if type(job.value) not in NOT_RESPONSES and is_to_read(job):
            yield from read_ahead(job.value)
            read_returned(job)
        job = yield _RETURNED


async def awaited(fn: object, result: Awaitable[Any] | object) -> Any:
    if inspect.isawaitable(result):
        return await result
    raise WrongResult(
        f"fn must return an awaitable, but {name_of(fn)} "
        f"returned {type(result).__name__}: make it an 'async def' that returns its result or, "
        "if it blocks, pass runpool.in_thread(fn)"
    )
