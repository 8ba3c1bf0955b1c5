"""`Outcomes`: what `map_settled` returns, and the summary of a batch's failures."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeVar, overload

from outcome import Error, Value

from .._base.raising import message_of
from .._base.replies.errors import read_error

R = TypeVar("R")
D = TypeVar("D")

_MOST_KINDS = 5  # that a summary describes


class Outcomes(list[Value[R] | Error]):
    """A list with a ``Value`` or an ``Error`` for each item, in input order.

    Its methods may be called any number of times, also after ``unwrap()``.
    """

    __slots__ = ()

    @overload
    def values(self) -> list[R | None]: ...
    @overload
    def values(self, default: D) -> list[R | D]: ...
    def values(self, default: object = None) -> list[Any]:
        """Each item's result, with ``default`` where one failed."""
        return [each.value if isinstance(each, Value) else default for each in self]

    def errors(self) -> dict[int, BaseException]:
        """The error of each item that failed, by its index."""
        return {index: each.error for index, each in enumerate(self) if isinstance(each, Error)}

    def raise_errors(self) -> None:
        """Raise an ``ExceptionGroup`` of the errors, if any item failed."""
        if errors := self.errors():
            distinct = {id(each): each for each in errors.values()}  # a batched call's are shared
            message = f"{len(errors):,} of {len(self):,} item(s) failed"
            raise BaseExceptionGroup(message, list(distinct.values()))

    def summary(self) -> str:
        """A few lines: how many succeeded, and the failures by class and status."""
        summary = Summary()
        for index, error in self.errors().items():
            summary.add(index, error)
        return summary.text(len(self))


class Summary:
    """It keeps only words, so that it holds on to no error's frames."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, tuple[int, str]] = {}  # index and message

    def add(self, index: int, error: BaseException) -> None:
        kind = _kind_of(error)
        self.counts[kind] += 1
        if kind not in self._first or index < self._first[kind][0]:
            self._first[kind] = index, message_of(error)

    def text(self, total: int) -> str:
        lines = [f"{total - self.counts.total():,} of {total:,} succeeded."]
        kinds = sorted(self.counts, key=lambda kind: (-self.counts[kind], self._first[kind]))
        for kind in kinds[:_MOST_KINDS]:
            index, message = self._first[kind]
            line = f"{self.counts[kind]:,} x {kind} (first at {index})"
            lines.append(f"{line}: {message}" if message else line)
        if others := kinds[_MOST_KINDS:]:
            count = sum(self.counts[kind] for kind in others)
            lines.append(f"{count:,} more, of {len(others):,} other kind(s)")
        return "\n".join(lines)


def _kind_of(error: BaseException) -> str:
    reply = read_error(error).reply if isinstance(error, Exception) else None
    name = type(error).__name__
    return name if reply is None or not reply.status else f"{name} {reply.status}"
