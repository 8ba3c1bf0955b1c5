"""What a ticket needs from others before it can finish, for the search in `_base.waits`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._base import waits
from .ticket import PENDING, RUNNING, Ticket

if TYPE_CHECKING:
    from .scheduler import Scheduler


def can_finish(ticket: Ticket, search: waits.Search) -> bool:
    """Whether `ticket` can get the slots that it needs, and then get to its end."""
    if ticket.state not in PENDING:
        return ticket.state != RUNNING or search.can_finish(ticket.task)
    submitter, key_state = ticket.submitter, ticket.key_state
    scheduler = submitter.scheduler
    limits, blocked = scheduler.limits, scheduler.blocked

    # It cannot overtake a heavier ticket, so enough must come free for that one too.
    needed: float = ticket.weight
    if blocked is not None and blocked.place < ticket.place:
        needed = max(needed, blocked.weight)
    needed = min(needed, max(limits.cap, 1))  # one that is heavier than that goes alone
    holders = ((t.task, t.weight) for t in reversed(scheduler.holders))
    if not search.can_free(scheduler, scheduler.total.used + needed - limits.cap, holders):
        return False

    if key_state is not None:
        cap = limits.cap_of(key_state)
        holders = ((t.task, 1) for t in reversed(key_state.holders))
        if not search.can_free(key_state, len(key_state.holders) + 1 - cap, holders):
            return False

    needed = submitter.size(scheduler.order.front(submitter) or ticket)
    needed = min(max(needed, submitter.size(ticket)), submitter.cap)
    held = submitter.used - submitter.kept - sum(map(submitter.size, submitter.reserved))
    own = (t for t in reversed(scheduler.holders) if t.submitter is submitter)
    holders = ((t.task, submitter.size(t)) for t in own)
    return search.can_free(submitter, held + needed - submitter.cap, holders)


def review_holders(scheduler: Scheduler) -> None:
    """Fail the waits of those holders that are stuck, the latest first."""
    if scheduler.total.pending and scheduler.loop.waits:
        waits.review(scheduler.loop, [ticket.task for ticket in reversed(scheduler.holders)])


def review_behind(ticket: Ticket) -> None:
    """The same, unless `ticket`, which stops a line, will get out of the way."""
    scheduler = ticket.submitter.scheduler
    if scheduler.loop.waits and not can_finish(ticket, waits.Search(scheduler.loop)):
        review_holders(scheduler)
