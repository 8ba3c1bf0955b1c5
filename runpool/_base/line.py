"""A priority line with cheap removal."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import chain
from typing import Any, Generic, TypeAlias, TypeVar

T = TypeVar("T")

# [rank, seq, item] while in the line, [rank, seq] once removed. No two live entries share
# a rank and seq, so comparing entries never reaches the items.
Entry: TypeAlias = list[Any]


def is_in_line(entry: Entry) -> bool:
    return len(entry) == 3


class Line(Generic[T]):
    """Items by lowest rank, then lowest seq.

    Entries that arrive in order, as nearly all do, join a deque in O(1); the rest go to a heap.
    Taking one out of the middle of either would be slow, so a removed entry only loses its item. It
    stays until it reaches the front, or such entries outnumber the rest.
    """

    __slots__ = ("_heap", "_in_order", "_removed", "size")

    def __init__(self) -> None:
        self._in_order: deque[Entry] = deque()
        self._heap: list[Entry] = []
        self._removed = 0
        self.size = 0

    def __iter__(self) -> Iterator[T]:
        """The items, in no particular order."""
        return (entry[2] for entry in chain(self._in_order, self._heap) if len(entry) == 3)

    def push(self, rank: float, seq: float, item: T) -> Entry:
        entry = [rank, seq, item]
        in_order = self._in_order
        if not in_order or in_order[-1] < entry:
            in_order.append(entry)
        else:
            heappush(self._heap, entry)
        self.size += 1
        return entry

    def first(self) -> Entry | None:
        in_order, heap = self._in_order, self._heap
        if self._removed:
            while in_order and len(in_order[0]) == 2:
                in_order.popleft()
                self._removed -= 1
            while heap and len(heap[0]) == 2:
                heappop(heap)
                self._removed -= 1
        if heap and (not in_order or heap[0] < in_order[0]):
            return heap[0]
        return in_order[0] if in_order else None

    def pop(self) -> T:
        """Take out the first item, which must exist."""
        if self._heap or self._removed:
            entry: Any = self.first()
            item: T = entry[2]
            self.remove(entry)
            return item
        self.size -= 1
        return self._in_order.popleft().pop()  # type: ignore[no-any-return]

    def remove(self, entry: Entry) -> None:
        del entry[2]
        self.size -= 1
        in_order = self._in_order
        if in_order and in_order[0] is entry:
            in_order.popleft()
            return
        self._removed += 1
        if self._removed > self.size + 32:
            self._in_order = deque(each for each in in_order if len(each) == 3)
            self._heap = [each for each in self._heap if len(each) == 3]
            heapify(self._heap)
            self._removed = 0
