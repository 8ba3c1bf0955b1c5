"""A queue's failures that have reached nobody, to be raised when its block ends."""

from __future__ import annotations

import weakref
from typing import Any

from ..._base.errors import RunpoolError
from ..._values.events import logger

_LOST = "%r failed in a queue, and nobody received the error"


def log_failure(message: str, name: object, error: BaseException) -> None:
    # Given the error itself, logging would leave out one that is falsy.
    logger.error(message, name, exc_info=(type(error), error, error.__traceback__))


class Unreceived:
    """Keeps only the first hundred alive. The rest are counted, and can still be received.

    Each failure is in the end received, raised or logged. One that is none of these yet is
    logged when its owner is collected, since nobody can ask for it after that.
    """

    KEPT = 100

    def __init__(self) -> None:
        self._count = 0
        self._kept: list[object] = []
        # With each, the call that logs its failure, unless that has been done.
        self._owners: weakref.WeakKeyDictionary[Any, weakref.finalize[Any, Any] | None]
        self._owners = weakref.WeakKeyDictionary()

    def add(self, owner: Any, name: object, *, logged: bool = False) -> None:
        """`owner.error` is the failure, and `name` is what the log would call it."""
        self._count += 1
        self._owners[owner] = (
            None if logged else weakref.finalize(owner, log_failure, _LOST, name, owner.error)
        )
        if len(self._kept) < self.KEPT:
            self._kept.append(owner)

    def discard(self, owner: object) -> None:
        if self._count and owner in self._owners:
            if (log := self._owners.pop(owner)) is not None:
                log.detach()
            self._count -= 1
            self._kept = [each for each in self._kept if each is not owner]

    def take(self, *, to_raise: bool) -> Exception | None:
        """The first hundred as a group. The rest are logged, or all if it is not to be raised."""
        count, owners = self._count, list(self._owners.items())
        self._count, self._kept = 0, []
        self._owners.clear()
        if not count:
            return None
        for position, (_, log) in enumerate(owners):
            if log is not None:
                log.detach() if to_raise and position < self.KEPT else log()
        return ExceptionGroup(
            f"{count} queue job(s) failed and nobody received the error",
            [owner.error for owner, _ in owners[: self.KEPT]]
            or [RunpoolError("their errors are in the log")],
        )
