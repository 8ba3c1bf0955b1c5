"""One batch: a call that many callers wait for, and that none of them owns.

Some task must watch the batch's timer, wait for its slot and make the call. A background task
would outlive the callers, so one of them does it, as the *host*. But any caller may be cancelled,
and that must not harm the others:

- While the batch only waits, a cancelled host hands its duties to another caller and leaves. The
  batch keeps its place in line.
- An attempt cannot be handed over. It runs in a shielded child of the host's task, since on asyncio
  no shield in the task itself would stop `task.cancel()`. A cancelled host waits for that child.
- The last caller to leave cancels the job.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Set
from contextvars import copy_context
from types import TracebackType
from typing import Any, Protocol

import anyio

from ..._admission.records import ENDED, FAILED, GRANTED, NOT_BEGUN, PENDING, SUCCEEDED
from ..._admission.scheduler import Scheduler
from ..._base import checks, waits
from ..._base.errors import JobCancelled
from ..._base.loops import Task, Waker, protected
from ..._base.raising import reraise, stray
from ..._pushback import is_suspect
from ..._values.options import JobOptions
from ..._values.retry import On, is_to_split
from ..attempt import is_counted_as_trouble
from ..calls.call import Call
from ..calls.callers import Callers
from ..job import JobRecord, running
from ..tasks.stepping import awaited


class Owner(Protocol):
    """What a batch needs of its `Batcher`."""

    fn: Callable[[list[Any]], Awaitable[Any]]
    options: JobOptions
    split: On | None
    callers: Callers
    scheduler: Scheduler

    def batch_made(self) -> None: ...

    def batch_closed(self, batch: Batch) -> None: ...

    def batch_ended(self) -> None: ...

    def refit(self, job: JobRecord | None) -> None: ...


class Caller:
    __slots__ = (
        "batch", "cost", "error", "inside", "item", "own_task", "traceback", "value", "waker",
    )  # fmt: skip

    batch: Batch | None  # None once it has its answer, or has left
    item: object
    cost: Mapping[str, float] | None
    own_task: Task
    inside: tuple[JobRecord, int | None] | None  # the job that it calls from, if any
    waker: Waker
    value: Any
    error: BaseException | None
    traceback: TracebackType | None  # of `error` as first raised: other callers may raise it too

    def forget_wait(self) -> None:
        """It is being cancelled, and so is part of no deadlock."""
        if self.batch is not None:
            self.batch.loop.waits.pop(self.own_task, None)

    def take_error(self) -> BaseException:
        assert self.error is not None
        error, self.error = self.error, None
        return BaseException.with_traceback(error, self.traceback)


class Batch:
    def __init__(
        self,
        batcher: Owner,
        key: Hashable,
        bounds: Mapping[str, float],
        cost: Mapping[str, float] | None,
        wait: float,
        ahead: Batch | None,
    ) -> None:
        """It is submitted once it is full. Else that is after `wait` seconds, but not before
        `ahead`, its key's previous batch, has started."""
        batcher.batch_made()
        self.key, self.bounds, self._cost = key, bounds, dict(cost or {})
        self.callers: dict[Caller, None] = {}
        self._batcher, self._scheduler = batcher, batcher.scheduler
        self.loop = batcher.scheduler.loop
        self._ready_at = self._scheduler.clock.now() + wait
        self._ahead, self._behind = ahead, None
        if ahead is not None:
            ahead._behind = self
        self._host: Caller | None = None
        self._job: Call | None = None  # once it is ready
        self._sent: list[Caller] = []  # those whose items were in the latest attempt
        self._is_attempting = self._is_to_split = self._is_over = False

    # Filling

    def add(self, item: object, cost: Mapping[str, float] | None) -> Caller:
        caller, loop = Caller(), self.loop
        caller.item, caller.cost, caller.error = item, cost, None
        caller.own_task, caller.inside = loop.task(), running.get()
        caller.waker = loop.waker(caller.forget_wait if caller.own_task in loop.held else None)
        caller.batch, self.callers[caller] = self, None
        self._host = self._host or caller
        return caller

    def has_room_for(self, cost: Mapping[str, float]) -> bool:
        return all(self._cost[unit] + cost[unit] <= most for unit, most in self.bounds.items())

    def add_cost(self, cost: Mapping[str, float], sign: int = 1) -> bool:
        """Return False, and change nothing, if it is too late to change what the job asks for."""
        total = self._cost.copy()
        for unit, amount in cost.items():
            total[unit] = max(total.get(unit, 0) + sign * amount, 0)
        return self._set_cost(total)

    def _set_cost(self, total: dict[str, float]) -> bool:
        job = self._job
        if job is not None and not self._scheduler.reprice(job, self._charge_for(total)):
            return False
        self._cost = total
        return True

    def _charge_for(self, cost: dict[str, float]) -> dict[str, float] | None:
        """Leaves out the units that only `max_cost` counts."""
        return self._scheduler.limits.counted(cost) or None

    def close(self) -> None:
        """It takes no more items, and so is ready."""
        self._batcher.batch_closed(self)
        self._submit()

    def _submit(self) -> None:
        if self._job is None and self._host is not None:
            options = self._batcher.options.with_computed(())
            options.key = self.key
            options.cost = self._charge_for(self._cost)
            self._host.waker.wake()
            self._job = self._batcher.callers.submit(options, True, self._call)
            self._job.items = self.callers
            if self.loop.waits and not self._can_finish(waits.Search(self.loop)):
                waits.review(self.loop, [each.own_task for each in self.callers])

    # Waiting

    def wait(self, caller: Caller) -> Awaitable[object]:
        """Wait for some change. The caller must take itself out of `Loop.waits` afterwards."""
        if caller is self._host:
            return self._serve(caller)
        loop, task = self.loop, caller.own_task
        if task in loop.held:
            loop.waits[task] = self._can_finish, self._stop
            if self._job is not None and not self._is_attempting:
                waits.review(loop, [task])
        return caller.waker.wait() if caller.batch is self else loop.checkpoint()

    async def _serve(self, host: Caller) -> None:
        """Take the batch one step further, as its host."""
        job, loop, clock = self._job, self.loop, self._scheduler.clock
        loop.waits.pop(host.own_task, None)
        if job is None:
            if self._ahead is not None:
                await host.waker.wait()
                return
            with anyio.CancelScope(deadline=clock.deadline(self._ready_at)) as timer:
                await host.waker.wait()
            if timer.cancelled_caught:
                self._submit()
            return
        job.waker = host.waker
        await self._batcher.callers.wait_for_grant(job, host.own_task)
        await loop.checkpoint_if_cancelled()  # or a cancelled host's item could be sent
        if job.state == GRANTED:
            await self._attempt_in_child(host, job)
        else:
            self._settle()

    async def _attempt_in_child(self, host: Caller, job: Call) -> None:
        cancellation = None
        self._is_attempting, job.waker = True, host.waker
        # If any caller is in a map or queue, the call waits out an outage as that job would. It
        # is a suspect only if all of them are.
        outers = (each.inside[0].in_map_or_queue for each in self.callers if each.inside)
        job.outer = min(filter(None, outers), key=is_suspect, default=None)
        if host.own_task in self.loop.held:
            self.loop.waits[host.own_task] = self._can_finish, self._stop
        try:
            async with anyio.create_task_group() as tasks:
                ended: list[bool] = []
                tasks.start_soon(self._attempt, job, host.waker, ended, name="runpool batch")
                try:
                    while not ended:
                        await host.waker.wait()
                except BaseException as error:
                    cancellation = error  # raised below, or it would come out in a group
                    tasks.cancel_scope.shield = True  # this wait is no clean-up that has overrun
                    self.leave(host)
            reraise(cancellation)
        finally:
            self._is_attempting, cancellation = False, None
            # A call that fails as its last caller cancels it has nobody else to tell.
            unheard = job.take_error() if job.state == FAILED and not self.callers else None
            if job.state in PENDING and self._cost and self.callers:
                self._set_cost(_sum(self.callers))  # the next attempt is without those who left
            self._batcher.refit(job.outer)
            self._settle()
            reraise(unheard)

    @protected
    async def _attempt(self, job: Call, host: Waker, ended: list[bool]) -> None:
        callers = self._batcher.callers
        with anyio.CancelScope(shield=True):
            try:
                # If the grant has been taken back, the host goes back to waiting.
                if self._scheduler.confirm(job) and job.state == GRANTED:
                    job.context = copy_context()
                    await callers.begin(job, yields=False)
                    await callers.attempt(job, is_guarded=True)
            finally:
                ended.append(True)
                host.wake()

    async def _call(self) -> list[Any]:
        """The job's function."""
        batcher, job = self._batcher, self._job
        assert job is not None
        self._stop_filling()
        self._sent = sent = list(self.callers)
        try:
            results = await awaited(batcher.fn, batcher.fn([each.item for each in sent]))
        except Exception as error:
            split = batcher.split if len(sent) > 1 else None
            if split and not is_counted_as_trouble(job, error) and is_to_split(split, error):
                self._is_to_split, job.options.retry = True, None  # its halves are its retry
            raise
        job.options.retry = None  # the call has had its effects
        return _one_for_each(results, len(sent), batcher.fn)

    def _stop_filling(self) -> None:
        self._batcher.batch_closed(self)
        if (behind := self._behind) is not None:
            behind._ahead = self._behind = None
            if behind._host is not None:
                behind._host.waker.wake()

    # Ending

    def leave(self, caller: Caller) -> None:
        caller.batch = None
        del self.callers[caller]
        if not self.callers:
            self._stop(JobCancelled("all the callers of the batch were cancelled"))
        elif caller.cost:
            self.add_cost(caller.cost, -1)
        if caller is self._host:
            self._host = None
            self._settle()

    def _stop(self, error: Exception) -> None:
        if (job := self._job) is not None:
            if job.state in NOT_BEGUN:
                self._scheduler.withdraw({job: error})
            else:
                job.interrupt(error)

    def _can_finish(self, search: waits.Search) -> bool:
        return self._job is None or self._job.can_finish(search)

    def _settle(self) -> None:
        """Unless an attempt runs: answer the callers if the job is over, or else find a host."""
        job, callers = self._job, self.callers
        if self._is_attempting or self._is_over:
            return
        if callers and (job is None or job.state not in ENDED):
            if self._host is None:
                self._host = next(reversed(callers))  # the newest is the least likely to time out
                self._host.waker.wake()
            return
        self._stop_filling()
        self._is_over, self._host, self._job = True, None, None
        try:
            if job is not None and callers:
                self._answer(job)
        finally:
            if job is not None:
                job.fn = job.value = job.error = job.context = job.guard = None
                job.items = ()
            self._sent = []
            self._batcher.batch_ended()

    def _answer(self, job: Call) -> None:
        callers, self.callers = list(self.callers), {}
        if job.state == SUCCEEDED:
            for caller, result in zip(self._sent, job.value, strict=True):
                if caller.batch is self:
                    caller.batch, caller.value = None, result
                    caller.waker.wake()
                    if isinstance(result, BaseException):
                        self._fail(caller, result)
        elif self._is_to_split and isinstance(job.error, Exception):
            middle = (len(callers) + 1) // 2
            halves = [self._half(half) for half in (callers[:middle], callers[middle:]) if half]
            for half in halves:
                half._submit()
        else:
            error = job.error
            for caller in callers:
                self._fail(
                    caller, JobCancelled("its batch was stopped") if error is None else error
                )
                if not isinstance(error, Exception):  # such as SystemExit, which one caller gets
                    error = None

    def _fail(self, caller: Caller, error: BaseException) -> None:
        if isinstance(error, self.loop.cancelled):
            error = stray(error)
        caller.batch, caller.error, caller.traceback = None, error, error.__traceback__
        caller.waker.wake()

    def _half(self, callers: list[Caller]) -> Batch:
        half = Batch(self._batcher, self.key, self.bounds, _sum(callers), 0, None)
        half.callers, half._host = dict.fromkeys(callers), callers[0]
        for caller in callers:
            caller.batch = half
            caller.waker.wake()
        return half


def _sum(callers: Iterable[Caller]) -> dict[str, float]:
    total: dict[str, float] = {}
    for caller in callers:
        for unit, amount in (caller.cost or {}).items():
            total[unit] = total.get(unit, 0) + amount
    return total


def _one_for_each(results: Any, count: int, fn: object) -> list[Any]:
    if results is None:
        return [None] * count
    # Going through any of these gives something other than the results, in order.
    is_misleading = isinstance(results, str | bytes | Mapping | Set) or checks.is_table(results)
    if is_misleading or not isinstance(results, Iterable):
        raise TypeError(
            f"{checks.name_of(fn)} must return a list with a result for each item, or None, "
            f"but it returned {type(results).__name__}"
        )
    if len(found := list(results)) != count:
        raise ValueError(
            f"{checks.name_of(fn)} was given {count} item(s) and returned {len(found)} result(s): "
            "it must return one for each, in order. To fail one item, put an exception in its place"
        )
    return found
