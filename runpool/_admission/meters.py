"""The arithmetic of rates. It is handed the time and never waits.

`redis/meters.lua` is its twin: change both, and `tests/test_shared_behaviour.py` holds them
to the same answers.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from operator import attrgetter

from .._values.rates import Bucket, Rate, RateList

# How much lateness, in seconds, a smooth rate makes up for by starting jobs closer together.
CATCH_UP = 0.02
# Lets ten costs of 0.1 fit a limit of 1.
ROUNDING = 1 + 1e-10


class Charge:
    """One attempt's charge. It is reserved, then started, then finished."""

    __slots__ = ("cost", "end", "start")

    def __init__(self, cost: Mapping[str, float] | None, start: float | None = None) -> None:
        self.cost = cost or {}
        self.start = start
        self.end: float | None = None


class Meter(ABC):
    """One rate's account.

    A use is `held` until it has a time, and cannot age meanwhile, so a stalled loop never
    bunches starts together. Then it is in `log`, oldest first, for `span` seconds.
    """

    __slots__ = ("from_finish", "held", "log", "span", "unit", "used")

    def __init__(self, unit: str | None, span: float, from_finish: bool) -> None:
        self.unit = unit
        self.span = span
        self.from_finish = from_finish
        self.held = 0.0
        self.used = 0.0
        self.log: deque[Charge] = deque()

    def amount(self, cost: Mapping[str, float] | None) -> float:
        return 1 if self.unit is None else (cost or {}).get(self.unit, 0)

    def time_of(self, use: Charge) -> float | None:
        return use.end if self.from_finish else use.start

    def leaves_at(self, use: Charge) -> float:
        time = self.time_of(use)
        return math.inf if time is None else time + self.span

    def advance(self, now: float) -> None:
        log = self.log
        while log and self.leaves_at(log[0]) <= now:
            self.used -= self.amount(log.popleft().cost)
        if not log:
            self.used = 0.0

    def reserve(self, amount: float, now: float, late: float) -> None:
        self.held += amount

    def refund(self, amount: float) -> None:
        self.held -= amount

    def record(self, use: Charge, time: float) -> None:
        amount = self.amount(use.cost)
        self.held -= amount
        self.used += amount
        self.log.append(use)

    def correct(self, use: Charge, change: float, now: float) -> None:
        """Account for `change` more of `use`, before its cost is rewritten."""
        self.advance(now)
        if self.time_of(use) is None:
            self.held += change
        elif self.leaves_at(use) > now:
            self.used += change
        elif change > 0 and self.unit is not None:  # its window has passed: charge it today
            extra = Charge({self.unit: change}, now)
            extra.end = now
            self.used += change
            self.log.append(extra)

    @abstractmethod
    def opens_at(self, amount: float, now: float) -> float:
        """When `amount` fits: `now` or earlier, a later time, or inf if time alone won't do."""

    @abstractmethod
    def idle_at(self) -> float:
        """When this meter will be as good as new."""


class Window(Meter):
    __slots__ = ("behind", "gap", "limit", "next_at", "refund_until")

    def __init__(self, rate: Rate) -> None:
        super().__init__(rate.unit, rate.per, rate.from_finish)
        self.limit = rate.limit * ROUNDING
        self.gap = rate.per / rate.limit if rate.smooth else 0.0
        self.next_at = -math.inf
        self.behind = 0.0
        # A correction gives back time that has often been waited out already. So the pace may
        # reach back by as much, less the time since: an idle limiter saves up no burst.
        self.refund_until = -math.inf

    def _refunded(self, now: float) -> float:
        return max(self.refund_until - now, 0.0)

    def opens_at(self, amount: float, now: float) -> float:
        self.advance(now)
        excess = self.used + self.held + amount - self.limit
        if excess <= 0:
            return self.next_at
        for use in self.log:
            excess -= self.amount(use.cost)
            if excess <= 0:
                return max(self.leaves_at(use), self.next_at)
        return math.inf

    def reserve(self, amount: float, now: float, late: float) -> None:
        self.held += amount
        if self.gap:
            due = now - min(max(late, self.behind), CATCH_UP) - self._refunded(now)
            self.next_at = max(self.next_at, due) + amount * self.gap
            self.behind = now - self.next_at if now > self.next_at else 0.0

    def refund(self, amount: float) -> None:
        self.held -= amount
        self.next_at -= amount * self.gap

    def pace(self, use: Charge, start: float) -> None:
        """A start that came long after its grant moves the pace along with it."""
        if self.gap:
            due = start - CATCH_UP - self._refunded(start)
            self.next_at = max(self.next_at, due + self.amount(use.cost) * self.gap)

    def correct(self, use: Charge, change: float, now: float) -> None:
        super().correct(use, change, now)
        self.next_at += change * self.gap
        self.refund_until = max(self.refund_until, now - change * self.gap)

    def idle_at(self) -> float:
        return max(self.leaves_at(self.log[-1]) if self.log else -math.inf, self.next_at)


