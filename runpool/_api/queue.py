"""`Queue`: the face for work that arrives over time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, TypeVarTuple

import anyio.lowlevel
from outcome import Error, Value

from .._admission.ticket import DELAYED, Ticket
from .._base import checks
from .._base.checks import Seconds
from .._base.errors import QueueClosed
from .._base.loops import protected
from .._base.waits import Waiters
from .._run.backlog import Backlog
from .._run.handle import Job
from .._run.options import Cost, Key, Priority, Weight, options_of
from .._values.events import Event, Statistics
from .._values.retry import Retry, check_retry
from .group import Group
from .limiter import BaseLimiter, pause_length

R = TypeVar("R")
Args = TypeVarTuple("Args")


@dataclass(frozen=True, slots=True)
class QueueStatistics(Statistics):
    """`Statistics`, with the mean seconds that finished jobs' last attempts waited and ran."""

    mean_wait: float
    mean_run: float


class Queue:
    """Runs jobs that are added over time: crawlers, servers, jobs that add jobs.

    ::

        async with Queue(8) as queue:
            job = queue.add(fetch, url, priority=1)
            page = await job

    Leaving the block waits for every job; an error or cancellation cancels them. Failures that
    nobody received are then raised as an ``ExceptionGroup``.

    Args:
        concurrency: The most slots in use at once. By default the limiter's cap, else 32.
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
        concurrency: float | None = None,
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
        self._backlog = Backlog(
            concurrency,
            limiter,
            math.inf if max_pending is None else checks.cap("max_pending", max_pending),
            checks.choice("overflow", overflow, "raise", "evict") == "evict",
            checks.flag("fail_fast", fail_fast),
            on_error,
        )
        self._backlog.retry = check_retry(retry)
        self.timeout = timeout
        self._first_pause = math.inf if checks.flag("paused", paused) else 0.0
        self._backlog.paused = paused
        self._block: AbstractAsyncContextManager[anyio.CancelScope] | None = None
        self._closing: dict[Waiters, None] = {}  # those in `wait_until`

    def __repr__(self) -> str:
        return (
            f"<Queue(concurrency={self.concurrency}): "
            f"{self.active_count} active, {self.pending_count} pending>"
        )

    @protected
    async def __aenter__(self) -> Self:
        backlog = self._backlog
        if self._block is not None:
            raise RuntimeError("a Queue can be entered only once: make a new one")
        backlog.prepare()
        self._block = backlog.serve_beside()
        backlog.block = await self._block.__aenter__()
        backlog.paused = False
        if self._first_pause:
            backlog.pause(self._first_pause)
        return self

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool | None:
        backlog, block = self._backlog, self._block
        assert block is not None
        try:
            if error is None:
                try:
                    await backlog.join("leaving the block")
                except BaseException as late:
                    if not await block.__aexit__(type(late), late, late.__traceback__):
                        raise
                    return None
                backlog.close()
            return await block.__aexit__(kind, error, _)
        finally:
            backlog.block = None
            backlog.unpause()
            for waiters in self._closing:
                waiters.wake()

    def add(
        self,
        fn: Callable[[*Args], Awaitable[R]],
        /,
        *args: *Args,
        id: Hashable = None,
        front: bool = False,
        priority: Priority = 0,
        key: Key = None,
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
        return self._backlog.add(fn, args, id, front, options)

    @protected
    async def put(
        self,
        fn: Callable[[*Args], Awaitable[R]],
        /,
        *args: *Args,
        id: Hashable = None,
        front: bool = False,
        priority: Priority = 0,
        key: Key = None,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Job[R]:
        """Like `add`, but wait for room under ``max_pending``, in turn with other callers."""
        backlog = self._backlog
        options = options_of(priority, key, weight, cost, timeout, retry)
        backlog.check(fn, id)
        backlog.putters[turn := Waiters()] = None
        try:
            await backlog.room(turn)
            return backlog.add(fn, args, id, front, options)
        finally:
            del backlog.putters[turn]
            backlog.feed()

    def group(
        self,
        step: int | None = None,
        on_step: Callable[[list[Value[Any] | Error]], object] | None = None,
    ) -> Group[Any]:
        """Make a `Group`.

        ``on_step`` is a plain function that gets a list of each ``step`` outcomes, in the order
        added, and of the remainder once the group is awaited.
        """
        return Group(self._backlog, step, on_step)

    async def join(self) -> None:
        """Wait until nothing is waiting, running or backing off.

        Raises:
            Deadlock: The caller is one of the queue's jobs, or has paused it while jobs wait.
        """
        await self._backlog.join("join()")

    async def wait_until(self, predicate: Callable[[QueueStatistics], object]) -> QueueStatistics:
        """Wait for statistics of which ``predicate`` is true, and return them.

        The predicate sees every change, however brief.

        Raises:
            QueueClosed: The queue closed first.
        """
        checks.callback("predicate", predicate)
        backlog, waiters = self._backlog, Waiters()
        found: list[Value[QueueStatistics] | Error] = []

        def look() -> None:
            try:
                if not found and checks.call("predicate", predicate, now := self.statistics()):
                    found.append(Value(now))
            except Exception as error:
                found.append(Error(error))
            if found:
                waiters.wake()

        unwatch = backlog.admission.listen(backlog, lambda t: backlog.watchers.update({t: look}))
        self._closing[waiters] = None
        try:
            look()
            await anyio.lowlevel.checkpoint()
            if not found and backlog.block is not None:
                await waiters.wait(backlog.loop)
        finally:
            unwatch()
            del self._closing[waiters]
        if not found:
            raise QueueClosed("the queue is closed, and the predicate never became true")
        return found.pop().unwrap()

    @property
    def active_count(self) -> int:
        """How many jobs hold a slot."""
        return self._backlog.active

    @property
    def pending_count(self) -> int:
        """How many jobs wait for a slot, those backing off included."""
        return self._backlog.pending

    @property
    def concurrency(self) -> float:
        """The queue's own cap. Lowering it lets running jobs finish."""
        return self._backlog.cap

    @concurrency.setter
    def concurrency(self, value: float) -> None:
        backlog, cap = self._backlog, checks.cap("concurrency", value)
        if backlog.open:
            backlog.admission.resize(cap, backlog)
        else:
            backlog.cap, backlog.follows = cap, False

    @property
    def timeout(self) -> float | None:
        """The timeout of attempts that start from now on, for jobs that set none."""
        return self._backlog.timeout

    @timeout.setter
    def timeout(self, value: Seconds | None) -> None:
        self._backlog.timeout = checks.timeout(value)

    def pause(self, seconds: Seconds | None = None) -> None:
        """Start nothing for ``seconds``, or until `resume`. The limiter's other users go on."""
        length = pause_length(seconds)
        if self._backlog.open:
            self._backlog.pause(length)
        elif self._block is None:
            self._first_pause = max(self._first_pause, length)
            self._backlog.paused = True

    def resume(self) -> None:
        """End a pause. Without a limiter, that of a `RetryAfter` too."""
        backlog = self._backlog
        self._first_pause = 0.0
        backlog.unpause()
        if backlog.open:
            backlog.admission.resume() if backlog.private else backlog.admission.dispatch()

    def clear(self, n: int | None = None) -> int:
        """Cancel all waiting jobs, or the next ``n``. Returns how many."""
        backlog = self._backlog
        waiting: list[Any] = backlog.admission.waiting(backlog)
        if n is not None:
            most = checks.number("n", n, "a whole number from 0", lambda n: n >= 0 and n % 1 == 0)
            waiting = heapq.nsmallest(int(most), waiting, key=_place)
        return backlog.cancel(waiting, "the queue was cleared")

    def cancel(self, id: Hashable) -> bool:
        """Cancel the job with this id. Returns False if no live job has it."""
        job = self._backlog.named.get(checks.key(id, "id"))
        return job is not None and job.cancel()

    def jobs(self) -> list[Job[Any]]:
        """The running jobs, then the waiting ones in order."""
        backlog = self._backlog
        jobs: list[Any] = [job for job in backlog.admission.holders if job.share is backlog]
        return jobs + sorted(backlog.admission.waiting(backlog), key=_place)

    def statistics(self) -> QueueStatistics:
        """A frozen snapshot of its counts and state."""
        backlog = self._backlog
        ran = backlog.ran or 1
        counts = backlog.admission.statistics(backlog)
        return QueueStatistics(
            **{name: getattr(counts, name) for name in Statistics.__match_args__},
            mean_wait=backlog.total_wait / ran,
            mean_run=backlog.total_run / ran,
        )

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call ``callback`` with each `Event` of this queue, until the result is called."""
        return self._backlog.admission.subscribe(self._backlog, callback)


def _place(ticket: Ticket) -> tuple[bool, tuple[float, int]]:
    return ticket.state == DELAYED, ticket.place
