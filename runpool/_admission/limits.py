"""`Limits`: what the scheduler asks before it grants a ticket, and the kind that is kept here.

The scheduler decides who is next. A `Limits` says whether that ticket may start, and takes all
that it needs in one step, so no ticket ever holds one limit while it waits for another.

A new limit on the whole limiter goes in `LocalLimits.take` and `release`, and one on each key in
`open_key` and `KeyState`. While it applies, `cap_only` must be false, which turns off the short
cuts that go past both. One that depends on how attempts end goes in the listener.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Final, Literal, TypeAlias

from .._base.loops import Loop
from .._values.by_key import KeyRules
from .._values.options import JobOptions
from .._values.pushback import Adaptive
from .._values.rates import RateList, check_cost, check_fit
from .alarm import Borrow
from .meters import CATCH_UP, Charge, Meters
from .records import RUNNING, KeyState, Ticket
from .slots import Slots

GRANT: Final = "grant"
NO_SLOT: Final = "no slot"  # not until something is released
ASKED: Final = "asked"  # the answer will come later, through `Scheduler.answer`
KEY_BUSY: Final = "key busy"  # a later answer only: it is still asking, and waits for its key

# One of those; a time before which it cannot start; or the error that it is refused with.
Answer: TypeAlias = Literal["grant", "no slot", "asked", "key busy"] | float | Exception

# Takes the true amounts of an attempt's cost, and the time.
Correction: TypeAlias = Callable[[Mapping[str, float], float], None]

_NO_RULES = KeyRules()


class Limits(ABC):
    """The scheduler calls these in the middle of a change, so none of them may call it back."""

    def __init__(self, rates: RateList, key_rules: KeyRules) -> None:
        self.revocable = False  # whether a running job can lose its slot
        self.answers_later = False  # whether `take` says ASKED
        self.fair = False  # whether keys take turns. Limits kept elsewhere have their own order.
        self.borrow: Borrow | None = None  # waits for a token, if others use the same slots
        self.describe(rates, key_rules)
        self.paused_until = -math.inf
        self.full = False  # if true, `take` would say NO_SLOT to any ticket
        # If true, nothing applies but the cap, and that is not exceeded. One ticket's slots may
        # then pass to another of the same weight, without a word to `release` and `take`.
        self.cap_only = False

    def describe(self, rates: RateList, key_rules: KeyRules) -> None:
        self.rates, self.key_rules = rates, key_rules
        self.counts_units = any(rate.unit is not None for rate in rates + key_rules.rates)
        self.has_rates = bool(rates or key_rules.rates or key_rules.rates_vary)

    @property
    @abstractmethod
    def cap(self) -> float: ...

    def set_cap(self, cap: float) -> None:
        raise NotImplementedError  # only a cap that is kept here can be set by the scheduler

    def cap_of(self, key_state: KeyState) -> float:
        """The key's cap, wherever that is applied."""
        return key_state.cap

    def require_key(self, options: JobOptions) -> None:
        if self.key_rules.limits_keys and not options.gives_key:
            raise ValueError(
                "the limiter has per-key limits, but no key was given: pass key=..., or key=None "
                "to be exempt from them. For a block, use limit.slot(key=...)"
            )

    def check_units(self, cost: Mapping[str, float]) -> None:
        if not self.key_rules.rates_vary:  # else some other key's rates may count any unit
            check_cost(cost, (), self.rates + self.key_rules.rates)

    def counted(self, cost: Mapping[str, float] | None) -> dict[str, float]:
        """The part of `cost` that `check_units` accepts."""
        units = {rate.unit for rate in self.rates + self.key_rules.rates}
        return {u: n for u, n in (cost or {}).items() if u in units or self.key_rules.rates_vary}

    def check(self, ticket: Ticket) -> None:
        """Raise if a new ticket could never be granted."""
        if ticket.cost:
            self.check_units(ticket.cost)
        has_more_to_fit = ticket.weight > 1 or self.counts_units or self.key_rules.rates_vary
        if has_more_to_fit and (error := self.unfit(ticket)) is not None:
            raise error

    def unfit(self, ticket: Ticket) -> ValueError | None:
        """Why the ticket is too heavy or too costly ever to be granted, if it is."""
        submitter = ticket.submitter
        cap = self.cap if submitter.total.adaptive is None else submitter.total.adaptive.max
        cap = min(cap, submitter.most) if submitter.weighted else cap
        if ticket.weight > 1 and self.borrow is not None:
            return ValueError(
                f"weight must be 1 on an adopted CapacityLimiter, got {ticket.weight}: "
                "give the Limiter a number as its concurrency"
            )
        if ticket.weight > max(cap, 1):
            return ValueError(
                f"a weight of {ticket.weight} can never fit a concurrency of {cap}: "
                "lower the weight or raise the concurrency"
            )
        try:
            keyed = () if ticket.key_state is None else ticket.key_state.rates
            check_fit(ticket.cost or {}, self.rates + keyed)
        except ValueError as error:
            return error
        return None

    @abstractmethod
    def move_to(self, loop: Loop) -> None:
        """Get ready to serve this event loop, or raise RuntimeError."""

    @abstractmethod
    def open_key(self, key: Hashable) -> tuple[KeyState, float | Adaptive]:
        """A key has come into use. Give its state, and the cap that this process is to apply."""

    def set_key_rates(self, key_state: KeyState, rates: RateList, now: float) -> None:
        """New rules give a key in use these rates."""
        key_state.rates = rates

    @abstractmethod
    def take(self, ticket: Ticket, now: float) -> Answer:
        """Take all that the ticket needs, or nothing. Its key has let it through already."""

    def confirm(self, ticket: Ticket, now: float) -> bool:
        """If they are `revocable`: whether a grant is still good, now that its job is to begin."""
        return True

    def start(self, ticket: Ticket, now: float) -> None:
        """The ticket, which was given a `charge`, has made its first step."""

    @abstractmethod
    def release(self, ticket: Ticket, now: float) -> None:
        """Undo `take`: but for its rates if the ticket is RUNNING, and else in full."""

    @abstractmethod
    def lend(self, ticket: Ticket, now: float, *, with_key: bool) -> None:
        """Undo `take` in full for a RUNNING ticket, but for its key's part unless `with_key`."""

    @abstractmethod
    def correction_for(self, ticket: Ticket) -> Correction:
        """For a ticket that has its grant. It also works once the attempt has ended."""

    @abstractmethod
    def pause(self, seconds: float, key_state: KeyState | None, now: float) -> None: ...

    @abstractmethod
    def resume(self, key_state: KeyState | None = None) -> None: ...

    @abstractmethod
    def rate_opens_at(self, cost: Mapping[str, float] | None, now: float) -> float:
        """For reports: when the rates allow this cost. None means that no ticket is in line."""

    @abstractmethod
    def rate_was_spent(self, now: float) -> bool:
        """For reports in other threads: whether the rates' latest answer was to wait."""

    def others_hold_the_rest(self) -> bool:
        """Whether slots that we do not hold are all taken by users that we cannot see."""
        return False

    def return_spares(self) -> None:
        """Give back any tokens that were being kept for the next ticket."""


