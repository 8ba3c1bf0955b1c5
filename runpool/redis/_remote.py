"""Admission whose last word is Redis's.

Each map's and queue's own cap and order are decided here, as ever. A ticket that passes them
reserves its room and is then *asking*, until Redis grants it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import count
from operator import attrgetter
from typing import Any, Literal

import anyio

from .._admission.alarm import Timers
from .._admission.keys import Keys
from .._admission.scheduler import Admission
from .._admission.ticket import ASKING, GRANTED, WAITING, Gate, Share, Ticket
from .._base.errors import RunpoolError
from .._base.loops import NO_LOOP
from .._values.events import Board
from . import _wire as wire
from ._link import Link
from ._standby import Standby


class LeaseLost(RunpoolError):
    """The job was cancelled because its process could not renew its hold on the slot."""


class _RemoteKeys(Keys):
    """Redis keeps the keys' limits. Here a key is closed while Redis has parked a ticket of it,
    so that a busy key's tickets do not use up the room of a map or queue."""

    def __init__(
        self, limits: wire.Limits, timers: Timers, enline: Callable[[Ticket], None]
    ) -> None:
        super().__init__(limits.per_key, limits.per_key_rate, timers, enline)
        self.parked: dict[Gate, dict[Ticket, None]] = {}

    def _new_meters(self) -> None:
        return None

    def admits(self, ticket: Ticket, gate: Gate, now: float) -> bool:
        ahead = self.parked.get(gate, ()) if ticket.share.cap < math.inf else ()
        return not any(t.share is ticket.share and t.place < ticket.place for t in ahead)


