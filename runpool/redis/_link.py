"""The conversation with Redis: ops, heartbeats, the lease and reconnection.

`step.lua` describes the protocol. Everything here runs in shielded background tasks, so a
user's cancellation never lands in the middle of a command.
"""

from __future__ import annotations

import json
import math
import uuid
from collections import deque
from collections.abc import Awaitable
from typing import Any, NamedTuple, Protocol

import anyio

from .._base.errors import RunpoolError
from .._base.loops import Loop, protected
from .._base.waits import Waiters
from .._values.events import logger
from . import _script
from . import _wire as wire
from ._client import Connection, Connector
from ._timing import Timing

_MOST_OPS = 256  # in one call
# While a call is in flight, the next waits this long for it. On a fast link ops thus gather into
# few calls, and on a slow one no release has to sit out someone else's round trip.
_GATHER = 0.003

_OLD_LAYOUT = (
    "processes of runpool 0.1.0 are using this name, and cannot share a limit with later versions: "
    "stop them all and then start the new ones. Spent rates and pauses carry over"
)


class StoreUnavailable(RunpoolError):
    """Redis could not be reached, or refused us."""


class Listener(Protocol):
    settings: wire.Settings
    version: int  # of `settings`
    follows_pauses: bool  # whether it wants `hear_pauses` to be called

    def declare(self) -> list[dict[str, Any]]:
        """Redis is there: return every ticket that it should have."""

    def hear(self, news: dict[str, Any]) -> None: ...

    def hear_pauses(self, pauses: dict[str, float], complete: bool) -> None:
        """Seconds by key, or 0 for a pause that has ended. If `complete`, there are no others."""

    def start_due(self, now: float) -> float:
        """Accept the grants whose time has come, and return when the next one's does."""

    def outage(self) -> None: ...

    def lease_lost(self) -> None: ...


class _InFlight(NamedTuple):
    call: dict[str, Any]
    sent_at: float
    reply: Awaitable[Any]


