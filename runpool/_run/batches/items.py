"""One item of a batched function: its caller's place in a batch, and its attempts across batches.

A bulk call may succeed and yet turn some of its items away, with an error in each one's place. That
is the item's attempt, and if the batch's `Retry` allows, the item joins a later batch. The server
has served the others, so this is no outage. If it turns all of them away, it is the call that has
failed, and the outage rule applies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Set
from types import TracebackType
from typing import Any

from ..._base import checks
from ..._base.loops import Loop, Task, Waker
from ..._base.replies.reading import Reading
from ..._checkpoint.objects import is_model, tuple_fields
from ..._values.retry import LONGEST_PAUSE, Retry, delay_after
from ..job import JobRecord


class History:
    """An item's attempts so far. It is made when the item is first turned away."""

    def __init__(self, first_started: float) -> None:
        self.used = 0  # of those that its `Retry` allows
        self.refusals = 0
        self.was_servers_trouble = False  # in the latest call, which served other items
        self._calls, self._first_started = 0, first_started

    def count(self, attempts: int) -> None:
        """These failed for the whole of a call that it was in."""
        self.used += attempts

    def delay_after(
        self, retry: Retry, error: Exception, reading: Reading, wait: float | None, now: float
    ) -> float | None:
        """Seconds until it may join a batch again, or None. `wait` is that of a refusal.

        As for any job, a refusal is free for an hour, and each further one waits twice as long.
        """
        self._calls += 1
        self.refusals += wait is not None
        self.used += wait is None or now > self._first_started + LONGEST_PAUSE
        if self.used >= retry.attempts:
            return None
        if (delay := delay_after(retry, self._calls, error, reading, wait)) is None:
            return None
        if wait is not None:
            delay = min(delay * 2 ** min(self.refusals - 1, 64), LONGEST_PAUSE)
        is_in_time = now + delay <= self._first_started + (retry.deadline or math.inf)
        return delay if is_in_time else None


class Caller:
    """A task that waits for its item's result, from one batch or the halves of it."""

    __slots__ = (
        "batch", "cost", "delay", "error", "history", "inside", "item", "loop", "own_task",
        "traceback", "value", "waker", "was_served",
    )  # fmt: skip

    batch: Any  # a `Batch`. None once it has its answer, or has left.
    item: object
    cost: Mapping[str, float] | None
    loop: Loop
    own_task: Task
    inside: tuple[JobRecord, int | None] | None  # the job that it calls from, if any
    waker: Waker
    history: History | None
    value: Any
    was_served: bool
    error: BaseException | None
    traceback: TracebackType | None  # of `error` as first raised: other callers may raise it too
    delay: float | None  # with an `error`: the seconds after which to join another batch, if at all

    @property
    def attempts_used(self) -> int:
        return 0 if self.history is None else self.history.used

    @property
    def is_waiting(self) -> bool:
        return self.batch is None or not self.batch.is_in_flight

    @property
    def is_over(self) -> bool:
        return self.batch is None and self.delay is None

    def forget_wait(self) -> None:
        """It is being cancelled, and so is part of no deadlock."""
        if self.batch is not None:
            self.loop.waits.pop(self.own_task, None)

    def take_error(self) -> BaseException:
        assert self.error is not None
        error, self.error = self.error, None
        return BaseException.with_traceback(error, self.traceback)


def total_cost(callers: Iterable[Caller]) -> dict[str, float]:
    total: dict[str, float] = {}
    for caller in callers:
        for unit, amount in (caller.cost or {}).items():
            total[unit] = total.get(unit, 0) + amount
    return total


def one_for_each(results: Any, count: int, fn: object) -> list[Any]:
    if results is None:
        return [None] * count
    # Going through any of these gives something other than the results, in order.
    is_record = is_model(type(results)) or tuple_fields(type(results)) is not None
    is_misleading = isinstance(results, str | bytes | Mapping | Set) or checks.is_table(results)
    if is_record or is_misleading or not isinstance(results, Iterable):
        raise TypeError(
            f"{checks.name_of(fn)} must return a list with a result for each item, or None, "
            f"but it returned {type(results).__name__}"
        )
    if len(found := list(results)) != count:
        raise ValueError(
            f"{checks.name_of(fn)} was given {count} item(s) and returned {len(found)} result(s): "
            "it must return one for each, in order. To fail one item, put an exception in its place"
        )
    return found
