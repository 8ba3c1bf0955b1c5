"""Says what a cancelled call is waiting for, when that is work which cannot be interrupted."""

from __future__ import annotations

import math
import time

from .._base import checks
from .._values.events import logger

_QUIET = 60  # seconds after a line in which no other is logged about the same function


class Stragglers:
    """The calls of one function that are running in threads, or in an executor."""

    def __init__(self, fn: object, where: str) -> None:
        self.running: set[object] = set()  # not a count: loops in several threads may change it
        self._name, self._where = checks.name_of(fn), where
        self._quiet_until = -math.inf

    def report(self, reason: Exception | None = None) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _QUIET
            logger.warning(
                "%s, but %s cannot be interrupted %s: waiting for it to return (%d running)",
                reason or "a job was cancelled",
                self._name,
                self._where,
                len(self.running),
            )
