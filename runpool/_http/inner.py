"""The transport that does the sending, when the user gives none. `httpx` is either package.

Connections in use have no cap, or a wait for one would pass for a slow server. Idle ones need a
cap, since each holds a socket and httpcore looks at all of a pool's for every request. But
`max_keepalive_connections` will not do: httpcore 1 counts the busy ones against it too, so with
more requests than that in flight, it reuses no connection.

So each origin has an uncapped pool of its own, and the cap is on pools that nothing is using. An
origin's proxy is chosen when its pool is made. httpx leaves that choice to the client, which skips
it when it is given a transport.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple
from urllib.request import getproxies
from weakref import WeakSet

_IDLE_POOLS = 20  # as many as a plain client keeps idle connections

# TCP keep-alive, as Anthropic's SDK sets it: a firewall may drop a connection that waits in silence
# for a long answer. Each is in seconds or probes, and not every system has each.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _KEEP_ALIVE.items()
    if hasattr(socket, name)
]


def default_transport(httpx: Any, *, is_async: bool, trust_env: bool) -> Any:
    pools = _Pools(httpx, httpx.AsyncHTTPTransport if is_async else httpx.HTTPTransport, trust_env)
    if is_async:
        return _subclass(_AsyncTransport, httpx.AsyncBaseTransport)(pools)
    return _subclass(_Transport, httpx.BaseTransport)(pools)


@cache
def _subclass(ours: type, *bases: type) -> type:
    return type(ours.__name__, (ours, *bases), {})


def _is_exempt(url: Any, entry: str, *, is_httpx2: bool) -> bool:
    """Whether an entry of `no_proxy` covers the URL, as a plain client reads it.

    urllib's `proxy_bypass_environment` disagrees about leading dots, schemes and networks.
    """
    scheme, _, name = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    if is_httpx2 and "/" in name:
        with suppress(ValueError):
            return ip_address(url.host) in ip_network(name, strict=False)
    name = name.partition("/")[0]
    if (scheme or is_httpx2) and name.startswith("*."):
        name = name[1:]
    hosts = url.host, url.netloc.decode()  # without and with the port
    if name.startswith("."):
        return any(host.endswith(name) for host in hosts)
    if scheme or name == "localhost":
        return not name or name in hosts
    return any(host == name or host.endswith(f".{name}") for host in hosts)


class _Pool(NamedTuple):
    transport: Any
    users: WeakSet[object]  # weak, so that a dropped response does not keep the pool open


class _Pools:
    """A pool for each origin. It does no I/O, so both kinds of transport can use it."""

    def __init__(self, httpx: Any, kind: Any, trust_env: bool) -> None:
        self._new_transport = partial(
            kind,
            verify=httpx.create_ssl_context(trust_env=trust_env),  # slow to make, so it is shared
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            socket_options=_SOCKET_OPTIONS,
        )
        self.new_use: type[_Use] = _subclass(_Use, httpx.SyncByteStream, httpx.AsyncByteStream)
        settings = getproxies() if trust_env else {}
        self._no_proxy = settings.get("no", "").lower().replace(",", " ").split()
        self._is_exempt = partial(_is_exempt, is_httpx2=httpx.__name__ == "httpx2")
        self._proxies = {
            scheme: proxy if "://" in proxy else f"http://{proxy}"
            for scheme, proxy in settings.items()
            if scheme in ("http", "https", "all") and "*" not in self._no_proxy
        }
        for proxy in self._proxies.values():
            self._new_transport(proxy=proxy)  # raises now if httpx cannot use it
        self._pools: dict[object, _Pool] = {}  # the least recently used first
        self._lock = threading.RLock()  # the collector may close a response while this is held

    def _proxy_for(self, url: Any) -> str | None:
        if any(self._is_exempt(url, entry) for entry in self._no_proxy):
            return None
        return self._proxies.get(url.scheme, self._proxies.get("all"))

    def join(self, url: Any, user: object) -> _Pool:
        """The URL's pool, which stays open until `user` has left its `users`."""
        origin = url.scheme, url.netloc
        with self._lock:
            pool = self._pools.pop(origin, None)
            if pool is None:
                pool = _Pool(self._new_transport(proxy=self._proxy_for(url)), WeakSet())
            pool.users.add(user)
            self._pools[origin] = pool
        return pool

    def pop_surplus(self) -> Any:
        """The transport of an idle pool beyond the cap, for the caller to close, or else None."""
        if len(self._pools) <= _IDLE_POOLS:
            return None
        with self._lock:
            idle = [origin for origin, pool in self._pools.copy().items() if not pool.users]
            oldest = self._pools.pop(idle[0], None) if len(idle) > _IDLE_POOLS else None
        return oldest and oldest.transport

    def pop_all(self) -> list[Any]:
        with self._lock:
            pools, self._pools = self._pools, {}
        return [pool.transport for pool in pools.values()]


class _Use:
    """One request's use of a pool. It stands in for the response's stream, to see that closed."""

    stream: Any = None  # once there is a response

    def __init__(self, pools: _Pools, url: Any) -> None:
        self._pools, self.pool = pools, pools.join(url, self)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.stream)  # type: ignore[no-any-return]

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self.stream)  # type: ignore[no-any-return]

    def close(self) -> None:
        try:
            if self.stream is not None:
                self.stream.close()
        finally:
            self.pool.users.discard(self)
        while surplus := self._pools.pop_surplus():
            surplus.close()

    async def aclose(self) -> None:
        try:
            if self.stream is not None:
                await self.stream.aclose()
        finally:
            self.pool.users.discard(self)
        while surplus := self._pools.pop_surplus():
            await surplus.aclose()


class _Transport:
    def __init__(self, pools: _Pools) -> None:
        self._pools = pools

    def handle_request(self, request: Any) -> Any:
        use = self._pools.new_use(self._pools, request.url)
        try:
            response = use.pool.transport.handle_request(request)
        except BaseException:
            use.close()
            raise
        use.stream, response.stream = response.stream, use
        return response

    def close(self) -> None:
        for transport in self._pools.pop_all():
            transport.close()


class _AsyncTransport:
    def __init__(self, pools: _Pools) -> None:
        self._pools = pools

    async def handle_async_request(self, request: Any) -> Any:
        use = self._pools.new_use(self._pools, request.url)
        try:
            response = await use.pool.transport.handle_async_request(request)
        except BaseException:
            await use.aclose()
            raise
        use.stream, response.stream = response.stream, use
        return response

    async def aclose(self) -> None:
        for transport in self._pools.pop_all():
            await transport.aclose()
