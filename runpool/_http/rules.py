"""What a transport makes of a request, a response and an error. `httpx` is either package."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import Any, ClassVar, NamedTuple

from .._base.errors import RetryAfter
from .._values.options import Cost, JobOptions, Key, Priority, Weight
from .._values.retry import Retry

OVERLOADED = frozenset({429, 502, 503, 504})
_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class Trouble(NamedTuple):
    """How an attempt went wrong."""

    error: BaseException
    overloaded: bool  # whether a `Breaker` or an `Adaptive` is to count it, whatever its `on`
    may_resend: bool


def host_and_port(request: Any) -> str:
    url = request.url
    return f"{url.host}:{url.port or _PORTS.get(url.scheme)}"


class Rules:
    _httpx: ClassVar[Any]
    _transport: Any

    def _set_up(
        self,
        transport: Any,
        kind: type,
        default: Callable[..., Any],
        options: tuple[Priority, Key | EllipsisType, Weight, Cost, Retry | None],
    ) -> None:
        priority, key, weight, cost, retry = options
        key = host_and_port if key is ... else key
        self._options = JobOptions(priority, key, weight, cost, None, retry)
        # Users' functions are called once for each request, as part of its job.
        self._shelves = all(fn is host_and_port for _, _, fn, _ in self._options.computed)
        self._key_of: Callable[[Any], Hashable] = key if callable(key) else lambda _: key
        if transport is None:  # with no cap, or a wait for its pool would pass for a slow server
            uncapped = self._httpx.Limits(max_connections=None, max_keepalive_connections=None)
            transport = default(limits=uncapped)
        if not isinstance(transport, kind):
            raise TypeError(
                f"transport must be one such as {self._httpx.__name__}.{default.__name__}(), "
                f"got {type(transport).__module__}.{type(transport).__name__}"
            )
        self._transport = transport

    def _trouble_with(self, request: Any, response: Any) -> Trouble:
        """For a response whose status is one of `OVERLOADED`."""
        status, error = response.status_code, RetryAfter.from_headers(response.headers)
        may_resend = self._may_resend(request, harmless=status == 429)
        if status == 429 or (status == 503 and error.value is not None):
            return Trouble(error, True, may_resend)
        text = f"the server answered {status}"  # without the URL, which may be secret
        return Trouble(
            self._httpx.HTTPStatusError(text, request=request, response=response), True, may_resend
        )

    def _trouble_from(self, request: Any, error: BaseException) -> Trouble:
        httpx = self._httpx
        ours = isinstance(error, httpx.UnsupportedProtocol | httpx.LocalProtocolError)
        if ours or not isinstance(error, httpx.TransportError):
            return Trouble(error, False, False)
        unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)
        return Trouble(error, True, self._may_resend(request, harmless=unsent))

    def _may_resend(self, request: Any, *, harmless: bool) -> bool:
        """`harmless` says that the server has not acted on the request."""
        replayable = isinstance(request.stream, self._httpx.ByteStream)
        return replayable and (harmless or request.method in _IDEMPOTENT)
