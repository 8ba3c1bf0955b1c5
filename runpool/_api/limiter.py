"""The `Limiter` that users hold. Its jobs run in their callers' own tasks."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, TypeVarTuple, overload

from .._admission.limits import LocalLimits
from .._admission.scheduler import Scheduler
from .._admission.slots import Slots, Tokens, is_tokens
from .._base import checks
from .._base.checks import Seconds
from .._run.calls.callers import Callers, Slot
from .._run.calls.shedding import FairCallers
from .._run.job import check_job_function, mark_wrapped, new_scheduler
from .._values.by_key import KeyRules, PerKey, PerKeyRate
from .._values.events import Event, Statistics
from .._values.options import NO_KEY, Cost, JobOptions, Key, Priority, Weight, options_of
from .._values.pushback import Adaptive, Breaker, cap_or_adaptive, check_breaker
from .._values.rates import Rates, bucket_for, rate_list
from .._values.retry import Retry

P = ParamSpec("P")
R = TypeVar("R")
Args = TypeVarTuple("Args")


class Decorator(Protocol):
    def __call__(self, fn: Callable[P, Awaitable[R]], /) -> Callable[P, Coroutine[Any, Any, R]]: ...


class BaseLimiter:
    """The ways to run a job through a `Limiter` or a `RedisLimiter`."""

    def __init__(
        self, scheduler: Scheduler, max_pending: float = math.inf, max_wait: float = math.inf
    ) -> None:
        self._scheduler = scheduler
        kind = FairCallers if scheduler.limits.fair and max_pending < math.inf else Callers
        self._new_callers = functools.partial(kind, scheduler, max_pending, max_wait)
        self._callers = self._new_callers(math.inf)
        scheduler.attach(self._callers.submitter)

    @overload
    def __call__(
        self,
        fn: Callable[P, Awaitable[R]],
        /,
        *,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...

    @overload
    def __call__(
        self,
        /,
        *,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Decorator: ...

    def __call__(
        self,
        fn: Any = ...,
        /,
        *,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> Any:
        """Wrap ``fn`` so that each call is a job: ``limit(fn)``, ``@limit``, ``@limit(key=...)``.

        The wrapper keeps the name, docstring and signature, and works on methods. The
        options are those of `run`.
        """
        options = JobOptions(priority, key, weight, cost, timeout, retry)

        def wrap(fn: Any) -> Any:
            check_job_function(fn, self._scheduler)

            @functools.wraps(fn)
            async def limited(*args: Any, **kwargs: Any) -> Any:
                return await self._callers.run(options, fn, args, kwargs)

            mark_wrapped(limited, fn, self._scheduler, key)
            return limited

        return wrap if fn is ... else wrap(fn)

    async def run(
        self,
        fn: Callable[[*Args], Awaitable[R]],
        /,
        *args: *Args,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> R:
        """Wait until the limits allow it, then return ``await fn(*args)``.

        ``priority``, ``key``, ``weight`` and ``cost`` are each a value, or a function of
        the job's arguments.

        Args:
            priority: Higher starts first.
            key: Which per-key limits apply, and whose turn it takes on a ``fair`` limiter. If the
                limiter has per-key limits, it must be given; None is exempt from them.
            weight: How many slots the job takes.
            cost: Such as ``{"tokens": 900}``, for rates that have a ``unit``.
            timeout: Seconds for each attempt, counted from its start.
            retry: A `Retry`.

        Raises:
            JobCancelled: ``clear_queue()`` was called while it waited.
            Rejected: ``max_pending``, ``max_wait`` or the breaker turned it away.
            Deadlock: Every slot is held by a task that waits for this limiter.
        """
        check_job_function(fn, self._scheduler)
        options = options_of(priority, key, weight, cost, timeout, retry)
        return await self._callers.run(options, fn, args, None)  # type: ignore[no-any-return]

    def slot(
        self,
        priority: float = 0,
        key: Hashable = NO_KEY,
        weight: int = 1,
        cost: Mapping[str, float] | None = None,
        wait: bool = True,
    ) -> Slot:
        """Hold a slot for a block: ``async with limit.slot(key=host) as job``.

        The options are those of `run`, as values. With ``wait=False``, entering raises
        ``anyio.WouldBlock`` where it would have to wait.
        """
        options = options_of(priority, key, weight, cost, None, None)
        return Slot(self._callers, options, checks.flag("wait", wait))

    def __aenter__(self) -> Coroutine[Any, Any, None]:
        return self._callers.begin(None, sys._getframe(1).f_code)

    def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        return self._callers.leave(error)

    if not TYPE_CHECKING:
        __setattr__ = checks.set_setting
        __enter__ = __exit__ = checks.refusal(
            "this limiter is for async code: write 'async with', or use runpool.sync.Limiter"
        )

    @property
    def active_count(self) -> int:
        """How many jobs hold a slot, in this process."""
        return self._scheduler.total.active

    @property
    def pending_count(self) -> int:
        """How many jobs wait for a slot, in this process, those backing off included."""
        return self._scheduler.total.pending

    def clear_queue(self) -> int:
        """Make each waiter in this process, a waiting map too, raise `JobCancelled`.

        A map that raises cancels its running jobs. Other running jobs go on. Returns how many
        jobs were waiting.
        """
        self._scheduler.bind()
        return self._scheduler.clear()

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call ``callback`` with each `Event` in this process, until the result is called.

        An error in the callback is logged, and harms no job.
        """
        return self._scheduler.reporter.subscribe(self._scheduler.total, callback)


