"""The start of an outage, while jobs are using up attempts and the breaker is still closed.

A failure is *unanswered* until a call that was sent after it succeeds.

A server that is going down may finish its slow calls while it refuses new ones, and each of those
successes ends the run of failures. So the breaker also opens when enough failures are unanswered,
and no call that was sent among them is still in flight.

A few jobs can go through all their attempts before there are enough failures. So a job whose
failure is unanswered keeps its last attempt back, to see how the other jobs fare.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from .._feedback.circuit import PATIENCE
from .._values.pushback import Breaker
from .ticket import BACKING_OFF, Ticket

# A job that is alone in failing waits only briefly, since the calls in flight may be long. If
# failures are slow, the wait is longer by the time that a few would take.
_LONE_WAIT, _LONE_FAILURES = 5.0, 3
_FIRST_LOOK, _LOOK_SHARE = 0.1, 0.25  # it looks again after this share of its wait so far


class Onset:
    """The latest failures of a limiter or key. `served` is the highest `sent` of its successes."""

    __slots__ = ("_breaker", "_failed", "_took")

    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker
        self._failed: list[tuple[int, int]] = []  # the `sent` and `first_sent` of each
        self._took = 0.0  # how long the latest took to fail

    def completes_run(self, ticket: Ticket, served: int, now: float) -> bool:
        """Note a failure, and return whether it is to open the breaker."""
        enough = self._breaker.failures
        self._took = 0 if ticket.started is None else now - ticket.started
        self._failed = run = sorted([*self._failed, (ticket.sent, ticket.first_sent)])[-enough:]
        first, last = run[0][0], run[-1][0]
        if len(run) < enough or first <= served:
            return False
        return not any(first < each.sent < last for each in ticket.in_flight if each is not ticket)

    def next_look(self, ticket: Ticket, served: int, now: float) -> float:
        """Until when a last attempt whose back-off is over is kept back. `now` lets it go."""
        if ticket.sent <= served:
            return now
        newest = next(reversed(ticket.in_flight), ticket)
        news_is_due = newest.sent > ticket.sent or _will_try(ticket, served)
        if not (news_is_due or ticket.in_flight):
            return now
        took = self._took if news_is_due else 0
        if any(sent > served and job != ticket.first_sent for sent, job in self._failed):
            longest = PATIENCE + self._breaker.failures * took
        else:
            longest = _LONE_WAIT + _LONE_FAILURES * took
        step = max(_FIRST_LOOK, _LOOK_SHARE * (now - ticket.since))
        return max(now, min(now + step, ticket.since + min(longest, self._breaker.give_up)))


def _will_try(ticket: Ticket, served: int) -> bool:
    """Whether a job of its key, or else its limiter, backs off and is not kept back as well."""
    submitters = ticket.submitter.scheduler.submitters
    others: Iterable[Ticket] = chain.from_iterable(each.backing_off for each in submitters)
    if (key_state := ticket.key_state) is not None:
        if key_state.users < sum(len(each.backing_off) for each in submitters):  # fewer to search
            others = key_state.tickets
        others = (t for t in others if t.key_state is key_state and t.state == BACKING_OFF)
    return not all(t.sent > served and t.attempt > 1 and t.may_keep_back for t in others)
