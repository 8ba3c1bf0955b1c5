"""The engine of a `Queue`: a pool whose jobs are added one by one, and each have a handle."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextvars import copy_context
from typing import Any, NoReturn

import anyio.lowlevel
from outcome import Error, Value

from ..._admission import deadlock
from ..._admission.records import CANCELLED, ENDED, NEW, PENDING, RUNNING
from ..._admission.scheduler import Scheduler
from ..._base import checks
from ..._base.errors import Deadlock, JobCancelled, QueueClosed, QueueFull
from ..._base.line import Entry, Line
from ..._base.loops import Task, protected
from ..._base.raising import chain
from ..._base.waits import Search, Waiters
from ..._values.events import QueueStatistics, Statistics
from ..._values.handle import Job
from ..._values.options import DEFAULT_OPTIONS, JobOptions
from ..._values.pushback import Adaptive
from ..._values.retry import Retry
from ..job import check_job_function, enough_for
from ..tasks.guard import Guard, new_guard
from ..tasks.pool import Pool
from .job import QueueJob
from .unreceived import Unreceived, log_failure

_UNAWAITED = "job %r failed before anyone awaited it (on_error or a group would receive it instead)"


class _Evictable:
    """The jobs that wait, lowest priority first. One that has since started is skipped."""

    def __init__(self) -> None:
        self._line: Line[QueueJob] = Line()
        self._entries: dict[QueueJob, Entry] = {}

    def update(self, job: QueueJob) -> None:
        if (entry := self._entries.pop(job, None)) is not None:
            self._line.remove(entry)
        if job.state in PENDING:
            self._entries[job] = self._line.push(-job.rank, job.index, job)

    def first(self) -> list[QueueJob]:
        while (entry := self._line.first()) is not None and entry[2].state not in PENDING:
            self.update(entry[2])
        return [] if entry is None else [entry[2]]


class QueueEngine:
    retry: Retry | None = None  # for jobs that set none

    def __init__(
        self,
        concurrency: float | Adaptive | None,
        scheduler: Scheduler | None,
        max_pending: float,
        evict: bool,
        fail_fast: bool,
        on_error: Callable[[Job[Any], Exception], object] | None,
    ) -> None:
        self.pool = pool = Pool(self, scheduler, concurrency, weighted=True)
        self.scheduler, self.submitter = pool.scheduler, pool.submitter
        self.block: Guard | None = None  # around the user's block, while that runs
        self.awaited: dict[QueueJob, Waiters] = {}
        self.unreceived = Unreceived()
        self._ran, self._total_wait, self._total_run = 0, 0.0, 0.0
        self._entered = False
        self._first_pause = 0.0  # asked for before it was entered
        self._pausers: set[Task] = set()  # those who have paused it with no end
        self._in_wait_until: dict[Waiters, None] = {}
        self._max_pending, self._fail_fast, self._on_error = max_pending, fail_fast, on_error
        self._evictable = _Evictable() if evict else None
        self.needs_feeding = False
        self._count = 0
        self._enough: Callable[[], float] | None = None  # `enough_for` every job so far, if alike
        self._named: dict[Hashable, QueueJob] = {}
        self._putters: OrderedDict[Waiters, None] = OrderedDict()

    # Its life

    async def enter(self) -> None:
        if self._entered:
            raise RuntimeError("a Queue can be entered only once: make a new one")
        self.pool.prepare()
        self._entered = True
        await self.pool.enter_block()
        self.block = await new_guard(self.pool.loop).__aenter__()
        seconds, self._first_pause = self._first_pause, 0.0
        if seconds:
            self.pause(seconds)

    async def leave(self, error: BaseException | None) -> None:
        """Wait for the jobs or, after an error, cancel them. Raises what has gone wrong."""
        assert self.block is not None
        block, pool, late = self.block, self.pool, None
        try:
            try:
                if error is None:
                    await self.join("leaving the block")
                    pool.close()
            finally:
                pool.stop()
                await block.__aexit__()
        except BaseException as raised:
            late = raised
            raise
        finally:
            try:
                await pool.leave_block(late if error is None else error, self._take_error)
            finally:
                self.block = late = None
                for waiters in self._in_wait_until:
                    waiters.wake()

    def opened(self) -> None: ...

    def stopping(self, error: BaseException | None) -> None:
        if error is not None and self.block is not None:
            self.block.cancel()

    def _take_error(self) -> BaseException | None:
        # After another error they become a note, which shows only a few of them.
        if (group := self.unreceived.take(to_raise=not self.pool.errors)) is not None:
            self.pool.errors.append(group)
        return self.pool.take_error()

    # Ids

    def find(self, name: Hashable) -> QueueJob | None:
        job = self._named.get(checks.key(name, "id"))
        return None if job is None or job.state in ENDED else job

    def make_up_id(self, job: QueueJob) -> str:
        name = f"job-{job.index}"
        while name in self._named:  # the user gave that id to another job
            name += "+"
        if job.state not in ENDED:
            self._named[name] = job
        return name

    # Adding

    def check(self, fn: object, name: Hashable, options: JobOptions) -> None:
        check_job_function(fn, self.scheduler)
        if self.scheduler.limits.key_rules.limits_keys:
            self.scheduler.limits.require_key(options)
        pool = self.pool
        if self.block is None or pool.complete:
            when = "has closed" if pool.ended or pool.complete else "has not been entered"
            raise QueueClosed(f"the queue {when}: add jobs inside 'async with Queue() as queue'")
        if not pool.loop.is_current():
            raise RuntimeError(
                "a queue belongs to its event loop: from a thread, use anyio.from_thread.run_sync"
            )
        if name is not None and self.find(name) is not None:
            raise ValueError(
                f"id {checks.show(name)} belongs to a job that has not settled: "
                "choose another, or cancel that job first"
            )
        if self._enough is not None or not self._count:
            enough, weighted = enough_for(fn), options.weight > 1 or options.computes("weight")
            is_alike = not weighted and (enough == self._enough or not self._count)
            self._enough = enough if is_alike else None
            ceiling = None if self._enough is None else self._enough()
            if ceiling != self.submitter.ceiling:
                self.scheduler.controls.set_ceiling(self.submitter, ceiling)

    def check_room(self, count: int) -> None:
        """Refuse `count` more jobs if they would not fit even with every free slot taken."""
        submitter = self.submitter
        free = 0 if submitter.paused else max(submitter.cap - submitter.used, 0)
        if self._evictable is None and count > max(self._max_pending - submitter.pending, 0) + free:
            self._refuse(
                count,
                f"{count} more jobs do not fit the queue's max_pending of {self._max_pending}, "
                "so none was added: add fewer at a time, or raise max_pending",
            )

    def _refuse(self, jobs: int, why: str) -> NoReturn:
        self.scheduler.turn_away(self.submitter, error := QueueFull(why), jobs)
        raise error

    @protected
    def add(
        self,
        fn: object,
        args: tuple[Any, ...],
        name: Hashable,
        front: bool,
        options: JobOptions,
        join_group: Callable[[QueueJob], None] | None = None,
    ) -> QueueJob:
        """`join_group` is shown the job before anything can happen to it, and may cancel it."""
        self.check(fn, name, options)
        submitter, evictable = self.submitter, self._evictable
        full = submitter.pending >= self._max_pending
        if full and evictable is None:
            self._refuse(
                1,
                f"the queue holds its max_pending of {self._max_pending} waiting jobs: "
                "use 'await queue.put(...)' to wait for room",
            )
        job = QueueJob(self.scheduler, submitter, self._count, options, fn, args, copy_context())
        job.engine, job.name, job.tell_group, job.traceback = self, name, None, None
        self._count += 1
        if name is not None:
            self._named[name] = job
        if join_group is not None:
            join_group(job)
        if not self.pool.open:  # the block is being cancelled, and has yet to learn of it
            self.cancel([job], "the queue was stopped")
        if job.state != NEW:
            return job
        job.submit(front)
        if options.timeout is None and options.retry is None:
            job.options = DEFAULT_OPTIONS  # the job has taken the rest, and need not keep it twice
        if evictable is not None:
            evictable.update(job)
            if full and submitter.pending > self._max_pending:
                self.cancel(evictable.first(), "the job was evicted from a full queue")
        if submitter.paused:
            self.pool.changed.wake()
        return job

    @protected
    async def put(
        self, fn: object, args: tuple[Any, ...], name: Hashable, front: bool, options: JobOptions
    ) -> QueueJob:
        """`add`, once those who came before have, and a job would fit."""
        self.check(fn, name, options)
        pool = self.pool
        self._putters[putter := Waiters()] = None
        try:
            await pool.loop.checkpoint()
            while pool.open and not (self._has_room() and next(iter(self._putters)) is putter):
                await putter.wait(pool.loop, self._can_get_room)
            await pool.loop.checkpoint_if_cancelled()
            if not pool.open:
                raise QueueClosed("the queue was stopped, and takes no more jobs")
            return self.add(fn, args, name, front, options)
        finally:
            del self._putters[putter]
            self.feed()

    def _has_room(self) -> bool:
        return self.submitter.pending < self._max_pending

    def _can_get_room(self, search: Search) -> bool:
        next_up = list(self.submitter.fronts())
        return (
            self._has_room()
            or not next_up
            or any(deadlock.can_finish(self.scheduler, t, search) for t in next_up)
        )

    def feed(self, _: object = None) -> None:
        """A queue has no input to read, but it may have someone to wake."""
        self.needs_feeding = False
        if self._putters and self._has_room():
            next(iter(self._putters)).wake()
        submitter = self.submitter
        if submitter.paused or not (submitter.active or submitter.pending):
            self.pool.changed.wake()

    def expects_more(self) -> bool:
        return bool(self.submitter.active or self.submitter.pending)

    # Cancelling and ending

    @protected
    def cancel(self, jobs: list[QueueJob], reason: str) -> int:
        live = [job for job in jobs if job.state not in ENDED]
        for job in live:
            job.interrupt(JobCancelled(reason))
        if not_begun := {job: JobCancelled(reason) for job in live if job.state != RUNNING}:
            self.scheduler.withdraw(not_begun)
        return len(live)

    def job_changed(self, job: QueueJob | None) -> None:
        if job is not None and self._evictable is not None:
            self._evictable.update(job)
        if self.pool.loop.waits and self.submitter.pending:
            self.pool.workers.request_feed()  # which ends in a look for a deadlock

    def job_ended(self, job: QueueJob) -> None:
        job.fn = job.context = job.guard = None
        job.args = ()
        if job.started is not None:
            self._ran += 1
            self._total_wait += job.started - job.since
            self._total_run += self.scheduler.clock.now() - job.started
        else:  # no worker had it, so none will call this
            self.feed()
        if job.name is not None and self._named.get(job.name) is job:
            del self._named[job.name]
            if not self._named:
                self._named.clear()  # gives back the memory of a dict that was once large
        if self._evictable is not None:
            self._evictable.update(job)
        waiters = self.awaited.pop(job, None) if self.awaited else None
        if job.error is not None:
            self._unsuccessful(job, job.error, bool(waiters and waiters.wakers))
        if waiters is not None:
            waiters.wake()
        if (tell_group := job.tell_group) is not None:
            job.tell_group = None
            tell_group(job)

    def _unsuccessful(self, job: QueueJob, error: BaseException, awaited: bool) -> None:
        job.traceback = error.__traceback__
        if job.state == CANCELLED:
            return
        if not isinstance(error, Exception):  # an exit request
            self.pool.stop(error)
            return
        if self._fail_fast:
            self.pool.stop(error)
        if self._on_error is not None:
            try:
                checks.call("on_error", self._on_error, job, error)
            except BaseException as fault:
                self.pool.stop(chain(fault, error))
        elif not self._fail_fast:
            expected = awaited or job.tell_group is not None
            self.unreceived.add(job, job.id, logged=not expected)
            if not expected:
                log_failure(_UNAWAITED, job.id, error)

    # Pausing

    def pause(self, seconds: float) -> None:
        if not self._entered:
            self._first_pause = max(self._first_pause, seconds)
        elif self.pool.open:
            if seconds == math.inf:
                self._pausers.add(self.pool.loop.task())
            self.scheduler.controls.pause_submitter(self.submitter, seconds)

    def resume(self) -> None:
        self._first_pause = 0.0
        self._pausers.clear()
        if self.pool.open:
            if self.scheduler.private:
                self.scheduler.controls.resume()
            self.scheduler.controls.resume_submitter(self.submitter)

    # Watching and waiting

    def statistics(self) -> QueueStatistics:
        counts, ran = self.scheduler.reporter.statistics(self.submitter), self._ran or 1
        fields = {name: getattr(counts, name) for name in Statistics.__slots__}
        fields["paused"] = counts.paused or self._first_pause > 0
        return QueueStatistics(
            **fields, mean_wait=self._total_wait / ran, mean_run=self._total_run / ran
        )

    async def wait_until(self, predicate: Callable[[QueueStatistics], object]) -> QueueStatistics:
        waiters = Waiters()
        found: list[Value[QueueStatistics] | Error] = []

        def look(_: object = None) -> None:
            try:
                if not found and checks.call("predicate", predicate, now := self.statistics()):
                    found.append(Value(now))
            except Exception as error:
                found.append(Error(error))
            if found:
                waiters.wake()

        unwatch = self.scheduler.reporter.watch(self.submitter, look)
        self._in_wait_until[waiters] = None
        try:
            look()
            await anyio.lowlevel.checkpoint()
            if not found and self.block is not None:
                await waiters.wait(self.pool.loop)
        finally:
            unwatch()
            del self._in_wait_until[waiters]
        if not found:
            raise QueueClosed("the queue is closed, and the predicate never became true")
        return found.pop().unwrap()

    async def join(self, what: str) -> None:
        await anyio.lowlevel.checkpoint()
        pool, submitter = self.pool, self.submitter
        if self.block is not None and pool.loop.task() in pool.members:
            raise Deadlock(
                "join() can never end inside one of the queue's own jobs, since it waits for "
                "that job too: await the jobs that you need, or join from outside"
            )
        while submitter.active or submitter.pending or (self._putters and pool.open):
            if pool.open and submitter.pending and pool.loop.task() in self._pausers:
                raise Deadlock(
                    f"{what} can never end: this task paused the queue, and {submitter.pending} "
                    "job(s) wait. Call queue.resume() or queue.clear() first"
                )
            await pool.changed.wait(pool.loop, pool.can_finish)
            await pool.loop.checkpoint_if_cancelled()
