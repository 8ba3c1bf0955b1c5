"""Lets the search for deadlocks follow a wait through a thread.

The engine knows only tasks. A job that runs in a thread has a stand-in for one: the worker of its
map, or its `ThreadJob`. Whatever the thread then waits for is a loop call, with a task of its own.
So while a thread is blocked, we record that the stand-ins of its jobs wait for that loop call.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._base import waits
from .._base.errors import Deadlock
from .._base.loops import Loop, Task, current_loop
from .._run.job import JobRecord


class _Here(threading.local):
    def __init__(self) -> None:
        self.jobs: list[JobRecord] = []  # those that cannot end while this thread is blocked


here = _Here()


class _LoopCalls:
    """What one stand-in waits for. There are several if its thread runs a map."""

    def __init__(self, loop: Loop, stand_in: Task) -> None:
        self.tasks: list[Task] = []
        self._loop, self._stand_in = loop, stand_in

    def __call__(self, search: waits.Search) -> bool:
        return all(map(search.can_finish, self.tasks))

    def record(self) -> None:
        self._loop.waits[self._stand_in] = self, self._fail

    def _fail(self, _: Deadlock) -> None:
        self.record()  # it is a loop call's wait that must fail
        waits.review(self._loop, self.tasks[::-1])


@contextmanager
def awaited_by(jobs: Sequence[JobRecord]) -> Iterator[None]:
    """Record that `jobs` wait for the current task, for the length of a block."""
    loop = current_loop()
    task = loop.task()
    on_this_loop = [job.task for job in jobs if job.scheduler.loop is loop]
    waiting: dict[Task, _LoopCalls] = {}
    for stand_in in filter(None, on_this_loop):
        loop_calls = (
            loop.waits[stand_in][0] if stand_in in loop.waits else _LoopCalls(loop, stand_in)
        )
        if isinstance(loop_calls, _LoopCalls) and stand_in not in waiting:
            loop_calls.tasks.append(task)
            loop_calls.record()
            waiting[stand_in] = loop_calls
    loop.held.setdefault(task, []).append(None)  # or its own waits would not be recorded
    try:
        yield
    finally:
        loop.let_go(task, None)
        for stand_in, loop_calls in waiting.items():
            loop_calls.tasks.remove(task)
            if not loop_calls.tasks:
                loop.waits.pop(stand_in, None)
