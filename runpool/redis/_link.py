"""The conversation with Redis: ops, heartbeats, the lease and reconnection.

`step.lua` describes the protocol. Everything here runs in shielded background tasks, so a
user's cancellation never lands in the middle of a command.
"""

from __future__ import annotations

import json
import math
import uuid
from typing import Any, Protocol

import anyio

from .._base.errors import RunpoolError
from .._base.loops import Loop, protected
from .._base.waits import Waiters
from .._values.events import logger
from . import _script
from . import _wire as wire
from ._client import Connection, Connector

_MOST_OPS = 256  # in one call


class StoreUnavailable(RunpoolError):
    """Redis could not be reached, or refused us."""


class Listener(Protocol):
    settings: wire.Settings

    def declare(self) -> list[dict[str, Any]]:
        """Redis is there: return every ticket that it should have."""

    def hear(self, news: dict[str, Any]) -> None: ...

    def outage(self) -> None: ...

    def lease_lost(self) -> None: ...


class Link:
    def __init__(
        self, connector: Connector, name: str, lease: float, overwrite: bool, loop: Loop
    ) -> None:
        self.name = name
        self.trouble: str | None = None  # why Redis cannot be used, during an outage
        self.latest: dict[str, Any] = {}  # the last reply
        self._connector, self.loop = connector, loop
        self._lease, self._overwrite = lease, overwrite
        self._heartbeat = lease / 6
        self._timeout = min(max(lease / 4, 0.5), 2.0)
        self._id = uuid.uuid4().hex[:16]
        self._keys = [wire.prefix(name) + part for part in ("state", "order", "leases", "timers")]

        self._outbox: list[list[Any]] = []  # ops, until Redis acknowledges them
        self._acknowledged = 0  # how many it has, ever; so each op has a number
        self._round = 0
        self._epoch: str | None = None  # of the state in Redis; None until we have joined
        self._unsure = True  # whether the next call must sync
        self._valid_until = -math.inf  # no one else can have been given our slots before this
        self._leased = False  # whether `_valid_until` has yet to be seen to pass
        self._wake_at = self._beat_at = self._reply_by = math.inf
        self._failures = 0  # connections in a row on which no call succeeded
        self._logged = self._closing = False
        self._refusal: Exception | None = None

        self._waker = loop.waker()
        self._changed = Waiters()
        self._scope = anyio.CancelScope(shield=True)
        self._patience = anyio.CancelScope()  # around the current connection
        self._alarm = anyio.CancelScope()  # where `_keep_time` sleeps

    # For the limiter

    def send(self, *op: Any) -> None:
        self._outbox.append(list(op))
        self._waker.wake()

    async def joined(self) -> None:
        while self._epoch is None:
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

    def lease_left(self) -> float:
        """Seconds until Redis may give our slots to others."""
        return max(self._valid_until + 0.1 * self._lease - anyio.current_time(), 0)

    def unavailable(self) -> StoreUnavailable:
        return StoreUnavailable(f"limiter {self.name!r} cannot use Redis: {self.trouble}")

    def close(self) -> None:
        """Give back everything, if Redis is there, and let `run` end."""
        self._scope.deadline = anyio.current_time() + (0 if self.trouble else 2 * self._timeout)
        self._closing, self.trouble = True, "its 'async with' block has ended"
        if self._epoch is None and self._round == 0:
            self._scope.cancel()
        self._waker.wake()
        self._changed.wake()

    # In the background

    @protected
    async def run(self, listener: Listener) -> None:
        self._listener = listener
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_time, name="runpool lease")
                while not await self._try_session():
                    pause = 0.02 * (2 ** min(self._failures - 1, 10) - 1)
                    await anyio.sleep(min(pause, self._heartbeat / 4, 1))
                tasks.cancel_scope.cancel()

    async def _try_session(self) -> bool:
        """Use one connection for as long as it lasts. Return whether we are finished."""
        self._unsure = True
        try:
            self._reply_by = self._remind(anyio.current_time() + 2 * self._timeout)
            with anyio.CancelScope() as self._patience:
                await self._session()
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

    async def _session(self) -> None:
        channel = f"{wire.prefix(self.name)}news:{self._id}"
        async with (
            self._connector.connect(wire.text(self.name)) as connection,
            anyio.create_task_group() as tasks,
        ):
            connection.subscribe(channel)
            script = b"EVAL", _script.SOURCE
            tasks.start_soon(self._listen, connection, name="runpool news")
            while True:
                now = anyio.current_time()
                call, self._reply_by = self._next_call(now), self._remind(now + self._timeout)
                reply = await connection.send(
                    *script, len(self._keys), *self._keys, json.dumps(call)
                )
                script = b"EVALSHA", _script.SHA.encode()
                self._reply_by = math.inf
                if not self._answered(call, json.loads(reply), now):
                    break
                while not self._needed():
                    await self._waker.wait()
            tasks.cancel_scope.cancel()

    def _needed(self) -> bool:
        if self._outbox or self._unsure or self._closing:
            return True
        return min(self._beat_at, self._wake_at) <= anyio.current_time()

    def _next_call(self, now: float) -> dict[str, Any]:
        call: dict[str, Any] = {"client": self._id, "lease": self._lease}
        if self._unsure:
            self._unsure = False
            self._round += 1
            self.trouble = self.trouble if self._closing else None
            call["sync"], call["overwrite"] = self._listener.declare(), self._overwrite
        # A sync describes the present, so every op that led to it must come first.
        call["ops"] = self._outbox[: None if "sync" in call else _MOST_OPS]
        if self._epoch is not None:
            call["epoch"] = self._epoch
        if self._wake_at <= now:
            self._wake_at = math.inf
        return call | {
            "acknowledged": self._acknowledged,
            "round": self._round,
            "heartbeat": self._heartbeat,
            "limits": self._listener.settings.text,
            "leave": self._closing and len(call["ops"]) == len(self._outbox),
        }

    def _answered(self, call: dict[str, Any], reply: dict[str, Any], sent_at: float) -> bool:
        """Take in a reply. Return whether the conversation goes on."""
        if "epoch" not in reply:  # Redis does not know us, and applied nothing
            if self._epoch is None:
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
        self._acknowledged += len(call["ops"])
        del self._outbox[: len(call["ops"])]
        self._failures, self._logged = 0, False
        self._epoch, self.latest = reply["epoch"], reply
        self._beat_at = self._remind(sent_at + self._heartbeat)
        self._valid_until, self._leased = sent_at + 0.9 * self._lease, True
        self._changed.wake()
        self._hear(reply)
        return not call["leave"]

    @protected
    async def _listen(self, connection: Connection) -> None:
        def hear(data: str | bytes) -> None:
            if (news := json.loads(data))["round"] == self._round:
                self._hear(news)

        await connection.listen(hear)

    def _hear(self, news: dict[str, Any]) -> None:
        now = anyio.current_time()
        if "wake" in news:
            self._wake_at = self._remind(min(self._wake_at, now + news["wake"]))
        if now >= self._valid_until:  # a grant this old may since have gone to someone else
            news["events"], self._unsure = [], True
            self._waker.wake()
        self._listener.hear(news)

    def _remind(self, when: float) -> float:
        if when < self._alarm.deadline:
            self._alarm.deadline = when
        return when

    @protected
    async def _keep_time(self) -> None:
        """One timer serves every deadline, so a busy link hardly ever sets it."""
        while True:
            now = anyio.current_time()
            if self._leased and now >= self._valid_until:
                self._leased, self._unsure = False, True
                self._listener.lease_lost()
            if now >= self._reply_by:
                self._patience.cancel()
            self._waker.wake()
            times = self._valid_until, self._reply_by, self._beat_at, self._wake_at
            deadline = min((time for time in times if time > now), default=math.inf)
            with anyio.CancelScope(deadline=deadline) as self._alarm:
                await anyio.sleep_forever()
