"""Running scripts, and seeing which processes are alive."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import psutil
import pytest

import runpool

UNDER_WINE = psutil.WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

HEAD = """\
import os, signal, subprocess, sys, time
import anyio, runpool
from runpool import in_process, sync
signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT) if __name__ != "__main__" else
              signal.default_int_handler)  # a background job inherits SIG_IGN
"""


def windows_lacks(what):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {what}")


posix_only = windows_lacks("POSIX signals or fork")


def write(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(HEAD + textwrap.dedent(code))
    return path


@contextmanager
def started(*arguments, **options):
    """Python, in a session of its own, which is killed if the test leaves it running."""
    path = os.pathsep.join([str(Path(runpool.__file__).parents[1]), str(Path(__file__).parent)])
    env = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": ""}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    with subprocess.Popen(
        command, env=env, text=True, start_new_session=True, **pipes | options
    ) as program:
        try:
            yield program
        finally:
            program.kill()


def python(*arguments, input=None, **options):
    """What it wrote to its standard output and error."""
    with started(*arguments, **options) as program:
        return program.communicate(input, timeout=60)


def signal_myself(number):
    if sys.platform == "win32":  # where `os.kill` ends a process, whatever its handlers
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


def alive(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def descendants():
    return {each.pid for each in psutil.Process().children(recursive=True)}


def open_descriptors():
    me = psutil.Process()
    return me.num_handles() if psutil.WINDOWS else me.num_fds()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def published(folder):
    """The pids from `process_jobs.start_programs`."""
    eventually((folder / "pids").exists)
    return [*map(int, (folder / "pids").read_text().split())]


async def once_published(folder):
    return await anyio.to_thread.run_sync(published, folder)
