"""What a process inherits as it starts, so that we can tell when a worker is out of date.

A worker whose surroundings are no longer the program's is replaced, not brought up to date: its
modules may have read the old ones as they were imported. This is looked at for every call.

A worker in which a job has changed them serves only the same map, queue or limiter from then on.
Other inherited settings, such as the umask, stay as they were when the worker started.
"""

from __future__ import annotations

import os
import sys

if sys.platform == "win32":
    _environment = os.environ

    def _user() -> object:
        return None

else:
    # The dict in which `os.environ` keeps its items. Copying it takes a hundredth of the time.
    from posix import environ as _environment

    def _user() -> object:
        return os.geteuid(), os.getegid()


def surroundings() -> object:
    """A value that stays equal for as long as a new process would inherit the same."""
    files = _identity("."), _identity(0), _identity(1), _identity(2)
    return files, _environment.copy(), sys.path[:], sys.argv[:], _user()


def _identity(file: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def flush_streams() -> None:
    """Keep what the program and its workers print in order."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, ValueError, OSError):  # absent, closed or broken
            continue
