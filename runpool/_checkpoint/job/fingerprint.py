"""Whether a job function is still the one whose results are stored.

Only digests are kept of its source and of a `partial`'s arguments, which may be secret. The source
is taken as text: bytecode and syntax trees change with the Python version.
"""

from __future__ import annotations

import ast
import linecache
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .identity import NotPlain, digest

_MOST_WRAPPERS = 100  # a proxy may answer `__wrapped__` for ever
_DEEPEST = 4  # levels of an argument that are searched for plain parts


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


def fingerprint(fn: Any, by_id: bool, depth: int = 0) -> Fingerprint:
    arguments: list[tuple[object, bytes]] = []
    for _ in range(_MOST_WRAPPERS):
        if isinstance(fn, partial):
            for name, value in (*enumerate(fn.args), *sorted(fn.keywords.items())):
                if (found := _argument(value, depth + 1)) is not None:
                    arguments.append((name, found))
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


def _argument(value: Any, depth: int) -> bytes | None:
    """A digest of as much of it as can be recognised. None for such as a client."""
    with suppress(NotPlain):
        return digest(value)
    if depth > _DEEPEST:
        return None
    if isinstance(value, FunctionType | partial):  # as in `partial(limit.run, fn)`
        return digest(fingerprint(value, False, depth))
    if type(value) is dict:
        return digest({_argument(k, depth + 1): _argument(v, depth + 1) for k, v in value.items()})
    if type(value) in (list, tuple):
        return digest([_argument(each, depth + 1) for each in value])
    return None


def _source(code: CodeType) -> str | None:
    """Without its decorators or, for a lambda, the rest of its line: those hold our options.

    The file may have been edited since it was imported. So it is compiled again, and believed only
    if it still has this function. Otherwise the bytecode has to stand in.
    """
    linecache.checkcache(code.co_filename)
    if not (module := "".join(linecache.getlines(code.co_filename))):
        return None
    running = _instructions(code)
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(module)
        compiled = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        for each in _nested(compiled):
            is_same = each.co_qualname == code.co_qualname and _instructions(each) == running
            if is_same and (node := _definition(tree, each)) is not None:
                return textwrap.dedent(ast.get_source_segment(module, node, padded=True) or "")
    return running.hex()


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _instructions(code: CodeType) -> bytes:
    """A digest of what the code does, wherever in its file it stands."""
    constants = [
        _instructions(each) if isinstance(each, CodeType) else _argument(each, 0)
        for each in code.co_consts
    ]
    return digest((code.co_code, code.co_names, code.co_varnames, constants))


def _definition(tree: ast.AST, code: CodeType) -> ast.AST | None:
    """The innermost function that begins on its first line and holds all of its instructions."""
    places: list[Any] = [place for place in code.co_positions() if place[3]]
    found = None
    for node in ast.walk(tree):  # outer ones first
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if all(start <= (a, c) and (b, d) <= end for a, b, c, d in places):
                found = node
    return found
