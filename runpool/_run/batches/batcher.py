"""The engine of `batched`: it puts each item in a batch, and each batch is one job of a limiter.

This file decides which batch an item joins. `batch.py` runs one, for all of its callers.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

import anyio

from ..._base import checks
from ..._base.loops import protected
from ..._base.raising import reraise
from ..._values.options import JobOptions
from ..._values.rates import Rate
from ..._values.retry import On
from ..calls.callers import Callers
from ..job import JobRecord, enough_for
from ..maps.map_run import MOST_WAITING, MOST_WAITING_WITH_KEYS
from .batch import Batch
from .items import Caller, History

MOST_ITEMS = 10_000  # that a map holds unless someone gives a `concurrency`: each is a task


class Batcher:
    """`options` has the `key` and `cost` of an item, and the `timeout` and `retry` of a call."""

    def __init__(
        self,
        fn: Callable[[list[Any]], Awaitable[Any]],
        size: int,
        wait: float,
        callers: Callers,
        options: JobOptions,
        max_cost: Mapping[str, float],
        split: On | None,
    ) -> None:
        self.fn, self.callers, self.options, self.split = fn, callers, options, split
        self.scheduler, self._size, self._wait = callers.scheduler, size, wait
        self._max_cost = max_cost
        self._filling: dict[Hashable, Batch] = {}  # by key
        self._batches = 0  # how many are unfinished
        if not options.computed:
            self._check_cost(options.cost or {}, self._bounds_for(options.key))

    @protected
    async def call(self, item: object) -> Any:
        history = None
        while True:
            caller = self._join(item, history)
            try:
                while (batch := caller.batch) is not None:
                    await batch.wait(caller)
            except BaseException:
                if caller.batch is not None:
                    caller.batch.leave(caller)
                raise
            finally:
                if (waits := caller.loop.waits) and caller.own_task in waits:
                    del waits[caller.own_task]
                # A worker is not used again while anything refers to its task.
                caller.own_task = None
                del caller.waker
            if caller.error is None:
                return caller.value
            if caller.delay is None:
                reraise(caller.take_error())
            history, caller.error, caller.value = caller.history, None, None
            try:
                await anyio.sleep(caller.delay or 0)  # it is in no batch, and holds nothing
            finally:
                caller.delay = None

    def _join(self, item: object, history: History | None) -> Caller:
        """If the item's key or cost is at fault, this raises, and no batch has been touched."""
        options = self.options
        key, cost = options.key, options.cost
        for name, _, fn, check in options.computed:
            value = check(checks.call(name, fn, item))
            key, cost = (value, cost) if name == "key" else (key, value)
        batch, ahead = self._filling.get(key), None
        if self._batches and not self.scheduler.loop.is_current():
            raise RuntimeError(
                "this batched function is in use by another event loop or thread: make one for "
                "each, or have threads map over it with runpool.sync"
            )
        bounds = self._bounds_for(key) if batch is None else batch.bounds
        if cost or bounds:
            self._check_cost(cost := cost or {}, bounds)
        if batch is not None and cost:
            if not batch.has_room_for(cost):
                batch.close()
                batch = None
            elif not batch.add_cost(cost):
                # Its present cost is being charged, which on Redis may take long. Until it has
                # started, there is no point in sending the next batch half empty.
                ahead, batch = batch, None
        if batch is None:
            batch = Batch(self, key, bounds, cost, self._wait, ahead)
            self._filling[key] = batch
        caller = batch.add(item, cost, history)
        if len(batch.callers) == self._size:
            try:
                batch.close()
            except BaseException:  # a subscriber's exit request
                batch.leave(caller)
                raise
        return caller

    def _bounds_for(self, key: Hashable) -> Mapping[str, float]:
        """The most that a call may cost, in each unit: no more than its rates could ever allow."""
        limits, bounds = self.scheduler.limits, dict(self._max_cost)
        for rate in limits.rates + (() if key is None else limits.key_rules.of(key)[1]):
            if rate.unit is not None:
                size = rate.limit if isinstance(rate, Rate) else rate.capacity
                bounds[rate.unit] = min(bounds.get(rate.unit, math.inf), size)
        return bounds

    def _check_cost(self, cost: Mapping[str, float], bounds: Mapping[str, float]) -> None:
        """Raise if no call could take an item."""
        for unit, most in bounds.items():
            if unit not in cost or cost[unit] > most:
                bound = "max_cost" if self._max_cost.get(unit) == most else "the limiter's rate"
                raise ValueError(
                    f"an item that costs {cost[unit]} {unit} can never fit {bound} of {most}: "
                    f"split the item or raise {bound}"
                    if unit in cost
                    else f"{bound} counts {unit!r}, but an item's cost is {checks.show(cost)}: "
                    f"pass cost={{{unit!r}: ...}}, or a function of the item that gives that"
                )
        if len(cost) > len(bounds):
            self.scheduler.limits.check_units({unit: 0 for unit in cost if unit not in bounds})

    # What its batches tell it

    def batch_made(self) -> None:
        scheduler, submitter = self.scheduler, self.callers.submitter
        scheduler.claim()
        self._batches += 1
        if submitter not in scheduler.submitters:
            scheduler.attach(submitter)

    def batch_closed(self, batch: Batch) -> None:
        if self._filling.get(batch.key) is batch:
            del self._filling[batch.key]

    def batch_ended(self) -> None:
        self._batches -= 1
        try:
            if not (self._batches or self.scheduler.private):  # the limiter may outlive us
                self.scheduler.detach(self.callers.submitter)
        finally:
            self.scheduler.unclaim()

    # Maps over it

    def enough(self) -> float:
        """How many items a map must run at once to fill every call, and one batch that waits."""
        submitter, limits = self.callers.submitter, self.scheduler.limits
        calls = submitter.cap_under(limits.cap) if submitter.follows_limiter else submitter.cap
        calls = min(calls, max(limits.cap, 1))
        for_keys = MOST_WAITING_WITH_KEYS * self.options.computes("key")
        enough = self._size * (1 + (calls if calls < math.inf else MOST_WAITING)) + for_keys
        # Whole batches, or the last of each round would leave part empty.
        by_default = self._size * max(MOST_ITEMS // self._size, 2)
        return min(enough, by_default) if submitter.follows_limiter else enough

    def refit(self, job: JobRecord | None) -> None:
        """If `job` belongs to a map over this function, bring that map's default up to date."""
        if job is not None and enough_for(job.fn) == self.enough:
            is_ours = job.scheduler.loop is self.scheduler.loop
            if is_ours and job.submitter.ceiling not in (None, enough := self.enough()):
                job.scheduler.controls.set_ceiling(job.submitter, enough)


def is_batched(fn: object) -> bool:
    return isinstance(getattr(enough_for(fn), "__self__", None), Batcher)
