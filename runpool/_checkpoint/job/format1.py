"""What format 1 recorded of a job. A file of that format is compared by it, once.

It had the function's name, a digest of its text, and one of the plain arguments of a `partial`.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from ..identity import NotPlain, digest
from ..objects import ABSENT, class_attribute
from .ownership import is_runpools
from .program import MOST_WRAPPERS, wrapped_by
from .source import Sources

_DEEPEST = 4  # levels of an argument that were searched for plain parts


def changes_since(stored: dict[str, Any], job: object) -> list[str]:
    name, source, arguments, _ = _record(job, 0)
    is_edited = source and stored["source"] and source != stored["source"]
    if name != stored["name"] or is_edited:
        return [f"the code of {name}"]
    return [] if arguments == stored["arguments"] else [f"the arguments of {name}"]


def _record(fn: Any, depth: int) -> tuple[str, str | None, str, bool]:
    arguments: list[tuple[object, bytes]] = []
    for _ in range(MOST_WRAPPERS):
        if isinstance(fn, partial):
            for name, value in (*enumerate(fn.args), *sorted(fn.keywords.items())):
                if (found := _argument(value, depth + 1)) is not None:
                    arguments.append((name, found))
            fn = fn.func
        elif isinstance(fn, MethodType):
            fn = fn.__func__
        elif (inner := wrapped_by(fn)) is not ABSENT:
            fn = inner
        elif isinstance(call := class_attribute(type(fn), "__call__"), FunctionType):
            fn = call
        else:
            break
    # The text of `limit.run` is that of the release which wrote the file.
    has_text = isinstance(fn, FunctionType) and not is_runpools(fn)
    source = Sources().text_of(fn.__code__) if has_text else None
    name = str(getattr(fn, "__qualname__", type(fn).__qualname__)).rpartition("<locals>.")[2]
    return name, source and digest(source).hex(), digest(arguments).hex(), False


def _argument(value: Any, depth: int) -> bytes | None:
    with suppress(NotPlain):
        return digest(value, format=1)
    if depth > _DEEPEST:
        return None
    if isinstance(value, FunctionType | partial):
        return digest(_record(value, depth))
    if type(value) is dict:
        return digest({_argument(k, depth + 1): _argument(v, depth + 1) for k, v in value.items()})
    if type(value) in (list, tuple):
        return digest([_argument(each, depth + 1) for each in value])
    return None
