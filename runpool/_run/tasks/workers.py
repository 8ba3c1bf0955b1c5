"""Workers: tasks that are started as slots are granted, and each run job after job."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from itertools import count
from typing import Any

from ..._admission.records import GRANTED, NOT_BEGUN, RUNNING, SUCCEEDED
from ..._base.loops import Waker, protected
from ..attempt import finish_raised
from ..job import JobRecord
from .guard import NOTHING
from .reuse import footprint, needs_a_task_each
from .roles import Employer, JobSource
from .stepping import Fetch, Steps

MOST_IDLE = 128  # more idle workers than this exit, so a burst does not leave its tasks behind

_next_name = map("runpool worker {}".format, count(1)).__next__


class Workers:
    """Sees to it that each granted job has a worker on its way."""

    def __init__(self, pool: Employer, source: JobSource) -> None:
        self.timeout: float | None = None  # for jobs that set none
        # May load the next item into a job that has just returned, and then says True.
        self.reload: Callable[[Any], bool] | None = None
        self.fetch: Fetch | None = None  # see `Steps`
        self.ready: deque[JobRecord] = deque()  # granted; any that no longer is, is skipped
        self.free = 0  # workers that will call `feed` and look at `ready` before they next park
        self.past_deadline = False  # whether a deadline has passed that the loop has yet to act on
        self._pool, self._source = pool, source
        self._idle: dict[Waker, None] = {}

    def assign(self, job: JobRecord) -> None:
        if needs_a_task_each(self._pool.loop):
            worker = _Worker(self._pool, self, self._source, job)
            self._pool.start_member(worker.work, _next_name(), job.context)
            return
        self.ready.append(job)
        if len(self.ready) > self.free and job.submitter.starting > self.free:
            self._wake_worker()

    def request_feed(self) -> None:
        """Have some worker call the source's `feed`."""
        self._source.needs_feeding = True  # in case the only free worker has just done so
        if not self.free:
            self._wake_worker()

    def dismiss_idle(self) -> None:
        for waker in self._idle:
            waker.wake()

    def _wake_worker(self) -> None:
        if self._pool.open:
            self.free += 1
            if self._idle:
                self._idle.popitem()[0].wake()
            else:
                worker = _Worker(self._pool, self, self._source, None)
                self._pool.start_member(worker.work, _next_name())

    def keeps_idle_worker(self) -> bool:
        """A worker has nothing to do, and is no longer free. It must park, or else exit."""
        self.free -= 1
        self._pool.review_waiters()
        if not self._pool.open or len(self._idle) >= MOST_IDLE:
            return False
        if not self._source.expects_more():
            while self._idle:
                self._wake_worker()  # each finds nothing to do, and exits
            return False
        return True

    async def park_worker(self) -> None:
        """Wait to be needed."""
        self._idle[waker := self._pool.loop.waker()] = None
        try:
            await waker.wait()
        finally:
            if self._idle.pop(waker, True) is None:  # nobody needed it: it was cancelled
                self.free += 1

    def retire_worker(self) -> None:
        """A free worker is leaving for good. Another must do what it was counted on for."""
        self._source.feed()
        self.free -= 1
        if min(len(self.ready), self._pool.submitter.starting) > self.free:
            self._wake_worker()
        elif self._source.needs_feeding:
            self.request_feed()
        self._pool.review_waiters()


