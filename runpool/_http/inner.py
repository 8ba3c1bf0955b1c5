"""The transport that does the sending, when the user gives none. `httpx` is either package."""

from __future__ import annotations

from typing import Any


def default_transport(httpx: Any, *, is_async: bool, trust_env: bool) -> Any:
    """It has no cap on connections, or a wait for its pool would pass for a slow server."""
    kind = httpx.AsyncHTTPTransport if is_async else httpx.HTTPTransport
    uncapped = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return kind(limits=uncapped, trust_env=trust_env)
