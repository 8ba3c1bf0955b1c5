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


class Line(Generic[T]):
    """Items by lowest rank, then lowest seq.

    Entries that arrive in order, as nearly all do, join a deque in O(1); the rest go to a
    heap. Removed entries stay as husks until they reach the front or outnumber the living.
    """

    __slots__ = ("_heap", "_husks", "_run", "size")

    def __init__(self) -> None:
        self._run: deque[Entry] = deque()
        self._heap: list[Entry] = []
        self._husks = 0
        self.size = 0

    def __iter__(self) -> Iterator[T]:
        """The items, in no particular order."""
        return (entry[2] for entry in chain(self._run, self._heap) if len(entry) == 3)

    def push(self, rank: float, seq: int, item: T) -> Entry:
        entry = [rank, seq, item]
        run = self._run
        if not run or run[-1] < entry:
            run.append(entry)
        else:
            heappush(self._heap, entry)
        self.size += 1
        return entry

    def first(self) -> Entry | None:
        run, heap = self._run, self._heap
        if self._husks:
            while run and len(run[0]) == 2:
                run.popleft()
                self._husks -= 1
            while heap and len(heap[0]) == 2:
                heappop(heap)
                self._husks -= 1
        if heap and (not run or heap[0] < run[0]):
            return heap[0]
        return run[0] if run else None

    def pop(self) -> T:
        """Take out the first item, which must exist."""
        if self._heap or self._husks:
            entry: Any = self.first()
            item: T = entry[2]
            self.remove(entry)
            return item
        self.size -= 1
        return self._run.popleft().pop()  # type: ignore[no-any-return]

    def remove(self, entry: Entry) -> None:
        del entry[2]
        self.size -= 1
        run = self._run
        if run and run[0] is entry:
            run.popleft()
            return
        self._husks += 1
        if self._husks > self.size + 32:
            self._run = deque(each for each in run if len(each) == 3)
            self._heap = [each for each in self._heap if len(each) == 3]
            heapify(self._heap)
            self._husks = 0
