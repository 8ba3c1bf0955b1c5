"""The files that a function reads, where their names can be told before it runs.

That is where it opens a name for reading, or passes one to a `read...` or a `load...`. The name may
be put together from constants and settings, as in `Path(__file__).parent / f"{STYLE}.txt"`.
The names that it looks up in the environment are worked out in the same way.
"""

from __future__ import annotations

import ast
import enum
import operator
import os
import pathlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, product
from types import BuiltinMethodType, MethodType
from typing import Any

from ..objects import ABSENT, has, is_a, package_of
from .names import Names, Path, Step
from .program import Bound, Program, Scope, scope_of

# Nothing else is called or looked up to work out a name.
_FUNCTIONS = [str, os.fspath, os.getenv, os.path.join, os.path.dirname, os.path.abspath]
_FUNCTIONS += [os.path.realpath, os.path.expanduser, os.path.expandvars]
_MEMBERS = {"parent", "parents", "joinpath", "with_name", "with_suffix", "resolve", "absolute"}
_MEMBERS |= {"expanduser", "home", "cwd", "format", "lower", "upper", "get"}
_OPERATORS = {ast.Div: operator.truediv, ast.Add: operator.add, ast.Mod: operator.mod}
_DEEPEST = 5  # helpers that a name is passed down through
_MOST_VALUES = 1000  # of one expression

_ArgumentsIn = Callable[[ast.AST, "_Speller"], list[ast.expr]]


class Files:
    def __init__(
        self,
        program: Program,
        read: Callable[[Any], tuple[Any, Names]],
        is_ignored: Callable[[str], bool],
    ) -> None:
        """`read` gives a function's syntax tree and its names."""
        self._program, self._read, self._is_ignored = program, read, is_ignored

    def read_by(self, bound: Bound) -> Iterator[pathlib.Path]:
        """They need not exist, and some may be no file's name at all, as in `json.loads(TEXT)`."""
        return map(pathlib.Path, self._names(bound, _what_is_read))

    def variables_read_by(self, bound: Bound) -> Iterator[str]:
        return map(str, self._names(bound, _what_is_looked_up))

    def _names(self, bound: Bound, arguments_in: _ArgumentsIn, depth: int = 0) -> Iterator[Any]:
        tree, names = self._read(bound.function)
        nodes = list(ast.walk(tree)) if tree else []
        speller = _Speller(nodes, names, partial(self._look, scope_of(bound)))
        for node in nodes:
            for argument in arguments_in(node, speller):
                yield from filter(_is_name, speller.values_of(argument))
            if isinstance(node, ast.Call) and depth < _DEEPEST:
                for helper in self._helpers_given_a_name(node, speller):
                    yield from self._names(helper, arguments_in, depth + 1)

    def _helpers_given_a_name(self, call: ast.Call, speller: _Speller) -> Iterator[Bound]:
        """Such as `prompt("summary")`, which may open a file that it names by its argument."""
        for function in speller.values_of(call.func):
            if self._program.owns_function(self._program.innermost(function)):
                for args, kwargs in speller.arguments_of(call):
                    if any(map(_is_name, [*args, *kwargs.values()])):
                        *_, helper = self._program.layers(Bound(function, args, kwargs))
                        yield helper

    def _look(self, scope: Scope, path: Path) -> list[Any]:
        values = self._program.follow(scope, path)
        if path == Path("global", "str") and values[0] is ABSENT:
            return [str]
        is_unknown = values[0] is ABSENT or self._is_ignored(str(path))
        return [] if is_unknown else _after(values[-1], path.steps[len(values) - 1 :])


def _what_is_read(node: ast.AST, speller: _Speller) -> list[ast.expr]:
    if isinstance(node, ast.Attribute) and node.attr.startswith("read"):
        return [node.value]  # `path.read_text`, which may be called in a thread
    if not isinstance(node, ast.Call):
        return []

    def is_for_reading(position: int) -> bool:
        modes = [each.value for each in node.keywords if each.arg == "mode"] + node.args[position:]
        return not modes or any(map(_is_reading_mode, speller.values_of(modes[0])))

    name = str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))
    receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    given = [*node.args, *(each.value for each in node.keywords)]
    if name.lstrip("_").startswith(("read", "load")):
        return given
    if name in ("open", "open_file"):  # `path.open(mode)`, or `open(path, mode)`
        return (receiver if is_for_reading(0) else []) + (given[:1] if is_for_reading(1) else [])
    return []


