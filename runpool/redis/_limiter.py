"""The `RedisLimiter` that users hold.

What differs from a `Limiter`: a release is sent just after its job ends, so another process may see
the slot held for one more round trip. A new `Rate` counts the history of the old `Rate`s of its
unit, and a new `Bucket` that of the one it replaces. `max_pending` counts only callers that are
known to wait, so a refusal takes a round trip, which `max_wait` includes unless it is 0. A job that
is retried after a `RetryAfter` goes before all of its priority that wait for a first turn, and jobs
that Redis granted before it heard of the pause still start. Jobs that outlive the block are treated
as if the lease were lost. `Deadlock` is detected within each process.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

import anyio

from .._api.limiter import BaseLimiter, Limiter, bounds_on_waiting, pause_length
from .._base import checks
from .._base.checks import Seconds
from .._base.loops import current_loop
from .._base.raising import reraise, without_cancellation
from .._values.by_key import PerKeyRate, SharedPerKey
from .._values.events import Statistics
from .._values.pushback import Breaker, check_breaker
from .._values.rates import RateList, Rates, bucket_for, rate_list
from . import _wire as wire
from ._client import ClientFactory, Connector
from ._keys import shared_cap, split
from ._link import Link
from ._remote import RedisLimits
from ._standby import Standby

_OUTAGE = ("wait", "raise")


class RedisLimiter(BaseLimiter):
    """One set of limits for every process that connects with the same name.

    ::

        async with RedisLimiter.connect(url, name="api", concurrency=10) as limit:
            await map_concurrent(fetch, urls, limiter=limit)

    It runs jobs as a `Limiter` does. Calls that read or change the shared state are awaited,
    and raise `StoreUnavailable` during an outage.
    """

    def __init__(self, limits: RedisLimits, *bounds: float, **kwargs: object) -> None:
        if not isinstance(limits, RedisLimits):
            raise TypeError("make one with 'async with RedisLimiter.connect(url, name=...)'")
        super().__init__(limits.scheduler, *bounds)
        self._limits = limits

    def __repr__(self) -> str:
        return (
            f"<RedisLimiter({self._limits.link.name!r}, {self._limits.settings}): "
            f"{self.active_count} active, {self.pending_count} pending here>"
        )

    @classmethod
    def connect(
        cls,
        url: str | ClientFactory,
        *,
        name: str,
        concurrency: float = math.inf,
        rate: Rates = None,
        per_key: SharedPerKey = None,
        per_key_rate: PerKeyRate = None,
        breaker: Breaker | None = None,
        max_pending: int | None = None,
        max_wait: Seconds | None = None,
        lease: Seconds = 30,
        on_outage: Literal["wait", "raise"] | Limiter = "wait",
        on_lease_lost: Literal["cancel", "continue"] = "cancel",
        overwrite: bool = False,
    ) -> AbstractAsyncContextManager[RedisLimiter]:
        """Join the limiter called ``name`` for the length of an ``async with`` block.

        Args:
            url: A ``redis://``, ``rediss://``, ``valkey://``, ``valkeys://`` or ``unix://`` URL, of
                one server or any node of a Cluster. For Sentinel, or to name several nodes, a
                function that returns a coredis client, or a context manager that gives one.
            name: Which limiter. Any text.
            concurrency: The most slots in use at once, over all processes.
            rate: A `Rate`, a `Bucket` or a list of them.
            per_key: The most jobs at once for each key. It may be a function of the key, which
                returns None for no limit. Every process must then be given one. Where they
                disagree about a key, the strictest of those that have jobs for it applies.
            per_key_rate: Like ``rate``, for each key. It may be such a function too.
            breaker: A `Breaker`, which each process has to itself.
            max_pending: The most direct callers that may wait in this process. The next gets
                `Rejected`.
            max_wait: Seconds that a direct caller may wait for an attempt, before `Rejected`.
            lease: Seconds that a silent process keeps its slots. It is renewed six times as often.
            on_outage: What new jobs do without Redis: ``"wait"``, ``"raise"``
                `StoreUnavailable`, or use this local `Limiter`.
            on_lease_lost: What running jobs do when the lease cannot be renewed: ``"cancel"``
                fails them with `LeaseLost`; ``"continue"`` lets them run, past the cap if need be.
            overwrite: Replace the limits of the processes that already use this name.

        Raises:
            StoreUnavailable: Redis cannot be reached, or refuses the credentials.
            ValueError: A live process uses this name with other limits, or the URL has a part that
                cannot be obeyed.
        """
        if not isinstance(name, str) or not name:
            raise (ValueError if name == "" else TypeError)(
                f'name must be some text, such as "api", got {checks.show(name)}'
            )
        cap, rates = shared_cap("concurrency", concurrency), rate_list("rate", rate)
        key_cap, cap_function = split("per_key", per_key)
        key_rates, rate_function = split("per_key_rate", per_key_rate)
        settings = wire.Settings(cap, rates, key_cap, key_rates)
        functions = {**cap_function, **rate_function}
        breaker, bounds = check_breaker(breaker), bounds_on_waiting(max_pending, max_wait)
        standby = Standby(on_outage) if isinstance(on_outage, Limiter) else None
        policy: Any = standby or checks.choice("on_outage, if no Limiter,", on_outage, *_OUTAGE)
        cancel = checks.choice("on_lease_lost", on_lease_lost, "cancel", "continue") == "cancel"
        lease, overwrite = checks.seconds("lease", lease), checks.flag("overwrite", overwrite)
        connector = Connector(url)

        def make() -> RedisLimiter:
            link = Link(connector, name, lease, overwrite, current_loop())
            return cls(RedisLimits(link, settings, functions, breaker, policy, cancel), *bounds)

        return _Connection(make, standby)

    @property
    def concurrency(self) -> float:
        """The shared cap, as last heard from Redis."""
        return self._limits.cap

    @property
    def rate(self) -> Rates:
        """The shared rates, as last heard from Redis."""
        return _plainly(self._limits.rates)

    @property
    def per_key(self) -> SharedPerKey:
        """Each key's shared cap, as last heard from Redis, or this process's function for it."""
        cap: Any = self._limits.key_rules.per_key
        return None if cap == math.inf else cap

    @property
    def per_key_rate(self) -> PerKeyRate:
        """Each key's shared rates, as last heard from Redis, or this process's function."""
        rules = self._limits.key_rules
        return rules.per_key_rate if rules.rates_vary else _plainly(rules.rates)

    async def set_concurrency(self, concurrency: float) -> None:
        """Change the cap for every process."""
        await self._change(concurrency=shared_cap("concurrency", concurrency))

    async def set_rate(self, rate: Rates) -> None:
        """Change the rates for every process."""
        await self._change(rate=rate_list("rate", rate))

    async def set_per_key(self, per_key: SharedPerKey) -> None:
        """Change each key's cap for every process. A function must be given in each of them."""
        await self._change_by_key("per_key", per_key)

    async def set_per_key_rate(self, per_key_rate: PerKeyRate) -> None:
        """Change each key's rates, as `set_per_key` does its cap. Past use still counts."""
        await self._change_by_key("per_key_rate", per_key_rate)

    async def _change_by_key(self, name: str, given: object) -> None:
        setting, function = split(name, given)
        if function:
            await self._request("look")  # so that in an outage nothing is changed here either
            self._limits.use_functions(function)
        await self._change(**{name: setting})

    async def _change(self, **changes: Any) -> None:
        while True:  # until no other process has changed the limits at the same moment
            before = self._limits.settings
            await self._request("limits", before.text, dataclasses.replace(before, **changes).text)
            now = self._limits.settings
            if now.text == dataclasses.replace(now, **changes).text:
                return

    async def pause(self, seconds: Seconds | None = None, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of ``key``, anywhere, for ``seconds`` or until `resume`."""
        await self._request("pause", wire.key(key), min(pause_length(seconds), wire.ENDLESS))

    async def resume(self, *, key: Hashable = None) -> None:
        """End the limiter's pause, or that of ``key``, even if a `RetryAfter` began it."""
        await self._request("resume", wire.key(key))
        self._scheduler.controls.resume(key)  # a breaker is this process's own

    async def refill(self, amount: float, *, unit: str | None = None) -> None:
        """Top up its `Bucket`, to its capacity at most. ``unit`` picks among several."""
        rates = self._limits.rates
        bucket = wire.described(rates)[bucket_for(rates, unit)]["id"]
        await self._request("refill", bucket, checks.amount("amount", amount, zero=True))

    async def statistics(self) -> Statistics:
        """A frozen snapshot. ``succeeded``, ``failed``, ``cancelled`` and ``rejected`` count this
        process's jobs, and the rest describe all processes."""
        await self._request("look")
        limits = self._limits
        shared = limits.link.latest
        pending = shared["pending"] + self.pending_count - limits.asking_count
        return dataclasses.replace(
            self._scheduler.reporter.statistics(self._scheduler.total),
            active=shared["active"],
            pending=pending,
            paused=shared["paused"],
            rate_limited=shared["limited"],
            saturated=pending > 0 and (shared["limited"] or shared["used"] >= limits.cap),
        )

    async def _request(self, *op: object) -> None:
        self._scheduler.bind()
        await self._limits.link.request(*op)


def _plainly(rates: RateList) -> Rates:
    return list(rates) if len(rates) > 1 else next(iter(rates), None)


class _Connection(AbstractAsyncContextManager[RedisLimiter]):
    """The block of `connect`. A class, since `asynccontextmanager` assigns to the error that
    passes through it, and a frozen one does not allow that."""

    def __init__(self, make: Callable[[], RedisLimiter], standby: Standby | None) -> None:
        self._make, self._standby = make, standby
        self._entered = False
        self.parents: RedisLimiter | None = None  # in a forked child: the one that it inherited

    async def __aenter__(self) -> RedisLimiter:
        if self._entered:
            raise RuntimeError("a connection can be entered only once: call connect() again")
        self._entered = True
        limiter = self._make()
        self._limits = limits = limiter._limits
        if self.parents is not None:
            limits.continue_from(self.parents._limits)
        self._tasks = await anyio.create_task_group().__aenter__()
        try:
            self._tasks.start_soon(limits.link.run, limits, name="runpool redis")
            if self._standby is not None:
                self._standby.tasks = self._tasks
            if self.parents is None:
                await limits.link.joined()
        except BaseException as error:
            await self.__aexit__(type(error), error, error.__traceback__)
            raise
        return limiter

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        cancelled = current_loop().cancelled
        own = None if error is None else without_cancellation(error, cancelled)
        self._limits.close()
        try:
            if own is None:
                return bool(await self._tasks.__aexit__(kind, error, _))
            # The task group is not shown the block's error, which it would wrap and might copy.
            self._tasks.cancel_scope.cancel()
            await self._tasks.__aexit__(None, None, None)
        except BaseException as raised:
            fault = without_cancellation(raised, cancelled)
            if fault is None and own is None:
                raise
            if isinstance(fault, BaseExceptionGroup) and len(fault.exceptions) == 1:
                fault = fault.exceptions[0]  # the task group's own wrapping
            reraise(fault)
        if own is not error:
            reraise(own)
        return False

    if not TYPE_CHECKING:
        __enter__ = __exit__ = checks.refusal(
            "this connection is for async code: write 'async with', or use runpool.sync"
        )
