"""A pool: the tasks of one map or queue, from the first to the last, and the errors that stop them.

The task that serves a pool opens it, and then stays parked until the end. Cancelling it clears
`open` in the very same call, so workers can check for cancellation before each job by reading a
flag.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, copy_context
from typing import Any

import anyio

from ..._admission import deadlock
from ..._admission.alarm import ClockWatcher
from ..._admission.limits import LocalLimits
from ..._admission.records import Submitter
from ..._admission.scheduler import Scheduler
from ..._base import waits
from ..._base.loops import Task, overdue, protected
from ..._base.raising import add_notes, reraise, without_cancellation
from ..._values.pushback import Adaptive, cap_or_adaptive
from ..job import new_scheduler
from .children import Children, Work, new_children
from .deadline import CallersDeadline
from .guard import Guard, new_guard
from .roles import JobSource
from .workers import Workers


class Pool:
    def __init__(
        self,
        source: JobSource,
        scheduler: Scheduler | None,
        concurrency: float | Adaptive | None,
        *,
        weighted: bool = False,
        before_clear: Callable[[], None] | None = None,
    ) -> None:
        self._source = source
        self.scheduler = scheduler or new_scheduler(LocalLimits(), private=True)
        self.workers = Workers(self, source)
        self.submitter = Submitter(
            self.scheduler.total,
            None,
            weighted=weighted,
            on_granted=self.workers.assign,
            on_changed=source.job_changed,
            on_ended=source.job_ended,
            clock_watcher=self._clock_watcher,
            before_clear=before_clear,
        )
        if concurrency is not None:
            self.scheduler.controls.set_cap(
                self.submitter, cap_or_adaptive("concurrency", concurrency)
            )
        self.open = False  # whether jobs may start
        self.allows_retries = True
        self.complete = False  # whether it closed because its work was done
        self.ended = False  # whether all its tasks have
        self.errors: list[BaseException] = []
        self.changed = waits.Waiters()  # woken when it opens and ends, and as its source likes
        self.members: dict[Task, Guard] = {}  # the tasks that run users' code
        self._tasks: Children | None = None  # until it is stopped
        self._served = self._stopped = self._keeps_time = False

    # Its life

    def prepare(self) -> None:
        """Tie the pool to the calling task's loop and context. It must be served next."""
        self.scheduler.claim()
        self.loop = loop = self.scheduler.loop
        self.context, self.opener = copy_context(), loop.task()
        self.waker = loop.waker()  # that of the task which watches the clock
        self._server = loop.waker(on_cancel=self._server_cancelled)
        self.deadline = CallersDeadline(self.members.values(), self._server.wake)

    @protected
    async def _serve(self, surroundings: AbstractContextManager[object] | None) -> None:
        """Run until `close` or `stop`. Raises only cancellation; the rest goes in `errors`."""
        try:
            with surroundings or nullcontext():
                async with new_children(self.loop, self.stop) as self._tasks:
                    await self.loop.checkpoint_if_cancelled()
                    self._served, self.open = True, not self._stopped
                    try:
                        self.scheduler.attach(self.submitter)
                        self._source.opened()
                        self.changed.wake()
                        await self._wait_while_open()
                    finally:
                        if not self.complete:
                            self.stop()
        except BaseException as error:
            real = without_cancellation(error, self.loop.cancelled)
            if real is None:
                raise
            self.errors.extend(real.exceptions if isinstance(real, BaseExceptionGroup) else [real])
        finally:
            self._tasks, self.ended = None, True
            self.opener = None  # or it would pass for state that a job keeps by its task
            self.changed.wake()
            try:
                self.scheduler.detach(self.submitter)
            finally:
                self.scheduler.unclaim()

    async def _wait_while_open(self) -> None:
        try:
            while self.open:
                if self.loop.name == "asyncio":
                    self.deadline.read()
                await self._server.wait()
        finally:
            self.deadline.hide()

    async def serve_here(self, surroundings: AbstractContextManager[object]) -> None:
        """Serve in the calling task, which counts as waiting for every job."""
        task = self.opener
        try:
            waits.watch(self.loop, task, self.can_finish, self.stop)
            await self._serve(surroundings)
        except BaseException:
            if not self.errors:  # an error outranks cancellation, as it does in a task group
                raise
        finally:
            self.loop.waits.pop(task, None)

    async def enter_block(self, surroundings: AbstractContextManager[object] | None = None) -> None:
        """Serve in a task of its own, beside a block that must end with `leave_block`."""

        async def serve() -> None:
            with anyio.CancelScope() as scope:
                with suppress(self.loop.cancelled):  # or the task group would cancel the block too
                    await self._serve(surroundings)
                # On asyncio, a scope that is cancelled and shielded settles this task's count of
                # cancellations. Else anyio takes it off the block's, and a task.cancel() is lost.
                scope.shield = True
                scope.cancel()

        self._beside = await anyio.create_task_group().__aenter__()
        self._beside.start_soon(serve, name="runpool")
        try:
            while not self.open and not self.ended:
                await self.changed.wait(self.loop)
            await self.loop.checkpoint_if_cancelled()
        except BaseException as error:
            await self.leave_block(error)
            raise
        if self.errors and not self._served:  # its cancel scope was refused
            await self.leave_block(None)

    async def leave_block(
        self, error: BaseException | None, take_error: Callable[[], Any] | None = None
    ) -> None:
        """Stop, wait for every task, and raise the first error unless that is the block's own."""
        self.stop_for(None if error is None else without_cancellation(error, self.loop.cancelled))
        try:
            await self._beside.__aexit__(None, None, None)
        finally:  # an error outranks cancellation
            del self._beside  # it refers to the block's task, as `opener` does
            if (first := (take_error or self.take_error)()) is not error:
                reraise(first)

    def close(self, *, cancel_the_rest: bool = False) -> None:
        """All the jobs are done: let the tasks end."""
        if self.open:
            self.complete, self.open = True, False
            self.workers.dismiss_idle()
            self.waker.wake()
            self._server.wake()
            if cancel_the_rest and self._tasks is not None:
                self._tasks.cancel_helpers()
            self.scheduler.look_again()  # someone else must watch the clock now

    def stop(self, error: BaseException | None = None) -> None:
        """Start nothing more, and cancel what runs."""
        self._source.stopping(error)
        if error is not None and not any(error is each for each in self.errors):
            self.errors.append(error)
        self._stopped, self.open = True, False
        tasks, self._tasks = self._tasks, None
        if tasks is not None and not self.complete:
            self._cancel_members()
            tasks.cancel_helpers()
            self._server.wake()
            self.scheduler.withdraw_all(self.submitter, "the work was stopped")

    def stop_for(self, error: BaseException | None) -> None:
        """Stop for an error of the caller's own, which goes before any of the jobs'."""
        if error is not None:
            self.errors[:] = [error, *(each for each in self.errors if each is not error)]
        self.stop()

    def is_overdue(self) -> bool:
        """For a member: whether the caller's deadline has passed, and has yet to cancel it."""
        return self.deadline.has_passed() if self.loop.name == "asyncio" else overdue()

    def _server_cancelled(self) -> None:
        self.open = False
        if self.loop.name == "asyncio":
            self._cancel_members()  # on trio they are in the scope that was cancelled

    def _cancel_members(self) -> None:
        for guard in self.members.values():
            guard.cancel()

    def take_error(self) -> BaseException | None:
        """The first error, with the others in its notes. An exit request goes first."""
        if not self.errors:
            return None
        errors, self.errors = self.errors, []
        errors.sort(key=lambda error: isinstance(error, Exception))
        # A generator that is closed around the block does not hide what went wrong in it.
        errors = [error for error in errors if not isinstance(error, GeneratorExit)] or errors
        add_notes(errors[0], errors[1:])
        return errors[0]

    # Deadlock

    def can_finish(self, search: waits.Search) -> bool:
        """Whether all of its jobs can."""
        next_up = self.submitter.fronts() if self.open else ()
        return all(
            deadlock.can_finish(self.scheduler, ticket, search) for ticket in next_up
        ) and all(map(search.can_finish, self.members))

    def review_waiters(self) -> None:
        """Those who wait for the pool may be stuck, now that all its jobs wait too."""
        if self.loop.waits and self.submitter.pending and not self.submitter.active:
            waits.review(self.loop, [self.opener, *self.changed.wakers])

    # Its tasks

    def start_member(self, work: Work, name: str, context: Context | None = None) -> None:
        """Start a task that enters `membership` at once. It runs in `context` or else the pool's,
        and not in that of whoever made room."""
        if self._tasks is not None:
            self._tasks.start_member(work, name, self.context if context is None else context)

    def start_helper(self, work: Work, name: str) -> None:
        """Start a task that runs none of the user's async code."""
        if self._tasks is not None:
            self._tasks.start_helper(work, name, self.context)

    def membership(self) -> Membership:
        return Membership(self)

    # Watching the clock for the scheduler

    @property
    def still_waiting(self) -> bool:
        return self.open

    def _clock_watcher(self) -> ClockWatcher | None:
        if self.open and not self._keeps_time:
            self._keeps_time = True
            self.start_helper(self._keep_time, "runpool timer")
        return self if self.open else None

    @protected
    async def _keep_time(self) -> None:
        while self.open:
            await self.scheduler.wait(self)


class Membership:
    """The block in which a pool's task runs users' code. It gives the task's guard.

    The pool cancels the task through that guard, the search for deadlocks follows it, and any
    error that leaves the block stops the pool.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def __aenter__(self) -> Guard:
        pool, loop = self._pool, self._pool.loop
        self._guard = guard = await new_guard(loop).__aenter__()
        pool.members[guard.task] = guard
        pool.deadline.show_to(guard)
        loop.parents[guard.task], loop.held[guard.task] = pool.opener, [None]
        return guard

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        pool, loop, task = self._pool, self._pool.loop, self._guard.task
        del pool.members[task], loop.parents[task]
        loop.let_go(task, None)
        if error is not None and (real := without_cancellation(error, loop.cancelled)) is not None:
            pool.stop(real)
        try:  # noqa: SIM105 (`suppress` costs a fiftieth of a small map)
            await self._guard.__aexit__()
        except loop.cancelled:  # a stray task.cancel() must not stop the other tasks
            pass
        return True
