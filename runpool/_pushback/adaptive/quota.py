"""Paces calls by the quotas that a server's replies advertise, so that none need be refused.

To wait for `remaining` to reach 0 would be too late: the figure is as old as its call, and others
have been sent since. So what is left is estimated. Take the figure from the latest call to have
been answered, add the refill since, and subtract the mean cost of each call sent since. The next
call may go when that leaves enough for it, and a reserve in case those calls cost more than usual.

Nobody says what a call costs. It is learnt from how far `remaining` falls for each call of ours,
which also counts what other clients spend meanwhile.

A window is used at full speed and then waited out, and a bucket is followed as it refills. Missing
or nonsensical headers change nothing. A quota that is no longer named is forgotten a minute after
its reset, and none stops jobs for more than an hour at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import takewhile

from ..._base.replies.headers import Quota

RESERVE = 4  # standard deviations of the cost of the calls that are unaccounted for
MEMORY = 100  # calls, over which the cost is averaged
STALE = 60.0  # seconds after its reset, when a quota that no reply has named again is forgotten
LONGEST_WAIT = 3600.0
MOST_QUOTAS, MOST_UNANSWERED = 8, 5000  # these bound the memory
LARGEST = 1e15  # any larger figure is nonsense

Starts = dict[int, float]  # the time of each call by its number, the oldest first


class Quotas:
    """Those of one origin. The next call may start at `next_start`."""

    def __init__(self) -> None:
        self._gauges: dict[str, Gauge] = {}
        self.next_start = self.expires = -math.inf

    def __bool__(self) -> bool:
        return bool(self._gauges)

    def started(self, call: int, now: float) -> None:
        for gauge in self._gauges.values():
            gauge.started(call, now)
        self._publish(now)

    def taken_back(self, call: int, now: float) -> None:
        for gauge in self._gauges.values():
            gauge.refund(call)
        self._publish(now)

    def heard(
        self, call: int, quotas: list[Quota], now: float, in_flight: Callable[[], Starts]
    ) -> None:
        """A reply to `call` has named these quotas, each of which `is_usable`."""
        gauges, named = self._gauges, {each.name: each for each in quotas}
        for name, gauge in gauges.items():
            if name not in named:  # it is for some other kind of call
                gauge.refund(call)
        for name, quota in named.items():
            if name not in gauges and len(gauges) < MOST_QUOTAS:
                gauges[name] = Gauge(quota, in_flight())
            if name in gauges:
                gauges[name].heard(call, quota, now)
        self._publish(now)

    def explains(self, quotas: list[Quota]) -> bool:
        """Whether a refusal that names these shows one of ours with too little left for a call."""
        return any(
            each.name in self._gauges and (each.remaining or 0) < self._gauges[each.name].cost
            for each in quotas
        )

    def _publish(self, now: float) -> None:
        self.next_start = self.expires = -math.inf
        for name, gauge in list(self._gauges.items()):
            if gauge.expires <= now or len(gauge.since) > MOST_UNANSWERED:
                del self._gauges[name]
            else:
                opens_at = min(gauge.next_start(), gauge.expires, now + LONGEST_WAIT)
                self.next_start = max(self.next_start, opens_at)
                self.expires = max(self.expires, gauge.expires)


def is_usable(quota: Quota) -> bool:
    if quota.remaining is None or quota.reset is None:
        return False
    if quota.limit is None:
        return not quota.is_bucket and quota.remaining < LARGEST
    return max(quota.remaining, 1) <= quota.limit < LARGEST


class Gauge:
    """What is left of one quota. A bucket refills steadily, and a window all at once as it ends."""

    def __init__(self, quota: Quota, in_flight: Starts) -> None:
        self._is_bucket = quota.is_bucket
        self._counts_calls = quota.unit == "requests" and not quota.is_bucket
        self._size = self._rate = 0.0  # what it holds when full, and a bucket's refill a second
        self._period = 1.0  # a window's length: the longest reset so far
        self.cost, self._variance, self._calls = 1.0, 0.0, 0  # of one call, and from how many
        self.expires = -math.inf
        # The latest call to have been answered: when it was sent, and what its reply said.
        self._call, self._sent, self._remaining, self._reset_at = 0, 0.0, 0.0, -math.inf
        self.since = in_flight  # the calls sent since
        # The estimate, as of the latest of those.
        self._level, self._level_at, self._ends = 0.0, 0.0, -math.inf

    def next_start(self) -> float:
        # The next call's own cost is in doubt too, unless it is just one of a window's calls.
        cost, in_doubt = (1, 0) if self._counts_calls else (self.cost, 1)
        reserve = RESERVE * math.sqrt(self._variance * (len(self.since) + in_doubt))
        # To wait for a bucket to be full would waste its refill.
        short = min(cost + min(reserve, self._size / 2), self._size) - self._level
        if short <= 0:
            return -math.inf
        if not self._is_bucket:
            return self._ends
        return self._level_at + short / self._rate if self._rate else -math.inf

    def started(self, call: int, now: float) -> None:
        self.since[call] = now
        self._spend(now)

    def refund(self, call: int) -> None:
        if self.since.pop(call, None) is not None:
            self._estimate()

    def heard(self, call: int, quota: Quota, now: float) -> None:
        if call not in self.since and call != self._call:
            return  # a later call has been answered already
        remaining, reset, limit = quota.remaining or 0, quota.reset or 0, quota.limit or math.inf
        sent = self.since.get(call, self._sent)
        answered = list(takewhile(lambda each: each <= call, self.since))
        for each in answered:
            del self.since[each]
        if self._is_bucket:
            if reset and remaining < limit:
                self._rate = min((limit - remaining) / reset, LARGEST)
            if self._call:
                before = min(limit, self._remaining + self._rate * (sent - self._sent))
                self._learn(before - remaining, len(answered))
            self._size = limit
        else:
            if sent < self._reset_at and remaining <= self._remaining:  # it is the same window
                self._learn(self._remaining - remaining, len(answered))
            # Azure's limit is for a minute, though its window is shorter.
            self._size = min(max(self._size, remaining + 1), limit)
            self._period = max(self._period, reset)
        self._call, self._sent, self._remaining = call, sent, remaining
        self._reset_at = now + min(reset, LONGEST_WAIT)
        self.expires = self._reset_at + STALE
        self._estimate()

    def _learn(self, fall: float, calls: int) -> None:
        """`calls` is 0 for a further reply to the same job, which adds to that job's cost."""
        self._calls = total = max(min(self._calls + calls, MEMORY), calls, 1)
        error = fall - self.cost * calls
        self.cost = max(1, self.cost + error / total)
        self._variance += (error * error - self._variance * calls) / total

    def _estimate(self) -> None:
        self._level, self._level_at, self._ends = self._remaining, self._sent, self._reset_at
        for sent in self.since.values():
            self._spend(sent)

    def _spend(self, now: float) -> None:
        if self._is_bucket:
            self._level = min(self._size, self._level + self._rate * (now - self._level_at))
        elif now >= self._ends:
            self._level, self._ends = self._size, now + self._period
        self._level, self._level_at = self._level - self.cost, now
