"""Whom a fair limiter turns away, once it has its `max_pending` of waiting callers.

Were it always the newcomer, one key could fill the line, and the others would never get into it to
have their turns. So it is the newest waiter of the key that has the most.

`Order` cannot say who that is. It knows only the tickets in line, and `max_pending` also counts
callers that are backing off, or held for an outage.
"""

from __future__ import annotations

from itertools import count
from typing import Any

from ..._admission.records import PENDING, KeyState
from ..._admission.scheduler import Scheduler
from ..._base.errors import Rejected
from ..._base.line import Entry, Line
from .call import Call
from .callers import Callers


class Crowd:
    """The callers of one key that wait. It exists while there are any."""

    __slots__ = ("calls", "key_state", "standing")

    def __init__(self, key_state: KeyState | None) -> None:
        self.key_state = key_state
        self.calls: Line[Call] = Line()  # the newest first
        self.standing: Entry | None = None  # among the crowds


class FairCallers(Callers):
    def __init__(
        self, scheduler: Scheduler, max_pending: float, max_wait: float, cap: float | None
    ) -> None:
        super().__init__(scheduler, max_pending, max_wait, cap)
        self._crowds: dict[KeyState | None, Crowd] = {}
        self._largest: Line[Crowd] = Line()
        self._counted: dict[Call, tuple[Crowd, Entry]] = {}
        self._changes = count()
        self.submitter.on_granted = self.submitter.on_changed = self._count_and_wake

    def submit(self, *args: Any, **kwargs: Any) -> Call:
        job = super().submit(*args, **kwargs)
        self._count(job)
        return job

    def _count_and_wake(self, job: Call | None) -> None:
        if job is not None:
            self._count(job)
            job.waker.wake()

    def _count(self, job: Call) -> None:
        if job in self._counted:
            crowd, entry = self._counted.pop(job)
            crowd.calls.remove(entry)
            self._resized(crowd)
        if job.state in PENDING and job.may_wait:
            if job.key_state not in self._crowds:
                self._crowds[job.key_state] = Crowd(job.key_state)
            crowd = self._crowds[job.key_state]
            self._counted[job] = crowd, crowd.calls.push(0, -job.seq, job)
            self._resized(crowd)

    def _resized(self, crowd: Crowd) -> None:
        if crowd.standing is not None:
            self._largest.remove(crowd.standing)
        if crowd.calls.size:
            crowd.standing = self._largest.push(-crowd.calls.size, next(self._changes), crowd)
        else:
            del self._crowds[crowd.key_state]

    def _shed_another(self, job: Call) -> bool:
        own, largest = self._crowds.get(job.key_state), self._largest.first()
        with_job = 1 if own is None else own.calls.size + 1
        if largest is None or largest[2].calls.size <= with_job:  # in a tie, the newcomer goes
            return False
        why = "the limiter has its max_pending of waiting callers, and this key had the most"
        newest = largest[2].calls.first()[2]
        self.scheduler.remove(newest, Rejected("full", why), self.scheduler.clock.now())
        return True
