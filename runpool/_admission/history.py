"""What finished jobs used, kept for the rates that may one day replace the present ones.

A meter keeps only what its own rate counts. A new rate may count something else: tokens in place
of starts, or ends in place of beginnings. So each job's start, end and whole cost are kept here,
for as long as any present rate counts the job.

A day can hold millions of jobs, so once there are many, neighbours are merged into one row with
their total cost and their latest times. That can delay a new rate, but never lets it start too
much. The older the jobs, the wider the stretch of time that is merged, because we do not know
how long the new window will be: a short one sees only recent rows, and needs them to be fine.

Beyond 5,000 jobs, one may count for up to `per / 64` longer, or from its end if the old and new
rates disagree on `from_finish`. A `RedisLimiter` does not round.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias

from .._values.rates import Bucket, Rate, RateList

Cost: TypeAlias = Mapping[str, float]
Row: TypeAlias = tuple[float, float, int, Cost]  # start, end, number of jobs, their total cost

# Up to this many jobs are kept one by one, here and in each window.
EXACT = 5000
# A merged row covers at most this fraction of its age.
COARSENESS = 1 / 64


def _reach(rate: Rate | Bucket) -> tuple[float, bool]:
    """For how many seconds `rate` remembers a job, and whether they count from its end."""
    return (rate.per, rate.from_finish) if isinstance(rate, Rate) else (rate.every, False)


class History:
    __slots__ = ("_fields", "_rates", "_trim_at")

    def __init__(self, rates: RateList) -> None:
        self._rates = rates
        # The four fields of each `Row`, one row after another, in order of `end`. The list is
        # flat because a tuple for each job would give the garbage collector work.
        self._fields: list[Any] = []
        self._trim_at = 128  # a length of `_fields`

    def add(self, row: Row) -> None:
        """Keep a row that ends no earlier than any before it."""
        fields = self._fields
        fields += row
        if len(fields) > self._trim_at:
            self._trim(row[1])

    def inherit(self, old: History, more: Iterable[Row], now: float) -> list[Row]:
        """Take the rows of `old`, and of `more`, that its rates still count, and return them."""
        reaches = [_reach(rate) for rate in old._rates]
        after_start = max((span for span, from_end in reaches if not from_end), default=-math.inf)
        after_end = max((span for span, from_end in reaches if from_end), default=-math.inf)
        known = chain(zip(*(old._fields[n::4] for n in range(4)), strict=True), more)
        rows = [row for row in known if row[0] + after_start > now or row[1] + after_end > now]
        self._store(rows)
        return rows

    def _store(self, rows: Iterable[Row]) -> None:
        in_order = sorted(rows, key=itemgetter(1))
        self._fields = list(chain.from_iterable(in_order))

    def _trim(self, now: float) -> None:
        """Drop the rows that no rate counts, and merge the rest if they are many."""
        fields, reaches = self._fields, [_reach(rate) for rate in self._rates]
        longest, _ = max(reaches, default=(0, False))
        del fields[: 4 * bisect_left(fields[1::4], now - longest)]
        if len(fields) > 4 * EXACT:
            self._store(self._merged(now, by_end=any(from_end for _, from_end in reaches)))
            self._trim_at = len(self._fields) + 8 * EXACT
        else:
            self._trim_at = 2 * len(fields) + 128

    def _merged(self, now: float, by_end: bool) -> Iterator[Row]:
        """Merge the rows that started close together, or those that ended close together."""
        starts, ends, counts, costs = columns = [self._fields[n::4] for n in range(4)]
        if not by_end and starts != sorted(starts):
            in_order = itemgetter(*sorted(range(len(starts)), key=starts.__getitem__))
            starts, ends, counts, costs = map(in_order, columns)
        times, first = ends if by_end else starts, 0
        while first < len(times):
            # Cut time into cells whose width is a power of two. A wider cell is then made of
            # whole narrower ones, so the error does not add up when a row is merged again.
            time = edge = times[first]
            if time < now:
                width = 2.0 ** math.floor(math.log2((now - time) * COARSENESS))
                edge = math.ceil(time / width) * width
            cell = slice(first, first := bisect_right(times, edge, first + 1))
            total: dict[str, float] = {}
            for cost in filter(None, costs[cell]):
                for unit in cost:
                    total[unit] = total.get(unit, 0) + cost[unit]
            yield max(starts[cell]), max(ends[cell]), sum(counts[cell]), total
