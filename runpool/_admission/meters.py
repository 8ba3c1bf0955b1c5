"""The arithmetic of rates: when may a job with this cost start?

A job is granted at one moment and really starts at a later one, and a stalled loop can put
seconds between the two. If it were counted from its grant, the starts after a stall would bunch
together. So it is charged in two steps. `reserve` *holds* its amount, which takes up room and does
not age. `start` then gives the amount a time (`finish` does, for a `from_finish` rate).

A strict window has to know when each amount leaves it, and a window of a day may hold millions.
So a crowded window merges starts that are close together and counts them from the latest: it
may open a little late, never early, and its memory is bounded.

Nothing here reads a clock or waits. The time is handed in, so all of it can be tested on made-up
samples. `redis/meters.lua` repeats the arithmetic for the server: change both.
`tests/redis/test_shared_behaviour.py` holds them to the same answers.

A smooth rate makes up for a late timer, by at most `CATCH_UP`. Time that a correction gives back
goes to the next job, and is not saved up. A cost of 0 still waits while the rate is overdrawn.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter

from .._values.rates import Bucket, Rate, RateList
from .history import EXACT, Cost, History

# How much lateness, in seconds, a smooth rate makes up for by starting jobs closer together.
CATCH_UP = 0.02
# Lets ten costs of 0.1 fit a limit of 1.
ROUNDING = 1 + 1e-10
LONG_AGO = -math.inf
NO_COST: Cost = {}


class Charge:
    """One attempt's cost and times. It is reserved, then refunded or started and finished."""

    __slots__ = ("cost", "end", "start")

    def __init__(self, cost: Cost | None, start: float | None = None) -> None:
        self.cost = cost or NO_COST
        self.start = start
        self.end: float | None = None


class Meter(ABC):
    """One rate's account. An *amount* is what the rate counts of a cost: 1, or `cost[unit]`."""

    __slots__ = ("from_finish", "held", "span", "unit")

    unit: str | None
    span: float  # a window's length, or the time between a bucket's steps
    from_finish: bool
    held: float  # the sum of the amounts that are reserved and not yet recorded

    @abstractmethod
    def opens_at(self, amount: float, now: float) -> float:
        """When `amount` fits: `now` or earlier, a later time, or inf if time alone won't do."""

    @abstractmethod
    def record(self, amount: float, time: float) -> None:
        """Count `amount` as spent at `time`."""

    @abstractmethod
    def correct(self, change: float, time: float, now: float) -> None:
        """Add `change` to an amount that was recorded at `time`."""

    @abstractmethod
    def idle_at(self) -> float:
        """When this meter will be as good as new."""


