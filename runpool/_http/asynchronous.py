"""The async transport. Each request is a job, which lasts until its response is closed."""

from __future__ import annotations

import inspect
from functools import partial
from types import EllipsisType
from typing import Any, ClassVar

import anyio

from .._api.limiter import BaseLimiter
from .._base import checks
from .._base.loops import protected
from .._base.raising import reraise
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from .bodies import AsyncBody
from .request import ReadAhead, Request
from .rules import Check, Rules


class AsyncLimited(Rules):
    _body: ClassVar[type[AsyncBody]]
    _read_ahead: ClassVar[type[ReadAhead]]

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
        check: Check | None = None,
        trust_env: bool = True,
    ) -> None:
        if not isinstance(limit, BaseLimiter):
            raise TypeError(
                "limit must be a runpool.Limiter or a connected RedisLimiter, got "
                f"{checks.show(limit)}. For a limiter of runpool.sync, use Transport and a Client"
            )
        self._callers = limit._callers
        options = priority, key, weight, cost, retry
        self._set_up(transport, options, is_async=True, check=check, trust_env=trust_env)

    @protected
    async def handle_async_request(self, request: Any) -> Any:
        exchange = Request(self._httpx, request, self._options.retry)
        send = partial(self._send, exchange)
        try:
            response = await self._callers.run(self._options, send, (request,), None, exchange)
        except Exception as error:
            return exchange.last_reply(error)
        else:
            if exchange.unclosed is None or response.is_closed:  # a mock's arrives closed
                self._callers.end(exchange.job, None, None, stopping=False)
            else:
                response.stream = self._body(self._callers, exchange.job, response.stream)
            exchange.job.value = None
            exchange.handed_over()
            return response
        finally:
            exchange.job = None  # they refer to each other
            if exchange.unclosed is not None:
                await self._close(exchange.unclosed)

    async def _send(self, exchange: Request, request: Any) -> Any:
        if exchange.unclosed is not None:
            await self._close(exchange.unclosed)
        shown = response = await self._transport.handle_async_request(request)
        exchange.received(response)
        if response.status_code >= 400 and not response.is_closed:
            response.stream = ahead = self._read_ahead(response.stream, aiter(response.stream))
            is_whole, torn = True, None
            try:
                async for chunk in ahead.rest:
                    if not (is_whole := ahead.add(chunk)):
                        break
            except self._httpx.TransportError as error:
                torn = error
            if is_whole:
                await self._close(ahead)
            shown = exchange.has_read(ahead.chunks, is_whole, torn)
        try:
            if self._check is not None and inspect.isawaitable(checking := self._check(shown)):
                await checking
        except Exception as error:
            exchange.checked(error)
            raise
        exchange.judge()
        return response

    async def _close(self, body: Any) -> None:
        """Close it to the end. One that is cut short counts as closed, yet keeps its connection."""
        errors: list[Exception] = []

        async def close() -> None:
            try:
                with anyio.CancelScope(shield=True):
                    await body.aclose()
            except Exception as error:  # which the task group would wrap
                errors.append(error)

        if self._callers.scheduler.loop.name == "asyncio":
            # `task.cancel()` goes through the task's own shields, but not through a child's.
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as group:
                    group.start_soon(close, name="runpool close")
        else:
            await close()
        reraise(errors.pop() if errors else None)

    async def __aenter__(self) -> Any:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)

    async def aclose(self) -> None:
        await self._transport.aclose()
