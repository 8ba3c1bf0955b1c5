"""Finding the server that has a limiter's keys, and noticing when another one has them.

Any node may be dead or frozen, and a frozen one accepts connections and says nothing. So no
question ever waits for the answer to another, and the nodes that one connection learns of are
remembered for the next.

A primary that has been replaced may not know it, or may not say so to a client that only listens.
So other nodes are asked, twice a second. The primary itself never is.

After `SENTINEL FAILOVER`, the old primary takes writes for about ten more seconds. If Sentinels
disagree, the one that knows of the latest failover is believed. A Cluster refuses all commands
while any slot has no primary, unless `cluster-require-full-coverage` is `no`.
"""

from __future__ import annotations

import binascii
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import anyio
from coredis.connection import Location, TCPLocation
from coredis.exceptions import ResponseError

from .._base.loops import protected
from ._explain import REPLICA, TOO_OLD
from ._nodes import Dialer, Node, Nodes

_HEAD_START = 0.1  # seconds that one node has to answer before another is heard too
_POLL = 0.5
_PATIENCE = 2.0  # with a node that is being polled; and the rest that it gets after failing
_CLUSTER_WITNESSES = 2  # so that one may be frozen
# Sentinels leave an old primary writable for about ten seconds after a failover.
_SENTINEL_MEMORY = 15.0


class Primary(NamedTuple):
    node: Node
    watch: Callable[[], Awaitable[None]]  # raises when it is no longer the right one


async def _introduce(node: Node) -> dict[str, Any]:
    """HELLO gives the version, mode and role, and unlike INFO and ROLE it needs no ACL right."""
    facts: dict[str, Any] = await node.ask(b"HELLO", 3)
    major = str(facts.get("version")).partition(".")[0]
    if major.isdecimal() and int(major) < 7:
        raise ConnectionError(f"{node.location} is Redis {int(major)}, but {TOO_OLD}")
    if facts.get("mode") == "sentinel":
        raise ConnectionError(
            f"{node.location} is a Sentinel: in place of a URL, pass a function that returns "
            "coredis.Sentinel(...).primary_for(service)"
        )
    return facts


def _check_role(node: Node, facts: dict[str, Any]) -> None:
    if facts.get("role") in ("replica", "slave"):
        raise ConnectionError(f"{node.location} {REPLICA}")


async def _if_allowed(reply: Awaitable[Any]) -> Any:
    with suppress(ResponseError):
        return await reply


def _blame(dialer: Dialer, location: Location, error: Exception) -> str:
    words = dialer.describe(error)
    return words if words.startswith(str(location)) else f"{location}: {words}"


async def _watch(
    dialer: Dialer,
    nodes: Nodes,
    witnesses: Callable[[], list[Location]],
    moved_to: Callable[[Node], Awaitable[Location | None]],
    most: int | None = None,
) -> None:
    """Poll the first `most` witnesses that work, and raise when one tells of a new primary."""
    polled: set[Location] = set()
    failed_at: dict[Location, float] = {}
    successor: Location | None = None

    def chosen() -> list[Location]:
        return sorted(witnesses(), key=lambda each: failed_at.get(each, -math.inf))[:most]

    @protected
    async def poll(location: Location) -> None:
        nonlocal successor
        try:
            with anyio.fail_after(_PATIENCE) as patience:
                with closing(await dialer.open(nodes, location)) as node:
                    while location in chosen():
                        if (found := await moved_to(node)) is not None:
                            successor = found
                            tasks.cancel_scope.cancel()
                        patience.deadline = anyio.current_time() + _POLL + _PATIENCE
                        await anyio.sleep(_POLL)
        except Exception:  # a witness's trouble is no reason to leave a primary that works
            failed_at[location] = anyio.current_time()
            await anyio.sleep(_PATIENCE)
        polled.remove(location)

    async with anyio.create_task_group() as tasks:
        while True:
            for location in set(chosen()) - polled:
                polled.add(location)
                tasks.start_soon(poll, location, name="runpool failover watch")
            await anyio.sleep(_POLL)
    raise ConnectionError(f"the limiter's primary is now {successor}")


