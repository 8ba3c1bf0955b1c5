"""The most calls in flight that do not queue at the server, judged by how long they take.

The *base* is the run time of a server with no queue, and the *load* is the present run time over
the base. After each round of calls (see `round.py`) the limit grows if the load is about 1, by a
step that doubles each time, and otherwise moves to where only a few calls would be queued.

The trouble is that the base cannot be seen. A server that has become slower looks just like one
with a queue: believe the first and the limit drifts up for ever, believe the second and it
collapses. So when the load is high, and now and then anyway, the search runs a *check*: it lowers
the limit sharply for a round. If calls get quicker the queue was ours, and it goes on down until
they stop getting quicker. If they do not, this is the new base, and the limit goes back.
"""

from __future__ import annotations

from collections import deque
from math import exp, inf, log, sqrt
from typing import NamedTuple

from ..._values.pushback import FIRST_LIMIT
from .round import INSTANT, Round, Sample

LEAST_LIMIT = 2  # at 1, a call that hangs would stop all others, and the search with them

# A round is long enough to know its run time to within this share, or to within a quarter of the
# next step if that is more: the effect of a doubling is plain from a few calls.
PRECISION = 0.05
FEWEST_CALLS = 8  # fewer say too little about how much run times vary
MOST_CALLS, MOST_TRIPS = 200, 10  # but noise must not make a round last for ever
# The estimate of that noise rises at once, since too low a figure takes luck for a queue, and
# falls over about this many calls.
NOISE_RISE, NOISE_MEMORY = 0.67, 40
# A run time is taken to be this many standard errors worse than measured before it may be the
# base. Otherwise the luckiest of a thousand rounds would be.
CAUTION = 2

# Run times may follow the items, as those of one document's chunks do. Then they *wander*: they
# differ between rounds by more than the limit could explain. One such surprise is a server that has
# changed. Two in this many rounds, and large ones, make every measurement that much less sure.
WANDER_ROUNDS, LEAST_WANDER = 7, 0.3

CALM = 1.05  # a load below this is no queue
QUEUED = 1.2  # a load above this is one, and ends the doubling
SWAMPED = 1.6  # above this, do not wait for the limit to come down by itself
SMALLEST_STEP = 0.05  # as a share of the limit
# Aim for a queue of this times the root of the limit. It keeps the server busy between calls, and
# it is a larger share of a small limit, so clients that share a server even out.
HEADROOM = 0.5

FIRST_CHECK, CHECK_EVERY = 20, 60  # in rounds. A check costs about half a round's work.
SHRUNK = 0.8  # check once the limit is down to this share: the server may only have become slower
# A routine check halves the limit. One that a rising load calls for goes deeper, because one client
# among several hardly moves the run time by halving, and each would take the others' queue for the
# base, and add its own on top.
DEEP_CHECK = 0.25
QUICKER = 0.93  # a run time that falls below this share has really fallen
ALL_QUEUE = 0.6  # and if below this, there is probably more queue to drain
SPARE = 1.15  # a check ends at this times the limit that just keeps the server busy


class Check(NamedTuple):
    level: float  # the limit before it began
    run_time: float  # in the round before this one
    rate: float  # the most calls a second in any of its rounds
    drained: bool  # whether an earlier round of it found a queue of ours


