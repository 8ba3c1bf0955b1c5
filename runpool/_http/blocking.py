"""The blocking transport. It goes the same way as the async one, in its caller's thread."""

from __future__ import annotations

from types import EllipsisType
from typing import Any, ClassVar

from .._base import checks
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from ..sync._job import worked_out
from ..sync._limiter import BaseLimiter
from .bodies import Body
from .request import ReadAhead, Request
from .rules import Check, Rules


class Limited(Rules):
    _body: ClassVar[type[Body]]
    _read_ahead: ClassVar[type[ReadAhead]]

    def __init__(
        self,
        limit: BaseLimiter[Any],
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
                "limit must be a runpool.sync.Limiter or a connected sync.RedisLimiter, got "
                f"{checks.show(limit)}. For an async limiter, use AsyncTransport and an AsyncClient"
            )
        self._limit = limit
        options = priority, key, weight, cost, retry
        self._set_up(transport, options, is_async=False, check=check, trust_env=trust_env)

    def handle_request(self, request: Any) -> Any:
        job = self._limit._new_job(worked_out(self._options, (request,), {}))
        exchange = Request(self._httpx, request, self._options.retry)
        try:
            response = job.run(self._send, (exchange, request), {}, exchange)
            if exchange.unclosed is None or response.is_closed:  # a mock's arrives closed
                job.end(None)
            else:
                response.stream = self._body(job, response.stream)
            exchange.handed_over()
            return response
        except BaseException as error:
            job.give_up()  # it is over, unless a signal's handler has raised
            if not isinstance(error, Exception):
                raise
            return exchange.last_reply(error)
        finally:
            if exchange.unclosed is not None:
                exchange.unclosed.close()

    def _send(self, exchange: Request, request: Any) -> Any:
        if exchange.unclosed is not None:
            exchange.unclosed.close()
        shown = response = self._transport.handle_request(request)
        exchange.received(response)
        if response.status_code >= 400 and not response.is_closed:
            response.stream = ahead = self._read_ahead(response.stream, iter(response.stream))
            is_whole, torn = True, None
            try:
                is_whole = all(map(ahead.add, ahead.rest))
            except self._httpx.TransportError as error:
                torn = error
            if is_whole:
                ahead.close()
            shown = exchange.has_read(ahead.chunks, is_whole, torn)
        try:
            if self._check is not None:
                self._check(shown)
        except Exception as error:
            exchange.checked(error)
            raise
        exchange.judge()
        return response

    def __enter__(self) -> Any:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)

    def close(self) -> None:
        self._transport.close()
