"""Keeps a batch's successes in its checkpoint, and hands back those that are there already.

A job that has returned gives up its limiter's slot, but its place in the batch stays taken and its
result stays unseen until it has been committed. So a crash repeats no more jobs than the batch has
places. One task commits all that have returned in a turn of the loop, which costs little more than
committing one. It does so on the loop, as that waits for no disk; anything long goes to a thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import anyio
import anyio.to_thread

from .._base.loops import protected
from .._checkpoint.store import MISSING, Name, Row, Store
from .job import JobRecord
from .pool import Pool

_QUICK = 512 << 10  # bytes that the store can go through without holding up the loop
_LONGEST_READ = 0.005  # seconds for which items are looked up before other tasks get a turn


class Keeper:
    def __init__(self, pool: Pool, store: Store, deliver: Callable[[JobRecord], None]) -> None:
        self.ready = False  # whether the batch may read
        self._pool, self._store, self._deliver = pool, store, deliver
        self._waker = pool.loop.waker()
        self._names: dict[int | None, Name] = {}  # of the jobs that have not ended, by index
        self._returned: list[JobRecord] = []
        self._rows: list[Row] = []
        self._read_until = math.inf  # while items are being looked up in this turn of the loop

    def look_up(self, index: int, item: object) -> Any:
        """The item's stored value, or MISSING if it is to be run."""
        if self._read_until == math.inf:
            self._read_until = monotonic() + _LONGEST_READ
            self.wake()
        name = self._store.name(item, index)
        if (value := self._store.claim(name)) is MISSING:
            self._names[index] = name
        if monotonic() > self._read_until:
            self.ready = False
        return value

    def job_ended(self, job: JobRecord) -> None:
        name = self._names.pop(job.index)
        self.wake()
        if job.error is None:
            try:
                self._rows.append(self._store.encode(name, job.value))
                self._returned.append(job)
            except BaseException as error:
                self._pool.stop(error)

    def wake(self) -> None:
        self._waker.wake()

    @protected
    async def run(self) -> None:
        """It outlasts any cancellation, since a job may yet return as it is being cancelled."""
        pool, store = self._pool, self._store
        with anyio.CancelScope(shield=True):
            await self._call(store.start, store.work_to_start)
            while pool.open or pool.submitter.active or self._rows:
                store.rest()
                self._read_until = math.inf
                if self._rows:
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
        jobs, rows, self._returned, self._rows = self._returned, self._rows, [], []
        if (work := store.work_to_add(rows)) > _QUICK:
            self.ready = False  # a read would keep the log from starting afresh
        if await self._call(partial(store.add, rows), work):
            for job in jobs:
                self._deliver(job)
        pool.scheduler.free_places(pool.submitter, len(jobs))
        pool.workers.request_feed()

    async def _call(self, method: Callable[[], None], work: int) -> bool:
        """Return whether it worked. If not, the batch is stopped."""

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