class LimitSearch:
    def __init__(self, low: int, high: int) -> None:
        self._low, self._high = min(max(low, LEAST_LIMIT), high), high
        self.limit = min(max(low, FIRST_LIMIT), high)
        self._level: float = self.limit  # the limit before rounding
        self._highest = 0.0  # the highest level since the last check
        self._step = 1.0  # the share by which to grow next. It is 1 exactly while doubling.
        self._base = Sample(inf, 0, 1)
        self._noise = 0.0  # of recent rounds
        self._latest: tuple[float, int] | None = None  # the last round's run time and peak
        self._surprises, self._wander = deque([0.0], WANDER_ROUNDS), 0.0
        self._check: Check | None = None
        self._rounds_to_check = FIRST_CHECK

    @property
    def is_checking(self) -> bool:
        return self._check is not None

    @property
    def usual_limit(self) -> int:
        """The limit, but for any check that is under way."""
        return self.limit if self._check is None else round(self._check.level)

    def round_size(self, peak: int) -> int:
        """`peak` is the most that were in flight lately, which may be far below the limit."""
        busy = min(self.limit, peak)
        precision = PRECISION if self._check else max(PRECISION, self._step / 4)
        wanted = min(self._noise / precision**2, MOST_CALLS, MOST_TRIPS * busy)
        return max(FEWEST_CALLS, busy, round(wanted))

    def learn(self, ended: Round) -> None:
        if (sample := ended.result()) is None:
            return
        run_time, noise, calls = sample
        weight = NOISE_RISE if noise > self._noise else calls / (calls + NOISE_MEMORY)
        self._noise += (noise - self._noise) * weight
        self._note_wander(run_time, ended.peak)
        error = max(sqrt(max(noise, self._noise) / calls), self._wander)
        self._base = min(self._base, sample, key=self._at_worst)
        load = run_time * exp(-error) / self._at_worst(self._base)
        if self._check:
            level = self._go_on_checking(self._check, sample, load, error)
        else:
            level = self._move(run_time, load, error, ended.peak)
        self._level = min(max(level, self._low), self._high)
        self.limit = round(self._level)

    def _note_wander(self, run_time: float, in_flight: int) -> None:
        before, self._latest = self._latest, (run_time, max(in_flight, 1))
        if before is not None:
            change, most = log(run_time / before[0]), log(self._latest[1] / before[1])
            self._surprises.append(max(change - max(most, 0), min(most, 0) - change, 0))
            # Other clients move a queue too, but that leaves the calls of one round alike.
            wander = min(sorted(self._surprises)[-2], sqrt(self._noise))
            self._wander = wander if wander > LEAST_WANDER else 0

    def _at_worst(self, sample: Sample) -> float:
        """Its own noise still counts later: one cache hit among eight calls must not set a base."""
        noise = max(sample.noise, self._noise)
        return sample.run_time * exp(CAUTION * max(sqrt(noise / sample.calls), self._wander))

    def _move(self, run_time: float, load: float, error: float, peak: int) -> float:
        level, doubling = self._level, self._step == 1
        self._highest = max(self._highest, level)
        self._rounds_to_check -= 1
        # If a pace or a lack of work holds calls back, every round is another chance to take noise
        # for a queue, and a limit that is too high does no harm. So that takes a plain one.
        in_use = peak > level / 2
        worried = load > (QUEUED + CAUTION * error if doubling and in_use else SWAMPED)
        worried = worried or (in_use and level < SHRUNK * self._highest)
        could_be_quicker = QUICKER * run_time > INSTANT
        if worried or (self._rounds_to_check <= 0 and peak >= self.limit and could_be_quicker):
            self._check = Check(level, run_time, level / run_time, drained=False)
            return min(level, peak) * (DEEP_CHECK if worried and not doubling else 0.5)
        headroom = HEADROOM * sqrt(level)
        if load >= CALM and not doubling:
            self._step = SMALLEST_STEP
            return level * CALM / load + headroom
        if not in_use:  # nothing is known about a limit that is not being used
            return level
        step, self._step = self._step, min(1, 2 * self._step)
        return level + max(level * step, headroom)

    def _go_on_checking(self, check: Check, sample: Sample, load: float, error: float) -> float:
        run_time = sample.run_time
        rate = max(check.rate, self._level / run_time)
        quicker = run_time < QUICKER * check.run_time * exp(-error)
        more_queue = load > QUEUED or run_time < ALL_QUEUE * check.run_time
        if quicker and more_queue and self.limit > self._low:
            self._check = Check(check.level, run_time, rate, drained=True)
            return self._level / 2
        if not quicker or more_queue:  # this is as quick as we can make it
            self._base = sample._replace(run_time=min(run_time, check.run_time))
        self._check, self._highest, self._rounds_to_check = None, 0, CHECK_EVERY
        if not quicker and not check.drained:
            return check.level
        self._step = SMALLEST_STEP
        return min(check.level, SPARE * rate * run_time)  # Little's law
