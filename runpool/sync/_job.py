"""A job that runs in its caller's own thread.

A task on the limiter's loop stands in for the thread. It waits for the grant as any caller does,
tells the thread to go ahead, and holds the slot until the thread says how the attempt ended.
"""

from __future__ import annotations

import asyncio
import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any

import anyio.from_thread
import outcome

from .._admission.ticket import ENDED, RUNNING
from .._base.errors import WrongResult
from .._base.raising import reraise
from .._run.callers import Call, Callers
from .._run.job import running
from .._values.options import JobOptions
from ._loop import Errand, LoopThread
from ._waits import awaited_by, here


class ThreadJob:
    record: Call  # once it has begun

    def __init__(
        self, loop: LoopThread, callers: Callers, options: JobOptions, may_wait: bool = True
    ) -> None:
        self._loop, self._callers, self._options = loop, callers, options
        self._may_wait = may_wait
        self._errand = Errand(loop, self._stand_in)
        self._threads_jobs = here.jobs
        self._outer_jobs = tuple(here.jobs)
        self._begun = 0  # attempts that the loop has let go ahead
        self._taken = 0  # of those, how many the thread has seen
        self._told_of_end = False

    # On the loop

    async def _stand_in(self) -> BaseException | None:
        callers = self._callers
        self.record = job = callers.submit(self._options, self._may_wait)
        while job.state not in ENDED:
            if self._outer_jobs:
                with awaited_by(self._outer_jobs):
                    await callers.begin(job, yields=False)
            else:
                await callers.begin(job, yields=False)
            self._ending: asyncio.Future[tuple[BaseException | None, bool, bool]] = asyncio.Future()
            self._begun += 1
            self._errand.bell.ring()
            try:
                error, overloaded, may_retry = await self._ending
            except asyncio.CancelledError as cancelled:
                error, overloaded, may_retry = cancelled, False, False
            retry, stopping = self._options.retry, not isinstance(error, Exception)
            retry = retry if may_retry else None
            callers.end(job, error, retry, stopping=stopping, overloaded=overloaded)
        return job.take_error()

    def _started(self) -> None:
        job = self.record
        if job.state == RUNNING and job.charge is not None and job.charge.start is None:
            job.submitter.scheduler.record_start(job)

    def _ended(
        self, error: BaseException | None, overloaded: bool = False, may_retry: bool = False
    ) -> None:
        if not self._ending.done():
            self._ending.set_result((error, overloaded, may_retry))

    # In the thread

    def begin(self, *, own: bool = True) -> None:
        """Wait for a slot. If this raises, `give_up` must follow.

        `own` says that it is this thread which will end the job.
        """
        self._errand.start()
        if not self._wait_for_attempt():
            reraise(self._errand.result())
        if own:
            self._threads_jobs.append(self.record)

    def _wait_for_attempt(self) -> bool:
        """Return False if the job is over instead."""
        errand, slow = self._errand, False
        # A worker thread learns that it has been cancelled only by asking. One that is cleaning
        # up after that must be left to finish.
        asks = running.get() is not None and isinstance(sys.exception(), Exception | None)
        while self._begun == self._taken and not errand.done:
            slow = not errand.bell.wait(briefly=asks) or slow
            if slow and asks:
                with suppress(anyio.NoEventLoopError):
                    anyio.from_thread.check_cancelled()
        if errand.done:
            return False
        self._taken += 1
        if self.record.charge is not None:  # a rate counts from now, however late we were woken
            self._loop.post(self._started)
        return True

    def end(self, error: BaseException | None) -> None:
        """End a block. Subscribers have been told by the time that this returns."""
        self._loop.post(self._ended, error)
        self._told_of_end = True
        self._leave(
            wait=error is not None or bool(self.record.submitter.scheduler.reporter.listening)
        )
        self._errand.result()

    def fail(
        self, error: BaseException, overloaded: bool = False, may_retry: bool = True
    ) -> BaseException | None:
        """End an attempt, and wait for the next. If there is none, return the job's last error."""
        self._loop.post(self._ended, error, overloaded, may_retry)
        if not self._loop.can_answer:
            return error
        return None if self._wait_for_attempt() else self._errand.result()

    def let_go(self) -> None:
        """End the job if it is not over, without waiting."""
        if not (self._told_of_end or self._errand.done):
            self._loop.post(self._ended, None)

    def give_up(self) -> None:
        """Give back whatever is held or asked for, at any stage."""
        if not self._errand.done:
            self._errand.cancel()
        self._leave()

    def _leave(self, *, wait: bool = True) -> None:
        with suppress(AttributeError, ValueError):  # it had not got that far
            self._threads_jobs.remove(self.record)
        if wait:
            self._errand.wait()
        else:
            self._errand.leave_to_finish()

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        try:
            self.begin()
            while True:
                try:
                    value = copy_context().run(self._attempt, fn, args, kwargs)
                except BaseException as error:
                    last = self.fail(error, may_retry=isinstance(error, Exception))
                else:
                    self.end(None)
                    return value
                reraise(last)
        except BaseException:
            self.give_up()
            raise

    def _attempt(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        running.set((self.record, self.record.index))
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
