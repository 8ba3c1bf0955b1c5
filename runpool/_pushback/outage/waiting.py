"""The jobs that one circuit holds, which is to be its next probe, and how fast they come back."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from random import Random

from ..._admission.records import Ticket
from ..._base.line import Entry, Line
from ..failures import failures_of, is_worth_waiting_for

Blocked = Callable[[Ticket], bool]


class Waiting(dict[Ticket, tuple[Line[Ticket], Entry] | None]):
    """One that has failed has its place in one of two lines. One that was only held has none."""

    def __init__(self) -> None:
        self.undecided: Line[Ticket] = Line()  # not yet overtaken, by the call that failed
        self.ready: Line[Ticket] = Line()  # to run again, by when they may

    def put(self, ticket: Ticket, *, is_ready: bool) -> None:
        self.discard(ticket)
        failures = failures_of(ticket)
        line = self.ready if is_ready else self.undecided
        rank = failures.returns_at if is_ready else failures.call_number
        self[ticket] = line, line.push(rank, ticket.seq, ticket)

    def hold(self, ticket: Ticket) -> None:
        self[ticket] = None

    def discard(self, ticket: Ticket) -> None:
        if place := self.pop(ticket, None):
            place[0].remove(place[1])

    def only_held(self) -> list[Ticket]:
        if len(self) == self.ready.size + self.undecided.size:
            return []
        return [ticket for ticket, place in self.items() if place is None]

    def choose_probe(
        self, random: Random, due_by: float, is_blocked: Blocked, *, avoids_suspects: bool
    ) -> Ticket:
        """Bad items come in runs, and a map may be all bad. So each map is as likely as any other,
        and so are a fresh job and one that has been tried, of which the least tried go first."""
        able = self._able(due_by, is_blocked)
        if avoids_suspects:
            able = list(filter(is_worth_waiting_for, able)) or able
        source = random.choice(list({each.submitter: None for each in able}))
        able = [each for each in able if each.submitter is source]
        fewest = min((each.attempt for each in able if each.attempt > 1), default=1)
        attempt = random.choice([min(each.attempt for each in able), fewest])
        return random.choice([each for each in able if each.attempt == attempt])

    def _able(self, due_by: float, is_blocked: Blocked) -> list[Ticket]:
        """Those whose back-off is over and that could start, or failing that the next best."""
        due = [t for t in self if t.attempt == 1 or failures_of(t).backoff_ends <= due_by]
        return [each for each in due if not is_blocked(each)] or due or list(self)


class RetryBudget:
    """Each served call earns one retry, so that bad items cannot crowd out the good ones."""

    def __init__(self, earned: int, most: int) -> None:
        self.retries_earned, self._most = min(earned, most), most
        self.not_before = -inf  # when the next may go

    def earn(self) -> None:
        self.retries_earned = min(self.retries_earned + 1, self._most)

    def spend(self) -> None:
        self.retries_earned = max(self.retries_earned - 1, 0)

    def empty(self) -> None:
        self.retries_earned = 0

    def spread(self, seconds: float, random: Random, now: float) -> None:
        """Just after a success is the worst time to try a quota, so a retry goes at any time."""
        if self.not_before <= now:
            self.not_before = now + seconds * random.random()
