"""The start of an outage, while jobs are using up attempts and the breaker is still closed.

A failure is *unanswered* until a call that was sent after it succeeds.

A server that is going down may finish its slow calls while it refuses new ones, and each of those
successes ends the run of failures. So the breaker also opens when enough jobs have unanswered
failures, and no call that was sent among them is still in flight.

A few jobs can go through all their attempts before there are enough failures. So a job whose
failure is unanswered keeps its last attempt back, to see how the calls in flight end.
"""

from __future__ import annotations

from .._feedback.circuit import PATIENCE
from .._values.pushback import Breaker
from .ticket import Ticket

_LONE_WAIT = 5.0  # seconds at most, if no other job has failed: the calls in flight may be long
_FIRST_LOOK, _LOOK_SHARE = 0.1, 0.25  # it looks again after this share of its wait so far


class Onset:
    """The latest failures of a limiter or key. `served` is the highest `sent` of its successes."""

    __slots__ = ("_breaker", "_failed")

    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker
        self._failed: list[tuple[int, int]] = []  # `sent` and `first_sent`, once for each job

    def _unanswered(self, served: int) -> list[int]:
        return [sent for sent, _ in self._failed if sent > served]

    def completes_run(self, ticket: Ticket, served: int) -> bool:
        """Note a failure, and return whether it is to open the breaker."""
        job, enough = ticket.first_sent, self._breaker.failures
        others = [each for each in self._failed if each[1] != job]
        self._failed = sorted([*others, (ticket.sent, job)])[-enough:]
        if len(run := self._unanswered(served)) < enough:
            return False
        return not any(run[0] < t.sent < run[-1] for t in ticket.in_flight if t is not ticket)

    def next_look(self, ticket: Ticket, served: int, now: float) -> float:
        """Until when a last attempt whose back-off is over is kept back. `now` lets it go."""
        if ticket.sent <= served:
            return now
        others_fail = any(sent != ticket.sent for sent in self._unanswered(served))
        longest = min(PATIENCE if others_fail else _LONE_WAIT, self._breaker.give_up)
        step = max(_FIRST_LOOK, _LOOK_SHARE * (now - ticket.since))
        return max(now, min(now + step, ticket.since + longest))
