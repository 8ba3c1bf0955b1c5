"""What a transport makes of a response or an error, with no I/O. `httpx` is either package.

A response with an error status is *read ahead*, since its body may say what is wrong. A small one
then needs no connection and no slot. If it is the server's trouble, it fails its attempt, and is
*kept* to be returned if no other attempt follows.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

from .._base.credentials import is_credential
from .._base.errors import Rejected, RetryAfter
from .._base.raising import reraise, shortened
from .._base.replies.errors import read_error
from .._base.replies.headers import Headers
from .._base.replies.reading import LONGEST_BODY, Reading, Reply, read_reply
from .._base.replies.services import IDEMPOTENT, Meaning
from .._run.job import running
from .._run.responses import READ_BY_TRANSPORT
from .._values.retry import Retry
from .rules import host_and_port

LONGEST_READ = 0.25  # seconds. A body that drips for longer is left to the caller.
# A few bytes of a compressed body can stand for megabytes. So only its start is decoded, in sips.
_MOST_COMPRESSED, _SIP = 4096, 8


class ReadAhead:
    """A response's stream, whose first chunks have been taken out and are given back."""

    def __init__(self, stream: Any, rest: Any) -> None:
        self.stream, self.rest = stream, rest
        self.chunks: list[bytes] = []
        self._size, self._until = 0, time.monotonic() + LONGEST_READ

    def add(self, chunk: bytes) -> bool:
        """Return whether to read another."""
        self.chunks.append(chunk)
        self._size += len(chunk)
        return self._size < LONGEST_BODY and time.monotonic() < self._until

    def __iter__(self) -> Iterator[bytes]:
        yield from self.chunks
        yield from self.rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks:
            yield chunk
        async for chunk in self.rest:
            yield chunk

    def close(self) -> None:
        self.stream.close()

    async def aclose(self) -> None:
        try:
            if hasattr(self.rest, "aclose"):
                await self.rest.aclose()
        finally:
            await self.stream.aclose()


class Request:
    """One request, through all of its attempts."""

    job: Any = None
    unclosed: Any = None  # a response whose connection is open, until it is handed to the caller

    def __init__(self, httpx: Any, request: Any, retry: Retry | None) -> None:
        self._httpx, self._request, self._retry = httpx, request, retry
        self._kept: Any = None
        self._raised: tuple[Exception, Reading] | None = None  # in its place
        self._torn: Exception | None = None  # why its body could not be read
        self._start = b""  # of its body, decoded

    def received(self, response: Any) -> None:
        response.request, self.unclosed = self._request, response
        response.extensions[READ_BY_TRANSPORT] = True
        self._kept, self._raised, self._torn, self._start = response, None, None, b""

    def has_read(self, chunks: list[bytes], is_whole: bool, torn: Exception | None) -> Any:
        """Return a copy of the response that holds this much of its body, for the user's check."""
        httpx, response, self._torn = self._httpx, self._kept, torn
        raw = b"".join(chunks)
        if is_whole:
            response.stream, self.unclosed = httpx.ByteStream(raw), None
        headers = response.headers.copy()
        self._start = self._decoded(raw, headers.pop("content-encoding", ""))[:LONGEST_BODY]
        return httpx.Response(
            response.status_code, headers=headers, content=self._start, request=self._request
        )

    def _decoded(self, raw: bytes, encoding: str) -> bytes:
        if not encoding or encoding == "identity":
            return raw
        sips = (raw[at : at + _SIP] for at in range(0, min(len(raw), _MOST_COMPRESSED), _SIP))
        decoded = b""
        if "," not in encoding:  # each layer would multiply what a sip can hold
            coded = self._httpx.Response(200, headers={"content-encoding": encoding}, content=sips)
            with suppress(self._httpx.DecodingError):
                for chunk in coded.iter_bytes():
                    if len(decoded := decoded + chunk[:LONGEST_BODY]) >= LONGEST_BODY:
                        break
        return decoded

    def judge(self) -> None:
        """Raise if the response is to fail its attempt."""
        response, job = self._kept, running.get()
        assert job is not None
        is_error = response.status_code >= 400
        if not is_error and job[0].scheduler.listener is None:
            return
        body = self._start or (response.content if is_error and response.is_closed else b"")
        text = str(body[:LONGEST_BODY], "utf-8", "replace")
        origin = host_and_port(self._request)
        reading = read_reply(Reply(response.status_code, Headers(response.headers), text, origin))
        if reading.meaning in (Meaning.BAD_ITEM, Meaning.UNKNOWN):
            job[0].hear(reading, job[1])
            reraise(self._torn)
            return
        # Without the URL, which may be secret, or any credential that the server repeats.
        sent = self._request.headers.items()
        secrets = [
            value.split()[-1] for name, value in sent if value.strip() and is_credential(name)
        ]
        words = f"the server answered {response.status_code} {shortened(text, secrets)}".strip()
        if reading.meaning is Meaning.REFUSAL:
            error = RetryAfter(reading.wait)
            error._words, error._status = words, response.status_code
        else:
            error = self._httpx.HTTPStatusError(words, request=self._request, response=response)
        self._raised = error, reading
        try:
            raise error
        finally:
            del error  # its traceback leads back to this frame

    def checked(self, error: Exception) -> None:
        """The user's check has raised. A `RetryAfter` is a refusal like any other."""
        if isinstance(error, RetryAfter):
            self._raised = error, Reading(Meaning.REFUSAL)

    def read(self, error: BaseException) -> tuple[Reading, bool]:
        httpx, request = self._httpx, self._request
        if self._raised is not None and error is self._raised[0]:
            reading = self._raised[1]
        else:
            reading, self._kept, self._raised = read_error(error), None, None
        # The server has not acted on a request that it refused or never had. A gateway may send a
        # 503 for one that it has passed on, though.
        is_harmless = isinstance(
            error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout
        )
        if reading.meaning is Meaning.REFUSAL:
            is_harmless = reading.reply is None or reading.reply.status != 503
        is_safe = isinstance(request.stream, httpx.ByteStream) and (
            is_harmless or request.method in IDEMPOTENT
        )
        is_unclear = reading.meaning in (Meaning.UNKNOWN, Meaning.LIKE_TROUBLE)
        is_worth_it = reading.meaning in (Meaning.REFUSAL, Meaning.TROUBLE) or (
            is_unclear and self._retry is not None and bool(self._retry.on)
        )
        return reading, is_safe and is_worth_it

    def last_reply(self, error: Exception) -> Any:
        """What the caller gets once the job has ended with `error`."""
        kept, raised, self._raised = self._kept, self._raised, None
        is_answered = raised is not None and (error is raised[0] or isinstance(error, Rejected))
        try:
            reraise(self._torn if is_answered else error)
        finally:
            del error, raised  # this frame is in its traceback
        self.handed_over()
        return kept

    def handed_over(self) -> None:
        """The response is the caller's now. While the job can reach it, it cannot be dropped."""
        self._kept = self.unclosed = None
