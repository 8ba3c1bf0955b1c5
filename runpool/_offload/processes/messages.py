"""What passes between the program and a worker, and how it is pickled without stalling the loop.

A message is a header, with its kind and length, and then a pickle from multiprocessing's pickler.

Most are small, and a thread would cost more than pickling them does. So pickling begins on the
loop, and begins again in a thread if the value proves large. A thread alone would not help, since
pickle holds the GIL throughout. But it works in frames of 64 KiB, and if the file that it is given
is written in Python, the GIL can change hands at each frame.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import struct
import sys
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any, TypeAlias

import anyio
import anyio.to_thread

from ..._base.raising import reraise

HEADER = struct.Struct("!BQ")
SMALL = 1 << 17  # bytes

Pieces: TypeAlias = deque[bytes]  # of one pickle. Joining large ones would hold up the loop.


class Kind(IntEnum):
    CALL = 0  # (fn, args, kwargs)
    FIRST_CALL = 1  # the same, but unpickling it may take imports: answer LOADED after that
    LOADED = 2
    RETURNED = 3  # the value
    RAISED = 4  # (the pickled error or None, its repr, its traceback)


ALTERED = 0x80  # added to the kind of a reply if the worker's surroundings have been changed


def unsendable(what: str, error: object, remedy: str) -> TypeError:
    return TypeError(f"{what} cannot be sent between processes ({error}): {remedy}")


class _NeedsThread(BaseException):
    """Not an `Exception`, which a `__reduce__` method might catch."""


class _Sink:
    def __init__(self, room: float = float("inf")) -> None:
        self.pieces: Pieces = deque()
        self.room = room

    def write(self, data: bytes | bytearray | pickle.PickleBuffer) -> None:
        view = data if isinstance(data, bytes) else pickle.PickleBuffer(data).raw()
        self.room -= len(view)
        if self.room < 0:
            raise _NeedsThread
        if isinstance(view, bytes):
            self.pieces.append(view)
        else:  # it could change before it is sent, so it is copied, a little at a time
            for start in range(0, len(view), SMALL):
                self.pieces.append(bytes(view[start : start + SMALL]))


class _Pickler(ForkingPickler):
    """Uses protocol 5, in which a large array is not copied in one go with the GIL held."""

    def __init__(self, sink: _Sink) -> None:
        super().__init__(sink, 5)

    def reducer_override(self, value: Any) -> Any:
        # Before Python 3.14, multiprocessing delivers a read-only array as a writable one.
        is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
        if is_array and not value.flags.writeable:
            return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class _TrialPickler(_Pickler):
    """Stops short of sockets and the like: each pickling of one leaves a copy of it open."""

    _HARMLESS = (partial, MethodType, MethodDescriptorType, WrapperDescriptorType)

    def reducer_override(self, value: object) -> Any:
        kind = type(value)
        added = kind in self.dispatch_table and kind not in copyreg.dispatch_table
        if added and kind not in self._HARMLESS:
            raise _NeedsThread
        return super().reducer_override(value)


def dump(value: object, sink: _Sink | None = None) -> Pieces:
    sink = sink or _Sink()
    _Pickler(sink).dump(value)
    return sink.pieces


def dump_if_small(value: object) -> Pieces | None:
    try:
        _TrialPickler(sink := _Sink(SMALL)).dump(value)
    except _NeedsThread:
        return None
    return sink.pieces


async def dump_in_thread(value: object) -> Pieces:
    sink = _Sink()
    try:
        return await _in_thread(partial(dump, value, sink))  # type: ignore[no-any-return]
    finally:
        sink.room = -1  # if we were cancelled, this stops the thread


class _Source(io.RawIOBase):
    """Reads pieces, and lets go of each."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and self._pieces:
            self._rest = memoryview(self._pieces.popleft())
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


async def load(pieces: Pieces) -> Any:
    if sum(map(len, pieces)) <= SMALL:
        return pickle.loads(b"".join(pieces))
    try:
        return await _in_thread(partial(pickle.load, io.BufferedReader(_Source(pieces))))
    finally:
        pieces.clear()  # if we were cancelled, this stops the thread


async def _in_thread(fn: Callable[[], object]) -> Any:
    def capture() -> tuple[object, BaseException | None]:
        try:
            return fn(), None
        except (Exception, _NeedsThread) as error:
            return None, error

    # With a limiter of its own, it does not wait for the program's other threads.
    value, error = await anyio.to_thread.run_sync(
        capture, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
    )
    try:
        reraise(error)
    finally:
        del error  # this frame is in its traceback
    return value


def framed(kind: int, pieces: Pieces) -> Pieces:
    """Put the header in front. A small message becomes one piece, for one system call."""
    size = sum(map(len, pieces))
    whole = deque([HEADER.pack(kind, size), *pieces])
    return deque([b"".join(whole)]) if size <= SMALL else whole
