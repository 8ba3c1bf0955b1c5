"""What is at stake in a wait, counted in *shares*. Each is worth `give_up / failures` of waiting.

Every waiting item has a share. A suspect has none, since it is probably a bad item, and a key that
is a suspect has one for all of its items.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from ..._admission.records import IN_LINE, PENDING, KeyState, Loan, Scope, Submitter, Ticket
from ..failures import is_worth_waiting_for
from ..trouble import source_of


def shares_of(
    tickets: Iterable[Ticket], is_suspect_key: Callable[[KeyState], bool], enough: int
) -> int:
    """It stops counting at `enough`, so that a wait costs the same however many are in it."""
    shares, suspect_keys = 0, set[KeyState]()
    for ticket in tickets:
        if ticket.key_state is not None and is_suspect_key(ticket.key_state):
            suspect_keys.add(ticket.key_state)
        elif is_worth_waiting_for(ticket):
            shares += 1 if ticket.shared is None else len(ticket.shared)
        if shares + len(suspect_keys) >= enough:
            break
    return shares + len(suspect_keys)


def waiting_in(
    scope: Scope, submitters: Iterable[Submitter], is_probe: Callable[[Ticket], bool], now: float
) -> Iterator[Ticket]:
    """The jobs of a key, map or limiter that have yet to start, or that are trying the server for
    the others. Those that a pause keeps in line would not be served anyway."""
    if isinstance(scope, KeyState):
        pending: Iterable[Ticket] = (each for each in scope.tickets if each.state in PENDING)
    else:
        sources = [each for each in submitters if scope in (each, each.total)]
        places = ((each.held, each.backing_off, each.in_line()) for each in sources)
        pending = chain.from_iterable(chain(*each) for each in places)
    yield from (each for each in pending if not _is_paused(each, now))
    yield from filter(is_probe, scope.running())


def between_requests(scope: Scope, loans: Iterable[Loan]) -> Iterator[Ticket]:
    """Jobs that are being tried again, and have no request just now, as while an SDK backs off."""
    for loan in loans:
        job = loan.job
        is_in_scope = scope in (job.key_state, job.submitter, job.submitter.total)
        if is_in_scope and job.failures is not None and not loan.borrowers:
            yield job


def _is_paused(ticket: Ticket, now: float) -> bool:
    is_key_paused = ticket.key_state is not None and ticket.key_state.paused_until > now
    return ticket.submitter.paused or (is_key_paused and ticket.state in IN_LINE)


def kept_back_by(ticket: Ticket) -> float:
    """How many jobs the ticket's map has yet to bring: inf if it has input left."""
    if source_of(ticket).has_input:
        return math.inf
    return 0 if ticket.outer is None else len(ticket.outer.submitter.held)
