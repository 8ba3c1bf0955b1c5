"""`in_executor`: a function that some `concurrent.futures.Executor` runs, as a job function."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import anyio

from .._base import checks
from .._base.errors import ExecutorClosed, JobCancelled
from .._base.loops import current_loop, protected
from .._base.raising import reraise
from .._run.tasks.guard import PATIENCE
from .stragglers import Stragglers

P = ParamSpec("P")
R = TypeVar("R")


def in_executor(executor: Executor, fn: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a job function of a blocking one, which ``executor`` runs: Dask's, loky's or any other.

    Cancelling the job cancels its future. One that cannot be cancelled keeps its slot and its
    result, as a thread does. runpool never shuts the executor down.

    Raises:
        RuntimeError: From the job, if the executor has shut down. That ends a settled map too.
    """
    if not isinstance(executor, Executor):
        hint = ""
        if hasattr(executor, "get_executor"):
            hint = ": pass its get_executor()"
        elif isinstance(fn, Executor):
            hint = ": the arguments are swapped"
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got {checks.show(executor)}{hint}"
        )
    checks.blocking("in_executor", fn)
    stragglers = Stragglers(fn, "in its executor")
    on_dask = type(executor).__module__.startswith("distributed.")

    @functools.wraps(fn, updated=())
    async def submitted(*args: P.args, **kwargs: P.kwargs) -> R:
        # The keywords are bound here, since Dask's `submit` would take some for its own.
        call = functools.partial(fn, **kwargs) if kwargs else fn
        call = _unique(call) if on_dask else call
        future = await _run(executor, call, args, stragglers)
        if future.cancelled():
            raise JobCancelled("the executor cancelled its future")
        try:
            reraise(future.exception())
            return future.result()  # type: ignore[no-any-return]
        finally:
            del future  # this frame is in its error's traceback

    return submitted


def _unique(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dask runs equal calls just once, so equal items, and a retry, would share one outcome."""
    mark = os.urandom(16)

    @functools.wraps(fn, updated=())
    def call(*args: Any, mark: bytes = mark) -> Any:
        return fn(*args)

    return call


def _submit(executor: Executor, fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
    try:
        return executor.submit(fn, *args)
    except RuntimeError as error:
        if isinstance(error, BrokenExecutor) or "shutdown" not in str(error):
            raise
        raise ExecutorClosed(
            f"the {type(executor).__name__} has shut down: run the jobs inside its 'with' block"
        ) from error


@protected
async def _run(
    executor: Executor, fn: Callable[..., Any], args: tuple[Any, ...], stragglers: Stragglers
) -> Future[Any]:
    """Submit a call, and wait until its future is done, whatever happens.

    The job waits in a shield, so that a result which arrives after its cancellation is kept, and
    the cancellation lands at its next await instead. A second task, outside the shield, is what
    notices that cancellation and passes it on to the future.
    """
    loop, done, withdrawn = current_loop(), anyio.Event(), False
    interruption: BaseException | None = None

    async def pass_on_cancellation() -> None:
        nonlocal withdrawn
        with suppress(loop.cancelled):
            await anyio.sleep_forever()
        if not future.done() and not (withdrawn := future.cancel()):
            with anyio.move_on_after(PATIENCE, shield=True):
                await done.wait()
            if not future.done():
                stragglers.report()

    await loop.checkpoint()
    future = _submit(executor, fn, args)
    future.add_done_callback(lambda _: loop.post(done.set))
    stragglers.running.add(future)
    with anyio.CancelScope() as leaving:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pass_on_cancellation, name="runpool executor")
            with anyio.CancelScope(shield=True):
                while not done.is_set():
                    try:
                        await done.wait()
                    except BaseException as error:  # task.cancel(), or Ctrl-C on trio
                        interruption = error
                        tasks.cancel_scope.cancel()
            stragglers.running.remove(future)
            leaving.shield = True
            tasks.cancel_scope.cancel()
    reraise(interruption)
    if withdrawn:
        await anyio.sleep_forever()  # for the cancellation to land
    return future