class RemoteAdmission(Admission):
    revocable = True

    def __init__(
        self,
        link: Link,
        limits: wire.Limits,
        on_outage: Literal["wait", "raise"] | Standby,
        cancel_on_lease_lost: bool,
    ) -> None:
        self.limits = limits
        super().__init__()
        self.bind()
        self.link = link
        self.rates = limits.rate
        self.keys: _RemoteKeys = _RemoteKeys(limits, self.timers, self._enline)
        self._on_outage = on_outage
        self._standby = on_outage if isinstance(on_outage, Standby) else None
        self._cancel_on_lease_lost = cancel_on_lease_lost
        self._closed = self._limited = self._refusing = False
        self._version = -1
        self._weight = 0
        # Each time that a ticket asks it gets a new token, so late news finds nothing.
        self._count = count()
        self._tokens: dict[Ticket, int] = {}  # asking, granted or running
        self._tickets: dict[int, Ticket] = {}
        self._sent: set[Ticket] = set()  # those that Redis may know of
        self._pauses: dict[str, float] = {}  # by key: the ends of those asked for in an outage
        self._asking: dict[Share, dict[Ticket, bool]] = {}  # and whether it has room reserved
        self._refusals: dict[Ticket, Exception] = {}

    @property
    def cap(self) -> float:
        return self.limits.concurrency

    @property
    def asking_count(self) -> int:
        return len(self._tokens) - self.active

    def _move(self) -> None:
        if self.loop is not NO_LOOP:
            raise RuntimeError(
                "a RedisLimiter belongs to the event loop that connected it: connect again here"
            )
        super()._move()

    def check(self, ticket: Ticket) -> None:
        wire.key(ticket.key)
        super().check(ticket)

    def submit(self, ticket: Ticket, front: bool = False) -> None:
        super().submit(ticket, front)
        self._make_way(ticket)

    def reprioritize(self, ticket: Ticket, rank: float) -> None:
        super().reprioritize(ticket, rank)
        self._make_way(ticket)

    def _make_way(self, ticket: Ticket) -> None:
        """Take back room from tickets that are asking, for one that comes before them."""
        if ticket.state == WAITING and (behind := self._behind(ticket)):
            for each in behind if ticket.seq < 0 else [max(behind, key=attrgetter("place"))]:
                self._take_back(each)
            self.dispatch()

    def _behind(self, ticket: Ticket) -> list[Ticket]:
        asking = self._asking.get(ticket.share, {})
        return [t for t, reserved in asking.items() if reserved and t.place > ticket.place]

    # Asking

    def _grant(self, ticket: Ticket, now: float) -> None:
        ticket.state = ASKING
        ticket.share.used += ticket.share.size(ticket)
        self._asking.setdefault(ticket.share, {})[ticket] = True
        self._tokens[ticket] = token = next(self._count)
        self._tickets[token] = ticket
        if ticket.gate is not None:
            self.keys.reopen(ticket.gate)
        if self.link.trouble is None:
            self._ask(ticket)
        else:
            self._do_without(ticket)

    def _ask(self, ticket: Ticket) -> None:
        self._sent.add(ticket)
        self.link.send("ask", wire.ticket(self._tokens[ticket], ticket, running=False))

    def _dispatch(self, now: float) -> None:
        super()._dispatch(now)
        if self._refusing:  # each refusal makes room for the next: loop, and do not recurse
            return
        self._refusing = True
        try:
            while self._refusals:
                refusals, self._refusals = self._refusals, {}
                self.drop({t: error for t, error in refusals.items() if t.state == ASKING})
        finally:
            self._refusing = False

    def _unreserve(self, ticket: Ticket) -> None:
        asking, share = self._asking[ticket.share], ticket.share
        if asking[ticket]:
            asking[ticket] = False
            share.used -= share.size(ticket)
            self.offer(share)

    def _stop_asking(self, ticket: Ticket) -> None:
        self._unreserve(ticket)
        del self._asking[ticket.share][ticket]
        if not self._asking[ticket.share]:
            del self._asking[ticket.share]
        if (gate := ticket.gate) is not None and ticket in self.keys.parked.get(gate, ()):
            del self.keys.parked[gate][ticket]
            if not self.keys.parked[gate]:
                del self.keys.parked[gate]
            self.keys.reopen(gate)

    def _forget(self, ticket: Ticket, op: str) -> None:
        token = self._tokens.pop(ticket)
        del self._tickets[token]
        if self._standby is not None:
            self._standby.dismiss(ticket)
        if ticket in self._sent:
            self._sent.remove(ticket)
            self.link.send(op, str(token))

    def _unline(self, ticket: Ticket) -> None:
        if ticket.state == ASKING:
            self._stop_asking(ticket)
            self._forget(ticket, "withdraw")
        else:
            super()._unline(ticket)

    def _take_back(self, ticket: Ticket) -> None:
        self._unline(ticket)
        self._enline(ticket)

    def _free(self, ticket: Ticket, now: float) -> None:
        self._weight -= ticket.weight
        self._forget(ticket, "withdraw" if ticket.state == GRANTED else "release")
        super()._free(ticket, now)

    def recall(self, share: Share | None = None) -> None:
        super().recall(share)
        if share is not None:
            for ticket in list(self._asking.get(share, ())):
                self._take_back(ticket)

    def waiting(self, share: Share) -> list[Ticket]:
        return [*self._asking.get(share, ()), *super().waiting(share)]

    def fronts(self, share: Share) -> Iterator[Ticket]:
        yield from self._asking.get(share, ())
        yield from super().fronts(share)

    def _slots_held(self) -> float:
        return self._weight

    def _room_held(self, share: Share) -> int:
        asking = self._asking.get(share, {})
        return share.used - sum(share.size(ticket) for ticket in asking if asking[ticket])

    def _rate_limited(self, board: Board, now: float) -> bool:
        return self._limited and board.pending > 0

    def _correct(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        if self._standby is not None:
            self._standby.correct(ticket, amounts)
        if ticket in self._sent:
            self.link.send("correct", str(self._tokens[ticket]), wire.cost(amounts))

    def pause(self, seconds: float, key: Hashable = None) -> None:
        if self._standby is not None:  # an outage may begin before the pause ends
            self._standby.pause(seconds, key)
        if self.link.trouble is None:
            self.link.send("pause", wire.key(key), seconds)
        else:
            until = self.clock.now() + seconds
            self._pauses[wire.key(key)] = max(self._pauses.get(wire.key(key), until), until)
        self.recall()

    def resume(self) -> None:
        if self._standby is not None:
            self._standby.resume()

    # What the link reports

    def declare(self) -> list[dict[str, Any]]:
        self._version, self._sent = -1, set(self._tokens)
        while self._pauses:
            key, until = self._pauses.popitem()
            self.link.send("pause", key, until - self.clock.now())
        if self._standby is not None:
            self._standby.dismiss_waiting()
        return [wire.ticket(token, t, t.state >= GRANTED) for t, token in self._tokens.items()]

    def hear(self, news: dict[str, Any]) -> None:
        self._limited = news.get("limited", False)
        if "limits" in news and news["version"] >= self._version:
            self._version = news["version"]
            self._adopt(news["limits"])
        for what, token in news["events"]:
            ticket = self._tickets.get(int(token))
            if ticket is None or ticket.state != ASKING:
                continue
            if what == "granted":
                self._accept(ticket)
            elif what == "parked":
                self._park(ticket)
            elif what == "ask again":
                self._ask(ticket)
            elif what == "refused":
                self._refusals[ticket] = anyio.WouldBlock()
            else:
                unfit = ValueError("the job can never fit the limiter's new limits")
                self._refusals[ticket] = self.unfit(ticket) or unfit
        if news["events"] or "limits" in news or self.observed:
            self.dispatch()

    def _accept(self, ticket: Ticket) -> None:
        share = ticket.share
        self._unreserve(ticket)
        # A ticket that was parked gave up its room, and has first claim to it.
        while share.used + share.size(ticket) > share.cap:
            if not (behind := self._behind(ticket)):
                self._take_back(ticket)
                return
            self._take_back(max(behind, key=attrgetter("place")))
        self._stop_asking(ticket)
        self._weight += ticket.weight
        super()._grant(ticket, self.clock.now())

    def _park(self, ticket: Ticket) -> None:
        assert ticket.gate is not None
        self._unreserve(ticket)
        self.keys.parked.setdefault(ticket.gate, {})[ticket] = None
        ticket.share.nudge()

    def _adopt(self, stored: str) -> None:
        if stored != self.limits.text:
            self.limits = limits = wire.Limits.loads(stored)
            self.rates = limits.rate
            self.keys.cap, self.keys.rates = limits.per_key, limits.per_key_rate
            for gate in list(self.keys.gates.values()):
                self.keys.reopen(gate)
            self._lead(limits.concurrency)
            self._drop_unfit()
            self._review()

    def outage(self) -> None:
        for asking in self._asking.values():
            for ticket in asking:
                self._do_without(ticket)
        self.dispatch()

    def _do_without(self, ticket: Ticket) -> None:
        if self._closed or self._on_outage == "raise":
            self._refusals[ticket] = self.link.unavailable()
        elif self._standby is not None:
            self._standby.ask(ticket, self._standby_answered)
        elif not ticket.patient:
            self._refusals[ticket] = anyio.WouldBlock()

    def _standby_answered(self, ticket: Ticket, error: Exception | None) -> None:
        if error is None:
            self._accept(ticket)
        else:
            self._refusals[ticket] = error
        self.dispatch()

    def lease_lost(self, why: str = "Redis could not be reached to renew its lease") -> None:
        self.recall()
        for ticket in self.holders if self._cancel_on_lease_lost else ():
            capped = min(self.cap, math.inf if ticket.key is None else self.keys.cap) < math.inf
            if capped and not (self._standby and self._standby.serves(ticket)):
                lost = LeaseLost(f"the job lost its slot in {self.link.name!r}: {why}")
                ticket.interrupt(lost, within=self.link.lease_left())
        self.dispatch()

    def close(self) -> None:
        self._closed = True
        self.link.close()
        if self._standby is not None:
            self._standby.close()
        self.lease_lost("the limiter's 'async with' block ended")
        self.outage()
