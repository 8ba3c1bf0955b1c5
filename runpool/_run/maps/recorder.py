"""Keeps a map's outcomes in its checkpoint, and hands back the results that are there already.

A job that has ended gives up its limiter's slot, but its place in the map stays taken and its
outcome stays unseen until it has been committed. So a crash repeats no more jobs than the map has
places. One task commits all that have ended in a pass of the loop, which costs little more than
committing one. It does so on the loop, as that waits for no disk; anything long goes to a thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from time import monotonic
from typing import Any

import anyio
import anyio.to_thread

from ..._admission.records import FAILED, REJECTED, SUCCEEDED
from ..._base.errors import JobCancelled, Rejected, is_outcome
from ..._base.loops import Waker, protected
from ..._checkpoint.change import Job
from ..._checkpoint.checkpoint import Checkpoint
from ..._checkpoint.store import MISSING, Store
from ..._pushback import start_as_suspect
from ..job import JobRecord
from ..responses import error_in
from ..tasks.pool import Pool

_QUICK = 512 << 10  # bytes that the store can go through without holding up the loop
_LONGEST_READ = 0.005  # seconds for which items are looked up before other tasks may run


def _is_failure(error: BaseException) -> bool:
    """A wrapper inside the job may raise one of these two, though nothing was tried."""
    return is_outcome(error) and not isinstance(error, Rejected | JobCancelled)


class Recorder:
    def __init__(
        self, pool: Pool, given: Any, fn: Any, key: object, deliver: Callable[[JobRecord], None]
    ) -> None:
        """`given` is the user's `checkpoint` option."""
        self._checkpoint = given if isinstance(given, Checkpoint) else Checkpoint(given)
        self._job = Job(fn, key, self._checkpoint)
        self.ready = False  # whether the map may read
        self._pool, self._deliver = pool, deliver
        pool.submitter.keeps_places = True
        self._waker: Waker | None = None  # once it runs
        self._ended: list[JobRecord] = []  # whose outcomes wait for the next commit
        self._read_until = math.inf  # while items are being looked up in this pass of the loop

    def open_store(self, items: Any) -> AbstractContextManager[object]:
        """Gives what closes the store, in case `run` never does."""
        self._store = Store(self._checkpoint, self._job, items)
        return closing(self._store)

    def look_up(self, job: Any) -> bool:
        """Give a new job its stored value and return True, or else what is known of its past."""
        if self._read_until == math.inf:
            self._read_until = monotonic() + _LONGEST_READ
            self.wake()
        value = self._store.look_up(job.args[0], job.index)
        if monotonic() > self._read_until:
            self.ready = False
        if value is not MISSING:
            job.value = value
        elif self._store.was_suspect(job.index):
            start_as_suspect(job)
        return value is not MISSING

    def job_ended(self, job: Any) -> bool:
        """Return whether its outcome is held back, to be delivered once it is committed."""
        self.wake()
        store, error = self._store, job.error
        try:
            if job.state == SUCCEEDED and (error := error_in(job.value)) is None:
                store.add_result(job.index, job.value)
            elif job.state in (SUCCEEDED, FAILED) and _is_failure(error):
                # One that fails as it waits has not had the attempt that it waited for.
                attempts = max(job.attempt - (job.started is None), 1)
                store.add_failure(job.index, error, attempts, job.was_suspect)
            elif job.state in (FAILED, REJECTED):
                store.pass_over(job.index)
        except BaseException as fault:
            self._pool.stop(fault)
            return True
        if is_held_back := job.state in (SUCCEEDED, FAILED):
            self._ended.append(job)
        return is_held_back

    def wake(self) -> None:
        if self._waker is not None:
            self._waker.wake()

    @protected
    async def run(self) -> None:
        """It outlasts any cancellation, since a job may yet return as it is being cancelled."""
        pool, store = self._pool, self._store
        self._waker = pool.loop.waker()
        with anyio.CancelScope(shield=True):
            await self._call(store.start, store.work_to_start)
            while pool.open or pool.submitter.active or self._ended or store.has_changes:
                store.rest()
                self._read_until = math.inf
                if self._ended or store.has_changes:
                    await self._commit()
                elif not self.ready:
                    self.ready = True
                    pool.workers.request_feed()
                else:
                    with suppress(pool.loop.cancelled):  # asyncio's shutdown cancels every task
                        await self._waker.wait()
            store.rest()
            await self._call(store.close, store.unflushed)

    async def _commit(self) -> None:
        pool, store = self._pool, self._store
        jobs, self._ended, changes = self._ended, [], store.take_changes()
        if (work := store.work_to_commit(changes)) > _QUICK:
            self.ready = False  # a read would keep the log from starting afresh
        is_committed = await self._call(partial(store.commit, changes), work)
        for job in jobs:
            if is_committed or job.error is not None:
                self._deliver(job)
        pool.scheduler.free_places(pool.submitter, len(jobs))
        pool.workers.request_feed()

    async def _call(self, method: Callable[[], None], work: int) -> bool:
        """Return whether it worked. If not, the map is stopped."""

        def call() -> None:
            try:
                method()
                endings.append(None)
            except Exception as error:
                endings.append(error)

        endings: list[Exception | None] = []
        if work <= _QUICK:
            call()
        while not endings:
            with suppress(self._pool.loop.cancelled):  # raised before the thread, or after it
                await anyio.to_thread.run_sync(call, limiter=anyio.CapacityLimiter(1))
        if endings[0] is not None:
            self._pool.stop(endings[0])
        return endings.pop() is None
