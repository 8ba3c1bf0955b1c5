"""The async transport. Each request is a job, which lasts until its response is closed.

A response that says "overloaded" is read at once, and its attempt ends. So the pause begins without
delay, and the response can still be returned if no other attempt follows.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing, nullcontext, suppress
from types import EllipsisType
from typing import Any, ClassVar

from .._admission.ticket import ENDED
from .._api.limiter import BaseLimiter
from .._base import checks
from .._base.errors import Rejected
from .._base.loops import overdue, protected
from .._base.raising import reraise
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
        job = self._callers.submit(self._options, args=(request,))
        last: Any = None  # the latest attempt's response, if that said "overloaded"
        torn: BaseException | None = None  # why its body could not be read
        while True:
            try:
                await self._callers.begin(job, passed_on=True, yields=False)
            except Rejected:
                if last is None:
                    raise
                break
            try:
                last, torn = await self._send(job, request)
            except BaseException as error:
                last = None
                stopping = self._is_callers_own(job, error)
                self._end_attempt(job, self._trouble_from(request, error), stopping)
            else:
                if last.status_code not in OVERLOADED:
                    return self._held(job, last)
                self._end_attempt(job, self._trouble_with(request, last), False)
            if job.state in ENDED:
                break
        reraise(job.take_error() if last is None else torn)
        return last

    def _held(self, job: Call, response: Any) -> Any:
        if response.is_closed:  # as a mock's is. Nobody will close it again.
            self._end_attempt(job, None, False)
        else:
            response.stream = self._body(self, job, response.stream)
        return response

    async def _send(self, job: Call, request: Any) -> tuple[Any, Exception | None]:
        scheduler, torn = self._scheduler, None
        if job.charge is not None and job.charge.start is None:
            scheduler.record_start(job)
        # A guard lets a lost lease cancel the request.
        guard = new_guard(scheduler.loop) if scheduler.limits.revocable else nullcontext()
        async with guard as job.guard:
            response = await self._transport.handle_async_request(request)
            if response.status_code in OVERLOADED and not response.is_closed:
                try:
                    async with aclosing(response.stream) as chunks:
                        body = b"".join([chunk async for chunk in chunks])
                    response.stream = self._httpx.ByteStream(body)
                except self._httpx.TransportError as error:
                    torn = error
        job.guard = None
        return response, torn

    def _is_callers_own(self, job: Call, error: BaseException) -> bool:
        """Whether `error` is a cancellation or an exit request, and not our guard's doing."""
        if job.guard is not None and job.guard.used:
            return job.guard.cancelled_from_outside()
        return not isinstance(error, Exception) or overdue()

    def _end_attempt(self, job: Call, trouble: Trouble | None, stopping: bool) -> None:
        error, overloaded, may_resend = trouble or (None, False, False)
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

    def __init__(self, transport: AsyncLimited, job: Call, stream: Any) -> None:
        self._transport, self._stream = transport, stream
        self._job: Call | None = job
        super().__init__(lambda: transport._scheduler.total.pending)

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
        if job is not None:
            self.forget()
            trouble = None if error is None else transport._trouble_from(job.args[0], error)
            trouble = trouble and trouble._replace(may_resend=False)
            transport._end_attempt(job, trouble, not isinstance(error, Exception | None))
            job.take_error()

    def __del__(self) -> None:
        if self._job is not None:
            self.forget()
            with suppress(RuntimeError):  # the loop has ended
                self._transport._scheduler.loop.post(self._end)
