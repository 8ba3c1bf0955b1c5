"""What a ticket needs from others before it can finish, for the search in `_base.waits`."""

from __future__ import annotations

from .._base import waits
from .books import Books
from .records import PENDING, RUNNING, Ticket


def can_finish(books: Books, ticket: Ticket, search: waits.Search) -> bool:
    """Whether `ticket` can get the slots that it needs, and then get to its end."""
    if ticket.state not in PENDING:
        return ticket.state != RUNNING or search.can_finish(ticket.task)
    submitter, key_state = ticket.submitter, ticket.key_state
    limits, blocked = books.limits, books.blocked

    # It cannot overtake a heavier ticket, so enough must come free for that one too.
    needed: float = ticket.weight
    if blocked is not None and books.order.place(blocked) < books.order.place(ticket):
        needed = max(needed, blocked.weight)
    needed = min(needed, max(limits.cap, 1))  # one that is heavier than that goes alone
    holders = ((t.task, t.weight) for t in reversed(books.holders))
    if not search.can_free(books, books.total.used + needed - limits.cap, holders):
        return False

    if key_state is not None:
        cap = limits.cap_of(key_state)
        holders = ((t.task, 1) for t in reversed(key_state.holders))
        if not search.can_free(key_state, len(key_state.holders) + 1 - cap, holders):
            return False

    needed = submitter.size(books.order.waits_for_room(submitter) or ticket)
    needed = min(max(needed, submitter.size(ticket)), submitter.cap)
    held = submitter.used - submitter.kept - sum(map(submitter.size, submitter.reserved))
    holders = ((t.task, submitter.size(t)) for t in submitter.running())
    return search.can_free(submitter, held + needed - submitter.cap, holders)


def review_holders(books: Books) -> None:
    """Fail the waits of those holders that are stuck, the latest first."""
    if books.total.pending and books.loop.waits:
        waits.review(books.loop, [ticket.task for ticket in reversed(books.holders)])


def review_behind(books: Books, ticket: Ticket) -> None:
    """The same, unless `ticket`, which stops a line, will get out of the way."""
    if books.loop.waits and not can_finish(books, ticket, waits.Search(books.loop)):
        review_holders(books)
