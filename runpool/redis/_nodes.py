"""Single connections to single servers.

These are coredis's connections, without its clients and pools. A client would repeat commands and
reconnect unseen, and it searches a deployment one node at a time with no timeout, so that one
frozen node stops it. A user's client therefore serves only to say where and how to connect.
"""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import TaskGroup
from coredis.connection import (
    BaseConnection,
    Location,
    TCPConnection,
    TCPLocation,
    UnixDomainSocketConnection,
)
from coredis.credentials import AbstractCredentialProvider, UserPass

from .._base.loops import protected
from ._explain import Explainer, failed_greeting, failed_user_code, unlogged

# A client's settings that do not suit a connection which needs every reply and mostly waits.
_OVERRIDES: dict[str, Any] = {"noreply": False, "max_idle_time": None, "encoding": "utf-8"}


@dataclass(frozen=True, repr=False)
class Nodes:
    """Servers that are all connected to in the same way."""

    seeds: list[Location]  # those that the user named
    options: dict[str, Any]  # for a coredis connection
    connection_class: type[BaseConnection] | None = None  # if the user has one of their own


@dataclass(frozen=True)
class Node:
    """An open connection."""

    location: Location
    raw: BaseConnection
    scope: anyio.CancelScope

    def ask(self, command: bytes, *args: str | int) -> Awaitable[Any]:
        """Send at once, so that several questions share a round trip."""
        return self.raw.create_request(command, *args, decode=True)

    def close(self) -> None:
        self.scope.cancel()


class _GuardedProvider(AbstractCredentialProvider):
    def __init__(self, provider: AbstractCredentialProvider, explainer: Explainer) -> None:
        self._provider, self._explainer = provider, explainer

    async def get_credentials(self) -> UserPass:
        try:
            credentials = await self._provider.get_credentials()
        except Exception as error:
            trouble = failed_user_code("the credential provider", error)
        else:
            if credentials:
                self._explainer.hide(credentials.password or "")
            return credentials
        raise ConnectionError(trouble)


class Dialer:
    """Opens connections, which last until they are closed or `tasks` is cancelled."""

    def __init__(self, tasks: TaskGroup, explainer: Explainer) -> None:
        self._tasks, self._explainer = tasks, explainer

    def describe(self, error: Exception) -> str:
        return self._explainer.describe(error)

    async def open(self, nodes: Nodes, location: Location) -> Node:
        options = nodes.options | _OVERRIDES
        # In "redis://word@host", the word may have been meant as the password.
        if secret := options.get("password") or options.get("username"):
            self._explainer.hide(secret)
        if provider := options.get("credential_provider"):
            options["credential_provider"] = _GuardedProvider(provider, self._explainer)
        usual = TCPConnection if isinstance(location, TCPLocation) else UnixDomainSocketConnection
        kind: Any = nodes.connection_class or usual
        node = Node(location, kind(location, **options), anyio.CancelScope())
        opening = _Opening()
        self._tasks.start_soon(
            opening.run, node, bool(secret or provider), name="runpool connection"
        )
        try:
            await opening.over.wait()
        except BaseException:
            node.close()
            raise
        if opening.trouble is not None:
            raise ConnectionError(f"{location}: {opening.trouble}")
        return node


class _Opening:
    """Stands in for a task status, since `TaskGroup.start` would mistake a timeout for a failure.

    When a greeting is cancelled, coredis raises an error of its own in place of the cancellation.
    """

    def __init__(self) -> None:
        self.over = anyio.Event()
        self.trouble: str | None = None

    def started(self, value: None = None) -> None:
        self.over.set()

    @protected
    async def run(self, node: Node, with_password: bool) -> None:
        with node.scope, unlogged():
            try:
                await node.raw.run(task_status=self)
            except Exception as error:
                self.trouble = failed_greeting(error, with_password=with_password)
                self.over.set()