def scheduler_of(limiter: object) -> Scheduler | None:
    if limiter is None or isinstance(limiter, BaseLimiter):
        return None if limiter is None else limiter._scheduler
    if type(limiter).__module__.startswith("runpool.sync"):
        raise TypeError(
            f"limiter is a sync.{type(limiter).__name__}, which is for threads and the maps of "
            "runpool.sync: in async code, use runpool.Limiter or runpool.redis.RedisLimiter"
        )
    raise TypeError(
        f"limiter must be a Limiter or a connected RedisLimiter, got {checks.show(limiter)}"
        ": a number goes in concurrency=, and a Rate or CapacityLimiter in a Limiter(...)"
    )


class Limiter(BaseLimiter):
    """Use one when several callers must share a limit on how many jobs run, or how often.

    ::

        limit = Limiter(5, rate=Rate(100, per=60))
        get = limit(client.get)

    It has no background task, so it can be made at import time and used by one event loop
    after another.

    Args:
        concurrency: The most slots in use at once, an `Adaptive`, or an anyio or trio
            ``CapacityLimiter`` whose tokens it is to share.
        rate: A `Rate`, a `Bucket` or a list of them.
        per_key: The most jobs at once for each key, or an `Adaptive`. It may be a function of
            the key, called when that comes into use, which returns None for no limit.
        per_key_rate: Like ``rate``, for each key. It may be such a function too.
        fair: Among equal priorities, let keys take turns, so that one key's backlog does not
            hold up the others. Jobs with no key count as one key.
        breaker: A `Breaker`.
        max_pending: The most direct callers that may wait. The next gets `Rejected`, or with
            ``fair``, the newest of the key that has the most waiting.
        max_wait: Seconds that a direct caller may wait for an attempt, before `Rejected`.
    """

    def __init__(
        self,
        concurrency: float | Adaptive | Tokens = math.inf,
        *,
        rate: Rates = None,
        per_key: PerKey = None,
        per_key_rate: PerKeyRate = None,
        fair: bool = False,
        breaker: Breaker | None = None,
        max_pending: int | None = None,
        max_wait: Seconds | None = None,
    ) -> None:
        tokens: Any = concurrency if is_tokens(concurrency) else None
        cap = cap_or_adaptive("concurrency", concurrency) if tokens is None else math.inf
        slots = Slots(cap.max if isinstance(cap, Adaptive) else cap, tokens)
        rates, key_rules = rate_list("rate", rate), KeyRules(per_key, per_key_rate)
        self._limits = LocalLimits(slots, rates, key_rules, fair=checks.flag("fair", fair))
        scheduler = new_scheduler(self._limits, check_breaker(breaker))
        super().__init__(scheduler, *bounds_on_waiting(max_pending, max_wait))
        self._rate = rate
        if isinstance(cap, Adaptive):
            scheduler.controls.set_cap(scheduler.total, cap)

    def __repr__(self) -> str:
        rate = f", rate={self.rate!r}" if self.rate else ""
        return (
            f"<Limiter(concurrency={self.concurrency}{rate}): "
            f"{self.active_count} active, {self.pending_count} pending>"
        )

    @property
    def concurrency(self) -> float:
        """The cap. Raising it starts waiters at once; lowering it lets running jobs finish.

        Under an `Adaptive` it reads the present number, and setting a number ends the search.
        """
        return self._limits.cap

    @concurrency.setter
    def concurrency(self, value: float | Adaptive) -> None:
        cap = cap_or_adaptive("concurrency", value)
        if isinstance(cap, Adaptive) and self._limits.borrow is not None:
            raise ValueError("an adopted CapacityLimiter cannot be Adaptive: make another Limiter")
        self._scheduler.bind()
        self._scheduler.controls.set_cap(self._scheduler.total, cap)

    @property
    def rate(self) -> Rates:
        """The rates. Setting them reschedules the waiters, and past use still counts."""
        return list(self._limits.rates) if isinstance(self._rate, list) else self._rate

    @rate.setter
    def rate(self, value: Rates) -> None:
        rates = rate_list("rate", value)
        self._scheduler.bind()
        self._rate = value
        change = functools.partial(self._limits.set_rates, rates, self._scheduler.charged())
        self._scheduler.controls.change_limits(change, afresh=True)

    @property
    def per_key(self) -> PerKey:
        """Each key's cap. Setting it applies at once, to the keys in use too."""
        return self._limits.key_rules.per_key

    @per_key.setter
    def per_key(self, value: PerKey) -> None:
        rules = KeyRules(value, self.per_key_rate)
        self._scheduler.bind()
        self._scheduler.controls.set_key_rules(rules)

    @property
    def per_key_rate(self) -> PerKeyRate:
        """Each key's rates. Setting them applies at once, and a key's past use still counts."""
        return self._limits.key_rules.per_key_rate

    @per_key_rate.setter
    def per_key_rate(self, value: PerKeyRate) -> None:
        rules = KeyRules(self.per_key, value)
        self._scheduler.bind()
        self._scheduler.controls.set_key_rules(rules)

    def pause(self, seconds: Seconds | None = None, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of ``key``, for ``seconds`` or until `resume`."""
        self._scheduler.bind()
        self._scheduler.controls.pause(pause_length(seconds), checks.key(key))

    def resume(self, *, key: Hashable = None) -> None:
        """End the limiter's pause, or ``key``'s, even a `RetryAfter`'s, and close its breaker."""
        self._scheduler.bind()
        self._scheduler.controls.resume(checks.key(key))

    def refill(self, amount: float, *, unit: str | None = None) -> None:
        """Top up its `Bucket`, to its capacity at most. ``unit`` picks among several."""
        bucket = bucket_for(self._limits.rates, unit)
        amount = checks.amount("amount", amount, zero=True)
        self._scheduler.bind()
        self._scheduler.controls.change_limits(
            functools.partial(self._limits.refill, bucket, amount)
        )

    def statistics(self) -> Statistics:
        """A frozen snapshot of its counts and state. Any thread may ask for one."""
        return self._scheduler.reporter.statistics(self._scheduler.total)


def pause_length(seconds: Seconds | None) -> float:
    if seconds is None:
        return math.inf
    return checks.seconds("seconds", seconds, zero=True, endless=True)


def bounds_on_waiting(max_pending: int | None, max_wait: Seconds | None) -> tuple[float, float]:
    most, longest = math.inf, math.inf
    if max_pending is not None:
        wanted = "a whole number from 0"
        most = checks.number("max_pending", max_pending, wanted, lambda n: n >= 0 and not n % 1 > 0)
    if max_wait is not None:
        longest = checks.seconds("max_wait", max_wait, zero=True, endless=True)
    return most, longest
