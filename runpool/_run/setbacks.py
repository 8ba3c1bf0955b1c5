"""Which of a job's failed attempts count against its `Retry`.

An attempt is used up when the item may be at fault, and excused when the server is. Each excuse has
a bound, so that every job ends:

- The server rations calls. That needs evidence that it serves someone, and lasts an hour.
- An `Adaptive` finds the limit by going past it. That lasts while bad luck could explain it.
- The server is down. That lasts until the breaker gives up.
"""

from __future__ import annotations

import math

from .._admission.learning import Learner
from .._admission.ticket import RUNNING, Ticket
from .._feedback.tuner import Tuner
from .._values.retry import LONGEST_PAUSE

_STARTS_SAT_OUT = (4, 7, 5, 8, 6)  # they vary, or the job could fall into step with a quota
_LEAST_BACKOFF, _MOST_DOUBLINGS = 0.1, 8  # of attempts beyond the `Retry`'s: about its default


class Setbacks:
    """Made when a job first fails."""

    __slots__ = (
        "_excused",
        "_failed_at",
        "_first_refused",
        "_overloads",
        "_sent",
        "_served",
        "_successes",
        "_suspicion",
        "used",
    )

    def __init__(self) -> None:
        self.used = self._excused = 0  # attempts. The excused ones may yet be counted.
        self._overloads: list[float] = []  # when it failed as an overloaded server would make it
        self._suspicion = 0.0
        self._sent = math.inf  # of the earliest failed attempt that is not known to be overtaken
        self._failed_at = self._first_refused = math.inf
        self._successes = 0  # of its key or else its limiter, when it last failed
        self._served = False  # whether there had been more of those than at the failure before

    @property
    def is_suspect(self) -> bool:
        """Whether it has failed while the server was up: a call sent later has succeeded."""
        return self._suspicion >= 1

    def note_failure(self, job: Ticket, attempts: int) -> None:
        """Then `count_refusal` or `count_failure` follows, unless an outage excuses it."""
        scheduler, key_state = job.submitter.scheduler, job.key_state
        successes = (key_state or scheduler.total).succeeded
        self._served = successes > self._successes
        if scheduler.learner is not None:
            self._note_overtaking(job, scheduler.learner)
        if not self._served and self.used + 1 >= attempts and job.attempt > 1:
            # Slow replies may not have come yet. A call that has outlasted our wait was accepted.
            oldest = next(iter(job.in_flight), job)
            began = -math.inf if oldest.started is None else oldest.started  # unknown if reloaded
            self._served = oldest is not job and oldest.state == RUNNING and began < self._failed_at
        self._failed_at, self._successes = scheduler.clock.now(), successes

    def _note_overtaking(self, job: Ticket, learner: Learner) -> None:
        self._sent = min(self._sent, job.sent or math.inf)
        if learner.latest_served(job) > self._sent:
            # A good item may fail in one outage and again in the next, so an outage counts half.
            self._suspicion += 0.5 if learner.had_outage_since(self._failed_at) else 1
            self._sent = job.sent or math.inf

    def count_failure(self, tuners: list[Tuner]) -> None:
        """`tuners` are those to which the error is a sign of overload."""
        if not tuners:
            self.used += 1
            return
        self._overloads.append(self._failed_at)
        if any(each.excuses(self._overloads) for each in tuners):
            self._excused += 1
        else:  # it looks like a bad item, so the earlier failures were its own too
            self.used, self._excused = self.used + self._excused + 1, 0

    def least_delay(self, tuners: list[Tuner], attempts: int) -> float:
        """Seconds until the next attempt, however short the `Retry`'s back-off."""
        failures, delay = len(self._overloads), 0.0
        if tuners and failures >= attempts:  # the extra attempts are ours, and must not hammer
            backoff = _LEAST_BACKOFF * 2 ** min(failures - attempts, _MOST_DOUBLINGS)
            delay = max(backoff, *(each.trip for each in tuners))
        if tuners and failures > 1 and self._served:
            # Just above a quota, every refusal can fall on one job that comes back in step with it.
            starts = _STARTS_SAT_OUT[failures % len(_STARTS_SAT_OUT)]
            delay = max(delay, *(starts * each.gap for each in tuners))
        return delay

    def count_refusal(self, pause: float, in_outage: bool) -> None:
        self._first_refused = min(self._first_refused, self._failed_at)
        too_long = self._failed_at + pause - self._first_refused > LONGEST_PAUSE
        self.used += too_long or not (self._served or in_outage)
