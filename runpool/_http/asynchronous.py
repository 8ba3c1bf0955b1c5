"""The async transport. Each request is a job, which lasts until its response is closed.

A response that says "overloaded" is read at once, and its attempt ends. So the pause begins without
delay, and the response can still be returned if no other attempt follows.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from types import EllipsisType
from typing import Any, ClassVar

from .._api.limiter import BaseLimiter
from .._base import checks
from .._base.loops import protected
from .._run.callers import Call, Callers
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from .dropped import Watched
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
    ) -> None:
        if not isinstance(limit, BaseLimiter):
            raise TypeError(
                "limit must be a runpool.Limiter or a connected RedisLimiter, got "
                f"{checks.show(limit)}. For a limiter of runpool.sync, use Transport and a Client"
            )
        self._callers = limit._callers
        kinds = self._httpx.AsyncBaseTransport, self._httpx.AsyncHTTPTransport
        self._set_up(transport, *kinds, (priority, key, weight, cost, retry))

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


class AsyncBody(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, callers: Callers, job: Call, stream: Any) -> None:
        self._callers, self._stream = callers, stream
        self._job: Call | None = job
        self.watch()

    def anyone_waits(self) -> bool:
        return self._callers.scheduler.total.pending > 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            self.reading = True
            async for chunk in chunks:
                self.reading, self.idle_ticks = False, 0
                yield chunk
                self.reading = True
            self.reading = False
        except GeneratorExit:  # the reader has had enough, and has yet to close it
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise
        except BaseException as error:
            self._end(error)
            raise

    @protected
    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._end(None)

    def _end(self, error: BaseException | None = None) -> None:
        job, self._job = self._job, None
        if job is not None:
            self.forget()
            self._callers.end(job, error, None, stopping=not isinstance(error, Exception))
            job.take_error()

    def __del__(self) -> None:
        if self._job is not None:
            self.forget()
            with suppress(RuntimeError):  # the loop has ended
                self._callers.scheduler.loop.post(self._end)
