"""What a transport makes of a request, a response and an error. `httpx` is either package."""

from __future__ import annotations

from types import EllipsisType
from typing import Any, ClassVar

from .._base import checks
from .._base.errors import Rejected, RetryAfter
from .._base.raising import reraise
from .._run.job import Reading
from .._values.options import Cost, JobOptions, Key, Priority, Weight
from .._values.retry import Retry
from .inner import default_transport

OVERLOADED = frozenset({429, 502, 503, 504})
_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def host_and_port(request: Any) -> str:
    url = request.url
    return f"{url.host}:{url.port or _PORTS.get(url.scheme)}"


class Rules:
    _httpx: ClassVar[Any]
    _transport: Any

    def _set_up(
        self,
        transport: Any,
        options: tuple[Priority, Key | EllipsisType, Weight, Cost, Retry | None],
        *,
        is_async: bool,
        trust_env: bool,
    ) -> None:
        priority, key, weight, cost, retry = options
        key = host_and_port if key is ... else key
        self._options = JobOptions(priority, key, weight, cost, None, retry)
        httpx, trust_env = self._httpx, checks.flag("trust_env", trust_env)
        if transport is None:
            transport = default_transport(httpx, is_async=is_async, trust_env=trust_env)
        if not isinstance(transport, httpx.AsyncBaseTransport if is_async else httpx.BaseTransport):
            raise TypeError(
                f"transport must be one such as {httpx.__name__}.{'Async' * is_async}HTTPTransport"
                f"(), got {type(transport).__module__}.{type(transport).__name__}"
            )
        self._transport = transport


class Request:
    """One request, through all of its attempts. A reply that says "overloaded" fails its attempt,
    and is kept to be returned if no other attempt follows."""

    job: Any = None

    def __init__(self, httpx: Any, request: Any) -> None:
        self._httpx, self._request = httpx, request
        self._kept: Any = None  # the latest attempt's reply, if that said "overloaded"
        self._raised: Exception | None = None  # in its place
        self._torn: Exception | None = None  # why its body could not be read

    def overloaded(self, response: Any, torn: Exception | None) -> Exception:
        """The error for a response whose status is one of `OVERLOADED`."""
        status, asked = response.status_code, RetryAfter.from_headers(response.headers)
        error: Exception = asked
        if status != 429 and (status != 503 or asked.value is None):
            text = f"the server answered {status}"  # without the URL, which may be secret
            error = self._httpx.HTTPStatusError(text, request=self._request, response=response)
        self._kept, self._raised, self._torn = response, error, torn
        return error

    def read(self, error: BaseException) -> Reading:
        httpx = self._httpx
        if error is self._raised:
            return Reading(True, self._may_resend(harmless=self._kept.status_code == 429))
        self._kept = self._raised = None
        ours = isinstance(error, httpx.UnsupportedProtocol | httpx.LocalProtocolError)
        if ours or not isinstance(error, httpx.TransportError):
            return Reading(False, False)
        unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)
        return Reading(True, self._may_resend(harmless=unsent))

    def _may_resend(self, *, harmless: bool) -> bool:
        """`harmless` says that the server has not acted on the request."""
        replayable = isinstance(self._request.stream, self._httpx.ByteStream)
        return replayable and (harmless or self._request.method in _IDEMPOTENT)

    def last_reply(self, error: Exception) -> Any:
        """What the caller gets once the job has ended with `error`."""
        kept, raised, self._kept, self._raised = self._kept, self._raised, None, None
        is_answered = kept is not None and (error is raised or isinstance(error, Rejected))
        reraise(self._torn if is_answered else error)
        return kept
