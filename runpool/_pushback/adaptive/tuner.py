"""The limit that an `Adaptive` finds.

A server that is given too much either queues it or refuses it. `search.py` watches run times for a
queue, and `throttle.py` watches refusals. Each gives a limit, and the lower one holds. This file
numbers the calls, and sorts them into rounds for the search.

`low` bounds the limit and not the pace: a quota is kept to even if that leaves places empty.

Calls quicker than 2 ms are never taken for a queue, and run times alone never take the limit below
2. Bad items, and failures that go on at any pace, lower it little: cuts that do not help are
undone. `weight` and `buffer` go by `max`, and a job that is heavier than the present limit runs
alone.
"""

from __future__ import annotations

import math

from .round import Round
from .search import FEWEST_CALLS, LimitSearch
from .throttle import Throttle

# The mean run time turns a window into a pace, so it must be steady. It is taken over this many
# calls and this many times the limit,
LATENCY_CALLS, LATENCY_ROUNDS = 100, 4
OUTLIER = 5  # no call counts as more than this many times the mean,
SHORTEST_LATENCY = 0.001  # and none as less than this, so that instant calls can be paced too.
WEIGHT_CALLS = 10  # a heavy call is remembered for about this many
FIRST_LATENCY = 1.0  # a guess, until a call has succeeded


class Tuner:
    """A call may start while fewer than `limit` are in flight, and not before `next_start`.

    Each call that `started` ends in just one of `succeeded`, `refused`, `dropped` and `taken_back`.
    """

    def __init__(self, low: int, high: int) -> None:
        self._low, self._stride = low, high + 1
        self._search = search = LimitSearch(low, high)
        self._round = Round(1, FEWEST_CALLS, older=0)
        self._throttle: Throttle | None = None
        self._calls = self._successes = self._failures = self._unsent = 0
        self._proven = 0  # the most in flight at the start of a call that succeeded
        self._stuck = 0  # calls that had outlasted the last round when it ended
        self.mean_latency, self._weight = FIRST_LATENCY, 1.0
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
            self._throttle.started(now, self.mean_latency)
            self.next_start = self._throttle.next_start
        # The number carries `in_flight` as its last digit, so that nothing is kept for each call.
        return calls * self._stride + in_flight

    def succeeded(self, call: int, began: float, now: float, is_retry: bool = False) -> None:
        call, in_flight = divmod(call, self._stride)
        took, mean = now - began, self.mean_latency
        self._successes = successes = self._successes + 1
        memory = LATENCY_CALLS + LATENCY_ROUNDS * self.limit
        counted = took if took > SHORTEST_LATENCY else SHORTEST_LATENCY
        if counted > OUTLIER * mean:
            counted = OUTLIER * mean
        self.mean_latency += (counted - mean) / (successes if successes < memory else memory)
        self._ended(call, took)
        if self._throttle:
            search = self._search
            self._throttle.succeeded(
                call, in_flight, now, search.limit, is_retry, search.is_checking
            )
            self._publish()
        elif in_flight > self._proven:
            self._proven = in_flight

    def refused(
        self, call: int, now: float, pause: float | None, timed_out: bool, needs_proof: bool = False
    ) -> None:
        """The server is overloaded or down, or the item is bad. `pause` is any time that it named.

        With `needs_proof`, it leads to no cut unless a retry has succeeded since the last.
        """
        self._lose(call)
        self._throttle = self._throttle or Throttle(self._successes, self._proven)
        self._throttle.refused(
            *divmod(call, self._stride),
            now,
            pause,
            timed_out,
            latest_call=self._calls,
            latency=self.mean_latency,
            allowed=self._search.limit,
            usual=self._search.usual_limit,
            needs_proof=needs_proof,
        )
        self._publish()

    def dropped(self, call: int) -> None:
        """The call teaches nothing: it was cancelled, or failed for another reason."""
        self._lose(call)
        if self._throttle:
            self._throttle.dropped(call // self._stride)

    def taken_back(self, call: int) -> None:
        """The call was never sent, and its place in the pace is free again."""
        self._unsent += 1
        self._ended(call // self._stride, None)
        if self._throttle:
            self._throttle.taken_back(call // self._stride)
            self.next_start = self._throttle.next_start

    @property
    def has_cut(self) -> bool:
        return self._throttle is not None and self._throttle.cut_call > 0

    @property
    def gap(self) -> float:
        """Seconds from one start to the next, or 0 if they are not paced."""
        return self._throttle.gap(self.mean_latency) if self._throttle else 0

    def is_a_hang(self, seconds: float) -> bool:
        """Whether a call that timed out after this long is unlike most, which succeed quickly."""
        return seconds > OUTLIER * self.mean_latency and self._successes > self._failures

    def _lose(self, call: int) -> None:
        self._failures += 1
        self._ended(call // self._stride, None)

    def outage_ended(self, now: float, lasted: float, was_announced: bool = False) -> None:
        """Its circuit has closed after one or more probes. It `was_announced` if the server named a
        wait, and served the first probe after that."""
        if self._throttle:
            self._throttle.outage_ended(now, lasted, self.mean_latency, was_announced)
            self._publish()

    def _ended(self, call: int, took: float | None) -> None:
        current = self._round
        if call < current.first:
            current.older -= 1
        elif current.add(took) if call <= current.last else call > current.overdue:
            self._search.learn(current)
            unstarted = max(0, current.last - self._calls)
            self._stuck = current.older + current.waiting - unstarted
            in_flight = self._calls - self._successes - self._failures - self._unsent
            self._round = Round(self._calls + 1, self._search.round_size(current.peak), in_flight)
            self._publish()

    def _publish(self) -> None:
        limit = self._search.limit
        if self._throttle:
            limit = self._throttle.limit(limit, self._weight)
            self.next_start = self._throttle.next_start
        # Calls that may never end must not fill every place, or nothing more would be learnt.
        self.limit = min(max(limit, self._low, self._stuck + 1), self._stride - 1)
