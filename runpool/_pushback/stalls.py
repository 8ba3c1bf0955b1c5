"""Warns when jobs are running and none ends, as with a frozen server.

Pushback learns only from calls that end, so without a `timeout` it would wait in silence.
"""

from __future__ import annotations

import math

from .._admission.moves import Moves
from .._admission.records import RUNNING, Ticket
from .._values.events import logger

SHORTEST = 60.0  # seconds
TIMES_THE_SLOWEST = 10


class Stalls:
    def __init__(self, moves: Moves) -> None:
        self._moves = moves
        self._slowest = 0.0
        self._quiet_since = -math.inf  # the latest end, or a start while nothing was running
        self.is_idle = True  # it stays false once it has warned

    def watch(self, now: float) -> None:
        self.is_idle, self._quiet_since = False, now
        self._moves.timers.at(now + SHORTEST, self._look)

    def ended(self, ticket: Ticket, now: float) -> None:
        self._quiet_since = now
        if ticket.started is not None and now - ticket.started > self._slowest:
            self._slowest = now - ticket.started

    def _look(self) -> None:
        now = self._moves.clock.now()
        holders = self._moves.total.holders
        oldest = next((each for each in holders if each.state == RUNNING), None)
        if oldest is None:
            self.is_idle = True
            return
        since = max(self._quiet_since, oldest.started or -math.inf)
        if now < (due := since + max(SHORTEST, TIMES_THE_SLOWEST * self._slowest)):
            self._moves.timers.at(due, self._look)
            return
        which = "" if oldest.index is None else f" The oldest is at index {oldest.index}."
        text = f"{len(holders)} job(s) are running, and none has ended for {now - since:.0f} s."
        text += f"{which} If the server may freeze, give them a timeout"
        self._moves.notices.append((lambda text: logger.warning("%s", text), text))
