"""The blocking `Limiter`: a face on an ordinary one, which lives on the process's shared loop."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from operator import eq
from types import FrameType, TracebackType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    TypeVarTuple,
    cast,
    overload,
)

from .._api import limiter as api
from .._base import checks
from .._base.checks import Seconds
from .._run.job import mark_wrapped, refuse_wrapped
from .._values.by_key import PerKey, PerKeyRate
from .._values.events import Event, RunningJob, Statistics
from .._values.options import (
    DEFAULT_OPTIONS,
    NO_KEY,
    Cost,
    JobOptions,
    Key,
    Priority,
    Weight,
    options_of,
)
from .._values.pushback import Adaptive, Breaker, cap_or_adaptive
from .._values.rates import Rates
from .._values.retry import Retry
from ._job import ThreadJob, worked_out
from ._loop import Process, this_process
from ._visits import Visits

P = ParamSpec("P")
R = TypeVar("R")
Args = TypeVarTuple("Args")
Inner = TypeVar("Inner", bound=api.BaseLimiter)


class Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R]: ...


class BaseLimiter(Generic[Inner]):
    """The ways for a thread to run a job through a `Limiter` or a `RedisLimiter`."""

    def __init__(self, inner: Inner) -> None:
        self._inners: dict[Process, Inner] = {}  # ours, and our ancestors'
        self._adopt(inner)
        self._subscribers: dict[object, tuple[Callable[[Event], object], Callable[[], None]]] = {}
        self._blocks = _BareBlocks()

    def _remake(self, parents: Inner) -> Inner:
        """Make a forked child's own. The parent's is full of jobs whose threads are gone."""
        raise NotImplementedError

    @property
    def _inner(self) -> Inner:
        process = this_process()
        if process not in self._inners:
            with process.lock:
                if process not in self._inners:
                    inner = self._remake(next(reversed(self._inners.values())))
                    process.loop.call(functools.partial(self._subscribe_again, inner))
                    self._adopt(inner)
        return self._inners[process]

    def _adopt(self, inner: Inner) -> None:
        inner._scheduler.visits = Visits(inner._scheduler)
        self._inners[this_process()] = inner

    @property
    def _visits(self) -> Visits:
        return cast(Visits, self._inner._scheduler.visits)

    @property
    def _caught_up(self) -> Inner:
        """The inner limiter, once it counts every block that has been left."""
        self._visits.catch_up()
        return self._inner

    def _on_loop(self, method: Callable[..., R], *args: object) -> R:
        return self._visits.on_loop(functools.partial(method, *args))

    def _new_job(self, options: JobOptions, wait: bool = True) -> ThreadJob:
        inner = self._inners.get(this_process()) or self._inner
        return ThreadJob(inner._callers, options, wait)

    @overload
    def __call__(
        self,
        fn: Callable[P, R],
        /,
        *,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        retry: Retry | None = None,
    ) -> Callable[P, R]: ...

    @overload
    def __call__(
        self,
        /,
        *,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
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
        retry: Retry | None = None,
    ) -> Any:
        """Wrap ``fn`` so that each call is a job: ``limit(fn)``, ``@limit``, ``@limit(key=...)``.

        The wrapper keeps the name, docstring and signature, and works on methods. The
        options are those of `run`.
        """
        options = JobOptions(priority, key, weight, cost, None, retry)

        def wrap(fn: Any) -> Any:
            self._check(fn)

            @functools.wraps(fn)
            def limited(*args: Any, **kwargs: Any) -> Any:
                return self._new_job(worked_out(options, args, kwargs)).run(fn, args, kwargs)

            mark_wrapped(limited, fn, self, key)
            return limited

        return wrap if fn is ... else wrap(fn)

    def run(
        self,
        fn: Callable[[*Args], R],
        /,
        *args: *Args,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        retry: Retry | None = None,
    ) -> R:
        """Wait until the limits allow it, then return ``fn(*args)``, called in this thread.

        The options are those of `runpool.Limiter.run`. There is no ``timeout``, since a thread
        cannot be stopped.
        """
        self._check(fn)
        options = options_of(priority, key, weight, cost, None, retry)
        return self._new_job(worked_out(options, args, {})).run(fn, args, {})  # type: ignore[no-any-return]

    def _check(self, fn: object) -> None:
        if checks.is_async(fn):
            raise TypeError(
                "a blocking limiter takes a blocking function, got the async function "
                f"{checks.show(fn)}: use runpool.Limiter, or pass this one to a map as limiter="
            )
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {type(fn).__name__}: do not call it")
        checks.not_generator("fn", fn)
        refuse_wrapped(fn, self)

    def slot(
        self,
        priority: float = 0,
        key: Hashable = NO_KEY,
        weight: int = 1,
        cost: Mapping[str, float] | None = None,
        wait: bool = True,
    ) -> Slot:
        """Hold a slot for a block: ``with limit.slot(key=host) as job``.

        The options are those of `run`, as values. With ``wait=False``, entering raises
        ``anyio.WouldBlock`` where it would have to wait.
        """
        options = options_of(priority, key, weight, cost, None, None)
        return Slot(functools.partial(self._new_job, options, checks.flag("wait", wait)))

    def __enter__(self) -> None:
        job, frame = self._new_job(DEFAULT_OPTIONS), sys._getframe(1)
        try:
            job.begin(own=not _by_hand(frame))
            self._blocks.entered[job] = id(frame), threading.get_ident()
        except BaseException:
            self._blocks.entered.pop(job, None)
            job.give_up()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        job = None
        try:
            job = self._blocks.take(sys._getframe(1))
            job.end(error)
        except BaseException:  # Ctrl-C may have landed anywhere in that
            (job or self._blocks.take(sys._getframe(1))).give_up()
            raise

    if not TYPE_CHECKING:
        __setattr__ = checks.set_setting
        __aenter__ = __aexit__ = checks.refusal(
            "this limiter is for threads: write 'with', or use runpool.Limiter in async code"
        )

    @property
    def active_count(self) -> int:
        """How many jobs hold a slot, in this process."""
        return self._caught_up.active_count

    @property
    def pending_count(self) -> int:
        """How many jobs wait for a slot, in this process, those backing off included."""
        return self._caught_up.pending_count

    def clear_queue(self) -> int:
        """Make each waiter in this process, a waiting map too, raise `JobCancelled`.

        A map that raises cancels its running jobs. Other running jobs go on. Returns how many
        jobs were waiting.
        """
        return self._on_loop(self._inner.clear_queue)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call ``callback`` with each `Event` in this process, until the result is called.

        It is called in runpool's own thread, and must not block. Its error is logged.
        """

        def subscribe(inner: Inner) -> None:
            self._subscribers[token] = callback, inner.subscribe(callback)

        def unsubscribe(_: Inner) -> None:
            if token in self._subscribers:
                self._subscribers.pop(token)[1]()

        token = object()
        self._on_loop(subscribe, self._inner)
        return lambda: self._on_loop(unsubscribe, self._inner)

    def _subscribe_again(self, inner: Inner) -> None:
        for token, (callback, _) in self._subscribers.items():
            self._subscribers[token] = callback, inner.subscribe(callback)


