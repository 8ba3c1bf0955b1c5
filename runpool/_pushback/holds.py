"""Tells users what pushback does, and why nothing seems to happen, without filling the log.

A *hold* is a long wait that the user did not ask for. Each has a cause, such as an outage. Holds of
one cause that overlap or follow closely, as those of a thousand keys do, get one warning,
and one more if the hold goes on past the time that was announced.
"""

from __future__ import annotations

import math
import time
from functools import partial
from typing import Any

from .._admission.moves import Moves
from .._admission.records import Scope
from .._base import checks
from .._values.events import Event, EventKind, logger

LONG = 10.0  # seconds. A shorter wait needs no explaining.
QUIET = 60.0  # seconds from one warning to the next, and from one hold to another of its cause


class Holds:
    def __init__(self, moves: Moves) -> None:
        self._moves = moves
        self._latest: dict[str, tuple[str, float, int]] = {}  # by cause: text, end, scope's id
        self._unwarned: dict[str, None] = {}
        self._warned_at = -math.inf

    def explain(self, scope: Scope, cause: str, why: str, until: float, now: float) -> None:
        whose = "the server" if scope.key is None else f"the server of {checks.show(scope.key)}"
        if until < math.inf:  # else `give_up` is endless
            clock = time.strftime("%H:%M:%S", time.localtime(time.time() + min(until - now, 1e9)))
            why += f", until {clock} ({until - now:.0f} s from now)"
        if cause not in self._latest or now > self._latest[cause][1] + QUIET:
            self._unwarned[cause] = None
            self._moves.timers.at(max(now, self._warned_at + QUIET), self._warn)
        self._latest[cause] = f"waiting for {whose}: {why}", until, id(scope)

    def _warn(self) -> None:
        now = self._moves.clock.now()
        texts = [self._latest[each][0] for each in self._unwarned if self._latest[each][1] > now]
        for cause in self._unwarned:
            _, until, owner = self._latest[cause]
            if now < until < math.inf:
                self._moves.timers.at(until + LONG, partial(self._warn_if_overdue, cause, owner))
        self._unwarned.clear()
        if texts:
            self._log("; ".join(texts), now)

    def _warn_if_overdue(self, cause: str, announced_owner: int) -> None:
        now, (text, until, owner) = self._moves.clock.now(), self._latest[cause]
        if owner == announced_owner and until > now and cause not in self._unwarned:
            self._log(f"still {text}", now)

    def _log(self, text: str, now: float) -> None:
        self._warned_at = now
        self._moves.notices.append((lambda text: logger.warning("%s", text), text))

    def end(self, scope: Scope, causes: tuple[str, ...], now: float) -> None:
        for cause, (text, until, owner) in self._latest.items():
            if cause in causes and owner == id(scope):
                self._latest[cause] = text, min(until, now), owner

    def tell_breaker(self, scope: Scope, error: Exception | None) -> None:
        """`error` is what has opened it, or None if it is closed. Only a change is told."""
        if scope.is_broken != (error is not None):
            scope.is_broken = error is not None
            kind: EventKind = "breaker_closed" if error is None else "breaker_opened"
            self.tell(scope, Event(kind, key=scope.key, error=error))

    def tell(self, scope: Any, event: Event) -> None:
        self._moves.reporter.tell(event, *[scope] if scope in self._moves.submitters else [])

    def present(self, now: float) -> list[str]:
        return [text for text, until, _ in list(self._latest.values()) if until > now]
