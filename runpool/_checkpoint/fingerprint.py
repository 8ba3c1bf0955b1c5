"""Whether a job function is still the one whose results are stored.

Only digests are kept of its source and of a `partial`'s arguments, which may be secret. The source
is taken as text: bytecode and syntax trees change with the Python version.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .identity import NotPlain, digest

_MOST_WRAPPERS = 100  # a proxy may answer `__wrapped__` for ever


class Fingerprint(NamedTuple):
    name: str
    source: str | None  # None where Python does not have it
    arguments: str
    by_id: bool  # whether items are told apart by `id=`

    def difference_from(self, stored: Fingerprint) -> str | None:
        if self.name != stored.name:
            return f"of {stored.name}, not of {self.name}"
        if self.source and stored.source and self.source != stored.source:
            return f"from before the source of {self.name} changed"
        if self.arguments != stored.arguments:
            return f"of {self.name} with other arguments in its partial"
        if self.by_id != stored.by_id:
            return f"stored {'with' if stored.by_id else 'without'} id="
        return None


def fingerprint(fn: Any, by_id: bool) -> Fingerprint:
    arguments: list[tuple[object, bytes]] = []
    for _ in range(_MOST_WRAPPERS):
        if isinstance(fn, partial):
            for name, value in (*enumerate(fn.args), *sorted(fn.keywords.items())):
                with suppress(NotPlain):  # such as a client
                    arguments.append((name, digest(value)))
            fn = fn.func
        elif isinstance(fn, MethodType):
            fn = fn.__func__
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif isinstance(call := type(fn).__call__, FunctionType):
            fn = call
        else:
            break
    source = _source(fn.__code__) if isinstance(fn, FunctionType) else None
    name = str(getattr(fn, "__qualname__", type(fn).__qualname__)).rpartition("<locals>.")[2]
    return Fingerprint(name, source and digest(source).hex(), digest(arguments).hex(), by_id)


def _source(code: CodeType) -> str | None:
    """Without its decorators or, for a lambda, the rest of its line: those hold our options."""
    with suppress(OSError, SyntaxError, ValueError):
        if code.co_name == "<lambda>":
            return _lambda_in("".join(inspect.findsource(code)[0]), code)
        source = inspect.getsource(code)
        if header := re.search(r"^[ \t]*(async )?def ", source, re.MULTILINE):
            return textwrap.dedent(source[header.start() :]).strip()
    return None


def _lambda_in(module: str, code: CodeType) -> str | None:
    """The smallest lambda on its line that holds all of its instructions."""
    places: list[Any] = [place for place in code.co_positions() if place[3]]
    found = [
        ast.get_source_segment(module, node) or ""
        for node in ast.walk(ast.parse(module))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
        if all(
            (node.lineno, node.col_offset) <= (line, column)
            and (end_line, end_column) <= (node.end_lineno, node.end_col_offset)
            for line, end_line, column, end_column in places
        )
    ]
    return min(found, key=len, default=None)
