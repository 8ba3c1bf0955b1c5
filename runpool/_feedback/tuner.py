"""The limit that an `Adaptive` finds.

A server that is given too much either queues it or refuses it. `search.py` watches run times for a
queue, and `throttle.py` watches refusals. Each gives a limit, and the lower one holds. This file
numbers the calls, sorts them into rounds for the search, and makes a throttle at the first refusal,
so that a server that never refuses pays for none.

`low` bounds the limit and not the pace: a quota is kept to even if that leaves places empty.
"""

from __future__ import annotations

import math

from .innocence import BadItems
from .round import Round
from .search import FEWEST_CALLS, Search
from .throttle import Throttle

# The mean run time turns a window into a pace, so it must be steady. It is taken over this many
# calls and this many trips,
TRIP_CALLS, TRIPS = 100, 4
OUTLIER = 20  # no call counts as more than this many times the mean,
SHORTEST_TRIP = 0.001  # and none as less than this, so that instant calls can be paced too.
# While no retry is served, a run of bad items looks like a slow quota, and draws cut after cut.
DOUBTFUL_GAP = 2.0  # so these are the most seconds between starts, until it is known which it is
WEIGHT_CALLS = 10  # a heavy call is remembered for about this many
FIRST_TRIP = 1.0  # a guess, until a call has succeeded


class Tuner:
    """A call may start while fewer than `limit` are in flight, and not before `next_start`.

    Each call that `started` ends in just one of `succeeded`, `refused` and `dropped`.
    """

    __slots__ = (
        "_calls",
        "_failures",
        "_low",
        "_proven",
        "_round",
        "_search",
        "_stride",
        "_stuck",
        "_successes",
        "_throttle",
        "_trip",
        "_weight",
        "bad_items",
        "limit",
        "next_start",
    )

    def __init__(self, low: int, high: int) -> None:
        self._low, self._stride = low, high + 1
        self._search = search = Search(low, high)
        self._round = Round(1, FEWEST_CALLS, older=0)
        self._throttle: Throttle | None = None
        self._calls = self._successes = self._failures = 0
        self._proven = 0  # the most in flight at the start of a call that succeeded
        self._stuck = 0  # calls that had outlasted the last round when it ended
        self._trip, self._weight = FIRST_TRIP, 1.0
        self.bad_items = BadItems()  # its owner counts the first attempts that succeed
        self.limit = search.limit
        self.next_start = -math.inf

    def weigh(self, slots: int) -> None:
        """A call takes this much of the limit. A run of calls alike need not each be weighed."""
        self._weight = max(slots, self._weight + (slots - self._weight) / WEIGHT_CALLS)

    def started(self, now: float, in_flight: int) -> int:
        """Return the call's number. `in_flight` includes it."""
        self._calls = calls = self._calls + 1
        if in_flight >= self._stride:
            in_flight = self._stride - 1
        if in_flight > self._round.peak:
            self._round.peak = in_flight
        if self._throttle:
            self._throttle.started(now, self._trip)
            self.next_start = self._throttle.next_start
        # The number carries `in_flight` as its last digit, so that nothing is kept for each call.
        return calls * self._stride + in_flight

    def succeeded(self, call: int, began: float, now: float) -> None:
        call, crowd = divmod(call, self._stride)
        took, trip = now - began, self._trip
        self._successes = successes = self._successes + 1
        memory = TRIP_CALLS + TRIPS * self.limit
        counted = took if took > SHORTEST_TRIP else SHORTEST_TRIP
        if counted > OUTLIER * trip:
            counted = OUTLIER * trip
        self._trip += (counted - trip) / (successes if successes < memory else memory)
        self._ended(call, took)
        if self._throttle:
            self._throttle.succeeded(call, crowd, now, self._search.limit)
            self._publish()
        elif crowd > self._proven:
            self._proven = crowd

    def refused(self, call: int, now: float, pause: float | None, timed_out: bool) -> bool:
        """The server is overloaded or down. `pause` is the time that it named, if any.

        Return whether that is put down to the limit having been too high, rather than to chance.
        """
        call, crowd = divmod(call, self._stride)
        self._failures += 1
        self._ended(call, None)
        self._throttle = self._throttle or Throttle(self._successes, self._proven)
        ours = self._throttle.refused(
            call,
            crowd,
            now,
            pause,
            timed_out,
            latest_call=self._calls,
            trip=self._trip,
            allowed=self._search.limit,
        )
        self._publish()
        return ours

    def dropped(self, call: int, *, bad_item: bool = False) -> None:
        """The call teaches nothing: it never ran, was cancelled, or failed for another reason."""
        self._failures += 1
        self._ended(call // self._stride, None)
        if self._throttle and not bad_item:  # that was not refused, and its share of the pace stays
            self._throttle.dropped(call // self._stride)

    def retry_served(self, attempt: int) -> None:
        """A call that had failed has now succeeded, so it was not the item that was at fault."""
        self.bad_items.retry_served(attempt)
        if self._throttle:
            self._throttle.trust()

    def blames_item(self, now: float, *, is_retry: bool) -> bool:
        """A call has failed, and no time was named. If this says so, it is to be `dropped`."""
        blamed = self.bad_items.failed(is_retry=is_retry)
        if self._throttle and self.bad_items.retries_keep_failing:
            self._throttle.undo_cuts(now, math.inf if blamed else self._trip / DOUBTFUL_GAP)
            self._publish()
        return blamed

    def outage_ended(self, now: float) -> None:
        """Its circuit has closed after one or more probes had failed."""
        if self._throttle:
            self._throttle.outage_ended(now, self._trip)
            self._publish()

    def _ended(self, call: int, took: float | None) -> None:
        current = self._round
        if call < current.first:
            current.older -= 1
        elif current.add(took) if call <= current.last else call > current.overdue:
            self._search.learn(current)
            unstarted = max(0, current.last - self._calls)
            self._stuck = current.older + current.waiting - unstarted
            in_flight = self._calls - self._successes - self._failures
            self._round = Round(self._calls + 1, self._search.round_size(current.peak), in_flight)
            self._publish()

    def _publish(self) -> None:
        limit = self._search.limit
        if self._throttle:
            limit = self._throttle.limit(limit, self._weight)
            self.next_start = self._throttle.next_start
        # Calls that may never end must not fill every place, or nothing more would be learnt.
        self.limit = min(max(limit, self._low, self._stuck + 1), self._stride - 1)
