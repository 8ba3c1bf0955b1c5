"""The limit that an `Adaptive` finds.

A server that is given too much either queues it or refuses it. `search.py` watches run times for a
queue, and `throttle.py` watches refusals. Each gives a limit, and the lower one holds. This file
numbers the calls, sorts them into rounds for the search, and asks `blame.py` which failures are
refusals. Nothing is made for refusals until the first, so a server that has none pays nothing.

`low` bounds the limit and not the pace: a quota is kept to even if that leaves places empty.
"""

from __future__ import annotations

import math

from .blame import Blame, is_too_soon
from .round import Round
from .search import FEWEST_CALLS, Search
from .throttle import Throttle

# The mean run time turns a window into a pace, so it must be steady. It is taken over this many
# calls and this many trips,
TRIP_CALLS, TRIPS = 100, 4
OUTLIER = 20  # no call counts as more than this many times the mean,
SHORTEST_TRIP = 0.001  # and none as less than this, so that instant calls can be paced too.
WEIGHT_CALLS = 10  # a heavy call is remembered for about this many
FIRST_CALLS = 30
FIRST_TRIP = 1.0  # a guess, until a call has succeeded


class Tuner:
    """A call may start while fewer than `limit` are in flight, and not before `next_start`.

    Each call that `started` ends in just one of `succeeded`, `refused`, `failed` and `dropped`.
    """

    __slots__ = (
        "_blame",
        "_calls",
        "_failures",
        "_has_overshot",
        "_low",
        "_proven",
        "_round",
        "_search",
        "_stride",
        "_stuck",
        "_successes",
        "_throttle",
        "_weight",
        "limit",
        "next_start",
        "trip",
    )

    def __init__(self, low: int, high: int) -> None:
        self._low, self._stride = low, high + 1
        self._search = search = Search(low, high)
        self._round = Round(1, FEWEST_CALLS, older=0)
        self._throttle: Throttle | None = None
        self._calls = self._successes = self._failures = 0
        self._proven = 0  # the most in flight at the start of a call that succeeded
        self._stuck = 0  # calls that had outlasted the last round when it ended
        self.trip, self._weight = FIRST_TRIP, 1.0
        self._blame: Blame | None = None
        self._has_overshot = False  # whether failures were ever put down to too high a limit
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
            self._throttle.started(now, self.trip)
            self.next_start = self._throttle.next_start
        # The number carries `in_flight` as its last digit, so that nothing is kept for each call.
        return calls * self._stride + in_flight

    def succeeded(
        self, call: int, began: float, now: float, job: int = 0, attempt: int = 1
    ) -> None:
        call, crowd = divmod(call, self._stride)
        took, trip = now - began, self.trip
        self._successes = successes = self._successes + 1
        memory = TRIP_CALLS + TRIPS * self.limit
        counted = took if took > SHORTEST_TRIP else SHORTEST_TRIP
        if counted > OUTLIER * trip:
            counted = OUTLIER * trip
        self.trip += (counted - trip) / (successes if successes < memory else memory)
        self._ended(call, took)
        if self._throttle:
            if self._blame:
                self._blame.succeeded(job, attempt, began, now)
            search = self._search
            self._throttle.succeeded(call, crowd, now, search.limit, attempt, search.is_checking)
            self._publish()
        elif crowd > self._proven:
            self._proven = crowd

    def refused(self, call: int, now: float, pause: float | None, timed_out: bool) -> bool:
        """The server is overloaded or down. `pause` is the time that it named, if any.

        Return whether that is put down to the limit having been too high, rather than to chance.
        """
        self._lose(call)
        return self._tell_throttle(call, now, pause, timed_out)

    def failed(self, call: int, now: float, timed_out: bool, job: int, attempt: int) -> bool:
        """It was refused or is a bad item, and its job may be retried.

        Return whether it has counted. If not, it does so when its job is `acquitted`.
        """
        self._lose(call)
        blame = self._blame = self._blame or Blame(self._successes)
        if counts := blame.failed(job, attempt, now):
            needed = blame.acquittals_needed
            self._tell_throttle(call, now, None, timed_out, acquittals_needed=needed)
        else:
            self._made_throttle().dropped(call // self._stride, blame.share_refused)
        return counts

    def acquitted(self, call: int, now: float, timed_out: bool) -> None:
        """A job has succeeded, and this is the latest of its failures that did not count."""
        assert self._blame is not None
        self._tell_throttle(call, now, None, timed_out, certain=self._blame.is_swamped)

    def dropped(self, call: int) -> None:
        """The call teaches nothing: it never ran, was cancelled, or failed for another reason."""
        self._lose(call)
        if self._throttle:
            self._throttle.dropped(call // self._stride)

    def excuses(self, failed_at: list[float]) -> bool:
        """Whether the server may be why a job has `failed` at these times."""
        blame = self._blame
        if blame is None or self._calls == len(failed_at):  # no other job, and so no load
            return False
        if self._has_overshot or blame.has_acquitted or blame.in_doubt:
            return blame.could_be_luck(failed_at, self.trip)
        # It is all that fails. That says much, unless the search has only just begun.
        return self._calls < FIRST_CALLS and is_too_soon(failed_at, self.trip)

    @property
    def gap(self) -> float:
        """Seconds from one start to the next, or 0 if they are not paced."""
        return self._throttle.gap(self.trip) if self._throttle else 0

    def _lose(self, call: int) -> None:
        self._failures += 1
        self._ended(call // self._stride, None)

    def _made_throttle(self) -> Throttle:
        self._throttle = self._throttle or Throttle(self._successes, self._proven)
        return self._throttle

    def _tell_throttle(
        self,
        call: int,
        now: float,
        pause: float | None,
        timed_out: bool,
        *,
        acquittals_needed: int = 0,
        certain: bool = False,
    ) -> bool:
        ours = self._made_throttle().refused(
            *divmod(call, self._stride),
            now,
            pause,
            timed_out,
            latest_call=self._calls,
            trip=self.trip,
            allowed=self._search.limit,
            usual=self._search.usual_limit,
            acquittals_needed=acquittals_needed,
            certain=certain,
        )
        self._has_overshot |= ours
        self._publish()
        return ours

    def outage_ended(self, now: float, lasted: float) -> None:
        """Its circuit has closed after one or more probes had failed."""
        if self._throttle:
            in_doubt = self._blame is not None and self._blame.in_doubt
            self._throttle.outage_ended(now, lasted, self.trip, in_doubt=in_doubt)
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
