"""Making coredis clients with safe settings, and reporting their errors without the password."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias
from urllib.parse import parse_qs, unquote, urlsplit

try:
    import coredis
    from coredis.retry import NoRetryPolicy
except ImportError:
    raise ImportError(
        "runpool.redis needs coredis: install runpool's 'redis' extra, or 'pip install coredis'"
    ) from None

ClientFactory: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]


class Connector:
    def __init__(self, url: str | ClientFactory) -> None:
        self._secrets: list[str] = []
        if isinstance(url, str):
            safe = self._checked(url.strip())
            self.client: ClientFactory = lambda: coredis.Redis.from_url(
                safe, decode_components=True, retry_policy=NoRetryPolicy()
            )
        elif callable(url):
            self.client = url
        else:
            raise TypeError(
                "url must be a Redis URL or a function that makes a new coredis client, got a "
                f"{type(url).__name__}: a lost connection needs a fresh client, so pass a lambda"
            )

    def _checked(self, url: str) -> str:
        try:
            parts = urlsplit(url)
            place = parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0
            stray_at = parts.scheme != "unix" and "@" in parts.path + parts.fragment
            valid = parts.scheme in ("redis", "rediss", "unix") and place and not stray_at
        except ValueError:
            valid = False
        if not valid:  # not shown: it may hold a password in any place
            raise ValueError(
                "url must look like redis://[user:password@]host[:port][/db], rediss://... or "
                "unix:///path, with special characters in the password percent-encoded"
            )
        query = parse_qs(parts.query)
        passwords = [parts.password or "", *query.get("password", [])]
        self._secrets = [form for each in passwords if each for form in (each, unquote(each))]
        if parts.scheme == "rediss" and query.get("ssl_cert_reqs") != ["none"]:
            # coredis takes a parameter's first value, so one that the user gave still wins.
            return parts._replace(query=parts.query + "&ssl_check_hostname=true").geturl()
        return url

    @staticmethod
    def pubsub(client: Any, timeout: float) -> Any:
        """With retries, coredis would reconnect by itself, and we would miss news unawares."""
        return client.pubsub(
            retry_policy=NoRetryPolicy(),
            ignore_subscribe_messages=True,
            subscription_timeout=timeout,
        )

    def describe(self, error: BaseException) -> str:
        causes: list[str] = []
        cause: BaseException | None = error
        while cause is not None and len(causes) < 4:
            if isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            else:
                causes.append(str(cause) or type(cause).__name__)
                cause = cause.__cause__
        text = ": ".join(causes)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
