"""A job that runs in its caller's own thread.

If the thread may visit the limiter, it asks for its slot itself. Otherwise, or if the job must
wait, a loop call on the limiter's loop does so as any caller would. The `ThreadJob` then holds the
slot, until its thread says how the attempt ended.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any

import anyio.from_thread
import outcome

from .._admission.records import ENDED, NOT_BEGUN, RUNNING, SUCCEEDED
from .._base.errors import WrongResult
from .._base.raising import reraise
from .._run.calls.call import Call
from .._run.calls.callers import Callers
from .._run.job import Exchange, JobRecord, running
from .._run.responses import NOT_RESPONSES, is_to_read, read_returned
from .._values.options import JobOptions
from ._loop import LoopCall
from ._visits import Visits
from ._waits import awaited_by, here


class ThreadJob:
    __slots__ = (
        "_exchange",
        "_loop_call",
        "_may_wait",
        "_options",
        "_threads_jobs",
        "_visits",
        "callers",
        "record",
    )  # fmt: skip

    def __init__(self, callers: Callers, options: JobOptions, may_wait: bool) -> None:
        self.callers, self._options, self._may_wait = callers, options, may_wait
        self._visits: Visits = callers.scheduler.visits  # type: ignore[assignment]
        self.record: Any = None  # a `Call`, once it has been submitted
        self._loop_call: LoopCall[BaseException | None] | None = None  # that the thread waits for
        self._exchange: Exchange | None = None  # if it is a transport's request
        self._threads_jobs: list[JobRecord] | None = None  # if it is one of those

    # Steps, which are taken on a visit or by the loop

    def _ask(self) -> None:
        callers = self.callers
        self.record = callers.submit(self._options, self._may_wait, exchange=self._exchange)

    def _ask_and_begin(self) -> None:
        if not self.callers.scheduler.limits.key_rules.vary:  # else asking calls a user's function
            self._ask()
            self.callers.begin_at_once(self.record, self)
            self._started()

    def _started(self) -> None:
        job = self.record
        if job.charge is not None and job.charge.start is None and job.state == RUNNING:
            job.scheduler.record_start(job)

    def _ended(self, error: BaseException | None = None, may_retry: bool = False) -> None:
        if (job := self.record) is not None and job.holder is self:
            retry = self._options.retry if may_retry else None
            self.callers.end(job, error, retry, stopping=not isinstance(error, Exception))

    def _gave_up(self) -> None:
        self._ended(asyncio.CancelledError())
        if self.record is not None:
            self.callers.withdraw_if_waiting(self.record)

    # A loop call

    async def _next_attempt(self, outer: Sequence[JobRecord], *ending: Any) -> BaseException | None:
        """End the attempt that runs, if any, and begin the next. Else give the job's last error."""
        self.callers.scheduler.claim()
        try:
            self._ended(*ending)
            if self.record is None:
                self._ask()
            if self.record.state in ENDED:
                return self.record.take_error()  # type: ignore[no-any-return]
            with awaited_by(outer) if outer else nullcontext():
                await self.callers.begin(self.record, holder=self, yields=False)
            return None
        finally:
            self.callers.scheduler.unclaim()

    # In the thread

    def begin(self, *, own: bool = True) -> Call:
        """Wait for a slot. If this raises, `give_up` must follow.

        `own` says that it is this thread which will end the job.
        """
        self._visits.take(self._ask_and_begin)
        # One that was left in line may have been granted since, by another thread's step.
        if self.record is None or self.record.state in NOT_BEGUN:
            reraise(self._wait_for_attempt())
        elif self.record.state != RUNNING:
            reraise(self.record.take_error())
        if own:
            self._threads_jobs = jobs = here.jobs
            jobs.append(self.record)
        return self.record  # type: ignore[no-any-return]

    def _wait_for_attempt(self, *ending: Any) -> BaseException | None:
        work = partial(self._next_attempt, tuple(here.jobs), *ending)
        self._loop_call = loop_call = LoopCall(self._visits.loop, work)
        loop_call.start()
        # A worker thread learns that it has been cancelled only by asking. One that is cleaning
        # up after that must be left to finish.
        asks = running.get() is not None and isinstance(sys.exception(), Exception | None)
        slow = False
        while not loop_call.done:
            slow = not loop_call.waker.wait(briefly=asks) or slow
            if slow and asks:
                with suppress(anyio.NoEventLoopError):
                    anyio.from_thread.check_cancelled()
        self._loop_call = None
        if self.record is not None and self.record.charge is not None:
            self._visits.post(self._started)  # a rate counts from now, however late we woke
        return loop_call.result()

    def end(self, error: BaseException | None) -> None:
        """End a block. Subscribers have been told by the time that this returns."""
        visits = self._visits
        if error is not None or not visits.take(self._ended):
            is_watched = error is not None or self.callers.scheduler.reporter.listening
            if is_watched and visits.loop.can_answer:
                work = partial(self._next_attempt, (), error)
                self._loop_call = loop_call = LoopCall(visits.loop, work)
                loop_call.start()
                loop_call.wait()
                self._loop_call = None
                loop_call.result()
            else:
                self.let_go(error)
        self._leave()

    def fail(self, error: BaseException, may_retry: bool) -> BaseException | None:
        """End an attempt, and wait for the next. If there is none, return the job's last error."""
        if not self._visits.loop.can_answer:
            self.let_go(error)
            return error
        return self._wait_for_attempt(error, may_retry)

    def let_go(self, error: BaseException | None = None) -> None:
        """End the job if it is not over, without waiting. A finalizer may call this."""
        if self.record is not None and self.record.holder is self:
            self._visits.leave_to_loop(partial(self._ended, error))

    def give_up(self) -> None:
        """Give back whatever is held or asked for, at any stage."""
        loop_call = self._loop_call
        is_busy = loop_call is not None and not loop_call.done
        if loop_call is not None and is_busy:
            loop_call.cancel()  # no attempt can begin after this
        if is_busy or (self.record is not None and self.record.state not in ENDED):
            loop = self._visits.loop
            loop.post(self._visits.claimed, self._gave_up)
            self._leave()  # in case Ctrl-C comes again
            if loop_call is not None:
                loop_call.wait()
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
                    # In a list that is emptied, since this frame is in the error's traceback
                    last = [self.fail(error, may_retry=isinstance(error, Exception))]
                else:
                    if exchange is None:
                        self.end(None)
                    return value
                reraise(last.pop())
                if job.state == SUCCEEDED:  # its last response has become its value
                    self._leave()
                    return job.value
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
        if type(result) not in NOT_RESPONSES and self._exchange is None:
            job.value = result
            if is_to_read(job):
                read_returned(job)
        return result


def worked_out(options: JobOptions, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> JobOptions:
    """Call the options that are functions here, where they may block or use the thread's objects.

    The loop is left with their answers, and their errors still count as the job's failure.
    """
    if not options.computed:
        return options
    return options.with_computed(
        [
            (name, field, outcome.capture(partial(fn, *args, **kwargs)).unwrap, check)
            for name, field, fn, check in options.computed
        ]
    )
