"""The content of a file that a job reads, or that an item names."""

from __future__ import annotations

import hashlib
import os
import stat
from contextlib import suppress
from typing import Any, NamedTuple

_LONGEST_PATH = 4096


class Stamp(NamedTuple):
    """A file's size and time, which tell cheaply that it has not been touched."""

    path: Any
    size: int
    time: int  # in nanoseconds

    def stored(self) -> str | None:
        """With a digest of the content. None if that cannot be read."""
        digest = digest_of_file(self.path)
        return None if digest is None else f"{self.size} {self.time} {digest.hex()}"

    def is_untouched_since(self, stored: str) -> bool:
        return stored.startswith(f"{self.size} {self.time} ")


def has_same_content(one: str, other: str) -> bool:
    return one.split()[-1] == other.split()[-1]


def stamp_of(item: object) -> Stamp | None:
    """None unless the item is the path of an ordinary file."""
    if isinstance(item, str):
        if len(item) > _LONGEST_PATH or "://" in item or "\n" in item:  # not worth asking
            return None
    elif not isinstance(item, os.PathLike):
        return None
    try:
        status = os.stat(item)
    except (OSError, ValueError):
        return None
    return Stamp(item, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def digest_of_file(path: str | os.PathLike[str]) -> bytes | None:
    """None unless it is an ordinary file that can be read. Reading a pipe would use it up."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None
