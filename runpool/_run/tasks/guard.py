"""Cancelling a job the way its backend expects.

Code written for trio knows that every await in a cancelled scope raises, and shields its
clean-up. There a guard is one cancel scope.

Code written for asyncio expects one `CancelledError`, and then awaits its roll-back, unlock or
close. Neither tool at hand does that well. An anyio scope cancels every await, which cuts the
clean-up short. `task.cancel()` cancels once, but breaks through anyio's shields, and that leaves
httpx connections stuck. So on asyncio a guard is two scopes around the job:

    outer     is cancelled when the job is
      screen  is a shield whenever the job is not to feel that

With the screen up, nothing but our own `task.cancel()` reaches the job. Lowering it for an
instant and asking anyio whether the task is now cancelled tells us if the job is inside a shield
of its own. Lowering it for good hands a job that will not end back to anyio.

The body of a block, which a lost lease or a `fail_fast` queue cancels, is not stepped by us. So if
it is in a shield at that moment, or waits for a thread, it is cancelled by anyio's rules
afterwards. So are the children of a job's own anyio task group, always.
"""

from __future__ import annotations

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from gc import get_referents
from inspect import isasyncgen
from itertools import chain, count
from typing import Any

import anyio
import anyio.lowlevel

from ..._base.errors import JobCancelled
from ..._base.loops import Loop, overdue, protected
from ..._values.events import logger

GRACE = 10  # seconds that a cancelled job has for its clean-up, on asyncio
PATIENCE = 1  # seconds for which work that cannot be cancelled is waited for in silence
_MOST_PASSES_TO_WAKE = 3  # of the loop, for which a job that is about to wake is left to do so

NOTHING = object()  # for `Guard.awaited`. On asyncio, a job that only yields waits for None.


@dataclass
class _Pause:
    left: float  # seconds of the timeout
    holders: int = 0  # a job may pause its timeout from several tasks at once


class Guard(ABC):
    """Surrounds the jobs that one task runs, until one of them is cancelled through it.

    Leaving it neither swallows nor changes an exception. Whoever catches a cancellation asks
    `cancelled_from_outside` afterwards to learn whose it was.
    """

    __slots__ = (
        "_deadline",
        "_pause",
        "_reason",
        "_time",
        "awaited",
        "stepped",
        "task",
        "timeout",
        "watching",
    )

    used: bool  # whether it has been told to cancel, or its timeout has run out

    def __init__(self, loop: Loop) -> None:
        self.task: Any = loop.task()
        self.timeout: float | None = None
        self._time = loop.time
        self._deadline = math.inf  # also while the timeout is paused
        self._pause: _Pause | None = None
        self._reason: Exception | None = None
        # Whoever steps the job sets `stepped` to it, and `awaited` to what it waits for. While
        # `watching` is true, it also calls `before_wait` each time that the job is about to wait.
        self.stepped: object = None
        self.awaited: object = NOTHING
        self.watching = False

    @abstractmethod
    async def __aenter__(self) -> Guard: ...

    @abstractmethod
    async def __aexit__(self, *_: object) -> None: ...

    def cancel(self, reason: Exception | None = None, within: float = math.inf) -> None:
        """Cancel the job. Its clean-up is cut short `within` seconds from now at the latest."""
        if reason is not None and not isinstance(self._reason, JobCancelled):
            self._reason = reason
        self._cancel(within)

    @abstractmethod
    def _cancel(self, within: float) -> None: ...

    def set_timeout(self, seconds: float | None) -> None:
        """Cancel the job that long from now, in place of any earlier timeout."""
        self.timeout, self._pause = seconds, None
        self._set_deadline(math.inf if seconds is None else self._time() + seconds)

    @abstractmethod
    def _set_deadline(self, when: float) -> None: ...

    @property
    def deadline(self) -> float:
        """When the timeout runs out, by `Loop.time`. A paused one is taken to go on from now."""
        return self._deadline if self._pause is None else self._time() + self._pause.left

    @contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """Leave the time spent in this block out of the timeout, unless that has run out."""
        if self._pause is None and self._time() < self._deadline < math.inf:
            self._pause = _Pause(self._deadline - self._time())
            self._set_deadline(math.inf)
        if (pause := self._pause) is None:
            yield
            return
        pause.holders += 1
        try:
            yield
        finally:
            pause.holders -= 1
            # The block may be in a task that has outlived its job, and the guard have moved on.
            if not pause.holders and pause is self._pause:
                self._pause = None
                self._set_deadline(self._time() + pause.left)

    @property
    def reason(self) -> Exception | None:
        """The error that is to stand for the cancellation, if it was the job's alone."""
        if self._reason is None and self.used and self.timeout is not None:
            return TimeoutError(f"the job did not finish within its timeout of {self.timeout:g} s")
        return self._reason

    def cancelled_from_outside(self) -> bool:
        """Once the guard is left: whether something else is cancelling its task."""
        return overdue()

    def before_wait(self) -> None: ...

    def show_deadline(self, when: float) -> None:
        """See `deadline.py`."""

    def thread_was_cancelled(self) -> None:
        """`check_cancelled` has raised in the job's thread, and that counts as its cancellation."""


