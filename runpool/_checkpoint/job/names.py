"""The names that a function reads, found in its syntax tree.

A name is taken with the attributes and constant keys that follow it, since a job that reads
`args.model` does not depend on `args.verbose`. The target of an assignment is not read.
"""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from ..objects import is_a
from .source import nested_code

ANY: Any = object()  # a key that is worked out as the job runs

_ADDING = ("append", "add", "extend", "update")
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Step(NamedTuple):
    is_attribute: bool
    key: Any


class Import(NamedTuple):
    module: str
    level: int = 0
    names: tuple[str, ...] = ()  # after `from module import`


class Path(NamedTuple):
    """Such as `CONFIG.models["big"]`. A variable is a parameter, or belongs to a closure."""

    kind: Literal["global", "variable", "import"]
    root: Any  # a name, or an `Import`
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        text = str(self.root.module if self.kind == "import" else self.root)
        for is_attribute, key in self.steps:
            text += f".{key}" if is_attribute else "[...]" if key is ANY else f"[{key!r}]"
        return text


@dataclass
class Names:
    reads: set[Path] = field(default_factory=set)
    targets: set[Path] = field(default_factory=set)  # of `=`, `+=` or `del`
    additions: set[Path] = field(default_factory=set)  # as `log.append`, with its result unused
    loose: set[str] = field(default_factory=set)  # attributes of what has no path, such as a local
    imports: dict[str, Path] = field(default_factory=dict)  # by the name that each is given
    paths: dict[ast.AST, Path] = field(default_factory=dict)  # by the node that spells each


def parameters(code: CodeType) -> tuple[str, ...]:
    """The names of all but `*args` and `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def names_of(function: FunctionType, tree: Any) -> Names:
    """Those of a function, and of the functions and comprehensions inside it."""
    if tree is None:
        return _without_source(function)
    code = function.__code__
    return _Reader(tree, {*parameters(code), *code.co_freevars}).names


def _without_source(function: FunctionType) -> Names:
    """A code object does not say which of its names are attributes, so each may be either."""
    names = Names()
    for code in (function.__code__, *nested_code(function.__code__)):
        names.loose.update(code.co_names)
        imported = [op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"]
        names.reads.update(Path("import", Import(module)) for module in imported if module)
    for name in names.loose:
        names.reads.add(Path("global", name))
        if is_a(function.__globals__.get(name), ModuleType):  # as in `sys.argv`
            names.reads.update(Path("global", name, (Step(True, each),)) for each in names.loose)
    return names


class _Reader:
    """Goes through a tree. With each node goes the set of names that are local there."""

    def __init__(self, tree: Any, variables: set[str]) -> None:
        self.names, self._variables = Names(imports=dict(_imports(tree))), variables
        self._pending: list[tuple[ast.AST, set[str]]] = []
        self._add(_body(tree), _locals(tree, set()) - variables)
        while self._pending:  # not by recursion, since a long sum is a deep tree
            self._visit(*self._pending.pop())

    def _add(self, nodes: Any, local: set[str]) -> None:
        self._pending += [(node, local) for node in nodes]

    def _visit(self, node: ast.AST, local: set[str]) -> None:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(attr=method)) as call) if method in _ADDING:
                self._take(call.func, local, self.names.additions)
                self._add([*call.args, *call.keywords], local)
            case ast.Compare(key, [ast.In() | ast.NotIn()], [holder]):  # it looks up, as `[]` does
                self._take(holder, local, self.names.reads, Step(False, ANY))
                self._add([key], local)
            case ast.Name(ctx=use) | ast.Attribute(ctx=use) | ast.Subscript(ctx=use):
                is_read = isinstance(use, ast.Load)
                self._take(node, local, self.names.reads if is_read else self.names.targets)
            case ast.AnnAssign(ast.Name(name), value=value) if name in local:
                self._add([value] if value else [], local)  # a local's type is never evaluated
            case _ if isinstance(node, _FUNCTIONS):
                self._add([node.args, *getattr(node, "decorator_list", ())], local)
                self._add(_body(node), _locals(node, local))
            case _ if isinstance(node, _COMPREHENSIONS):
                self._add([node.generators[0].iter], local)
                self._add(ast.iter_child_nodes(node), _locals(node, local))
            case _:
                self._add(ast.iter_child_nodes(node), local)

    def _take(self, whole: ast.AST, local: set[str], into: set[Path], *steps: Step) -> None:
        """Put the path that a node spells into a set."""
        chain = [node := whole]
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                steps = (Step(True, node.attr), *steps)
            else:
                steps = (Step(False, _constant_key(node.slice)), *steps)
                self._add([node.slice], local)
            chain.append(node := node.value)
        found = []
        if not isinstance(node, ast.Name):
            self._add([node], local)
        else:
            if node.id not in local:
                found.append(Path("variable" if node.id in self._variables else "global", node.id))
            if node.id in self.names.imports:
                found.append(self.names.imports[node.id])
        for start in found:
            into.add(start._replace(steps=start.steps + steps))
            for length, each in enumerate(reversed(chain)):
                self.names.paths[each] = start._replace(steps=start.steps + steps[:length])
        if not found:
            self.names.loose.update(step.key for step in steps if step.is_attribute)


def _constant_key(node: ast.expr) -> object:
    match node:
        case ast.Constant(str() | int() as key):
            return key
        case ast.UnaryOp(ast.USub(), ast.Constant(int(index))):
            return -index
    return ANY


def _body(function: Any) -> list[ast.AST]:
    return [function.body] if isinstance(function, ast.Lambda) else function.body


def _locals(scope: Any, outer: set[str]) -> set[str]:
    """The names that are local in a function or comprehension. To miss one is safe."""
    if isinstance(scope, _COMPREHENSIONS):
        pending: list[ast.AST] = [each.target for each in scope.generators]
    else:
        pending = [scope.args, *_body(scope)]
    bound, is_global, is_nonlocal = set[str](), set[str](), set[str]()
    for node in pending:  # which grows meanwhile
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
                bound.add(name)
            case ast.Global(names):
                is_global.update(names)
            case ast.Nonlocal(names):
                is_nonlocal.update(names)
        if not isinstance(node, _FUNCTIONS | _COMPREHENSIONS | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return (outer | (bound - is_nonlocal)) - is_global


def _imports(tree: ast.AST) -> Iterator[tuple[str, Path]]:
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                statement = Import(node.module or "", node.level, (alias.name,))
                name, inner = alias.name, [alias.name]
            else:  # `import a.b` gives `a`, and `import a.b as c` gives `a.b`
                statement = Import(alias.name)
                name, *inner = alias.name.split(".") if alias.asname else alias.name.split(".")[:1]
            steps = tuple(Step(True, each) for each in inner)
            yield alias.asname or name, Path("import", statement, steps)
