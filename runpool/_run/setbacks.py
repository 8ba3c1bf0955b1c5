"""Which of a job's failed attempts count against its `Retry`.

An attempt is used up when the item may be at fault. It is excused when the server is: it rations
calls, an `Adaptive` sent too many, or it is down. The first two need evidence that the server does
serve someone, so that one which refuses everyone still ends the job. The third is bounded by the
breaker's `give_up`.
"""

from __future__ import annotations

import math

from .._admission.ticket import RUNNING, Ticket
from .._values.retry import LONGEST_PAUSE


class Setbacks:
    """Made when a job first fails."""

    __slots__ = ("_failed_at", "_first_refused", "_served", "_successes", "strikes", "used")

    def __init__(self) -> None:
        self.used = 0  # attempts
        self.strikes = 0  # failures while the server was serving others
        self._failed_at = self._first_refused = math.inf
        self._successes = 0  # of its key or else its limiter, when it last failed
        self._served = False  # whether there had been more of those than at the failure before

    def note_failure(self, job: Ticket, attempts: int) -> None:
        """Then `count_refusal` or `count_failure` follows, unless an outage excuses it."""
        scheduler, key_state = job.submitter.scheduler, job.key_state
        successes = (key_state or scheduler.total).succeeded
        self._served = successes > self._successes
        overtaken = scheduler.learner is not None and scheduler.learner.was_overtaken(job)
        self.strikes += overtaken or (self._served and job.attempt > 1)
        if not self._served and self.used + 1 >= attempts and job.attempt > 1:
            # Slow replies may not have come yet. A call that has outlasted our wait was accepted.
            oldest = next(iter((key_state or scheduler).holders), job)
            began = -math.inf if oldest.started is None else oldest.started  # unknown if reloaded
            self._served = oldest is not job and oldest.state == RUNNING and began < self._failed_at
        self._failed_at, self._successes = scheduler.clock.now(), successes

    def count_failure(self) -> None:
        self.used += 1

    def count_refusal(self, pause: float, in_outage: bool) -> None:
        self._first_refused = min(self._first_refused, self._failed_at)
        too_long = self._failed_at + pause - self._first_refused > LONGEST_PAUSE
        self.used += too_long or not (self._served or in_outage)
