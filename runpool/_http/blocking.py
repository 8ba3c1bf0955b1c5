"""The blocking transport. It goes the same way as the async one, in its caller's thread."""

from __future__ import annotations

from contextlib import closing
from types import EllipsisType
from typing import Any, ClassVar

from .._base import checks
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from ..sync._job import worked_out
from ..sync._limiter import BaseLimiter
from .bodies import Body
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
        *,
        trust_env: bool = True,
    ) -> None:
        if not isinstance(limit, BaseLimiter):
            raise TypeError(
                "limit must be a runpool.sync.Limiter or a connected sync.RedisLimiter, got "
                f"{checks.show(limit)}. For an async limiter, use AsyncTransport and an AsyncClient"
            )
        self._limit = limit
        options = priority, key, weight, cost, retry
        self._set_up(transport, options, is_async=False, trust_env=trust_env)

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
