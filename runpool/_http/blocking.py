"""The blocking transport. It goes the same way as the async one, in its caller's thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from types import EllipsisType
from typing import Any, ClassVar

from .._base import checks
from .._base.errors import Rejected
from .._base.raising import reraise
from .._run import shelf
from .._values.options import Cost, Key, Priority, Weight
from .._values.retry import Retry
from ..sync._job import ThreadJob, worked_out
from ..sync._limiter import BaseLimiter
from .dropped import Watched
from .rules import OVERLOADED, Rules


class Limited(Rules):
    _body: ClassVar[type[Body]]

    def __init__(
        self,
        limit: BaseLimiter[Any],
        transport: Any = None,
        retry: Retry | None = None,
        priority: Priority = 0,
        key: Key | EllipsisType = ...,
        weight: Weight = 1,
        cost: Cost = None,
    ) -> None:
        if not isinstance(limit, BaseLimiter):
            raise TypeError(
                "limit must be a runpool.sync.Limiter or a connected sync.RedisLimiter, got "
                f"{checks.show(limit)}. For an async limiter, use AsyncTransport and an AsyncClient"
            )
        self._limit = limit
        kinds = self._httpx.BaseTransport, self._httpx.HTTPTransport
        self._set_up(transport, *kinds, (priority, key, weight, cost, retry))

    def handle_request(self, request: Any) -> Any:
        options, shelves = self._options, self._shelves
        job = self._limit._new_job(options if shelves else worked_out(options, (request,), {}))
        try:
            if shelves:
                key = self._key_of(request)
                job.record = shelf.take(job.callers.scheduler, options, key, job)
            if job.record is None:  # it is not our own: the response may go to another thread
                job.begin(own=False, args=(request,) if shelves else ())
            return self._attempts(job, request)
        except BaseException:
            job.give_up()
            raise

    def _attempts(self, job: ThreadJob, request: Any) -> Any:
        while True:
            try:
                response = self._transport.handle_request(request)
                overloaded = response.status_code in OVERLOADED
                torn = self._read_whole(response) if overloaded else None
            except Exception as error:
                response, trouble = None, self._trouble_from(request, error)
            else:
                if overloaded:
                    trouble = self._trouble_with(request, response)
                elif response.is_closed:  # as a mock's is. Nobody will close it again.
                    job.end(None)
                    return response
                else:
                    response.stream = self._body(self, job, request, response.stream)
                    return response
            try:
                if (last := job.fail(*trouble)) is None:
                    continue
            except Rejected as rejected:
                last = rejected
            reraise(last if response is None else torn)
            return response

    def _read_whole(self, response: Any) -> Exception | None:
        """Return why its body could not be read, if it could not."""
        if not response.is_closed:
            try:
                with closing(response.stream) as chunks:
                    response.stream = self._httpx.ByteStream(b"".join(chunks))
            except self._httpx.TransportError as error:
                return error  # type: ignore[no-any-return]
        return None

    def __enter__(self) -> Any:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)

    def close(self) -> None:
        self._transport.close()


class Body(Watched):
    """A response's stream, which ends its job when it is closed, fails or is dropped."""

    def __init__(self, transport: Limited, job: ThreadJob, request: Any, stream: Any) -> None:
        self._transport, self._job, self._request, self._stream = transport, job, request, stream
        self.watch()

    def anyone_waits(self) -> bool:
        return self._transport._limit.pending_count > 0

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
                overloaded = self._transport._trouble_from(self._request, error).overloaded
                self._job.fail(error, overloaded, may_retry=False)
        except BaseException:
            self._job.give_up()
            raise

    def close(self) -> None:
        job = self._job
        try:
            was_open = self.forget()
            self._stream.close()
            assert job.record is not None
            if was_open and not (self._transport._shelves and shelf.put(job.record)):
                job.end(None)
        except BaseException:
            job.give_up()
            raise

    def __del__(self) -> None:
        if self.forget():
            self._job.let_go()