class _Owner(NamedTuple):
    """The primary of a slot, according to one node."""

    location: Location
    node_id: str
    is_speaker: bool  # whether it is that very node, which the user may know by another address


class Servers:
    """One server, or a Cluster: the first to answer says which."""

    def __init__(self) -> None:
        self._members: dict[str, Location] = {}  # of a Cluster, by id, the limiter's shard first

    async def find(self, dialer: Dialer, nodes: Nodes, tag: str) -> Primary:
        """Try node after node, without waiting long for any, until one says that it is the one."""
        slot = binascii.crc_hqx(tag.encode(), 0) % 16384
        untried = deque([*nodes.seeds, *self._members.values()])
        tried: set[Location] = set()
        owners: list[Location] = []  # as named by other nodes
        troubles: dict[Location, str] = {}
        found: list[Primary] = []

        @protected
        async def attempt(location: Location) -> None:
            node = None
            try:
                node = await dialer.open(nodes, location)
                outcome = await self._examine(dialer, nodes, node, slot)
            except Exception as error:
                troubles[location] = _blame(dialer, location, error)
            else:
                if not isinstance(outcome, Primary):
                    owners.append(outcome)
                    untried.appendleft(outcome)
                elif not found:
                    found.append(outcome)
                    node = None
                    tasks.cancel_scope.cancel()
            finally:
                if node is not None:
                    node.close()
            if any(owner in troubles for owner in owners):
                # Another node may know of a newer owner, but a frozen one will never say.
                scope = tasks.cancel_scope
                scope.deadline = min(scope.deadline, anyio.current_time() + 1)
            running.remove(location)
            pause.cancel()

        running: set[Location] = set()
        async with anyio.create_task_group() as tasks:
            while untried or running:
                if untried:
                    if (location := untried.popleft()) in tried:
                        continue
                    tried.add(location)
                    running.add(location)
                    tasks.start_soon(attempt, location, name="runpool search")
                with anyio.CancelScope() as pause:
                    await anyio.sleep(_HEAD_START)
        if found:
            return found[0]
        for owner in owners:
            if owner in troubles:
                raise ConnectionError(f"the limiter's Cluster node is {troubles[owner]}")
        if owners:
            raise ConnectionError("the Cluster's nodes do not yet agree on which has the limiter")
        raise ConnectionError("; ".join(list(troubles.values())[:3]))

    async def _examine(
        self, dialer: Dialer, nodes: Nodes, node: Node, slot: int
    ) -> Primary | Location:
        """The primary if `node` is it, and otherwise where `node` says that it is."""
        facts = await _introduce(node)
        owner = await self._owner(node, slot) if facts.get("mode") == "cluster" else None
        if owner is None:
            if node.location not in nodes.seeds:
                raise ConnectionError(f"{node.location} is no longer in the Cluster")
            _check_role(node, facts)
            return Primary(node, anyio.sleep_forever)
        if not owner.is_speaker:
            return owner.location

        def others() -> list[Location]:
            return [place for id_, place in self._members.items() if id_ != owner.node_id]

        moved_to = partial(self._moved_to, dialer, nodes, slot, owner.node_id)
        return Primary(node, partial(_watch, dialer, nodes, others, moved_to, _CLUSTER_WITNESSES))

    async def _moved_to(
        self, dialer: Dialer, nodes: Nodes, slot: int, ours: str, witness: Node
    ) -> Location | None:
        owner = await self._owner(witness, slot)
        if owner is not None and owner.node_id != ours and not owner.is_speaker:
            # The witness may be the one that is behind, so the node that it names must agree.
            with closing(await dialer.open(nodes, owner.location)) as named:
                owner = await self._owner(named, slot)
        return owner.location if owner and owner.is_speaker and owner.node_id != ours else None

    async def _owner(self, node: Node, slot: int) -> _Owner | None:
        """None if the node will not tell us. It may still be the right one."""
        replies = node.ask(b"CLUSTER", "MYID"), node.ask(b"CLUSTER", "SLOTS")
        speaker, ranges = [await _if_allowed(reply) for reply in replies]
        if ranges is None:
            return None
        ranges.sort(key=lambda each: not each[0] <= slot <= each[1])
        if not ranges or not ranges[0][0] <= slot <= ranges[0][1]:
            raise ConnectionError(f"{node.location}: no Cluster node serves the limiter's slot")
        # A node with no host is to be reached at the host that we asked.
        here = node.location.host if isinstance(node.location, TCPLocation) else "localhost"
        self._members = {
            node_id: TCPLocation(host or here, port)
            for _, _, *shard in ranges
            for host, port, node_id, *_ in shard
        }
        node_id, location = next(iter(self._members.items()))
        is_speaker = location == node.location if speaker is None else node_id == speaker
        return _Owner(location, node_id, is_speaker)


