"""Transports that put a limiter where httpx2's requests are. Needs the ``httpx2`` extra."""

from __future__ import annotations

from typing import Any, ClassVar

from ._http.asynchronous import AsyncLimited
from ._http.blocking import Limited
from ._http.bodies import AsyncBody, Body
from ._http.request import ReadAhead

try:
    import httpx2 as _httpx
except ImportError:
    raise ImportError(
        "runpool.httpx2 needs httpx2: install runpool's 'httpx2' extra, or 'pip install httpx2'"
    ) from None

__all__ = ["AsyncTransport", "Transport"]


class _AsyncBody(AsyncBody, _httpx.AsyncByteStream): ...


class _Body(Body, _httpx.SyncByteStream): ...


class _ReadAhead(ReadAhead, _httpx.AsyncByteStream, _httpx.SyncByteStream): ...


class AsyncTransport(AsyncLimited, _httpx.AsyncBaseTransport):
    """Makes each request on the wire a job of ``limit``, until its response is closed.

    ::

        client = httpx2.AsyncClient(transport=AsyncTransport(limit))

    Args:
        limit: A `runpool.Limiter` or a connected ``RedisLimiter``.
        transport: The one that does the sending. The default has no cap on connections.
        retry: Send again after a refusal or the server's trouble, where that is safe.
        priority: This and the next three are each a value, or a function of the request.
        key: By default ``"host:port"``.
        weight: How many slots a request takes.
        cost: Such as ``{"tokens": 900}``, for rates that have a ``unit``.
        check: A function of each response, called before runpool reads it. It may raise
            ``RetryAfter``, or any error for the caller to get.
        trust_env: Whether the default inner transport heeds the environment, as a client does.
    """

    _httpx: ClassVar[Any] = _httpx
    _body, _read_ahead = _AsyncBody, _ReadAhead


class Transport(Limited, _httpx.BaseTransport):
    """`AsyncTransport` for a blocking ``Client``, over a limiter of `runpool.sync`."""

    _httpx: ClassVar[Any] = _httpx
    _body, _read_ahead = _Body, _ReadAhead
