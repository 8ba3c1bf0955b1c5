"""The async transport. Each request is a job, which lasts until its response is closed.

A response that says "overloaded" is read at once, and its attempt ends. So the pause begins without
delay, and the response can still be returned if no other attempt follows.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from types import EllipsisType
from typing import Any, ClassVar

from .._admission.ticket import ENDED
from .._api.limiter import BaseLimiter
from .._base import checks
from .._base.errors import Rejected
from .._base.loops import overdue, protected
from .._base.raising import reraise
from .._run import shelf
from .._run.callers import Call
from .._run.guard import new_guard
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from .dropped import Watched
from .rules import OVERLOADED, Rules, Trouble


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
        self._scheduler, self._callers = limit._scheduler, limit._callers
        kinds = self._httpx.AsyncBaseTransport, self._httpx.AsyncHTTPTransport
        self._set_up(transport, *kinds, (priority, key, weight, cost, retry))

    @protected
    async def handle_async_request(self, request: Any) -> Any:
        scheduler, job = self._scheduler, None
        if scheduler.shelved and self._shelves and scheduler.loop.is_current():
            job = shelf.take(scheduler, self._options, self._key_of(request), self._callers)
        taken = job is not None
        job = job or self._callers.submit(self._options, args=(request,))
        last: Any = None  # the latest attempt's response, if that said "overloaded"
        torn: BaseException | None = None  # why its body could not be read
        while True:
            try:
                if not taken:  # any task may be the one to close the response
                    await self._callers.begin(job, holder=self._callers, yields=False)
            except Rejected:
                if last is None:
                    raise
                break
            try:
                if taken:
                    taken = False
                    await scheduler.loop.checkpoint_if_cancelled()
                elif job.charge is not None and job.charge.start is None:
                    scheduler.record_start(job)
                if scheduler.limits.revocable:  # a guard lets a lost lease cancel the request
                    async with new_guard(scheduler.loop) as job.guard:
                        last, torn = await self._send(request)
                    job.guard = None
                else:
                    last, torn = await self._send(request)
            except BaseException as error:
                last = None
                stopping = self._is_callers_own(job, error)
                self._end_attempt(job, self._trouble_from(request, error), stopping)
            else:
                if last.status_code in OVERLOADED:
                    self._end_attempt(job, self._trouble_with(request, last), False)
                elif last.is_closed:  # as a mock's is. Nobody will close it again.
                    self._callers.end(job, None, None, stopping=False)
                    return last
                else:
                    last.stream = self._body(self, job, request, last.stream)
                    return last
            if job.state in ENDED:
                break
        reraise(job.take_error() if last is None else torn)
        return last

    async def _send(self, request: Any) -> tuple[Any, Exception | None]:
        """Give the response and, if it says "overloaded", why its body could not be read."""
        response = await self._transport.handle_async_request(request)
        if response.status_code in OVERLOADED and not response.is_closed:
            try:
                async with aclosing(response.stream) as chunks:
                    body = b"".join([chunk async for chunk in chunks])
                response.stream = self._httpx.ByteStream(body)
            except self._httpx.TransportError as error:
                return response, error
        return response, None

    def _is_callers_own(self, job: Call, error: BaseException) -> bool:
        """Whether `error` is a cancellation or an exit request, and not our guard's doing."""
        if job.guard is not None and job.guard.used:
            return job.guard.cancelled_from_outside()
        return not isinstance(error, Exception) or overdue()

    def _end_attempt(self, job: Call, trouble: Trouble, stopping: bool) -> None:
        error, overloaded, may_resend = trouble
        retry = self._options.retry if may_resend else None
        self._callers.end(job, error, retry, stopping=stopping, overloaded=overloaded)

    async def __aenter__(self) -> Any:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)

    async def aclose(self) -> None:
        await self._transport.aclose()


class AsyncBody(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, transport: AsyncLimited, job: Call, request: Any, stream: Any) -> None:
        self._transport, self._request, self._stream = transport, request, stream
        self._job: Call | None = job
        self.watch()

    def anyone_waits(self) -> bool:
        return self._transport._scheduler.total.pending > 0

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
        job, self._job, transport = self._job, None, self._transport
        if job is None:
            return
        self.forget()
        if error is not None:
            trouble = transport._trouble_from(self._request, error)._replace(may_resend=False)
            transport._end_attempt(job, trouble, not isinstance(error, Exception))
            job.take_error()
        elif not (transport._shelves and shelf.put(job)):
            transport._callers.end(job, None, None, stopping=False)

    def __del__(self) -> None:
        if self._job is not None:
            self.forget()
            with suppress(RuntimeError):  # the loop has ended
                self._transport._scheduler.loop.post(self._end)
