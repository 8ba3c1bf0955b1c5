"""The jobs that one circuit holds, and which of them is to be its next probe."""

from __future__ import annotations

from itertools import islice
from math import inf
from random import Random

from .._admission.records import Submitter, Ticket
from .._base.line import Entry, Line


class Waiting(dict[Ticket, tuple[Line[Ticket], Entry] | None]):
    """Each has its place in one of two lines or, if it is held only for a probe, none."""

    def __init__(self) -> None:
        self.unanswered: Line[Ticket] = Line()  # by the number of the call that failed
        self.answered: Line[Ticket] = Line()  # by when they may go

    def put(self, ticket: Ticket, *, is_answered: bool) -> None:
        self.discard(ticket)
        line = self.answered if is_answered else self.unanswered
        rank = ticket.failures.returns_at if is_answered else ticket.failures.call_number
        self[ticket] = line, line.push(rank, ticket.seq, ticket)

    def discard(self, ticket: Ticket) -> None:
        if place := self.pop(ticket, None):
            place[0].remove(place[1])

    def behind(self) -> float:
        """How many jobs the map of the first of them has kept back: inf if it has input left."""
        for each in islice(self, 1):
            if source_of(each).has_input:
                return inf
            if each.outer is not None:
                return len(each.outer.submitter.held)
        return 0

    def choose(self, random: Random, due_by: float) -> Ticket:
        """Bad items come in runs, and a map may be all bad. So each map is as likely as any other,
        and so are a fresh job and one that has been tried, of which the least tried go first."""
        due = [each for each in self if each.attempt == 1 or each.failures.due <= due_by]
        able = (
            [each for each in due if not (each.submitter.paused or _key_is_shut(each))]
            or due
            or list(self)
        )
        source = random.choice(list({each.submitter: None for each in able}))
        able = [each for each in able if each.submitter is source]
        fewest = min((each.attempt for each in able if each.attempt > 1), default=1)
        attempt = random.choice([min(each.attempt for each in able), fewest])
        return random.choice([each for each in able if each.attempt == attempt])


def source_of(ticket: Ticket) -> Submitter:
    """The map or queue that the job is part of, if any, even through another limiter."""
    return (ticket.outer or ticket).submitter


def _key_is_shut(ticket: Ticket) -> bool:
    circuit = None if ticket.key_state is None else ticket.key_state.notes
    return circuit is not None and circuit.is_troubled and ticket not in circuit.waiting
