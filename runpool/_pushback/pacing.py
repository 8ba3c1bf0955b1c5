"""Holds a scope to its tuner's limit and pace, and to the quotas that its server advertises."""

from __future__ import annotations

import math

from .._admission.records import Ticket
from .._base.replies.headers import Quota
from .._values.events import Event
from .adaptive.quota import Quotas, Starts
from .adaptive.tuning import Tuning
from .holds import LONG
from .outage.circuit import Circuit
from .outage.timing import began


class PacedCircuit(Circuit):
    """A scope has one gate, which the outage rule, the tuner and the quotas may each close."""

    quotas: Quotas | None = None
    origin = ""  # of the first reply
    has_many_origins = False  # then no one server's quota speaks for the scope

    def paced_until(self) -> float:
        pace = -math.inf if self.tuning is None else self.tuning.tuner.next_start
        return max(pace, self.quotas.next_start) if self.quotas else pace

    def follow_tuner(self, tuning: Tuning, now: float) -> None:
        tuner, scope, holds = tuning.tuner, self.scope, self.tools.holds
        if tuner.limit != tuning.limit:
            tuning.limit = limit = tuner.limit
            self.tools.controls.move_cap(scope, limit, now)
            if self._moves.reporter.listening:
                holds.tell(scope, Event("limit_changed", key=scope.key, limit=limit))
        tuning.is_paced = (next_start := tuner.next_start) > now
        if self.paced_until() != scope.opens_at and not self.is_open:
            self.update_gate(now)
            self.remember(next_start)
            if next_start >= now + LONG:
                holds.explain(scope, "pace", "it refuses any quicker pace", next_start, now)

    def follow_quotas(self, quotas: Quotas, now: float) -> None:
        holds, until = self.tools.holds, quotas.next_start
        self.update_gate(now)
        self.remember(quotas.expires)
        if until >= now + LONG:
            holds.explain(self.scope, "quota", "the quota that it advertises is spent", until, now)
        else:
            holds.end(self.scope, ("quota",), now)

    def forget_quotas(self, now: float) -> None:
        if self.quotas:
            self.quotas = None
            self.follow_quotas(Quotas(), now)

    def note_origin(self, origin: object, now: float) -> None:
        """`origin` is a reply's, or "" if its client does not say, or else a job's key."""
        if not self.origin and isinstance(origin, str):
            self.origin = origin
        elif origin not in ("", self.origin):
            self.has_many_origins = True
            self.forget_quotas(now)

    def heard(self, ticket: Ticket, named: list[Quota], tuning: Tuning, now: float) -> Quotas:
        def in_flight() -> Starts:
            running = [each for each in self.scope.running() if each in tuning.calls]
            return dict(sorted((each.call_number, began(each, now)) for each in running))

        self.quotas = quotas = self.quotas or Quotas()
        quotas.heard(ticket.call_number, named, now, in_flight)
        self.follow_quotas(quotas, now)
        return quotas
