"""A map's input, plain or async, as pairs of index and item."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator
from contextvars import copy_context
from itertools import count, repeat
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio

from ..._base.loops import Task, protected
from ..._base.raising import is_only_cancellation
from ..._values.options import DEFAULT_OPTIONS
from ..job import JobRecord, running
from ..tasks.pool import Pool
from ..tasks.stepping import Steps

T = TypeVar("T")

Items: TypeAlias = Iterable[T] | AsyncIterable[T]

MOST_IN_ONE_GO = 128  # items that are read before other tasks may run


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
    """Reads an input that may take its time, and hands each item to the map."""

    @property
    def task(self) -> Task:
        """The one that does the reading, if any."""

    def wake(self) -> None:
        """The map may want more."""


class AsyncReader:
    """The one task that reads an async input, and closes it if it is a generator.

    An input may hold a transaction or wait for a limiter, so it is stepped, cancelled and checked
    for deadlock just as a job is. For the same reason no other task may read it: a generator's
    timeouts and cancel scopes belong to the task that entered them.

    A worker whose job has returned can `ask` for the next item, and wait a pass of the loop for it.
    That lets it load the item into the same record, as it does with a plain input.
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
        self.asked = 0  # workers that are in `ask`
        self.fetched: deque[tuple[int, Any]] = deque()  # items that were read for those
        self.is_parked = False  # whether it waits to be needed, and not for the input
        self._waker = pool.loop.waker()
        self._pool, self._items = pool, items
        self._wants_more, self._on_item, self._on_end = wants_more, on_item, on_end
        pool.start_member(self._run, "runpool reader")

    def wake(self) -> None:
        self._waker.wake()

    async def ask(self) -> None:
        """Wait just long enough for an item that is ready to be put in `fetched`.

        It raises no cancellation, or the worker would lose the result that it holds. The worker
        will see that it is cancelled.
        """
        loop = self._pool.loop
        self.asked += 1
        self._waker.wake()
        try:
            await loop.checkpoint()
            if self.is_parked and not self.fetched:  # trio runs the tasks of one pass in any order
                await loop.checkpoint()
        except loop.cancelled:
            pass
        finally:
            self.asked -= 1
            if not self.asked and self._wants_more():  # a slot has come free meanwhile
                self._waker.wake()

    def hand_in(self, *, but_for: int) -> None:
        """Submit the fetched items as new jobs, leaving `but_for` for the workers in `ask`."""
        while len(self.fetched) > but_for:
            self._on_item(*self.fetched.popleft())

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
        pool, fetched = self._pool, self.fetched
        # Entered first and shielded last, since a generator may have scopes of its own open.
        with anyio.CancelScope() as scope:
            source: Any = self._items
            try:
                source = aiter(source)
                for index in count():
                    while pool.open and not (
                        self.asked > len(fetched) if self.asked else self._wants_more()
                    ):
                        self.is_parked = True
                        await self._waker.wait()
                        self.is_parked = False
                    if not pool.open:
                        break
                    fetched.append((index, await anext(source)))
                    if not self.asked:
                        self.hand_in(but_for=0)
                        pool.review_waiters()
                        if (index + 1) % MOST_IN_ONE_GO == 0:
                            await pool.loop.checkpoint()
            except BaseException as error:
                self.is_parked = False
                self.hand_in(but_for=0)
                if pool.open or not is_only_cancellation(error, pool.loop.cancelled):
                    self._on_end(error)
            scope.shield = True
            if inspect.isasyncgen(source):
                try:
                    await source.aclose()
                except Exception as error:
                    self._on_end(error)


def is_all_read(items: object, count: int) -> bool:
    """Whether that is known without reading on, which would use up an item."""
    return isinstance(items, Collection) and count >= len(items)