class WindowMeter(Meter):
    """A `Rate`'s account: a log of what was spent and when."""

    __slots__ = (
        "amounts", "gone", "grain", "head", "limit", "merge_until", "sums", "times", "total",
        "trim_at",
    )  # fmt: skip

    def __init__(self, rate: Rate) -> None:
        self.unit, self.span, self.from_finish = rate.unit, rate.per, rate.from_finish
        self.limit = rate.limit * ROUNDING
        self.held = 0.0
        # The log. `times` rises strictly, and an amount recorded at some time is part of the
        # first entry at or after that time. Entries that have left the window stay until `_trim`.
        self.times: list[float] = []
        self.amounts: list[float] = []
        self.total = 0.0  # sum(amounts)
        # The entries before `head` are known to have left the window, and `gone` is their sum.
        self.head, self.gone = 0, 0.0
        # sums[n] is sum(amounts[:n]). It goes only as far as a search has needed, so that
        # correcting a recent entry does not mean rewriting all the sums after it.
        self.sums = [0.0]
        self.grain = 0.0  # how many seconds one entry may cover: 0 unless the window is crowded
        self.merge_until = LONG_AGO  # when the newest entry began, plus `grain`
        self.trim_at = 32  # a length of the log

    def opens_at(self, amount: float, now: float) -> float:
        room = self.limit - self.held - amount
        if room < 0.0:
            return math.inf
        excess = self.total - room  # this much of the log has to have left the window
        while self.gone < excess and self.head < len(self.times):
            leaves, gone = self.times[self.head] + self.span, self.gone + self.amounts[self.head]
            if leaves > now:
                return leaves if gone >= excess else self._leaves_at(excess)
            self.gone = gone
            self.head += 1
            if gone > 64.0 * self.limit:  # small amounts could vanish in so large a total
                self._trim(now)
                excess = self.total - room
        return LONG_AGO

    def _leaves_at(self, amount: float) -> float:
        """When the oldest `amount` of the log will have left the window."""
        sums = self.sums
        while sums[-1] < amount and (more := self.amounts[len(sums) - 1 : len(sums) + 63]):
            sums += accumulate(more, initial=sums.pop())
        # The sums can fall a hair short of `total`, which was added up in another order.
        return self.times[bisect_left(sums, amount, hi=len(sums) - 1) - 1] + self.span

    def record(self, amount: float, time: float) -> None:
        times = self.times
        self.total += amount
        if time > self.merge_until:
            times.append(time)
            self.amounts.append(amount)
            self.merge_until = time + self.grain
            if len(times) > self.trim_at:
                self._trim(time)
        elif time >= times[-1]:
            times[-1] = time
            self.amounts[-1] += amount
            if len(self.sums) > len(times):
                self.sums.pop()
        else:  # out of order: this job's first step ran the first step of another
            self._amend(amount, time)

    def correct(self, change: float, time: float, now: float) -> None:
        if time + self.span > now:
            self.total += change
            self._amend(change, time)
        elif change > 0:  # its window has passed, so the extra is charged now
            self.record(change, now)

    def _amend(self, change: float, time: float) -> None:
        index = bisect_left(self.times, time)
        self.amounts[index] = max(self.amounts[index] + change, 0.0)
        del self.sums[index + 1 :]

    def _trim(self, now: float) -> None:
        """Drop the entries that have left the window, and see whether it is crowded."""
        head = bisect_left(self.times, now - self.span, self.head)
        del self.times[:head], self.amounts[:head], self.sums[1:]
        self.head, self.gone, self.total = 0, 0.0, sum(self.amounts, 0.0)
        self.trim_at = 2 * len(self.times) + 32
        self.grain = self.span / EXACT if len(self.times) > EXACT + 1 else 0.0
        if not self.times:
            self.merge_until = LONG_AGO

    def idle_at(self) -> float:
        return self.times[-1] + self.span if self.times else LONG_AGO


class BucketMeter(Meter):
    """A `Bucket`'s account: a level, brought up to date whenever it is looked at."""

    __slots__ = ("capacity", "drained_at", "level", "refill", "stepped_at")

    def __init__(self, bucket: Bucket) -> None:
        self.unit, self.span, self.from_finish = bucket.unit, bucket.every, False
        self.held = 0.0
        self.capacity = self.level = bucket.capacity  # a correction can take `level` below 0
        self.refill = bucket.refill
        self.drained_at = LONG_AGO  # when it last stopped being full
        self.stepped_at = LONG_AGO  # its last refill step, or `drained_at` if that is later

    def advance(self, now: float) -> None:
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
            return LONG_AGO
        if not self.refill or level > self.capacity * ROUNDING:
            return math.inf
        return self.stepped_at + math.ceil(missing / self.refill) * self.span

    def opens_at(self, amount: float, now: float) -> float:
        self.advance(now)
        return self._reaches(self.held + amount)

    def record(self, amount: float, time: float) -> None:
        self.advance(time)
        self.add(-amount, time)

    def correct(self, change: float, time: float, now: float) -> None:
        self.advance(now)
        # Once the bucket has been full again, an overestimate is already made good.
        if change > 0 or self.drained_at <= time:
            self.add(-change, now)

    def idle_at(self) -> float:
        return self._reaches(self.capacity)

    def take_over(self, old: BucketMeter, now: float) -> None:
        """Be as far from full as `old` is, and keep its step."""
        old.advance(now)
        self.level = self.capacity - (old.capacity - old.level)
        self.drained_at = old.drained_at
        self.stepped_at = old.stepped_at if old.refill else now