class Link:
    def __init__(
        self, connector: Connector, name: str, lease: float, overwrite: bool, loop: Loop
    ) -> None:
        self.name, self.loop = name, loop
        self.trouble: str | None = None  # why Redis cannot be used, during an outage
        self.latest: dict[str, Any] = {}  # the last reply
        self.timing = Timing(lease)
        self._connector, self._lease, self._overwrite = connector, lease, overwrite
        self._heartbeat = lease / 6
        self._timeout = min(max(lease / 4, 0.5), 2.0)
        self._id = uuid.uuid4().hex[:16]
        self._keys = [wire.prefix(name) + part for part in ("state", "order")]
        self._keys += [wire.prefix(name, layout=1) + part for part in ("state", "leases")]

        self._outbox: list[list[Any]] = []  # ops, until Redis acknowledges them
        self._acknowledged = 0  # how many it has, ever; so each op has a number
        self._sent = 0  # how many of the outbox have been sent on this connection
        self._in_flight: deque[_InFlight] = deque()
        self._round = 0
        self._first_limits = ""  # those that the name was created with
        self._epoch: str | None = None  # of the state in Redis; None until we have joined
        self._unsure = True  # whether the next call must sync
        self._leased = False  # whether the lease's end has yet to be seen to pass
        self._call_at = math.inf  # when the next call is due, even with nothing to say
        self._reply_by = math.inf
        self._failures = 0  # connections in a row on which no call succeeded
        self._logged = self._closing = False
        self._refusal: Exception | None = None

        self._sender, self._receiver = loop.waker(), loop.waker()
        self._changed = Waiters()
        self._scope = anyio.CancelScope(shield=True)
        self._patience = anyio.CancelScope()  # around the current connection
        self._alarm = anyio.CancelScope()  # where `_keep_time` sleeps
        self._alarm_at = math.inf

    # For the limiter

    def continue_from(self, parents: Link) -> None:
        self._epoch, self._first_limits = parents._epoch, parents._first_limits
        self._overwrite = False

    def send(self, *op: Any) -> None:
        self._outbox.append(list(op))
        self._sender.wake()

    async def joined(self) -> None:
        while self._epoch is None or (self.latest["roll_call"] and self.trouble is None):
            if self._refusal is not None:
                raise self._refusal
            await self._changed.wait(self.loop)

    async def request(self, *op: Any) -> None:
        """Send `op`, and wait until Redis has applied it."""
        await self.loop.checkpoint()
        if self.trouble is None:
            self.send(*op)
            sent, number = self._outbox[-1], self._acknowledged + len(self._outbox)
            try:
                while self.trouble is None:
                    if self._acknowledged >= number:
                        return
                    await self._changed.wait(self.loop)
            finally:
                sent[:] = ["look"]  # whoever was told that it failed does not want it done later
        raise self.unavailable()

    def unavailable(self) -> StoreUnavailable:
        return StoreUnavailable(f"limiter {self.name!r} cannot use Redis: {self.trouble}")

    def remind(self, when: float) -> float:
        """Have `_keep_time` look at its deadlines by then."""
        if when < self._alarm_at:
            self._alarm_at, self._alarm.deadline = when, self.loop.deadline(when)
        return when

    def close(self) -> None:
        """Give back everything, if Redis is there, and let `run` end."""
        self._scope.deadline = anyio.current_time() + (0 if self.trouble else 2 * self._timeout)
        self._closing, self.trouble = True, "its 'with' block has ended. Use it only inside that"
        if self._epoch is None and self._round == 0:
            self._scope.cancel()
        self._sender.wake()
        self._changed.wake()

    # Connections

    @protected
    async def run(self, listener: Listener) -> None:
        self._listener = listener
        self._first_limits = self._first_limits or listener.settings.text
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_time, name="runpool lease")
                while not await self._try_connection():
                    pause = 0.02 * (2 ** min(self._failures - 1, 10) - 1)
                    await anyio.sleep(min(pause, self._heartbeat / 4, 1))
                tasks.cancel_scope.cancel()

    async def _try_connection(self) -> bool:
        """Use one connection for as long as it lasts. Return whether we are finished."""
        self._unsure = True
        try:
            self._reply_by = self.remind(self.loop.time() + 2 * self._timeout)
            with anyio.CancelScope() as self._patience:
                await self._converse()
                return True
            trouble = "it did not answer in time"
        except Exception as error:
            trouble = self._connector.describe(error)
        self._failures, self._reply_by = self._failures + 1, math.inf
        if self._epoch is None:
            self.trouble = trouble
            self._refusal = self._refusal or self.unavailable()
            self._changed.wake()
            return True
        # One dropped connection is no outage: the next may work at once.
        if self._failures > 1 and self.trouble is None:
            self.trouble = trouble
            if not self._logged:
                logger.warning("limiter %r has lost Redis: %s", self.name, trouble)
            self._logged = True
            self._changed.wake()
            self._listener.outage()
        return False

    async def _converse(self) -> None:
        self._in_flight.clear()
        self.timing.forget_server()
        async with (
            self._connector.connect(wire.text(self.name)) as connection,
            anyio.create_task_group() as tasks,
        ):
            self._channels = f"{wire.prefix(self.name)}news:{connection.database}:"
            wanted = [self._id, "all", *(["pauses"] if self._listener.follows_pauses else [])]
            connection.subscribe(*(self._channels + each for each in wanted))
            tasks.start_soon(self._listen, connection, name="runpool news")
            tasks.start_soon(self._send_calls, connection, name="runpool calls")
            while True:
                while not self._in_flight:
                    await self._receiver.wait()
                reply = await self._in_flight[0].reply
                call, sent_at, _ = self._in_flight.popleft()
                self._reply_by = math.inf
                if self._in_flight:
                    self._reply_by = self.remind(self.loop.time() + self._timeout)
                if not self._answered(call, json.loads(reply), sent_at):
                    break
                if self._has_news():
                    self._sender.wake()
            tasks.cancel_scope.cancel()

    # Calls

    def _has_news(self) -> bool:
        if self._sent < len(self._outbox) or self._unsure or self._closing:
            return True
        return self._call_at <= self.loop.time()

    @protected
    async def _send_calls(self, connection: Connection) -> None:
        script = b"EVAL", _script.SOURCE  # which also loads it, should this server not have it
        while True:
            while not self._has_news() or self._must_wait():
                await self._sender.wait()
                if self._sent == len(self._outbox):
                    # The news that asks for a call often grants a job too. Let that job take its
                    # first step, or its start or release would wait behind an empty call.
                    await self.loop.checkpoint()
            now = self.loop.time()
            call = self._next_call(now)
            keys = self._keys + self._old_keys(call)
            reply = connection.send(*script, len(keys), *keys, json.dumps(call))
            script = b"EVALSHA", _script.SHA.encode()
            if not self._in_flight:
                self._reply_by = self.remind(now + self._timeout)
            self._in_flight.append(_InFlight(call, now, reply))
            self._receiver.wake()

    def _must_wait(self) -> bool:
        if not self._in_flight:
            return False
        last = self._in_flight[-1]
        if (
            "sync" in last.call
            or last.call["leave"]
            or self._unsure
            or self.timing.round_trip < _GATHER
        ):
            return True  # for its reply
        if too_soon := self.loop.time() < last.sent_at + _GATHER:
            self.remind(last.sent_at + _GATHER)
        return too_soon

    def _next_call(self, now: float) -> dict[str, Any]:
        call: dict[str, Any] = {}
        if self._unsure:
            self._unsure, self._sent = False, 0
            self._round += 1
            self.trouble = self.trouble if self._closing else None
            call["sync"], call["overwrite"] = self._listener.declare(), self._overwrite
            call["follows_pauses"] = self._listener.follows_pauses
        if self._epoch is not None:
            call["epoch"], call["earliest"] = self._epoch, self.timing.its_earliest(now)
        # A sync describes the present, so every op that led to it must come first.
        first = self._sent
        ops = self._outbox[first : None if "sync" in call else first + _MOST_OPS]
        self._sent += len(ops)
        self._call_at = self.remind(now + self._heartbeat)
        return call | {
            "client": self._id,
            "channels": self._channels,
            "round": self._round,
            "ops": ops,
            "sent_before": self._acknowledged + first,
            "acknowledged": self._acknowledged,
            "clock": now,
            "lease": self._lease,
            "heartbeat": self._heartbeat,
            "round_trip": self.timing.round_trip,
            "slack": self.timing.slack,
            "limits": self._listener.settings.text,
            "version": self._listener.version,
            "first_limits": self._first_limits,
            "leave": self._closing and self._sent == len(self._outbox),
        }

    def _old_keys(self, call: dict[str, Any]) -> list[str]:
        """The keys of layout 1 whose contents this call could depend on, for it to take over."""
        overall, keyed = self._listener.settings.rate_ids
        tickets = [op[1] for op in call["ops"] if op[0] == "ask"] + call.get("sync", [])
        wanted = {
            ticket["key"]: keyed or wire.rate_ids_in(ticket.get("limits", ""))
            for ticket in tickets
            if "key" in ticket
        }
        if "sync" in call:
            wanted[""] = overall
        for op in call["ops"]:
            if op[0] == "limits":
                wanted[""] = overall + wire.Settings.loads(op[2]).rate_ids[0]
            elif op[0] == "resume":  # or an old pause would be taken over after its end
                wanted.setdefault(op[1], [])
        return [old for key, ids in wanted.items() for old in wire.old_keys(self.name, key, ids)]

    def _answered(self, call: dict[str, Any], reply: dict[str, Any], sent_at: float) -> bool:
        """Take in a reply. Return whether the conversation goes on."""
        if "epoch" not in reply:  # Redis is not sure of us, and applied nothing
            if "old_layout" in reply:
                raise ConnectionError(_OLD_LAYOUT)
            if self._epoch is None and "limits" in reply:
                self._refusal = ValueError(
                    f"limiter {self.name!r} is in use with {wire.Settings.loads(reply['limits'])}, "
                    f"but this process asks for {self._listener.settings}: use the same limits, "
                    "another name, or overwrite=True"
                )
                self._changed.wake()
                return False
            self._unsure = True
            return True
        if self._logged:
            logger.warning("limiter %r has Redis back", self.name)
        applied = call["sent_before"] + len(call["ops"]) - self._acknowledged
        del self._outbox[:applied]
        self._acknowledged, self._sent = self._acknowledged + applied, self._sent - applied
        self._failures, self._logged, self._leased = 0, False, True
        if reply["epoch"] != self._epoch:
            self.timing.forget_server()
        self._epoch, self.latest = reply["epoch"], reply
        self.timing.measure(sent_at, reply["now"], self.loop.time())
        self._changed.wake()
        self._hear(reply)
        return not call["leave"]

    # News

    @protected
    async def _listen(self, connection: Connection) -> None:
        def hear(data: str | bytes) -> None:
            news = json.loads(data)
            if "pauses" in news:
                self._listener.hear_pauses(news["pauses"], "complete" in news)
            elif "round" not in news:  # to all who listen: the state has been lost
                self._call_at = -math.inf
                self._sender.wake()
            elif news["round"] == self._round:
                self._hear(news)

        await connection.listen(hear)

    def _hear(self, news: dict[str, Any]) -> None:
        now = self.loop.time()
        self._first_limits = news.get("first_limits", self._first_limits)
        if "wake" in news:
            self._call_at = min(self._call_at, now + news["wake"])
            self.remind(self._call_at) if self._call_at > now else self._sender.wake()
        if now >= self.timing.safe_until:  # a grant this old may since have gone to someone else
            news["events"], self._unsure = [], True
            self._sender.wake()
        self._listener.hear(news)

    @protected
    async def _keep_time(self) -> None:
        """One timer serves every deadline, so a busy link hardly ever sets it."""
        while True:
            now = self.loop.time()
            if self._leased and now >= self.timing.safe_until:
                self._leased, self._unsure = False, True
                self._listener.lease_lost()
            if now >= self._reply_by:
                self._patience.cancel()
            self._sender.wake()
            next_start = self._listener.start_due(now)
            times = self.timing.safe_until, self._reply_by, self._call_at, next_start
            self._alarm_at = min((time for time in times if time > now), default=math.inf)
            with anyio.CancelScope(deadline=self.loop.deadline(self._alarm_at)) as self._alarm:
                await anyio.sleep_forever()
