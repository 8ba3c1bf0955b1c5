"""The start of an outage, while jobs are using up attempts and the breaker is still closed.

A failure is *unanswered* until a call that was sent after it succeeds. These are used twice.

A server that is going down may finish its slow calls while it refuses new ones, and each of those
successes ends the run of failures. So a run also opens the breaker if it is unbroken in the order
in which the calls were sent.

A few jobs can go through all their attempts before there are enough failures. So a job whose
failure is unanswered keeps its last attempt back, to see how the calls in flight end.
"""

from __future__ import annotations

from collections.abc import Collection

from .._feedback.circuit import PATIENCE
from .._values.pushback import Breaker
from .ticket import Ticket

LOOK_AGAIN = 0.1  # seconds, for a last attempt that is kept back
_LONE_WAIT = 5.0  # at most, if no other job has failed: the calls in flight may be long ones


class Onset:
    """`served` is always the highest `sent` of any success in the breaker's scope."""

    __slots__ = ("_breaker", "_failed")

    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker
        self._failed: list[int] = []  # the `sent` of the latest failures, in order

    def _unanswered(self, served: int) -> list[int]:
        return [sent for sent in self._failed if sent > served]

    def completes_run(self, sent: int, served: int, in_flight: Collection[Ticket]) -> bool:
        """Note a failure, and return whether it is to open the breaker."""
        self._failed = sorted([*self._failed, sent])[-self._breaker.failures :]
        if len(run := self._unanswered(served)) < self._breaker.failures:
            return False
        others = (each.sent for each in in_flight if each.sent != sent)
        return not any(run[0] < other < run[-1] for other in others)

    def keeps_back(self, ticket: Ticket, served: int, now: float) -> bool:
        """Whether a last attempt, whose back-off is over, is to wait for the calls in flight."""
        others_fail = len(self._unanswered(served)) >= ticket.attempt
        longest = min(PATIENCE if others_fail else _LONE_WAIT, self._breaker.give_up)
        return ticket.sent > served and now < ticket.since + longest
