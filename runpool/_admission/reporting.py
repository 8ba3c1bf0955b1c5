"""Who holds and who waits, and all that can be read off that. Only `_admission` changes it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from .._base import waits as deadlock
from .._base.loops import Clock, Loop
from .._values.events import Board, Event, EventKind, Statistics
from .._values.rates import RateList, check_fit
from .alarm import Timers
from .keys import Keys
from .meters import Meters
from .slots import Slots
from .ticket import (
    GRANTED,
    RUNNING,
    Share,
    Ticket,
)


class Ledger(Board, ABC):
    def __init__(
        self, slots: Slots | None, rates: RateList, per_key: float, key_rates: RateList
    ) -> None:
        super().__init__()
        self.slots = slots
        self.rates = rates
        self.meters = Meters(rates) if rates else None
        self.clock = Clock()
        self.loop: Loop = self.clock.loop
        self.timers = Timers()
        self.keys = Keys(per_key, key_rates, self.timers, self._enline)
        self.paused_until = -math.inf
        self.shares: dict[Share, None] = {}
        self.holders: dict[Ticket, None] = {}  # granted or running
        self.unstarted: dict[Ticket, None] = {}  # granted
        self.observed: dict[Board, None] = {}  # the boards that have listeners
        self._due = math.inf  # when the rates were to let the first in line through
        self._blocked: Ticket | None = None  # the first in line, if too few slots are free for it

    @abstractmethod
    def _enline(self, ticket: Ticket) -> None:
        """Put a pending ticket in its share's line."""

    @property
    def cap(self) -> float:
        return math.inf if self.slots is None else self.slots.cap

    @property
    def busy(self) -> bool:
        return bool(self.active or self.pending or len(self.shares) > 1)

    def waiting(self, share: Share) -> list[Ticket]:
        """The share's pending tickets, in no particular order."""
        parked = (ticket for gate in share.gates for ticket in gate.lanes[share])
        return [*share.line, *parked, *share.delayed]

    # What can never fit

    def _check_weight(self, ticket: Ticket) -> None:
        cap = min(self.cap, ticket.share.cap) if ticket.share.weighted else self.cap
        if self.slots is not None and self.slots.adopted:
            raise ValueError(
                f"weight must be 1 on an adopted CapacityLimiter, got {ticket.weight}: "
                "give the Limiter a number as its concurrency"
            )
        if ticket.weight > cap:
            raise ValueError(
                f"a weight of {ticket.weight} can never fit a concurrency of {cap}: "
                "lower the weight or raise the concurrency"
            )

    def _charged(self, ticket: Ticket) -> RateList:
        return self.rates if ticket.key is None else self.rates + self.keys.rates

    def unfit(self, ticket: Ticket) -> ValueError | None:
        """Why a ticket that once passed `check` can no longer be granted, if it cannot."""
        try:
            if ticket.weight > 1:
                self._check_weight(ticket)
            check_fit(ticket.cost or {}, self._charged(ticket))
        except ValueError as error:
            return error
        return None

    # Deadlock

    def ends(self, ticket: Ticket, search: deadlock.Search) -> bool:
        """Whether `ticket` can get the slots that it needs, and then finish."""
        if ticket.state >= GRANTED:
            return ticket.state != RUNNING or search.finishes(ticket.task)
        share, gate = ticket.share, ticket.gate
        # It must also outlast a heavier ticket that is ahead of it, overall or in its share.
        overall = own = ticket.weight
        if self._blocked is not None and self._blocked.place < ticket.place:
            overall = max(overall, self._blocked.weight)
        if (head := share.line.first()) is not None:
            own = max(own, head[2].weight)
        holders = ((t.task, t.weight) for t in reversed(self.holders))
        if not search.frees(self, self._slots_held() + overall - self.cap, holders):
            return False
        if gate is not None:
            holders = ((t.task, 1) for t in reversed(gate.holders))
            if not search.frees(gate, len(gate.holders) + 1 - self.keys.cap, holders):
                return False
        holders = ((t.task, share.size(t)) for t in reversed(self.holders) if t.share is share)
        missing = self._room_held(share) + (own if share.weighted else 1) - share.cap
        return search.frees(share, missing, holders)

    def fronts(self, share: Share) -> Iterator[Ticket]:
        """The share's tickets that are next in some line."""
        if (entry := share.line.first()) is not None:
            yield entry[2]
        yield from (self.keys.front(gate, share) for gate in share.gates)

    def _slots_held(self) -> float:
        return 0 if self.slots is None else self.slots.used

    def _room_held(self, share: Share) -> int:
        return share.used

    def _review(self) -> None:
        if self.pending and self.loop.waits:
            deadlock.review(self.loop, [ticket.task for ticket in reversed(self.holders)])

    # What users are told

    def event(self, ticket: Ticket, kind: EventKind, error: BaseException | None = None) -> Event:
        waited = ran = None
        if ticket.started is not None:
            waited = ticket.started - ticket.since
            ran = None if kind == "started" else self.clock.now() - ticket.started
        return Event(kind, ticket.view(ticket.index), waited, ran, error)

    def report(self, ticket: Ticket, event: Event) -> None:
        ticket.share.emit(event)
        self.emit(event)

    def publish(self) -> None:
        if self.observed:
            now = self.clock.now()
            for board in list(self.observed):
                starting = any(board is self or t.share is board for t in self.unstarted)
                board.announce(self._rate_limited(board, now), starting)

    def _rate_opens_at(self, board: Board, now: float) -> float:
        if self.meters is None or not board.pending:
            return now
        shares = [board] if isinstance(board, Share) else self.shares
        entry = min(filter(None, (share.line.first() for share in shares)), default=None)
        return now if entry is None else self.meters.opens_at(entry[2].cost, now)

    def _rate_limited(self, board: Board, now: float) -> bool:
        keyed = any(board is self or board in gate.lanes for gate in self.keys.rate_limited)
        return keyed or self._rate_opens_at(board, now) > now

    def statistics(self, board: Board) -> Statistics:
        if self.loop.is_current():
            limited = self._rate_limited(board, now := self.clock.now())
        else:  # working that out would change the meters under their loop
            now = self.clock.now() if self.busy else self.clock.between_loops()
            limited = board.pending > 0 and (self._due < math.inf or bool(self.keys.rate_limited))
        paused = self.paused_until > now
        full = self._slots_held() >= self.cap or (self.slots is not None and self.slots.free() < 1)
        if isinstance(board, Share):
            paused, full = paused or board.paused, full or board.used >= board.cap
        return Statistics(
            board.active,
            board.pending,
            board.succeeded,
            board.failed,
            board.cancelled,
            paused,
            limited,
            saturated=board.pending > 0 and (full or limited),
        )
