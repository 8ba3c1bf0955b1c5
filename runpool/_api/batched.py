"""`batched`: a function of a list, made into a function of one item."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack, overload

from .._admission.limits import LocalLimits
from .._base import checks
from .._base.checks import Seconds
from .._run.batches.batcher import Batcher
from .._run.calls.callers import Callers
from .._run.job import check_job_function, enough_for, mark_enough, mark_wrapped, new_scheduler
from .._values.options import NO_KEY, JobOptions
from .._values.pushback import Adaptive, cap_or_adaptive
from .._values.retry import On, Retry, check_on
from .limiter import BaseLimiter, scheduler_of

T = TypeVar("T")
R = TypeVar("R")

OfOneItem: TypeAlias = Callable[[T], Coroutine[Any, Any, R]]


class _Options(TypedDict, Generic[T], total=False):
    wait: Seconds
    concurrency: float | Adaptive | None
    limiter: BaseLimiter | None
    key: Callable[[T], Hashable] | Hashable
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None
    max_cost: Mapping[str, float] | None
    timeout: Seconds | None
    retry: Retry | None
    split: bool | On


@overload
def batched(
    fn: Callable[[list[T]], Awaitable[None]], size: int, **options: Unpack[_Options[T]]
) -> OfOneItem[T, None]: ...
@overload
def batched(
    fn: Callable[[list[T]], Awaitable[Iterable[R | Exception]]],
    size: int,
    **options: Unpack[_Options[T]],
) -> OfOneItem[T, R]: ...
def batched(
    fn: Callable[[list[T]], Awaitable[Any]],
    size: int,
    *,
    wait: Seconds = 0.01,
    concurrency: float | Adaptive | None = None,
    limiter: BaseLimiter | None = None,
    key: Callable[[T], Hashable] | Hashable = NO_KEY,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
    max_cost: Mapping[str, float] | None = None,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    split: bool | On = False,
) -> OfOneItem[T, Any]:
    """Use this when a service wants many items in one call, but your code has one at a time.

    ::

        embed = batched(embed_many, 100)
        vectors = await map_concurrent(embed, texts)  # or, anywhere: await embed(text)

    A batch is sent when it is full, or ``wait`` after its first item. It goes on filling until it
    has a slot. A caller that is cancelled harms nobody else in its batch.

    Args:
        fn: An async function of a list. It returns a result for each item, in order, or None for
            all. An exception among the results is an attempt of its item alone.
        size: The most items in a call.
        wait: Seconds for which a batch that is not full waits for more.
        concurrency: The most calls at once. By default the limiter's cap, else 32.
        limiter: A shared `Limiter` or ``RedisLimiter``, for which each call is one job.
        key: A value, or a function of the item. A batch has one key.
        cost: An item's cost, such as ``{"tokens": 90}``, or a function that gives it. A call
            costs the sum.
        max_cost: The most that a call may cost, such as ``{"tokens": 8000}``.
        timeout: Seconds for each attempt at a call.
        retry: A `Retry`, for calls, and for items that have an exception among the results.
        split: True, an exception type, a tuple of them or a predicate. A call that fails so is
            halved, and again, until the bad items are alone. Good items are then sent twice.
    """
    _check_fn(fn)
    options = JobOptions(key=key, cost=cost, timeout=timeout, retry=retry)
    callers = _callers_for(limiter)
    scheduler, submitter = callers.scheduler, callers.submitter
    check_job_function(fn, scheduler)
    scheduler.limits.require_key(options)
    if concurrency is not None:
        scheduler.controls.set_cap(submitter, cap_or_adaptive("concurrency", concurrency))
    if (enough := enough_for(fn)) is not None:
        scheduler.controls.set_ceiling(submitter, enough())
    batcher = Batcher(
        fn,
        checks.count("size", size),
        checks.seconds("wait", wait, zero=True),
        callers,
        options,
        _checked_max_cost(max_cost, options),
        Exception if split is True else None if split is False else check_on(split, "split"),
    )

    async def of_one_item(item: Any) -> Any:
        return await batcher.call(item)

    vars(of_one_item)["__signature__"] = inspect.signature(of_one_item)
    functools.update_wrapper(of_one_item, fn, ("__module__", "__name__", "__doc__"), ())
    mark_wrapped(of_one_item, fn, scheduler, key, is_bare=False)
    mark_enough(of_one_item, batcher.enough)
    return of_one_item


def _check_fn(fn: Any) -> None:
    """A plain `def` is taken to block, unless it is a lambda or decorates an async function."""
    checks.function(fn)
    while isinstance(fn, functools.partial):
        fn = fn.func
    is_async = checks.is_async(inspect.unwrap(fn, stop=checks.is_async))
    if inspect.isroutine(fn) and not is_async and fn.__name__ != "<lambda>":
        raise TypeError(
            f"fn must be an async function, but {checks.name_of(fn)} is a plain one: "
            "if it blocks, pass runpool.in_thread(fn) or runpool.in_process(fn)"
        )


def _callers_for(limiter: BaseLimiter | None) -> Callers:
    if limiter is None:
        return Callers(new_scheduler(LocalLimits(), private=True), math.inf, math.inf, None)
    if type(limiter).__module__.startswith("runpool.sync"):
        raise TypeError(
            f"limiter is a sync.{type(limiter).__name__}, which is for threads: pass a "
            "runpool.Limiter, or wrap a blocking function, as in batched(in_thread(limit(fn)), ...)"
        )
    scheduler_of(limiter)  # for its checks
    return limiter._new_callers(None)


def _checked_max_cost(max_cost: object, options: JobOptions) -> dict[str, float]:
    if max_cost is None:
        return {}
    if not isinstance(max_cost, Mapping):
        raise TypeError(
            f'max_cost must map units to amounts, as in {{"tokens": 8000}}, '
            f"got {checks.show(max_cost)}"
        )
    for unit in () if options.computes("cost") else max_cost:
        if unit not in (options.cost or {}):
            raise ValueError(
                f"max_cost has the unit {unit!r}, which no cost has: "
                f"pass cost={{{unit!r}: ...}}, or a function of the item that gives that"
            )
    return {unit: checks.amount(f"max_cost[{unit!r}]", most) for unit, most in max_cost.items()}
