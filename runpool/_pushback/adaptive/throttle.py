"""The most that a server accepts, judged by what it refuses.

The answer is a *window*: how many calls may be in flight on average. It is a fraction, and starts
are paced at one window for each *latency*, the mean run time. A window of 0.1 is thus a rate, and
one number serves for a server that limits calls at once (a *cap*) and for one that limits calls a
second (a *quota*).

When refusals are more than chance (see `chance.py`), the window at that moment becomes the
*ceiling*, and the window is *cut* to a little below it. It climbs back, lingers at the ceiling and
then probes above it, ever faster, as TCP's CUBIC does. A server that accepts nothing at all is a
matter for the circuit: there is no second cut until a call made after the first has succeeded. Cuts
that turn out to have been needless are undone: see `descent.py`.
"""

from __future__ import annotations

from math import ceil, inf, sqrt

from .chance import Chance
from .descent import Descent

CUT = 0.85  # the share of the ceiling that is left after a cut
TIMEOUT_CUT = 0.5  # timeouts come late, and the server has wasted its work on them
LONGEST_GAP = 60.0  # seconds between starts, so that a lifted quota is noticed

# A server that names a time is believed without more proof, since each refusal stops everyone. But
# if it has done so this often below the ceiling, well after a cut, it may be doing so at random.
MOST_DOUBTS = 2

# A quota's burst hides overshoot for a while, so the window at the first refusal may be far too
# high. The ceiling is at most this times what the server has in fact accepted since the last cut,
ABOVE_ACCEPTED = 1.05
MOVED = 1.5  # unless the window has grown this much since, which makes that average old news.
LEAST_KEPT = 0.3  # of the window: the average is also low if there was simply little work
# A named pause is left out of that average, but for this many seconds: a short one is the time that
# a bucket takes to refill, and what it then accepts was earned meanwhile.
REFILL = 2.0
SAFE = 0.95  # below this share of the ceiling, refusals are not of our making

# The climb back to the ceiling takes at least this long by each measure, which bounds the cost of
# the refusals that end the next probe.
CLIMB_SUCCESSES = 28
CLIMB_SECONDS, CLIMB_LATENCIES = 4.0, 6  # for a burst to run out, and for news to arrive
CLIMB_PAUSES = 8  # of the length that the server named, since each probe will cost one more
HURRY = 8  # a first ceiling may be chance or a passing fault, so it is tested this much sooner
# One more climb later, the window is above the ceiling by this times its root. That is a larger
# share of a small window, so clients that share a server even out.
PROBE = 0.25
SMALL_PROBE = 0.13  # and by at most this share, which binds below a window of 9
STEEPEST = 1.02  # growth for each success: any faster, and it is far over before it can be told
RELEASE = 2  # a window this many times the search's limit holds nothing back, and is dropped

# Under a cap, starts may bunch to fill free places, and the count in flight is held tight. Under a
# quota it is the reverse: starts make up only for a late timer, and the count has room, of this
# times the root of the window, for calls that happen to be slow.
TIMER_SLACK = 0.005
ROOM = 0.5

# Two outages with the same number of successes before each, to within this share, are a quota for
# each minute or so. It is then spread over most of its period: to finish late would waste some.
# That saves the probes that look for its end. If the server says when that is, none are sent.
SAME_COUNT, EARLY = 0.03, 1.15
# With fewer successes than this between them, outages are a slow quota's or a run of bad items'.
FEWEST_SERVED = 5
# It takes about ten gaps to fail often enough for an outage. If a probe from elsewhere in the input
# then succeeds within BRIEF_GAPS, it was the items, not a quota that just happened to come due. The
# cuts that they drew are undone, to a pace of BRIEF_CALLS in the time that the outage lasted.
BRIEF_GAPS, BRIEF_CALLS = 5, 100


