"""What a job assigns to or adds to, such as a counter or a cache. That is no setting.

To take a setting for a counter would let a stale answer through, so only what is plain to see
counts: writes in the functions that the job names, to values that can be reached by name. A method
that the job is not seen to call, such as a setter, writes nothing here.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, MutableMapping
from types import FunctionType, ModuleType
from typing import Any

from ..objects import ABSENT, class_attribute, instance_dict, is_a
from .program import Bound, Place, Program, Scope
from .uses import ANY, Call, Constant, Operand, Path, Step

_ADDING = {"add", "append", "appendleft", "extend", "extendleft", "insert", "setdefault", "update"}
_AROUND_A_BLOCK = ("__enter__", "__exit__", "__aenter__", "__aexit__")
_CONTAINERS = (dict, list, set, deque, bytearray)
_PLAIN = (str, bytes, int, float)
_STORES = (*_CONTAINERS, MutableMapping)


class Writes:
    def __init__(self, program: Program, job: object) -> None:
        self._program = program
        self._keys: dict[int, set[Any]] = {}  # by the id of their holder. ANY is all of it.
        self._pending = [Bound(job, (), {})]
        seen: set[tuple[object, ...]] = set()
        for bound in self._pending:  # which grows meanwhile, and keeps those ids in use
            for layer in program.layers(bound):
                if layer.identity not in seen:
                    seen.add(layer.identity)
                    self._look_at(layer)

    @property
    def holders(self) -> Collection[int]:
        return self._keys.keys()

    def keys_of(self, holder: object) -> Collection[Any]:
        return self._keys.get(id(holder), ())

    def covers(self, place: Place) -> bool:
        keys = self.keys_of(place.holder)
        return ANY in keys or place.key in keys

    def _look_at(self, bound: Bound) -> None:
        function = bound.function
        if not self._program.owns(function):  # as `limit.run` does, it may call what it is given
            self._pending += [Bound(each, (), {}) for each in bound.args if callable(each)]
        if type(function) is not FunctionType:
            return
        if not (self._program.owns(function) or function.__closure__):
            return
        scope, uses = self._program.scope(bound), self._program.uses(function)
        for name in uses.rebound:
            scope.values.pop(name, None)  # what it writes to may be a copy
            if name in scope.cells:
                self._add(scope.cells[name], ANY)
        for path in uses.writes:
            self._write(scope, path)
        for call in uses.calls:
            self._call(scope, call)
        for path in uses.reads:
            if callable(value := self._program.follow(scope, path)[-1].value):
                self._pending.append(Bound(value, (), {}))
        for path in uses.entered:
            manager = self._value(scope, path)
            self._methods(type(manager), _AROUND_A_BLOCK, manager)
        if "__class__" in scope.cells and bound.args:  # it uses `super()`
            for base in type(bound.args[0]).__mro__:
                self._methods(base, [function.__code__.co_name], bound.args[0])

    def _methods(self, kind: type, names: Iterable[str], instance: object) -> None:
        """Look at methods that are called without being named."""
        for name in names:
            if self._program.owns_function(method := class_attribute(kind, name)):
                self._pending.append(Bound(method, (instance,), {}))

    def _call(self, scope: Scope, call: Call) -> None:
        path = call.function
        if path.steps and path.steps[-1].is_attribute and path.steps[-1].key in _ADDING:
            for holder in self._holders(scope, path):
                if is_a(holder, dict):
                    self._add(holder, *self._keys_added(scope, call, holder))
                elif is_a(holder, _CONTAINERS):
                    self._add(holder, ANY)
        if callable(function := self._value(scope, path)):
            args = tuple(self._value(scope, each) for each in call.args)
            kwargs = {name: self._value(scope, each) for name, each in call.kwargs.items()}
            self._pending.append(Bound(function, args, kwargs))
            if is_a(function, type):
                self._methods(function, ["__init__"], ABSENT)

    def _keys_added(self, scope: Scope, call: Call, holder: dict[Any, Any]) -> list[Any]:
        """The keys that `setdefault` or `update` gives to a dict."""
        if not call.args:
            return list(call.kwargs)
        first, last = call.args[0], call.args[-1]
        if not isinstance(first, Constant):
            return [ANY]
        if isinstance(first.value, dict):
            return [*first.value, *call.kwargs]
        if call.function.steps[-1].key != "setdefault":
            return [ANY]
        default = last.value if isinstance(last, Constant) else self._value(scope, last)
        held = dict.get(holder, first.value, default)
        is_default = held is default or (type(held) is type(default) in _PLAIN and held == default)
        # Any other value was not put there by the job, but chosen in place of the default.
        return [first.value] if is_default or default is ABSENT else []

    def _value(self, scope: Scope, operand: Operand) -> Any:
        if isinstance(operand, Path):
            places = self._program.follow(scope, operand)
            if len(places) > len(operand.steps):
                return places[-1].value
        return ABSENT

    def _write(self, scope: Scope, path: Path) -> None:
        if not path.steps:
            if self._program.owns(scope.function):
                self._add(scope.function.__globals__, path.root)
            return
        last = path.steps[-1]
        for holder in self._holders(scope, path):
            if last.key is ANY:  # with a named key, that method would seem to change every key
                self._methods(type(holder), ["__setitem__"], holder)
            if place := self._program.step(holder, last):
                self._add(place.holder, place.key)
            elif last.is_attribute and is_a(holder, ModuleType):
                self._add(instance_dict(holder), last.key)
            elif last.key is not ANY or is_a(holder, _STORES):  # not a table that it also reads
                self._add(holder, last.key)

    def _holders(self, scope: Scope, path: Path) -> list[Any]:
        """All that the path's last step may be taken from."""
        holders = [self._program.follow(scope, Path(path.kind, path.root))[0].value]
        for step in path.steps[:-1]:
            holders = [each for holder in holders for each in self._children(holder, step)]
        return [each for each in holders if each is not ABSENT]

    def _children(self, holder: Any, step: Step) -> list[Any]:
        if is_a(holder, defaultdict) and not step.is_attribute:  # reading it adds to it
            self._add(holder, step.key)
        elif step.key is ANY and type(holder) in (dict, list, tuple):
            return list(holder.values() if type(holder) is dict else holder)
        elif place := self._program.step(holder, step):
            return [place.value]
        return []

    def _add(self, holder: object, *keys: object) -> None:
        self._keys.setdefault(id(holder), set()).update(keys)
