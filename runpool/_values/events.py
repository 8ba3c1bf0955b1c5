"""What users are told about jobs: `RunningJob`, `Event`, `Statistics` and `Settled`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

from outcome import Error, Value

from .._base import checks
from .._base.raising import reraise_afresh

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger("runpool")

EventKind: TypeAlias = Literal[
    "queued",
    "started",
    "succeeded",
    "failed",
    "retrying",
    "cancelled",
    "rejected",
    "empty",
    "idle",
    "rate_limited",
    "rate_cleared",
    "breaker_opened",
    "breaker_closed",
    "limit_changed",
]


@dataclass(frozen=True, slots=True)
class RunningJob:
    """A job as it sees itself, from ``current_job()`` or ``slot()``.

    Attributes:
        index: Its position in a map's input, or among a queue's jobs, from 0. A job that
            a limiter runs inside another job keeps that job's index. Otherwise None.
        id: Its id in a queue. Otherwise None.
        attempt: Which attempt this is, from 1.
        key: Its key, or None.
        priority: Its priority.
    """

    index: int | None
    id: Hashable
    attempt: int
    key: Hashable
    priority: float
    _correct: Callable[[Mapping[str, float]], None] = field(repr=False, compare=False)

    def correct_cost(self, /, **amounts: float) -> None:
        """Replace the estimate with what was really used: ``correct_cost(tokens=650)``.

        The difference is refunded or charged at once. Call it while the job runs.
        """
        self._correct({unit: checks.amount(unit, n, zero=True) for unit, n in amounts.items()})


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in a limiter or queue. Fields that do not apply are None.

    Attributes:
        kind: What happened.
        job: The job that it happened to.
        wait_time: Seconds that this attempt waited.
        run_time: Seconds that this attempt ran.
        error: Why the job failed, is retrying or was rejected, or why a breaker opened.
        key: The key that it is about.
        limit: The new limit that an `Adaptive` has chosen.
    """

    kind: EventKind
    job: RunningJob | None = None
    wait_time: float | None = None
    run_time: float | None = None
    error: BaseException | None = None
    key: Hashable = None
    limit: int | None = None


# A frozen dataclass takes four times as long to fill in as a plain object, and a subscriber needs
# six for each job. So these two are filled in as plain objects, and then given their classes.


class _RunningJobDraft:
    __slots__ = RunningJob.__slots__

    def __init__(
        self: Any, index: Any, id: Any, attempt: Any, key: Any, priority: Any, correct: Any
    ) -> None:
        self.index, self.id, self.attempt = index, id, attempt
        self.key, self.priority, self._correct = key, priority, correct
        self.__class__ = RunningJob


class _EventDraft:
    __slots__ = Event.__slots__

    def __init__(
        self: Any, kind: Any, job: Any, waited: Any, ran: Any, error: Any, key: Any
    ) -> None:
        self.kind, self.job, self.error = kind, job, error
        self.wait_time, self.run_time = waited, ran
        self.key, self.limit = key, None
        self.__class__ = Event


new_running_job = cast(Callable[..., RunningJob], _RunningJobDraft)
new_event = cast(Callable[..., Event], _EventDraft)


@dataclass(frozen=True, slots=True)
class Statistics:
    """A snapshot of a limiter.

    Attributes:
        active: Jobs that hold a slot.
        pending: Jobs that wait for one, those backing off included.
        succeeded: Jobs that returned.
        failed: Jobs that raised, after any retries.
        cancelled: Jobs that were cancelled, waiting or running.
        paused: Whether it is paused, by ``pause()`` or by a ``RetryAfter`` without a key.
        rate_limited: Whether a rate is holding a waiting job back.
        saturated: Whether jobs are waiting and either every slot is taken or a rate is spent.
        rejected: Jobs that were turned away, with `Rejected` or by ``wait=False``.
        breaker_open: Whether only probes go, after failures in a row. One key's do not show.
    """

    active: int
    pending: int
    succeeded: int
    failed: int
    cancelled: int
    paused: bool
    rate_limited: bool
    saturated: bool
    rejected: int = field(default=0, kw_only=True)
    breaker_open: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class QueueStatistics(Statistics):
    """`Statistics`, with the mean seconds that finished jobs' last attempts waited and ran."""

    mean_wait: float
    mean_run: float


def _unpickle(self: Any, values: list[Any]) -> None:
    """These are pickled as lists of values, and older ones lack the fields added since."""
    names = [each.name for each in fields(self)]
    added = {name: value for name, value in _ADDED.items() if name in names}
    missing = [*added][len(added) - (len(names) - len(values)) :]
    stored = zip([name for name in names if name not in missing], values, strict=True)
    for name, value in (added | dict(stored)).items():
        object.__setattr__(self, name, value)


_ADDED = {"key": None, "limit": None, "rejected": 0, "breaker_open": False}  # oldest first
for _kind in (Event, Statistics, QueueStatistics):
    _kind.__setstate__ = _unpickle  # type: ignore[union-attr]


class Settled(NamedTuple, Generic[T, R]):
    """One finished item: its position in the input, the item, and a ``Value`` or ``Error``."""

    index: int  # type: ignore[assignment]
    item: T
    outcome: Value[R] | Error

    @property
    def error(self) -> BaseException | None:
        """Why the item failed, or None if it succeeded."""
        return self.outcome.error if isinstance(self.outcome, Error) else None

    @property
    def value(self) -> R:
        """The item's result. If it failed, this raises its error. It can be read many times."""
        if isinstance(self.outcome, Value):
            return self.outcome.value
        try:
            reraise_afresh(self.outcome.error)
        finally:
            del self  # this frame is in its traceback
