"""The tasks that a pool starts, and waits for.

anyio's task group gives each task a handle, an event and a cancel scope, which together cost more
than all the rest of a small map. So these are the backends' own tasks.

On trio they are in the caller's cancel scopes, like any other. On asyncio they are in none. The
pool passes a cancellation on to its members through their guards, and `deadline.py` the deadline.
"""

from __future__ import annotations

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any

import anyio

from ..._base.loops import Loop, protected
from ..._base.raising import is_only_cancellation, leaves

Work = Callable[[], Coroutine[Any, Any, None]]
# Told of a task that has left its work undone: with its error, or None if a stranger cancelled it.
OnLost = Callable[[BaseException | None], None]


class Children(ABC):
    """An async context manager, which is left only once every task has ended.

    A task never begins inside the call that starts it, since that is in the middle of a change.
    """

    __slots__ = ()

    @abstractmethod
    async def __aenter__(self) -> Children: ...

    @abstractmethod
    async def __aexit__(self, *error: Any) -> bool | None: ...

    @abstractmethod
    def start_member(self, work: Work, name: str, context: Context) -> None:
        """Start a task in a copy of `context`. It must have a guard, to be cancelled through."""

    def start_helper(self, work: Work, name: str, context: Context) -> None:
        """Start one that `cancel_helpers` cancels."""
        self.start_member(work, name, context)

    @abstractmethod
    def cancel_helpers(self) -> None: ...


def new_children(loop: Loop, on_lost: OnLost) -> Children:
    """The error of a task is either given to `on_lost`, or raised in a group on leaving."""
    return _AsyncioChildren(loop, on_lost) if loop.name == "asyncio" else _TrioChildren()


class _TrioChildren(Children):
    __slots__ = ("_manager", "_nursery")

    @protected
    async def __aenter__(self) -> Children:
        import trio

        self._manager = trio.open_nursery(strict_exception_groups=True)
        self._nursery = await self._manager.__aenter__()
        return self

    @protected
    async def __aexit__(self, *error: Any) -> bool | None:
        import trio

        try:
            return await self._manager.__aexit__(*error)
        except BaseExceptionGroup as group:
            if not is_only_cancellation(group, trio.Cancelled):
                raise
            cancellations = leaves(group)
        # Bare, as from any other await, or the caller's `except trio.Cancelled` would miss it.
        raise cancellations.pop()

    def start_member(self, work: Work, name: str, context: Context) -> None:
        context.copy().run(partial(self._nursery.start_soon, work, name=name))

    def cancel_helpers(self) -> None:
        self._nursery.cancel_scope.cancel()


class _AsyncioChildren(Children):
    __slots__ = (
        "_all_ended", "_are_helpers_cancelled", "_helpers", "_is_starting", "_loop", "_on_lost",
        "_parent", "_tasks",
    )  # fmt: skip

    def __init__(self, loop: Loop, on_lost: OnLost) -> None:
        self._loop, self._parent = asyncio.get_running_loop(), loop.task()
        self._on_lost, self._all_ended = on_lost, loop.waker()
        self._tasks: set[asyncio.Task[None]] = set()
        self._helpers: list[anyio.CancelScope] = []
        self._are_helpers_cancelled = self._is_starting = False

    async def __aenter__(self) -> Children:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            while self._tasks and kind is None:
                await self._all_ended.wait()
        finally:
            if self._tasks:
                await self._cancel_and_wait()
            self._parent = None

    async def _cancel_and_wait(self) -> None:
        """Raises the latest `task.cancel()` that came meanwhile, if any, at the end."""
        self.cancel_helpers()
        cancellations: list[BaseException] = []
        with anyio.CancelScope(shield=True):
            while self._tasks:
                try:
                    await self._all_ended.wait()
                except asyncio.CancelledError as cancellation:
                    cancellations[:] = [cancellation]
        if cancellations:
            raise cancellations.pop()

    def start_member(self, work: Work, name: str, context: Context) -> None:
        loop = self._loop
        if loop.get_task_factory() is None:
            task = loop.create_task(work(), name=name, context=context.copy())
        else:
            task = self._start_by_factory(work, name, context)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended, context=context)
        if sys.version_info >= (3, 14):
            asyncio.future_add_to_awaited_by(task, self._parent)

    def _start_by_factory(self, work: Work, name: str, context: Context) -> asyncio.Task[None]:
        """A factory may read the current context, and may run the task's first step at once."""
        self._is_starting = True
        try:
            return context.copy().run(self._loop.create_task, self._not_at_once(work), name=name)
        finally:
            self._is_starting = False

    async def _not_at_once(self, work: Work) -> None:
        if self._is_starting:
            await asyncio.sleep(0)
        await work()

    def start_helper(self, work: Work, name: str, context: Context) -> None:
        self.start_member(partial(self._in_a_scope, work), name, context)

    async def _in_a_scope(self, work: Work) -> None:
        with anyio.CancelScope() as scope:
            self._helpers.append(scope)
            if self._are_helpers_cancelled:
                scope.cancel()
            await work()

    def cancel_helpers(self) -> None:
        self._are_helpers_cancelled = True
        for scope in self._helpers:
            scope.cancel()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if sys.version_info >= (3, 14):
            asyncio.future_discard_from_awaited_by(task, self._parent)
        if not self._tasks:
            self._all_ended.wake()
        if task.cancelled():  # our own cancellations are absorbed inside the task
            self._on_lost(None)
        elif (error := task.exception()) is not None:
            self._on_lost(error)
