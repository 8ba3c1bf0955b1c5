"""An event loop in a thread of its own, and how other threads have it do things.

The engine belongs to its loop's thread. Other threads post their requests there, which are carried
out in the order posted. `_visits.py` has the one exception.

Ctrl-C can interrupt a waiting thread between any two lines. So news never travels in a message that
could be taken and then dropped. The loop sets a field and wakes the thread, which then looks at the
fields again.
"""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import anyio.lowlevel

from .._base.raising import reraise

R = TypeVar("R")

TICK = 0.1  # seconds. On Windows before Python 3.14, Ctrl-C is noticed only when a wait ends.

# anyio imports its backend when it is first used. The child of a fork in the middle of that would
# wait for ever for the import to end. So a loop uses anyio as it starts, and a fork waits for that.
_no_fork = threading.RLock()


class ThreadWaker:
    """Wakes one thread. A wake-up that nobody waits for is kept."""

    __slots__ = ("_wakes",)

    def __init__(self) -> None:
        self._wakes: SimpleQueue[None] = SimpleQueue()

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def wait(self, *, briefly: bool = False) -> bool:
        """Return whether it has rung. The main thread always waits `briefly`, for a `TICK`."""
        briefly = briefly or threading.current_thread() is threading.main_thread()
        try:
            self._wakes.get(timeout=TICK if briefly else None)
        except Empty:
            return False
        return True


class LoopThread:
    """Its thread is a daemon, so a second Ctrl-C can end the program while a job is stuck."""

    def __init__(self, name: str) -> None:
        self._thread = threading.Thread(
            target=Context().run, args=[self._serve], name=name, daemon=True
        )
        self._process = this_process()
        self._started: Future[asyncio.AbstractEventLoop] = Future()
        self._context = Context()  # for what is posted without one
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False

    def start(self) -> None:
        with ctrl_c_held_back(), _no_fork:  # `threading`'s own locks do not survive a Ctrl-C
            self._thread.start()
            self._loop = self._started.result()

    def _serve(self) -> None:
        runner = asyncio.Runner()
        try:
            loop = runner.get_loop()
            loop.run_until_complete(anyio.lowlevel.checkpoint())  # see `_no_fork`
        except BaseException as error:  # it is out of file descriptors
            self._started.set_exception(error)
            return
        with runner:
            self._idle = asyncio.Event()
            main = loop.create_task(self._idle.wait())
            self._started.set_result(loop)
            while not main.done():
                # asyncio lets these out of any task. Whoever awaits that task gets them too.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(main)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def waits_for_caller(self) -> bool:
        """Whether it cannot go on until the calling thread does."""
        return self.is_current or threading.get_ident() in self._process.visitors

    @property
    def can_answer(self) -> bool:
        """Whether it is of any use for the calling thread to wait for it."""
        is_gone = self._process is not this_process() or sys.is_finalizing()
        return not (is_gone or self.waits_for_caller)

    def post(self, fn: Callable[..., object], *args: Any, context: Context | None = None) -> None:
        """Have the loop call `fn`, which must not raise. After a fork, its thread is gone."""
        if self._process is this_process():
            self._loop.call_soon_threadsafe(fn, *args, context=context or self._context)

    def call(self, fn: Callable[[], R]) -> R:
        """Call `fn` on the loop, after all that has been posted, and return what it returns."""

        async def call() -> R:
            return fn()

        return fn() if self.is_current else self.run(call)

    def catch_up(self) -> None:
        """Wait for all that has been posted, if waiting is of any use."""
        if self.can_answer:
            self.call(lambda: None)

    def run(self, work: Callable[[], Awaitable[R]]) -> R:
        loop_call = LoopCall(self, work)
        try:
            loop_call.start()
            loop_call.wait()
        except BaseException:
            loop_call.cancel()
            raise
        return loop_call.result()

    def spawn(self, work: Callable[[], Any], context: Context) -> asyncio.Task[None]:
        self._tasks.add(task := self._loop.create_task(work(), name="runpool", context=context))
        return task

    def forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if self._closing and not self._tasks:
            self._idle.set()

    def close(self, *, wait: bool) -> None:
        """End the loop and its thread, once every loop call is done."""

        def close() -> None:
            self._closing = True
            if not self._tasks:
                self._idle.set()

        def post(started: Future[asyncio.AbstractEventLoop]) -> None:
            if started.exception() is None and self._process is this_process():
                started.result().call_soon_threadsafe(close)

        self._started.add_done_callback(post)  # Ctrl-C may have cut `start` short
        while wait and self.can_answer and self._thread.is_alive():
            self._thread.join(TICK)


