"""A stream: the consumer's side of a map whose results are handed over on request."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..._admission import deadlock
from ..._base import checks
from ..._base.loops import protected
from ..._base.raising import reraise
from ..._base.waits import Search
from .map_run import MapRun
from .results import ResultBuffer

R = TypeVar("R")

# asyncio's own queues and iterators do not yield when an item is ready, and a pass of its loop
# costs more than a whole job. There, a step yields only if this long has passed without one.
_ASYNCIO_TURN = 0.001


class Stream:
    def __init__(self, map_run: MapRun, buffer: ResultBuffer) -> None:
        self._map_run, self._pool, self._buffer = map_run, map_run.pool, buffer
        buffer.on_ready = map_run.pool.changed.wake
        self._yield_at = 0.0
        self._left = self._told_ending = False

    def __aiter__(self) -> Stream:
        return self

    @protected
    async def __anext__(self) -> Any:
        pool, buffer = self._pool, self._buffer
        if monotonic() < self._yield_at:
            await pool.loop.checkpoint_if_cancelled()
        elif self._left:
            raise RuntimeError("a stream must be read inside its 'async with' block")
        else:
            await pool.loop.checkpoint()
            self._yielded()
        while not buffer.has_next():
            if pool.ended:
                await pool.loop.checkpoint()
                reraise(self._take_ending())
            await pool.changed.wait(pool.loop, self._can_get_next)
            self._yielded()
        if self._map_run.count >= buffer.read_limit:
            pool.workers.request_feed()
        return buffer.take()

    def leave(self) -> None:
        self._left, self._yield_at = True, 0

    def take_error(self, own: BaseException | None) -> BaseException | None:
        """What to raise as the block ends. `own` is the error of its body, if any."""
        if own is None and self._map_run.is_winding_down and not self._told_ending:
            return self._map_run.take_ending()
        return self._map_run.take_error()

    def _yielded(self) -> None:
        if self._pool.loop.name == "asyncio":
            self._yield_at = monotonic() + _ASYNCIO_TURN

    def _take_ending(self) -> BaseException:
        ending = None if self._told_ending else self._map_run.take_ending()
        self._told_ending = True
        if isinstance(ending, StopAsyncIteration):  # it would pass for the end of the stream
            wrapped = RuntimeError("a job raised StopAsyncIteration")
            wrapped.__cause__, ending = ending, wrapped
        return StopAsyncIteration() if ending is None else ending

    def _can_get_next(self, search: Search) -> bool:
        """Only the next result matters to a deadlock: the consumer may leave after it."""
        map_run, pool, buffer = self._map_run, self._pool, self._buffer
        if buffer.has_next() or pool.submitter.kept:
            return True
        jobs = [job for job in pool.scheduler.holders if job.submitter is pool.submitter]
        jobs += pool.submitter.all_pending()
        wanted = [job for job in jobs if not buffer.ordered or job.index == buffer.taken]
        if any(deadlock.can_finish(pool.scheduler, job, search) for job in wanted):
            return True
        if wanted and (buffer.ordered or map_run.exhausted or not map_run.wants_more()):
            return not pool.open and pool.can_finish(search)
        # It is yet to be read.
        return map_run.reader is None or search.can_finish(map_run.reader.task)


class StreamBlock(AbstractAsyncContextManager[AsyncIterator[R], None]):
    """What the stream functions return: enter it with ``async with``, once."""

    def __init__(self, map_run: MapRun, buffer: ResultBuffer) -> None:
        self._map_run, self._stream = map_run, Stream(map_run, buffer)
        self._entered = False

    @protected
    async def __aenter__(self) -> AsyncIterator[R]:
        if self._entered:
            raise RuntimeError("a stream can be entered only once: call the function again")
        self._map_run.prepare()
        self._entered = True
        await self._map_run.pool.enter_block(self._map_run)
        return self._stream

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._stream.leave()
        await self._map_run.pool.leave_block(error, lambda: self._stream.take_error(error))

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a stream must be entered first, so that its jobs end with the block: write "
            "'async with stream_concurrent(...) as results:' and then 'async for x in results:'"
        )

    __await__ = __aiter__

    if not TYPE_CHECKING:
        __enter__ = __exit__ = checks.refusal(
            "this stream is for async code: write 'async with', or use those of runpool.sync"
        )
