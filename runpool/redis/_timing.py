"""What replies tell a client about time: its lease, the link's delay and the limiter's clock.

The script reads its clock at some moment between a call's sending and its reply. To suppose that
it did so at the very moment of sending makes that clock seem as far ahead of ours as it can be.
That errs on the safe side: its deadlines come early.
"""

from __future__ import annotations

import math
from collections import deque

_SAMPLES = 4  # a stalled loop spoils one, so the best of a few is used
_LEAST_SLACK = 0.25
_ROUNDING = 1e-4  # the script's JSON has 14 digits


class Timing:
    def __init__(self, lease: float) -> None:
        self.lease_ends = -math.inf  # by our clock, at the earliest
        self.safe_until = -math.inf  # a tenth of the lease sooner, which leaves jobs time to stop
        self.round_trip = 0.0
        self._lease = lease
        self._round_trips: deque[float] = deque(maxlen=_SAMPLES)
        self._leads: deque[float] = deque(maxlen=_SAMPLES)  # the most that its clock is ahead
        self._lead = 0.0
        self._least_lead = 0.0  # by the latest reply
        self._lag = 0.0  # how late our loop has lately been to start a job

    def measure(self, sent_at: float, its_time: float, received_at: float) -> None:
        self.lease_ends, self.safe_until = sent_at + self._lease, sent_at + 0.9 * self._lease
        self._round_trips.append(received_at - sent_at)
        self._leads.append(its_time - sent_at + _ROUNDING)
        self._least_lead = its_time - received_at - _ROUNDING
        self.round_trip, self._lead = min(self._round_trips), min(self._leads)

    def forget_server(self) -> None:
        self._leads.clear()

    def to_our_clock(self, its: float) -> float:
        return its - self._lead

    def its_earliest(self, ours: float) -> float:
        """The least that the limiter's clock can say, when ours says this."""
        return ours + self._least_lead

    @property
    def slack(self) -> float:
        """How long a grant under a rate is to stay good for us."""
        return min(_LEAST_SLACK + 2 * self.round_trip + self._lag, max(self._lease, _LEAST_SLACK))

    def missed_by(self, seconds: float) -> None:
        """A grant went stale. A loop that is always that slow must still get to start its jobs."""
        self._lag = max(self._lag, 2 * (seconds + _LEAST_SLACK))

    def in_time(self) -> None:
        self._lag *= 0.9
