"""Which of a job's failed attempts count against its `Retry`.

An attempt is used up when the item may be at fault. It is excused when the server is: it rations
calls, an `Adaptive` sent too many, or it is down. The first two need evidence that the server does
serve someone, so that one which refuses everyone still ends the job. The third is bounded by the
breaker's `give_up`.
"""

from __future__ import annotations

import math

from .._admission.ticket import RUNNING, Ticket
from .._values.retry import LONGEST_PAUSE, Retry


class Setbacks:
    """Made when a job first fails."""

    __slots__ = ("_first_refused", "_last_refused", "_successes", "used")

    def __init__(self) -> None:
        self.used = 0  # attempts
        self._first_refused, self._last_refused = math.inf, -math.inf
        self._successes = 0  # of its key or else its limiter, when it was last refused

    def count_failure(self) -> None:
        self.used += 1

    def count_refusal(self, job: Ticket, retry: Retry, pause: float) -> None:
        scheduler, key_state = job.submitter.scheduler, job.key_state
        now, successes = scheduler.clock.now(), (key_state or scheduler.total).succeeded
        served = successes > self._successes
        if not served and self.used + 1 >= retry.attempts:
            # Slow replies may not have come yet. A call that has outlasted our wait was accepted.
            oldest = next(iter((key_state or scheduler).holders), job)
            began = -math.inf if oldest.started is None else oldest.started  # unknown if reloaded
            served = oldest is not job and oldest.state == RUNNING and began < self._last_refused
        self._first_refused = min(self._first_refused, now)
        self._last_refused, self._successes = now, successes
        if not served or now + pause - self._first_refused > LONGEST_PAUSE:
            self.used += 1
