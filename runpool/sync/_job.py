"""A job that runs in its caller's own thread.

For each attempt, an errand on the limiter's loop waits for the grant as any caller does. The
`ThreadJob` then holds the slot, until its thread says how the attempt ended.
"""

from __future__ import annotations

import asyncio
import copy
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any

import anyio.from_thread
import outcome

from .._admission.records import ENDED, RUNNING
from .._base.errors import WrongResult
from .._base.raising import reraise
from .._run.callers import Call, Callers
from .._run.job import Exchange, JobRecord, running
from .._values.options import JobOptions
from ._loop import Errand, LoopThread
from ._waits import awaited_by, here


class ThreadJob:
    record: Call | None = None  # once it has been submitted
    _errand: Errand[BaseException | None] | None = None  # while the thread waits for one
    _exchange: Exchange | None = None  # if it is a transport's request
    _threads_jobs: list[JobRecord] | None = None  # if it is one of those

    def __init__(
        self, loop: LoopThread, callers: Callers, options: JobOptions, may_wait: bool = True
    ) -> None:
        self._loop, self.callers, self._options, self._may_wait = loop, callers, options, may_wait

    # On the loop

    async def _first_attempt(self, outer: Sequence[JobRecord]) -> None:
        self.record = self.callers.submit(self._options, self._may_wait, exchange=self._exchange)
        await self._begin(self.record, outer)

    async def _next_attempt(self, outer: Sequence[JobRecord], *ending: Any) -> BaseException | None:
        """End an attempt and begin another, or else return the job's last error."""
        self._ended(*ending)
        assert self.record is not None
        if self.record.state in ENDED:
            return self.record.take_error()
        await self._begin(self.record, outer)
        return None

    async def _begin(self, job: Call, outer: Sequence[JobRecord]) -> None:
        with awaited_by(outer) if outer else nullcontext():
            await self.callers.begin(job, holder=self, yields=False)

    def _started(self, job: Call) -> None:
        if job.state == RUNNING and job.charge is not None and job.charge.start is None:
            job.scheduler.record_start(job)

    def _ended(self, error: BaseException | None, may_retry: bool = False) -> None:
        try:
            if (job := self.record) is not None and job.holder is self:
                retry = self._options.retry if may_retry else None
                stopping = not isinstance(error, Exception)
                self.callers.end(job, error, retry, stopping=stopping)
        finally:
            self._loop.finishing.discard(self)

    # In the thread

    def begin(self, *, own: bool = True) -> Call:
        """Wait for a slot. If this raises, `give_up` must follow.

        `own` says that it is this thread which will end the job.
        """
        self._wait_for(partial(self._first_attempt, tuple(here.jobs)))
        assert self.record is not None
        if own:
            self._threads_jobs = here.jobs
            here.jobs.append(self.record)
        return self.record

    def _wait_for(self, work: Callable[[], Awaitable[Any]]) -> BaseException | None:
        self._errand = errand = Errand(self._loop, work)
        errand.start()
        # A worker thread learns that it has been cancelled only by asking. One that is cleaning
        # up after that must be left to finish.
        asks = running.get() is not None and isinstance(sys.exception(), Exception | None)
        slow = False
        while not errand.done:
            slow = not errand.bell.wait(briefly=asks) or slow
            if slow and asks:
                with suppress(anyio.NoEventLoopError):
                    anyio.from_thread.check_cancelled()
        self._errand = None
        if (job := self.record) is not None and job.charge is not None:
            self._loop.post(self._started, job)  # a rate counts from now, however late we woke
        return errand.result()  # type: ignore[no-any-return]

    def end(self, error: BaseException | None) -> None:
        """End a block. Subscribers have been told by the time that this returns."""
        is_watched = error is not None or self.callers.scheduler.reporter.listening
        if is_watched and self._loop.can_answer:
            self._errand = errand = Errand(self._loop, partial(self._next_attempt, (), error))
            errand.start()
            errand.wait()
            self._errand = None
            errand.result()
        else:
            self.let_go(error)
        self._leave()

    def fail(self, error: BaseException, may_retry: bool) -> BaseException | None:
        """End an attempt, and wait for the next. If there is none, return the job's last error."""
        if not self._loop.can_answer:
            self.let_go(error)
            return error
        return self._wait_for(partial(self._next_attempt, tuple(here.jobs), error, may_retry))

    def let_go(self, error: BaseException | None = None) -> None:
        """End the job if it is not over, without waiting."""
        if self.record is not None and self.record.holder is self:
            self._loop.finishing.add(self)
            self._loop.post(self._ended, error)

    def give_up(self) -> None:
        """Give back whatever is held or asked for, at any stage."""
        errand, loop = self._errand, self._loop
        is_busy = errand is not None and not errand.done
        if errand is not None and is_busy:
            errand.cancel()  # no attempt can begin after this
        if is_busy or (self.record is not None and self.record.holder is self):
            loop.post(self._ended, asyncio.CancelledError())
            self._leave()  # in case Ctrl-C comes again
            if errand is not None:
                errand.wait()
            loop.catch_up()
        self._leave()

    def _leave(self) -> None:
        if self._threads_jobs is not None and self.record in self._threads_jobs:
            self._threads_jobs.remove(self.record)

    def run(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        exchange: Exchange | None = None,
    ) -> Any:
        """Drive a job's attempts in this thread. `Callers.run` is the same for a task."""
        try:
            self._exchange = exchange
            job = self.begin(own=exchange is None)
            while True:
                try:
                    value = copy_context().run(self._attempt, job, fn, args, kwargs)
                except BaseException as error:
                    last = self.fail(error, may_retry=isinstance(error, Exception))
                else:
                    if exchange is None:
                        self.end(None)
                    return value
                reraise(last)
        except BaseException:
            self.give_up()
            raise

    def _attempt(
        self, job: Call, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        running.set((job, job.index))
        if type(result := fn(*args, **kwargs)) is CoroutineType:
            result.close()
            raise WrongResult(
                "fn must be a blocking function, but it returned a coroutine: "
                "for async code, use runpool.Limiter"
            )
        return result


def worked_out(options: JobOptions, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> JobOptions:
    """Call the options that are functions here, where they may block or use the thread's objects.

    The loop is left with their answers, and their errors still count as the job's failure.
    """
    if not options.computed:
        return options
    known = copy.copy(options)
    known.computed = tuple(
        (name, field, outcome.capture(partial(fn, *args, **kwargs)).unwrap, check)
        for name, field, fn, check in options.computed
    )
    return known
