"""Per-key limits: which tickets their key holds back, and when a key is forgotten."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial

from .._base.line import Line
from .._values.rates import RateList
from .alarm import Timers
from .meters import Meters
from .ticket import PARKED, Gate, Share, Ticket


class Keys:
    """A ticket that its key refuses moves from its share's line to a lane at the key's gate.

    Whenever the gate may have opened, the best ticket of each lane goes back into line.
    So a blocked key costs nothing while others run, however many tickets it has.
    """

    def __init__(
        self, cap: float, rates: RateList, timers: Timers, enline: Callable[[Ticket], None]
    ) -> None:
        self.cap = cap
        self.rates = rates
        self.gates: dict[Hashable, Gate] = {}
        self.rate_limited: dict[Gate, None] = {}
        self.expiry = Timers()  # run when the limiter is next used; they wake nobody
        self._timers = timers
        self._enline = enline
        self._most = 0

    def join(self, key: Hashable) -> Gate:
        gate = self.gates.get(key)
        if gate is None:
            gate = self.gates[key] = Gate(key, self._new_meters())
            self._most = max(self._most, len(self.gates))
        elif not gate.users and gate.timer is not None:
            self.expiry.remove(gate.timer)
            gate.timer = None
        gate.users += 1
        return gate

    def _new_meters(self) -> Meters | None:
        return Meters(self.rates) if self.rates else None

    def leave(self, gate: Gate, now: float) -> None:
        gate.users -= 1
        self.reopen(gate)
        if not gate.users:
            idle_at = max(gate.paused_until, gate.meters.idle_at() if gate.meters else now)
            if idle_at <= now:
                self._forget(gate)
            elif idle_at < math.inf:
                gate.timer = self.expiry.at(idle_at, partial(self._forget, gate))

    def _forget(self, gate: Gate, _late: float = 0) -> None:
        del self.gates[gate.key]
        if self._most > 8 * len(self.gates) + 64:  # a dict never shrinks by itself
            self.gates = dict(self.gates)
            self._most = len(self.gates)

    def admits(self, ticket: Ticket, gate: Gate, now: float) -> bool:
        place = ticket.place
        if gate.blocker is not None and place > gate.blocker:
            return False
        opens = math.inf
        if len(gate.holders) < self.cap:
            opens = gate.meters.opens_at(ticket.cost, now) if gate.meters else now
            if opens > now:
                self.rate_limited[gate] = None
            opens = max(opens, gate.paused_until)
            if opens <= now:
                return True
        gate.blocker = place
        self._clear_timer(gate)
        if opens < math.inf:
            gate.timer = self._timers.at(opens, partial(self._due, gate))
        return False

    def park(self, ticket: Ticket, gate: Gate) -> None:
        share = ticket.share
        share.line.remove(ticket.entry)
        lane = gate.lanes.get(share)
        if lane is None:
            lane = gate.lanes[share] = Line()
            share.gates[gate] = None
        ticket.state = PARKED
        ticket.entry = lane.push(ticket.rank, ticket.seq, ticket)

    def unpark(self, ticket: Ticket, gate: Gate) -> None:
        lane = gate.lanes[ticket.share]
        lane.remove(ticket.entry)
        if not lane.size:
            del gate.lanes[ticket.share], ticket.share.gates[gate]

    def reopen(self, gate: Gate) -> None:
        gate.blocker = None
        self.rate_limited.pop(gate, None)
        self._clear_timer(gate)
        if gate.lanes and len(gate.holders) < self.cap:
            for ticket in [self.front(gate, share) for share in gate.lanes]:
                self.unpark(ticket, gate)
                self._enline(ticket)

    @staticmethod
    def front(gate: Gate, share: Share) -> Ticket:
        entry = gate.lanes[share].first()
        assert entry is not None
        return entry[2]  # type: ignore[no-any-return]

    def _due(self, gate: Gate, late: float) -> None:
        gate.timer = None
        if gate.meters is not None:
            gate.meters.late = late
        self.reopen(gate)

    def _clear_timer(self, gate: Gate) -> None:
        if gate.timer is not None:
            self._timers.remove(gate.timer)
            gate.timer = None
