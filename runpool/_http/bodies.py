"""A response's stream, async or blocking. It holds the request's slot until it is closed."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

from .._base.loops import protected
from .._run.callers import Call, Callers
from ..sync._job import ThreadJob
from .dropped import Watched


class AsyncBody(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, callers: Callers, job: Call, stream: Any) -> None:
        self._callers, self._stream = callers, stream
        self._job: Call | None = job
        self.watch()

    def anyone_waits(self) -> bool:
        return self._callers.scheduler.total.pending > 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            self.reading = True
            async for chunk in chunks:
                self.reading, self.idle_ticks = False, 0
                yield chunk
                self.reading = True
            self.reading = False
        except GeneratorExit:  # the reader has had enough, and has yet to close it
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise
        except BaseException as error:
            self._end(error)
            raise

    @protected
    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._end(None)

    def _end(self, error: BaseException | None = None) -> None:
        job, self._job = self._job, None
        if job is not None:
            self.forget()
            self._callers.end(job, error, None, stopping=not isinstance(error, Exception))
            job.take_error()

    def __del__(self) -> None:
        if self._job is not None:
            self.forget()
            with suppress(RuntimeError):  # the loop has ended
                self._callers.scheduler.loop.post(self._end)


class Body(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, job: ThreadJob, stream: Any) -> None:
        self._job, self._stream = job, stream
        self.watch()

    def anyone_waits(self) -> bool:
        return self._job.callers.scheduler.total.pending > 0

    def __iter__(self) -> Iterator[bytes]:
        try:
            self.reading = True
            for chunk in self._stream:
                self.reading, self.idle_ticks = False, 0
                yield chunk
                self.reading = True
            self.reading = False
        except Exception as error:
            self._fail(error)
            raise

    def _fail(self, error: Exception) -> None:
        try:
            if self.forget():  # else another thread has closed it, which may be why this failed
                self._job.fail(error, may_retry=False)
        except BaseException:
            self._job.give_up()
            raise

    def close(self) -> None:
        job = self._job
        try:
            was_open = self.forget()
            self._stream.close()
            if was_open:
                job.end(None)
        except BaseException:
            job.give_up()
            raise

    def __del__(self) -> None:
        if self.forget():
            self._job.let_go()
