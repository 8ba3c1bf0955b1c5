"""`in_thread`: a blocking function as a job function."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from .._base import checks
from .._base.loops import current_loop
from .._base.raising import own_frames_dropped, reraise
from .._run.job import running
from .stragglers import Stragglers

P = ParamSpec("P")
R = TypeVar("R")


class _NoCap(anyio.CapacityLimiter):
    """Stands in for anyio's default limiter: the caller's concurrency is the only cap.

    A real one with endless tokens would cost each job another pass of the loop.
    """

    def __new__(cls) -> _NoCap:
        return object.__new__(cls)

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        await current_loop().checkpoint_if_cancelled()

    def release_on_behalf_of(self, borrower: object) -> None: ...


_NO_CAP = _NoCap()


def in_thread(
    fn: Callable[P, R], *, abandon_on_cancel: bool = False
) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a job function of a blocking one, run in a thread with the job's context.

    A thread cannot be killed, so a cancelled or timed-out job keeps its slot until ``fn``
    returns, and its result is kept. ``fn`` can stop early by calling
    ``anyio.from_thread.check_cancelled()`` now and then.

    Args:
        abandon_on_cancel: Let go at once instead. The thread then outlives the call, and no
            longer counts against any limit.
    """
    checks.blocking("in_thread", fn)
    checks.flag("abandon_on_cancel", abandon_on_cancel)

    stragglers = Stragglers(fn, "in its thread")

    @functools.wraps(fn, updated=())
    async def threaded(*args: P.args, **kwargs: P.kwargs) -> R:
        loop = current_loop()
        task = loop.task()
        loop.in_threads[task] = stragglers.report
        stragglers.running.add(task)
        errors: list[BaseException] = []
        try:
            value = await anyio.to_thread.run_sync(
                _capture,
                functools.partial(fn, *args, **kwargs),
                errors,
                abandon_on_cancel=abandon_on_cancel,
                limiter=_NO_CAP,
            )
        except asyncio.CancelledError:
            if (job := running.get()) is not None and job[0].guard is not None:
                job[0].guard.thread_was_cancelled()
            raise
        finally:
            stragglers.running.discard(task)
            loop.in_threads.pop(task, None)
        if errors:
            reraise(errors.pop())  # its frames lead back to that list, through the backend's
        return value  # type: ignore[no-any-return]

    return threaded


def _capture(call: Callable[[], object], errors: list[BaseException]) -> Any:
    """Runs in the thread. An error goes back in the list: the backends call methods of one that
    is raised to them, and hang or lose it if its class has changed those."""
    try:
        return call()
    except Exception as error:
        errors.append(own_frames_dropped(error))
        return None
