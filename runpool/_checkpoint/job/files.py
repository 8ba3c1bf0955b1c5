"""The files that a function reads, where their names can be told before it runs.

That is where it opens a name for reading, or passes one to a `read...` or a `load...`. The name may
be put together from constants and settings, as in `Path(__file__).parent / f"{STYLE}.txt"`.
"""

from __future__ import annotations

import ast
import operator
import os
import pathlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, product
from types import BuiltinMethodType, MethodType
from typing import Any

from ..objects import has, is_a, package_of
from .names import Names, Path, Step

# Nothing else is called or looked up to work out a name.
_FUNCTIONS = [str, os.fspath, os.getenv, os.path.join, os.path.dirname, os.path.abspath]
_FUNCTIONS += [os.path.realpath, os.path.expanduser, os.path.expandvars]
_MEMBERS = {"parent", "parents", "joinpath", "with_name", "with_suffix", "resolve", "absolute"}
_MEMBERS |= {"expanduser", "home", "cwd", "format", "get"}
_OPERATORS = {ast.Div: operator.truediv, ast.Add: operator.add, ast.Mod: operator.mod}

Look = Callable[[Path], tuple[Any, tuple[Step, ...]]]  # a value, and the steps that are left


def files_read(tree: ast.AST, names: Names, look: Look) -> Iterator[pathlib.Path]:
    """They need not exist, and some may be no file's name at all, as in `json.loads(TEXT)`."""
    nodes = list(ast.walk(tree))
    speller = _Speller(nodes, names, look)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        for argument in _what_is_read(call, speller):
            yield from map(pathlib.Path, filter(_is_name, speller.values_of(argument)))


def _what_is_read(call: ast.Call, speller: _Speller) -> list[ast.expr]:
    def is_for_reading(position: int) -> bool:
        modes = [each.value for each in call.keywords if each.arg == "mode"] + call.args[position:]
        return not modes or any(str(mode)[:1] == "r" for mode in speller.values_of(modes[0]))

    name = str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
    receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    given = [*call.args, *(each.value for each in call.keywords)]
    if name.lstrip("_").startswith(("read", "load")):
        return receiver + given
    if name in ("open", "open_file"):  # `path.open(mode)`, or `open(path, mode)`
        return (receiver if is_for_reading(0) else []) + (given[:1] if is_for_reading(1) else [])
    return []


class _Speller:
    """Works out the few kinds of expression that names of files are made with."""

    def __init__(self, nodes: list[ast.AST], names: Names, look: Look) -> None:
        self._paths, self._look = names.paths, look
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)  # to each local
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self._assigned[name].append(value)
                case ast.For(ast.Name(name), ast.List(values) | ast.Tuple(values)):
                    self._assigned[name] += values

    def values_of(self, node: ast.expr) -> list[Any]:
        """Each value that it may have. There is none if only running the job would tell."""
        if node in self._paths:
            return _after(*self._look(self._paths[node]))
        match node:
            case ast.Constant(value):
                return [value]
            case ast.Name(name):
                given = self._assigned.pop(name, [])  # meanwhile, so that `a = a / "b"` ends
                found = [value for each in given for value in self.values_of(each)]
                self._assigned[name] = given
                return found
            case ast.IfExp(_, one, other) | ast.BoolOp(_, [one, other]):
                return self.values_of(one) + self.values_of(other)
            case ast.Attribute(holder, key) | ast.Subscript(holder, ast.Constant(key)):
                step = Step(isinstance(node, ast.Attribute), key)
                return [value for each in self.values_of(holder) for value in _after(each, (step,))]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._applied([_OPERATORS[type(op)]], [left, right])
            case ast.JoinedStr(pieces):
                return self._applied([lambda *texts: "".join(texts)], pieces)
            case ast.FormattedValue(inner, -1, None):
                return self._applied([format], [inner])
            case ast.Call(function, args, []):
                return self._applied([*filter(_is_harmless, self.values_of(function))], args)
        return []

    def _applied(self, functions: list[Any], args: list[ast.expr]) -> list[Any]:
        choices = [[v for v in self.values_of(a) if _is_name(v) or type(v) is int] for a in args]
        found = []
        for function, *values in islice(product(functions, *choices), 100):
            with suppress(Exception):  # the job will meet the same error
                found.append(function(*values))
        return found


def _after(value: Any, steps: tuple[Step, ...]) -> list[Any]:
    for is_attribute, key in steps:
        if not _is_source_of_names(value) or (is_attribute and key not in _MEMBERS):
            return []
        try:
            value = getattr(value, key) if is_attribute else value[key]
        except Exception:
            return []
    return [value]


def _is_name(value: object) -> bool:
    return type(value) is str or (_is_path_class(type(value)) and has(type(value), "__fspath__"))


def _is_path_class(value: Any) -> bool:
    is_named_so = is_a(value, type) and "Path" in value.__name__  # as in `PosixPath`
    return is_named_so and package_of(value) in ("pathlib", "anyio", "trio")


def _is_source_of_names(value: object) -> bool:
    return _is_name(value) or _is_path_class(value) or value is os.environ or type(value) is dict


def _is_harmless(function: Any) -> bool:
    if type(function) in (MethodType, BuiltinMethodType) and function.__name__ in _MEMBERS:
        return _is_source_of_names(function.__self__)
    return _is_path_class(function) or any(function is each for each in _FUNCTIONS)
