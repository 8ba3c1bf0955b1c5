"""The few things done natively on asyncio and trio, where anyio has no equal or costs too much.

Those are: parking one task, learning of its cancellation synchronously, telling a stray
`CancelledError` from a real one, and keeping Ctrl-C out of bookkeeping on trio.
"""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias, TypeVar

import anyio
import anyio.abc

Task: TypeAlias = object
F = TypeVar("F", bound=Callable[..., Any])

_unmarked: list[tuple[Callable[..., Any], bool]] = []  # until trio has been imported
_local = threading.local()


def protected(fn: F) -> F:
    """On trio, hold a Ctrl-C that lands in `fn` or its callees until the next checkpoint."""
    _unmarked.append((fn, True))
    _mark_for_trio()
    return fn


def unprotected(fn: F) -> F:
    """Undo `protected` for the user's code that `fn` calls."""
    _unmarked.append((fn, False))
    _mark_for_trio()
    return fn


def _mark_for_trio() -> None:
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    while lowlevel is not None and _unmarked:
        fn, protect = _unmarked.pop()
        (lowlevel.enable_ki_protection if protect else lowlevel.disable_ki_protection)(fn)


class Waker(ABC):
    """Wakes one task. A call that nobody waits for is lost, so wait in a loop on a condition."""

    __slots__ = ()

    @abstractmethod
    def wait(self) -> Awaitable[object]: ...

    @abstractmethod
    def wake(self) -> None: ...


class Loop:
    """One run of an event loop. This base class stands for no loop at all."""

    name = "no event loop"
    time: Callable[[], float] = staticmethod(time.monotonic)
    cancelled: type[BaseException] = asyncio.CancelledError
    task: Callable[[], Task] = staticmethod(lambda: None)  # the current one
    task_factory: Callable[[], object] = staticmethod(lambda: None)
    anyio: type[anyio.abc.AsyncBackend]  # on asyncio only
    checkpoint: Callable[[], Awaitable[None]]
    checkpoint_if_cancelled: Callable[[], Awaitable[None]]
    post: Callable[[Callable[[], object]], object]  # has the loop call it soon; for any thread

    def __init__(self) -> None:
        self.held: dict[Task, list[Any]] = {}  # what each task holds; never an empty list
        self.waits: dict[Task, Any] = {}  # see `waits`
        self.doomed: set[Task] = set()  # those that a guard is about to cancel
        # Tasks that wait for a thread. A guard calls the function if that holds it up for long.
        self.in_threads: dict[Task, Callable[[Exception | None], None]] = {}
        self.parents: dict[Task, Task] = {}  # for each worker, the task that opened its pool

    def is_doomed(self, task: Task) -> bool:
        """Whether `task`, or one that it works for, is about to be cancelled."""
        while task is not None and task not in self.doomed:
            task = self.parents.get(task)
        return task is not None

    def let_go(self, task: Task, held: object) -> None:
        all_held = self.held.pop(task)
        if len(all_held) > 1:
            all_held.remove(held)
            self.held[task] = all_held

    def is_current(self) -> bool:
        return False

    def abandoned_tasks(self) -> Collection[Task]:
        """Those that were unfinished when it was closed. trio never leaves any."""
        return ()

    def waker(self, on_cancel: Callable[[], None] | None = None) -> Waker:
        """`on_cancel` runs in the very call that cancels the wait. On trio it must only set
        flags."""
        raise RuntimeError("runpool needs a running asyncio or trio event loop")

    def deadline(self, when: float) -> float:
        """Turn a reading of `time` into a cancel scope's deadline."""
        return when

    def from_task(self, fn: Callable[[], None]) -> None:
        """Call `fn` from a task, as anyio needs. One of asyncio's plain callbacks has none."""
        fn()

    def call(self, fn: Callable[[], object]) -> None:
        """Call `fn` in the loop's thread, from any, and wait for it."""

        def call() -> None:
            try:
                ended.set_result(fn())
            except BaseException as error:
                ended.set_exception(error)

        ended: Future[object] = Future()
        call() if self.is_current() else self.post(call)
        ended.result()

    def cancel_requests(self) -> int:
        """How many native cancellations of the current task are outstanding."""
        return 0


class _Future(asyncio.Future[None]):
    on_cancel: Callable[[], None]

    def cancel(self, msg: Any = None) -> bool:
        if cancelled := super().cancel(msg):
            self.on_cancel()
        return cancelled


class _AsyncioWaker(Waker):
    __slots__ = ("_future", "_loop", "_on_cancel")

    def __init__(self, loop: asyncio.AbstractEventLoop, on_cancel: Callable[[], None] | None):
        self._loop = loop
        self._on_cancel = on_cancel
        self._future: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[object]:
        if self._on_cancel is None:
            self._future = asyncio.Future(loop=self._loop)
        else:
            self._future = future = _Future(loop=self._loop)
            future.on_cancel = self._on_cancel
        return self._future

    def wake(self) -> None:
        future = self._future
        if future is not None and not future.done():
            try:
                future.set_result(None)
            except RuntimeError:
                if not self._loop.is_closed():
                    raise


