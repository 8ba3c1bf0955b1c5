"""The limit that an `Adaptive` finds."""

from __future__ import annotations

import math


class Tuner:
    """A call may start while fewer than `limit` are in flight, and not before `next_start`.

    Each call that `started` ends in just one of `succeeded`, `refused` and `dropped`.
    """

    def __init__(self, low: int, high: int) -> None:
        self.limit = min(max(low, 4), high)
        self.next_start = -math.inf

    def started(self, now: float, in_flight: int) -> int:
        """Return the call's number. `in_flight` includes it."""
        return 0

    def succeeded(self, call: int, began: float, now: float) -> None: ...

    def refused(self, call: int, now: float, pause: float | None, timed_out: bool) -> bool:
        """The server is overloaded or down. `pause` is the time that it named, if any.

        Return whether that is put down to the limit having been too high, rather than to chance.
        """
        return False

    def dropped(self, call: int) -> None:
        """The call teaches nothing: it never ran, was cancelled, or failed for another reason."""

    def outage_ended(self, now: float) -> None:
        """Its circuit has closed after one or more probes had failed."""
