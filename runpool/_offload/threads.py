"""`in_thread` and `in_process`: blocking functions as job functions."""

from __future__ import annotations

import asyncio
import functools
import math
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_process
import anyio.to_thread

from .._base import checks
from .._base.errors import RunpoolError
from .._base.raising import note, own_frames_dropped, reraise
from .._run.job import running

P = ParamSpec("P")
R = TypeVar("R")

_BROKEN = (
    "the worker process died, or could not import your script. Whatever starts work or "
    "reads sys.argv must be under 'if __name__ == \"__main__\":'"
)

_no_cap: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("runpool.no_cap")


def _uncapped() -> anyio.CapacityLimiter:
    """Stands in for anyio's default limiters: the caller's concurrency is the only cap."""
    limiter = _no_cap.get(None)
    if limiter is None:
        _no_cap.set(limiter := anyio.CapacityLimiter(math.inf))
    return limiter


def _check_blocking(name: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{name}() takes a function, got {type(fn).__name__}: do not call it")
    checks.not_generator("fn", fn)
    if checks.is_async(fn):
        raise TypeError(f"{name}() takes a blocking function, got an async one: pass it as it is")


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
    _check_blocking("in_thread", fn)
    checks.flag("abandon_on_cancel", abandon_on_cancel)

    @functools.wraps(fn, updated=())
    async def threaded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            value, error = await anyio.to_thread.run_sync(
                _capture,
                functools.partial(fn, *args, **kwargs),
                abandon_on_cancel=abandon_on_cancel,
                limiter=_uncapped(),
            )
        except asyncio.CancelledError:
            if (job := running.get()) is not None and job[0].guard is not None:
                job[0].guard.thread_was_cancelled()
            raise
        try:
            reraise(error)
        finally:
            del error  # this frame is in its traceback
        return value  # type: ignore[no-any-return]

    return threaded


def _capture(call: Callable[[], object]) -> tuple[Any, BaseException | None]:
    """Runs in the thread. An error goes back as a value: the backends call methods of one that
    is raised to them, and hang or lose it if its class has changed those."""
    try:
        return call(), None
    except Exception as error:
        return None, own_frames_dropped(error)


def in_process(fn: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a job function of a CPU-bound one, run in a worker process.

    The process is killed on timeout or cancellation. ``fn``, its arguments and its result are
    pickled. An error arrives with the process's traceback in its notes.

    Raises:
        TypeError: ``fn`` cannot be sent to a process.
    """
    _check_blocking("in_process", fn)
    if "__main__" in sys.modules:  # absent while a worker process imports the script
        _check_sendable(fn)

    @functools.wraps(fn, updated=())
    async def remote(*args: P.args, **kwargs: P.kwargs) -> R:
        if "__main__" not in sys.modules:
            raise RuntimeError("a worker process tried to start work as it imported the script")
        call = _pickled((fn, args, kwargs), "an argument", "pass plain data")
        try:
            reply = await anyio.to_process.run_sync(
                _serve, call, cancellable=True, limiter=_uncapped()
            )
        except anyio.BrokenWorkerProcess as broken:
            note(broken, _BROKEN)
            raise
        value, error = pickle.loads(reply)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    return remote


def _check_sendable(fn: object) -> None:
    remedy = "define it at the top level of a module, or use in_thread"
    _pickled(fn, "the function", remedy)
    while isinstance(fn, functools.partial):
        fn = fn.func
    script = getattr(sys.modules["__main__"], "__file__", "")
    if getattr(fn, "__module__", None) == "__main__" and not os.path.isfile(script):
        raise TypeError(
            "the function cannot be sent to a process, which has no way to import it from a "
            f"notebook or prompt: {remedy}"
        )


def _pickled(value: object, what: str, remedy: str) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be sent between processes ({error}): {remedy}") from None


def _serve(call: bytes) -> bytes:
    """Runs in the worker process."""
    try:
        fn, args, kwargs = pickle.loads(call)
        return _pickled((fn(*args, **kwargs), None), "the result", "return plain data")
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        sent: Exception
        try:
            sent = pickle.loads(pickle.dumps(error))
        except Exception:
            sent = RunpoolError(f"{error!r} was raised in a process, and cannot be pickled")
        note(sent, f"in the worker process:\n{text}")
        return pickle.dumps((None, sent))
