"""A batch's input, plain or async, as pairs of index and item."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextvars import copy_context
from itertools import count, repeat
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio

from .._base.loops import Task, protected
from .._values.options import DEFAULT_OPTIONS
from .job import JobRecord, running
from .pool import Pool
from .stepping import Steps

T = TypeVar("T")

Items: TypeAlias = Iterable[T] | AsyncIterable[T]

MOST_IN_ONE_GO = 128  # items that are read before other tasks get a turn


def is_inert(items: object) -> bool:
    """Whether reading it runs none of the user's code."""
    return type(items) in (list, tuple, range)


def open_plain(items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    iterator = iter(items)
    if not is_inert(items):
        # One context for all reads, whichever worker makes them.
        iterator = map(copy_context().run, repeat(next), repeat(iterator))
    return enumerate(iterator)


class Reader(Protocol):
    """Reads an input that may take its time, and hands each item to the batch."""

    @property
    def task(self) -> Task:
        """The one that does the reading, if any."""

    def wake(self) -> None:
        """The batch may want more."""


class AsyncReader:
    """The one task that reads an async input, and closes it if it is a generator.

    An input may hold a transaction or wait for a limiter, so it is stepped, cancelled and checked
    for deadlock just as a job is.
    """

    def __init__(
        self,
        pool: Pool,
        items: AsyncIterable[Any],
        wants_more: Callable[[], bool],
        on_item: Callable[[int, Any], object],
        on_end: Callable[[BaseException], None],
    ) -> None:
        self.task: Task = None
        self._waker = pool.loop.waker()
        self._pool, self._items = pool, items
        self._wants_more, self._on_item, self._on_end = wants_more, on_item, on_end
        pool.spawn(self._run, "runpool reader")

    def wake(self) -> None:
        self._waker.wake()

    @protected
    async def _run(self) -> None:
        pool, outer_job = self._pool, running.get()
        async with pool.membership() as guard:
            self.task = guard.task
            reading = JobRecord(
                pool.scheduler, pool.submitter, None, DEFAULT_OPTIONS, self._read, (outer_job,)
            )
            await Steps(reading, guard, context=copy_context())

    async def _read(self, outer_job: Any) -> None:
        running.set(outer_job)  # to `current_job()`, the input is no job
        pool = self._pool
        # Entered first and shielded last, since a generator may have scopes of its own open.
        with anyio.CancelScope() as scope:
            source: Any = self._items
            try:
                source = aiter(source)
                for index in count():
                    while pool.open and not self._wants_more():
                        await self._waker.wait()
                    if not pool.open:
                        break
                    self._on_item(index, await anext(source))
                    pool.review_waiters()
                    if (index + 1) % MOST_IN_ONE_GO == 0:
                        await pool.loop.checkpoint()
            except BaseException as error:
                if pool.open or not isinstance(error, pool.loop.cancelled):
                    self._on_end(error)
            scope.shield = True
            if inspect.isasyncgen(source):
                await source.aclose()
