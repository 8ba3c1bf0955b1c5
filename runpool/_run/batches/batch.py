"""One batch: a call that many callers wait for, and that none of them owns.

Some task must watch the batch's timer, wait for its slot and make the call. A background task
would outlive the callers, so one of them does it, as the *host*. But any caller may be cancelled,
and that must not harm the others:

- While the batch only waits, a cancelled host hands its duties to another caller and leaves. The
  batch keeps its place in line.
- An attempt cannot be handed over. It runs in a shielded child of the host's task, since on asyncio
  no shield in the task itself would stop `task.cancel()`. A cancelled host waits for that child.
  If the attempt has sent nothing yet, it is cancelled, and the others begin it again.
- The last caller to leave cancels the job.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextvars import copy_context
from typing import Any, Protocol

import anyio

from ..._admission.records import CANCELLED, ENDED, FAILED, GRANTED, NOT_BEGUN, PENDING, SUCCEEDED
from ..._admission.scheduler import Scheduler
from ..._base import waits
from ..._base.errors import JobCancelled
from ..._base.loops import Waker, protected
from ..._base.raising import reraise, stray
from ..._pushback import is_suspect
from ..._values.options import JobOptions
from ..._values.retry import On
from ..calls.call import Call
from ..calls.callers import Callers
from ..job import JobRecord, note_inner_call, running
from .items import Caller, History, total_cost
from .sending import Sending

_SHORTEST_WAIT = 0.001  # seconds between looks at a map that is still reading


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
        self._wait, self._ready_at = wait, self._scheduler.clock.now() + wait
        self._ahead, self._behind = ahead, None
        if ahead is not None:
            ahead._behind = self
        self._host: Caller | None = None
        self._job: Call | None = None  # once it is ready
        self._sending = Sending(batcher.fn, batcher.split, self.callers, None)
        self._requests_before = 0  # that the job had made, as its latest attempt began
        self._size_before = 0  # as its timer was last set
        self._is_attempting = self._is_to_resend = self._is_over = False

    # Filling

    def add(
        self, item: object, cost: Mapping[str, float] | None, history: History | None
    ) -> Caller:
        caller, loop = Caller(), self.loop
        caller.item, caller.cost, caller.history, caller.loop = item, cost, history, loop
        caller.error = caller.delay = None
        caller.was_served = False
        caller.own_task, caller.inside = loop.task(), running.get()
        caller.waker = loop.waker(caller.forget_wait if caller.own_task in loop.held else None)
        caller.batch, self.callers[caller] = self, None
        self._host = self._host or caller
        if caller.inside is not None:
            note_inner_call(caller, *caller.inside)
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
            self._job = self._batcher.callers.submit(options, fn=self._call, shared=self._sending)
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
                self._time_is_up(host)
            return
        job.waker = host.waker
        await self._batcher.callers.wait_for_grant(job, host.own_task)
        await loop.checkpoint_if_cancelled()  # or a cancelled host's item could be sent
        if job.state == GRANTED:
            await self._attempt_in_child(host, job)
        else:
            self._settle()

    def _time_is_up(self, host: Caller) -> None:
        """To read a large batch from a list takes longer than `wait`, which is for slow inputs."""
        has_grown, self._size_before = len(self.callers) > self._size_before, len(self.callers)
        job = None if host.inside is None else host.inside[0].in_map_or_queue
        is_here = job is not None and job.scheduler.loop is self.loop
        has_items_ready = job.submitter.has_items_ready if job and is_here else None
        if has_items_ready is not None and has_items_ready(has_grown):
            self._ready_at = self._scheduler.clock.now() + max(self._wait, _SHORTEST_WAIT)
        else:
            self._submit()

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
                    self._resend_if_unsent(job)
            reraise(cancellation)
        finally:
            self._is_attempting, cancellation = False, None
            # A call that fails as its last caller cancels it has nobody else to tell. But an error
            # that would have been split may be that of any one item.
            is_unheard = job.state == FAILED and not self.callers and not self._sending.is_to_split
            unheard = job.take_error() if is_unheard else None
            if job.state in PENDING and self._cost and self.callers:
                # The next attempt is without those who left.
                self._set_cost(total_cost(self.callers))
            self._batcher.refit(job.outer)
            self._settle()
            reraise(unheard)

    @property
    def is_in_flight(self) -> bool:
        job = self._job
        return self._is_attempting and job is not None and not self._is_in_a_transports_line(job)

    def _is_in_a_transports_line(self, job: Call) -> bool:
        return job.link is not None and job.link.is_only_waiting(self._requests_before)

    def _resend_if_unsent(self, job: Call) -> None:
        """A host waits for its attempt, but not for one that is only in a transport's line."""
        if self.callers and self._is_in_a_transports_line(job):
            self._is_to_resend = True
            job.interrupt(JobCancelled("the batch has a new host"))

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

    async def _call(self) -> None:
        """The job's function."""
        assert self._job is not None
        self._stop_filling()
        self._requests_before = 0 if self._job.link is None else self._job.link.requests_made
        await self._sending.send(self._job)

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
                job.shared = None
            self._sending.forget()
            self._batcher.batch_ended()

    def _answer(self, job: Call) -> None:
        callers, self.callers, sending = list(self.callers), {}, self._sending
        if self._is_to_resend and job.state == CANCELLED:
            self._part(callers)._submit()
        elif sending.is_to_split and isinstance(job.error, Exception):
            middle = (len(callers) + 1) // 2
            for half in [self._part(each) for each in (callers[:middle], callers[middle:]) if each]:
                half._submit()
        elif job.state == SUCCEEDED and sending.results is not None:
            for caller, result in zip(sending.sent, sending.results, strict=True):
                if caller.batch is self:
                    caller.was_served = not isinstance(result, BaseException)
                    caller.batch, caller.value = None, result
                    caller.waker.wake()
                    if isinstance(result, BaseException):
                        self._fail(caller, result)
        else:
            self._fail_all(job, callers)

    def _fail_all(self, job: Call, callers: list[Caller]) -> None:
        error, sending = job.error, self._sending
        # If the server has turned each item away, each has an error of its own.
        is_one_of_those = any(each is error for each in sending.results or ())
        own = dict(zip(sending.sent, sending.results or (), strict=True)) if is_one_of_those else {}
        for caller in callers:
            shared = JobCancelled("its batch was stopped") if error is None else error
            self._fail(caller, own.get(caller, shared))
            if job.state == FAILED and sending.may_go_again(job, caller):
                caller.delay = 0
            if not isinstance(error, Exception):  # such as SystemExit, which one caller gets
                error = None

    def _fail(self, caller: Caller, error: BaseException) -> None:
        if isinstance(error, self.loop.cancelled):
            error = stray(error)
        caller.batch, caller.error, caller.traceback = None, error, error.__traceback__
        caller.waker.wake()

    def _part(self, callers: list[Caller]) -> Batch:
        """A new batch for some of its callers."""
        part = Batch(self._batcher, self.key, self.bounds, total_cost(callers), 0, None)
        part.callers.update(dict.fromkeys(callers))
        part._host, part._sending.split_from = callers[0], self._sending.split_from
        for caller in callers:
            caller.batch = part
            caller.waker.wake()
        return part
