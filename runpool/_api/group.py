"""`Group`: some of a queue's jobs, awaited and cancelled together."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Hashable, Iterable
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

import anyio.lowlevel
from outcome import Error, Value

from .._admission.records import ENDED
from .._base import checks
from .._base.checks import Seconds
from .._base.errors import Deadlock, QueueFull
from .._base.raising import add_notes, reraise
from .._run.queue.engine import QueueEngine
from .._run.queue.job import QueueJob
from .._values.handle import Job
from .._values.options import NO_KEY, Cost, JobOptions, Key, Priority, Weight, options_of
from .._values.retry import Retry

R = TypeVar("R")
Args = TypeVarTuple("Args")


class _StepFault:
    """An error of `on_step`, in the shape that `Unreceived` keeps."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Group(Generic[R]):
    """Jobs of one queue that belong together. Make one with `Queue.group`.

    ``await group`` gives their results in the order added. While it is awaited so, the first
    failure cancels the other jobs, and is raised once they have finished.
    """

    def __init__(
        self,
        engine: QueueEngine,
        step: int | None,
        on_step: Callable[[list[Value[R] | Error]], object] | None,
    ) -> None:
        if (step is None) != (on_step is None):
            raise TypeError("step and on_step go together: pass both, or neither")
        if on_step is not None:
            checks.callback("on_step", on_step)
        self._engine = engine
        self._step = 0 if step is None else checks.count("step", step)
        self._on_step = on_step
        self._jobs: list[QueueJob] = []
        self._failed: list[QueueJob] = []  # in order of time
        self._fault: _StepFault | None = None
        self._done = 0
        self._ended = self._reported = 0  # how many from the front have, and on_step has seen
        self._strict = 0  # tasks in `await group`
        self._cancelled = self._reporting = False

    def __repr__(self) -> str:
        return f"<Group: {self.done} of {self.total} done>"

    @property
    def done(self) -> int:
        """How many of its jobs have settled, in any way."""
        return self._done

    @property
    def total(self) -> int:
        """How many jobs have been added."""
        return len(self._jobs)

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
        """Like `Queue.add`, for a job of this group."""
        options = options_of(priority, key, weight, cost, timeout, retry)
        return self._engine.add(fn, args, id, front, options, self._join)

    def add_all(
        self,
        fns: Iterable[Callable[[], Awaitable[R]]],
        *,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Self:
        """Add a job for each function, and return the group, ready to be awaited.

        Raises:
            QueueFull: They do not all fit under ``max_pending``. None of them will run.
        """
        options = JobOptions(priority, key, weight, cost, timeout, retry)
        fns = list(fns)
        for fn in fns:
            self._engine.check(fn, None, options)
        if not self._cancelled:  # else its jobs take no room
            self._engine.check_room(len(fns))
        first = len(self._jobs)
        try:
            for fn in fns:
                self._engine.add(fn, (), None, False, options, self._join)
        except QueueFull:  # a limiter or their weights kept them out of the free slots
            self._take_back(first)
            raise
        return self

    def cancel(self) -> None:
        """Cancel its jobs, and any that are added later. ``on_step`` is called no more."""
        self._on_step = None
        self._cancel("the group was cancelled")

    def __await__(self) -> Generator[Any, Any, list[R]]:
        return self._results().__await__()

    async def settled(self) -> list[Value[R] | Error]:
        """Wait for all its jobs, whichever fail, and give their outcomes in the order added."""
        await self._finish()
        for job in self._failed:
            if isinstance(job.error, Deadlock):
                reraise(job.receive())
        return [_outcome(job) for job in self._jobs]

    async def _results(self) -> list[R]:
        self._strict += 1
        try:
            if self._failed:
                self._cancel("another job of its group failed")
            await self._finish()
        finally:
            self._strict -= 1
        errors = [error for job in self._failed if (error := job.receive()) is not None]
        if errors:
            add_notes(errors[0], errors[1:])
            del self._failed[1:]  # noted once, however often the group is awaited
            reraise(errors[0])
        for job in self._jobs:
            reraise(job.receive())
        return [job.value for job in self._jobs]

    async def _finish(self) -> None:
        await anyio.lowlevel.checkpoint()
        while True:
            while self._ended < len(self._jobs):
                await self._jobs[self._ended].wait()
            self._report(at_least=1)
            if self._ended == len(self._jobs):  # else on_step has added more
                break
        if self._fault is not None:
            self._engine.unreceived.discard(self._fault)
            reraise(self._fault.error)

    def _join(self, job: QueueJob) -> None:
        self._jobs.append(job)
        job.tell_group = self._on_ended
        if self._cancelled:
            self._engine.cancel([job], "its group had been cancelled")

    def _take_back(self, first: int) -> None:
        """Cancel and forget the jobs from position `first` on, none of which has begun."""
        added = self._jobs[first:]
        # One whose options were at fault has already failed, and stays to be received.
        self._jobs[first:] = [job for job in added if job.state in ENDED]
        for job in added:
            job.tell_group = None
        self._engine.cancel(added, "the queue had no room for the jobs added with it")
        self._advance()

    def _advance(self) -> None:
        while self._ended < len(self._jobs) and self._jobs[self._ended].state in ENDED:
            self._ended += 1

    def _cancel(self, reason: str) -> None:
        self._cancelled = True
        self._engine.cancel(self._jobs[self._ended :], reason)

    def _on_ended(self, job: QueueJob) -> None:
        self._done += 1
        self._advance()
        if job.status == "failed":
            self._failed.append(job)
            if self._strict and not self._cancelled:
                self._cancel("another job of its group failed")
        self._report(at_least=self._step)

    def _report(self, at_least: int) -> None:
        while self._on_step and self._ended - self._reported >= at_least and not self._reporting:
            start, self._reported = self._reported, min(self._reported + self._step, self._ended)
            self._reporting = True
            try:
                outcomes = [_outcome(job) for job in self._jobs[start : self._reported]]
                checks.call("on_step", self._on_step, outcomes)
            except Exception as error:
                self._fault = _StepFault(error)
                self._engine.unreceived.add(self._fault, "on_step")
                self.cancel()
            finally:
                self._reporting = False


def _outcome(job: QueueJob) -> Value[Any] | Error:
    error = job.receive()
    return Value(job.value) if error is None else Error(error)


Group.__module__ = "runpool"
