"""What users are told: events, statistics, and when to look at a `wait_until` predicate again.

An event about a job is built at the moment of the change. The others (`empty`, `idle` and the two
about rates) describe a level, and a level is announced only once the commit has nothing else to
deliver: a map that replaces a finished job at once has never been idle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .._base import checks
from .._values.events import Event, Statistics, new_event
from .audience import Audience, CostGroup
from .books import Books
from .records import Counted, Ticket

_EMPTY, _IDLE = Event("empty"), Event("idle")
_RATE_LIMITED, _RATE_CLEARED = Event("rate_limited"), Event("rate_cleared")


class Reporter:
    """Reads the scheduler's books, and adds to the notices that it is to deliver."""

    def __init__(self, books: Books, look_again: Callable[[], None]) -> None:
        self.listening: dict[Audience, Counted] = {}  # each with what it listens to
        self._books, self._notify, self._look_again = books, books.notices.append, look_again
        self.touched: dict[Audience, None] = {}
        self._with_predicates: dict[Audience, None] = {}  # those that have predicates
        self._cost_groups: dict[Hashable, CostGroup] = {}
        self._paused_and_full = (False, False)  # as the predicates last saw them

    def _has_lenders(self, counts: Counted) -> bool:
        """The limiter does not count a job as active while its slot is lent."""
        return counts is self._books.total and bool(self._books.loans)

    # Listeners

    def subscribe(self, counts: Counted, callback: Callable[[Event], object]) -> Callable[[], None]:
        checks.callback("callback", callback)
        audience = self._audience(counts)
        if not audience.subscribers:
            audience.has_waiting = counts.pending > 0
            audience.has_work = counts.pending + counts.active > 0
            audience.rate_limited = False
        return self._add(counts, audience.subscribers, callback)

    def watch(self, counts: Counted, callback: Callable[[Any], object]) -> Callable[[], None]:
        audience = self._audience(counts)
        self._with_predicates[audience] = None
        return self._add(counts, audience.predicates, callback)

    def _audience(self, counts: Counted) -> Audience:
        counts.audience = counts.audience or Audience(self.touched)
        return counts.audience

    def _add(self, counts: Counted, listeners: dict[object, Any], new: Any) -> Callable[[], None]:
        def remove() -> None:
            listeners.pop(token, None)
            if not audience.predicates:
                self._with_predicates.pop(audience, None)
                if not audience.subscribers and counts.audience is audience:
                    self.forget(counts)

        audience = self._audience(counts)
        listeners[token := object()] = new
        self.listening[audience] = counts
        audience.touch()
        if self._books.loop.is_current():
            self._look_again()
        return remove

    def forget(self, counts: Counted) -> None:
        if (audience := counts.audience) is not None:
            counts.audience = None
            self.listening.pop(audience, None)
            self._with_predicates.pop(audience, None)
            self.touched.pop(audience, None)
            self._leave_group(audience)

    # What the scheduler calls

    def report(
        self, ticket: Ticket, kind: Any, now: float, error: BaseException | None = None
    ) -> None:
        event = None
        for audience in (ticket.submitter.audience, self._books.total.audience):
            if audience is not None:
                self.touched[audience] = None
                if kind == "queued" or kind == "retrying":
                    audience.has_waiting = audience.has_work = True
                if audience.subscribers:
                    event = event or _event(ticket, kind, now, error)
                    self._notify((audience.emit, event))

    def tell(self, event: Event, *counts: Counted) -> None:
        """Report what is not about one job: to those who listen to `counts`, or else to all."""
        for audience in [each.audience for each in counts] or self.listening:
            if audience is not None:
                self.touched[audience] = None
                self._notify((audience.emit, event))

    def has_levels_to_follow(self) -> bool:
        """Whether a listener's levels can change other than by an event that is reported."""
        limits = self._books.limits
        metered = limits.has_rates or self._cost_groups
        return bool(self.listening and (metered or self._with_predicates))

    def refresh(self, now: float) -> float:
        """After a dispatch: touch those whom it affects. Return when time alone next will."""
        limits, next_change = self._books.limits, math.inf
        if (audience := self._books.total.audience) is not None:
            self.touched[audience] = None
        if limits.has_rates or self._cost_groups:
            for audience in self.touched:
                self._regroup(audience)
            for group in self._cost_groups.values():
                opens = limits.rate_opens_at(group.cost, now)
                if opens > now:
                    next_change = min(next_change, opens)
                if group.rate_limited != (opens > now):
                    group.rate_limited = opens > now
                    self.touched.update(group.audiences)
        if self._with_predicates:
            if paused := limits.paused_until > now:
                next_change = min(next_change, limits.paused_until)
            if (seen := (paused, self._is_full())) != self._paused_and_full:
                self._paused_and_full = seen
                self.touched.update(self._with_predicates)
        return next_change

    def announce(self) -> None:
        """Queue the notices about levels that have changed."""
        notify = self._notify
        for audience in self.touched:
            counts, group = self.listening[audience], audience.cost_group
            limited = counts.rate_limited_keys > 0 or (group is not None and group.rate_limited)
            if limited != audience.rate_limited:
                audience.rate_limited = limited
                notify((audience.emit, _RATE_LIMITED if limited else _RATE_CLEARED))
            if not counts.pending:
                if audience.has_waiting and not counts.starting:  # `started` comes first
                    audience.has_waiting = False
                    notify((audience.emit, _EMPTY))
                if audience.has_work and not (counts.active or self._has_lenders(counts)):
                    audience.has_work = False
                    notify((audience.emit, _IDLE))
            if audience.predicates:
                for predicate in audience.predicates.values():
                    notify((predicate, None))
        self.touched.clear()

    def _regroup(self, audience: Audience) -> None:
        if not (counts := self.listening[audience]).pending:
            self._leave_group(audience)
            return
        cost = self._next_cost(counts)
        name = None if cost is None else tuple(cost.items())
        if audience.cost_group is None or audience.cost_group.name != name:
            self._leave_group(audience)
            audience.cost_group = self._cost_groups.setdefault(name, CostGroup(name, cost))
            audience.cost_group.audiences[audience] = None

    def _leave_group(self, audience: Audience) -> None:
        if (group := audience.cost_group) is not None:
            audience.cost_group = None
            del group.audiences[audience]
            if not group.audiences:
                del self._cost_groups[group.name]

    # Statistics

    def statistics(self, counts: Counted) -> Statistics:
        """Any thread may call this: away from the loop, it reads nothing but plain numbers."""
        books = self._books
        limited = counts.rate_limited_keys > 0
        if books.loop.is_current():
            books.keys.expiry.fire(now := books.clock.now())
            if counts.pending and not limited:
                limited = books.limits.rate_opens_at(self._next_cost(counts), now) > now
        else:
            now = books.clock.now() if books.in_use else books.clock.between_loops()
            limited = limited or (counts.pending > 0 and books.limits.rate_was_spent(now))
        paused, full = counts.is_paused_or_full
        paused, full = paused or books.limits.paused_until > now, full or self._is_full()
        return Statistics(
            counts.active,
            counts.pending,
            counts.succeeded,
            counts.failed,
            counts.cancelled,
            paused,
            limited,
            saturated=counts.pending > 0 and (full or limited),
            rejected=counts.rejected,
            breaker_open=counts.is_broken or books.total.is_broken,
        )

    def _next_cost(self, counts: Counted) -> Mapping[str, float] | None:
        ticket = self._books.order.front(counts)
        return None if ticket is None else ticket.cost or {}

    def _is_full(self) -> bool:
        limits = self._books.limits
        return self._books.total.used >= limits.cap or limits.others_hold_the_rest()


def _event(ticket: Ticket, kind: Any, now: float, error: BaseException | None) -> Event:
    waited = ran = None
    if ticket.started is not None:
        waited = ticket.started - ticket.since
        ran = None if kind == "started" else now - ticket.started
    elif kind == "rejected" and ticket.may_wait and hasattr(ticket, "since"):  # it was in line
        waited = max(now - ticket.since, 0)
    return new_event(kind, ticket.view(ticket.index), waited, ran, error, ticket.key)