def _by_hand(frame: FrameType) -> bool:
    """Code that does not use a `with` statement may be passing the slot to another thread."""
    return "__enter__" in frame.f_code.co_names or frame.f_code.co_name == "enter_context"


class _BareBlocks:
    """The `with limit:` blocks that are open. They have no object in which to keep their jobs."""

    def __init__(self) -> None:
        self.entered: dict[ThreadJob, tuple[int, int]] = {}  # by which frame, in which thread

    def take(self, frame: FrameType) -> ThreadJob:
        """The latest that `frame` entered; else this thread; else anyone."""
        here = id(frame), threading.get_ident()
        while blocks := self.entered.copy():
            for job in reversed(blocks):
                if blocks[job] == here:
                    break
            else:
                job = max(reversed(blocks), key=lambda each: [*map(eq, blocks[each], here)])
            try:
                del self.entered[job]  # no call: Ctrl-C cannot land between this and `return`
            except KeyError:  # another thread was quicker
                continue
            return job
        raise RuntimeError("this limiter was left more often than it was entered")


class Slot:
    """What `Limiter.slot()` returns: a context manager, for one block at a time."""

    def __init__(self, new_job: Callable[[], ThreadJob]) -> None:
        self._new_job = new_job
        self._in_use = threading.Lock()

    def __enter__(self) -> RunningJob:
        job = self._new_job()
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("this slot is already in use: call limit.slot() for each block")
        try:
            self._job = job
            record = job.begin(own=not _by_hand(sys._getframe(1)))
            return record.view(record.index)
        except BaseException:
            self._in_use.release()
            job.give_up()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self._job.end(error)
        except BaseException:
            self._job.give_up()
            raise
        finally:
            self._in_use.release()