class BucketMeter(Meter):
    """A `Bucket`'s account. Its log only serves a rate that replaces it."""

    __slots__ = ("capacity", "drained_at", "level", "refill", "stepped_at")

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket.unit, bucket.every, from_finish=False)
        self.capacity = self.level = bucket.capacity
        self.refill = bucket.refill
        self.drained_at = self.stepped_at = -math.inf  # when it was last full; its last step

    def advance(self, now: float) -> None:
        super().advance(now)
        if self.refill and self.level < self.capacity:
            steps = int((now - self.stepped_at) / self.span)
            if self.stepped_at + (steps + 1) * self.span <= now:  # the division rounded down
                steps += 1
            self.stepped_at += steps * self.span
            self.add(steps * self.refill, now)

    def add(self, amount: float, now: float) -> None:
        if self.level >= self.capacity:
            self.drained_at = self.stepped_at = now
        self.level = min(self.level + amount, self.capacity)

    def _reaches(self, level: float) -> float:
        missing = level - self.level - self.capacity * (ROUNDING - 1)
        if missing <= 0:
            return -math.inf
        if not self.refill or level > self.capacity * ROUNDING:
            return math.inf
        return self.stepped_at + math.ceil(missing / self.refill) * self.span

    def opens_at(self, amount: float, now: float) -> float:
        self.advance(now)
        return self._reaches(self.held + amount)

    def record(self, use: Charge, time: float) -> None:
        self.advance(time)
        super().record(use, time)
        self.add(-self.amount(use.cost), time)

    def correct(self, use: Charge, change: float, now: float) -> None:
        super().correct(use, change, now)
        # Once the bucket has been full again, an overestimate is already made good.
        if use.start is not None and (change > 0 or self.drained_at <= use.start):
            self.add(-change, now)

    def idle_at(self) -> float:
        return self._reaches(self.capacity)


class Meters:
    """Several rates, charged together."""

    __slots__ = ("due", "each", "late")

    def __init__(self, rates: RateList) -> None:
        self.due = math.inf  # when `ask` said that the first in line could start
        self.late = 0.0  # by how much the timer for the next start overslept
        self.each = [
            Window(rate) if isinstance(rate, Rate) else BucketMeter(rate) for rate in rates
        ]

    def opens_at(self, cost: Mapping[str, float] | None, now: float) -> float:
        opens = -math.inf
        for meter in self.each:
            opens = max(opens, meter.opens_at(meter.amount(cost), now))
        return opens

    def ask(self, cost: Mapping[str, float] | None, now: float, since: float) -> float:
        """`opens_at` for the first in line, which began to wait at `since`.

        If it was told to come back and has done so late, a smooth rate will make up for that.
        """
        opens = self.opens_at(cost, now)
        if opens > now:
            self.due = opens
        elif self.due <= now:
            self.late, self.due = now - self.due if since <= self.due else 0.0, math.inf
        return opens

    def idle_at(self) -> float:
        return max((meter.idle_at() for meter in self.each), default=-math.inf)

    def reserve(self, use: Charge, now: float) -> None:
        for meter in self.each:
            meter.reserve(meter.amount(use.cost), now, self.late)
        self.late = 0.0

    def refund(self, use: Charge) -> None:
        for meter in self.each:
            meter.refund(meter.amount(use.cost))

    def start(self, use: Charge, time: float) -> None:
        for meter in self.each:
            if isinstance(meter, Window):
                meter.pace(use, time)
            if not meter.from_finish:
                meter.record(use, time)

    def finish(self, use: Charge, time: float) -> None:
        for meter in self.each:
            if meter.from_finish:
                meter.record(use, time)

    def correct(self, use: Charge, cost: Mapping[str, float], now: float) -> None:
        for meter in self.each:
            if change := meter.amount(cost) - meter.amount(use.cost):
                meter.correct(use, change, now)

    def refill(self, position: int, amount: float, now: float) -> None:
        """Add `amount` to the bucket at `position` among the rates."""
        bucket = self.each[position]
        assert isinstance(bucket, BucketMeter)
        bucket.advance(now)
        bucket.add(amount, now)

    def inherit(self, old: Meters, running: Iterable[Charge], now: float) -> None:
        """Count all the use that `old` remembers, and that of the running jobs."""
        uses = dict.fromkeys(running)
        for before in old.each:
            before.advance(now)
            uses.update(dict.fromkeys(before.log))
        # A bucket takes over from its double if it has one, and else from another of its unit.
        tanks = [before for before in old.each if isinstance(before, BucketMeter)]
        twins: dict[Meter, BucketMeter] = {}
        for alike in (attrgetter("unit", "capacity", "refill", "span"), attrgetter("unit")):
            for meter in self.each:
                if isinstance(meter, BucketMeter) and meter not in twins:
                    for tank in [each for each in tanks if alike(each) == alike(meter)][:1]:
                        twins[meter] = tank
                        tanks.remove(tank)
        for meter in self.each:
            timed = []
            for use in uses:
                meter.held += meter.amount(use.cost)
                if isinstance(meter, Window) and use.start is not None:
                    meter.pace(use, use.start + CATCH_UP)
                if (time := meter.time_of(use)) is not None:
                    timed.append((time, use))
            for time, use in sorted(timed, key=lambda pair: pair[0]):
                meter.record(use, time)
            if isinstance(meter, BucketMeter):
                if twin := twins.get(meter):
                    meter.level = meter.capacity - (twin.capacity - twin.level)
                    meter.drained_at = twin.drained_at
                    meter.stepped_at = twin.stepped_at if twin.refill else now
                meter.level = max(meter.level, 0)
