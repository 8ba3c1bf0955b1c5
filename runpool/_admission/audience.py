"""Those who watch a limiter or a queue. `reporting.py` decides what they are told."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .._base import checks
from .._values.events import Event, logger


class Audience:
    """Those who listen to one limiter or queue, and the levels that they were last told of."""

    def __init__(self, touched: dict[Audience, None]) -> None:
        self.subscribers: dict[object, Callable[[Event], object]] = {}
        self.predicates: dict[object, Callable[[Any], object]] = {}  # see `wait_until`
        self.has_waiting = self.has_work = self.rate_limited = False
        self.cost_group: CostGroup | None = None
        self._touched = touched

    def touch(self) -> None:
        """Note that its statistics may have changed. No other audience is looked at."""
        self._touched[self] = None

    def emit(self, event: Event) -> None:
        for token, callback in self.subscribers.copy().items():
            try:
                # An earlier one may have unsubscribed it.
                if token in self.subscribers and (result := callback(event)) is not None:
                    checks.not_coroutine("a subscriber", result)
            except Exception:
                logger.exception("a subscriber failed on the %r event", event.kind)


class CostGroup:
    """Audiences whose next tickets cost the same, so that the rates hold back all or none."""

    def __init__(self, name: Hashable, cost: Mapping[str, float] | None) -> None:
        self.name, self.cost = name, cost
        self.audiences: dict[Audience, None] = {}
        self.rate_limited = False
