"""A sample of run times: the unit of evidence for the search in `search.py`.

A round is the next so many calls to *start*. The next to finish would be the quick ones, and would
make any server look faster than it is. Run times are averaged as logarithms, so that a few very
slow calls, which say nothing of a queue, do not drown the rest.
"""

from __future__ import annotations

from math import exp, log
from typing import NamedTuple

# Anything quicker counts as this quick. Below it, a run time is mostly the wait for our own event
# loop, which grows with every job that is added, and there is no server to spare.
INSTANT = 0.002
# A round does not wait for its slowest calls: neither for this share of them, nor for any that is
# still running when a call from this many rounds later has come back.
STRAGGLERS = 0.05
OVERDUE = 4


class Sample(NamedTuple):
    """What a round has measured."""

    run_time: float  # the typical one
    noise: float  # the variance of the logarithm of a run time
    calls: int


class Round:
    """The calls numbered `first` to `last`. Its owner keeps `peak` and `older` up to date."""

    def __init__(self, first: int, size: int, older: int) -> None:
        self.first, self.last, self.overdue = first, first + size - 1, first + OVERDUE * size
        self.waiting = size  # its calls that have not ended, whether or not they have started
        self.older = older  # calls from before it that are still in flight
        self.peak = 0  # the most in flight since it began
        self._enough = int(size * STRAGGLERS)
        self._timed = 0
        self._sum = self._squares = self._longest = 0.0

    def add(self, seconds: float | None) -> bool:
        """One of its calls has ended, with None if it failed. Return whether the round is over."""
        if seconds is not None:
            self._timed += 1
            if seconds > INSTANT:
                value = log(seconds / INSTANT)
                self._sum += value
                self._squares += value * value
                if value > self._longest:
                    self._longest = value
        self.waiting -= 1
        return self.waiting <= self._enough

    def result(self) -> Sample | None:
        """None if too few succeeded. A call still running counts as the slowest that ended."""
        if self._timed < 2:
            return None
        count = self._timed + self.waiting
        mean = (self._sum + self.waiting * self._longest) / count
        squares = (self._squares + self.waiting * self._longest**2) / count
        noise = max(0, squares - mean * mean) * count / (count - 1)
        return Sample(INSTANT * exp(mean), noise, count)