class LoopCall(Generic[R]):
    """An async function that a loop runs for a thread, in a copy of that thread's context."""

    def __init__(
        self, loop: LoopThread, work: Callable[[], Awaitable[R]], waker: ThreadWaker | None = None
    ) -> None:
        if loop.waits_for_caller:
            raise RuntimeError(
                "this call would block the event loop that it waits for. In an async job, pass it "
                "to anyio.to_thread.run_sync; in a subscriber, hand the work to another thread"
            )
        self.done = False
        self.waker = waker or ThreadWaker()  # is woken once it is done
        self._loop, self._work = loop, work
        self._task: asyncio.Task[None] | None = None  # while `work` runs
        self._value: Any = None
        self._error: BaseException | None = None
        self._spawned = self._cancelled = False

    def start(self) -> None:
        self._loop.post(self._spawn, callers_context())

    def _spawn(self, context: Context) -> None:
        self._spawned = True
        self._loop.spawn(self._run, context)

    async def _run(self) -> None:
        self._task = task = asyncio.current_task()
        assert task is not None
        try:
            if not self._cancelled:
                self._value = await self._work()
        except BaseException as error:
            self._error = error
        self._task = None
        self._loop.forget(task)
        self._end()

    def _end(self) -> None:
        self.done = True
        self.waker.wake()

    def cancel(self) -> None:
        """After this it will soon be done, even if Ctrl-C kept `start` from doing anything."""

        def cancel() -> None:
            self._cancelled = True
            if self._task is not None:
                self._task.cancel()
            elif not self._spawned:
                self._end()

        self._loop.post(cancel)

    def wait(self) -> None:
        """Until it is done. Clean-up can be set off where waiting is no use, by the garbage
        collector or a fork, and then this returns at once."""
        while not self.done and self._loop.can_answer:
            self.waker.wait()

    def result(self) -> R:
        try:
            reraise(self._error)
        finally:
            self._error = None  # this frame is in its traceback
        return self._value  # type: ignore[no-any-return]


@contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """Raise a first Ctrl-C only after the block. A second is raised at once."""

    def hold_back(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        held.append(KeyboardInterrupt())

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    held: list[KeyboardInterrupt] = []
    try:
        signal.signal(signal.SIGINT, hold_back)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold_back:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if held:
            raise held.pop()


def callers_context() -> Context:
    context = copy_context()
    if sniffio := sys.modules.get("sniffio"):  # the copy may say that trio is running
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


class Process:
    """What is shared by all blocking limiters, and is of no use to a forked child."""

    def __init__(self, parent: Process | None) -> None:
        self.lock = threading.RLock()
        self.never_visit = {threading.main_thread().ident}  # the loop's thread joins it there
        self.visitors: set[int] = set()  # the threads that are taking a step: see `_visits.py`
        self._loop: LoopThread | None = None
        # Were the parent's loop collected here, it would close sockets that the parent still uses.
        self._parent = parent

    @property
    def loop(self) -> LoopThread:
        """One loop serves every limiter, so that a deadlock across two of them can be seen."""
        if self._loop is None:
            with self.lock, ctrl_c_held_back():
                if self._loop is None:
                    (loop := LoopThread("runpool limiters")).start()
                    self.never_visit.add(loop.call(threading.get_ident))
                    self._loop = loop
        return self._loop


_process = Process(None)


def this_process() -> Process:
    return _process


def _forked() -> None:
    global _process, _no_fork
    _process, _no_fork = Process(_process), threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _no_fork.acquire(),
        after_in_parent=lambda: _no_fork.release(),
        after_in_child=_forked,
    )
