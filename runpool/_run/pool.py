"""Workers, started as slots are granted, each running job after job."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, copy_context
from functools import partial
from itertools import count
from typing import Any

import anyio
import anyio.abc

from .._admission.scheduler import Admission
from .._admission.ticket import DEFAULT_CAP, GRANTED, RUNNING, Sleeper
from .._api.limiter import BaseLimiter
from .._base import checks
from .._base import waits as deadlock
from .._base.errors import JobCancelled
from .._base.loops import Task, Waker, overdue, protected
from .._base.raising import add_notes, reraise, without_cancellation
from .guard import Guard, new_guard
from .job import Source, Work
from .reuse import footprint, needs_a_task_each

# More idle workers than this exit, so a burst does not leave its tasks behind.
MOST_IDLE = 128

_worker_name = map("runpool worker {}".format, count(1)).__next__


class Pool(Source):
    """Runs a share's jobs in a task group. A subclass supplies them and takes their results.

    The task in `serve` does nothing but stay parked. Cancelling it clears `open` in the same
    call, which is how workers see cancellation before each job at no cost.
    """

    # With more than 30 attributes in its dict, an instance falls off CPython's fast paths.
    __slots__ = ("__dict__", "_free", "_overdue", "context", "loop", "more", "open", "ready")

    follow_up: Callable[[Any], bool] | None = None  # see `_job._drive`

    def __init__(self, concurrency: float | None, limiter: BaseLimiter | None) -> None:
        if limiter is not None and not isinstance(limiter, BaseLimiter):
            raise TypeError(
                f"limiter must be a Limiter or a connected RedisLimiter, got {checks.show(limiter)}"
                ": a number goes in concurrency=, and a Rate or CapacityLimiter in a Limiter(...)"
            )
        super().__init__(
            Admission() if limiter is None else limiter._admission,
            DEFAULT_CAP if concurrency is None else checks.cap("concurrency", concurrency),
            follows=concurrency is None and limiter is not None,
        )
        self.private = limiter is None
        self.open = False  # whether jobs may start
        self.complete = False  # whether it closed because its work was done
        self.ended = False  # whether all its tasks have
        self.errors: list[BaseException] = []
        self.changed = deadlock.Waiters()  # woken when it opens and ends, and as a subclass likes
        self.more = False  # whether `feed` stopped early only to let others run
        self.ready: deque[Work] = deque()  # granted; those since recalled are skipped
        self._free = 0  # workers that will look at `ready` before they next park
        self._idle: dict[Waker, None] = {}
        self.workers: dict[Task, None] = {}
        self.guards: dict[Guard, None] = {}  # of its workers, and of its input's reader
        self._served = self._stopped = self._overdue = False
        self._keeping = False
        self.tasks: anyio.abc.TaskGroup | None = None
        self._hosts: dict[Task, None] = {}

    # What a subclass supplies

    def opened(self) -> None:
        """The task group is there; no job has started."""

    def feed(self) -> None:
        """Submit more jobs, if there is call for them. Runs in a worker between jobs."""

    def expects_more(self) -> bool:
        """Whether an idle worker is worth keeping."""
        return bool(self.active or self.pending)

    # Its life

    def prepare(self) -> None:
        """Tie the pool to the calling task's loop and context."""
        self.admission.claim()
        self.loop = self.admission.loop
        self.context, self._parent = copy_context(), self.loop.task()
        self.waker = self.loop.waker()  # the clock-watching task's
        self._host = self.loop.waker(on_cancel=self._host_cancelled)
        if self.follows:
            self.follow(self.admission.cap)

    @protected
    async def serve(self, scope: AbstractContextManager[object] | None = None) -> None:
        """Run until `close` or `stop`. Raises only cancellation; the rest goes in `errors`."""
        loop = self.loop
        try:
            with scope or nullcontext():
                async with anyio.create_task_group() as self.tasks:
                    await loop.checkpoint_if_cancelled()
                    self._served, self.open = True, not self._stopped
                    self.admission.attach(self)
                    try:
                        self.opened()
                        self.changed.wake()
                        while self.open:
                            await self._host.wait()
                    finally:
                        if not self.complete:
                            self.stop()
        except BaseException as error:
            real = without_cancellation(error, loop.cancelled)
            if real is None:
                raise
            self.errors.extend(real.exceptions if isinstance(real, BaseExceptionGroup) else [real])
        finally:
            self.admission.claims -= 1
            self.tasks = None
            self.ended = True
            if self in self.admission.shares:
                self.admission.detach(self)
            self.changed.wake()

    async def serve_here(self, scope: AbstractContextManager[object] | None) -> None:
        """`serve` in the calling task, which counts as waiting for every job."""
        task = self.loop.task()
        try:
            self._hosts[task] = None
            deadlock.watch(self.loop, task, self.ends, self.stop)
            await self.serve(scope)
        except BaseException:
            if not self.errors:  # an error outranks cancellation, as it does in a task group
                raise
        finally:
            self.loop.waits.pop(task, None)

    def serve_beside(self) -> Any:
        """`serve` during a block that the pool may cancel, through the guard that it gives."""
        return _GuardedBlock(self)

    async def enter_block(self, scope: AbstractContextManager[object] | None = None) -> None:
        """Start `serve` in a task of its own, for a block that ends with `leave_block`."""

        async def serve() -> None:
            with suppress(self.loop.cancelled):  # or the task group would cancel the block too
                await self.serve(scope)

        self._beside = await anyio.create_task_group().__aenter__()
        self._beside.start_soon(serve, name="runpool")
        try:
            while not self.open and not self.ended:
                await self.changed.wait(self.loop)
            await self.loop.checkpoint_if_cancelled()
        except BaseException as error:
            await self.leave_block(error)
            raise
        if self.errors and not self._served:  # its scope was refused
            await self.leave_block(None)

    async def leave_block(self, error: BaseException | None) -> None:
        """Stop, wait for every task, and raise the first error unless that is the block's own."""
        if (
            error is not None
            and (real := without_cancellation(error, self.loop.cancelled)) is not None
        ):
            self.errors[:] = [real, *(each for each in self.errors if each is not real)]
        self.stop()
        try:
            await self._beside.__aexit__(None, None, None)
        except BaseException:
            if not self.errors:  # an error outranks cancellation
                raise
        if (first := self.take_error()) is not error:
            reraise(first)

    def close(self) -> None:
        """All the work is done: let the tasks end."""
        if self.open:
            self.complete = True
            self._halt()
            for waker in (*self._idle, self.waker, self._host):
                waker.wake()
            self.admission.dispatch()  # someone else must watch the clock now

    def stop(self, error: BaseException | None = None) -> None:
        """Start nothing more, and cancel what runs."""
        if error is not None and not any(error is each for each in self.errors):
            self.errors.append(error)
        self._stopped = True
        self._halt()
        tasks, self.tasks = self.tasks, None
        if tasks is not None and not self.complete:
            self._cancel_jobs()
            tasks.cancel_scope.cancel()
            self._drop_waiting()

    def _cancel_jobs(self) -> None:
        for guard in self.guards:
            guard.cancel()

    def _drop_waiting(self) -> None:
        granted = [ticket for ticket in self.admission.unstarted if ticket.share is self]
        waiting = granted + self.admission.waiting(self)
        self.admission.drop({each: JobCancelled("the work was stopped") for each in waiting})

    def _host_cancelled(self) -> None:
        self._halt()
        if self.loop.name == "asyncio":
            # anyio cancels the tasks of a scope before those of the scopes inside it. So the
            # guards go up before an enclosing scope's cancellation can reach any job.
            self._cancel_jobs()

    def _halt(self) -> None:
        self.open = False
        self.admission.calm = None

    def take_error(self) -> BaseException | None:
        """The first error, with the others in its notes. An exit request goes first."""
        errors, self.errors = self.errors, []
        errors.sort(key=lambda error: isinstance(error, Exception))
        # A generator that is closed around the block does not hide what went wrong in it.
        errors = [error for error in errors if not isinstance(error, GeneratorExit)] or errors
        if not errors:
            return None
        add_notes(errors[0], errors[1:])
        return errors[0]

    def ends(self, search: deadlock.Search) -> bool:
        """Whether all of its jobs can finish."""
        fronts = self.admission.fronts(self) if self.open else ()
        return all(self.admission.ends(ticket, search) for ticket in fronts) and all(
            search.finishes(worker) for worker in self.workers
        )

    def review(self) -> None:
        """Those who wait for the pool may be stuck now that all its jobs wait."""
        if self.pending and not self.active and self.loop.waits:
            deadlock.review(self.loop, [*self._hosts, *self.changed.wakers])

    # Its tasks

    def spawn(self, fn: Callable[[], Any], name: str, context: Context | None = None) -> None:
        def start() -> None:
            if self.tasks is not None:  # in the pool's context, whoever's release made room
                origin = self.context if context is None else context
                origin.copy().run(partial(self.tasks.start_soon, fn, name=name))

        self.loop.from_task(start)

    def granted(self, ticket: Work) -> None:
        if needs_a_task_each(self.loop):
            self.spawn(partial(self._work, ticket), _worker_name(), ticket.context)
            return
        self.ready.append(ticket)
        if len(self.ready) > self._free:
            self._hire()

    def nudge(self) -> None:
        """Have a worker call `feed`."""
        if not self._free:
            self._hire()

    def _hire(self) -> None:
        if self.open:
            self._free += 1
            if self._idle:
                self._idle.popitem()[0].wake()
            else:
                self.spawn(self._work, _worker_name())

    @protected
    async def _work(self, own_job: Work | None = None) -> None:
        """Run job after job or, if the task was made for `own_job`, just that."""
        loop = self.loop
        task = loop.task()
        self.workers[task] = None
        loop.parents[task] = self._parent
        loop.held[task] = [None]  # it holds a slot for as long as it has a job
        try:
            async with new_guard(loop) as guard:
                self.guards[guard] = None
                try:
                    if own_job is None:
                        retired = await self._run_jobs(task, guard)
                    else:
                        retired = await self._run_own_job(task, guard, own_job)
                except loop.cancelled:
                    retired = True  # by a stray task.cancel(), unless the pool is stopping
                finally:
                    del self.guards[guard]
                if retired:
                    self._free -= 1
                    if len(self.ready) > self._free or not self._free:
                        self._hire()
        except BaseException as error:
            if (real := without_cancellation(error, loop.cancelled)) is not None:
                self.stop(real)
        finally:
            del self.workers[task], loop.parents[task]
            loop.let_go(task, None)

    async def _run_own_job(self, task: Task, guard: Guard, job: Work) -> bool:
        while self.open and self.loop.is_doomed(task):
            await self.loop.checkpoint()
        if self.open and job.state == GRANTED:
            await self._run_job(task, guard, job, copy_context(), None)
        else:
            self._free += 1
        self.admission.publish()
        return True

    async def _run_jobs(self, task: Task, guard: Guard) -> bool:
        """Return False if the worker is no longer needed, and True if it must be replaced."""
        admission, loop, ready = self.admission, self.loop, self.ready
        marks = footprint(task)
        clean = marks()

        def follow(job: Work) -> bool:  # meanwhile `job` and `_run_job` refer to the task
            return not loop.doomed and marks() == clean + 2 and self.follow_up(job)  # type: ignore[misc]

        yielded = reusable = True
        while self.open:
            self.feed()
            admission.publish()
            if not reusable:
                break
            if not yielded or self._overdue or (self.more and not ready):
                # Jobs that never await must not starve others, or outrun a deadline.
                self._overdue = overdue()
                await loop.checkpoint()
                yielded = True
            elif not ready:
                if not await self._rest():
                    return False
            elif loop.doomed and loop.is_doomed(task):
                await loop.checkpoint()
            elif marks() != clean:
                await loop.checkpoint()  # trio refers to a task that it woke from a sleep till now
                reusable = marks() == clean
            elif self.open and (job := ready.popleft()).state == GRANTED:
                self._free -= 1
                if self.more:
                    self.nudge()
                ran = await self._run_job(task, guard, job, job.context, self.follow_up and follow)
                yielded, reusable = bool(ran), ran is not None and not guard.used
                del job
        admission.publish()
        return True

    async def _run_job(
        self, task: Task, guard: Guard, job: Work, context: Context, follow: Any
    ) -> bool | None:
        """Make one attempt. Return whether it ever yielded, or None if it failed."""
        job.task, job.guard = task, guard
        self.admission.begin(job)
        try:
            yielded = await job.run(context, follow)
        except BaseException as error:
            self._free += 1
            job.fail(error, stopping=not self.open, last=bool(self.errors))
            if not self.open and job.state < RUNNING:  # it was lined up for a retry
                self._drop_waiting()
            return None
        self._free += 1
        job.succeed()
        return yielded

    async def _rest(self) -> bool:
        """Park until there is work. Return False to exit instead."""
        self._free -= 1
        self.review()
        if not self.open or len(self._idle) >= MOST_IDLE:
            return False
        if not self.expects_more():
            while self._idle:
                self._hire()  # each finds nothing to do, and exits
            return False
        waker = self.loop.waker()
        self._idle[waker] = None
        try:
            await waker.wait()
        finally:
            if self._idle.pop(waker, True) is None:  # nobody hired it: it was cancelled
                self._free += 1
        return True

    # Watching the clock for admission

    @property
    def asleep(self) -> bool:
        return self.open

    def sleeper(self) -> Sleeper | None:
        if self.open and not self._keeping:
            self._keeping = True
            self.spawn(self._keep_time, "runpool timer")
        return self if self.open else None

    @protected
    async def _keep_time(self) -> None:
        while self.open:
            await self.admission.wait(self)


class _GuardedBlock:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def __aenter__(self) -> Guard:
        await self._pool.enter_block()
        self._guard = await new_guard(self._pool.loop).__aenter__()
        return self._guard

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if not self._pool.complete:
            self._pool.stop()
        try:
            await self._guard.__aexit__()
        except BaseException as late:
            await self._pool.leave_block(late if error is None else error)
            raise
        await self._pool.leave_block(error)
