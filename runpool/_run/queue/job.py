"""A queue's job. One record is both the job and its handle, which keeps a waiting one small."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Hashable
from types import TracebackType
from typing import Any, Protocol

import anyio.lowlevel

from ..._admission import records as states
from ..._admission.records import ENDED, NOT_BEGUN, RUNNING
from ..._base import checks
from ..._base.errors import JobCancelled
from ..._base.raising import reraise
from ..._base.waits import Waiters
from ..._values.handle import Job, Status
from ..._values.retry import Retry
from ..job import JobRecord
from .unreceived import Unreceived

_STATUS: dict[str, Status] = {
    states.BACKING_OFF: "retrying",
    states.HELD: "retrying",
    states.GRANTED: "running",
    states.RUNNING: "running",
    states.SUCCEEDED: "succeeded",
    states.FAILED: "failed",
    states.REJECTED: "failed",
    states.CANCELLED: "cancelled",
}


class Owner(Protocol):
    """What a job needs of its `QueueEngine`."""

    awaited: dict[QueueJob, Waiters]
    unreceived: Unreceived
    retry: Retry | None

    def make_up_id(self, job: QueueJob) -> str: ...

    def cancel(self, jobs: list[QueueJob], reason: str) -> int: ...


class QueueJob(JobRecord, Job[Any]):
    __slots__ = ("__weakref__", "engine", "name", "tell_group", "traceback")

    index: int
    engine: Owner
    name: Hashable  # its id, or None until a made-up one is needed
    tell_group: Callable[[QueueJob], None] | None  # that it has ended, if it is in one
    traceback: TracebackType | None  # of its error as first raised, once it has one

    def __repr__(self) -> str:
        return f"<Job {self.id!r}: {self.status}>"

    @property
    def id(self) -> Hashable:
        if self.name is None:  # made on demand: nobody can ask for it without having read it
            self.name = self.engine.make_up_id(self)
        return self.name

    @property
    def status(self) -> Status:
        if self._was_stopped():
            return "cancelled"
        if self.state == states.HELD and self.attempt == 1:  # it waits out an outage
            return "waiting"
        return _STATUS.get(self.state, "waiting")

    @property
    def priority(self) -> float:
        return -self.rank

    @priority.setter
    def priority(self, value: float) -> None:
        rank = -checks.priority(value)
        if self.state not in NOT_BEGUN:
            raise RuntimeError(f"priority can be set only while a job waits, and {self!r} is not")
        self.scheduler.reprioritize(self, rank)

    @property
    def started_at(self) -> float | None:
        clock = self.scheduler.clock
        return None if self.started is None else clock.on_loop(self.started)

    @property
    def time_left(self) -> float | None:
        if self.state != RUNNING or self.guard is None or self.guard.deadline == math.inf:
            return None
        return max(self.guard.deadline - self.scheduler.loop.time(), 0)

    @property
    def retry(self) -> Retry | None:
        return self.options.retry or self.engine.retry

    def cancel(self) -> bool:
        return bool(self.engine.cancel([self], "the job was cancelled"))

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        await (anyio.lowlevel.checkpoint() if self.state in ENDED else self.wait())
        try:
            reraise(self.receive())
            return self.value
        finally:
            del self  # this frame is in its error's traceback

    async def wait(self) -> None:
        """Wait until the job is over."""
        if self.state not in ENDED:
            loop = self.scheduler.loop
            waiters = self.engine.awaited.setdefault(self, Waiters())
            await waiters.wait(loop, self.can_finish)
            await loop.checkpoint_if_cancelled()

    def receive(self) -> BaseException | None:
        """The error of a job that is over, which now counts as received."""
        self.engine.unreceived.discard(self)
        if self.error is None:
            return None
        if self._was_stopped():
            return JobCancelled("the queue was stopped")
        return BaseException.with_traceback(self.error, self.traceback)  # afresh for each awaiter

    def _was_stopped(self) -> bool:
        """Whether it ended in a cancellation or an exit request, which are not for its awaiters."""
        return self.error is not None and not isinstance(self.error, Exception)