def _what_is_looked_up(node: ast.AST, speller: _Speller) -> list[ast.expr]:
    """The name in `os.environ[name]`, `os.environ.get(name)` or `os.getenv(name)`."""

    def may_be(expression: ast.expr, wanted: object) -> bool:
        return any(value is wanted for value in speller.values_of(expression))

    match node:
        case ast.Subscript(holder, name) | ast.Call(ast.Attribute(holder, "get"), [name, *_]) if (
            may_be(holder, os.environ)
        ):
            return [name]
        case ast.Call(function, args, keywords) if may_be(function, os.getenv):
            return args[:1] or [each.value for each in keywords if each.arg == "key"]
    return []


def _is_reading_mode(value: object) -> bool:
    return type(value) is str and value.startswith("r")


class _Speller:
    """Works out the few kinds of expression that names of files are made with."""

    def __init__(self, nodes: list[ast.AST], names: Names, look: Callable[[Path], list[Any]]):
        self._paths, self._look = names.paths, look
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)  # to each local
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], given):
                    self._assigned[name].append(given)
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as given):
                    self._assigned[name].append(given)
                case ast.For(ast.Name(name), given) | ast.comprehension(ast.Name(name), given):
                    self._assigned[name].append(ast.Starred(given))  # each of its members

    def values_of(self, node: ast.expr) -> list[Any]:
        """Each value that it may have. There is none if only running the job would tell."""
        if node in self._paths:
            return [*map(_plain, self._look(self._paths[node]))]
        match node:
            case ast.Constant(value):
                return [value]
            case ast.Name(name):
                given = self._assigned.pop(name, [])  # meanwhile, so that `a = a / "b"` ends
                found = [value for each in given for value in self.values_of(each)]
                self._assigned[name] = given
                return found[:_MOST_VALUES]
            case ast.Starred(ast.List(members) | ast.Tuple(members)):
                return [value for each in members for value in self.values_of(each)]
            case ast.Starred(holder):
                lists = [each for each in self.values_of(holder) if type(each) in (list, tuple)]
                return [value for each in lists for value in each[:_MOST_VALUES]]
            case ast.IfExp(_, one, other) | ast.BoolOp(_, [one, other]):
                return self.values_of(one) + self.values_of(other)
            case ast.Attribute(holder, key) | ast.Subscript(holder, ast.Constant(key)):
                step = Step(isinstance(node, ast.Attribute), key)
                return [value for each in self.values_of(holder) for value in _after(each, (step,))]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._results([_OPERATORS[type(op)]], ast.Call(node, [left, right], []))
            case ast.JoinedStr(pieces):
                return self._results([lambda *texts: "".join(texts)], ast.Call(node, pieces, []))
            case ast.FormattedValue(inner, -1, None):
                return self._results([format], ast.Call(node, [inner], []))
            case ast.Call(function):
                return self._results([*filter(_is_harmless, self.values_of(function))], node)
        return []

    def arguments_of(self, call: ast.Call) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Each set that it may be given, with ABSENT for any but a name or a whole number."""
        keywords = {each.arg: each.value for each in call.keywords if each.arg}
        choices = [
            [v for v in self.values_of(node) if _is_name(v) or type(v) is int] or [ABSENT]
            for node in (*call.args, *keywords.values())
        ]
        for values in islice(product(*choices), _MOST_VALUES):
            args, named = values[: len(call.args)], values[len(call.args) :]
            yield args, dict(zip(keywords, named, strict=True))

    def _results(self, functions: list[Any], call: ast.Call) -> list[Any]:
        found = []
        for args, kwargs in self.arguments_of(call) if functions else ():
            is_known = not any(each is ABSENT for each in (*args, *kwargs.values()))
            for function in functions if is_known else ():
                with suppress(Exception):  # the job will meet the same error
                    found.append(function(*args, **kwargs))
        return found


def _plain(value: Any) -> Any:
    return value._value_ if is_a(value, enum.StrEnum) else value


def _after(value: Any, steps: tuple[Step, ...]) -> list[Any]:
    for is_attribute, key in steps:
        if is_a(value, enum.EnumType):  # its members are its attributes
            value, is_attribute = dict(value.__members__), False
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