class Pace:
    """The even spacing of a smooth rate. It applies on top of the rate's window."""

    __slots__ = ("behind", "gap", "next_at", "refund_until", "unit")

    def __init__(self, rate: Rate) -> None:
        self.unit = rate.unit
        self.gap = rate.per / rate.limit  # the seconds that an amount of 1 takes up
        self.next_at = LONG_AGO  # nothing is granted before this
        self.behind = 0.0  # how far in the past the last grant left `next_at`
        # A correction gives back time that has often been waited out already. So the pace may
        # reach back by as much, less the time since: an idle limiter saves up no burst.
        self.refund_until = LONG_AGO

    def reserve(self, amount: float, now: float, late: float) -> None:
        due = now - min(max(late, self.behind), CATCH_UP) - max(self.refund_until - now, 0.0)
        self.next_at = max(self.next_at, due) + amount * self.gap
        self.behind = max(now - self.next_at, 0.0)

    def start(self, amount: float, time: float) -> None:
        """A start that came long after its grant moves the pace along with it."""
        due = time - CATCH_UP - max(self.refund_until - time, 0.0)
        self.next_at = max(self.next_at, due + amount * self.gap)

    def correct(self, change: float, now: float) -> None:
        self.next_at += change * self.gap
        self.refund_until = max(self.refund_until, now - change * self.gap)


def _amount(unit: str | None, cost: Cost, jobs: int = 1) -> float:
    return jobs if unit is None else cost.get(unit, 0)


