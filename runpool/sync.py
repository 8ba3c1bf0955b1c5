"""The maps for code that is not async: scripts and notebooks.

Each call blocks until its batch is done. ``fn`` may be async or plain; plain ones run in
threads. The batch runs on an asyncio loop in a thread of its own, so these also work where a
loop is already running. Ctrl-C cancels the batch, waits for its jobs and is then raised.

A thread cannot be killed, so ``timeout`` does not stop a plain function. To give up on one, pass
``in_thread(fn, abandon_on_cancel=True)``.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

import anyio
from outcome import Error, Value

from ._api import maps
from ._api.limiter import Limiter, scheduler_of
from ._base import checks
from ._base.checks import Seconds
from ._base.raising import add_notes, reraise
from ._offload.threads import in_thread
from ._run.inputs import Items
from ._run.job import check_job_function
from ._values.events import Settled
from ._values.retry import Retry

__all__ = ["for_each", "map_concurrent", "map_settled"]

T = TypeVar("T")
R = TypeVar("R")


class _Options(TypedDict, Generic[T, R], total=False):
    concurrency: float | None
    limiter: Limiter | None
    on_settled: Callable[[Settled[T, R]], object] | None
    progress: bool | str
    timeout: Seconds | None
    retry: Retry | None
    priority: float | Callable[[T], float]
    key: Callable[[T], Hashable] | Hashable
    weight: int | Callable[[T], int]
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None


@overload
def map_concurrent(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_Options[T, R]]
) -> list[R]: ...
@overload
def map_concurrent(
    fn: Callable[[T], R], items: Items[T], **options: Unpack[_Options[T, R]]
) -> list[R]: ...
def map_concurrent(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    concurrency: float | None = None,
    limiter: Limiter | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: bool | str = False,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = None,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> list[R]:
    """The blocking form of `runpool.map_concurrent`, which describes the options."""
    return _run(maps.map_concurrent, **locals())  # type: ignore[no-any-return]


@overload
def map_settled(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_Options[T, R]]
) -> list[Value[R] | Error]: ...
@overload
def map_settled(
    fn: Callable[[T], R], items: Items[T], **options: Unpack[_Options[T, R]]
) -> list[Value[R] | Error]: ...
def map_settled(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    concurrency: float | None = None,
    limiter: Limiter | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: bool | str = False,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = None,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> list[Value[R] | Error]:
    """The blocking form of `runpool.map_settled`."""
    return _run(maps.map_settled, **locals())  # type: ignore[no-any-return]


@overload
def for_each(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_Options[T, R]]
) -> None: ...
@overload
def for_each(fn: Callable[[T], R], items: Items[T], **options: Unpack[_Options[T, R]]) -> None: ...
def for_each(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    concurrency: float | None = None,
    limiter: Limiter | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: bool | str = False,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = None,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> None:
    """The blocking form of `runpool.for_each`."""
    _run(maps.for_each, **locals())


def _job_function(fn: Any) -> Any:
    if not callable(fn) or checks.is_async(fn):
        return fn
    threaded = in_thread(fn)

    async def either(item: object) -> Any:
        result = await threaded(item)  # a lambda may turn out to wrap an async function
        return await result if inspect.isawaitable(result) else result

    return either


def _run(call: Callable[..., Awaitable[Any]], /, fn: Any, **options: Any) -> Any:
    if callable(fn) and (scheduler := scheduler_of(options["limiter"])) is not None:
        check_job_function(fn, scheduler)
    stop: Future[None] = Future()
    ended: Future[Value[Any] | Error] = Future()

    async def main() -> Any:
        loop = asyncio.get_running_loop()

        def cancel(_: object) -> None:
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(scope.cancel)

        with anyio.CancelScope() as scope:
            stop.add_done_callback(cancel)
            return await call(_job_function(fn), **options)
        return None

    def serve() -> None:
        try:
            ended.set_result(Value(asyncio.run(main())))
        except BaseException as error:  # outcome.capture would call one of the error's methods
            ended.set_result(Error(error))

    # A daemon, so that a second Ctrl-C can end the program while a job is stuck.
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):  # the copy may say that trio is running
        context.run(sniffio.current_async_library_cvar.set, None)
    thread = threading.Thread(target=context.run, args=[serve], name="runpool", daemon=True)
    try:
        thread.start()
        result = ended.result()
    except BaseException as interrupt:
        stop.set_result(None)
        if thread.ident is not None and isinstance(result := ended.result(), Error):
            add_notes(interrupt, [result.error])
        raise
    finally:
        if ended.done():
            thread.join()
    if isinstance(result, Value):
        return result.value
    reraise(result.error)
