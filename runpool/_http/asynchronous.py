"""The async transport. Each request is a job, which lasts until its response is closed.

A response that says "overloaded" is read at once, and its attempt ends. So the pause begins without
delay, and the response can still be returned if no other attempt follows.
"""

from __future__ import annotations

from contextlib import aclosing
from functools import partial
from types import EllipsisType
from typing import Any, ClassVar

from .._api.limiter import BaseLimiter
from .._base import checks
from .._base.loops import protected
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from .bodies import AsyncBody
from .rules import OVERLOADED, Request, Rules


class AsyncLimited(Rules):
    _body: ClassVar[type[AsyncBody]]

    def __init__(
        self,
        limit: BaseLimiter,
        transport: Any = None,
        retry: Retry | None = None,
        priority: Priority = 0,
        key: Key | EllipsisType = ...,
        weight: Weight = 1,
        cost: Cost = None,
        *,
        trust_env: bool = True,
    ) -> None:
        if not isinstance(limit, BaseLimiter):
            raise TypeError(
                "limit must be a runpool.Limiter or a connected RedisLimiter, got "
                f"{checks.show(limit)}. For a limiter of runpool.sync, use Transport and a Client"
            )
        self._callers = limit._callers
        options = priority, key, weight, cost, retry
        self._set_up(transport, options, is_async=True, trust_env=trust_env)

    @protected
    async def handle_async_request(self, request: Any) -> Any:
        exchange = Request(self._httpx, request)
        send = partial(self._send, exchange)
        try:
            response = await self._callers.run(self._options, send, (request,), None, exchange)
        except Exception as error:
            return exchange.last_reply(error)
        finally:
            job, exchange.job = exchange.job, None  # they refer to each other
        if response.is_closed:  # as a mock's is. Nobody will close it again.
            self._callers.end(job, None, None, stopping=False)
        else:
            job.value, response.stream = None, self._body(self._callers, job, response.stream)
        return response

    async def _send(self, exchange: Request, request: Any) -> Any:
        response, torn = await self._transport.handle_async_request(request), None
        if response.status_code not in OVERLOADED:
            return response
        if not response.is_closed:
            try:
                async with aclosing(response.stream) as chunks:
                    body = b"".join([chunk async for chunk in chunks])
                response.stream = self._httpx.ByteStream(body)
            except self._httpx.TransportError as error:
                torn = error
        raise exchange.overloaded(response, torn)

    async def __aenter__(self) -> Any:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)

    async def aclose(self) -> None:
        await self._transport.aclose()
