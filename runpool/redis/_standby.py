"""The local limiter that stands in for Redis during an outage.

It follows the shared pauses all along, since an outage may begin before one ends. Redis names a key
as `wire.key` does, which cannot be undone, so a key's pause reaches the local limiter only when a
job shows which key that is.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial

import anyio
import anyio.abc

from .._admission.alarm import Timers
from .._admission.limits import GRANT
from .._admission.records import RUNNING, Ticket
from .._admission.scheduler import Scheduler
from .._api.limiter import Limiter
from .._base.line import Entry
from .._base.loops import protected
from .._run.calls.call import Call
from .._values.options import JobOptions
from . import _wire as wire

_LEEWAY = 1.0  # seconds by which our reckoning of a pause's end may differ from Redis's


class Standby:
    """For each ticket, a task waits for a slot of the local limiter and holds it."""

    tasks: anyio.abc.TaskGroup

    def __init__(self, limiter: Limiter) -> None:
        self._callers = limiter._callers
        self._scheduler = limiter._scheduler
        self._pause_timers = Timers()
        self._pauses: dict[str, Entry] = {}  # by `wire.key`: the timer for its end
        self._passed_on: dict[str, Hashable] = {}  # those of them that the local limiter has had
        self._stand_ins: dict[Ticket, tuple[Call, anyio.CancelScope]] = {}

    def ask(self, ticket: Ticket, asker: Scheduler) -> None:
        if ticket not in self._stand_ins:
            self._pass_on(ticket.key)
            cost = self._scheduler.limits.counted(ticket.cost)
            options = JobOptions(-ticket.rank, ticket.key, ticket.weight, cost)
            stand_in = self._callers.submit(options, ticket.may_wait)
            # Shielded: the slot is held for as long as the ticket's own job needs to clean up.
            self._stand_ins[ticket] = stand_in, (scope := anyio.CancelScope(shield=True))
            self.tasks.start_soon(self._hold, ticket, stand_in, scope, asker)

    @protected
    async def _hold(
        self, ticket: Ticket, stand_in: Call, scope: anyio.CancelScope, asker: Scheduler
    ) -> None:
        with scope:
            try:
                await self._callers.begin(stand_in, self._hold.__code__)
            except Exception as error:
                if scope.cancel_called:
                    return
                refusal = ticket.refusal() if isinstance(error, anyio.WouldBlock) else error
                if refusal is None:  # `max_pending` has room for it
                    self.dismiss(ticket)
                    self.ask(ticket, asker)
                asker.answer([] if refusal is None else [(ticket, refusal)])
                return
            try:
                asker.answer([(ticket, GRANT)])
                await anyio.sleep_forever()
            finally:
                await self._callers.leave(None, stand_in)

    def serves(self, ticket: Ticket) -> bool:
        return ticket in self._stand_ins and self._stand_ins[ticket][0].state == RUNNING

    def correct(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        if self.serves(ticket):
            counted = self._scheduler.limits.counted(amounts)
            self._scheduler.correct_cost(self._stand_ins[ticket][0], counted)

    def pause(self, seconds: float, key: Hashable) -> None:
        """A job of this process has asked for it, and Redis may not be there to tell us."""
        self._note_pause(wire.key(key), seconds)
        self._pass_on(key)

    def follow(self, pauses: Mapping[str, float], complete: bool = False) -> None:
        """Take in what `Listener.hear_pauses` is told."""
        if complete:
            now = anyio.current_time()
            for name, timer in list(self._pauses.items()):
                # We may have missed a resume, and even a shorter pause that followed it.
                if name not in pauses or timer[0] > now + pauses[name] + _LEEWAY:
                    self._resume(name)
        for name, seconds in pauses.items():
            if seconds:
                self._note_pause(name, seconds)
                if name == "" or name in self._passed_on:
                    self._pass_on(self._passed_on.get(name))
            elif name in self._pauses:
                self._resume(name)

    def _resume(self, name: str) -> None:
        if name in self._passed_on:
            self._scheduler.bind()
            with suppress(Exception):  # see `_pass_on`
                self._scheduler.controls.resume(self._passed_on[name])
        self._forget_pause(name)

    def forget_past_pauses(self) -> None:
        if self._pauses:
            self._pause_timers.fire(anyio.current_time())

    def _note_pause(self, name: str, seconds: float) -> None:
        self.forget_past_pauses()
        until = anyio.current_time() + seconds
        if (timer := self._pauses.get(name)) is not None:
            until = max(until, timer[0])
            self._pause_timers.cancel(timer)
        self._pauses[name] = self._pause_timers.at(until, partial(self._forget_pause, name))

    def _forget_pause(self, name: str) -> None:
        self._pause_timers.cancel(self._pauses.pop(name))
        self._passed_on.pop(name, None)

    def _pass_on(self, key: Hashable) -> None:
        timer = self._pauses.get(name := wire.key(key))
        if timer is not None and (left := timer[0] - anyio.current_time()) > 0:
            self._scheduler.bind()
            # If the local limiter's own function fails for this key, so will the key's jobs.
            with suppress(Exception):
                self._scheduler.controls.pause(left, key)
                self._passed_on[name] = key

    def dismiss(self, ticket: Ticket) -> None:
        if ticket in self._stand_ins:
            self._stand_ins.pop(ticket)[1].cancel()

    def dismiss_waiting(self) -> None:
        for ticket in [each for each in self._stand_ins if not self.serves(each)]:
            self.dismiss(ticket)

    def close(self) -> None:
        for ticket in list(self._stand_ins):
            self.dismiss(ticket)
        self.follow({}, complete=True)  # nobody would be left to resume it