class Throttle:
    """Calls are known by their number, and `in_flight` is how many were in flight as one started.

    `latency` is the mean run time, and `allowed` is the search's limit.
    """

    def __init__(self, successes: int, proven: int) -> None:
        self._chance = Chance(successes)
        self._window = self._ceiling = self._bottom = inf
        self._descent = Descent()
        self._before_cut = 0.0  # the window, or the ceiling if it was probing above that
        self._safe_below = self._climb = 0.0
        self.next_start = self._cut_at = self._back_at = -inf
        self._paced_from = inf  # `next_start` but for the latest start, unless a refusal came since
        self.cut_call = 0  # the last call to start before the latest cut
        self._accepted = 0.0  # of the calls since: those that are not known to be lost
        self._since_cut = 0  # and the successes
        self._retry_served = False  # whether a retry has succeeded since, whenever it started
        # A cap never refuses a call with no more in flight than it has served before.
        self._proven = proven  # the largest such number
        self._inflated_call = 0  # calls up to this one may have counted a refused one as in flight
        self._could_be_cap = True  # no refusal since the latest cut has broken that rule
        self._capped = False  # it is taken for a cap: none broke it between the last two cuts
        self._doubts = 0  # named times that look random, less proofs of overshoot since
        self._served, self._served_before = successes, 0  # since the last outage, and before it

    def limit(self, allowed: int, weight: float) -> int:
        """`weight` is the slots that a heavy call takes. A quota's window is in calls."""
        window = self._window
        if window >= allowed:
            return allowed
        if not self._capped:
            window = weight * max(2, window + ROOM * sqrt(window))
        return min(allowed, ceil(window))

    def gap(self, latency: float) -> float:
        return latency / self._window

    def started(self, now: float, latency: float) -> None:
        self._accepted += 1
        if self._window < inf:
            slack = latency if self._capped and self._window > 1 else TIMER_SLACK
            # A circuit's probe starts before its time, and must not run up a debt.
            self._paced_from = max(min(self.next_start, now), now - slack)
            self.next_start = self._paced_from + latency / self._window

    def taken_back(self, call: int) -> None:
        """The call was never sent, so another may go in its place."""
        if call > self.cut_call:
            self._accepted = max(0, self._accepted - 1)
            self.next_start = min(self.next_start, self._paced_from)

    def succeeded(
        self, call: int, in_flight: int, now: float, allowed: int, is_retry: bool, checking: bool
    ) -> None:
        """`checking` says that the search has lowered `allowed` only for a moment."""
        self._served += 1
        self._retry_served |= is_retry
        self._descent.add(served=True)
        if call <= self.cut_call:
            return
        self._since_cut += 1
        self._chance.safe_successes += self._is_safe(allowed)
        if in_flight > self._proven and call > self._inflated_call:
            self._proven = in_flight
        if self._window < (allowed if checking else inf):  # else this was no test of the window
            self._grow(now, allowed)

    def dropped(self, call: int) -> None:
        if call > self.cut_call:
            self._accepted = max(0, self._accepted - 1)
            self._chance.dropped += 1

    def _is_safe(self, allowed: int) -> bool:
        return self._window < self._safe_below or self._window >= allowed

    def _grow(self, now: float, allowed: int) -> None:
        climbs = min(self._since_cut / CLIMB_SUCCESSES, max(0, now - self._cut_at) / self._climb)
        ceiling = self._ceiling
        if climbs < 1:
            self._window = ceiling - (ceiling - self._bottom) * (1 - climbs) ** 3
        else:
            probe = min(PROBE * sqrt(ceiling), SMALL_PROBE * ceiling) * (climbs - 1) ** 4
            self._window = min(ceiling + probe, self._window * STEEPEST)
            if climbs > 2 and self._window > RELEASE * allowed:
                self._window = inf

    def refused(
        self,
        call: int,
        in_flight: int,
        now: float,
        pause: float | None,
        timed_out: bool,
        *,
        latest_call: int,
        latency: float,
        allowed: int,
        usual: int,
        needs_proof: bool,
    ) -> None:
        """`usual` is what `allowed` would be without a check: an outage goes back to that."""
        self._inflated_call = latest_call
        self._descent.add(served=False)
        if call <= self.cut_call:  # the latest cut has answered it already
            self._refine_cap(in_flight)
            return
        self._accepted = max(0, self._accepted - 1)
        if timed_out or not 0 < self._proven < in_flight:  # a cap would have had room for it
            self._capped = self._could_be_cap = False
        level = min(self._window, allowed)
        is_silent = self.cut_call > 0 and not self._since_cut  # nothing is served since the cut
        if not self._is_believed(call, level, pause, self._is_safe(allowed) and not is_silent):
            return
        self._paced_from = inf
        if is_silent:  # wait for the calls in flight, which will tell overshoot from an outage
            self.next_start = max(self.next_start, now + latency)
            return
        if self.cut_call and needs_proof and not self._retry_served:
            return  # nothing shows that the last cut was needed
        if self._undo_if_futile(level, allowed, pause, now, latency):
            return
        self._climb = max(CLIMB_SECONDS, CLIMB_LATENCIES * latency, CLIMB_PAUSES * (pause or 0))
        if self._window >= allowed:
            self._climb /= HURRY
        self._before_cut = min(self._window, usual, self._ceiling)
        self._find_ceiling(level, in_flight, now, latency)
        self._cut(TIMEOUT_CUT if timed_out else CUT, now, latency)
        self.cut_call, self._cut_at = latest_call, now + max(0, (pause or 0) - REFILL)

    def _refine_cap(self, in_flight: int) -> None:
        """A call that was refused with fewer in flight shows more exactly where a cap is."""
        if self._capped and self._proven < in_flight < self._ceiling + 1:
            self._ceiling = in_flight - 1
            self._window = self._bottom = min(self._window, self._ceiling)

    def _is_believed(self, call: int, level: float, pause: float | None, is_safe: bool) -> bool:
        """Whether the refusal shows overshoot: it is more than chance, or it names a time."""
        if self._chance.rules_out(call, level, is_safe):
            self._doubts = max(0, self._doubts - 1)
            return True
        if pause is None or self._doubts >= MOST_DOUBTS:
            return False
        self._doubts += self._window < self._ceiling < inf and self._since_cut > CLIMB_SUCCESSES
        return True

    def _undo_if_futile(
        self, level: float, allowed: int, pause: float | None, now: float, latency: float
    ) -> bool:
        """Return whether the cuts so far have done no good, and have been undone."""
        has_climbed = level >= self._ceiling or self._window >= allowed
        if pause is not None or (has_climbed and self._descent.has_helped) or not self.cut_call:
            self._descent = Descent()  # this cut begins a new series
            return False
        descent = self._descent
        if not descent.is_futile(level, self._served_lately(now, latency)):
            return False
        self._chance.learn(descent.served, descent.refused)
        self._go_back_to(descent.best_window, now)
        return True

    def _cut(self, share: float, now: float, latency: float) -> None:
        self._window = self._bottom = max(self._ceiling * share, min(1, latency / LONGEST_GAP))
        self._ceiling = max(self._ceiling, self._bottom)
        self._accepted = self._since_cut = 0
        self._retry_served = False
        self._chance.fade()
        self.next_start = now + latency / self._window

    def _served_lately(self, now: float, latency: float) -> float:
        """As a window. One success is left out, since a quota may have had that saved up."""
        return (self._since_cut - 1) * latency / (now - self._cut_at) if now > self._cut_at else 0

    def _go_back_to(self, level: float, now: float) -> None:
        self._window = self._ceiling = self._bottom = level
        self._safe_below, self._descent = SAFE * level, Descent()
        self._accepted = self._since_cut = 0
        self._cut_at = self.next_start = now

    def _find_ceiling(self, level: float, in_flight: int, now: float, latency: float) -> None:
        self._capped, self._could_be_cap = self._could_be_cap, True
        if self._capped:
            accepted = level = min(level, in_flight - 1)
        else:
            self._proven = 0  # the server may have shrunk
            accepted = self._accepted * latency / (now - self._cut_at) if now > self._cut_at else 0
            if level < MOVED * self._ceiling < inf:
                level = max(level * LEAST_KEPT, min(level, ABOVE_ACCEPTED * accepted))
        self._ceiling, self._safe_below = level, min(accepted, SAFE * level)

    def outage_ended(self, now: float, lasted: float, latency: float, was_announced: bool) -> None:
        served, before, period = self._served, self._served_before, now - self._back_at
        self._served, self._served_before, self._back_at = 0, served, now
        self._descent = Descent()
        if served < FEWEST_SERVED and period < inf:
            if not self._retry_served and lasted < BRIEF_GAPS * self.gap(latency):
                self._go_back_to(latency * BRIEF_CALLS / max(lasted, 1), now)
            return
        if not self._since_cut and self._before_cut > self._window:  # the outage caused that cut
            self._window = self._bottom = self._before_cut
            self._ceiling = max(self._ceiling, self._window)
        if abs(served - before) < SAME_COUNT * served and 0 < period < inf and not was_announced:
            self._ceiling = min(self._ceiling, EARLY * served / period * latency)
            self._window = self._bottom = self._ceiling
            self._climb = period
        # The outage was no time spent climbing, nor a measure of what the server accepts.
        self._accepted, self._cut_at = 0, now
