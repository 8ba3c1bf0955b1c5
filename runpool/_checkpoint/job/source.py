"""A function's code, as a digest that comments, layout and the Python version do not change.

Bytecode changes with the version, and even with layout, so the syntax tree is used instead. But the
file may have been edited since it was imported. So it is compiled again, and believed only if it
still has this very function. Where it has not, or there is no file, the bytecode stands in.

A job with no source, as under `python -c`, thus counts by each name whole and by no file, and is
refused after an upgrade of Python.
"""

from __future__ import annotations
import __future__

import ast
import inspect
import linecache
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from ..._base.credentials import Secrets
from ..identity import NotPlain, digest

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_NOT_MEANING = ("ctx", "kind", "type_comment")  # fields of a node


class Sources:
    """Parses and compiles each file once."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def tree_of(self, code: CodeType) -> Any:
        """The node that defines it, or None."""
        return self._file_of(code).definition(code)

    def text_of(self, code: CodeType) -> str | None:
        """What format 1 went by: the text without its decorators, comments and all."""
        if not (file := self._file_of(code)).text:
            return None
        if (node := file.definition(code)) is None:
            return instructions(code).hex()
        return textwrap.dedent(ast.get_source_segment(file.text, node, padded=True) or "")

    def _file_of(self, code: CodeType) -> _File:
        if code.co_filename not in self._files:
            self._files[code.co_filename] = _File(code.co_filename)
        return self._files[code.co_filename]


def digest_of(code: CodeType, tree: Any, secrets: Secrets) -> bytes:
    if tree is None:
        return instructions(code)
    # Decorators and defaults have been evaluated, and count by the values that they gave.
    arguments = _meaning(tree.args, secrets, skip=("defaults", "kw_defaults"))
    return digest(repr((arguments, _meaning(tree, secrets, skip=("args", "decorator_list")))))


class _File:
    def __init__(self, name: str) -> None:
        linecache.checkcache(name)
        self.text = "".join(linecache.getlines(name))
        self._statements: list[ast.stmt] = []
        self._compiled: dict[ast.stmt | None, list[CodeType]] = {}
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            self._statements = ast.parse(self.text).body

    def definition(self, code: CodeType) -> Any:
        """The node that compiles to `code`, if there is one."""
        running = instructions(code)
        # A notebook compiles each statement alone, which can give other bytecode than a whole file.
        for statement in (self._statement_at(code.co_firstlineno), None):
            for each in self._compile(statement, code.co_flags):
                if each.co_qualname == code.co_qualname and instructions(each) == running:
                    return _definition(self._statement_at(each.co_firstlineno), each)
        return None

    def _statement_at(self, line: int) -> ast.stmt | None:
        return next((each for each in self._statements if (each.end_lineno or 0) >= line), None)

    def _compile(self, statement: ast.stmt | None, flags: int) -> list[CodeType]:
        """The functions in one statement, or in the whole file."""
        if statement not in self._compiled:
            tree = ast.Module([statement] if statement else self._statements, [])
            flags = flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            found = self._compiled[statement] = []
            with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                found += nested_code(compile(tree, "", "exec", flags, dont_inherit=True))
        return self._compiled[statement]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def texts_in(code: CodeType) -> Iterator[str]:
    constants = list(code.co_consts)
    for each in constants:  # which grows meanwhile
        if isinstance(each, CodeType | tuple | frozenset):
            constants += each.co_consts if isinstance(each, CodeType) else each
        elif isinstance(each, str):
            yield each


def instructions(code: CodeType) -> bytes:
    """A digest of what the code does, wherever in its file it stands."""
    return digest((code.co_code, code.co_names, code.co_varnames, _constants(code.co_consts)))


def _constants(constants: tuple[object, ...]) -> list[bytes]:
    found = []
    for each in constants:
        try:
            found.append(instructions(each) if isinstance(each, CodeType) else digest(each))
        except NotPlain:  # a slice, or `...`
            found.append(digest(repr(each)))
    return found


def _definition(statement: ast.AST | None, code: CodeType) -> ast.AST | None:
    """The innermost function that begins on its first line and holds all of its instructions."""
    places: list[Any] = [place for place in code.co_positions() if place[3]]
    found = None
    for node in ast.walk(statement) if statement else ():  # outer ones first
        if isinstance(node, _FUNCTIONS) and node.name == code.co_name:
            if min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno and places:
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if all(start <= (a, c) and (b, d) <= end for a, b, c, d in places):
                found = node
    return found


def _meaning(root: ast.AST, secrets: Secrets, skip: tuple[str, ...]) -> list[object]:
    """The tree as a flat list. Empty fields are left out, since newer Pythons add some."""
    found: list[object] = []
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            found.append(len(node))
            pending += node
        elif isinstance(node, ast.Constant):
            value = node.value
            found.append(ascii(secrets.without_password(value) if type(value) is str else value))
        elif not isinstance(node, ast.AST):
            found.append(node)
        else:
            skipped = (*_NOT_MEANING, *skip) if node is root else _NOT_MEANING
            fields = {k: v for k, v in _fields(node, secrets).items() if v and k not in skipped}
            found.append((type(node).__name__, *fields))
            pending += fields.values()
    return found


def _fields(node: ast.AST, secrets: Secrets) -> dict[str, Any]:
    """A node's fields, less the indentation of a docstring and any credential written in place."""

    def unless_secret(name: object, value: ast.expr | None) -> ast.expr | None:
        text = value.value if isinstance(value, ast.Constant) else None
        is_named_text = isinstance(name, str) and isinstance(text, str | bytes)
        return None if is_named_text and secrets.is_secret(str(name), text) else value

    fields = dict(ast.iter_fields(node))
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() if text := ast.get_docstring(node, False):
            fields["body"] = [" ".join(inspect.cleandoc(text).split()), *node.body[1:]]
        case ast.JoinedStr():  # some Pythons pad one with empty pieces
            fields["values"] = [each for each in node.values if getattr(each, "value", 1) != ""]
        case (
            ast.keyword(arg=str(name))
            | ast.Assign(targets=[ast.Name(id=name) | ast.Attribute(attr=name)])
            | ast.AnnAssign(target=ast.Name(id=name) | ast.Attribute(attr=name))
        ):
            fields["value"] = unless_secret(name, node.value)
        case ast.Dict():
            names = [getattr(key, "value", None) for key in node.keys]
            fields["values"] = list(map(unless_secret, names, node.values))
    return fields
