"""Starting a worker with multiprocessing's spawn.

Spawn gives the worker all that a `ProcessPoolExecutor` would: the interpreter's flags, the script
as `__main__`, `sys.argv`, the authentication key and the resource tracker. This file deals with
the places where we need something else of it.
"""

from __future__ import annotations

import marshal
import multiprocessing
import operator
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnProcess
from multiprocessing.util import is_exiting
from typing import Any

from . import keeper, windows
from .serving import NAME, serve, unimported_script

_lock = threading.RLock()  # a start changes the program's settings for a moment


class WorkerProcess(SpawnProcess):
    """To multiprocessing this is one child. Except on Windows, its `pid` is the keeper's."""

    # multiprocessing joins every child as the program exits, and would wait for ever for a worker.
    # `atexit` would not do: it is not run first, or at all, in multiprocessing's own children.
    before_join: Callable[[], None]  # set by the pool, to end its idle workers
    program: int  # the pid of the process that started it

    def join(self, timeout: float | None = None) -> None:
        if os.getpid() != self.program:  # a forked child inherits the list of children
            return
        WorkerProcess.before_join()
        # A worker that is still busy at exit is some thread's. Its keeper will see us go.
        if not is_exiting():
            with suppress(ValueError):  # it has just been closed
                super().join(timeout)

    def reap(self) -> int | None:
        """Collect a process that is ending, and return its exit code."""
        super().join()
        code = self.exitcode
        with _lock, suppress(ValueError):  # something else in the program has reaped it
            self.close()
        return code


def spawn(lifeline: socket.socket, channel: socket.socket) -> WorkerProcess:
    """Start a worker and its keeper, with copies of these ends of the two sockets."""
    on_windows = sys.platform == "win32"
    name = _Name(NAME)
    name.first_call = _ignore_ctrl_c() if on_windows else _run_keeper(lifeline, channel)
    arguments = channel if on_windows else channel.fileno(), unimported_script()
    process = WorkerProcess(target=serve, args=arguments, name=name, daemon=False)
    process.program = os.getpid()
    with _lock, _settings_for_spawn():
        process.start()
    if on_windows:
        windows.keep(process, lifeline, channel)
    return process


@contextmanager
def _settings_for_spawn() -> Iterator[None]:
    with ExitStack() as undo:
        if multiprocessing.get_start_method(allow_none=True) is None:  # a start would fix it
            undo.callback(multiprocessing.set_start_method, None, force=True)
        # A daemonic process may have no children, lest they be orphaned. Ours cannot be.
        if (current := multiprocessing.current_process()).daemon:
            undo.callback(setattr, current, "daemon", True)
            current.daemon = False
        # Spawn would try to import a program that was piped in from a file called "<stdin>".
        script = sys.modules["__main__"]
        if getattr(script, "__file__", None) == "<stdin>":
            undo.callback(setattr, script, "__file__", "<stdin>")
            del script.__file__
        if sys.platform != "win32":
            # The new process inherits the mask, which saves it from Ctrl-C until it has a handler.
            resource_tracker.ensure_running()  # first, since starting that unblocks the signal
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield


def _run_keeper(lifeline: socket.socket, channel: socket.socket) -> _Call:
    loader: Any = keeper.__loader__
    code = _Call(marshal.loads, marshal.dumps(loader.get_code(keeper.__name__)))
    arguments = os.getpid(), lifeline, channel
    return _Call(exec, code, {"__name__": "__keeper__", "arguments": arguments})


def _ignore_ctrl_c() -> _Call:
    """All that Windows needs of `keeper`, whose code would not fit in the 4 KB of a pipe there.

    What does not fit blocks the event loop until the new interpreter has started and reads it.
    """
    does_nothing = operator.is_  # a handler that the new process has without importing runpool
    return _Call(signal.signal, int(signal.SIGINT), does_nothing)


class _Name(str):
    """A process's name that makes a call as it is unpickled.

    The keeper must be in place before the script is imported, which may take long, hang, or start
    threads and programs. Spawn has no hook for that, but it sends the name ahead of the import.
    """

    first_call: _Call | None

    def __reduce__(self) -> tuple[Any, ...]:
        call, self.first_call = self.first_call, None
        if call is None:  # the name is sent a second time, with the rest of the process
            return str, (str(self),)
        return operator.getitem, ((call, str(self)), 1)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self._call = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
