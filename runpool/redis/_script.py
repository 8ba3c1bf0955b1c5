"""The Lua script, which is put together from the files beside this one."""

from __future__ import annotations

import hashlib
from importlib.resources import files

_PARTS = ("store", "meters", "keys", "clients", "line", "recovery", "upgrade", "step")

SOURCE = b"".join(files(__package__).joinpath(f"{part}.lua").read_bytes() for part in _PARTS)
SHA = hashlib.sha1(SOURCE, usedforsecurity=False).hexdigest()