@dataclass(frozen=True)
class _Answer:
    primary: Location
    epoch: int  # rises with each failover; 0 if the Sentinel will not tell us
    sentinel: Location
    time: float

    def replaces(self, old: _Answer) -> bool:
        # Epochs start again if the Sentinels are set up anew, so none is believed for ever.
        if self.epoch > old.epoch or self.time > old.time + _SENTINEL_MEMORY:
            return True
        # Two Sentinels may spell one address differently, so only its own word corrects one.
        agrees = self.primary == old.primary or self.sentinel == old.sentinel
        return self.epoch == old.epoch and agrees


class Sentinels:
    """A primary that Sentinels name. They learn of a failover one by one, so the newest wins."""

    def __init__(self) -> None:
        self._peers: list[Location] = []
        self._newest: _Answer | None = None

    async def find(self, dialer: Dialer, nodes: Nodes, sentinels: Nodes, service: str) -> Primary:
        troubles: list[str] = []
        answers: list[_Answer] = []

        def known() -> list[Location]:
            return list(dict.fromkeys(sentinels.seeds + self._peers))

        @protected
        async def attempt(location: Location) -> None:
            try:
                with closing(await dialer.open(sentinels, location)) as sentinel:
                    answers.append(await self._ask(sentinel, service))
            except Exception as error:
                troubles.append(_blame(dialer, location, error))
            else:
                scope = tasks.cancel_scope
                scope.deadline = min(scope.deadline, anyio.current_time() + _HEAD_START)

        async with anyio.create_task_group() as tasks:
            for location in known():
                tasks.start_soon(attempt, location, name="runpool search")
        if not answers:
            raise ConnectionError(f"no Sentinel names a primary: {'; '.join(troubles[:3])}")
        node = await dialer.open(nodes, answers[-1].primary)
        _check_role(node, await _introduce(node))

        async def moved_to(sentinel: Node) -> Location | None:
            primary = (await self._ask(sentinel, service)).primary
            return None if primary == node.location else primary

        return Primary(node, partial(_watch, dialer, sentinels, known, moved_to))

    async def _ask(self, sentinel: Node, service: str) -> _Answer:
        """Ask one Sentinel, and return the newest answer that any has given."""
        # The epoch comes first, so that a failover in between cannot lend it to the old address.
        # MASTER has an address too, but that one changes a second or more later.
        questions = "MASTER", "SENTINELS", "GET-MASTER-ADDR-BY-NAME"
        replies = [sentinel.ask(b"SENTINEL", question, service) for question in questions]
        state, peers = [await _if_allowed(reply) for reply in replies[:2]]
        if not (address := await replies[2]):
            raise ConnectionError(f"{sentinel.location} knows no service called {service!r}")
        if peers:
            # Sentinels never forget one another, and a dead one's address may be given out again.
            alive = [peer for peer in peers if "s_down" not in peer["flags"]]
            others = [TCPLocation(peer["ip"], int(peer["port"])) for peer in alive]
            self._peers = [sentinel.location, *others]
        primary, epoch = TCPLocation(address[0], int(address[1])), (state or {}).get("config-epoch")
        answer = _Answer(primary, int(epoch or 0), sentinel.location, anyio.current_time())
        if self._newest is None or answer.replaces(self._newest):
            self._newest = answer
        return self._newest
