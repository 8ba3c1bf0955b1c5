"""Workers: tasks that are started as slots are granted, and each run job after job."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from .._admission.ticket import GRANTED, PENDING, RUNNING, SUCCEEDED
from .._base.loops import Task, Waker, overdue
from .._values.retry import Retry
from .attempt import finish_raised
from .guard import Guard
from .job import JobRecord
from .reuse import footprint, needs_a_task_each
from .stepping import Steps

if TYPE_CHECKING:
    from .pool import JobSource, Pool

MOST_IDLE = 128  # more idle workers than this exit, so a burst does not leave its tasks behind

_next_name = map("runpool worker {}".format, count(1)).__next__


class Workers:
    """Sees to it that each granted job has a worker on its way."""

    def __init__(self, pool: Pool, source: JobSource) -> None:
        self.timeout: float | None = None  # for jobs that set none
        self.retry: Retry | None = None  # likewise
        # May load the next item into a job that has just returned, and then says True.
        self.reload: Callable[[Any], bool] | None = None
        self._pool, self._source = pool, source
        self._ready: deque[JobRecord] = deque()  # granted; any that no longer is, is skipped
        self._free = 0  # workers that will call `_feed` and look at `_ready` before they next park
        self._idle: dict[Waker, None] = {}
        self._more_to_read = False  # whether the source stopped feeding only to let others run
        self._overdue = False  # whether a deadline has passed that the loop has yet to act on

    def assign(self, job: JobRecord) -> None:
        pool = self._pool
        if needs_a_task_each(pool.loop):
            pool.spawn(partial(pool.as_member, partial(self._work, job)), _next_name(), job.context)
            return
        self._ready.append(job)
        if len(self._ready) > self._free < job.submitter.starting:
            self._wake_worker()

    def request_feed(self) -> None:
        """Have some worker call the source's `feed`."""
        if not self._free:
            self._wake_worker()

    def dismiss_idle(self) -> None:
        for waker in self._idle:
            waker.wake()

    def _wake_worker(self) -> None:
        if self._pool.open:
            self._free += 1
            if self._idle:
                self._idle.popitem()[0].wake()
            else:
                work = partial(self._pool.as_member, partial(self._work, None))
                self._pool.spawn(work, _next_name())

    def _feed(self, _: object = None) -> None:
        self._more_to_read = self._source.feed()

    async def _park_worker(self) -> bool:
        """Wait to be needed. Return False, no longer counted as free, to exit instead."""
        self._free -= 1
        self._pool.review_waiters()
        if not self._pool.open or len(self._idle) >= MOST_IDLE:
            return False
        if not self._source.expects_more():
            while self._idle:
                self._wake_worker()  # each finds nothing to do, and exits
            return False
        self._idle[waker := self._pool.loop.waker()] = None
        try:
            await waker.wait()
        finally:
            if self._idle.pop(waker, True) is None:  # nobody needed it: it was cancelled
                self._free += 1
        return True

    def _retire_worker(self) -> None:
        """A free worker is leaving for good. Another must do what it was counted on for."""
        self._feed()
        self._free -= 1
        if min(len(self._ready), self._pool.submitter.starting) > self._free:
            self._wake_worker()
        elif self._more_to_read:
            self.request_feed()
        self._pool.review_waiters()

    async def _work(self, own_job: JobRecord | None, task: Task, guard: Guard) -> None:
        """One worker's life. If its task was made for `own_job`, it runs only that."""
        pool, ready, reload = self._pool, self._ready, self.reload
        loop, scheduler = pool.loop, pool.scheduler
        current: JobRecord | None = None
        reusable, must_yield = own_job is None, False

        def begin(job: JobRecord) -> JobRecord:
            nonlocal current
            self._free -= 1
            if self._more_to_read:
                self.request_feed()
            current, job.guard = job, guard
            scheduler.begin(job, task)
            timeout = job.options.timeout or self.timeout
            if timeout is not None or guard.timeout is not None:
                guard.set_timeout(timeout)
            return job

        def next_job(job: JobRecord, waited: bool) -> JobRecord | None:
            """`job` has returned. Going on from here saves leaving `Steps` and coming back."""
            nonlocal must_yield
            must_yield = not waited
            # The 1 is `job.task`.
            go_on = waited and reusable and marks() == clean + 1 and not guard.used
            if go_on and reload is not None and not loop.doomed and reload(job):
                if guard.timeout is not None:
                    guard.set_timeout(guard.timeout)
                return job
            self._free += 1
            scheduler.finish(job, SUCCEEDED, None, self._feed)
            while go_on and ready and pool.open and not (self._overdue or loop.doomed):
                if (job := ready.popleft()).state == GRANTED:
                    return begin(job)
            return None

        async def run(job: JobRecord) -> None:
            nonlocal current, reusable
            try:
                context = None if own_job is None else copy_context()  # with the factory's part
                await Steps(begin(job), task, guard, next_job, context)
            except BaseException as error:
                if current is None or current.state != RUNNING:  # a subscriber's exit request
                    raise
                reusable = False
                self._fail(current, error)
            finally:
                current = None
            if guard.used:
                reusable = False
            elif guard.timeout is not None:
                guard.set_timeout(None)

        marks = footprint(task)
        clean = marks()
        try:
            if own_job is not None:
                self._free += 1
                while pool.open and loop.is_doomed(task):
                    await loop.checkpoint()
                if pool.open and own_job.state == GRANTED:
                    await run(own_job)
            while pool.open and reusable:
                self._feed()
                if must_yield or self._overdue or (self._more_to_read and not ready):
                    # Jobs that never await must not starve others, or outrun a deadline.
                    self._overdue, must_yield = overdue(), False
                    await loop.checkpoint()
                elif not ready:
                    if not await self._park_worker():
                        return
                elif loop.doomed and loop.is_doomed(task):
                    await loop.checkpoint()
                elif marks() != clean:
                    await loop.checkpoint()  # until then, trio refers to a task that has slept
                    reusable = marks() == clean
                elif pool.open and ready[0].state == GRANTED:
                    await run(ready.popleft())
                else:
                    ready.popleft()
        except loop.cancelled:
            pass  # by a stray task.cancel() between jobs, unless the pool is stopping
        self._retire_worker()

    def _fail(self, job: JobRecord, error: BaseException) -> None:
        pool = self._pool
        self._free += 1
        retry = None if pool.errors else job.options.retry or self.retry
        finish_raised(job, error, retry, stopping=not pool.open, then=self._feed)
        if not pool.open and job.state in PENDING:  # it was lined up for a retry
            pool.scheduler.withdraw_all(pool.submitter, "the work was stopped")
