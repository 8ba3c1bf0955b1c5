"""Which code is the program's own, and so is gone into. The rest goes by its name.

The program is all that was not installed, and the package that the job itself is from.
"""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..objects import WRITTEN_IN_C, instance_dict, is_a

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Nothing tells `requests.get` from a job of an installed application but its name.
_LIBRARIES = {"aiohttp", "httpx", "httpx2", "openai", "requests", "urllib3"}
_LIBRARIES |= {"numpy", "pandas", "polars", "pyarrow", *sys.stdlib_module_names}


def is_runpools(value: Any) -> bool:
    module = value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__
    return str(module).partition(".")[0] == "runpool"


class Ownership:
    def __init__(self) -> None:
        self._packages = {"__main__": True, "runpool": False}  # whose place does not matter
        self._records = lru_cache(None)(_records)

    def adopt(self, job: FunctionType, is_method: bool) -> None:
        """Take the job's package for the program's, unless the job is a library's `client.get`."""
        package = str(job.__globals__.get("__name__")).partition(".")[0]
        records = self._records(package, job.__code__.co_filename) if is_method else []
        # An installer leaves that file for what it got from a folder or a URL, and not by name.
        is_published = any(not (each.parent / "direct_url.json").exists() for each in records)
        if package not in _LIBRARIES and not is_published:
            self._packages.setdefault(package, True)

    def owns_function(self, value: object) -> bool:
        return type(value) is FunctionType and self.owns(value)

    def owns(self, value: Any) -> bool:
        """Whether the program itself defines that function, class or module."""
        if type(value) is FunctionType:
            return not _was_generated(value) and self._owns_module(value.__globals__)
        if is_a(value, ModuleType):
            return self._owns_module(instance_dict(value))
        if not is_a(value, type) or value.__flags__ & WRITTEN_IN_C:
            return False
        name = str(value.__module__)
        return self._owns_module(instance_dict(sys.modules.get(name)) or {"__name__": name})

    def _owns_module(self, names: dict[str, Any]) -> bool:
        file = names.get("__file__") or next(iter(names.get("__path__", ())), None)
        return self.owns_place(str(names.get("__name__")), file)

    def owns_place(self, module: str, file: object) -> bool:
        package = module.partition(".")[0]
        if package in self._packages:
            return self._packages[package]
        if not isinstance(file, str) or file in ("built-in", "frozen"):
            return package not in sys.stdlib_module_names
        if file.startswith(_STANDARD_LIBRARY):
            return False
        is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
        return not is_in_site and not self._records(package, file)


def _records(package: str, file: str) -> list[Path]:
    """The installers' lists that name this file, as after `pip install --target`."""
    path, found = Path(file), []
    for top in (path, *path.parents):
        if top.name.partition(".")[0] == package:
            listed = b"\n" + os.fsencode(path.relative_to(top.parent).as_posix())
            records = top.parent.glob("*.dist-info/RECORD")
            found += [each for each in records if listed in b"\n" + each.read_bytes()]
    return found


def _was_generated(function: FunctionType) -> bool:
    """Whether it is a method that dataclasses, attrs or `namedtuple` wrote for a class."""
    code = function.__code__
    by_dataclasses = code.co_qualname.startswith("__create_fn__")
    by_namedtuple = str(function.__globals__.get("__name__")).startswith("namedtuple_")
    return by_dataclasses or by_namedtuple or "attrs generated" in code.co_filename
