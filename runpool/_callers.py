"""Jobs that run in their callers' own tasks: `run`, wrappers and `async with` blocks."""

from __future__ import annotations

import functools
from collections.abc import Coroutine, Mapping
from contextvars import copy_context
from types import TracebackType
from typing import Any

import anyio

from . import _deadlock as deadlock
from ._admission import Admission
from ._events import RunningJob
from ._job import Source, Work, running
from ._loops import Bell, overdue, protected
from ._options import PLAIN, Options
from ._raising import reraise, without_cancellation
from ._ticket import ASKING, CANCELLED, FAILED, GRANTED, OUT, RUNNING, SUCCEEDED

_BARE = object()  # stands for the function of an `async with limit` block


class Call(Work):
    """A job whose caller waits for the grant itself. One without a context is a block."""

    __slots__ = ("bell", "patient")

    share: Callers
    bell: Bell
    patient: bool

    @property
    def asleep(self) -> bool:
        return self.state < GRANTED

    @protected
    async def admitted(self, submit: bool = False) -> None:
        """Wait for the grant and begin. If this raises, the job is over and holds nothing."""
        admission = self.share.admission
        loop = admission.loop
        task = loop.task()
        if submit:
            self.submit()
        try:
            if self.state == GRANTED:
                await loop.checkpoint()
            while self.state < GRANTED:
                if not self.patient and self.state != ASKING:
                    admission.drop({self: anyio.WouldBlock()})
                elif task in loop.held and task not in loop.waits and self.patient:
                    self.bell = deadlock.bell_for(loop, task)
                    deadlock.watch(loop, task, functools.partial(admission.ends, self), self._drop)
                else:
                    await admission.wait(self)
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
        self.task = task
        loop.held.setdefault(task, []).append(self)
        admission.begin(self)
        if self.context is None:
            if self.use is not None:
                admission.stamp(self)
            if admission.revocable:
                self.scope = anyio.CancelScope().__enter__()

    def _drop(self, error: Exception) -> None:
        self.share.admission.drop({self: error})

    def leave(self, error: BaseException | None) -> None:
        """End a block."""
        admission, lost = self.share.admission, None
        admission.loop.let_go(self.task, self)
        try:
            if self.scope is not None and self.scope.__exit__(*_exc_info(error)):
                error = lost = self.error
        finally:
            if error is None:
                admission.release(self)
                self.end(SUCCEEDED, None)
            else:
                self.obey(error)
                failed = without_cancellation(error, admission.loop.cancelled) is not None
                admission.release(self)
                self.end(FAILED if failed else CANCELLED, error)
                self.error = None
            if admission.observed:
                admission.publish()
        if lost is not None:
            raise lost

    def take_error(self) -> BaseException | None:
        error, self.error = self.error, None
        return error


def _exc_info(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


class Callers(Source):
    """The share of everyone who calls a limiter directly."""

    def __init__(self, admission: Admission) -> None:
        super().__init__(admission)
        admission.shares[self] = None

    def call(self, options: Options, fn: Any, args: tuple[Any, ...]) -> Call:
        admission = self.admission
        if not admission.loop.is_current():
            admission.bind()
        outer = running.get(None)
        job = Call(self, options, fn, args, None, outer and outer[1])
        job.bell, job.patient = admission.loop.bell(), True
        return job

    def granted(self, ticket: Call) -> None:
        ticket.bell.ring()

    def dropped(self, ticket: Any, error: Exception) -> None:
        if isinstance(error, anyio.WouldBlock):  # it never became a job
            ticket.error = error
        else:
            super().dropped(ticket, error)
        ticket.bell.ring()

    def sleeper(self) -> Any:
        return next(reversed(self.delayed), None) or next(self.admission.fronts(self), None)

    def enter(self) -> Coroutine[Any, Any, None]:
        """Begin an `async with limit` block."""
        return self.call(PLAIN, _BARE, ()).admitted(True)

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
        admission, loop = self.admission, self.admission.loop
        job.submit(kwargs=kwargs)
        while job.state < OUT:
            await job.admitted()
            requests = loop.cancel_requests()
            try:
                await (_run_revocably(job) if admission.revocable else job.run())
            except BaseException as error:
                loop.let_go(job.task, job)
                native = isinstance(error, GeneratorExit) or loop.cancel_requests() > requests
                job.fail(error, stopping=native or overdue())
            else:
                loop.let_go(job.task, job)
                job.succeed()
            admission.publish()
        reraise(job.take_error())
        return job.value


async def _run_revocably(job: Call) -> None:
    with anyio.CancelScope() as job.scope:
        await job.run()
        return
    reraise(job.error)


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
        job.patient = self._wait
        await job.admitted(submit=True)
        return job.view(job.index)

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._job is not None
        self._job.leave(error)
