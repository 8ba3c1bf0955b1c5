"""When a server counts as down, and when to try it again. `Breaker` and `Adaptive` both use this.

A circuit is *closed* while calls may flow. A run of failures *opens* it, and then only one call at
a time is let through, as a *probe*. A success closes it again.

Giving up loses items, so it needs fresh evidence. If every probe of late is still running, the
server may only be slow, and the jobs wait on as they would without a circuit.

A map that is in front of the limiter, as with an HTTP transport, sends no new job while its own
wait here. If those are all bad items, every probe fails. Giving up on them lets the next come, and
for a short while, the *last look*, these are not refused until a probe sent after them has failed.
The first to come get a few probes, since the bad items may be scattered and not a run.
"""

from __future__ import annotations

import math

FIRST_GAP, LONGEST_GAP = 1.0, 10.0  # seconds from one probe to the next
# The gap is this share of the outage so far, so coming back late costs at most a tenth as much.
GAP_SHARE = 0.1
# If no probe has been tried for this long, the server may have been back for as long. Whoever
# comes next is given the whole of `give_up` again, rather than refused on old news.
STALE = 60.0
LONGEST_SILENCE = 3600.0  # how much later it gives up if no probe ends
LAST_LOOK = 0.2  # as a share of `give_up`
FIRST_LOOK = 4  # probes
PATIENCE = 60.0  # a probe that takes longer counts as failed, or one that hangs would be the last
# A server that names a time refuses all that is in flight, even when it is healthy. So that counts
# once, and only being refused again after the wait counts again. Three in a row open the circuit.
_NAMED_TIMES_TO_OPEN = 3


class Circuit:
    __slots__ = (
        "_before_probe",
        "_deadline",
        "_failures",
        "_give_up",
        "_late_failures",
        "_named_times",
        "_news_as_of",
        "_opened_at",
        "_probe_due",
        "_to_open",
        "down_since",
        "failed_at",
        "is_open",
        "next_probe",
        "probe",
        "probes_failed",
    )

    def __init__(self, failures: int, give_up: float) -> None:
        self._to_open, self._give_up = failures, give_up
        self._opened_at = self._before_probe = self._probe_due = -math.inf
        self.down_since = -math.inf  # as `_opened_at`, but `freshen` leaves it alone
        # When it opened or, if later, when the newest of the calls that have failed was sent
        self._news_as_of = -math.inf
        self.succeeded()

    def succeeded(self) -> None:
        self.is_open = False
        self.probe: object = None  # the call that is trying the server
        self.probes_failed = self._failures = self._named_times = 0
        self._late_failures = 0  # of probes that were sent after the deadline
        self.failed_at = -math.inf  # the latest failure, if no success has followed it
        self.next_probe, self._deadline = -math.inf, math.inf

    @property
    def allows_at(self) -> float:
        """When the next call may start."""
        return self.next_probe if self.probe is None else max(self.next_probe, self._probe_due)

    @property
    def gives_up_at(self) -> float:
        is_fresh = self._news_as_of >= self._deadline - STALE
        return self._deadline if is_fresh else self._deadline + LONGEST_SILENCE

    @property
    def last_look_ends(self) -> float:
        return self._deadline + LAST_LOOK * self._give_up

    def owes_a_look(self, came_at: float, now: float) -> bool:
        """Whether the last look spares a call that came then."""
        among_first = came_at >= self._deadline and self._late_failures < FIRST_LOOK
        return (among_first or self._news_as_of <= came_at) and now < self.last_look_ends

    def is_old_news(self, call: object, began: float | None) -> bool:
        """Whether it is open, and `call` was sent before that."""
        return (
            self.is_open and call is not self.probe and (began is None or began <= self._opened_at)
        )

    def freshen(self, now: float) -> None:
        """A new call has come."""
        if self.is_open and now > max(self.allows_at, self.failed_at) + STALE:
            self._opened_at = self._news_as_of = self.next_probe = now
            self._deadline, self._late_failures = now + self._give_up, 0

    def started(self, call: object, now: float, in_doubt: int) -> None:
        """If it is open, `call` is the probe until `ended` or `undo`.

        `in_doubt` counts the other jobs that have failed, and have not been probes. All but one
        may be bad items, so the probes come often enough to try each before giving up.
        """
        if self.is_open:
            gap = min((now - self._opened_at) * GAP_SHARE, LONGEST_GAP)
            if in_doubt and now < self._deadline:
                gap = min(gap, (self._deadline - now) / (in_doubt + 1))
            gap = max(gap, FIRST_GAP)
            if abs(now - self._deadline) < LAST_LOOK * self._give_up:
                gap = FIRST_GAP  # any job that waits may be the one good item, and has a last turn
            self.probes_failed += self.probe is not None
            self._probe_due = now + PATIENCE
            self.probe, self._before_probe, self.next_probe = call, self.next_probe, now + gap

    def undo(self, call: object) -> None:
        """`call` never ran after all."""
        if call is self.probe:
            self.probe, self.next_probe = None, self._before_probe

    def ended(self, call: object, began: float, now: float) -> None:
        """`call` ran, and did not succeed."""
        self._news_as_of = max(self._news_as_of, began)
        if call is self.probe:
            self.probe = None
        if now >= self.gives_up_at:  # or slow probes would leave no moment at which to refuse
            self.next_probe = max(self.next_probe, now + FIRST_GAP)

    def failed(
        self, call: object, began: float, now: float, pause: float | None, *, opens: bool
    ) -> None:
        """`call` found the server down. `pause` is the time that it named, if it named one.

        `opens` says that there is evidence enough, whatever has been counted here.
        """
        self.probes_failed += call is self.probe
        self._late_failures += began >= self._deadline
        self.ended(call, began, now)
        if self.is_open and pause:
            self.next_probe = max(self.next_probe, now + pause)
        if pause is None:
            self._failures += 1
        elif began >= self.failed_at:
            self._named_times += 1
        self.failed_at = now
        enough = self._failures >= self._to_open or self._named_times >= _NAMED_TIMES_TO_OPEN
        if (enough or opens) and not self.is_open:
            self.is_open, self._opened_at, self._news_as_of = True, now, now
            self.down_since = now
            self.next_probe = now + max(FIRST_GAP, pause or 0)
            self._deadline = now + (pause or 0) + self._give_up
