"""The most calls in flight that do not queue at the server, judged by their run times."""

from __future__ import annotations

import math

FIRST_LIMIT = 4
INSTANT = 0.002
FEWEST, MOST, MOST_TRIPS = 8, 200, 10
STRAGGLERS = 0.05
PATIENCE = 4
PRECISION = 0.05
CALM, QUEUED, SWAMPED = 1.05, 1.2, 1.6
SMALLEST_STEP = 0.05
HEADROOM = 0.5
SHRUNK = 0.7
CHECK_EVERY = 60
OURS = 0.93
DOUBT = 0.0
ALL_QUEUE = 0.6
KEEP = 1.2


class Search:
    __slots__ = (
        "_base",
        "_base_samples",
        "_before",
        "_count",
        "_high",
        "_highest",
        "_level",
        "_longest",
        "_low",
        "_rounds",
        "_size",
        "_spread",
        "_squares",
        "_step",
        "_sum",
        "_waiting",
        "first",
        "last",
        "limit",
        "overdue",
        "peak",
    )

    def __init__(self, low: int, high: int) -> None:
        self._low, self._high = low, high
        self._level: float = FIRST_LIMIT
        self._step = 1.0
        self._base, self._base_samples = math.inf, 1
        self._spread = self._highest = 0.0
        self._rounds = CHECK_EVERY // 3
        self._before: tuple[float, float, float] | None = None
        self.peak = 0
        self._begin(0)

    def _begin(self, calls: int) -> None:
        self._level = min(max(self._level, self._low), self._high)
        self.limit = round(self._level)
        busy = min(self.limit, 2 * self.peak)
        wanted = self._spread / max(PRECISION, self._step / 4) ** 2
        size = max(FEWEST, busy, round(min(wanted, MOST, MOST_TRIPS * busy)))
        self.first, self.last, self.overdue = calls + 1, calls + size, calls + PATIENCE * size
        self._waiting = self._size = size
        self._count = self.peak = 0
        self._sum = self._squares = self._longest = 0.0

    def ended(self, took: float | None, calls: int) -> None:
        self._waiting -= 1
        if took is not None:
            self._count += 1
            self._sum += took
            self._squares += took * took
            if took > self._longest:
                self._longest = took
        if self._waiting <= self._size * STRAGGLERS:
            self.close(calls)

    def close(self, calls: int) -> None:
        if self._count >= 2:
            count = self._count + self._waiting
            mean = (self._sum + self._waiting * self._longest) / count
            squares = (self._squares + self._waiting * self._longest**2) / count
            variance = max(0, squares - mean * mean) * count / (count - 1)
            mean = max(mean, INSTANT)
            spread = variance / mean**2
            self._spread += (spread - self._spread) / (3 if spread < self._spread else 1.5)
            self._decide(mean, count, math.sqrt(max(spread, self._spread) / count))
        self._begin(calls)

    def _upper(self, mean: float, count: int) -> float:
        return mean * math.exp(2 * math.sqrt(self._spread / count))

    def _decide(self, mean: float, count: int, error: float) -> None:
        if self._upper(mean, count) < self._upper(self._base, self._base_samples):
            self._base, self._base_samples = mean, count
        load = mean * (1 - error) / self._upper(self._base, self._base_samples)
        level, full = self._level, self.peak >= self.limit
        used = min(level, self.peak)
        self._highest = max(self._highest, level)
        self._rounds -= 1
        if self._before:
            (old_mean, old_level, old_step), self._before = self._before, None
            change, self._highest = mean / old_mean, 0
            if change > OURS - DOUBT * error:
                self._base, self._base_samples = min(mean, old_mean), count
                self._level, self._step = old_level, old_step
            elif level <= self._low:
                self._base, self._base_samples = mean, count
            elif change < ALL_QUEUE or load > QUEUED:
                self._before, self._level = (mean, level, old_step / 2), level / 2
            else:
                self._level = old_level * min(1, KEEP * change)
        elif (
            load > (QUEUED + 2 * error if self._step >= 1 else SWAMPED)
            or level < SHRUNK * self._highest
            or (self._rounds <= 0 and full)
        ):
            self._before, self._level = (mean, level, self._step), used / 2
            self._step, self._rounds = SMALLEST_STEP, CHECK_EVERY
        elif load < CALM or self._step >= 1:
            if self.peak > level / 2:
                self._level += max(level * self._step, HEADROOM * math.sqrt(level))
                self._step = min(1, 2 * self._step)
        else:
            self._step = SMALLEST_STEP
            self._level = level * CALM / load + HEADROOM * math.sqrt(level)
