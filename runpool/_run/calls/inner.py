"""Finds the jobs of a map that are only waiting: in a wrapper's limiter, a transport or a batch.

To its map such a job is running, though nothing of it is in flight. Only a map that may have to
wind down keeps this record.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

_SPARE = 64  # calls that are over may be kept until there are this many, or as many as are not


class InnerCall(Protocol):
    @property
    def is_waiting(self) -> bool: ...

    @property
    def is_over(self) -> bool: ...


class _Origin(NamedTuple):
    job: Any  # the map's `JobRecord`
    item_index: int | None  # that it stood for
    maker: object  # that job, or another of its calls


class InnerCalls:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._calls: dict[InnerCall, _Origin] = {}
        self._tidy_at = _SPARE

    def add(self, call: InnerCall, job: object, index: int | None, maker: object) -> None:
        self._calls[call] = _Origin(job, index, maker)
        if len(self._calls) > self._tidy_at:
            self._tidy_at = 2 * len(self._live()) + _SPARE

    def clear(self) -> None:
        self._calls.clear()

    def _live(self) -> dict[InnerCall, _Origin]:
        for call in self._calls.copy():
            if call.is_over:
                self._calls.pop(call, None)
        return self._calls.copy()

    def jobs_that_only_wait(self) -> list[Any]:
        """A call that has made calls of its own is doing whatever they are."""
        live = self._live()
        makers = {origin.maker for origin in live.values()}
        waits: dict[Any, bool] = {}
        for call, (job, index, _) in live.items():
            if call not in makers and job.stands_for(index):
                waits[job] = waits.get(job, True) and call.is_waiting
        return [job for job, only_waits in waits.items() if only_waits]
