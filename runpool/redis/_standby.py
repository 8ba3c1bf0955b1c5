"""The local limiter that stands in for Redis during an outage."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

import anyio
import anyio.abc

from .._admission.ticket import RUNNING, Ticket
from .._api.limiter import Limiter
from .._base.loops import protected
from .._run.callers import Call
from .._run.options import Options

Answer = Callable[[Ticket, Exception | None], None]


class Standby:
    """For each ticket, a task waits for a slot of the local limiter and holds it."""

    tasks: anyio.abc.TaskGroup

    def __init__(self, limiter: Limiter) -> None:
        self._callers = limiter._callers
        self._admission = limiter._admission
        self._doubles: dict[Ticket, tuple[Call, anyio.CancelScope]] = {}

    def _counted(self, cost: Mapping[str, float] | None) -> dict[str, float]:
        units = {rate.unit for rate in self._admission.rates + self._admission.keys.rates}
        return {unit: amount for unit, amount in (cost or {}).items() if unit in units}

    def ask(self, ticket: Ticket, answer: Answer) -> None:
        if ticket not in self._doubles:
            options = Options(-ticket.rank, ticket.key, ticket.weight, self._counted(ticket.cost))
            double = self._callers.call(options, None, ())
            double.patient = ticket.patient
            # Shielded: the slot is held for as long as the ticket's own job needs to clean up.
            self._doubles[ticket] = double, (scope := anyio.CancelScope(shield=True))
            double.submit()
            self.tasks.start_soon(self._hold, ticket, double, scope, answer)

    @protected
    async def _hold(
        self, ticket: Ticket, double: Call, scope: anyio.CancelScope, answer: Answer
    ) -> None:
        with scope:
            try:
                await double.admitted()
            except Exception as error:
                if not scope.cancel_called:
                    answer(ticket, error)
                return
            try:
                answer(ticket, None)
                await anyio.sleep_forever()
            finally:
                double.leave(None)

    def serves(self, ticket: Ticket) -> bool:
        return ticket in self._doubles and self._doubles[ticket][0].state == RUNNING

    def correct(self, ticket: Ticket, amounts: Mapping[str, float]) -> None:
        if self.serves(ticket):
            self._admission.correct(self._doubles[ticket][0], self._counted(amounts))

    def pause(self, seconds: float, key: Hashable) -> None:
        self._admission.bind()
        self._admission.pause(seconds, key)

    def resume(self) -> None:
        self._admission.bind()
        self._admission.resume()

    def dismiss(self, ticket: Ticket) -> None:
        if ticket in self._doubles:
            self._doubles.pop(ticket)[1].cancel()

    def dismiss_waiting(self) -> None:
        for ticket in [each for each in self._doubles if not self.serves(each)]:
            self.dismiss(ticket)

    def close(self) -> None:
        for ticket in list(self._doubles):
            self.dismiss(ticket)
