"""Whether a worker's task can run another job without either job being able to tell.

A task for each job would cost several times what a plain map spends in all. But libraries keep
state by task: SQLAlchemy's scoped sessions, the owner of a lock, a callback for when it ends. To
do so they must refer to the task, or put something on it, and both can be counted. So a worker
goes on only while those counts are what they were when it began.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from gc import get_referents
from itertools import count
from typing import Any
from weakref import getweakrefcount, ref

from ..._base.loops import Loop

_COUNTS_REFERENCES = hasattr(sys, "getrefcount")
_HARMLESS_FACTORIES = (None, getattr(asyncio, "eager_task_factory", None))


def needs_a_task_each(loop: Loop) -> bool:
    """Whether every job must have a new task, made in the context of whoever submitted it.

    A task factory, such as Sentry's, sets things up for each task that we cannot see.
    """
    return loop.task_factory() not in _HARMLESS_FACTORIES or not _COUNTS_REFERENCES


def footprint(loop: Loop, task: Any) -> Callable[[], int]:
    """A function whose answer changes when someone keeps state by `task`, or cancels it."""
    if not _COUNTS_REFERENCES:
        return count().__next__
    return (_AsyncioFootprint if loop.name == "asyncio" else _Footprint)(task).count


# Classes, since a closure is ten objects for the collector, and some jobs need a worker each.


class _Footprint:
    """For trio, whose tasks take no attributes and no callbacks."""

    __slots__ = ("_name", "_task")

    def __init__(self, task: Any) -> None:
        self._task, self._name = task, task.name

    def count(self) -> int:
        # The count of its name falls if it is renamed. The shift keeps that from hiding a rise.
        task = self._task
        return sys.getrefcount(task) + getweakrefcount(task) + (sys.getrefcount(self._name) << 16)


class _AsyncioFootprint:
    __slots__ = ("_name", "_shared", "_task")

    def __init__(self, task: Any) -> None:
        self._task, self._name = task, task.get_name()
        # All plain weak references to an object are one object, so its own count must be watched.
        self._shared = ref(task)

    def count(self) -> int:
        task, references = self._task, sys.getrefcount
        return (  # type: ignore[no-any-return]
            references(task)
            + getweakrefcount(task)
            + references(self._shared)
            + len(get_referents(task))  # grows with an attribute or a done callback
            + task.cancelling()
            + (references(self._name) << 16)
        )
