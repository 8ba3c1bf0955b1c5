"""Frees the slots of responses that were dropped without being closed.

A `break` out of an SDK's stream leaves its response in a cycle of references, and its slot comes
back only when the collector finds that. Once every slot is held so, nothing runs, and so neither
does the collector. A thread watches for that, and runs it.

A full collection stops every thread, and until it has run, a dropped response looks just like one
whose reader is busy between chunks. So the thread lets a response lie unread for seconds first.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable

_TICK = 1.0  # seconds


class Watched:
    """A response's stream, from when it is handed out until `forget`."""

    reading = False  # whether someone is waiting for its next chunk
    idle_ticks = 0  # since its last chunk, while others waited

    def watch(self, on_drop: Callable[[], object]) -> None:
        """Call `on_drop`, which must not refer to the stream, if it is collected before `forget`.

        A `__del__` would run for closed streams too, and Python discards a Ctrl-C that arrives
        during one. A weak reference's callback goes away with the reference.
        """
        key = id(self)
        _open[key] = weakref.ref(self, lambda _: _open.pop(key, None) and on_drop())
        if not _watcher.is_awake:
            _watcher.wake()

    def forget(self) -> bool:
        """Return True only the first time, in whichever thread."""
        return _open.pop(id(self), None) is not None

    def anyone_waits(self) -> bool:
        """For its limiter."""
        raise NotImplementedError


_open: dict[int, weakref.ref[Watched]] = {}


def _may_be_dropped(key: int) -> bool:
    reference = _open.get(key)
    stream = None if reference is None else reference()
    if stream is None or stream.reading or not stream.anyone_waits():
        return False
    stream.idle_ticks += 1
    # After 4, 8, 16 ticks and so on, so that one which is merely being kept costs little.
    return stream.idle_ticks >= 4 and stream.idle_ticks.bit_count() == 1


class _Watcher:
    def __init__(self) -> None:
        self.is_awake = False  # whether it is sure to look at `_open` again
        self._thread: threading.Thread | None = None
        self._needed = threading.Event()

    def wake(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._needed = needed = threading.Event()
            self._thread = threading.Thread(
                target=self._watch, args=[needed], name="runpool responses", daemon=True
            )
            self._thread.start()
        self._needed.set()

    def _watch(self, needed: threading.Event) -> None:
        while needed is self._needed:  # else two were started at once, and the other has won
            self.is_awake = True
            time.sleep(_TICK)
            needed.clear()
            self.is_awake = False
            if not _open:
                needed.wait()
            elif sum(map(_may_be_dropped, list(_open))):
                gc.collect()


_watcher = _Watcher()

if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: setattr(_watcher, "is_awake", False))
