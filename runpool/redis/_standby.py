"""The local limiter that stands in for Redis during an outage."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import anyio
import anyio.abc

from .._admission.limits import GRANT
from .._admission.scheduler import Scheduler
from .._admission.ticket import RUNNING, Ticket
from .._api.limiter import Limiter
from .._base.loops import protected
from .._run.callers import Call
from .._values.options import JobOptions


class Standby:
    """For each ticket, a task waits for a slot of the local limiter and holds it."""

    tasks: anyio.abc.TaskGroup

    def __init__(self, limiter: Limiter) -> None:
        self._callers = limiter._callers
        self._scheduler = limiter._scheduler
        self._paused = False
        self._stand_ins: dict[Ticket, tuple[Call, anyio.CancelScope]] = {}

    def _counted(self, cost: Mapping[str, float] | None) -> dict[str, float]:
        limits = self._scheduler.limits
        units = {rate.unit for rate in limits.rates + limits.key_rules.rates}
        if limits.key_rules.rates_vary:
            return dict(cost or {})
        return {unit: amount for unit, amount in (cost or {}).items() if unit in units}

    def ask(self, ticket: Ticket, asker: Scheduler) -> None:
        if ticket not in self._stand_ins:
            options = JobOptions(
                -ticket.rank, ticket.key, ticket.weight, self._counted(ticket.cost)
            )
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
                if not scope.cancel_called:
                    asker.answer([(ticket, error)])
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
            self._scheduler.correct_cost(self._stand_ins[ticket][0], self._counted(amounts))

    def pause(self, seconds: float, key: Hashable) -> None:
        self._scheduler.bind()
        self._scheduler.pause(seconds, key)
        self._paused = self._paused or key is None

    def resume(self) -> None:
        """End a pause that was passed on from the shared limiter."""
        if self._paused:
            self._paused = False
            self._scheduler.bind()
            self._scheduler.resume()

    def dismiss(self, ticket: Ticket) -> None:
        if ticket in self._stand_ins:
            self._stand_ins.pop(ticket)[1].cancel()

    def dismiss_waiting(self) -> None:
        for ticket in [each for each in self._stand_ins if not self.serves(each)]:
            self.dismiss(ticket)

    def close(self) -> None:
        for ticket in list(self._stand_ins):
            self.dismiss(ticket)
