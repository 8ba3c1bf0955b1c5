"""The program that a job belongs to: which code is its own, and what a name in that code means."""

from __future__ import annotations

import enum
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..objects import (
    ABSENT,
    WRITTEN_IN_C,
    attributes,
    class_attribute,
    has,
    instance_dict,
    is_a,
    is_model,
)
from .uses import ANY, Import, Path, Step, Uses, parameters, uses_of

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# The job's package is the program's even if it is installed, but `client.get` makes no HTTP
# client the program's, and `table.query` no library of tables.
_CLIENTS = {"aiohttp", "anthropic", "botocore", "httpx", "httpx2", "openai", "requests", "urllib3"}
_TABLES = {"numpy", "pandas", "polars", "pyarrow"}
MOST_WRAPPERS = 100  # `__wrapped__` may lead in a circle


class Bound(NamedTuple):
    """A callable, and the arguments that it is known to get. ABSENT is an unknown one."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def identity(self) -> tuple[object, ...]:
        return id(self.function), *map(id, self.args), *((k, id(v)) for k, v in self.kwargs.items())


class Scope(NamedTuple):
    """The values that a function's variables have before it is called."""

    function: Any
    values: dict[str, Any]
    cells: dict[str, CellType]
    others: tuple[Any, ...]  # what goes to `*args`


class Place(NamedTuple):
    """Where a value is kept: under a key or attribute of a holder."""

    holder: Any
    key: Any
    value: Any


def is_resource(kind: type) -> bool:
    """Whether its instances are such as locks, loggers, files and clients."""
    if is_model(kind) or has(kind, "__dataclass_fields__"):
        return False
    if issubclass(kind, PurePath):  # before Python 3.13 it has an `__enter__`, which does nothing
        return False
    opens = has(kind, "close", "aclose", "acquire", "__enter__", "__aenter__")
    return opens or issubclass(kind, logging.Logger | logging.LoggerAdapter | type(os.environ))


def is_runpools(value: Any) -> bool:
    module = value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__
    return str(module).partition(".")[0] == "runpool"


def _was_generated(function: FunctionType) -> bool:
    """Whether it is a method that dataclasses, attrs or `namedtuple` wrote for a class."""
    code = function.__code__
    by_dataclasses = code.co_qualname.startswith("__create_fn__")
    by_namedtuple = str(function.__globals__.get("__name__")).startswith("namedtuple_")
    return by_dataclasses or by_namedtuple or "attrs generated" in code.co_filename


def wrapped_by(function: object) -> Any:
    return instance_dict(function).get("__wrapped__", ABSENT)


