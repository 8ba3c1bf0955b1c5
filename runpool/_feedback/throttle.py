"""The most that a server accepts, judged by its refusals."""

from __future__ import annotations

import math

PRIOR_CALLS, PRIOR_REFUSALS = 50, 1.0
MEMORY = 2000
EXCESS, RATIO = 0.1, 2.0
PROOF = 4.5
NOISIEST = 0.2
FORGET = 0.8
SAFE = 0.95
FIRST_CUT, DEEPEST_CUT = 0.1, 0.5
CLIMB_CALLS, CLIMB_TRIPS, CLIMB_PAUSES, CLIMB_TIME = 25, 6, 8, 2.0
PROBE = 0.4
ANCHOR = 1.15
ANCHOR_MOST = 0.5
LONGEST_GAP = 60.0
TIMER = 0.002
SLACK = 0.0
EPISODE = 10
LONE = 2
GROW = 0.25


class Throttle:
    __slots__ = (
        "_accepted",
        "_bottom",
        "_capped",
        "_climb",
        "_cut_at",
        "_cut_call",
        "_cuts",
        "_evidence",
        "_last_refused",
        "_marked_at",
        "_proven",
        "_safe",
        "_safe_calls",
        "_safe_refusals",
        "_since_cut",
        "_top",
        "ceiling",
        "next_start",
        "noise",
        "window",
    )

    def __init__(self, successes: int, proven: int) -> None:
        self.window = self.ceiling = self._bottom = self._top = math.inf
        self.next_start = self._cut_at = self._marked_at = -math.inf
        self._capped, self._proven, self._safe = False, proven, True
        self._cuts = self._cut_call = self._since_cut = self._last_refused = self._accepted = 0
        self._climb = self._evidence = self.noise = 0.0
        self._safe_calls, self._safe_refusals = PRIOR_CALLS + min(successes, MEMORY), PRIOR_REFUSALS

    def started(self, now: float, trip: float) -> None:
        if self.window < math.inf:
            gap = trip / self.window
            slack = trip if self._capped and self.window > 1 else TIMER + SLACK * gap
            self.next_start = max(self.next_start, now - slack) + gap * (1 - self.noise)

    def succeeded(self, call: int, in_flight: int, now: float, trip: float, cap: int) -> None:
        self._accepted += 1
        if call <= self._cut_call:
            return
        self._proven = max(self._proven, in_flight)
        self._safe = self.window < SAFE * self.ceiling or self.window >= cap
        self._safe_calls += self._safe
        if self.window == math.inf:
            return
        self._since_cut += 1
        x = min(self._since_cut / CLIMB_CALLS, (now - self._cut_at) / self._climb)
        if x < 1:
            self.window = self.ceiling - (1 - max(x, 0)) ** 3 * (self.ceiling - self._bottom)
        elif x < 2:
            self.window = self.ceiling + (x - 1) ** 3 * PROBE * min(
                self.ceiling / 3, math.sqrt(self.ceiling)
            )
        else:
            self.window += min(GROW, self.window / 20)
            if self.window > 4 * cap:
                self.window = math.inf

    def refused(
        self,
        call: int,
        in_flight: int,
        calls: int,
        now: float,
        pause: float | None,
        timed_out: bool,
        trip: float,
        cap: int,
    ) -> bool:
        if call <= self._cut_call:
            if self._capped and self._proven < in_flight < self.ceiling + 1:
                self.ceiling = max(in_flight - 1, 1)
                self.window = self._bottom = min(self.window, self.ceiling)
            return True
        apart = max(0, call - self._last_refused)
        self._last_refused += apart
        if self._safe_calls > MEMORY:
            self._safe_refusals *= MEMORY / self._safe_calls
            self._safe_calls = MEMORY
        noise = self.noise = min(NOISIEST, max(self._safe_refusals / self._safe_calls, 1e-4))
        over = RATIO * noise + EXCESS
        self._evidence = max(
            0, self._evidence - max(0, apart - 1) * math.log((1 - noise) / (1 - over))
        ) + math.log(over / noise)
        if apart > LONE and self._safe:
            self._safe_refusals += 1
        if self._evidence < PROOF and pause is None:
            return False
        level = min(self.window, cap)
        fresh = call - self._cut_call > EPISODE or self._since_cut > 2 or not self._cuts
        self._capped = in_flight > max(self._proven, 1) and fresh and not timed_out
        if fresh:
            self._cuts = 0
            if self._capped:
                level = min(level, in_flight - 1)
            elif now > self._marked_at > -math.inf and level < 1.6 * self.ceiling:
                accepted = self._accepted / (now - self._marked_at) * trip
                level = max(level * ANCHOR_MOST, min(level, ANCHOR * accepted))
            self._accepted, self._marked_at, self._top = 0, now, level
            self._safe_refusals *= FORGET
        cut = DEEPEST_CUT if timed_out else min(DEEPEST_CUT, FIRST_CUT * 2**self._cuts)
        self._cuts = min(self._cuts + 1, 10)
        self.ceiling = level
        self.window = self._bottom = max(level * (1 - cut), min(1, trip / LONGEST_GAP))
        self._evidence, self._proven, self._safe = (
            PROOF / 2,
            min(self._proven, in_flight - 1) if self._capped else 0,
            False,
        )
        self._cut_call, self._since_cut, self._cut_at = calls, 0, now + (pause or 0)
        self._climb = max(CLIMB_TRIPS * trip, CLIMB_PAUSES * (pause or 0), CLIMB_TIME)
        self.next_start = now + trip / self.window
        return True

    def outage_ended(self, now: float) -> None:
        if self._cuts:
            self.ceiling = self._top
            self.window = self._bottom = self._top * (1 - FIRST_CUT)
            self._cuts, self._since_cut, self._cut_at, self.next_start = 0, 0, now, now
