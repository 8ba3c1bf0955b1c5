"""A limiter's slots: the tokens of a capacity limiter, its own or an adopted one."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

from .._base.loops import NO_LOOP, Loop

if TYPE_CHECKING:
    import trio

    Tokens: TypeAlias = anyio.CapacityLimiter | trio.CapacityLimiter
else:  # for `typing.get_type_hints`: trio may not be installed
    Tokens = anyio.CapacityLimiter


def is_from_trio(value: object, name: str) -> bool:
    """`isinstance(value, trio.<name>)`, without importing trio."""
    return isinstance(value, getattr(sys.modules.get("trio"), name, ()))


def is_tokens(value: object) -> bool:
    return isinstance(value, anyio.CapacityLimiter) or is_from_trio(value, "CapacityLimiter")


class Slots:
    """Each holder has one token. The rest of its weight is taken off the total.

    Tokens are borrowed on behalf of nameless objects, so any holder can return any of them,
    and one that is given back stays `spare` for the next job until `return_spares`.
    """

    __slots__ = (
        "_backend",
        "_borrowed",
        "_extra",
        "_tokens",
        "adopted",
        "own_cap",
        "spare",
        "used",
    )

    def __init__(self, cap: float, adopted: Tokens | None = None) -> None:
        self.adopted = adopted is not None
        self.own_cap = cap  # an own limiter's cap; inf for an adopted one, which others may resize
        self.used = self.spare = self._extra = 0
        self._tokens: Any = anyio.CapacityLimiter(cap) if adopted is None else adopted
        self._backend = "trio" if is_from_trio(adopted, "CapacityLimiter") else None
        self._borrowed: list[object] = []

    def move_to(self, loop: Loop) -> None:
        if not self.adopted:  # a capacity limiter is tied to the first backend that uses it
            self._tokens, self._borrowed, self.spare = anyio.CapacityLimiter(self.own_cap), [], 0
        elif loop is not NO_LOOP:
            self._backend = self._backend or loop.name
            if self._backend != loop.name:
                raise RuntimeError(
                    f"the adopted CapacityLimiter belongs to {self._backend} and cannot be used "
                    f"on {loop.name}: make a new one, or pass a number as concurrency"
                )

    @property
    def cap(self) -> float:
        return self._tokens.total_tokens if self.adopted else self.own_cap

    def resize(self, cap: float) -> None:
        if not self.adopted:
            self.own_cap = cap
        self._tokens.total_tokens = max(cap - self._extra, 0)

    def free(self) -> float:
        return self._tokens.available_tokens + self.spare  # type: ignore[no-any-return]

    def take(self, weight: int) -> bool:
        # One that is heavier than an `Adaptive`'s whole limit goes when it is alone.
        if self.used + weight > self.own_cap and self.used:
            return False
        if self.spare:
            self.spare -= 1
        elif self._tokens.available_tokens >= 1:
            self._borrowed.append(borrower := object())
            self._tokens.acquire_on_behalf_of_nowait(borrower)
        else:
            return False
        self.used += weight
        if weight > 1:
            self._extra += weight - 1
            self.resize(self.own_cap)
        return True

    def give(self, weight: int) -> None:
        self.used -= weight
        if self.adopted:  # its other users may have waited longer than ours
            self._tokens.release_on_behalf_of(self._borrowed.pop())
            return
        self.spare += 1
        if weight > 1:
            self._extra -= weight - 1
            self.resize(self.own_cap)

    def return_spares(self) -> None:
        while self.spare > (not self.adopted):  # nobody else can want an own limiter's last one
            self.spare -= 1
            self._tokens.release_on_behalf_of(self._borrowed.pop())

    async def borrow(self) -> None:
        """Wait among an adopted limiter's other users for a spare token."""
        await self._tokens.acquire_on_behalf_of(borrower := object())
        self._borrowed.append(borrower)
        self.spare += 1
