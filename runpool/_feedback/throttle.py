"""The most that a server accepts, judged by what it refuses.

The answer is a *window*: how many calls may be in flight on average. It is a fraction, and starts
are paced at one window for each *trip*, the mean run time. A window of 0.1 is thus a rate, and one
number serves for a server that limits calls at once (a *cap*) and for one that limits calls a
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
CLIMB_SECONDS, CLIMB_TRIPS = 4.0, 6  # long enough for a burst to run out, and for news to arrive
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
SAME_COUNT, EARLY = 0.03, 1.15
# With fewer successes than this between them, outages are a slow quota's or a run of bad items'.
FEWEST_SERVED = 5
# It takes about ten gaps to fail often enough for an outage. If a probe from elsewhere in the input
# then succeeds within BRIEF_GAPS, it was the items, not a quota that just happened to come due. The
# cuts that they drew are undone, to a pace of BRIEF_CALLS in the time that the outage lasted.
BRIEF_GAPS, BRIEF_CALLS = 5, 100


class Throttle:
    """Calls are known by their number, and `crowd` is how many were in flight as one started.

    `trip` is the mean run time, and `allowed` is the search's limit.
    """

    __slots__ = (
        "_accepted",
        "_acquittals",
        "_acquitted_at",
        "_back_at",
        "_before_cut",
        "_bottom",
        "_capped",
        "_ceiling",
        "_chance",
        "_climb",
        "_could_be_cap",
        "_cut_at",
        "_cut_call",
        "_descent",
        "_doubts",
        "_inflated_call",
        "_proven",
        "_safe_below",
        "_served",
        "_served_before",
        "_since_cut",
        "_window",
        "next_start",
    )

    def __init__(self, successes: int, proven: int) -> None:
        self._chance = Chance(successes)
        self._window = self._ceiling = self._bottom = inf
        self._descent = Descent()
        self._before_cut = 0.0  # the window, or the ceiling if it was probing above that
        self._safe_below = self._climb = 0.0
        self.next_start = self._cut_at = self._back_at = self._acquitted_at = -inf
        self._cut_call = 0  # the last call to start before the latest cut
        self._accepted = 0.0  # of the calls since: those that are not known to be lost
        self._since_cut = 0  # and the successes
        self._acquittals = 0  # retries that have succeeded since, whenever they started
        # A cap never refuses a call in a crowd no larger than one that it has served.
        self._proven = proven  # the largest such crowd
        self._inflated_call = 0  # calls up to this one may have had a refused call in their crowd
        self._could_be_cap = True  # no refusal since the latest cut has broken that rule
        self._capped = False  # nor did any in the climb before it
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

    def gap(self, trip: float) -> float:
        return trip / self._window

    def started(self, now: float, trip: float) -> None:
        self._accepted += 1
        if self._window < inf:
            slack = trip if self._capped and self._window > 1 else TIMER_SLACK
            # A circuit's probe starts before its time, and must not run up a debt.
            self.next_start = max(min(self.next_start, now), now - slack) + trip / self._window

    def succeeded(
        self, call: int, crowd: int, now: float, allowed: int, attempt: int, checking: bool
    ) -> None:
        """`checking` says that the search has lowered `allowed` only for a moment."""
        self._served += 1
        if attempt > 1:
            self._acquittals, self._acquitted_at = self._acquittals + 1, now
        if call <= self._cut_call:
            return
        self._since_cut += 1
        self._descent.add(served=True)
        self._chance.safe_successes += self._is_safe(allowed)
        if crowd > self._proven and call > self._inflated_call:
            self._proven = crowd
        if self._window < (allowed if checking else inf):  # else this was no test of the window
            self._grow(now, allowed)

    def dropped(self, call: int, lost: float = 1) -> None:
        """It may have been refused for all that we know, so `lost` of it is not accepted."""
        if call > self._cut_call:
            self._accepted = max(0, self._accepted - lost)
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
        crowd: int,
        now: float,
        pause: float | None,
        timed_out: bool,
        *,
        latest_call: int,
        trip: float,
        allowed: int,
        usual: int,
        acquittals_needed: int,
        certain: bool,
    ) -> bool:
        """Return whether it is put down to overshoot.

        `usual` is what `allowed` would be without a check: an outage goes back to that.
        A cut needs so many acquittals since the last. `certain` says that this is no chance.
        """
        self._inflated_call = latest_call
        if call <= self._cut_call:  # already answered, but it may show more exactly where a cap is
            if self._capped and self._proven < crowd < self._ceiling + 1:
                self._ceiling = crowd - 1
                self._window = self._bottom = min(self._window, self._ceiling)
            return True
        self._accepted = max(0, self._accepted - 1)
        self._descent.add(served=False)
        if timed_out or not 0 < self._proven < crowd:
            self._capped = self._could_be_cap = False
        level = min(self._window, allowed)
        silent = self._cut_call > 0 and not self._since_cut
        safe = self._is_safe(allowed) and not silent
        if self._chance.rules_out(call, level, safe) or certain:
            self._doubts = max(0, self._doubts - 1)
        elif pause is not None and self._doubts < MOST_DOUBTS:
            self._doubts += self._window < self._ceiling < inf and self._since_cut > CLIMB_SUCCESSES
        else:
            return self._ceiling < self._window < allowed  # a probe is expected to be refused
        if silent:  # wait for the calls in flight, which will tell overshoot from an outage
            self.next_start = max(self.next_start, now + trip)
            return crowd > 1  # a call that keeps failing all alone may be a bad item
        if self._cut_call and self._acquittals < acquittals_needed:
            return False  # nothing shows that the last cut was needed
        climbed = level >= self._ceiling or self._window >= allowed
        if pause is not None or (climbed and self._descent.has_helped) or not self._cut_call:
            self._descent = Descent()
        elif (descent := self._descent).is_futile(level, self._served_lately(now, trip)):
            self._chance.learn(descent.served, descent.refused)
            self._go_back_to(descent.best_window, now)
            return False
        self._climb = max(CLIMB_SECONDS, CLIMB_TRIPS * trip, CLIMB_PAUSES * (pause or 0))
        if self._window >= allowed:
            self._climb /= HURRY
        self._before_cut = min(self._window, usual, self._ceiling)
        self._find_ceiling(level, crowd, now, trip)
        left = self._ceiling * (TIMEOUT_CUT if timed_out else CUT)
        self._window = self._bottom = max(left, min(1, trip / LONGEST_GAP))
        self._ceiling = max(self._ceiling, self._bottom)
        self._cut_call, self._cut_at = latest_call, now + max(0, (pause or 0) - REFILL)
        self._accepted = self._since_cut = 0
        self._acquittals = 0
        self._chance.fade()
        self.next_start = now + trip / self._window
        return True

    def _served_lately(self, now: float, trip: float) -> float:
        """As a window. One success is left out, since a quota may have had that saved up."""
        return (self._since_cut - 1) * trip / (now - self._cut_at) if now > self._cut_at else 0

    def _go_back_to(self, level: float, now: float) -> None:
        self._window = self._ceiling = self._bottom = level
        self._safe_below, self._descent = SAFE * level, Descent()
        self._accepted = self._since_cut = 0
        self._cut_at = self.next_start = now

    def _find_ceiling(self, level: float, crowd: int, now: float, trip: float) -> None:
        self._capped, self._could_be_cap = self._could_be_cap, True
        if self._capped:
            accepted = level = min(level, crowd - 1)
        else:
            self._proven = 0  # the server may have shrunk
            accepted = self._accepted * trip / (now - self._cut_at) if now > self._cut_at else 0
            if level < MOVED * self._ceiling < inf:
                level = max(level * LEAST_KEPT, min(level, ABOVE_ACCEPTED * accepted))
        self._ceiling, self._safe_below = level, min(accepted, SAFE * level)

    def outage_ended(self, now: float, lasted: float, trip: float, *, in_doubt: bool) -> None:
        served, before, period = self._served, self._served_before, now - self._back_at
        self._served, self._served_before, self._back_at = 0, served, now
        self._descent = Descent()
        if served < FEWEST_SERVED and period < inf:
            if lasted < BRIEF_GAPS * self.gap(trip):
                self._go_back_to(trip * BRIEF_CALLS / max(lasted, 1), now)
            return
        if not self._since_cut and self._before_cut > self._window:  # the outage caused that cut
            self._window = self._bottom = self._before_cut
            self._ceiling = max(self._ceiling, self._window)
        is_real = not in_doubt or now - self._acquitted_at <= period  # and not for bad items
        if abs(served - before) < SAME_COUNT * served and 0 < period < inf and is_real:
            self._ceiling = min(self._ceiling, EARLY * served / period * trip)
            self._window = self._bottom = self._ceiling
            self._climb = period
        # The outage was no time spent climbing, nor a measure of what the server accepts.
        self._accepted, self._cut_at = 0, now
