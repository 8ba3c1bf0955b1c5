"""Timers without a background task: one of the tasks that wait anyway watches the clock."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable
from itertools import count

import anyio

from .._base.line import Entry, Line
from .._base.loops import Clock
from .ticket import Share, Sleeper

Borrow = Callable[[], Awaitable[None]]


class Timers(Line[Callable[[float], None]]):
    """Callbacks by due time. Each is told how late it is."""

    __slots__ = ("_seq",)

    def __init__(self) -> None:
        super().__init__()
        self._seq = count()

    def at(self, when: float, callback: Callable[[float], None]) -> Entry:
        return self.push(when, next(self._seq), callback)

    def fire(self, now: float) -> None:
        while (entry := self.first()) is not None and entry[0] <= now:
            callback = entry[2]
            self.remove(entry)
            callback(now - entry[0])

    def next_at(self) -> float:
        entry = self.first()
        return math.inf if entry is None else float(entry[0])


class Vigil:
    """While there is a deadline, or an adopted token to wait for, one sleeper is the keeper."""

    __slots__ = ("_borrow", "_clock", "_deadline", "_scope", "keeper")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.keeper: Sleeper | None = None
        self._deadline = math.inf
        self._borrow: Borrow | None = None
        self._scope: anyio.CancelScope | None = None  # while the keeper is parked

    def set(self, deadline: float, borrow: Borrow | None, shares: Iterable[Share]) -> None:
        keeper, scope = self.keeper, self._scope
        needed = deadline < math.inf or borrow is not None
        if keeper is not None and needed and keeper.asleep and borrow == self._borrow:
            if scope is not None and deadline != self._deadline:
                scope.deadline = self._clock.deadline(deadline)
            self._deadline = deadline
            return
        if keeper is not None and scope is not None:
            if self._borrow is None:
                keeper.waker.wake()
            else:
                scope.cancel()
        self._deadline, self._borrow, self._scope = deadline, borrow, None
        self.keeper = next(filter(None, (s.sleeper() for s in shares)), None) if needed else None
        if self.keeper is not None:
            self.keeper.waker.wake()

    async def keep(self, keeper: Sleeper) -> None:
        """Park the keeper until its waker, the deadline or a token. It must dispatch next."""
        with anyio.CancelScope(deadline=self._clock.deadline(self._deadline)) as scope:
            self._scope = scope
            try:
                await (keeper.waker.wait() if self._borrow is None else self._borrow())
            finally:
                if self._scope is scope:
                    self._scope = None
