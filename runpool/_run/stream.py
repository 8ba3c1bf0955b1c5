"""A stream: a batch whose results are handed over as the consumer asks for them."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from time import monotonic
from types import TracebackType
from typing import Any, NoReturn, TypeVar

from outcome import Error, Outcome, Value

from .._base import checks
from .._base.loops import protected
from .._base.raising import reraise
from .._base.waits import Search
from .batch import AHEAD, Batch, settled_of
from .job import Work

R = TypeVar("R")

# asyncio's own queues and iterators do not yield when an item is ready, and a turn of its loop
# costs more than a whole job. There, a step yields only if this long has passed without one.
_ASYNCIO_TURN = 0.001


class Stream(Batch):
    __slots__ = ("_buffer", "_done", "_failed", "_handed", "_left", "_order", "_yield_at")

    def __init__(self, *args: Any, ordered: bool, buffer: float | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._buffer = None if buffer is None else checks.cap("buffer", buffer)
        self._order: deque[int] | None = None if checks.flag("ordered", ordered) else deque()
        self._done: dict[int, Any] = {}  # finished, and waiting for the consumer
        self._failed: dict[int, Outcome[Any]] = {}  # a fail-fast stream's: raised, not yielded
        self._handed = 0
        self._yield_at = 0.0
        self._left = False
        self._size_buffer()

    def _size_buffer(self) -> None:
        default = 4 * int(self.cap) if self.cap < math.inf else AHEAD
        self.read_limit = self._handed + int(min(self._buffer or default, sys.maxsize))

    def follow(self, cap: float) -> None:
        super().follow(cap)
        self._size_buffer()

    def keep(self, job: Work) -> None:
        index: Any = job.index
        self._done[index] = job.value if self.fail_fast else settled_of(job)
        if self._order is not None:
            self._order.append(index)
        elif index != self._handed:
            return
        self.changed.wake()

    def keep_error(self, job: Work) -> None:
        assert job.index is not None and job.error is not None
        if self.fail_fast:
            self._failed[job.index] = Error(job.error)
        else:
            self.keep(job)

    def finished(self) -> dict[int, Outcome[Any]]:
        done = self._done.items()
        kept = {index: Value(each) if self.fail_fast else each.outcome for index, each in done}
        return dict(sorted({**kept, **self._failed}.items()))

    def _wait_ends(self, search: Search) -> bool:
        """Only the next result matters: the consumer may leave after it."""
        ordered, admission = self._order is None, self.admission
        if self._handed in self._done if ordered else self._order:
            return True
        running = [job for job in admission.holders if job.share is self]
        jobs = running + admission.waiting(self)
        wanted = [job for job in jobs if not ordered or job.index == self._handed]
        if any(admission.ends(job, search) for job in wanted):
            return True
        if wanted and (ordered or self.exhausted or not self.wants()):
            return not self.open and self.ends(search)
        return self.reader is None or search.finishes(self.reader)

    def __aiter__(self) -> Stream:
        return self

    @protected
    async def __anext__(self) -> Any:
        loop = self.loop
        if monotonic() < self._yield_at:
            await loop.checkpoint_if_cancelled()
        elif self._left:
            raise RuntimeError("a stream must be read inside its 'async with' block")
        else:
            await loop.checkpoint()
            self._yielded()
        done, order = self._done, self._order
        while not (self._handed in done if order is None else order):
            if self.ended:
                await loop.checkpoint()
                reraise(self.take_ending())
            await self.changed.wait(loop, self._wait_ends)
            self._yielded()
        result = done.pop(self._handed if order is None else order.popleft())
        if self.count >= self.read_limit:
            self.nudge()
        self._handed += 1
        self.read_limit += 1
        return result

    def leave(self) -> None:
        self._left, self._yield_at = True, 0

    def _yielded(self) -> None:
        if self.loop.name == "asyncio":
            self._yield_at = monotonic() + _ASYNCIO_TURN

    def take_ending(self) -> BaseException:
        ending = super().take_ending()
        self.complete = True  # it is raised once
        if isinstance(ending, StopAsyncIteration):  # it would pass for the end of the stream
            wrapped = RuntimeError("a job raised StopAsyncIteration")
            wrapped.__cause__, ending = ending, wrapped
        return StopAsyncIteration() if ending is None else ending


class StreamBlock(AbstractAsyncContextManager[AsyncIterator[R], None]):
    """What the stream functions return: enter it with ``async with``, once."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._entered = False

    @protected
    async def __aenter__(self) -> AsyncIterator[R]:
        stream = self._stream
        if self._entered:
            raise RuntimeError("a stream can be entered only once: call the function again")
        stream.prepare()
        self._entered = True
        await stream.enter_block(stream.surroundings())
        return stream

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._stream.leave()
        await self._stream.leave_block(error)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a stream must be entered first, so that its jobs end with the block: write "
            "'async with stream_concurrent(...) as results:' and then 'async for x in results:'"
        )

    __await__ = __aiter__
