"""A queue's failures that have reached nobody, to be raised when its block ends."""

from __future__ import annotations

import weakref
from typing import Any

from ._errors import RunpoolError


class Unreceived:
    """Keeps only the first hundred alive. The rest are counted, and can still be received."""

    KEPT = 100

    def __init__(self) -> None:
        self._count = 0
        self._kept: list[object] = []
        self._owners: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def add(self, owner: object) -> None:
        """`owner.error` is the failure."""
        self._count += 1
        self._owners[owner] = None
        if len(self._kept) < self.KEPT:
            self._kept.append(owner)

    def discard(self, owner: object) -> None:
        if self._count and owner in self._owners:
            del self._owners[owner]
            self._count -= 1
            self._kept = [each for each in self._kept if each is not owner]

    def take(self) -> Exception | None:
        count, errors = self._count, [owner.error for owner in self._owners][: self.KEPT]
        self._count, self._kept = 0, []
        self._owners.clear()
        if not count:
            return None
        return ExceptionGroup(
            f"{count} queue job(s) failed and nobody received the error",
            errors or [RunpoolError("their errors are in the log")],
        )
