"""Shows a pool's members their caller's deadline, on asyncio, where they are not in its scopes.

A job may ask `anyio.current_effective_deadline()`, in order to tell its server. So each member's
own scope is given that deadline.

But that copy must never fire. Only the caller's own may cancel anything, and the caller may have
moved it since. So a copy is always kept a little ahead of the clock, and when it has to be pushed
back, the deadline is read again.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection

import anyio

from .guard import Guard

_MARGIN = 0.01  # seconds. A coarse clock may ring timers that are closer than this in any order.


class CallersDeadline:
    __slots__ = ("_members", "_timer", "_wake_reader", "_when")

    def __init__(self, members: Collection[Guard], wake_reader: Callable[[], None]) -> None:
        """`wake_reader` wakes the task that calls `read`."""
        self._members, self._wake_reader = members, wake_reader
        self._when = math.inf  # as it was last read
        self._timer: asyncio.TimerHandle | None = None

    def read(self) -> None:
        """For the task that serves the pool, before it waits. `hide` must follow."""
        self.hide()
        self._when = anyio.current_effective_deadline()
        if math.isfinite(self._when):
            self._show_to_all()

    def has_passed(self) -> bool:
        return self._when < math.inf and self._when <= asyncio.get_running_loop().time()

    def show_to(self, member: Guard) -> None:
        if self._timer is not None:
            member.show_deadline(self._copy())

    def hide(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            for member in self._members:
                member.show_deadline(math.inf)

    def _copy(self) -> float:
        return max(self._when, asyncio.get_running_loop().time() + 2 * _MARGIN)

    def _show_to_all(self) -> None:
        self._timer = asyncio.get_running_loop().call_at(self._copy() - _MARGIN, self._ring)
        for member in self._members:
            self.show_to(member)

    def _ring(self) -> None:
        self._show_to_all()
        # After the timers that are due: anyio does not cancel a task that is about to wake.
        asyncio.get_running_loop().call_soon(self._wake_reader)