class LocalLimits(Limits):
    """Limits kept in this process. Without `slots` there is no overall cap."""

    def __init__(
        self,
        slots: Slots | None = None,
        rates: RateList = (),
        key_rules: KeyRules = _NO_RULES,
        *,
        fair: bool = False,
    ) -> None:
        super().__init__(rates, key_rules)
        self.fair = fair
        self._slots = slots
        self._meters = Meters(rates) if rates else None
        self._former_meters = Meters(())  # so that a rate which is removed and set again remembers
        self._spent_until = -math.inf
        if slots is not None and slots.adopted:
            self.borrow = slots.borrow
        self._take_stock()

    def _take_stock(self) -> None:
        slots = self._slots
        self.full = slots is not None and slots.used >= slots.own_cap
        self._over_cap = slots is not None and slots.used > slots.own_cap
        self._paused = self.paused_until > -math.inf
        self.cap_only = not (self._meters or self.borrow or self._paused or self._over_cap)

    @property
    def cap(self) -> float:
        return math.inf if self._slots is None else self._slots.cap

    def move_to(self, loop: Loop) -> None:
        if self._slots is not None:
            self._slots.move_to(loop)

    def open_key(self, key: Hashable) -> tuple[KeyState, float | Adaptive]:
        cap, rates = self.key_rules.of(key)
        return KeyState(key, rates, Meters(rates) if rates else None), cap

    def take(self, ticket: Ticket, now: float) -> Answer:
        if self.paused_until > now:
            return self.paused_until
        if self._paused:
            self.resume()
        meters, slots = self._meters, self._slots
        if meters is not None:
            self._spent_until = opens = meters.ask(ticket.cost, now, ticket.since)
            if opens > now:
                return opens
        if slots is not None:
            if not slots.take(ticket.weight):
                return NO_SLOT
            self.full = slots.used >= slots.own_cap
        if meters is not None:
            ticket.charge = Charge(ticket.cost)
            meters.reserve(ticket.charge, now)
        if (key_state := ticket.key_state) is not None and key_state.meters is not None:
            ticket.charge = ticket.charge or Charge(ticket.cost)
            key_state.meters.reserve(ticket.charge, now)
        return GRANT

    def start(self, ticket: Ticket, now: float) -> None:
        charge, key_state = ticket.charge, ticket.key_state
        assert charge is not None and ticket.started is not None
        # A first step that computes for long must not push the job's window along with it.
        charge.start = start = now if now < ticket.started + CATCH_UP else ticket.started + CATCH_UP
        if self._meters is not None:
            self._meters.start(charge, start)
        if key_state is not None and key_state.meters is not None:
            key_state.meters.start(charge, start)

    def release(self, ticket: Ticket, now: float) -> None:
        if (charge := ticket.charge) is not None:
            ran = ticket.state == RUNNING
            if charge.start is None and ran:  # it failed in its first step
                self.start(ticket, now)
            charge.end, ticket.charge = now, None
            for each in self._meters, None if ticket.key_state is None else ticket.key_state.meters:
                if each is not None:
                    each.finish(charge, now) if ran else each.refund(charge)
        if self._slots is not None:
            self._slots.give(ticket.weight)
            self.full = False
            if self._over_cap:
                self._take_stock()

    def lend(self, ticket: Ticket, now: float, *, with_key: bool) -> None:
        if (charge := ticket.charge) is not None:
            if charge.start is None:
                self.start(ticket, now)
            if self._meters is not None:
                self._meters.take_back(charge, now)
            if ticket.key_state is not None and (keyed := ticket.key_state.meters) is not None:
                keyed.take_back(charge, now) if with_key else keyed.finish(charge, now)
            ticket.charge = None
        self.release(ticket, now)

    def correction_for(self, ticket: Ticket) -> Correction:
        def correct(amounts: Mapping[str, float], now: float) -> None:
            if (charge := ticket.charge or spent) is not None:
                cost = {**charge.cost, **amounts}
                for each in self._meters, None if key_state is None else key_state.meters:
                    if each is not None:
                        each.correct(charge, cost, now)
                charge.cost = cost

        spent, key_state = ticket.charge, ticket.key_state
        return correct

    def pause(self, seconds: float, key_state: KeyState | None, now: float) -> None:
        paused = self if key_state is None else key_state
        paused.paused_until = max(paused.paused_until, now + seconds)
        self._take_stock()

    def resume(self, key_state: KeyState | None = None) -> None:
        paused = self if key_state is None else key_state
        paused.paused_until = -math.inf
        self._take_stock()

    def rate_opens_at(self, cost: Mapping[str, float] | None, now: float) -> float:
        return now if self._meters is None or cost is None else self._meters.opens_at(cost, now)

    def rate_was_spent(self, now: float) -> bool:
        return self._spent_until > now

    def others_hold_the_rest(self) -> bool:
        return self._slots is not None and self._slots.free() < 1

    def return_spares(self) -> None:
        if self._slots is not None:
            self._slots.return_spares()

    # Live changes, each made through `Controls`

    def set_cap(self, cap: float) -> None:
        assert self._slots is not None
        self._slots.resize(cap)
        self._take_stock()

    def set_rates(self, rates: RateList, running: Iterable[Ticket], now: float) -> None:
        self._former_meters = self._meters or self._former_meters
        meters = Meters(rates)
        meters.inherit(self._former_meters, list(_charges(running, now)), now)
        self._meters, self._spent_until = meters if rates else None, -math.inf
        self.describe(rates, self.key_rules)
        self._take_stock()

    def set_key_rates(self, key_state: KeyState, rates: RateList, now: float) -> None:
        if rates != key_state.rates:
            meters, running = Meters(rates), list(_charges(key_state.holders, now))
            meters.inherit(key_state.meters or Meters(()), running, now)
            key_state.rates, key_state.meters = rates, meters if rates else None

    def refill(self, bucket: int, amount: float, now: float) -> None:
        assert self._meters is not None
        self._meters.refill(bucket, amount, now)


def _charges(running: Iterable[Ticket], now: float) -> Iterator[Charge]:
    for ticket in running:
        if ticket.charge is None:  # it began under no rate
            ticket.charge = Charge(ticket.cost, now if ticket.started is None else ticket.started)
        yield ticket.charge
