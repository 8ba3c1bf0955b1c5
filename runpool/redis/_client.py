"""The one connection that a limiter uses, from a URL or from a user's coredis client.

`_url` reads a URL, `_topology` finds the right server, `_nodes` connects to one, and `_explain`
puts what goes wrong into words.

A user's function should return a `RedisCluster` without entering it. Entering one starts coredis's
own search for nodes, which needs a live seed and can hang on a frozen node.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, TypeAlias

import anyio

try:
    import coredis
except ImportError:
    raise ImportError(
        "runpool.redis needs coredis: install runpool's 'redis' extra, or 'pip install coredis'"
    ) from None

from coredis.connection import ClusterConnection, TCPConnection, UnixDomainSocketConnection
from coredis.pool import ClusterConnectionPool, SentinelConnectionPool

from .._base.loops import protected
from ._explain import Explainer, failed_user_code, unlogged
from ._nodes import Dialer, Nodes
from ._topology import Primary, Sentinels, Servers
from ._url import Url, read_url

ClientFactory: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]

_CLIENTS = coredis.Redis, coredis.RedisCluster
_FACTORY = "the function that makes the client"


class Connection:
    """Carries both the script calls and the news, so news is lost only when it drops."""

    def __init__(self, primary: Primary, database: int) -> None:
        self._raw, self._watch = primary.node.raw, primary.watch
        self.database = database  # channels are shared by all databases, so their names include it

    def subscribe(self, *channels: str) -> None:
        """Listen to these from before the first command. A refusal fails that, or `listen`."""
        self._raw.send_command(b"SSUBSCRIBE", *channels)

    def send(self, command: bytes, *args: str | bytes | int) -> Awaitable[Any]:
        """Send a command at once, behind any that are in flight. Await the result for its reply."""
        return self._raw.create_request(command, *args)

    async def listen(self, hear: Callable[[str | bytes], None]) -> None:
        """Pass on the news. Raise when the connection is lost, or is no longer the right one."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_for_failover, name="runpool failover watch")
            tasks.start_soon(self._watch_for_refusal, name="runpool subscription")
            pushes: Any = self._raw.push_messages
            async with aclosing(pushes):
                async for kind, *_, data in pushes:
                    if kind in ("smessage", b"smessage"):
                        hear(data)
                    elif kind in ("sunsubscribe", b"sunsubscribe"):
                        raise ConnectionError("the limiter's keys have moved to another node")

    @protected
    async def _watch_for_failover(self) -> None:
        await self._watch()

    @protected
    async def _watch_for_refusal(self) -> None:
        """A refused subscription arrives here if no command is waiting for a reply."""
        async with aclosing(self._raw.streamed_messages) as strays:
            async for stray in strays:
                if isinstance(stray, Exception):
                    raise stray


class Connector:
    """Outlives its connections, and so remembers the nodes that they learned of."""

    def __init__(self, url: str | ClientFactory) -> None:
        if not isinstance(url, str) and not callable(url):
            raise TypeError(
                "url must be a Redis URL or a function that makes a new coredis client, got "
                f"{type(url).__name__}: a lost connection needs a fresh client, so pass a lambda"
            )
        if inspect.iscoroutinefunction(url):
            raise TypeError(
                "url must be a plain function that returns a coredis client, not an async one: "
                "to await something first, yield the client from an @asynccontextmanager"
            )
        self._source = read_url(url) if isinstance(url, str) else url
        self._explainer, self._servers, self._sentinels = Explainer(), Servers(), Sentinels()

    def describe(self, error: BaseException) -> str:
        return self._explainer.describe(error)

    @asynccontextmanager
    async def connect(self, tag: str) -> AsyncIterator[Connection]:
        """Connect to the primary for the keys with this hash tag. The caller limits the time."""
        async with AsyncExitStack() as stack:
            if isinstance(self._source, Url):
                nodes, watched_by = self._source.nodes(), None
            else:
                nodes, watched_by = _settings(await _make_client(self._source, stack))
            async with anyio.create_task_group() as tasks:
                dialer = Dialer(tasks, self._explainer)
                if watched_by is None:
                    primary = await self._servers.find(dialer, nodes, tag)
                else:
                    primary = await self._sentinels.find(dialer, nodes, *watched_by)
                yield Connection(primary, int(nodes.options.get("db") or 0))
                tasks.cancel_scope.cancel()


async def _make_client(factory: ClientFactory, stack: AsyncExitStack) -> Any:
    try:
        with unlogged():
            made: Any = factory()
            # A client is not entered: a Cluster's would search for its nodes, and could hang.
            if not isinstance(made, _CLIENTS) and isinstance(made, AbstractAsyncContextManager):
                made = await stack.enter_async_context(made)
    except Exception as error:
        trouble = failed_user_code(_FACTORY, error)
    else:
        if isinstance(made, _CLIENTS):
            return made
        kind = type(made)
        trouble = (
            f"{_FACTORY} gave a {kind.__module__}.{kind.__name__}, but must give a coredis.Redis, "
            "a coredis.RedisCluster or a coredis.Sentinel's primary_for(service)"
        )
    raise ConnectionError(trouble)


def _settings(client: Any) -> tuple[Nodes, tuple[Nodes, str] | None]:
    """What a client was made with: its servers, and any Sentinels with their service's name.

    Each attribute read here has the name of a documented argument of its object's constructor.
    coredis has no other way to read them back, and nothing else in runpool looks inside it.
    """
    pool = client.connection_pool
    options = dict(pool.connection_kwargs)
    if isinstance(pool, SentinelConnectionPool):
        pools: list[Any] = [each.connection_pool for each in pool.sentinel_manager.sentinels]
        sentinel_options = dict(pools[0].connection_kwargs) if pools else {}
        sentinels = Nodes([each.location for each in pools], sentinel_options)
        return Nodes([], options), (sentinels, pool.service_name)
    seeds = pool.startup_nodes if isinstance(pool, ClusterConnectionPool) else [pool.location]
    if not any(seeds):
        raise ConnectionError(f"{_FACTORY} gave one with no host or startup_nodes")
    usual = pool.connection_class in (TCPConnection, UnixDomainSocketConnection, ClusterConnection)
    return Nodes(list(seeds), options, None if usual else pool.connection_class), None