class _Worker:
    """One task. It counts as free from its start to its end, except while it has a job."""

    __slots__ = (
        "_clean", "_clean_in_job", "_footprint", "_guard", "_has_had_a_job", "_job", "_loop",
        "_must_yield", "_own_job", "_pool", "_reload", "_reusable", "_scheduler", "_source",
        "_workers",
    )  # fmt: skip

    def __init__(
        self, pool: Employer, workers: Workers, source: JobSource, own_job: JobRecord | None
    ) -> None:
        self._pool, self._workers, self._source = pool, workers, source
        self._loop, self._scheduler, self._reload = pool.loop, pool.scheduler, workers.reload
        self._own_job = own_job  # if the task was made for one job, and must run no other
        self._job: JobRecord | None = None
        self._reusable = own_job is None
        self._must_yield = self._has_had_a_job = False

    @protected
    async def work(self) -> None:
        pool = self._pool
        async with pool.membership() as guard:  # which also absorbs a cancellation
            self._guard = guard
            if self._reusable:
                self._footprint = footprint(self._loop, guard.task)
                self._clean = self._footprint()
                self._clean_in_job = self._clean + 1  # the 1 is `job.task`
            else:
                self._workers.free += 1  # `assign` has not counted it
            while await self._wait_for_job():
                try:
                    await self._steps()
                except BaseException as error:
                    self._fail(error)
                self._job, self._has_had_a_job = None, True
                if guard.used:
                    self._reusable = False
                elif guard.timeout is not None:
                    guard.set_timeout(None)
            if self._reusable and pool.open:  # it has parked for the last time
                return
        self._workers.retire_worker()

    def _steps(self) -> Steps:
        if self._reusable:
            return Steps(self._begin(), self._guard, self._next_job, None, self._workers.fetch)
        # With a task factory, the task's own context has the factory's part too.
        return Steps(self._begin(), self._guard, self._finish, copy_context())

    async def _wait_for_job(self) -> bool:
        """Put a granted job in `_job`, to be begun at once. Return False if it is time to go."""
        pool, workers, loop = self._pool, self._workers, self._loop
        if self._own_job is not None:
            self._job, self._own_job = self._own_job, None
            self._source.feed()
            while pool.open and loop.is_doomed(self._guard.task):
                await loop.checkpoint()
            return pool.open and self._may_begin(self._job)
        while pool.open and self._reusable:
            self._source.feed()
            if (
                self._must_yield
                or workers.past_deadline
                or (self._source.needs_feeding and not workers.ready)
            ):
                # Jobs that never await must not starve others, or outrun a deadline.
                workers.past_deadline, self._must_yield = pool.is_overdue(), False
                await loop.checkpoint()
            elif not workers.ready:
                if not workers.keeps_idle_worker():
                    break
                await workers.park_worker()
            elif loop.doomed and loop.is_doomed(self._guard.task):
                await loop.checkpoint()
            elif self._has_had_a_job and self._footprint() != self._clean:
                self._reusable = False
            elif self._take_ready_job():
                return True
        return False

    def _take_ready_job(self) -> bool:
        ready = self._workers.ready
        while ready and self._pool.open:
            self._job = ready.popleft()
            if self._may_begin(self._job):
                return True
        self._job = None
        return False

    def _may_begin(self, job: JobRecord) -> bool:
        scheduler = self._scheduler
        return job.state == GRANTED and (not scheduler.limits.revocable or scheduler.confirm(job))

    def _begin(self) -> JobRecord:
        job: Any = self._job
        workers, guard = self._workers, self._guard
        workers.free -= 1
        if self._source.needs_feeding:
            workers.request_feed()
        job.guard = guard
        self._scheduler.begin(job, guard.task)
        timeout = job.options.timeout or workers.timeout
        if timeout is not None or guard.timeout is not None:
            guard.set_timeout(timeout)
        return job  # type: ignore[no-any-return]

    def _next_job(self, job: JobRecord, waited: bool) -> JobRecord | None:
        """`job` has returned. Going straight on saves leaving `Steps` and coming back."""
        guard, footprint, reload = self._guard, self._footprint, self._reload
        go_on = waited and footprint() == self._clean_in_job and not guard.used
        if go_on and reload is not None and not self._loop.doomed and reload(job):
            if guard.timeout is not None:
                guard.set_timeout(guard.timeout)
            return job
        self._finish(job, waited)
        if (
            go_on
            and not (self._workers.past_deadline or self._loop.doomed)
            and self._take_ready_job()
        ):
            return self._begin()
        return None

    def _finish(self, job: JobRecord, waited: bool) -> None:
        self._workers.free += 1
        self._must_yield = not waited
        self._scheduler.finish(job, SUCCEEDED, None, self._source.feed)

    def _fail(self, error: BaseException) -> None:
        job, pool, workers = self._job, self._pool, self._workers
        if job is None or job.state != RUNNING:  # it is a subscriber's exit request
            raise error
        self._must_yield = self._guard.awaited is NOTHING  # it has failed without ever waiting
        self._guard.stepped, self._guard.awaited = None, NOTHING
        self._reusable = self._reusable and isinstance(error, Exception)
        workers.free += 1
        retry = job.retry if pool.allows_retries and not pool.errors else None
        finish_raised(job, error, retry, stopping=not pool.open, then=self._source.feed)
        if not pool.open and job.state in NOT_BEGUN:  # it was lined up for a retry
            pool.scheduler.withdraw_all(pool.submitter, "the work was stopped")
