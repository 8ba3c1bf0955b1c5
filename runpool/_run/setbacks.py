"""Which of a job's failed attempts count against its `Retry`.

An attempt is used up when the item may be at fault, and excused when the server is. Each excuse has
a bound, so that every job ends:

- The server rations calls. That needs evidence that it serves someone, and lasts an hour.
- An `Adaptive` has been finding the limit by going past it. That holds a few times for each job.
- The server is down. That lasts until the breaker gives up.
"""

from __future__ import annotations

import math

from .._admission.ticket import RUNNING, Ticket
from .._values.retry import LONGEST_PAUSE

# A search draws up to one refusal in five as it begins, so three attempts alone would lose items.
_OVERSHOOTS = 6


class Setbacks:
    """Made when a job first fails."""

    __slots__ = (
        "_failed_at",
        "_first_refused",
        "_overshoots",
        "_served",
        "_successes",
        "strikes",
        "used",
    )

    def __init__(self) -> None:
        self.used = self._overshoots = 0  # attempts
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

    def count_failure(self, *, overshot: bool) -> None:
        self._overshoots += overshot
        self.used += not overshot or self._overshoots > _OVERSHOOTS

    def count_refusal(self, pause: float, in_outage: bool) -> None:
        self._first_refused = min(self._first_refused, self._failed_at)
        too_long = self._failed_at + pause - self._first_refused > LONGEST_PAUSE
        self.used += too_long or not (self._served or in_outage)
