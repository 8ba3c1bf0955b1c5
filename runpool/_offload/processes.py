"""`in_process`: a CPU-bound function as a job function."""

from __future__ import annotations

import functools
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
from .._base.raising import note
from .._run.job import mark_cpu_bound

P = ParamSpec("P")
R = TypeVar("R")

_BROKEN = (
    "the worker process died, or could not import your script. Whatever starts work or "
    "reads sys.argv must be under 'if __name__ == \"__main__\":'"
)


def in_process(fn: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a job function of a CPU-bound one, run in a worker process.

    The process is killed on timeout or cancellation. ``fn``, its arguments and its result are
    pickled. An error arrives with the process's traceback in its notes.

    Raises:
        TypeError: ``fn`` cannot be sent to a process.
    """
    checks.blocking("in_process", fn)
    if "__main__" in sys.modules:  # absent while a worker process imports the script
        _check_sendable(fn)

    @functools.wraps(fn, updated=())
    async def remote(*args: P.args, **kwargs: P.kwargs) -> R:
        if "__main__" not in sys.modules:
            raise RuntimeError("a worker process tried to start work as it imported the script")
        call = _pickled((fn, args, kwargs), "an argument", "pass plain data")
        try:
            reply = await anyio.to_process.run_sync(
                _serve, call, cancellable=True, limiter=anyio.CapacityLimiter(1)
            )
        except anyio.BrokenWorkerProcess as broken:
            note(broken, _BROKEN)
            raise
        value, error = pickle.loads(reply)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    mark_cpu_bound(remote)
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
