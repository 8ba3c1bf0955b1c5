"""One worker process, as the program sees it.

The program holds two sockets. The *channel* carries calls and replies; its end tells the worker to
exit in its own time. The *lifeline* leads to the worker's keeper; its end has the worker killed.
Either way the keeper then reports on the lifeline, once everything is dead.

Both are ended with `shutdown`, which works even if a forked child has a copy. Neither is tied to an
event loop between waits, so a worker can serve one loop after another, in any thread.
"""

from __future__ import annotations

import asyncio
import signal
import socket
import sys
import threading
from collections import deque
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait

import anyio
import anyio.lowlevel

from .messages import HEADER, Pieces, framed
from .spawning import spawn

_MOST_AT_ONCE = 1 << 20  # bytes to move in one pass of the loop
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Worker:
    """Making one starts its process. `send` and `receive` raise `ConnectionError` if that dies."""

    def __init__(self, surroundings: object) -> None:
        self.surroundings = surroundings  # the program's, when it was started
        self.modules: set[object] = set()  # whose functions it has loaded
        self.only_for: object = None  # if a job has altered its surroundings, whose job that was
        self.exit_code: int | None = None  # once closed, if known
        self.left_call_unread = False  # once closed: if true, it never began its last call
        self._closing = threading.RLock()
        with ExitStack() as theirs, ExitStack() as ours:
            self._lifeline, lifeline = socket.socketpair()
            ours.enter_context(self._lifeline)
            theirs.enter_context(lifeline)
            self._channel, channel = socket.socketpair()
            ours.enter_context(self._channel)
            theirs.enter_context(channel)
            self._channel.setblocking(False)
            self._process = spawn(lifeline, channel)
            ours.pop_all()

    async def send(self, kind: int, pieces: Pieces) -> None:
        # Windows has only TCP sockets, on which the first write to a dead peer succeeds.
        if sys.platform == "win32" and wait([self._process.sentinel], timeout=0):
            self.left_call_unread = True
            raise ConnectionError
        moved = 0
        for piece in framed(kind, pieces):
            rest = memoryview(piece)
            while rest:
                if moved >= _MOST_AT_ONCE:
                    moved = 0
                    await anyio.lowlevel.checkpoint()
                try:
                    size = self._channel.send(rest[:_MOST_AT_ONCE], _NO_SIGPIPE)
                except BlockingIOError:
                    moved = 0
                    await anyio.wait_writable(self._channel)
                except OSError as error:
                    self.left_call_unread = True
                    raise ConnectionError from error
                else:
                    moved, rest = moved + size, rest[size:]

    async def receive(self) -> tuple[int, Pieces]:
        await anyio.wait_readable(self._channel)
        kind, size = HEADER.unpack(b"".join(await self._read(HEADER.size)))
        return kind, await self._read(size)

    async def _read(self, size: int) -> Pieces:
        pieces: Pieces = deque()
        while size:
            try:
                if not (piece := self._channel.recv(min(size, _MOST_AT_ONCE))):
                    raise ConnectionError
                pieces.append(piece)
                size -= len(piece)
            except BlockingIOError:
                pass
            if size:
                await anyio.wait_readable(self._channel)
        return pieces

    def ask_to_exit(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    async def ended(self) -> None:
        """Wait for the keeper's report. No cancellation cuts this short."""
        cancelled = None
        while True:
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.wait_readable(self._lifeline)
                break
            except asyncio.CancelledError as error:  # task.cancel() goes through shields
                cancelled = error
        if cancelled is not None:
            raise cancelled

    def wait(self, seconds: float | None) -> None:
        """Block until the keeper has reported, or for that long."""
        with self._closing, suppress(OSError):
            self._lifeline.settimeout(seconds)
            self._lifeline.recv(1, socket.MSG_PEEK)

    def close(self) -> None:
        """Kill it if need be, and free all that it holds. This blocks unless it has ended."""
        self.kill()
        with self._closing:
            if self._lifeline.fileno() < 0:
                return
            report = b""
            with self._lifeline, self._channel, suppress(OSError):
                self._lifeline.setblocking(True)
                report = self._lifeline.recv(64)
            self.exit_code = self._process.reap()  # stands if the keeper itself was killed
            if report:
                self.exit_code, unread = map(int, report.split())
                self.left_call_unread |= bool(unread)

    def disown(self) -> None:
        """In a forked child: drop our copies of the sockets, and leave the worker be."""
        self._closing = threading.RLock()
        self._lifeline.close()
        self._channel.close()

    def how_it_died(self) -> str:
        if (code := self.exit_code) is None:
            return "died"
        if code >= 0:
            return f"exited with code {code}" + (f" ({code:#x})" if code > 255 else "")
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"was killed by signal {-code}"
