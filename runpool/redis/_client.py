"""One coredis connection with safe settings, and its errors in words without the password."""

from __future__ import annotations

import binascii
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Any, TypeAlias
from urllib.parse import parse_qs, unquote, urlsplit

try:
    import coredis
except ImportError:
    raise ImportError(
        "runpool.redis needs coredis: install runpool's 'redis' extra, or 'pip install coredis'"
    ) from None

ClientFactory: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]


class Connection:
    """Carries both the script calls and the news, so news is lost only when it drops.

    This is below coredis's client, which would repeat commands and reconnect unseen.
    """

    def __init__(self, raw: Any, database: int) -> None:
        self._raw = raw
        self.database = database  # channels are shared by all databases, so their names include it

    def subscribe(self, *channels: str) -> None:
        """Listen to these from before the first command. A refusal fails that command."""
        self._raw.send_command(b"SSUBSCRIBE", *channels)

    def send(self, command: bytes, *args: str | bytes | int) -> Awaitable[Any]:
        """Send a command at once, behind any that are in flight. Await the result for its reply."""
        return self._raw.create_request(command, *args)  # type: ignore[no-any-return]

    async def listen(self, hear: Callable[[str | bytes], None]) -> None:
        async with aclosing(self._raw.push_messages) as pushes:
            async for kind, _, data in pushes:
                if kind in ("smessage", b"smessage"):
                    hear(data)
                elif kind in ("sunsubscribe", b"sunsubscribe"):
                    raise ConnectionError("the limiter's keys have moved to another node")


class Connector:
    def __init__(self, url: str | ClientFactory) -> None:
        self._secrets: list[str] = []
        self._client: ClientFactory
        if isinstance(url, str):
            safe = self._checked(url.strip())
            self._client = lambda: coredis.Redis.from_url(safe, decode_components=True)
        elif callable(url):
            self._client = url
        else:
            raise TypeError(
                "url must be a Redis URL or a function that makes a new coredis client, got "
                f"{type(url).__name__}: a lost connection needs a fresh client, so pass a lambda"
            )

    @asynccontextmanager
    async def connect(self, tag: str) -> AsyncIterator[Connection]:
        """Use a fresh client each time: a pool leaks a place for each connection that drops."""
        async with self._client() as client:
            pool, where = client.connection_pool, {}
            if isinstance(client, coredis.RedisCluster):
                slot = binascii.crc_hqx(tag.encode(), 0) % 16384
                where["node"] = pool.cluster_layout.node_for_slot(slot)
            async with pool.acquire(**where) as raw:
                info = await raw.create_request(b"CLIENT", "INFO", decode=True)
                yield Connection(raw, int(dict(f.split("=", 1) for f in info.split())["db"]))

    def _checked(self, url: str) -> str:
        try:
            parts = urlsplit(url)
            place = parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0
            stray_at = parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment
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