class Limiter(BaseLimiter[api.Limiter]):
    """Use one when several threads must share a limit on how many jobs run, or how often.

    ::

        limit = sync.Limiter(8, rate=Rate(100))
        with limit:
            requests.get(url)

    It can be made at import time. After a fork, the child has one of its own with the same
    settings and subscribers, and nothing held, spent or paused. The options are those of
    `runpool.Limiter`.
    """

    def __init__(
        self,
        concurrency: float | Adaptive = math.inf,
        *,
        rate: Rates = None,
        per_key: PerKey = None,
        per_key_rate: PerKeyRate = None,
        fair: bool = False,
        breaker: Breaker | None = None,
        max_pending: int | None = None,
        max_wait: Seconds | None = None,
    ) -> None:
        self._settings: dict[str, Any] = {
            "concurrency": cap_or_adaptive("concurrency", concurrency),
            "rate": rate,
            "per_key": per_key,
            "per_key_rate": per_key_rate,
            "fair": fair,
            "breaker": breaker,
            "max_pending": max_pending,
            "max_wait": max_wait,
        }
        super().__init__(api.Limiter(**self._settings))

    def _remake(self, parents: api.Limiter) -> api.Limiter:
        return api.Limiter(**self._settings)

    def __repr__(self) -> str:
        return f"<sync.{repr(self._caught_up)[1:]}"

    def _set(self, name: str, value: object) -> None:
        def change(inner: api.Limiter) -> None:
            setattr(inner, name, value)
            self._settings[name] = value

        self._on_loop(change, self._inner)

    @property
    def concurrency(self) -> float:
        """The cap. Raising it starts waiters at once; lowering it lets running jobs finish."""
        return self._caught_up.concurrency

    @concurrency.setter
    def concurrency(self, value: float | Adaptive) -> None:
        self._set("concurrency", value)

    @property
    def rate(self) -> Rates:
        """The rates. Setting them reschedules the waiters, and past use still counts."""
        return self._inner.rate

    @rate.setter
    def rate(self, value: Rates) -> None:
        self._set("rate", value)

    @property
    def per_key(self) -> PerKey:
        """Each key's cap. Setting it applies at once, to the keys in use too."""
        return self._inner.per_key

    @per_key.setter
    def per_key(self, value: PerKey) -> None:
        self._set("per_key", value)

    @property
    def per_key_rate(self) -> PerKeyRate:
        """Each key's rates. Setting them applies at once, and a key's past use still counts."""
        return self._inner.per_key_rate

    @per_key_rate.setter
    def per_key_rate(self, value: PerKeyRate) -> None:
        self._set("per_key_rate", value)

    def pause(self, seconds: Seconds | None = None, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of ``key``, for ``seconds`` or until `resume`."""
        self._on_loop(functools.partial(self._inner.pause, seconds, key=key))

    def resume(self, *, key: Hashable = None) -> None:
        """End the limiter's pause, or that of ``key``, even if a `RetryAfter` began it."""
        self._on_loop(functools.partial(self._inner.resume, key=key))

    def refill(self, amount: float, *, unit: str | None = None) -> None:
        """Top up its `Bucket`, to its capacity at most. ``unit`` picks among several."""
        self._on_loop(functools.partial(self._inner.refill, amount, unit=unit))

    def statistics(self) -> Statistics:
        """A frozen snapshot of its counts and state."""
        inner = self._caught_up
        if inner._scheduler.loop.is_current():  # where it brings the rates up to date
            return self._on_loop(inner.statistics)
        return inner.statistics()
