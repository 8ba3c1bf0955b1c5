"""All that admission knows of pushback: one listener, which is told how attempts begin and end.

A scheduler has none until it needs one, so a limiter that uses no pushback pays nothing for it.
Each method is called in the middle of a change. It may use `Moves` to `hold`, `release`, `recall`
and `remove` tickets, and `Controls` to `move_cap` and `close_until`, but must not commit or call
a user.
"""

from __future__ import annotations

from typing import Protocol

from .records import Scope, Ticket


class Listener(Protocol):
    def arriving(self, ticket: Ticket, now: float) -> Exception | bool:
        """The ticket is about to join the line. Give its error, or whether it is to be HELD."""

    def started(self, ticket: Ticket, now: float) -> None:
        """It has been granted, or has begun asking."""

    def taken_back(self, ticket: Ticket, now: float) -> None:
        """Undo `started`, for a ticket that has not begun."""

    def ended(self, ticket: Ticket, state: str, now: float) -> None:
        """Its attempt or its wait is over, and `state` is to be its next. It holds nothing."""

    def may_reuse(self, ticket: Ticket) -> bool:
        """See `Scheduler.may_reuse`."""

    def reuse(self, ticket: Ticket, now: float) -> bool:
        """A success and the next start in one. Return whether there is anything to commit."""

    def adapt(self, scope: Scope, now: float) -> None:
        """The scope's `adaptive` has been set, or cleared. If set, its cap must be moved."""

    def resumed(self, scope: Scope, now: float) -> None:
        """A user wants the scope to go on, or it is a submitter that has gone."""
