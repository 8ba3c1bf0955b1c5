"""Where a map's results go: nowhere, into a list, or into a stream's buffer."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from outcome import Error, Outcome, Value

from ..._values.events import Settled
from ..._values.outcomes import Outcomes
from ..job import JobRecord

_UNFINISHED = object()


def settled_of(job: Any) -> Settled[Any, Any]:
    outcome = Value(job.value) if job.error is None else Error(job.error)
    return Settled(job.index, job.args[0], outcome)


class Results:
    """By itself it keeps nothing, as `for_each` wants."""

    def __init__(self) -> None:
        self.read_limit = sys.maxsize  # how many items may have been read, for now
        # Whether that leaves out items which wait for an outage to end or, if results may come in
        # any order, for their keys.
        self.stretches = self.is_unordered = False

    def keep(self, job: JobRecord) -> None:
        """Take the value of a job that succeeded."""

    def keep_error(self, job: JobRecord) -> None:
        """Take the error of a job that failed."""

    def finished(self) -> dict[int, Outcome[Any]]:
        """What has finished and has not been handed over."""
        return {}

    def fit_to(self, concurrency: float) -> None:
        """Learn the map's concurrency, at the start and whenever that changes."""


class _Failed(NamedTuple):
    error: BaseException


class ResultList(Results):
    """One entry for each item. Bare values are kept: an `Outcome` costs a tenth of a whole job."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[Any] = []

    def keep(self, job: Any) -> None:
        try:
            self._entries[job.index] = job.value
        except IndexError:
            self._put(job.index, job.value)

    def keep_error(self, job: Any) -> None:
        self._put(job.index, _Failed(job.error))

    def _put(self, index: int, entry: object) -> None:
        if index >= len(self._entries):
            spare = min(16 + index, 1024)
            self._entries += [_UNFINISHED] * (index + spare - len(self._entries))
        self._entries[index] = entry

    def finished(self) -> dict[int, Outcome[Any]]:
        kept = enumerate(self._entries)
        return {index: _outcome(each) for index, each in kept if each is not _UNFINISHED}

    def values(self, count: int) -> list[Any]:
        """It keeps none of them, since only the collector can free a map."""
        entries, self._entries = self._entries, []
        del entries[count:]
        return entries

    def outcomes(self, count: int) -> Outcomes[Any]:
        return Outcomes(map(_outcome, self.values(count)))


def _outcome(entry: Any) -> Value[Any] | Error:
    return Error(entry.error) if type(entry) is _Failed else Value(entry)


class ResultBuffer(Results):
    """Holds results until a stream's consumer takes them, and holds the input back meanwhile."""

    on_ready: Callable[[], None]  # called when `has_next` may have become true

    def __init__(self, *, ordered: bool, size: float | None, as_settled: bool) -> None:
        super().__init__()
        self.ordered = ordered
        self.stretches, self.is_unordered = size is None, not ordered
        self.taken = 0
        self._size, self._as_settled = size, as_settled
        self._done: dict[int, Any] = {}
        self._arrivals: deque[int] = deque()  # the keys of `_done`, unless it is ordered
        self._failed: dict[int, Outcome[Any]] = {}  # a fail-fast stream's: raised, not yielded

    def fit_to(self, concurrency: float) -> None:
        default = 4 * concurrency if concurrency < math.inf else 128
        self.read_limit = self.taken + int(min(self._size or default, sys.maxsize))

    def keep(self, job: Any) -> None:
        self._done[job.index] = settled_of(job) if self._as_settled else job.value
        if not self.ordered:
            self._arrivals.append(job.index)
        elif job.index != self.taken:
            return
        self.on_ready()

    def keep_error(self, job: Any) -> None:
        if self._as_settled:
            self.keep(job)
        else:
            self._failed[job.index] = Error(job.error)

    def finished(self) -> dict[int, Outcome[Any]]:
        done = self._done.items()
        kept = {index: each.outcome if self._as_settled else Value(each) for index, each in done}
        return dict(sorted({**kept, **self._failed}.items()))

    def has_next(self) -> bool:
        return self.taken in self._done if self.ordered else bool(self._arrivals)

    def take(self) -> Any:
        result = self._done.pop(self.taken if self.ordered else self._arrivals.popleft())
        self.taken += 1
        self.read_limit += 1
        return result