class _Asyncio(Loop):
    name = "asyncio"

    def __init__(self) -> None:
        super().__init__()
        self._loop = loop = asyncio.get_running_loop()
        self.task: Callable[[], asyncio.Task[Any] | None] = partial(asyncio.current_task, loop)
        self.checkpoint = partial(asyncio.sleep, 0)
        # anyio's own functions work out the backend at every call, which doubles their cost.
        self.anyio = next(
            backend
            for backend in anyio.abc.AsyncBackend.__subclasses__()
            if backend.cancelled_exception_class() is asyncio.CancelledError
        )
        self.checkpoint_if_cancelled = self.anyio.checkpoint_if_cancelled
        self.task_factory, self.post = loop.get_task_factory, loop.call_soon_threadsafe
        # uvloop's clock drops fractions of a millisecond, which would shorten a rate's window.
        self._coarse = type(loop).__module__.startswith("uvloop")
        usual = getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time
        self.time = time.monotonic if usual or self._coarse else loop.time

    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def abandoned_tasks(self) -> Collection[Task]:
        return asyncio.all_tasks(self._loop) if self._loop.is_closed() else ()

    def waker(self, on_cancel: Callable[[], None] | None = None) -> Waker:
        return _AsyncioWaker(self._loop, on_cancel)

    def deadline(self, when: float) -> float:
        return self._loop.time() + max(when - self.time(), 0.001) if self._coarse else when

    def from_task(self, fn: Callable[[], None]) -> None:
        async def call() -> None:
            fn()

        if self.task() is None:
            self._loop.create_task(call())  # the loop keeps it alive for its only step
        else:
            fn()

    def cancel_requests(self) -> int:
        task = self.task()
        return task.cancelling() if task else 0


class _TrioWaker(Waker):
    __slots__ = ("_lowlevel", "_on_cancel", "_task")

    def __init__(self, lowlevel: Any, on_cancel: Callable[[], None] | None) -> None:
        self._lowlevel = lowlevel
        self._on_cancel = on_cancel
        self._task: Task = None

    def wait(self) -> Awaitable[object]:
        self._task = self._lowlevel.current_task()
        return self._lowlevel.wait_task_rescheduled(self._abort)  # type: ignore[no-any-return]

    def _abort(self, _: object) -> Any:
        self._task = None
        if self._on_cancel is not None:
            self._on_cancel()
        return self._lowlevel.Abort.SUCCEEDED

    def wake(self) -> None:
        if (task := self._task) is not None:
            self._task = None
            self._lowlevel.reschedule(task)


class _Trio(Loop):
    name = "trio"

    def __init__(self) -> None:
        import trio

        super().__init__()
        self._lowlevel = lowlevel = trio.lowlevel
        self._token = lowlevel.current_trio_token()
        self.post = self._token.run_sync_soon
        self.time = lowlevel.current_clock().current_time
        self.cancelled = trio.Cancelled
        self.task = lowlevel.current_task
        self.checkpoint = lowlevel.checkpoint
        self.checkpoint_if_cancelled = lowlevel.checkpoint_if_cancelled
        _mark_for_trio()

    def is_current(self) -> bool:
        try:
            return self._lowlevel.current_trio_token() is self._token
        except RuntimeError:
            return False

    def waker(self, on_cancel: Callable[[], None] | None = None) -> Waker:
        return _TrioWaker(self._lowlevel, on_cancel)


NO_LOOP = Loop()


def current_loop() -> Loop:
    loop: Loop = getattr(_local, "loop", NO_LOOP)
    if loop.is_current():
        return loop
    try:
        cancelled = anyio.get_cancelled_exc_class()
    except anyio.NoEventLoopError:
        return NO_LOOP
    loop = _Asyncio() if cancelled is asyncio.CancelledError else _Trio()
    _local.loop = loop
    return loop


def overdue() -> bool:
    """Whether the current task is cancelled, or past a deadline that is about to say so."""
    deadline = anyio.current_effective_deadline()
    return deadline < math.inf and deadline <= anyio.current_time()


class Clock:
    """One steady time line across a succession of loops, each with its own origin."""

    __slots__ = ("_offset", "_skew", "loop", "now")

    def __init__(self) -> None:
        self.loop = NO_LOOP
        self.now = NO_LOOP.time
        self._offset = 0.0  # our time minus the loop's
        self._skew: float | None = (
            None  # our time minus real time, once `carry_over` has been called
        )

    def carry_over(self, now: float) -> None:
        """Note that readings up to `now` are stored, and must mean the same on the next loop."""
        self._skew = now - time.monotonic()

    def between_loops(self) -> float:
        return time.monotonic() + (self._skew or 0)

    def move_to(self, loop: Loop) -> None:
        self.loop, self.now = loop, loop.time
        if self._skew is not None:
            self._offset = offset = time.monotonic() + self._skew - loop.time()
            self.now = lambda: loop.time() + offset

    def on_loop(self, when: float) -> float:
        return when - self._offset

    def deadline(self, when: float) -> float:
        local = self.on_loop(when)
        while local + self._offset < when:  # rounding must not wake anyone early
            local += max(math.ulp(local), math.ulp(when))
        return self.loop.deadline(local)
