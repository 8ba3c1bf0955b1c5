"""The limit that an `Adaptive` finds."""

from __future__ import annotations

import math

from .search import Search
from .throttle import Throttle

TRIP_MEMORY = 100
SHORTEST_TRIP = 0.001


class Tuner:
    """A call may start while fewer than `limit` are in flight, and not before `next_start`.

    Each call that `started` ends in just one of `succeeded`, `refused` and `dropped`.
    """

    __slots__ = (
        "_calls",
        "_low",
        "_proven",
        "_search",
        "_stride",
        "_successes",
        "_throttle",
        "_trip",
        "limit",
        "next_start",
    )

    def __init__(self, low: int, high: int) -> None:
        self._low, self._stride = low, high + 1
        self._search = Search(low, high)
        self._throttle: Throttle | None = None
        self._calls = self._successes = self._proven = 0
        self._trip = 1.0
        self.limit = self._search.limit
        self.next_start = -math.inf

    def started(self, now: float, in_flight: int) -> int:
        """Return the call's number. `in_flight` includes it."""
        self._calls = calls = self._calls + 1
        search = self._search
        if in_flight > search.peak:
            search.peak = in_flight
        if self._throttle:
            self._throttle.started(now, max(self._trip, SHORTEST_TRIP))
            self.next_start = self._throttle.next_start
        return calls * self._stride + min(in_flight, self._stride - 1)

    def succeeded(self, call: int, began: float, now: float) -> None:
        call, in_flight = divmod(call, self._stride)
        self._successes += 1
        self._trip += (now - began - self._trip) / min(
            self._successes, TRIP_MEMORY + 4 * self.limit
        )
        search = self._search
        if search.first <= call <= search.last:
            search.ended(now - began, self._calls)
        elif call > search.overdue:
            search.close(self._calls)
        if self._throttle:
            self._throttle.succeeded(
                call, in_flight, now, max(self._trip, SHORTEST_TRIP), search.limit
            )
        elif in_flight > self._proven:
            self._proven = in_flight
        self._publish()

    def refused(self, call: int, now: float, pause: float | None, timed_out: bool) -> bool:
        """The server is overloaded or down. `pause` is the time that it named, if any.

        Return whether that is put down to the limit having been too high, rather than to chance.
        """
        self.dropped(call)
        call, in_flight = divmod(call, self._stride)
        self._throttle = self._throttle or Throttle(self._successes, self._proven)
        ours = self._throttle.refused(
            call,
            in_flight,
            self._calls,
            now,
            pause,
            timed_out,
            max(self._trip, SHORTEST_TRIP),
            self._search.limit,
        )
        self._publish()
        return ours

    def dropped(self, call: int) -> None:
        """The call teaches nothing: it never ran, was cancelled, or failed for another reason."""
        if self._search.first <= call // self._stride <= self._search.last:
            self._search.ended(None, self._calls)
            self._publish()

    def outage_ended(self, now: float) -> None:
        """Its circuit has closed after one or more probes had failed."""
        if self._throttle:
            self._throttle.outage_ended(now)
            self._publish()

    def _publish(self) -> None:
        self.limit = self._search.limit
        if self._throttle:
            self.next_start = self._throttle.next_start
            if self._throttle.window < self.limit:
                self.limit = max(self._low, math.ceil(self._throttle.window))