def new_guard(loop: Loop) -> Guard:
    return _AsyncioGuard(loop) if loop.name == "asyncio" else _TrioGuard(loop)


class _TrioGuard(Guard):
    __slots__ = ("_cancelled", "_scope")

    def __init__(self, loop: Loop) -> None:
        import trio

        super().__init__(loop)
        self._scope = trio.CancelScope()
        self._cancelled = False

    @protected
    async def __aenter__(self) -> Guard:
        self._scope.__enter__()
        return self

    @protected
    async def __aexit__(self, *_: object) -> None:
        self._scope.__exit__(None, None, None)

    def _cancel(self, within: float) -> None:
        self._cancelled = True
        self._scope.cancel()

    def _set_deadline(self, when: float) -> None:
        self._scope.deadline = self._deadline = when

    @property
    def used(self) -> bool:  # type: ignore[override]
        return self._cancelled or (self.timeout is not None and self._scope.cancel_called)


class _Phase(Enum):
    UNUSED = auto()  # screen down, and `outer` is not cancelled
    AIMING = auto()  # screen up; `_aim` is about to look at the job
    SHIELDED = auto()  # the job is in a shield. Screen down, so `check_cancelled` sees `outer`
    GIVING_WAY = auto()  # screen up; the job is cleaning up after some other cancellation
    CLEANING_UP = auto()  # screen up; the job has had its one cancellation
    OVER = auto()  # screen down for good, or the guard has been left


