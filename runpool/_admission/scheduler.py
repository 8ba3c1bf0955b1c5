"""The only place that says that a job may start.

Every method but `wait` is synchronous, so no cancellation can land between two changes.

A ticket is *granted* all its limits in one step, and *begins* when its task next runs. Until
then the grant can be recalled or withdrawn, and has cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from itertools import count
from threading import Lock

from .._base import checks
from .._base.line import Line
from .._base.loops import current_loop
from .._values.events import Board, Event
from .._values.rates import RateList, check_cost
from .alarm import Vigil
from .meters import CATCH_UP, BucketMeter, Charge, Meters
from .reporting import Ledger
from .slots import Slots
from .ticket import (
    ASKING,
    DELAYED,
    GRANTED,
    OUT,
    PARKED,
    RUNNING,
    WAITING,
    Share,
    Sleeper,
    Ticket,
)

_moving = Lock()


class Admission(Ledger):
    """Invariant: between calls, no waiting ticket could be granted, and someone watches the
    clock for the first moment at which one could."""

    revocable = False  # whether a running job can lose its slot

    def __init__(
        self,
        slots: Slots | None = None,
        rates: RateList = (),
        per_key: float = math.inf,
        key_rates: RateList = (),
    ) -> None:
        super().__init__(slots, rates, per_key, key_rates)
        self.vigil = Vigil(self.clock)
        # While plain, only the cap applies, every job takes one slot of it and nobody listens.
        # A finished job's slot may then go straight to the next job, with nothing to decide.
        self.plain = False
        # A share may note here that it found things plain, with nobody waiting. Any change
        # clears the note, so until then one comparison tells it that nothing has changed.
        self.calm: Share | None = None
        self._turns: Line[Share] = Line()
        self._seq = count()
        self.claims = 0
        self._heaviest = 1  # the largest weight since the limiter was last idle
        self._wedged = False  # whether a heavy ticket stops a line, perhaps for good
        self._past = Meters(())  # the last rates that there were
        self._followed = self.cap  # the cap that shares were last told of

    def bind(self) -> None:
        """Move to the running loop, if need be."""
        self.claim()
        self.claims -= 1

    def claim(self) -> None:
        """`bind`, and keep other threads' loops away until the caller lowers `claims` again."""
        with _moving:
            if not self.loop.is_current():
                self._move()
            self.claims += 1

    def _move(self) -> None:
        if self.claims or self.busy:
            raise RuntimeError(
                "this limiter is in use by another event loop or thread: give each loop a "
                "Limiter of its own, or share limits through a RedisLimiter"
            )
        loop = current_loop()
        if self.slots is not None:
            self.slots.move_to(loop)
        self.clock.move_to(loop)
        self.loop = loop

    # A ticket's life

    def check(self, ticket: Ticket) -> None:
        """Raise ValueError if `ticket` could never be granted."""
        if ticket.weight > 1:
            self._heaviest = max(self._heaviest, ticket.weight)
            self.plain = False
            self._check_weight(ticket)
        if ticket.cost or self.rates or ticket.key is not None:
            check_cost(ticket.cost or {}, self._charged(ticket), self.rates + self.keys.rates)

    def submit(self, ticket: Ticket, front: bool = False) -> None:
        """Put a checked ticket in line."""
        ticket.since = now = self.clock.now()
        ticket.seq = -next(self._seq) - 1 if front else next(self._seq)
        if ticket.key is not None:
            ticket.gate = self.keys.join(ticket.key)
            self.plain = False
        share, slots = ticket.share, self.slots
        self.pending += 1
        share.pending += 1
        self.calm = None
        self._enline(ticket)
        if self.observed:
            self._dispatch(now)
            if ticket.state < OUT and (ticket.patient or ticket.state >= ASKING):
                self.report(ticket, self.event(ticket, "queued"))
                self.publish()
        elif share.used < share.cap and (slots is None or slots.used < slots.most):
            self._dispatch(now)
            if self._wedged:
                self.publish()

    def begin(self, ticket: Ticket) -> None:
        """Make a grant final. Call `stamp` next, if the ticket has a `use`."""
        del self.unstarted[ticket]
        ticket.state = RUNNING
        ticket.started = self.clock.now()
        if self.observed:
            self.report(ticket, self.event(ticket, "started"))
            self.publish()

    def stamp(self, ticket: Ticket) -> None:
        """Give a start its time.

        For a job this comes after its first step, so that no pause of the interpreter can
        put the job's own reading of the clock later than ours.
        """
        use, gate = ticket.use, ticket.gate
        assert use is not None and ticket.started is not None
        now = self.clock.now()
        use.start = min(now, ticket.started + CATCH_UP)
        for meters in self._meters_of(ticket):
            meters.start(use, use.start)
        if gate is not None:
            self.keys.reopen(gate)
        self._dispatch(now)
        self.publish()

    def release(self, ticket: Ticket, delay: float | None = None) -> None:
        """End an attempt. With `delay`, line up the next one after it.

        Call `publish` once the outcome is recorded.
        """
        share = ticket.share
        alone = self.plain and delay is None and 0 < share.pending == self.pending
        if alone and share.used <= share.cap and not share.paused:
            heir = share.line.pop()
            ticket.state, heir.state = OUT, GRANTED
            del self.holders[ticket]
            self.holders[heir] = self.unstarted[heir] = None
            self.pending = share.pending = share.pending - 1
            share.granted(heir)
            return
        now = self.clock.now()
        self._free(ticket, now)
        if delay is None:
            ticket.state = OUT
            if ticket.gate is not None:
                self._leave(ticket, now)
        else:
            self._delay(ticket, now, now + delay)
        self._dispatch(now)

    def _delay(self, ticket: Ticket, now: float, until: float) -> None:
        def arrive(_late: float) -> None:
            del ticket.share.delayed[ticket]
            ticket.seq, ticket.since = next(self._seq), until
            self._enline(ticket)
            ticket.share.nudge()

        self.pending += 1
        ticket.share.pending += 1
        ticket.state = DELAYED
        ticket.share.delayed[ticket] = None
        ticket.entry = self.timers.at(until, arrive)
        ticket.share.requeued(ticket)

    def withdraw(self, *tickets: Ticket) -> None:
        """Take out tickets that have not begun. Call `publish` once that is recorded."""
        now = self.clock.now()
        for ticket in tickets:
            if ticket.state == GRANTED:
                self._free(ticket, now)
            else:
                self._unline(ticket)
                self.pending -= 1
                ticket.share.pending -= 1
            ticket.state = OUT
            if ticket.gate is not None:
                self._leave(ticket, now)
        self._dispatch(now)

    def drop(self, errors: Mapping[Ticket, Exception]) -> None:
        """Withdraw tickets, and tell their shares why."""
        self.withdraw(*errors)
        for ticket, error in errors.items():
            ticket.share.dropped(ticket, error)
        self.publish()

    def reprioritize(self, ticket: Ticket, rank: float) -> None:
        lined = DELAYED < ticket.state < GRANTED
        if lined:
            self._unline(ticket)
        ticket.rank = rank
        if lined:
            self._enline(ticket)
            if ticket.gate is not None:
                self.keys.reopen(ticket.gate)
            self.dispatch()

    def correct(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        if ticket.state != RUNNING:
            raise RuntimeError("correct_cost() must be called while its job runs")
        check_cost(amounts, (), self.rates + self.keys.rates)
        self._correct(ticket, amounts)

    def _correct(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        if (use := ticket.use) is not None:
            cost, now = {**use.cost, **amounts}, self.clock.now()
            for meters in self._meters_of(ticket):
                meters.correct(use, cost, now)
            use.cost = cost
            if ticket.gate is not None:
                self.keys.reopen(ticket.gate)
            self.dispatch()

    def wait(self, sleeper: Sleeper) -> Awaitable[object]:
        """Park until the sleeper's waker rings, watching the clock if it is the keeper."""
        return self._keep(sleeper) if sleeper is self.vigil.keeper else sleeper.waker.wait()

    async def _keep(self, sleeper: Sleeper) -> None:
        try:
            await self.vigil.keep(sleeper)
        finally:
            self.dispatch()

    # The decision

    def dispatch(self) -> None:
        self._dispatch(self.clock.now())
        self.publish()

    def _dispatch(self, now: float) -> None:
        """Grant tickets, in order, until the first in line must wait."""
        slots, meters, timers, keys = self.slots, self.meters, self.timers, self.keys
        if timers.size:
            timers.fire(now)
        if meters is not None and self._due <= now:
            meters.late = now - self._due
        if slots is not None and slots.adopted and slots.cap != self._followed:
            self._lead(slots.cap)
        self._due, self._blocked, self.calm = math.inf, None, None
        while self.pending and (ticket := self._first(now)) is not None:
            if self.paused_until > now:
                break
            if meters is not None and (opens := meters.opens_at(ticket.cost, now)) > now:
                self._due = opens
                break
            if slots is not None and not slots.take(ticket.weight):
                self._blocked = ticket
                self._wedged = self._wedged or ticket.weight > 1
                break
            ticket.share.line.remove(ticket.entry)
            self._grant(ticket, now)
            if slots is not None and slots.used >= slots.most:
                break
        if slots is not None and slots.spare:
            slots.settle()
        if keys.expiry.size:
            keys.expiry.fire(now)
        if not self.active and not self.pending:
            self._heaviest = 1
        timed = meters is not None or timers.size > 0 or self.paused_until > now
        if timed or self._blocked is not None or self.vigil.keeper is not None:
            self._arm(now)
        self.plain = not (timed or keys.gates or self.observed or self._heaviest > 1) and (
            not self.revocable if slots is None else slots.used <= slots.most and not slots.adopted
        )

    def publish(self) -> None:
        if self._wedged:  # only now, when the outcome of a job that has just ended is recorded
            self._wedged = False
            self._review()
        super().publish()

    def _first(self, now: float) -> Ticket | None:
        """The best ticket that neither its key nor its share holds back."""
        turns = self._turns
        while (turn := turns.first()) is not None:
            share: Share = turn[2]
            entry = share.line.first()
            if entry is not None:
                ticket: Ticket = entry[2]
                gate = ticket.gate
                if gate is not None and not self.keys.admits(ticket, gate, now):
                    self.keys.park(ticket, gate)
                    continue
                room = share.cap - share.used
                if room >= share.size(ticket) and not share.paused:
                    if turns.size == 1 or entry[:2] == turn[:2]:
                        return ticket
                    self._take_turn(share, entry)
                    continue
                self._wedged = self._wedged or 0 < room < share.size(ticket)
            if turns.size == 1:
                break
            turns.remove(turn)
            share.turn = None
        return None

    def _grant(self, ticket: Ticket, now: float) -> None:
        share, gate = ticket.share, ticket.gate
        ticket.state = GRANTED
        self.holders[ticket] = self.unstarted[ticket] = None
        self.pending -= 1
        self.active += 1
        share.pending -= 1
        share.active += 1
        share.used += share.size(ticket)
        if self.meters is not None or (gate is not None and gate.meters is not None):
            ticket.use = Charge(ticket.cost)
            for meters in self._meters_of(ticket):
                meters.reserve(ticket.use, now)
        if gate is not None:
            gate.holders[ticket] = None
            self.keys.reopen(gate)
        share.granted(ticket)

    def _free(self, ticket: Ticket, now: float) -> None:
        """Undo `_grant`: in full for a ticket that has not begun, and but for its rates if not."""
        share, use = ticket.share, ticket.use
        if use is not None:
            use.end = now
            for meters in self._meters_of(ticket):
                if ticket.state == GRANTED:
                    meters.refund(use)
                else:
                    meters.finish(use, now)
            ticket.use = None
            self.clock.keep(now)
        if ticket.state == GRANTED:
            del self.unstarted[ticket]
        del self.holders[ticket]
        self.active -= 1
        share.active -= 1
        share.used -= share.size(ticket)
        if self.slots is not None:
            self.slots.give(ticket.weight)
        if ticket.gate is not None:
            del ticket.gate.holders[ticket]
            self.keys.reopen(ticket.gate)
        if share.turn is None:
            self.offer(share)

    def _enline(self, ticket: Ticket) -> None:
        share = ticket.share
        ticket.state = WAITING
        ticket.entry = entry = share.line.push(ticket.rank, ticket.seq, ticket)
        turn = share.turn
        if turn is None or entry[0] < turn[0] or (entry[1] < turn[1] and entry[0] == turn[0]):
            self.offer(share)

    def _unline(self, ticket: Ticket) -> None:
        if ticket.state == WAITING:
            ticket.share.line.remove(ticket.entry)
            if ticket.share.turn is None:  # it may have been too heavy for those behind it
                self.offer(ticket.share)
        elif ticket.state == PARKED:
            assert ticket.gate is not None
            self.keys.unpark(ticket, ticket.gate)
        else:
            self.timers.remove(ticket.entry)
            del ticket.share.delayed[ticket]

    def _leave(self, ticket: Ticket, now: float) -> None:
        assert ticket.gate is not None
        self.keys.leave(ticket.gate, now)
        ticket.gate = None

    def offer(self, share: Share) -> None:
        """Give `share` its turn again, after a change that may have made room in it."""
        if (entry := share.line.first()) is not None:
            self._take_turn(share, entry)

    def _take_turn(self, share: Share, entry: list[int]) -> None:
        if share.turn is not None:
            self._turns.remove(share.turn)
        share.turn = self._turns.push(entry[0], entry[1], share)

    def _meters_of(self, ticket: Ticket) -> Iterator[Meters]:
        if self.meters is not None:
            yield self.meters
        if ticket.gate is not None and ticket.gate.meters is not None:
            yield ticket.gate.meters

    def _arm(self, now: float) -> None:
        deadline = min(self._due, self.timers.next_at())
        if self.paused_until > now and (self.pending or self.observed):
            deadline = min(deadline, self.paused_until)
        for board in self.observed:  # so that rate_limited follows the clock, even when paused
            if (opens := self._rate_opens_at(board, now)) > now:
                deadline = min(deadline, opens)
        slots = self.slots
        borrow = slots.borrow if self._blocked and slots is not None and slots.adopted else None
        self.vigil.set(deadline, borrow, reversed(self.shares))

    # Live changes

    def attach(self, share: Share) -> None:
        self.shares[share] = None
        self.dispatch()

    def detach(self, share: Share) -> None:
        del self.shares[share]
        self.observed.pop(share, None)
        if share.turn is not None:
            self._turns.remove(share.turn)
            share.turn = None
        self.dispatch()

    def recall(self, share: Share | None = None) -> None:
        """Put the tickets that are granted but have not begun back in their places."""
        now = self.clock.now()
        for ticket in [t for t in self.unstarted if share is None or t.share is share]:
            self._free(ticket, now)
            self.pending += 1
            ticket.share.pending += 1
            self._enline(ticket)
            ticket.share.requeued(ticket)

    def pause(self, seconds: float, key: Hashable = None) -> None:
        """Pause everything, or just one key."""
        now = self.clock.now()
        self.clock.keep(now)
        if key is None:
            self.paused_until = max(self.paused_until, now + seconds)
        else:
            gate = self.keys.join(key)
            gate.paused_until = max(gate.paused_until, now + seconds)
            self.keys.leave(gate, now)
        self.recall()
        self.dispatch()

    def resume(self) -> None:
        self.paused_until = -math.inf
        self.dispatch()

    def resize(self, cap: float, share: Share | None = None) -> None:
        """Change the overall cap, or a share's."""
        self.recall(share)
        if share is not None:
            share.cap, share.follows = cap, False
            self.offer(share)
        else:
            assert self.slots is not None
            self.slots.resize(cap)
            self._lead(cap)
        if self._heaviest > 1:
            self._drop_unfit()
        self.dispatch()
        self._review()

    def _lead(self, cap: float) -> None:
        self._followed = cap
        for share in self.shares:
            if share.follows:
                share.follow(cap)
                self.offer(share)

    def set_rates(self, rates: RateList) -> None:
        self.recall()
        now = self.clock.now()
        running = []
        for ticket in self.holders:
            start = now if ticket.started is None else ticket.started
            ticket.use = ticket.use or Charge(ticket.cost, start)
            running.append(ticket.use)
        meters, self._past = Meters(rates), self.meters or self._past
        meters.inherit(self._past, running, now)
        self.rates, self.meters = rates, meters if rates else None
        self._drop_unfit()

    def refill(self, bucket: int, amount: float) -> None:
        assert self.meters is not None
        tank, now = self.meters.each[bucket], self.clock.now()
        assert isinstance(tank, BucketMeter)
        tank.advance(now)
        tank.add(amount, now)
        self.dispatch()

    def _drop_unfit(self) -> None:
        errors: dict[Ticket, Exception] = {}
        for share in self.shares:
            for ticket in self.waiting(share):
                if (error := self.unfit(ticket)) is not None:
                    errors[ticket] = error
        self.drop(errors)

    def listen(self, board: Board, add: Callable[[object], None]) -> Callable[[], None]:
        """`add` a subscriber or watcher to `board`, and return the function that removes it."""

        def remove() -> None:
            board.subscribers.pop(token, None)
            board.watchers.pop(token, None)
            if not board.subscribers and not board.watchers:
                self.observed.pop(board, None)

        add(token := object())
        self.observed[board] = None
        self.plain = False
        if self.loop.is_current():
            self.dispatch()
        return remove

    def subscribe(self, board: Board, callback: Callable[[Event], object]) -> Callable[[], None]:
        checks.callback("callback", callback)
        return self.listen(board, lambda token: board.add_subscriber(token, callback))
