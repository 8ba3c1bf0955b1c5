"""The engine of a `Queue`."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable
from contextvars import copy_context
from typing import Any

import anyio.lowlevel

from .._admission.ticket import CANCELLED, DELAYED, FAILED, GRANTED, OUT, RUNNING, SUCCEEDED
from .._api.limiter import BaseLimiter, refuse_wrapped
from .._base import checks
from .._base.errors import Deadlock, JobCancelled, QueueClosed, QueueFull
from .._base.line import Entry, Line
from .._base.loops import Task, protected
from .._base.raising import chain, reraise
from .._base.waits import Search, Waiters
from .handle import Job, Status
from .job import Work
from .options import PLAIN, Options
from .pool import Pool
from .unreceived import Unreceived, log_failure

_UNAWAITED = "job %r failed before anyone awaited it (on_error or a group would receive it instead)"

_STATUS: dict[int, Status] = {
    DELAYED: "retrying",
    GRANTED: "running",
    RUNNING: "running",
    SUCCEEDED: "succeeded",
    FAILED: "failed",
    CANCELLED: "cancelled",
}


class Queued(Work, Job[Any]):
    """One record is both the job and its handle, which keeps a waiting job small."""

    __slots__ = ("__weakref__", "name", "on_settled")

    share: Backlog
    index: int
    name: Hashable
    on_settled: Callable[[Queued], None] | None  # its group's

    def __repr__(self) -> str:
        return f"<Job {self.id!r}: {self.status}>"

    @property
    def id(self) -> Hashable:
        if self.name is None:  # made on demand: nobody can ask for it without having read it
            self.name = f"job-{self.index}"
            while self.name in self.share.named:  # the user gave that id to another job
                self.name = f"{self.name}+"
            if self.state <= OUT:
                self.share.named[self.name] = self
        return self.name

    @property
    def status(self) -> Status:
        return _STATUS.get(self.state, "waiting")

    @property
    def priority(self) -> float:
        return -self.rank

    @priority.setter
    def priority(self, value: float) -> None:
        rank = -checks.priority(value)
        if self.state > GRANTED:
            raise RuntimeError(f"priority can be set only while a job waits, and {self!r} is not")
        self.share.admission.reprioritize(self, rank)
        self.share.requeued(self)

    @property
    def started_at(self) -> float | None:
        return None if self.started is None else self.share.admission.clock.on_loop(self.started)

    @property
    def time_left(self) -> float | None:
        if self.state != RUNNING or self.deadline is None or self.deadline == math.inf:
            return None
        return max(self.deadline - self.share.admission.clock.now(), 0)

    def cancel(self) -> bool:
        return bool(self.share.cancel([self], "the job was cancelled"))

    def ends(self, search: Search) -> bool:
        return self.share.admission.ends(self, search)

    async def settle(self) -> None:
        """Wait until the job is over."""
        backlog = self.share
        if self.state <= OUT:
            waiters = backlog.awaited.setdefault(self, Waiters())
            await waiters.wait(backlog.loop, self.ends)
            await backlog.loop.checkpoint_if_cancelled()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        await (self.settle() if self.state <= OUT else anyio.lowlevel.checkpoint())
        reraise(self.receive())
        return self.value

    def receive(self) -> BaseException | None:
        """The error of a settled job, which now counts as received."""
        self.share.unreceived.discard(self)
        return None if self.error is None else BaseException.with_traceback(self.error, self.value)


class Backlog(Pool):
    weighted = True

    def __init__(
        self,
        concurrency: float | None,
        limiter: BaseLimiter | None,
        max_pending: float,
        evict: bool,
        fail_fast: bool,
        on_error: Callable[[Job[Any], Exception], object] | None,
    ) -> None:
        super().__init__(concurrency, limiter)
        self.limiter, self.max_pending = limiter, max_pending
        self.fail_fast, self.on_error = fail_fast, on_error
        self.block: anyio.CancelScope | None = None  # while the block runs
        self.count = 0
        self.named: dict[Hashable, Queued] = {}  # live jobs
        self.awaited: dict[Queued, Waiters] = {}
        self.putters: OrderedDict[Waiters, None] = OrderedDict()
        self.unreceived = Unreceived()
        self.ran, self.total_wait, self.total_run = 0, 0.0, 0.0
        self._victims: Line[Queued] | None = Line() if evict else None  # lowest priority first
        self._victim_entries: dict[Queued, Entry] = {}
        self._pause_timer: Entry | None = None
        self._pausers: set[Task] = set()  # those who paused it with no end

    # Adding

    def check(self, fn: object, name: Hashable) -> None:
        checks.function(fn)
        if self.block is None or self.complete:
            when = "has closed" if self.ended or self.complete else "has not been entered"
            raise QueueClosed(f"the queue {when}: add jobs inside 'async with Queue() as queue'")
        if not self.loop.is_current():
            raise RuntimeError(
                "a queue belongs to its event loop: from a thread, use anyio.from_thread.run_sync"
            )
        if self.limiter is not None:
            refuse_wrapped(fn, self.limiter)
        if name is not None and checks.key(name, "id") in self.named:
            raise ValueError(
                f"id {checks.show(name)} belongs to a job that has not settled: "
                "choose another, or cancel that job first"
            )

    def check_room(self, count: int) -> None:
        """Refuse `count` more jobs if they would not fit even with every free slot taken."""
        free = 0 if self.paused else max(self.cap - self.used, 0)
        if self._victims is None and count > max(self.max_pending - self.pending, 0) + free:
            raise QueueFull(
                f"{count} more jobs do not fit the queue's max_pending of {self.max_pending}, "
                "so none was added: add fewer at a time, or raise max_pending"
            )

    @protected
    def add(
        self,
        fn: object,
        args: tuple[Any, ...],
        name: Hashable,
        front: bool,
        options: Options,
        joins: Callable[[Queued], None] | None = None,
    ) -> Queued:
        """`joins` is shown the job before anything can happen to it."""
        self.check(fn, name)
        full = self.pending >= self.max_pending
        if full and self._victims is None:
            raise QueueFull(
                f"the queue holds its max_pending of {self.max_pending} waiting jobs: "
                "use 'await queue.put(...)' to wait for room"
            )
        job = Queued(self, options, fn, args, copy_context(), self.count)
        job.name, job.on_settled = name, None
        self.count += 1
        if name is not None:
            self.named[name] = job
        if joins is not None:
            joins(job)
        if job.state != OUT:  # its group has been cancelled
            return job
        if not self.open:  # the block is being cancelled, and has yet to learn of it
            self.dropped(job, JobCancelled("the queue was stopped"))
            return job
        job.submit(front)
        if options.timeout is None and options.retry is None:
            job.options = PLAIN  # the job has taken the rest, and need not keep them twice
        if self._victims is not None:
            self.requeued(job)
            if full and self.pending > self.max_pending:
                self._evict(self._victims)
        if self.paused:
            self.changed.wake()
        return job

    def requeued(self, ticket: Queued) -> None:
        if self._victims is not None and ticket.state < GRANTED:
            self._spare(ticket)
            self._victim_entries[ticket] = self._victims.push(-ticket.rank, ticket.index, ticket)

    def _spare(self, job: Queued) -> None:
        if self._victims is not None and (entry := self._victim_entries.pop(job, None)):
            self._victims.remove(entry)

    def _evict(self, victims: Line[Queued]) -> None:
        while (entry := victims.first()) is not None:
            job = entry[2]
            if job.state < GRANTED:
                self.cancel([job], "the job was evicted from a full queue")
                return
            self._spare(job)

    async def room(self, turn: Waiters) -> None:
        """Wait until `turn` is the first of `putters`, and a job would fit."""

        def ends(search: Search) -> bool:
            fronts = list(self.admission.fronts(self))
            if self.pending < self.max_pending or not fronts:
                return True
            return any(self.admission.ends(ticket, search) for ticket in fronts)

        await self.loop.checkpoint()
        while self.open and (self.pending >= self.max_pending or next(iter(self.putters)) != turn):
            await turn.wait(self.loop, ends)
        await self.loop.checkpoint_if_cancelled()
        if not self.open:
            raise QueueClosed("the queue was stopped, and takes no more jobs")

    # Cancelling and settling

    @protected
    def cancel(self, jobs: list[Queued], reason: str) -> int:
        live = [job for job in jobs if job.state <= RUNNING]
        for job in live:
            job.interrupt(JobCancelled(reason))
        if waiting := [job for job in live if job.state < RUNNING]:
            self.admission.drop({job: JobCancelled(reason) for job in waiting})
        return len(live)

    def dropped(self, ticket: Work, error: Exception) -> None:
        super().dropped(ticket, error)
        self.feed()

    def feed(self) -> None:
        if self.putters and self.pending < self.max_pending:
            next(iter(self.putters)).wake()
        if self.changed.wakers and (self.paused or not (self.active or self.pending)):
            self.changed.wake()

    def settled(self, job: Queued) -> None:
        job.fn = job.context = None
        job.args = ()
        if job.started is not None:
            self.ran += 1
            self.total_wait += job.started - job.since
            self.total_run += self.admission.clock.now() - job.started
        if job.name is not None and self.named.get(job.name) is job:
            del self.named[job.name]
            if not self.named:
                self.named.clear()  # gives back the memory of a dict that was once large
        if self._victim_entries:
            self._spare(job)
        waiters = self.awaited.pop(job, None) if self.awaited else None
        if job.error is not None:
            self._unsuccessful(job, job.error, bool(waiters and waiters.wakers))
        if waiters is not None:
            waiters.wake()
        if (tell := job.on_settled) is not None:
            job.on_settled = None
            tell(job)

    def _unsuccessful(self, job: Queued, error: BaseException, awaited: bool) -> None:
        job.value = error.__traceback__  # so that each awaiter's traceback starts afresh
        if not isinstance(error, Exception):
            if job.state == FAILED:
                self.stop(error)
            job.state, job.value = CANCELLED, None
            job.error = JobCancelled("the queue was stopped")
        elif job.state == FAILED:
            if self.fail_fast:
                self.stop(error)
            if self.on_error is not None:
                try:
                    checks.call("on_error", self.on_error, job, error)
                except BaseException as fault:
                    self.stop(chain(fault, error))
            elif not self.fail_fast:
                expected = awaited or job.on_settled is not None
                self.unreceived.add(job, job.id, logged=not expected)
                if not expected:
                    log_failure(_UNAWAITED, job.id, error)

    def stop(self, error: BaseException | None = None) -> None:
        if error is not None and self.block is not None:
            self.block.cancel()
        super().stop(error)

    def take_error(self) -> BaseException | None:
        # After another error it becomes a note, which shows only a few of its errors.
        if (group := self.unreceived.take(to_raise=not self.errors)) is not None:
            self.errors.append(group)
        return super().take_error()

    # Pausing and joining

    def pause(self, seconds: float) -> None:
        timers = self.admission.timers
        until = self.admission.clock.now() + seconds
        if not self.paused or (self._pause_timer and until > self._pause_timer[0]):
            self._clear_pause_timer()
            if until < math.inf:
                self._pause_timer = timers.at(until, self._pause_over)
        if until == math.inf:
            self._pausers.add(self.loop.task())
        self.paused = True
        self.admission.recall(self)
        self.admission.dispatch()

    def _pause_over(self, _late: float) -> None:
        self._pause_timer = None
        self.unpause()

    def unpause(self) -> None:
        self._clear_pause_timer()
        self._pausers.clear()
        self.paused = False
        self.admission.offer(self)

    def _clear_pause_timer(self) -> None:
        if self._pause_timer is not None:
            self.admission.timers.remove(self._pause_timer)
            self._pause_timer = None

    def _refuse_pauser(self, what: str) -> None:
        if self.open and self.pending and self.loop.task() in self._pausers:
            raise Deadlock(
                f"{what} can never end: this task paused the queue, and {self.pending} job(s) "
                "wait. Call queue.resume() or queue.clear() first"
            )

    async def join(self, what: str) -> None:
        await anyio.lowlevel.checkpoint()
        if self.block is not None and self.loop.task() in self.workers:
            raise Deadlock(
                "join() can never end inside one of the queue's own jobs, since it waits for "
                "that job too: await the jobs that you need, or join from outside"
            )
        while self.active or self.pending or (self.putters and self.open):
            self._refuse_pauser(what)
            await self.changed.wait(self.loop, self.ends)
            await self.loop.checkpoint_if_cancelled()