class _AsyncioGuard(Guard):
    __slots__ = (
        "_grace_ends",
        "_grace_timer",
        "_last_moment",
        "_loop",
        "_outer",
        "_phase",
        "_requests",
        "_screen",
        "_sent",
        "_task_info",
        "_timer",
        "_timer_at",
        "used",
    )

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._loop = loop
        self._phase = _Phase.UNUSED
        self.used = self._sent = False
        self._timer_at = self._grace_ends = self._last_moment = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._grace_timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Guard:
        self._task_info = self._loop.anyio.get_current_task()
        self._requests = self.task.cancelling()
        self._outer = await self._loop.anyio.create_task_group().__aenter__()  # to hold `_aim`
        self._screen = self._loop.anyio.create_cancel_scope().__enter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.stepped, self.awaited = None, NOTHING
        if not self.used:  # the group has never had a task, so it is only a scope: save it a pass
            self._phase = _Phase.OVER
            self._screen.__exit__(None, None, None)
            self._outer.cancel_scope.__exit__(None, None, None)
            return
        self._enter(_Phase.OVER, screen=self._screen.shield)
        if self._grace_timer is not None:
            self._grace_timer.cancel()
        if self._sent:
            self.task.uncancel()
        self._outer.cancel_scope.shield = True  # so that leaving raises no anyio cancellation
        self._screen.__exit__(None, None, None)
        try:
            await self._outer.__aexit__(None, None, None)
        finally:
            self._screen.shield = False  # a thread that the job abandoned still looks through it

    def cancelled_from_outside(self) -> bool:
        return self.task.cancelling() > self._requests or overdue()

    def show_deadline(self, when: float) -> None:
        self._outer.cancel_scope.deadline = when

    # One timer serves job after job: it is left to ring early, and then set again.

    def _set_deadline(self, when: float) -> None:
        self._deadline = when
        if when < self._timer_at and self._phase is not _Phase.OVER:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = self._deadline
        self._timer = self.task.get_loop().call_at(self._loop.deadline(self._deadline), self._ring)

    def _ring(self) -> None:
        rang_for, self._timer_at = self._timer_at, math.inf
        if self._deadline <= rang_for:
            self.cancel()
        elif self._deadline < math.inf:
            self._set_timer()

    # Cancelling

    def _cancel(self, within: float) -> None:
        if self._phase is _Phase.OVER:
            return
        self._last_moment = min(self._last_moment, self.task.get_loop().time() + within)
        self._end_grace_at(min(self._grace_ends, self._last_moment))
        if not self.used:
            self.used = True
            self._start_aiming()

    def _enter(self, phase: _Phase, *, screen: bool) -> None:
        self._phase, self._screen.shield = phase, screen
        self.watching = phase in (_Phase.SHIELDED, _Phase.GIVING_WAY)
        doomed = self._loop.doomed
        (doomed.add if phase is _Phase.AIMING else doomed.discard)(self.task)

    def _start_aiming(self) -> None:
        def start() -> None:
            if self._phase is _Phase.AIMING:
                self._outer.start_soon(self._aim, name="runpool cancel")

        self._enter(_Phase.AIMING, screen=True)
        self._loop.from_task(start)

    async def _aim(self) -> None:
        """Cancel the job as soon as that is safe, unless it is in a shield.

        This needs a task inside `outer`. While there is one, anyio has its next round of
        cancelling scheduled, and lowering the screen does not start another on the spot. That
        would also hit the children of the job's own task groups, which its clean-up may need.
        """
        with anyio.CancelScope():  # leaving a scope has anyio schedule that round, if it had not
            self._outer.cancel_scope.cancel()
        for passes in count():
            if self._phase is not _Phase.AIMING:
                return
            if passes >= _MOST_PASSES_TO_WAKE:  # it always has a reply waiting, as on a fast socket
                self.awaited = NOTHING
            self._screen.shield = False
            if not self._task_info.has_pending_cancellation():
                self._enter(_Phase.SHIELDED, screen=False)
                if self.task in self._loop.in_threads:
                    self.task.get_loop().call_later(PATIENCE, self._report_thread)
            elif not self._try_to_cancel():
                await anyio.lowlevel.cancel_shielded_checkpoint()

    def _report_thread(self) -> None:
        if self._phase is _Phase.SHIELDED and (report := self._loop.in_threads.get(self.task)):
            report(self.reason)

    def _try_to_cancel(self) -> bool:
        """Raise the screen and cancel a job that is in no shield, unless it is about to wake."""
        self._screen.shield = True
        # It would lose what it has just received, or take our cancellation for another's.
        has_reply = asyncio.isfuture(self.awaited) and self.awaited.done()
        if has_reply or self._task_info.has_pending_cancellation():
            return False
        # It may have had its cancellation already: from `check_cancelled` in its thread, or from a
        # shutdown that cancels every task. A second one would cut the clean-up short.
        if _is_cleaning_up(self.stepped):
            self._enter(_Phase.GIVING_WAY, screen=True)
        else:
            self._enter(_Phase.CLEANING_UP, screen=True)
            self._sent = self.task.cancel()
        self._start_grace()
        return True

    def before_wait(self) -> None:
        if self._phase is _Phase.SHIELDED:
            if self._task_info.has_pending_cancellation() and not self._try_to_cancel():
                self._start_aiming()
        elif self._phase is _Phase.GIVING_WAY and not _is_cleaning_up(self.stepped):
            self._start_aiming()  # that was a timeout of its own, and it is carrying on

    def thread_was_cancelled(self) -> None:
        if self._phase is _Phase.SHIELDED:
            self._enter(_Phase.GIVING_WAY, screen=True)
            self._start_grace()

    def _start_grace(self) -> None:
        self._end_grace_at(min(self.task.get_loop().time() + GRACE, self._last_moment))

    def _end_grace_at(self, when: float) -> None:
        if when != self._grace_ends:
            if self._grace_timer is not None:
                self._grace_timer.cancel()
            self._grace_ends = when
            self._grace_timer = self.task.get_loop().call_at(when, self._give_up)

    def _give_up(self) -> None:
        self._outer.cancel_scope.cancel()
        self._enter(_Phase.OVER, screen=False)
        if self._task_info.has_pending_cancellation():  # else it is in a shield, and may go on
            logger.warning(
                "a cancelled job in task %r has used up the time for its clean-up: "
                "from now on, each of its awaits raises unless it is shielded",
                self.task.get_name(),
            )


def _is_cleaning_up(link: Any) -> bool:
    """Whether a suspended coroutine, or one that it awaits, is handling a `CancelledError`."""
    handling = False
    while link is not None:
        # Only the garbage collector will tell what a suspended frame is handling. It comes last.
        referents = get_referents(link)
        handling = handling or any(
            isinstance(each, asyncio.CancelledError) for each in referents[-1:]
        )
        if getattr(link, "__name__", None) == "checkpoint_if_cancelled":
            return False  # it has seen `outer`, and will spin until it is cancelled
        links = (getattr(link, name, None) for name in ("cr_await", "gi_yieldfrom", "ag_await"))
        generators = filter(
            isasyncgen, referents if type(link).__name__.startswith("async_generator_") else ()
        )
        link = next(chain(filter(None, links), generators), None)
    return handling
