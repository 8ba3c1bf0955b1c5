"""A response's stream, async or blocking. It holds the request's slot until it is closed.

An error's body is read ahead, for at most 64 KiB and until a chunk comes after a quarter of a
second. A small error thus frees its slot at once, and an `httpx.Auth` can renew its token through
the same client. Any task may close a stream, so a wait for its slot is never a `Deadlock`.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .._base.loops import protected
from .._run.calls.call import Call
from .._run.calls.callers import Callers
from ..sync._job import ThreadJob
from .dropped import Watched


def _end_job(callers: Callers, job: Call, error: BaseException | None) -> None:
    callers.end(job, error, None, stopping=not isinstance(error, Exception))
    job.take_error()


def _end_job_from_any_thread(callers: Callers, job: Call) -> None:
    with suppress(RuntimeError):  # the loop has ended
        callers.scheduler.loop.post(partial(_end_job, callers, job, None))


class AsyncBody(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, callers: Callers, job: Call, stream: Any) -> None:
        self._callers, self._stream = callers, stream
        self._job: Call | None = job
        self.watch(partial(_end_job_from_any_thread, callers, job))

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
        if job is not None and self.forget():
            _end_job(self._callers, job, error)


class Body(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, job: ThreadJob, stream: Any) -> None:
        self._job, self._stream = job, stream
        self.watch(job.let_go)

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
