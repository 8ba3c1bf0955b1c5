"""Finds waits that only outside action could end.

A task that holds nothing cannot be part of a cycle, so only the waits of holders are
recorded, in `Loop.waits`. Each comes with a function that tells a `Search` what it needs.

A deadline around a wait is no way out. The wait could only ever time out, and a generous deadline
far up the stack would turn the error into a long stall. A wait for a rate always ends, and a slot
that was entered by hand may be left by another task, so it counts as one that will come free.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias

from .errors import Deadlock
from .loops import Loop, Task, Waker

CanEnd: TypeAlias = Callable[["Search"], bool]

# Past these bounds a search gives the wait the benefit of the doubt.
_DEEPEST = 100
_MOST_STEPS = 200_000


class Search:
    """Follows who waits for whom, and stops at the first way out."""

    def __init__(self, loop: Loop) -> None:
        self._waits, self._doomed = loop.waits, loop.doomed
        self._path: set[Hashable] = set()
        self._stuck: set[Hashable] = set()  # so long as all on the path are
        self._steps = 0

    def can_finish(self, task: Task) -> bool:
        """Whether `task` can get to the end of its job."""
        wait = self._waits.get(task)
        return wait is None or task in self._doomed or self._visit(task, wait[0])

    def can_free(self, cap: Hashable, missing: float, holders: Iterable[tuple[Task, int]]) -> bool:
        """Whether the `holders` of `cap` that can finish hold `missing` slots between them."""

        def enough(_: Search) -> bool:
            freed = 0
            for task, slots in holders:
                if self.can_finish(task) and (freed := freed + slots) >= missing:
                    return True
            return False

        return missing <= 0 or self._visit((cap, missing), enough)

    def _visit(self, node: Hashable, can_end: CanEnd) -> bool:
        if node in self._path or node in self._stuck:
            return False
        self._steps += 1
        if len(self._path) > _DEEPEST or self._steps > _MOST_STEPS:
            return True
        self._path.add(node)
        found = can_end(self)
        self._path.remove(node)
        if found:
            self._stuck.clear()
        else:
            self._stuck.add(node)
        return found


def watch(loop: Loop, task: Task, can_end: CanEnd, fail: Callable[[Deadlock], object]) -> None:
    """Record that `task` starts to wait. It must take itself out of `loop.waits` afterwards."""
    if task in loop.held:
        loop.waits[task] = can_end, fail
        review(loop, [task])


def waker_for(loop: Loop, task: Task) -> Waker:
    """A waker for a recorded wait, which stops counting the moment that it is cancelled."""

    def forget() -> None:
        loop.waits.pop(task, None)

    return loop.waker(forget if task in loop.held else None)


def review(loop: Loop, tasks: Iterable[Task]) -> None:
    """Fail the waits of those `tasks` that are stuck."""
    for task in tasks:
        if task in loop.waits and not Search(loop).can_finish(task):
            _, fail = loop.waits.pop(task)
            fail(
                Deadlock(
                    "this wait can never end: the slots that it needs are all held by jobs that "
                    "are themselves waiting. Give the inner work a limiter or queue of its own, "
                    "or let a job return before the work that it adds must run"
                )
            )


class Waiters:
    """Tasks that wait for something to change. Each checks its own condition on waking."""

    __slots__ = ("wakers",)

    def __init__(self) -> None:
        self.wakers: dict[Task, Waker] = {}

    def wake(self) -> None:
        for waker in self.wakers.values():
            waker.wake()

    async def wait(self, loop: Loop, can_end: CanEnd | None = None) -> None:
        task = loop.task()
        waker = self.wakers[task] = waker_for(loop, task)
        stuck: list[Deadlock] = []

        def fail(error: Deadlock) -> None:
            stuck.append(error)
            waker.wake()

        try:
            if can_end is not None:
                watch(loop, task, can_end, fail)
            if not stuck:
                await waker.wait()
        finally:
            del self.wakers[task]
            loop.waits.pop(task, None)
        if stuck:
            raise stuck.pop()
