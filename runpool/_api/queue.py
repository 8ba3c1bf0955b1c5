"""`Queue`: the face for work that arrives over time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Awaitable, Callable, Hashable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, TypeVarTuple

from outcome import Error, Value

from .._admission.records import BACKING_OFF, HELD, Ticket
from .._base import checks
from .._base.checks import Seconds
from .._base.loops import protected
from .._run.queue.engine import QueueEngine
from .._values.events import Event, QueueStatistics
from .._values.handle import Job
from .._values.options import NO_KEY, Cost, Key, Priority, Weight, options_of
from .._values.pushback import Adaptive, cap_or_adaptive
from .._values.retry import Retry, check_retry
from .group import Group
from .limiter import BaseLimiter, pause_length, scheduler_of

R = TypeVar("R")
Args = TypeVarTuple("Args")


class Queue:
    """Runs jobs that are added over time: crawlers, consumers, jobs that add jobs.

    ::

        async with Queue(8) as queue:
            job = queue.add(fetch, url, priority=1)
            page = await job

    Leaving the block waits for every job; an error or cancellation cancels them. Failures that
    nobody received are then raised as an ``ExceptionGroup``.

    Args:
        concurrency: The most slots in use at once, or an `Adaptive`. By default the limiter's
            cap, else 32.
        limiter: A shared `Limiter` or ``RedisLimiter``, whose limits hold as well.
        max_pending: The most jobs that may wait.
        overflow: What `add` does then: ``"raise"`` `QueueFull`, or ``"evict"`` the oldest job
            of the lowest priority, which may be the new one.
        paused: Start nothing until `resume`.
        fail_fast: The first failure cancels the block, and is raised as itself.
        on_error: A plain function, called with ``(job, error)`` for each failure.
        timeout: Seconds for each attempt of the jobs that set none.
        retry: The `Retry` of the jobs that set none.
    """

    def __init__(
        self,
        concurrency: float | Adaptive | None = None,
        *,
        limiter: BaseLimiter | None = None,
        max_pending: int | None = None,
        overflow: Literal["raise", "evict"] = "raise",
        paused: bool = False,
        fail_fast: bool = False,
        on_error: Callable[[Job[Any], Exception], object] | None = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> None:
        if on_error is not None:
            checks.callback("on_error", on_error)
        self._engine = engine = QueueEngine(
            concurrency,
            scheduler_of(limiter),
            math.inf if max_pending is None else checks.cap("max_pending", max_pending),
            checks.choice("overflow", overflow, "raise", "evict") == "evict",
            checks.flag("fail_fast", fail_fast),
            on_error,
        )
        self._scheduler, self._submitter = engine.scheduler, engine.submitter
        engine.retry = check_retry(retry)
        self.timeout = timeout
        if checks.flag("paused", paused):
            engine.pause(math.inf)

    if not TYPE_CHECKING:
        __setattr__ = checks.set_setting

    def __repr__(self) -> str:
        return (
            f"<Queue(concurrency={self.concurrency}): "
            f"{self.active_count} active, {self.pending_count} pending>"
        )

    @protected
    async def __aenter__(self) -> Self:
        await self._engine.enter()
        return self

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._engine.leave(error)

    def add(
        self,
        fn: Callable[[*Args], Awaitable[R]],
        /,
        *args: *Args,
        id: Hashable = None,
        front: bool = False,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Job[R]:
        """Add ``fn(*args)`` as a job, without waiting.

        Args:
            id: A name for `cancel`, unique among the jobs that have not settled.
            front: Go ahead of the waiting jobs of the same priority.
            priority: Higher starts first.
            key: Which of the limiter's per-key limits applies.
            weight: How many slots the job takes.
            cost: Such as ``{"tokens": 900}``, for rates that have a ``unit``.
            timeout: Seconds for each attempt. ``math.inf`` lifts the queue's.
            retry: A `Retry`. ``Retry(1)`` lifts the queue's.

        Raises:
            QueueFull: ``max_pending`` jobs are waiting, and ``overflow`` is ``"raise"``.
            QueueClosed: The block has ended, or has not begun.
        """
        options = options_of(priority, key, weight, cost, timeout, retry)
        return self._engine.add(fn, args, id, front, options)

    async def put(
        self,
        fn: Callable[[*Args], Awaitable[R]],
        /,
        *args: *Args,
        id: Hashable = None,
        front: bool = False,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Job[R]:
        """Like `add`, but wait for room under ``max_pending``, in turn with other callers."""
        options = options_of(priority, key, weight, cost, timeout, retry)
        return await self._engine.put(fn, args, id, front, options)

    def group(
        self,
        step: int | None = None,
        on_step: Callable[[list[Value[Any] | Error]], object] | None = None,
    ) -> Group[Any]:
        """Make a `Group`.

        ``on_step`` is a plain function that gets a list of each ``step`` outcomes, in the order
        added, and of the remainder once the group is awaited.
        """
        return Group(self._engine, step, on_step)

    async def join(self) -> None:
        """Wait until nothing is waiting, running or backing off.

        Raises:
            Deadlock: The caller is one of the queue's jobs, or has paused it while jobs wait.
        """
        await self._engine.join("join()")

    async def wait_until(self, predicate: Callable[[QueueStatistics], object]) -> QueueStatistics:
        """Wait for statistics of which ``predicate`` is true, and return them.

        The predicate sees every change, however brief.

        Raises:
            QueueClosed: The queue closed first.
        """
        checks.callback("predicate", predicate)
        return await self._engine.wait_until(predicate)

    @property
    def active_count(self) -> int:
        """How many jobs hold a slot."""
        return self._submitter.active

    @property
    def pending_count(self) -> int:
        """How many jobs wait for a slot, those backing off included."""
        return self._submitter.pending

    @property
    def concurrency(self) -> float:
        """The queue's own cap. Lowering it lets running jobs finish."""
        return self._submitter.cap

    @concurrency.setter
    def concurrency(self, value: float | Adaptive) -> None:
        self._scheduler.controls.set_cap(self._submitter, cap_or_adaptive("concurrency", value))

    @property
    def timeout(self) -> float | None:
        """The timeout of attempts that start from now on, for jobs that set none."""
        return self._engine.pool.workers.timeout

    @timeout.setter
    def timeout(self, value: Seconds | None) -> None:
        self._engine.pool.workers.timeout = checks.timeout(value)

    def pause(self, seconds: Seconds | None = None) -> None:
        """Start nothing for ``seconds``, or until `resume`. The limiter's other users go on."""
        self._engine.pause(pause_length(seconds))

    def resume(self) -> None:
        """End a pause, or an outage's wait. Without a limiter, that of a `RetryAfter` too."""
        self._engine.resume()

    def clear(self, n: int | None = None) -> int:
        """Cancel all waiting jobs, or the next ``n``. Returns how many."""
        waiting: list[Any] = self._submitter.all_pending()
        if n is not None:
            most = checks.number("n", n, "a whole number from 0", lambda n: n >= 0 and n % 1 == 0)
            waiting = heapq.nsmallest(int(most), waiting, key=_place)
        return self._engine.cancel(waiting, "the queue was cleared")

    def cancel(self, id: Hashable) -> bool:
        """Cancel the job with this id. Returns False if no live job has it."""
        job = self._engine.find(id)
        return job is not None and job.cancel()

    def jobs(self) -> list[Job[Any]]:
        """The running jobs, then the waiting ones in order."""
        jobs: list[Any] = [
            job for job in self._scheduler.holders if job.submitter is self._submitter
        ]
        return jobs + sorted(self._submitter.all_pending(), key=_place)

    def statistics(self) -> QueueStatistics:
        """A frozen snapshot of its counts and state. Any thread may ask for one."""
        return self._engine.statistics()

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call ``callback`` with each `Event` of this queue, until the result is called."""
        return self._scheduler.reporter.subscribe(self._submitter, callback)


def _place(ticket: Ticket) -> tuple[bool, tuple[float, float]]:
    return ticket.state in (BACKING_OFF, HELD), ticket.place


Queue.__module__ = "runpool"
