"""Keeping time without a background task.

Something must wake the scheduler when a rate opens or a back-off ends. The usual answer is a timer
task, but a task needs a task group to live in, and a `Limiter` has none: it can be made at import
time, is never closed, and may serve one event loop after another.

Time matters only while a job is waiting, though, and a waiting job has a parked task: a direct
caller's own, or one that its map or queue can start. So one of those is asked to be the *clock
watcher*, and parks with a deadline. When it wakes, for any reason, it has the scheduler look again,
and the scheduler picks a new watcher if it still needs one.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from typing import Protocol, TypeAlias

import anyio

from .._base.line import Entry, Line, is_in_line
from .._base.loops import Clock, Waker

Borrow: TypeAlias = Callable[[], Awaitable[None]]


class Timers:
    """Callbacks by due time. They wake nobody: whoever owns them calls `fire`."""

    __slots__ = ("_line", "_seq", "next_at")

    def __init__(self) -> None:
        self._line: Line[Callable[[], None]] = Line()
        self._seq = count()
        self.next_at = math.inf

    def at(self, when: float, callback: Callable[[], None]) -> Entry:
        self.next_at = min(self.next_at, when)
        return self._line.push(when, next(self._seq), callback)

    def cancel(self, timer: Entry) -> None:
        if not is_in_line(timer):  # it has fired
            return
        self._line.remove(timer)
        first = self._line.first()
        self.next_at = math.inf if first is None else first[0]

    def fire(self, now: float) -> None:
        while self.next_at <= now and (timer := self._line.first()) is not None:
            callback = timer[2]
            self.cancel(timer)
            callback()


class ClockWatcher(Protocol):
    """A task that parks through `Scheduler.wait`."""

    waker: Waker

    @property
    def still_waiting(self) -> bool:
        """Whether it will park again if it is woken for nothing."""


class Alarm:
    """Has a watcher exactly while there is a deadline, or a token to borrow, and someone waits."""

    __slots__ = ("_borrow", "_clock", "_deadline", "_scope", "watcher")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.watcher: ClockWatcher | None = None
        self._deadline = math.inf
        self._borrow: Borrow | None = None
        self._scope: anyio.CancelScope | None = None  # while the watcher is parked in `watch`

    def set(
        self, deadline: float, borrow: Borrow | None, offers: Iterable[ClockWatcher | None]
    ) -> None:
        """With `borrow`, the watcher also stands in line at an adopted capacity limiter.

        `offers` is read only if a new watcher is needed, and only as far as the first.
        """
        watcher, scope = self.watcher, self._scope
        needed = deadline < math.inf or borrow is not None
        if watcher is not None and needed and watcher.still_waiting and borrow == self._borrow:
            if scope is not None and deadline != self._deadline:
                scope.deadline = self._clock.deadline(deadline)
            self._deadline = deadline
            return
        if watcher is not None and scope is not None:
            if self._borrow is None:
                watcher.waker.wake()
            else:
                scope.cancel()
        self._deadline, self._borrow, self._scope = deadline, borrow, None
        self.watcher = next(filter(None, offers), None) if needed else None
        if self.watcher is not None:
            self.watcher.waker.wake()  # so that it parks again, this time in `watch`

    async def watch(self, watcher: ClockWatcher) -> None:
        """Park the watcher until it is woken, the deadline passes or it has borrowed a token."""
        with anyio.CancelScope(deadline=self._clock.deadline(self._deadline)) as scope:
            self._scope = scope
            try:
                await (watcher.waker.wait() if self._borrow is None else self._borrow())
            finally:
                if self._scope is scope:
                    self._scope = None
