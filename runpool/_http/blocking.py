"""The blocking transport. It goes the same way as the async one, in its caller's thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from types import EllipsisType
from typing import Any, ClassVar

from .._base import checks
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from ..sync._job import ThreadJob, worked_out
from ..sync._limiter import BaseLimiter
from .dropped import Watched
from .rules import OVERLOADED, Request, Rules


class Limited(Rules):
    _body: ClassVar[type[Body]]

    def __init__(
        self,
        limit: BaseLimiter[Any],
        transport: Any = None,
        retry: Retry | None = None,
        priority: Priority = 0,
        key: Key | EllipsisType = ...,
        weight: Weight = 1,
        cost: Cost = None,
    ) -> None:
        if not isinstance(limit, BaseLimiter):
            raise TypeError(
                "limit must be a runpool.sync.Limiter or a connected sync.RedisLimiter, got "
                f"{checks.show(limit)}. For an async limiter, use AsyncTransport and an AsyncClient"
            )
        self._limit = limit
        kinds = self._httpx.BaseTransport, self._httpx.HTTPTransport
        self._set_up(transport, *kinds, (priority, key, weight, cost, retry))

    def handle_request(self, request: Any) -> Any:
        job = self._limit._new_job(worked_out(self._options, (request,), {}))
        exchange = Request(self._httpx, request)
        try:
            response = job.run(self._send, (exchange, request), {}, exchange)
            if response.is_closed:  # as a mock's is. Nobody will close it again.
                job.end(None)
            else:
                response.stream = self._body(job, response.stream)
            return response
        except Exception as error:
            return exchange.last_reply(error)
        except BaseException:
            job.give_up()
            raise

    def _send(self, exchange: Request, request: Any) -> Any:
        response, torn = self._transport.handle_request(request), None
        if response.status_code not in OVERLOADED:
            return response
        if not response.is_closed:
            try:
                with closing(response.stream) as chunks:
                    response.stream = self._httpx.ByteStream(b"".join(chunks))
            except self._httpx.TransportError as error:
                torn = error
        raise exchange.overloaded(response, torn)

    def __enter__(self) -> Any:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)

    def close(self) -> None:
        self._transport.close()


class Body(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, job: ThreadJob, stream: Any) -> None:
        self._job, self._stream = job, stream
        self.watch()

    def anyone_waits(self) -> bool:
        return self._job.callers.scheduler.total.pending > 0

    def __iter__(self) -> Iterator[bytes]:
        try:
            self.reading = True
            for chunk in self._stream:
                self.reading, self.idle_ticks = False, 0
                yield chunk
                self.reading = True
            self.reading = False
        except Exception as error:
            self._fail(error)
            raise

    def _fail(self, error: Exception) -> None:
        try:
            if self.forget():  # else another thread has closed it, which may be why this failed
                self._job.fail(error, may_retry=False)
        except BaseException:
            self._job.give_up()
            raise

    def close(self) -> None:
        job = self._job
        try:
            was_open = self.forget()
            self._stream.close()
            if was_open:
                job.end(None)
        except BaseException:
            job.give_up()
            raise

    def __del__(self) -> None:
        if self.forget():
            self._job.let_go()
