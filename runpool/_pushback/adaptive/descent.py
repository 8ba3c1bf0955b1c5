"""Whether cutting the limit is doing any good.

Failures that come whatever the load would draw cut after cut, down to one call a minute.
`chance.py` cannot prevent that, since it learns only from a pace that has proved safe.
"""

from __future__ import annotations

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

    def __init__(self) -> None:
        self.served = self.refused = self._runs = self._cuts = 0
        # The most that it has served from one cut to the next, as a window, but for the `_top`
        # one, which may have been a quota's burst.
        self._best = self._top = 0.0
        self._in_run = True

    def add(self, *, served: bool) -> None:
        self.served += served
        self.refused += not served
        self._runs += not served and not self._in_run
        self._in_run = not served

    def is_futile(self, level: float, served: float) -> bool:
        """Another cut is called for at `level`. `served` is the window served since the last."""
        self._cuts += 1
        _, self._best, self._top = sorted([self._best, self._top, served])
        scattered = FEWEST_RUNS * self.served < self._runs < MOST_RUNS * self.served
        return self._cuts >= FEWEST_CUTS and scattered and level * FALL < self._best

    @property
    def has_helped(self) -> bool:
        return self._runs <= FEWEST_RUNS * self.served

    @property
    def best_window(self) -> float:
        """The window at which the most was served, refusals included."""
        return self._best * (self.served + self.refused) / self.served
