"""The options that both transports take. `httpx` is either package.

With `retry`, a refusal is sent again whatever the `Retry`'s `on`, though a 503 only if the method
is idempotent. A failed connect is sent again if `on` matches the error. Any other trouble is if the
method is idempotent, and `on` matches the error or an `HTTPStatusError`. An error from the user's
`check` is only if `on` names it, or it is a client's error for the server's trouble.
"""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any, ClassVar, TypeAlias

from .._base import checks
from .._base.replies.shapes import PORTS
from .._values.options import Cost, JobOptions, Key, Priority, Weight
from .._values.retry import Retry
from .inner import default_transport

Check: TypeAlias = Callable[[Any], object]


def host_and_port(request: Any) -> str:
    url = request.url
    return f"{url.host}:{url.port or PORTS.get(url.scheme)}"


class Rules:
    _httpx: ClassVar[Any]
    _transport: Any

    def _set_up(
        self,
        transport: Any,
        options: tuple[Priority, Key | EllipsisType, Weight, Cost, Retry | None],
        *,
        is_async: bool,
        check: Check | None,
        trust_env: bool,
    ) -> None:
        priority, key, weight, cost, retry = options
        key = host_and_port if key is ... else key
        self._options = JobOptions(priority, key, weight, cost, None, retry)
        if check is not None and not (is_async and callable(check)):
            checks.callback("check", check)
        self._check = check
        httpx, trust_env = self._httpx, checks.flag("trust_env", trust_env)
        if transport is None:
            transport = default_transport(httpx, is_async=is_async, trust_env=trust_env)
        if not isinstance(transport, httpx.AsyncBaseTransport if is_async else httpx.BaseTransport):
            raise TypeError(
                f"transport must be one such as {httpx.__name__}.{'Async' * is_async}HTTPTransport"
                f"(), got {type(transport).__module__}.{type(transport).__name__}"
            )
        self._transport = transport
