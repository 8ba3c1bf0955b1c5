"""The keeper: a small process that ends a worker, and all that the worker has started.

A worker cannot be trusted to end itself: it may be deep in C code that holds the GIL. Nor can the
program do it, which may have been killed. So a newly spawned process forks before it has imported
anything of the user's. The child goes on to be the worker, and the other half stays as its keeper:

    program ── keeper ── worker ── whatever the job starts

The keeper holds one end of a socket, the *lifeline*. When the program shuts the other end or dies,
or when the worker dies, it kills all its descendants, writes a report to the lifeline and exits.

A process group would be an easier thing to kill. But a worker in a group of its own cannot read
the terminal and is not stopped by Ctrl-Z, and a program can leave a group. On Linux nothing leaves
the keeper's tree, as it adopts the orphans. Elsewhere a process is lost once its parent has gone.

This file's code is sent to the new process and run before `sys.path` is set, so it can import only
the standard library. Windows has `windows` in its place.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PATIENCE = 5  # seconds to wait for killed processes, which may be stuck in the kernel


def report(lifeline: socket.socket, channel: socket.socket, exit_code: int) -> None:
    """Tell the program how the worker died, and whether it left a call unread."""
    unread = _has_data(channel)  # on some systems the shutdown discards it
    with suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)
    unread = unread or _has_data(channel)  # from now on, the program cannot send
    with suppress(OSError):  # the program may be dead
        lifeline.sendall(b"%d %d" % (exit_code, unread))


def _has_data(channel: socket.socket) -> bool:
    with suppress(OSError):
        channel.setblocking(False)
        return bool(channel.recv(1))
    return False


# Windows calls nothing that is defined below. This tells a type checker so, and never fails.
assert sys.platform != "win32" or not TYPE_CHECKING


def _do_nothing(*_: object) -> None: ...


def _split(program: int, lifeline: socket.socket, channel: socket.socket) -> None:
    """Fork, and return only in the worker."""
    keeper = os.getpid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    inherited = signal.signal(signal.SIGCHLD, _do_nothing)  # if ignored, exit codes are lost
    with warnings.catch_warnings(action="ignore"):  # of threads, which a debugger may have started
        worker = os.fork()
    if worker:
        try:
            _Keeper(worker).keep(program, lifeline, channel)
        finally:
            os._exit(0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case somebody kills the keeper
    if os.getppid() != keeper:
        os._exit(1)
    lifeline.close()
    os.set_inheritable(channel.detach(), False)  # the worker opens it again by its number
    signal.signal(signal.SIGCHLD, inherited)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        # Ctrl-C is left to the program. Not by SIG_IGN, which the programs that a job runs would
        # inherit: it could not interrupt them.
        signal.signal(signal.SIGINT, _do_nothing)
        signal.siginterrupt(signal.SIGINT, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # blocked since the spawn


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):  # a Python without ctypes or libc
            import ctypes

            ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


class _Keeper:
    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._exit_code: int | None = None  # the worker's, once it has been reaped

    def keep(self, program: int, lifeline: socket.socket, channel: socket.socket) -> None:
        try:
            os.setsid()  # out of reach of the terminal, and of a signal to the program's group
            self._wait(program, lifeline)
        finally:
            self._kill_descendants()
        report(lifeline, channel, -signal.SIGKILL if self._exit_code is None else self._exit_code)

    def _wait(self, program: int, lifeline: socket.socket) -> None:
        """Return when it is time for everything to end."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, _do_nothing)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, signal.SIGTERM])
        events = select.poll()
        events.register(signals, select.POLLIN)
        events.register(lifeline, select.POLLIN)
        if sys.platform == "linux":
            # A child that the program has forked from C would keep the lifeline open.
            with suppress(OSError, AttributeError):
                events.register(os.pidfd_open(program), select.POLLIN)
        while self._reap() and self._exit_code is None and os.getppid() == program:
            if any(ready != signals for ready, _ in events.poll()):
                return
            if signal.SIGTERM in os.read(signals, 1024):
                return

    def _reap(self) -> bool:
        """Collect the children that have died. Return whether any is left."""
        try:
            while (died := os.waitpid(-1, os.WNOHANG))[0]:
                if died[0] == self._worker:
                    self._exit_code = os.waitstatus_to_exitcode(died[1])
        except ChildProcessError:
            return False
        return True

    def _kill_descendants(self) -> None:
        give_up = time.monotonic() + _PATIENCE
        while self._reap() and time.monotonic() < give_up:
            # All are stopped before any is killed, so that none forks or is orphaned unseen.
            seen: set[int] = set()
            found = {self._worker} if self._exit_code is None else _descendants()
            while found and time.monotonic() < give_up:
                _signal(found, signal.SIGSTOP)
                seen |= found
                found = _descendants() - seen
            if not _signal(seen, signal.SIGKILL):
                return  # what is left is another user's
            look_again = time.monotonic() + 0.1
            while self._reap() and time.monotonic() < look_again:
                time.sleep(0.001)


def _signal(pids: set[int], number: int) -> bool:
    """Return whether any of them could be signalled."""
    reached = False
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
            reached = True
    return reached


def _descendants() -> set[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents_from_proc() or _parents_from_ps():
        children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def _parents_from_proc() -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    with suppress(OSError):
        # The /proc of another namespace would give numbers that mean other processes here.
        if sys.platform == "linux" and os.readlink("/proc/self") == str(os.getpid()):
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", 0) as stat:
                    pairs.append((int(pid), int(stat.read().rpartition(b")")[2].split()[1])))
    return pairs


def _parents_from_ps() -> list[tuple[int, int]]:
    import subprocess

    command = ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid="]
    with suppress(OSError), subprocess.Popen(command, stdout=subprocess.PIPE) as ps:
        numbers = [*map(int, ps.communicate()[0].split())]
        pairs = [*zip(numbers[::2], numbers[1::2], strict=False)]
        if (ps.pid, os.getpid()) in pairs:  # so its numbers are this namespace's
            return [pair for pair in pairs if pair[0] != ps.pid]
    return []


if __name__ == "__keeper__":
    _split(*globals().pop("arguments"))
