"""The blocking `RedisLimiter`. Only `connect` needs the ``redis`` extra."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .._api import limiter as api
from .._base import checks
from .._base.checks import Seconds
from .._values.by_key import PerKeyRate, SharedPerKey
from .._values.events import Statistics
from .._values.pushback import Breaker
from .._values.rates import Rates
from ._limiter import BaseLimiter, Limiter
from ._loop import LoopCall, Process, this_process

if TYPE_CHECKING:
    from .. import redis
    from ..redis._client import ClientFactory

R = TypeVar("R")


class RedisLimiter(BaseLimiter["redis.RedisLimiter"]):
    """One set of limits for every thread of every process that connects with the same name.

    ::

        with sync.RedisLimiter.connect(url, name="api", concurrency=10) as limit:
            sync.map_concurrent(fetch, urls, limiter=limit)

    It runs jobs as a `sync.Limiter` does. A forked child connects by itself when it first uses it.
    """

    def __init__(self, connection: _Connection, *args: object, **kwargs: object) -> None:
        if not isinstance(connection, _Connection):
            raise TypeError("make one with 'with sync.RedisLimiter.connect(url, name=...)'")
        super().__init__(connection.join(None))
        self._connection = connection

    def _remake(self, parents: redis.RedisLimiter) -> redis.RedisLimiter:
        return self._connection.join(parents)

    def __repr__(self) -> str:
        return f"<sync.{repr(self._caught_up)[1:]}"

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
        on_outage: Literal["wait", "raise"] | Limiter | api.Limiter = "wait",
        on_lease_lost: Literal["cancel", "continue"] = "cancel",
        overwrite: bool = False,
    ) -> AbstractContextManager[RedisLimiter]:
        """Join the limiter called ``name`` for the length of a ``with`` block.

        The options are those of `runpool.redis.RedisLimiter.connect`.
        """
        options = dict(locals())
        del options["cls"]
        return _Connection(options)

    def _request(self, method: Callable[..., Awaitable[R]], *args: object) -> R:
        return this_process().loop.run(partial(method, *args))

    @property
    def concurrency(self) -> float:
        """The shared cap, as last heard from Redis."""
        return self._inner.concurrency

    @property
    def rate(self) -> Rates:
        """The shared rates, as last heard from Redis."""
        return self._inner.rate

    @property
    def per_key(self) -> SharedPerKey:
        """Each key's shared cap, as last heard from Redis, or this process's function for it."""
        return self._inner.per_key

    @property
    def per_key_rate(self) -> PerKeyRate:
        """Each key's shared rates, as last heard from Redis, or this process's function."""
        return self._inner.per_key_rate

    def set_concurrency(self, concurrency: float) -> None:
        """Change the cap for every process."""
        self._request(self._inner.set_concurrency, concurrency)

    def set_rate(self, rate: Rates) -> None:
        """Change the rates for every process."""
        self._request(self._inner.set_rate, rate)

    def set_per_key(self, per_key: SharedPerKey) -> None:
        """Change each key's cap for every process. A function must be given in each of them."""
        self._request(self._inner.set_per_key, per_key)

    def set_per_key_rate(self, per_key_rate: PerKeyRate) -> None:
        """Change each key's rates, as `set_per_key` does its cap. Past use still counts."""
        self._request(self._inner.set_per_key_rate, per_key_rate)

    def pause(self, seconds: Seconds | None = None, *, key: Hashable = None) -> None:
        """Start nothing, or nothing of ``key``, anywhere, for ``seconds`` or until `resume`."""
        self._request(partial(self._inner.pause, seconds, key=key))

    def resume(self, *, key: Hashable = None) -> None:
        """End the limiter's pause, or that of ``key``, even if a `RetryAfter` began it."""
        self._request(partial(self._inner.resume, key=key))

    def refill(self, amount: float, *, unit: str | None = None) -> None:
        """Top up its `Bucket`, to its capacity at most. ``unit`` picks among several."""
        self._request(partial(self._inner.refill, amount, unit=unit))

    def statistics(self) -> Statistics:
        """A frozen snapshot. ``succeeded``, ``failed``, ``cancelled`` and ``rejected`` count this
        process's jobs, and the rest describe all processes."""
        return self._request(self._inner.statistics)


class _Connection(AbstractContextManager[RedisLimiter]):
    """The block of `connect`. In each process, a loop call stays inside the async one."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._connect()  # for its checks
        self._loop_calls: dict[Process, tuple[LoopCall[None], asyncio.Event]] = {}
        self._entered = self._left = False

    def _connect(self) -> Any:
        from ..redis import RedisLimiter

        standby = self._options["on_outage"]
        standby = standby._inner if isinstance(standby, Limiter) else standby
        options: dict[str, Any] = self._options | {"on_outage": standby}
        return RedisLimiter.connect(**options)

    def join(self, parents: redis.RedisLimiter | None) -> redis.RedisLimiter:
        async def stay() -> None:
            with ExitStack() as stack:
                if standby is not None:  # Redis's tasks may use it at any time
                    standby.claim()
                    stack.callback(standby.unclaim)
                async with connection as limiter:
                    joined.append(limiter)
                    loop_call.waker.wake()
                    await leave.wait()

        local = self._options["on_outage"]
        standby = local._inner._scheduler if isinstance(local, Limiter) else None
        if self._left:
            raise RuntimeError("this limiter's 'with' block had ended before the fork")
        joined: list[redis.RedisLimiter] = []
        connection, leave = self._connect(), asyncio.Event()
        connection.parents = parents
        loop_call = LoopCall(this_process().loop, stay)
        try:
            self._loop_calls[this_process()] = loop_call, leave
            loop_call.start()
            while not joined and not loop_call.done:
                loop_call.waker.wait()
            loop_call.result()
        except BaseException:
            loop_call.cancel()
            loop_call.wait()
            raise
        return joined[0]

    def __enter__(self) -> RedisLimiter:
        if self._entered:
            raise RuntimeError("a connection can be entered only once: call connect() again")
        self._entered = True
        return RedisLimiter(self)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._left = True
        if this_process() in self._loop_calls:
            loop_call, leave = self._loop_calls[this_process()]
            this_process().loop.post(leave.set)
            loop_call.wait()
            loop_call.result()

    if not TYPE_CHECKING:
        __aenter__ = __aexit__ = checks.refusal(
            "this connection is for threads: write 'with', or use runpool.redis in async code"
        )
