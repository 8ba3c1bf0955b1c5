"""Two ways to learn that failures were not of our making, after the limit was cut for them.

Without these, failures that come whatever the load would draw cut after cut, down to one call a
minute. `chance.py` cannot prevent that, since it learns only from a pace that has proved safe.
"""

from __future__ import annotations

ENOUGH = 8  # served first attempts, and failed retries. Real overload seldom gives both by luck.
# If this many first attempts fail in a row, an overload that no retry gets past may have begun.
SURGE = 5


class BadItems:
    """An overloaded server serves a retry as often as a first attempt. A bad item fails again.

    So the items are at fault if first attempts keep succeeding, and retries never do.
    """

    __slots__ = ("_firsts_failed", "_firsts_served", "_late_pass", "_retries_failed", "some_pass")

    def __init__(self) -> None:
        self._firsts_served = self._retries_failed = 0  # since a retry was last served
        self._firsts_failed = 0  # in a row
        self._late_pass = False  # whether the latest success came after several failures
        self.some_pass = False  # whether a retry ever was

    @property
    def firsts_do_better(self) -> bool:
        """A hint: first attempts get through, and the latest success was no late retry."""
        return not self._late_pass and self._firsts_failed < 2

    @property
    def retries_keep_failing(self) -> bool:
        return self._retries_failed >= ENOUGH

    def first_served(self) -> None:
        self._firsts_served += 1
        self._firsts_failed, self._late_pass = 0, False

    def retry_served(self, attempt: int) -> None:
        self._firsts_served, self._retries_failed, self.some_pass = 0, 0, True
        self._late_pass = attempt > 2

    def failed(self, *, is_retry: bool) -> bool:
        """Return whether the items are known to be at fault."""
        self._retries_failed += is_retry
        self._firsts_failed += not is_retry
        proven = self.retries_keep_failing and self._firsts_served >= ENOUGH
        return proven and self._firsts_failed < SURGE


FALL = 2.5  # the window must be this many times below the most that the server has served
FEWEST_CUTS = 3
# Runs of refusals for each success. Far over a quota, nearly every success is followed by one.
# Fewer than this come of keeping close to a limit, alone or with other clients.
FEWEST_RUNS, MOST_RUNS = 0.2, 0.7


class Descent:
    """A series of cuts, until they have helped and the window is back at its ceiling.

    If a server still refuses calls at a pace well below one that it has just served, it does so
    whatever the load.
    """

    __slots__ = ("_best", "_cuts", "_in_run", "_runs", "refused", "served")

    def __init__(self) -> None:
        self.served = self.refused = self._runs = self._cuts = 0
        self._best = 0.0  # the most that it has served from one cut to the next, as a window
        self._in_run = True

    def add(self, *, served: bool) -> None:
        self.served += served
        self.refused += not served
        self._runs += not served and not self._in_run
        self._in_run = not served

    def is_futile(self, level: float, served: float) -> bool:
        """Another cut is called for at `level`. `served` is the window served since the last."""
        self._cuts, self._best = self._cuts + 1, max(self._best, served)
        scattered = FEWEST_RUNS * self.served < self._runs < MOST_RUNS * self.served
        return self._cuts >= FEWEST_CUTS and scattered and level * FALL < self._best

    @property
    def has_helped(self) -> bool:
        return self._runs <= FEWEST_RUNS * self.served

    @property
    def best_window(self) -> float:
        """The window at which the most was served, refusals included."""
        return self._best * (self.served + self.refused) / self.served
