"""What users are told: events, statistics, and when to look at a `wait_until` predicate again.

An event about a job is built at the moment of the change. The others (`empty`, `idle` and the two
about rates) describe a level, and a level is announced only once the commit has nothing else to
deliver: a map that replaces a finished job at once has never been idle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from .._base import checks
from .._values.events import Event, Statistics, logger, new_event
from .feedback import Feedback
from .keys import KeyState
from .order import Order
from .ticket import Counts, Submitter, Ticket

if TYPE_CHECKING:
    from .scheduler import Scheduler

_EMPTY, _IDLE = Event("empty"), Event("idle")
_RATE_LIMITED, _RATE_CLEARED = Event("rate_limited"), Event("rate_cleared")


class Audience:
    """Those who listen to one limiter or queue, and the levels that they were last told of."""

    def __init__(
        self, counts: Counts, keys: Submitter | Order, touched: dict[Audience, None]
    ) -> None:
        self.counts = counts
        self.keys = keys  # where its rate-limited keys are tallied
        self.subscribers: dict[object, Callable[[Event], object]] = {}
        self.predicates: dict[object, Callable[[Any], object]] = {}  # see `wait_until`
        self.has_waiting = self.has_work = self.rate_limited = False
        self.cost_group: _CostGroup | None = None
        self._touched = touched

    def touch(self) -> None:
        """Note that its statistics may have changed. No other audience is looked at."""
        self._touched[self] = None

    def emit(self, event: Event) -> None:
        for token, callback in self.subscribers.copy().items():
            try:
                # An earlier one may have unsubscribed it.
                if token in self.subscribers and (result := callback(event)) is not None:
                    checks.not_coroutine("a subscriber", result)
            except Exception:
                logger.exception("a subscriber failed on the %r event", event.kind)


class _CostGroup:
    """Audiences whose next tickets cost the same, so that the rates hold back all or none."""

    def __init__(self, name: Hashable, cost: Mapping[str, float] | None) -> None:
        self.name, self.cost = name, cost
        self.audiences: dict[Audience, None] = {}
        self.rate_limited = False


class Reporter:
    """Reads the scheduler, and hands it notices to deliver."""

    def __init__(
        self, scheduler: Scheduler, notify: Callable[[tuple[Callable[[Any], object], Any]], None]
    ) -> None:
        self.listening: dict[Audience, None] = {}
        self._scheduler, self._notify = scheduler, notify
        self.touched: dict[Audience, None] = {}
        self._with_predicates: dict[Audience, None] = {}  # those that have predicates
        self._cost_groups: dict[Hashable, _CostGroup] = {}
        self._paused_and_full = (False, False)  # as the predicates last saw them

    # Listeners

    def subscribe(self, counts: Counts, callback: Callable[[Event], object]) -> Callable[[], None]:
        checks.callback("callback", callback)
        audience = self._audience(counts)
        if not audience.subscribers:
            audience.has_waiting = counts.pending > 0
            audience.has_work = counts.pending + counts.active > 0
            audience.rate_limited = False
        return self._add(audience, audience.subscribers, callback)

    def watch(self, counts: Counts, callback: Callable[[Any], object]) -> Callable[[], None]:
        audience = self._audience(counts)
        self._with_predicates[audience] = None
        return self._add(audience, audience.predicates, callback)

    def _audience(self, counts: Counts) -> Audience:
        counts.audience = counts.audience or Audience(counts, self._key_tally(counts), self.touched)
        return counts.audience

    def _add(
        self, audience: Audience, listeners: dict[object, Any], new: Any
    ) -> Callable[[], None]:
        def remove() -> None:
            listeners.pop(token, None)
            if not audience.predicates:
                self._with_predicates.pop(audience, None)
                if not audience.subscribers and audience.counts.audience is audience:
                    self.forget(audience.counts)

        listeners[token := object()] = new
        self.listening[audience] = None
        audience.touch()
        if self._scheduler.loop.is_current():
            self._scheduler.look_again()
        return remove

    def forget(self, counts: Counts) -> None:
        if (audience := counts.audience) is not None:
            counts.audience = None
            for audiences in (self.listening, self._with_predicates, self.touched):
                audiences.pop(audience, None)
            self._leave_group(audience)

    # What the scheduler calls

    def report(
        self, ticket: Ticket, kind: Any, now: float, error: BaseException | None = None
    ) -> None:
        event = None
        for audience in (ticket.submitter.audience, self._scheduler.total.audience):
            if audience is not None:
                self.touched[audience] = None
                if kind == "queued" or kind == "retrying":
                    audience.has_waiting = audience.has_work = True
                if audience.subscribers:
                    event = event or _event(ticket, kind, now, error)
                    self._notify((audience.emit, event))

    def tell(self, event: Event, *counts: Counts) -> None:
        """Report what is not about one job: to those who listen to `counts`, or else to all."""
        for audience in [each.audience for each in counts] or self.listening:
            if audience is not None:
                self.touched[audience] = None
                self._notify((audience.emit, event))

    def tell_limit(self, feedback: Feedback) -> None:
        if self.listening:
            self._tell_about(feedback, "limit_changed", limit=feedback.limit)

    def tell_circuit(self, feedback: Feedback) -> None:
        """Say so if it has opened or closed.

        An `Adaptive`'s opens for a moment whenever it overshoots by much, so that is no news until
        a probe has failed.
        """
        circuit, scope, error = feedback.circuit, feedback.scope, feedback.last_error
        is_news = feedback.breaker is not None or circuit.probes_failed > 0
        if (is_open := circuit.is_open and is_news) == feedback.announced:
            return
        feedback.announced = is_open
        self._tell_about(feedback, "breaker_opened" if is_open else "breaker_closed", error=error)
        where = f" for the key {checks.show(scope.key)}" if isinstance(scope, KeyState) else ""
        line = f"opened{where}, on {type(error).__name__}" if is_open else f"closed{where}"
        self._notify((partial(logger.warning, "the breaker has %s"), line))

    def _tell_about(self, feedback: Feedback, kind: Any, **fields: Any) -> None:
        scope = feedback.scope
        event = Event(kind, key=scope.key if isinstance(scope, KeyState) else None, **fields)
        self.tell(event, *[scope] if isinstance(scope, Submitter) else [])

    def has_levels_to_follow(self) -> bool:
        """Whether a listener's levels can change other than by an event that is reported."""
        limits = self._scheduler.limits
        metered = limits.has_rates or self._cost_groups
        return bool(self.listening and (metered or self._with_predicates))

    def refresh(self, now: float) -> float:
        """After a dispatch: touch those whom it affects. Return when time alone next will."""
        limits, next_change = self._scheduler.limits, math.inf
        if (audience := self._scheduler.total.audience) is not None:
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
            counts, group = audience.counts, audience.cost_group
            limited = audience.keys.rate_limited_keys > 0 or (
                group is not None and group.rate_limited
            )
            if limited != audience.rate_limited:
                audience.rate_limited = limited
                notify((audience.emit, _RATE_LIMITED if limited else _RATE_CLEARED))
            if not counts.pending:
                if audience.has_waiting and not counts.starting:  # `started` comes first
                    audience.has_waiting = False
                    notify((audience.emit, _EMPTY))
                if audience.has_work and not counts.active:
                    audience.has_work = False
                    notify((audience.emit, _IDLE))
            if audience.predicates:
                for predicate in audience.predicates.values():
                    notify((predicate, None))
        self.touched.clear()

    def _regroup(self, audience: Audience) -> None:
        if not audience.counts.pending:
            self._leave_group(audience)
            return
        cost = self._next_cost(audience.counts)
        name = None if cost is None else tuple(cost.items())
        if audience.cost_group is None or audience.cost_group.name != name:
            self._leave_group(audience)
            audience.cost_group = self._cost_groups.setdefault(name, _CostGroup(name, cost))
            audience.cost_group.audiences[audience] = None

    def _leave_group(self, audience: Audience) -> None:
        if (group := audience.cost_group) is not None:
            audience.cost_group = None
            del group.audiences[audience]
            if not group.audiences:
                del self._cost_groups[group.name]

    # Statistics

    def statistics(self, counts: Counts) -> Statistics:
        """Any thread may call this: away from the loop, it reads nothing but plain numbers."""
        scheduler = self._scheduler
        limited = self._key_tally(counts).rate_limited_keys > 0
        if scheduler.loop.is_current():
            scheduler.keys.expiry.fire(now := scheduler.clock.now())
            if counts.pending and not limited:
                limited = scheduler.limits.rate_opens_at(self._next_cost(counts), now) > now
        else:
            now = scheduler.clock.now() if scheduler.in_use else scheduler.clock.between_loops()
            limited = limited or (counts.pending > 0 and scheduler.limits.rate_was_spent(now))
        paused, full = scheduler.limits.paused_until > now, self._is_full()
        if isinstance(counts, Submitter):
            paused, full = paused or counts.paused, full or counts.used >= counts.cap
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
        )

    def _next_cost(self, counts: Counts) -> Mapping[str, float] | None:
        ticket = self._scheduler.order.front(counts if isinstance(counts, Submitter) else None)
        return None if ticket is None else ticket.cost or {}

    def _key_tally(self, counts: Counts) -> Submitter | Order:
        return counts if isinstance(counts, Submitter) else self._scheduler.order

    def _is_full(self) -> bool:
        limits = self._scheduler.limits
        return self._scheduler.total.used >= limits.cap or limits.others_hold_the_rest()


def _event(ticket: Ticket, kind: Any, now: float, error: BaseException | None) -> Event:
    waited = ran = None
    if ticket.started is not None:
        waited = ticket.started - ticket.since
        ran = None if kind == "started" else now - ticket.started
    elif kind == "rejected" and ticket.may_wait and hasattr(ticket, "since"):  # it was in line
        waited = max(now - ticket.since, 0)
    return new_event(kind, ticket.view(ticket.index), waited, ran, error, ticket.key)
