"""Jobs that run in their callers' own tasks: `run`, wrappers and `async with` blocks."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from contextvars import copy_context
from functools import partial
from itertools import chain
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, Any

from ..._admission.records import (
    ASKING,
    ENDED,
    GRANTED,
    NOT_BEGUN,
    PENDING,
    RUNNING,
    SUCCEEDED,
    Submitter,
)
from ..._admission.scheduler import Scheduler
from ..._base import checks, waits
from ..._base.errors import Rejected
from ..._base.line import is_in_line
from ..._base.loops import Task, overdue, protected
from ..._base.raising import reraise
from ..._values.events import RunningJob
from ..._values.options import DEFAULT_OPTIONS, JobOptions
from ..._values.retry import Retry
from ..attempt import finish_raised
from ..job import Exchange, Shared, note_inner_call, running
from ..tasks.guard import new_guard
from ..tasks.stepping import Steps
from .call import Call


class Callers:
    """Everyone who calls one limiter directly, or the calls of one batched function.

    To the scheduler they are one submitter, which their owner must `attach`.
    """

    def __init__(
        self, scheduler: Scheduler, max_pending: float, max_wait: float, cap: float | None
    ) -> None:
        self.scheduler, self._max_pending, self.max_wait = scheduler, max_pending, max_wait
        # Where limits answer later, even a caller that finds a free slot is pending for a round
        # trip, and must not count as a waiter. So under these bounds nobody may wait at first, and
        # `shed_or_let_wait` decides about each caller once it is known that it would have to.
        bounded = max_pending < math.inf or not max_wait
        self._decides_late = scheduler.limits.answers_later and bounded
        self._undecided: set[Call] = set()  # if it decides late: those pending that may not wait
        changed = self._note_and_wake if self._decides_late else _wake
        self.submitter = Submitter(
            scheduler.total,
            cap,
            on_granted=changed,
            on_changed=changed,
            clock_watcher=self._clock_watcher,
        )
        self.submitter.is_direct = True

    def _note(self, job: Call) -> None:
        if job.state in PENDING and not job.may_wait:
            self._undecided.add(job)
        else:
            self._undecided.discard(job)

    def _note_and_wake(self, job: Call | None) -> None:
        if job is not None:
            self._note(job)
            job.waker.wake()

    def shed_or_let_wait(self, job: Call) -> Rejected | None:
        """For a caller that would have to wait. A commit must follow."""
        not_waiters = len(self._undecided) + (job not in self._undecided)
        is_full = self.submitter.pending - not_waiters >= self._max_pending
        if is_full and not self._shed_another(job):
            return Rejected("full", "the limiter already has its max_pending of waiting callers")
        job.may_wait = True
        self.scheduler.reporter.report(job, "queued", self.scheduler.clock.now())
        self.submitter.on_changed(job)
        return None

    def _shed_another(self, job: Call) -> bool:
        """Turn away some waiter so that `job` may wait instead, and say whether that was done."""
        return False

    def _clock_watcher(self) -> Any:
        submitter = self.submitter
        latest = chain(reversed(submitter.backing_off), reversed(submitter.held))
        return next(latest, None) or next(submitter.fronts(), None)

    def submit(
        self,
        options: JobOptions,
        may_wait: bool = True,
        fn: Any = None,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        exchange: Exchange | None = None,
        shared: Shared | None = None,
    ) -> Call:
        scheduler, outer = self.scheduler, running.get()
        if scheduler.limits.key_rules.limits_keys:
            scheduler.limits.require_key(options)
        job = Call(
            scheduler, self.submitter, None if outer is None else outer[1], options, fn, args
        )
        job.may_wait = (
            may_wait and not self._decides_late and self.submitter.pending < self._max_pending
        )
        job.shed_by = self if may_wait else None
        job.holder = job.outer = job.loan = None
        job.lends_place, job.exchange, job.shared = False, exchange, shared
        scheduler.claim()
        try:
            job.waker = scheduler.loop.waker()
            if outer is not None:
                caller, source = outer[0], outer[0].submitter
                job.outer = caller.in_map_or_queue
                job.lends_place = source.maps_a_wrapper and caller.scheduler.loop is scheduler.loop
                if exchange is not None:
                    job.link_to(*outer)
                if shared is None and caller.shared is None:  # a batch is no one job's
                    note_inner_call(job, *outer)
            job.submit(False, kwargs)
            if job.link is not None and job.state in ENDED:
                job.left_line()
            if self._decides_late:
                self._note(job)
        except BaseException:  # a subscriber's exit request
            self.withdraw_if_waiting(job)
            raise
        finally:
            scheduler.unclaim()
        return job

    @protected
    async def begin(
        self,
        job: Call | None,
        entered_by: CodeType | None = None,
        *,
        holder: object = None,
        yields: bool = True,
    ) -> None:
        """Wait for the grant and begin, unless the job ends. If this raises, it holds nothing.

        For a block, `entered_by` is the code that enters it.
        A bare `async with limit` has no job yet.
        `holder` is what will end the attempt, if not this task. To `waits` it passes for a task.
        Without `yields`, a job that need not wait lets no other task run: it is about to.
        """
        if job is None:
            job = self.submit(DEFAULT_OPTIONS, True, _BARE_BLOCK)
        scheduler = self.scheduler
        loop = scheduler.loop
        task = loop.task()
        try:
            if job.link is not None:
                job.review_link()
            if yields and job.state == GRANTED:
                await loop.checkpoint()
            if job.state != GRANTED or loop.doomed or scheduler.limits.revocable:
                await self.wait_for_grant(job, task)
            await loop.checkpoint_if_cancelled()
        except BaseException:
            self.withdraw_if_waiting(job)
            job.bring_job_back()  # a cancellation cannot wait for that
            raise
        finally:
            if job.link is not None:
                job.left_line()
        if job.state != GRANTED:
            if (is_back := job.bring_job_back()) is not None:
                await is_back.wait()
            reraise(job.take_error())
            return  # its last response has become its value
        if holder is None:
            holder = task
            loop.held.setdefault(task, []).append(job)
        # Code that does not use an `async with` statement may be passing the slot to another task,
        # so it is taken to be a slot that will come free.
        by_hand = entered_by is not None and (
            "__aenter__" in entered_by.co_names or entered_by.co_name == "enter_async_context"
        )
        self._start(job, holder, None if by_hand else holder)
        if entered_by is None:
            return
        if job.charge is not None and job.charge.start is None:
            scheduler.record_start(job)
        if scheduler.limits.revocable:
            job.guard = await new_guard(loop).__aenter__()

    def begin_at_once(self, job: Call, holder: object) -> None:
        """Do what `begin` would, if that takes no waiting. Else the job stays in line."""
        if job.state in PENDING and not job.may_wait:
            self._refuse(job)
        if job.state not in PENDING and job.link is not None:
            job.left_line()
        if job.state == GRANTED:
            self._start(job, holder, holder)

    def _start(self, job: Call, holder: object, task: Task) -> None:
        job.holder = holder
        try:
            self.scheduler.begin(job, task)
        except BaseException as error:  # a subscriber's exit request
            self.end(job, error, None, stopping=True)
            raise
        job.may_wait = True  # for any further attempt

    def _refuse(self, job: Call) -> None:
        """Turn away a job that would have to wait, unless it may after all."""
        refusal = job.refusal()
        self.scheduler.withdraw({} if refusal is None else {job: refusal})

    async def wait_for_grant(self, job: Call, task: Task) -> None:
        """Return once the job is GRANTED or over. If this raises, it keeps its place in line."""
        scheduler, loop, timer = self.scheduler, self.scheduler.loop, None
        try:
            while (
                job.state in PENDING
                or (loop.doomed and loop.is_doomed(task))
                or (scheduler.limits.revocable and not scheduler.confirm(job))
            ):
                if job.state not in PENDING:
                    await loop.checkpoint()
                elif not job.may_wait and job.state != ASKING:
                    self._refuse(job)
                elif (
                    self.max_wait < math.inf
                    and (job.may_wait or self.max_wait)  # 0 leaves time for the limits to answer
                    and (timer is None or not is_in_line(timer))
                ):
                    timer = scheduler.withdraw_at(job.since + self.max_wait, job, self._too_long)
                elif task in loop.held and task not in loop.waits and job.may_wait:
                    job.waker = waits.waker_for(loop, task)
                    waits.watch(loop, task, job.can_finish, job.withdraw)
                else:
                    await scheduler.wait(job)
        finally:
            if timer is not None:
                scheduler.cancel_timer(timer)
            if loop.waits:
                loop.waits.pop(task, None)

    def withdraw_if_waiting(self, job: Call) -> None:
        if job.state in NOT_BEGUN:
            self.scheduler.withdraw({job: None})

    def _too_long(self) -> Rejected:
        return Rejected("waited", f"no slot came free within the max_wait of {self.max_wait:g} s")

    def end(
        self,
        job: Call,
        error: BaseException | None,
        retry: Retry | None,
        *,
        stopping: bool,
    ) -> None:
        """End the attempt that `begin` began. See `finish_raised`."""
        scheduler, holder, job.holder = self.scheduler, job.holder, None
        if job.state in ENDED:  # its loop was closed, and the program is now exiting
            return
        if holder in scheduler.loop.held:
            scheduler.loop.let_go(holder, job)
        if error is None:
            scheduler.finish(job, SUCCEEDED)
        else:
            try:
                finish_raised(job, error, retry, stopping=stopping)
            except BaseException:  # a subscriber's exit request: nobody will begin another attempt
                self.withdraw_if_waiting(job)
                raise
        if job.link is not None:
            job.review_link()

    # `run`, wrappers and transports

    @protected
    async def run(
        self,
        options: JobOptions,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        exchange: Exchange | None = None,
    ) -> Any:
        """Drive a job's attempts in this task. `ThreadJob.run` is the same for a thread."""
        fn = partial(fn, **kwargs) if kwargs else fn
        job = self.submit(options, True, fn, args, kwargs, exchange)
        job.context = copy_context()
        holder = None
        if exchange is not None:
            exchange.job, holder = job, self
        while job.state in NOT_BEGUN:
            await self.begin(job, holder=holder, yields=holder is None)
            if job.state == RUNNING:
                await self.attempt(job, is_guarded=options.timeout is not None)
        if job.error is not None:
            reraise(job.take_error())
        return job.value

    async def attempt(self, job: Call, *, is_guarded: bool) -> None:
        """Run the attempt that `begin` began, and end it, unless an exchange is to do that.

        With `is_guarded`, the job's timeout applies, and it can be interrupted.
        """
        loop = self.scheduler.loop
        requests, returned = loop.cancel_requests(), False
        try:
            if is_guarded or self.scheduler.limits.revocable:
                async with new_guard(loop) as job.guard:
                    job.guard.set_timeout(job.options.timeout)
                    await Steps(job, job.guard)
                    returned = True
            else:
                await Steps(job, None)
        except BaseException as error:
            if returned:  # a task.cancel() has landed as it left the guard
                self.end(job, None, None, stopping=False)
                raise
            native = isinstance(error, GeneratorExit) or loop.cancel_requests() > requests
            self.end(job, error, job.options.retry, stopping=native or overdue())
        else:
            if job.exchange is None:
                self.end(job, None, None, stopping=False)
            else:
                job.guard = None

    # Blocks

    @protected
    async def leave(self, error: BaseException | None, job: Call | None = None) -> None:
        """End a block. If it was cancelled for losing its slot, raise the reason."""
        if job is None:
            job = self._bare_block()
        guard, lost = job.guard, False
        try:
            if guard is not None:
                await guard.__aexit__()
                lost = guard.used and not guard.cancelled_from_outside()
        finally:
            self.end(job, error, None, stopping=not lost)
        if error is not None and (final := job.take_error()) is not error and lost:
            reraise(final)

    def _bare_block(self) -> Call:
        """The job of the `async with limit` block that is being left."""
        loop = self.scheduler.loop
        job: Any
        for job in reversed(loop.held.get(loop.task(), ())):
            if job is not None and job.submitter is self.submitter and job.fn is _BARE_BLOCK:
                return job  # type: ignore[no-any-return]
        # Another task entered it, as when an async generator is closed from outside.
        for job in self.scheduler.holders:
            if job.fn is _BARE_BLOCK and job.state == RUNNING:
                return job  # type: ignore[no-any-return]
        raise RuntimeError("this limiter was left more often than it was entered")


_BARE_BLOCK = object()  # in place of `fn`: such a block has no object in which to keep its job


def _wake(job: Call | None) -> None:
    if job is not None:
        job.waker.wake()


class Slot:
    """What `Limiter.slot()` returns: an async context manager, for one block at a time."""

    __slots__ = ("_callers", "_job", "_options", "_wait")

    def __init__(self, callers: Callers, options: JobOptions, wait: bool) -> None:
        self._callers, self._options, self._wait = callers, options, wait
        self._job: Call | None = None

    @protected
    async def __aenter__(self) -> RunningJob:
        if self._job is not None and self._job.state not in ENDED:
            raise RuntimeError("this slot is already in use: call limit.slot() for each block")
        self._job = job = self._callers.submit(self._options, self._wait)
        await self._callers.begin(job, sys._getframe(1).f_code)
        return job.view(job.index)

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._job is not None
        await self._callers.leave(error, self._job)

    if not TYPE_CHECKING:
        __enter__ = __exit__ = checks.refusal(
            "this slot is for async code: write 'async with', or use runpool.sync.Limiter"
        )