class Program:
    def __init__(self, job: object) -> None:
        self._uses: dict[CodeType, Uses] = {}
        self._classes: dict[int, dict[str, list[type]]] = {}  # by the id of a module's globals
        self._packages: set[str] = set()
        pending = [job]
        for function in pending:
            *_, (inner, args, _) = self.layers(Bound(function, (), {}))
            if type(inner) is not FunctionType:
                inner = class_attribute(type(inner), "__call__")
            if type(inner) is FunctionType and is_runpools(inner):  # `partial(limit.run, fn)`
                pending += args[1:2]
            elif type(inner) is FunctionType:
                self._packages.add(str(inner.__globals__.get("__name__")).partition(".")[0])
        self._packages -= _CLIENTS | _TABLES | sys.stdlib_module_names

    def uses(self, function: FunctionType) -> Uses:
        if (code := function.__code__) not in self._uses:
            self._uses[code] = uses_of(code)
        return self._uses[code]

    # What is the program's own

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
        return self._owns_place(str(names.get("__name__")), file)

    def _owns_place(self, module: str, file: object) -> bool:
        package = module.partition(".")[0]
        if package in self._packages or package in ("__main__", "runpool"):
            return package != "runpool"
        if not isinstance(file, str) or file in ("built-in", "frozen"):
            return package not in sys.stdlib_module_names
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
        return not is_installed and not file.startswith(_STANDARD_LIBRARY)

    # Callables

    def layers(self, bound: Bound) -> Iterator[Bound]:
        """The wrappers that a call goes through, outermost first, and last what they wrap."""
        function, args, kwargs = bound
        for _ in range(MOST_WRAPPERS):
            kind = type(function)
            if issubclass(kind, partial):
                args, kwargs = (*function.args, *args), function.keywords | kwargs
                function = function.func
            elif kind is MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif (
                self.owns(kind) and type(call := class_attribute(kind, "__call__")) is FunctionType
            ):
                function, args = call, (function, *args)
            elif (inner := wrapped_by(function)) is not ABSENT and not is_a(function, ModuleType):
                yield Bound(function, args, kwargs)
                function = inner
            else:
                break
        yield Bound(function, args, kwargs)

    def innermost(self, function: object) -> Any:
        *_, last = self.layers(Bound(function, (), {}))
        return last.function

    def scope(self, bound: Bound) -> Scope:
        function, args, kwargs = bound
        code = function.__code__
        positional = parameters(code)[: code.co_argcount]
        values = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values |= (function.__kwdefaults__ or {}) | dict(zip(positional, args, strict=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values |= kwargs
        for name, cell in cells.items():
            with suppress(ValueError):  # it is empty
                values[name] = cell.cell_contents
        return Scope(function, values, cells, args[len(positional) :])

    # Names

    def follow(self, scope: Scope, path: Path) -> list[Place]:
        """The places that a path goes through, as far as that can be told without running code.

        The first is its root. If there is not one more for each step, the last value is what the
        rest of the path starts from.
        """
        places = [self._root(scope, path)]
        for step in path.steps:
            if places[-1].value is ABSENT or (place := self.step(places[-1].value, step)) is None:
                break
            places.append(place)
        return places

    def members_of_items(self, scope: Scope) -> Iterator[tuple[str, Place]]:
        """What the function may get from an item's class, as by `task.prompt()`, with its name.

        No item has been seen yet. So each attribute of a value that is not known is looked for in
        each of the program's classes that items may be of, in the modules near the function.
        """
        uses = self.uses(scope.function)
        names = set(uses.loose)
        for path in uses.reads:
            if path.kind == "variable" and scope.values.get(path.root, ABSENT) is ABSENT:
                names.update(step.key for step in path.steps if step.is_attribute)
        classes = self._item_classes(scope.function.__globals__)
        for name in sorted(names & classes.keys()):
            for kind in classes[name]:
                if place := self.step(kind, Step(True, name)):
                    yield f"{kind.__name__}.{name}", place

    def _item_classes(self, names: dict[str, Any]) -> dict[str, list[type]]:
        """Those near a module's globals, by the name of each member that the program gave them."""
        if id(names) not in self._classes:
            found = self._classes[id(names)] = {}
            values = [each for module in self._near(names) for each in list(module.values())]
            classes = {id(each): each for each in values if is_a(each, type)}.values()
            for kind in sorted(filter(self.owns, classes), key=lambda kind: kind.__name__):
                if is_model(kind) or has(kind, "__dataclass_fields__", "_fields"):
                    for name in {n for base in kind.__mro__ if self.owns(base) for n in vars(base)}:
                        if not name.startswith("__"):
                            found.setdefault(name, []).append(kind)
        return self._classes[id(names)]

    def _near(self, names: dict[str, Any]) -> list[dict[str, Any]]:
        """The globals of a module, of the main one, and of the program's that it imports from.

        Not those of every module, since which ones are loaded differs from run to run.
        """
        found = [names, instance_dict(sys.modules.get("__main__"))]
        for each in list(names.values()):
            if self.owns_function(each):
                found.append(each.__globals__)
            elif is_a(each, ModuleType) and self.owns(each):
                found.append(instance_dict(each))
        return list({id(each): each for each in found}.values())

    def _root(self, scope: Scope, path: Path) -> Place:
        if path.kind == "variable":
            return Place(scope.cells.get(path.root), ANY, scope.values.get(path.root, ABSENT))
        names = scope.function.__globals__
        if not self.owns(scope.function):
            return Place(None, ANY, ABSENT)
        if path.kind == "import":
            return Place(None, ANY, self._imported(path.root, names))
        return Place(names, path.root, dict.get(names, path.root, ABSENT))

    def _imported(self, statement: Import, names: dict[str, Any]) -> Any:
        """A module of the program's that the job imports as it runs. It is imported now."""
        with suppress(Exception):  # the job will meet the same error, if it gets there
            if not statement.level:
                package = statement.module.partition(".")[0]
                if (module := sys.modules.get(package)) is not None:
                    is_own = self.owns(module)
                else:
                    spec: Any = importlib.util.find_spec(package)
                    file = spec.origin or next(iter(spec.submodule_search_locations))
                    is_own = self._owns_place(package, file)
                if not is_own:
                    return ABSENT
            return __import__(statement.module, names, None, statement.names or (), statement.level)
        return ABSENT

    def step(self, holder: Any, step: Step) -> Place | None:
        kind, key = type(holder), step.key
        if step.is_attribute:
            if issubclass(kind, ModuleType):
                names = instance_dict(holder)
                # What a lazy package has under a name depends on whether that has been used yet.
                is_lazy = "__getattr__" in names and not self.owns(holder)
                return Place(names, key, names[key]) if key in names and not is_lazy else None
            value = self._attribute(holder, key)
            return None if value is ABSENT else Place(holder, key, value)
        getter = class_attribute(kind, "__getitem__")
        if getter is vars(dict)["__getitem__"] and dict.__contains__(holder, key):
            return Place(holder, key, dict.get(holder, key))
        if kind in (list, tuple) and type(key) is int and -len(holder) <= key < len(holder):
            return Place(holder, key % len(holder), holder[key])
        return None

    def _attribute(self, holder: Any, name: str) -> Any:
        """What `holder.name` gives. For a property of the program's, its getter as a method.

        ABSENT if it depends on code that is not followed, and so perhaps on all of `holder`.
        """
        is_class = is_a(holder, type)
        kind = holder if is_class else type(holder)
        if issubclass(kind, enum.Enum) or (is_resource(kind) and not self.owns(kind)):
            return ABSENT
        own = {} if is_class else attributes(holder)
        if "_wrapped" in own and not self.owns(kind):  # a lazy proxy, as Django's settings are
            return attributes(own["_wrapped"]).get(name, ABSENT)
        if type(class_attribute(kind, "__getattribute__")) is FunctionType:
            return ABSENT
        member = class_attribute(kind, name)
        if name in own and type(member) is not property:
            return own[name]
        function = getter_of(member)
        if not self.owns_function(self.innermost(function)):
            return ABSENT if has(type(member), "__get__") else member
        if type(member) is classmethod:
            return MethodType(function, kind)
        is_bound = (
            not is_class and type(member) is not staticmethod and has(type(member), "__get__")
        )
        return MethodType(function, holder) if is_bound else function


def getter_of(member: Any) -> Any:
    """The function behind a property or the like. Anything else is returned as it is."""
    if type(member) is property:
        return member.fget
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.func if type(member) is cached_property else member