class Meters:
    """Several rates, charged together.

    The methods that run for every start spell `_amount` out, to save a call each.
    """

    __slots__ = ("due", "each", "history", "late", "left_running", "paces")

    def __init__(self, rates: RateList) -> None:
        self.each: list[Meter] = []  # in the order of `rates`
        self.paces: tuple[Pace, ...] = ()
        for rate in rates:
            self.each.append(WindowMeter(rate) if isinstance(rate, Rate) else BucketMeter(rate))
            if isinstance(rate, Rate) and rate.smooth:
                self.paces += (Pace(rate),)
        self.history = History(rates)
        self.due = math.inf  # when `ask` said that the first in line could start
        self.late = 0.0  # by how much the timer for the next start overslept
        # None until these meters are replaced, and then the charges that were running. We hear
        # no more of those, but may be inherited from again, if rates are lifted and set later.
        self.left_running: list[Charge] | None = None

    def opens_at(self, cost: Cost | None, now: float) -> float:
        """When `cost` fits every rate: `now` or earlier, a later time, or inf."""
        return self.ask(cost, now, None)

    def ask(self, cost: Cost | None, now: float, since: float | None) -> float:
        """`opens_at` for the first in line, which began to wait at `since` (None: just looking).

        If it was told to come back and has done so late, a smooth rate will make up for that.
        """
        opens = LONG_AGO
        for meter in self.each:
            amount = 1.0 if meter.unit is None else (cost or NO_COST).get(meter.unit, 0.0)
            if (time := meter.opens_at(amount, now)) > opens:
                opens = time
        if self.paces:
            for pace in self.paces:
                opens = max(opens, pace.next_at)
        if since is not None:
            if opens > now:
                self.due = opens
            elif self.due <= now:
                self.late, self.due = now - self.due if since <= self.due else 0.0, math.inf
        return opens

    def idle_at(self) -> float:
        """When these meters will be as good as new, if nothing is held."""
        idle = LONG_AGO
        for meter in self.each:
            idle = max(idle, meter.idle_at())
        for pace in self.paces:
            idle = max(idle, pace.next_at)
        return idle

    def reserve(self, charge: Charge, now: float) -> None:
        for meter in self.each:
            meter.held += 1.0 if meter.unit is None else charge.cost.get(meter.unit, 0.0)
        if self.paces:
            for pace in self.paces:
                pace.reserve(_amount(pace.unit, charge.cost), now, self.late)
        self.late = 0.0

    def refund(self, charge: Charge) -> None:
        """Undo `reserve`, for a job that never started."""
        for meter in self.each:
            meter.held -= _amount(meter.unit, charge.cost)
        for pace in self.paces:
            pace.next_at -= _amount(pace.unit, charge.cost) * pace.gap

    def take_back(self, charge: Charge, now: float) -> None:
        """Undo `reserve` and `start`, for a job whose request is charged in its place."""
        assert charge.start is not None
        self.refund(charge)
        for meter in self.each:
            if not meter.from_finish:
                meter.held += (amount := _amount(meter.unit, charge.cost))
                meter.correct(-amount, charge.start, now)

    def start(self, charge: Charge, time: float) -> None:
        for meter in self.each:
            if not meter.from_finish:
                amount = 1.0 if meter.unit is None else charge.cost.get(meter.unit, 0.0)
                meter.held -= amount
                meter.record(amount, time)
        if self.paces:
            for pace in self.paces:
                pace.start(_amount(pace.unit, charge.cost), time)

    def finish(self, charge: Charge, time: float) -> None:
        for meter in self.each:
            if meter.from_finish:
                amount = 1.0 if meter.unit is None else charge.cost.get(meter.unit, 0.0)
                meter.held -= amount
                meter.record(amount, time)
        self.history.add((time if charge.start is None else charge.start, time, 1, charge.cost))

    def correct(self, charge: Charge, cost: Cost, now: float) -> None:
        """Count a job at `cost`. `charge.cost` must still be what it was counted at."""
        overdue: dict[str, float] = {}
        for meter in self.each:
            unit = meter.unit
            if unit is None or not (change := cost.get(unit, 0) - charge.cost.get(unit, 0)):
                continue
            if (time := charge.end if meter.from_finish else charge.start) is None:
                meter.held += change
            else:
                meter.correct(change, time, now)
                if change > 0 and time + meter.span <= now:
                    overdue[unit] = change
        if overdue:  # it was charged now and not at the job's start, so a new rate does likewise
            self.history.add((now, now, 0, overdue))
        for pace in self.paces:
            if change := _amount(pace.unit, cost) - _amount(pace.unit, charge.cost):
                pace.correct(change, now)

    def refill(self, position: int, amount: float, now: float) -> None:
        """Add `amount` to the bucket at `position` among the rates."""
        bucket = self.each[position]
        assert isinstance(bucket, BucketMeter)
        bucket.advance(now)
        bucket.add(amount, now)

    def inherit(self, old: Meters, running: Iterable[Charge], now: float) -> None:
        """Count the running jobs, and all the use that `old` remembers. `self` must be new."""
        running = list(running)
        if old.left_running is None:
            old.left_running = running
        ended = [
            (each.start, each.end, 1, each.cost)
            for each in old.left_running
            if each.start is not None and each.end is not None
        ]
        past = self.history.inherit(old.history, ended, now)
        rows = [*past, *((each.start, None, 1, each.cost) for each in running)]
        for meter in self.each:
            spent = []
            for start, end, jobs, cost in rows:
                if (time := end if meter.from_finish else start) is None:
                    meter.held += _amount(meter.unit, cost, jobs)
                else:
                    spent.append((time, _amount(meter.unit, cost, jobs)))
            for time, amount in sorted(spent):
                meter.record(amount, time)
        for pace in self.paces:
            for start, _, jobs, cost in rows:
                if start is not None:  # of several merged jobs, only the last sets the pace
                    pace.start(_amount(pace.unit, cost, jobs) / (jobs or 1), start + CATCH_UP)
        self._inherit_levels(old, now)

    def _inherit_levels(self, old: Meters, now: float) -> None:
        """A bucket's level says more than its history, which goes back only one step.

        So pair each new bucket with an old one: an identical one if there is one, and else any
        of the same unit.
        """
        buckets = [meter for meter in self.each if isinstance(meter, BucketMeter)]
        unpaired = [meter for meter in old.each if isinstance(meter, BucketMeter)]
        pairs: dict[BucketMeter, BucketMeter] = {}
        for traits in (attrgetter("unit", "capacity", "refill", "span"), attrgetter("unit")):
            for bucket in buckets:
                alike = [each for each in unpaired if traits(each) == traits(bucket)]
                if alike and bucket not in pairs:
                    pairs[bucket] = alike[0]
                    unpaired.remove(alike[0])
        for bucket in buckets:
            if bucket in pairs:
                bucket.take_over(pairs[bucket], now)
            bucket.level = max(bucket.level, 0)  # a bucket that has shrunk is at worst empty
