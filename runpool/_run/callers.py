"""Jobs that run in their callers' own tasks: `run`, wrappers and `async with` blocks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Coroutine, Mapping
from contextvars import copy_context
from types import CodeType, TracebackType
from typing import Any

import anyio

from .._admission.scheduler import Admission
from .._admission.ticket import ASKING, CANCELLED, FAILED, GRANTED, OUT, RUNNING, SUCCEEDED
from .._base import waits as deadlock
from .._base.loops import Waker, overdue, protected
from .._base.raising import reraise, without_cancellation
from .._values.events import RunningJob
from .guard import new_guard
from .job import Source, Work, running
from .options import PLAIN, Options

_BARE = object()  # stands for the function of an `async with limit` block


def _by_hand(code: CodeType) -> bool:
    """Whether `code` enters blocks otherwise than with an `async with` statement.

    It may then be passing the slot on to another task, so its next wait is no sign of a deadlock.
    """
    return "__aenter__" in code.co_names or code.co_name == "enter_async_context"


class Call(Work):
    """A job whose caller waits for the grant itself. One without a context is a block."""

    __slots__ = ("in_statement", "patient", "waker")

    share: Callers
    waker: Waker
    patient: bool
    in_statement: bool  # false for a block that some other task may be the one to leave

    @property
    def asleep(self) -> bool:
        return self.state < GRANTED

    def submit(self, front: bool = False, kwargs: Mapping[str, Any] | None = None) -> None:
        admission = self.share.admission
        admission.claim()
        try:
            self.waker = admission.loop.waker()
            super().submit(front, kwargs)
        finally:
            admission.claims -= 1

    @protected
    async def admitted(self, submit: bool = False) -> None:
        """Wait for the grant and begin. If this raises, the job is over and holds nothing."""
        admission = self.share.admission
        if submit:
            self.submit()
        loop = admission.loop
        task = loop.task()
        try:
            if self.state == GRANTED:
                await loop.checkpoint()
            while self.state < GRANTED:
                if not self.patient and self.state != ASKING:
                    admission.drop({self: anyio.WouldBlock()})
                elif task in loop.held and task not in loop.waits and self.patient:
                    self.waker = deadlock.waker_for(loop, task)
                    deadlock.watch(loop, task, functools.partial(admission.ends, self), self._drop)
                else:
                    await admission.wait(self)
            while loop.doomed and loop.is_doomed(task):
                await loop.checkpoint()
            await loop.checkpoint_if_cancelled()
        except BaseException:
            if self.state <= GRANTED:
                admission.withdraw(self)
                self.end(CANCELLED, None)
                admission.publish()
            raise
        finally:
            if loop.waits:
                loop.waits.pop(task, None)
        if self.state != GRANTED:
            reraise(self.take_error())
        self.task = task if self.in_statement else None
        loop.held.setdefault(task, []).append(self)
        self.value = task
        admission.begin(self)
        if self.context is None:
            if self.use is not None:
                admission.stamp(self)
            if admission.revocable:
                self.guard = await new_guard(loop).__aenter__()

    def _drop(self, error: Exception) -> None:
        self.share.admission.drop({self: error})

    async def leave_guarded(self, error: BaseException | None) -> None:
        """End a block that could have lost its slot, and raise the reason if it did."""
        assert self.guard is not None
        guard, self.guard, lost = self.guard, None, None
        try:
            await guard.__aexit__()
            ours = self.error is not None and not guard.cancelled_from_outside()
            cancelled = self.share.admission.loop.cancelled
            if ours and error is not None and without_cancellation(error, cancelled) is None:
                error = lost = self.error
        finally:
            self.leave(error)
        if lost is not None:
            raise lost

    def leave(self, error: BaseException | None) -> None:
        """End a block."""
        admission = self.share.admission
        admission.loop.let_go(self.value, self)
        if error is None:
            self.value = None
            admission.release(self)
            self.end(SUCCEEDED, None)
        else:
            self.obey(error)
            failed = without_cancellation(error, admission.loop.cancelled) is not None
            admission.release(self)
            self.end(FAILED if failed else CANCELLED, error)
            self.error = None
        admission.publish()

    def take_error(self) -> BaseException | None:
        error, self.error = self.error, None
        return error


class Callers(Source):
    """The share of everyone who calls a limiter directly."""

    def __init__(self, admission: Admission) -> None:
        super().__init__(admission)
        admission.shares[self] = None

    def call(self, options: Options, fn: Any, args: tuple[Any, ...]) -> Call:
        outer = running.get(None)
        job = Call(self, options, fn, args, None, outer and outer[1])
        job.patient = job.in_statement = True
        return job

    def granted(self, ticket: Call) -> None:
        ticket.waker.wake()

    def dropped(self, ticket: Any, error: Exception) -> None:
        if isinstance(error, anyio.WouldBlock):  # it never became a job
            ticket.error = error
        else:
            super().dropped(ticket, error)
        ticket.waker.wake()

    def sleeper(self) -> Any:
        return next(reversed(self.delayed), None) or next(self.admission.fronts(self), None)

    def enter(self, caller: CodeType) -> Coroutine[Any, Any, None]:
        """Begin an `async with limit` block."""
        job = self.call(PLAIN, _BARE, ())
        job.in_statement = not _by_hand(caller)
        return job.admitted(True)

    def entered(self) -> Call:
        """The job of the `async with limit` block that is being left."""
        loop = self.admission.loop
        job: Any
        for job in reversed(loop.held.get(loop.task(), ())):
            if job is not None and job.share is self and job.fn is _BARE:
                return job  # type: ignore[no-any-return]
        # Another task entered it, as when an async generator is closed from outside.
        for job in self.admission.holders:
            if job.fn is _BARE and job.state == RUNNING:
                return job  # type: ignore[no-any-return]
        raise RuntimeError("this limiter was left more often than it was entered")

    @protected
    async def run(
        self, options: Options, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
    ) -> Any:
        job = self.call(options, functools.partial(fn, **kwargs) if kwargs else fn, args)
        job.context = copy_context()
        job.submit(kwargs=kwargs)
        admission, loop = self.admission, self.admission.loop
        while job.state < OUT:
            await job.admitted()
            requests, failure, finished = loop.cancel_requests(), None, False
            try:
                if admission.revocable or job.timeout is not None:
                    async with new_guard(loop) as job.guard:
                        await job.run(job.context)
                        finished = True
                else:
                    await job.run(job.context)
                    finished = True
            except BaseException as error:
                failure = error
            loop.let_go(job.task, job)
            try:
                if failure is None or finished:
                    job.succeed()
                    admission.publish()
                    reraise(failure)  # task.cancel() landed as it left the guard
                else:
                    native = isinstance(failure, GeneratorExit) or loop.cancel_requests() > requests
                    job.fail(failure, stopping=native or overdue())
                    admission.publish()
            finally:
                del failure
        reraise(job.take_error())
        return job.value


class Slot:
    """What `Limiter.slot()` returns: an async context manager, for one block at a time."""

    __slots__ = ("_callers", "_job", "_options", "_wait")

    def __init__(self, callers: Callers, options: Options, wait: bool) -> None:
        self._callers, self._options, self._wait = callers, options, wait
        self._job: Call | None = None

    @protected
    async def __aenter__(self) -> RunningJob:
        if self._job is not None and self._job.state < OUT:
            raise RuntimeError("this slot is already in use: call limit.slot() for each block")
        self._job = job = self._callers.call(self._options, None, ())
        job.patient, job.in_statement = self._wait, not _by_hand(sys._getframe(1).f_code)
        await job.admitted(submit=True)
        return job.view(job.index)

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._job is not None
        if self._job.guard is None:
            self._job.leave(error)
        else:
            await self._job.leave_guarded(error)
