"""`Rate` and `Bucket`: what a limit over time says. The arithmetic is in `meters.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .._base import checks
from .._base.checks import Seconds


@dataclass(frozen=True, init=False)
class Rate:
    """At most ``limit`` starts in any ``per`` seconds: a strict sliding window.

    Args:
        limit: Starts, or an amount of ``unit``.
        per: The window, in seconds or as a ``timedelta``.
        smooth: Spread the starts evenly over the window. ``limit`` may then be a fraction, and
            is restated in whole starts: 0.5 a second becomes 1 in 2 seconds.
        from_finish: Count a job from its start until ``per`` seconds after its end, so
            that the server sees the limit kept whatever the latency.
        unit: Count each job's ``cost[unit]`` in place of its start.
    """

    limit: float
    per: float
    smooth: bool
    from_finish: bool
    unit: str | None

    def __init__(
        self,
        limit: float,
        per: Seconds = 1,
        *,
        smooth: bool = False,
        from_finish: bool = False,
        unit: str | None = None,
    ) -> None:
        if smooth is True and unit is None and (pace := checks.amount("limit", limit)) % 1:
            limit = math.ceil(pace)
            per = checks.seconds("per", per) * limit / pace
        vars(self).update(
            limit=_size("limit", limit, unit),
            per=checks.seconds("per", per),
            smooth=checks.flag("smooth", smooth),
            from_finish=checks.flag("from_finish", from_finish),
            unit=unit,
        )


@dataclass(frozen=True, init=False)
class Bucket:
    """A token bucket that starts full and refills in whole steps.

    Args:
        capacity: The most that it holds, in starts or in ``unit``.
        refill: What each step adds. Without it the bucket is a budget that only
            ``Limiter.refill()`` restores.
        every: Seconds between steps, counted from when the bucket stopped being full.
        unit: Count each job's ``cost[unit]`` in place of its start.
    """

    capacity: float
    refill: float | None
    every: float
    unit: str | None

    def __init__(
        self,
        capacity: float,
        refill: float | None = None,
        every: Seconds = 1,
        *,
        unit: str | None = None,
    ) -> None:
        vars(self).update(
            capacity=_size("capacity", capacity, unit),
            refill=None if refill is None else checks.amount("refill", refill),
            every=checks.seconds("every", every),
            unit=unit,
        )


Rates: TypeAlias = Rate | Bucket | Sequence[Rate | Bucket] | None
RateList: TypeAlias = tuple[Rate | Bucket, ...]


def _size(name: str, value: float, unit: object) -> float:
    if unit is None:
        remedy = "lengthen the period" + (" or pass smooth=True" if name == "limit" else "")
        wanted = f"a whole number of starts from 1 (for a fraction, {remedy})"
        return int(checks.number(name, value, wanted, lambda n: n >= 1 and n % 1 == 0))
    if not isinstance(unit, str) or not unit:
        raise TypeError(f'unit must be a name, such as "tokens", got {checks.show(unit)}')
    return checks.amount(name, value)


def rate_list(name: str, value: Rates) -> RateList:
    if value is None:
        return ()
    rates = tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(isinstance(rate, Rate | Bucket) for rate in rates):
        raise TypeError(
            f"{name} must be a Rate, a Bucket or a list of them, such as Rate(100, per=60), "
            f"got {checks.show(value)}"
        )
    return rates


def check_cost(cost: Mapping[str, float], charged: RateList, known: RateList) -> None:
    """Raise ValueError unless every `charged` rate can let `cost` through some day."""
    for unit in cost:
        if unit is None or all(rate.unit != unit for rate in known):
            raise ValueError(
                f"cost has the unit {unit!r}, which no rate counts: "
                f"drop it, or give the limiter a Rate(..., unit={unit!r})"
            )
    check_fit(cost, charged)


def check_fit(cost: Mapping[str, float], charged: RateList) -> None:
    for rate in charged:
        if rate.unit is None:
            continue
        if rate.unit not in cost:
            raise ValueError(f"a rate counts {rate.unit!r}: pass cost={{{rate.unit!r}: ...}}")
        size = rate.limit if isinstance(rate, Rate) else rate.capacity
        if cost[rate.unit] > size:
            raise ValueError(
                f"a cost of {cost[rate.unit]} {rate.unit} can never fit a limit of {size}: "
                "split the job or raise the limit"
            )


def bucket_for(rates: RateList, unit: str | None) -> int:
    """The position of the bucket that `refill(amount, unit=unit)` means."""
    found = [
        index for index, rate in enumerate(rates) if isinstance(rate, Bucket) and rate.unit == unit
    ] or [index for index, rate in enumerate(rates) if isinstance(rate, Bucket) and unit is None]
    if len(found) != 1:
        raise ValueError(
            f"refill() needs exactly one Bucket to top up, but unit={unit!r} matches "
            f"{len(found)}: give the limiter a Bucket, or pass the unit of the one you mean"
        )
    return found[0]
