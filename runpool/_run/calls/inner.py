"""Finds the jobs of a map that are only waiting: in a wrapper's limiter, a transport or a batch.

To its map such a job is running, though nothing of it is in flight. One that has had a call served
is not among them, since that call would have to be paid for again. Only a map that may have to wind
down keeps this record.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

_SPARE = 64  # calls that are over may be kept until there are this many, or as many as are not


class InnerCall(Protocol):
    @property
    def is_waiting(self) -> bool: ...

    @property
    def is_over(self) -> bool: ...

    @property
    def was_served(self) -> bool: ...


class _Attempt(NamedTuple):
    job: Any  # the map's `JobRecord`
    item_index: int | None  # that it stood for
    number: int

    @property
    def is_running(self) -> bool:
        return bool(self.job.stands_for(self.item_index) and self.job.attempt == self.number)


class _Origin(NamedTuple):
    attempt: _Attempt
    maker: object  # the attempt's job, or another of its calls


class InnerCalls:
    """Any thread may add to it."""

    def __init__(self, is_map_ending: Callable[[], bool]) -> None:
        self.is_map_ending = is_map_ending
        self._calls: dict[InnerCall, _Origin] = {}
        self._served: set[_Attempt] = set()
        self._tidy_at = _SPARE

    def add(self, call: InnerCall, job: Any, index: int | None, maker: object) -> None:
        self._calls[call] = _Origin(_Attempt(job, index, job.attempt), maker)
        if len(self._calls) > self._tidy_at:
            self._tidy()
            self._tidy_at = 2 * (len(self._calls) + len(self._served)) + _SPARE

    def clear(self) -> None:
        self._calls.clear()
        self._served.clear()

    def _tidy(self) -> None:
        for call, origin in self._calls.copy().items():
            if call.is_over:
                if call.was_served:
                    self._served.add(origin.attempt)
                self._calls.pop(call, None)
        self._served.difference_update([a for a in self._served.copy() if not a.is_running])

    def jobs_that_only_wait(self) -> list[Any]:
        """A call that has made calls of its own is doing whatever they are."""
        self._tidy()
        calls = self._calls.copy()
        makers = {origin.maker for origin in calls.values()}
        waits: dict[Any, bool] = {}
        for call, (attempt, _) in calls.items():
            if call not in makers and attempt.is_running and attempt not in self._served:
                waits[attempt.job] = waits.get(attempt.job, True) and call.is_waiting
        return [job for job, only_waits in waits.items() if only_waits]
