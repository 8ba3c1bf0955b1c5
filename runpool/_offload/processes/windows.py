"""A worker's keeper on Windows: a job object, and a thread of the program's that watches it.

Whatever a process in a job object starts is in it too, and Windows kills them all when the last
handle to the object is closed. The program holds that handle, so its death needs no watching.
The thread speaks to the lifeline just as `keeper` does.
"""

from __future__ import annotations

import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from .keeper import report


def keep(process: BaseProcess, lifeline: socket.socket, channel: socket.socket) -> None:
    """Watch a process that has just been started. The sockets are copied."""
    arguments = process, _confine(process), lifeline.dup(), channel.dup()
    threading.Thread(target=_watch, args=arguments, name="runpool keeper", daemon=True).start()


def _watch(
    process: BaseProcess,
    kill_all: Callable[[], object],
    lifeline: socket.socket,
    channel: socket.socket,
) -> None:
    with lifeline, channel:
        wait([process.sentinel, lifeline])
        kill_all()
        BaseProcess.join(process)
        report(lifeline, channel, process.exitcode or 0)


def _confine(process: BaseProcess) -> Callable[[], object]:
    """Put the process in a job object of its own. Return a function that kills all in it."""
    if sys.platform != "win32":
        return process.kill
    else:
        import ctypes
        from ctypes.wintypes import DWORD, HANDLE

        class Limits(ctypes.Structure):  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            _fields_ = (
                ("times", ctypes.c_int64 * 2),
                ("flags", DWORD),
                ("working_set", ctypes.c_size_t * 2),
                ("processes", DWORD),
                ("affinity", ctypes.c_size_t),
                ("classes", DWORD * 2),
                ("io", ctypes.c_uint64 * 6),
                ("memory", ctypes.c_size_t * 4),
            )

        extended_limit_information, kill_on_close = 9, 0x2000
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = HANDLE
        job, limits = HANDLE(kernel.CreateJobObjectW(None, None)), Limits(flags=kill_on_close)
        kernel.SetInformationJobObject(
            job, extended_limit_information, ctypes.byref(limits), ctypes.sizeof(limits)
        )
        kernel.AssignProcessToJobObject(job, HANDLE(process.sentinel))

        def kill_all() -> None:
            if not kernel.TerminateJobObject(job, 1) or process.is_alive():
                process.kill()  # a sandbox may have refused the job object
            kernel.CloseHandle(job)

        return kill_all
