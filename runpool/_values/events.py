"""What users are told about jobs: `RunningJob`, `Event` and `Statistics`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from .._base import checks

logger = logging.getLogger("runpool")

EventKind: TypeAlias = Literal[
    "queued",
    "started",
    "succeeded",
    "failed",
    "retrying",
    "cancelled",
    "empty",
    "idle",
    "rate_limited",
    "rate_cleared",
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
        error: Why the job failed or is retrying.
    """

    kind: EventKind
    job: RunningJob | None = None
    wait_time: float | None = None
    run_time: float | None = None
    error: BaseException | None = None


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
    """

    active: int
    pending: int
    succeeded: int
    failed: int
    cancelled: int
    paused: bool
    rate_limited: bool
    saturated: bool


class Board:
    """The counts of one limiter or pool, and those who listen to it."""

    __slots__ = (
        "_busy",
        "_limited",
        "_queued",
        "active",
        "cancelled",
        "failed",
        "pending",
        "subscribers",
        "succeeded",
        "watchers",
    )

    def __init__(self) -> None:
        self.active = self.pending = self.succeeded = self.failed = self.cancelled = 0
        self.subscribers: dict[object, Callable[[Event], object]] = {}
        self.watchers: dict[object, Callable[[], None]] = {}  # called after every change
        self._queued = self._busy = self._limited = False  # as last announced

    def add_subscriber(self, token: object, callback: Callable[[Event], object]) -> None:
        if not self.subscribers:
            self._queued, self._busy = self.pending > 0, self.pending + self.active > 0
            self._limited = False
        self.subscribers[token] = callback

    def emit(self, event: Event) -> None:
        if event.kind in ("queued", "retrying"):
            self._queued = self._busy = True
        for token, callback in list(self.subscribers.items()):
            try:
                if token in self.subscribers:
                    checks.call("a subscriber", callback, event)
            except Exception:
                logger.exception("a subscriber failed on the %r event", event.kind)

    def announce(self, rate_limited: bool, starting: bool) -> None:
        """Emit the events that describe a level. `starting`: a job is about to start."""
        if rate_limited != self._limited:
            self._limited = rate_limited
            self.emit(Event("rate_limited" if rate_limited else "rate_cleared"))
        if self._queued and not self.pending and not starting:
            self._queued = False
            self.emit(Event("empty"))
        if self._busy and not self.pending and not self.active:
            self._busy = False
            self.emit(Event("idle"))
        for watcher in list(self.watchers.values()):
            watcher()
