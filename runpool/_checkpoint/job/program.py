"""What a name in the program's code stands for, as far as that can be told without running it."""

from __future__ import annotations

import enum
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..objects import ABSENT, attributes, class_attribute, has, instance_dict, is_a, is_model
from .names import Import, Path, Step, parameters
from .ownership import Ownership, is_runpools

MOST_WRAPPERS = 100  # `__wrapped__` may lead in a circle
_MARKS_OF_A_RECORD = ("__dataclass_fields__", "_fields", "_member_map_")  # the last is an enum's


class Bound(NamedTuple):
    """A callable, and the arguments that it is known to get."""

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
    others: tuple[Any, ...]  # what goes to `*args`


def scope_of(bound: Bound) -> Scope:
    function, args, kwargs = bound
    code = function.__code__
    positional = parameters(code)[: code.co_argcount]
    values = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    values |= (function.__kwdefaults__ or {}) | dict(zip(positional, args, strict=False)) | kwargs
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            values[name] = cell.cell_contents
    return Scope(function, values, args[len(positional) :])


def wrapped_by(function: object) -> Any:
    return instance_dict(function).get("__wrapped__", ABSENT)


def getter_of(member: Any) -> Any:
    """The function behind a property or the like. Anything else is returned as it is."""
    if type(member) is property:
        return member.fget
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.func if type(member) is cached_property else member


class Program(Ownership):
    def __init__(self, job: object) -> None:
        super().__init__()
        self._classes: dict[int, list[type]] = {}  # by the id of a module's globals
        pending = [job]
        for function in pending:
            *_, (inner, args, _) = self.layers(Bound(function, (), {}))
            if type(inner) is not FunctionType:
                inner, args = class_attribute(type(inner), "__call__"), (inner, *args)
            if type(inner) is FunctionType and is_runpools(inner):  # `partial(limit.run, fn)`
                pending += args[1:2]
            elif type(inner) is FunctionType:
                self.adopt(inner, is_method=bool(args) and has(type(args[0]), inner.__name__))

    # Callables

    def layers(self, bound: Bound) -> Iterator[Bound]:
        """The wrappers that a call goes through, outermost first, and last what they wrap."""
        function, args, kwargs = bound
        for _ in range(MOST_WRAPPERS):
            kind = type(function)
            call = class_attribute(kind, "__call__")
            if issubclass(kind, partial):
                args, kwargs = (*function.args, *args), function.keywords | kwargs
                function = function.func
            elif kind is MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif type(call) is FunctionType and self.owns(kind):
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

    # Names

    def follow(self, scope: Scope, path: Path) -> list[Any]:
        """The value of a path's root, and the value after each step that can be taken."""
        names = scope.function.__globals__
        if path.kind == "variable":
            values = [scope.values.get(path.root, ABSENT)]
        elif path.kind == "import":
            values = [self._imported(path.root, names)]
        else:
            values = [_resolved(dict.get(names, path.root, ABSENT))]
        for step in path.steps:
            if values[-1] is ABSENT or (value := self.step(values[-1], step)) is ABSENT:
                break
            values.append(value)
        return values

    def _imported(self, statement: Import, names: dict[str, Any]) -> Any:
        """A module that the job imports as it runs. It is imported now, unless it is an installed
        one that is not loaded yet: nobody has changed its settings, and it may be slow to load."""
        package = statement.module.partition(".")[0]
        is_at_hand = statement.level or package in sys.modules or package in sys.stdlib_module_names
        with suppress(Exception):  # the job will meet the same error, if it gets there
            if not is_at_hand:
                spec: Any = importlib.util.find_spec(package)
                file = spec.origin or next(iter(spec.submodule_search_locations))
                if not self.owns_place(package, file):
                    return ABSENT
            return __import__(statement.module, names, None, statement.names, statement.level)
        return ABSENT

    def step(self, holder: Any, step: Step) -> Any:
        """What an attribute or a key gives. ABSENT if that depends on code which is not followed,
        and so perhaps on all of `holder`."""
        kind, key = type(holder), step.key
        if step.is_attribute and issubclass(kind, ModuleType):
            return self._of_module(holder, key)
        if step.is_attribute:
            return self._attribute(holder, key)
        if class_attribute(kind, "__getitem__") is vars(dict)["__getitem__"]:
            return dict.get(holder, key, ABSENT)
        if kind in (list, tuple) and type(key) is int and -len(holder) <= key < len(holder):
            return holder[key]
        return ABSENT

    def _of_module(self, module: ModuleType, name: str) -> Any:
        if name in (names := instance_dict(module)) or self.owns(module):
            return _resolved(names.get(name, ABSENT))
        # Have a lazy package load it, or what we found would depend on whether it has been used.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return getattr(module, name)
        return ABSENT

    def _attribute(self, holder: Any, name: str) -> Any:
        """For a property of the program's, this is its getter as a method."""
        is_class = is_a(holder, type)
        kind = holder if is_class else type(holder)
        own = {} if is_class else attributes(holder)
        if "_wrapped" in own and not self.owns(kind):  # a lazy proxy, as Django's settings are
            return attributes(own["_wrapped"]).get(name, ABSENT)
        intercepts = type(class_attribute(kind, "__getattribute__")) is FunctionType
        if intercepts or issubclass(kind, enum.Enum):
            return ABSENT
        member = class_attribute(kind, name)
        if name in own and type(member) is not property:
            return own[name]
        function, is_descriptor = getter_of(member), has(type(member), "__get__")
        if not self.owns_function(self.innermost(function)):
            return ABSENT if is_descriptor else member
        if type(member) is classmethod:
            return MethodType(function, kind)
        is_bound = is_descriptor and not is_class and type(member) is not staticmethod
        return MethodType(function, holder) if is_bound else function

    # Items

    def members_of_items(self, scope: Scope, names: set[str]) -> Iterator[tuple[type, str, Any]]:
        """What a function may get from an item's class, as by `task.prompt()`.

        No item has been seen yet. So each of these attributes is looked for in each class that
        items may be of, in the modules near the function.
        """
        for kind in self._item_classes(scope.function.__globals__):
            members = {name for base in kind.__mro__ if self.owns(base) for name in vars(base)}
            for name in sorted(names & members):
                member = getter_of(class_attribute(kind, name))
                is_method = self.owns_function(self.innermost(member))
                if is_method or not name.startswith("__"):
                    found = self._attribute(kind, name)
                    yield kind, name, member if found is ABSENT and is_method else found

    def _item_classes(self, names: dict[str, Any]) -> list[type]:
        if id(names) not in self._classes:
            values = [each for module in self._near(names) for each in list(module.values())]
            classes = {id(each): each for each in values if is_a(each, type) and self.owns(each)}
            found = [k for k in classes.values() if is_model(k) or has(k, *_MARKS_OF_A_RECORD)]
            self._classes[id(names)] = sorted(found, key=lambda kind: kind.__name__)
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


def _resolved(value: Any) -> Any:
    """What `lazy import` has left in a module's globals is imported now."""
    if (type(value).__module__, type(value).__name__) != ("builtins", "lazy_import"):
        return value
    with suppress(Exception):
        return value.resolve()
    return ABSENT
