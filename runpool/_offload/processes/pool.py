"""The program's worker processes, and the reuse of idle ones.

A start costs as much as hundreds of short jobs, and a bare call belongs to no map that could keep a
worker. So there is one pool for the whole program, shared by its threads and event loops. It sets
no cap, which is the callers' business, but a worker is started only in place of an idle one or
when none is idle. So there are never more than were once busy at the same time.

The loop that used a worker may be gone when it has been idle too long. A thread sees to that, and
lives only while some worker is idle.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress

from .spawning import WorkerProcess
from .surroundings import surroundings
from .worker import Worker

IDLE_SECONDS = 10.0
EXIT_SECONDS = 2.0  # for a dismissed worker to close its files and run its `atexit` functions


class WorkerPool:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()  # guards the rest
        # Each is in `_all` until it is closed. One that is neither idle nor leaving is busy, and
        # whoever took it must call `give_back` or `discard`.
        self._all: set[Worker] = set()
        self._idle: dict[Worker, float] = {}  # and since when, the longest idle first
        self._leaving: set[Worker] = set()
        self._has_thread = False

    def take_idle(self, taker: object) -> Worker | None:
        """A worker that is as good as new to `taker`. If there is none, make room for a start."""
        current = surroundings()
        with self._changed:
            for worker in reversed(self._idle):
                if worker.surroundings == current and worker.only_for in (None, taker):
                    del self._idle[worker]
                    return worker
            if self._idle:
                self._dismiss(next(iter(self._idle)))
                self._changed.notify()
        return None

    def start(self) -> Worker:
        self._all.add(worker := Worker(surroundings()))
        return worker

    def give_back(self, worker: Worker) -> None:
        with self._changed:
            self._idle[worker] = time.monotonic()
            if not self._has_thread:
                thread = threading.Thread(target=self._expire, name="runpool idle", daemon=True)
                with suppress(RuntimeError):  # the program is exiting, which ends them anyway
                    thread.start()
                    self._has_thread = True

    def discard(self, worker: Worker) -> None:
        worker.close()
        with self._changed:
            self._all.discard(worker)
            self._leaving.discard(worker)

    def _dismiss(self, worker: Worker) -> None:
        del self._idle[worker]
        self._leaving.add(worker)
        worker.ask_to_exit()

    def _see_off(self) -> None:
        with self._changed:
            leaving = list(self._leaving)
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in leaving:
            worker.wait(max(deadline - time.monotonic(), 0))
            self.discard(worker)

    def _expire(self) -> None:
        while True:
            with self._changed:
                too_old = time.monotonic() - IDLE_SECONDS
                for worker in [each for each, since in self._idle.items() if since <= too_old]:
                    self._dismiss(worker)
                if not self._leaving:
                    if not self._idle:
                        self._has_thread = False
                        return
                    self._changed.wait(min(self._idle.values()) - too_old)
            self._see_off()

    def clear(self) -> None:
        """End the idle workers and wait for them."""
        with self._changed:
            for worker in list(self._idle):
                self._dismiss(worker)
            self._changed.notify()
        self._see_off()

    def disown(self) -> None:
        for worker in self._all:
            worker.disown()
        self._reset()


pool = WorkerPool()
WorkerProcess.before_join = pool.clear
if sys.platform != "win32":
    os.register_at_fork(after_in_child=pool.disown)
