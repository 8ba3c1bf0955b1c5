"""The digest of a setting: of any value at all, by as much of it as is plain.

Unlike an item's digest, this never fails. A part that cannot be read counts for nothing, and hides
no other. A value that is met again is not gone through again, so cycles and sharing cost nothing.
"""

from __future__ import annotations

import argparse
import datetime
import enum
import numbers
import operator
import random
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial, partialmethod
from hashlib import sha256
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from uuid import UUID

from ..._base.credentials import is_credential, is_surely_credential
from ..identity import single
from ..libraries import taken_apart
from ..objects import (
    ABSENT,
    attributes,
    has,
    instance_dict,
    is_a,
    is_model,
    package_of,
    tuple_fields,
)
from . import classes, tables
from .program import Bound, Program, getter_of, is_resource, is_runpools, wrapped_by
from .uses import ANY
from .writes import Writes

NOTHING = b""  # the digest of what is no setting

_DEEPEST = 40  # levels that are gone into at once. What lies deeper waits its turn.
LONG = 1000  # characters, from which a text is worth remembering
_SINGLE = (str, bytes, bytearray, numbers.Number, PurePath, UUID)
_SINGLE_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_SORTABLE = ({str}, {int}, {bytes})
_NAMESPACES = (SimpleNamespace, argparse.Namespace, partialmethod)
_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller, slice)


def joined(kind: str, *parts: bytes) -> bytes:
    framed = [b"%d:%b" % (len(part), part) for part in parts]
    return sha256(b"".join([kind.encode("utf-8", "surrogatepass"), b":", *framed])).digest()


class Settings:
    def __init__(self, program: Program, writes: Writes, of_call: Callable[[Bound], bytes]) -> None:
        self.texts: set[str] = set()  # that may name environment variables
        self.credentials: set[str] = set()  # or what may be, to keep out of messages
        self._program, self._writes, self._of_call = program, writes, of_call
        self._known: dict[object, tuple[object, bytes]] = {}  # the object keeps its id in use
        self._client_state: dict[type, set[str]] = {}
        self._depth = 0
        self._postponed: list[Callable[[], bytes]] = []

    def whole(self, value: object) -> bytes:
        """The digest of the outermost value."""
        parts = [self.of(value)]
        for work in self._postponed:  # which grows meanwhile
            parts.append(work())
        return joined("whole", *parts)

    def named(self, name: object, value: Any, only_looked_up: bool = False) -> bytes:
        """The digest of a value that goes by a name, which may say that it is a credential.

        The order of a dict cannot matter to a job that only looks up keys in it. That lets a table
        be built from a set, whose order differs in each process.
        """
        if type(name) is str and is_credential(name) and (texts := _texts_in(value)) is not None:
            self.credentials.update(each for each in texts if type(each) is str)
            if all(is_surely_credential(name, each) for each in texts):
                return NOTHING
        if only_looked_up and type(value) in (dict, defaultdict, Counter):
            return self._once(("in any order", id(value)), value, partial(self._of_dict, sort=True))
        return self.of(value)

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str and len(value) < LONG:
            self.texts.add(value)
            return b"s" + str.encode(value, "utf-8", "surrogatepass")
        if value is None or kind is bool or kind is float:
            return repr(value).encode()
        if kind is int:
            return b"i%x" % value
        if value is ABSENT:
            return NOTHING
        if kind is MethodType or kind is FunctionType or issubclass(kind, partial):
            bound = Bound(value, (), {})
            if kind is MethodType:  # a new object each time that it is looked up
                bound = Bound(value.__func__, (value.__self__,), {})
            return self._once(bound.identity, bound, self._of_call)
        return self._once(id(value), value, self._of_object)

    def _once(self, key: object, value: Any, work: Callable[[Any], bytes]) -> bytes:
        if key not in self._known:
            self._known[key] = value, b"met at %d" % self._depth  # for a cycle to find
            if self._depth == _DEEPEST:
                self._known[key] = value, b"postponed %d" % len(self._postponed)
                self._postponed.append(partial(work, value))
            else:
                self._depth += 1
                self._known[key] = value, work(value)
                self._depth -= 1
        return self._known[key][1]

    def _of_object(self, value: Any) -> bytes:
        kind = type(value)
        if ANY in self._writes.keys_of(value):
            return NOTHING
        if issubclass(kind, type):
            return self._of_class(value)
        if issubclass(kind, ModuleType):
            if not self._program.owns(value):
                return self.of(instance_dict(value).get("__name__"))
            return self.of_namespace(instance_dict(value))
        if self._program.owns(kind):
            fields = {"": value._name_} if issubclass(kind, enum.Enum) else attributes(value)
            for name in fields.keys() & self._kept_by_clients(kind):
                del fields[name]
            inherited = self._content(value, is_own=True) or NOTHING
            return joined("object", self.of(kind), inherited, self._pairs(value, fields))
        if is_runpools(kind):
            return NOTHING
        if wrapped_by(value) is not ABSENT:  # such as a function under `functools.cache`
            return self._of_call(Bound(value, (), {}))
        if is_model(kind) or has(kind, "__dataclass_fields__") or issubclass(kind, _NAMESPACES):
            fields = attributes(value)
            if is_model(kind):  # it may be a client, which keeps its state in private attributes
                fields = {k: v for k, v in fields.items() if not k.startswith("_")}
            return joined(kind.__name__, self._pairs(value, fields))
        if (content := self._content(value, is_own=False)) is not None:
            return content
        return NOTHING if is_resource(kind) else self._of_other(value)

    def _of_other(self, value: Any) -> bytes:
        """Another package's object, such as a fitted model, goes by what it shows of itself.

        Its private attributes hold ids and times that differ in each process, so of those only
        arrays count. Nor does an attribute that is named as a cache. An object that holds a lock,
        logger, file, client or credential is taken for a client, and goes by its class's name.
        """
        kind = type(value)
        if issubclass(kind, random.Random):  # it keeps no seed, and its state changes with use
            return joined(kind.__name__)
        fields = {k: v for k, v in attributes(value).items() if type(k) is str}
        if any(map(is_credential, fields)) or any(map(is_resource, {*map(type, fields.values())})):
            return joined(kind.__name__)
        shown = {k: v for k, v in fields.items() if _is_shown(k, v)}
        return joined(kind.__name__, self._pairs(value, shown, sort=True))

    def _kept_by_clients(self, kind: type) -> set[str]:
        """The attributes in which a base such as `httpx.Client` may keep its state."""
        if kind not in self._client_state:
            bases = [base for base in kind.__mro__ if not self._program.owns(base)]
            members = [getter_of(each) for base in bases for each in vars(base).values()]
            is_client = is_resource(kind) and any(map(is_resource, bases))
            functions = [each for each in members if is_client and type(each) is FunctionType]
            self._client_state[kind] = {n for each in functions for n in each.__code__.co_names}
        return self._client_state[kind]

    def _content(self, value: Any, is_own: bool) -> bytes | None:
        """The digest of a value of Python's or a library's, or of a subclass's share in one."""
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return joined(kind.__name__, self.of(value._value_))
        if issubclass(kind, dict) and (is_own or package_of(kind) in ("builtins", "collections")):
            return self._of_dict(value)
        if (names := tuple_fields(kind)) is not None:
            fields = dict(zip(names, tuple.__iter__(value), strict=False))
            return joined(kind.__name__, self.of(names), self._pairs(value, fields))
        for base in (list, tuple, deque):
            if issubclass(kind, base):
                members = list(base.__iter__(value))
                for index in self._writes.keys_of(value):
                    if type(index) is int and 0 <= index < len(members):
                        members[index] = None
                return joined(base.__name__, *self._each(members))
        for base in (set, frozenset):  # type: ignore[assignment]
            if issubclass(kind, base):
                return joined("set", *self._unordered(list(base.__iter__(value))))
        for plain in (str, bytes, int, float) if is_own else ():
            if issubclass(kind, plain):
                return self.of(*vars(plain)["__getnewargs__"](value))
        with suppress(Exception):  # a library's own code may fail, and then its value is not plain
            return self._of_library(value, is_own)
        return None

    def _of_dict(self, value: Any, sort: bool = False) -> bytes:
        if ANY in self._writes.keys_of(value):
            return NOTHING
        # An OrderedDict keeps an order of its own, which `move_to_end` changes.
        items = OrderedDict.items(value) if is_a(value, OrderedDict) else dict.items(value)
        factory = value.default_factory if type(value) is defaultdict else None
        return joined("dict", self._pairs(value, dict(items), sort), self.of(factory))

    def _of_library(self, value: Any, is_own: bool) -> bytes | None:
        kind = type(value)
        if (parts := taken_apart(value)) is not None:
            return joined(parts[0], self.of(parts[1]))
        may_be_single = issubclass(kind, _SINGLE + _SINGLE_TIMES) or package_of(kind) == "numpy"
        if may_be_single and (spelt := single(value)) is not None:
            if kind is str or (issubclass(kind, PurePath) and not is_own):
                self.texts.add(str(value))
            return joined("single", spelt)
        if is_own or is_resource(kind):
            return None
        if (origin := typing.get_origin(value)) is not None:  # such as `list[Answer]`
            return joined("generic", self.of(typing.get_args(value)), self.of(origin))
        if issubclass(kind, _GETTERS):
            return joined(kind.__name__, self.of(value.__reduce__()[:2]))
        if package_of(kind) == "numpy" and kind.__name__ == "Generator":
            bits = value.bit_generator
            # Given no seed, numpy draws one of 128 bits.
            is_drawn = type(seed := bits.seed_seq.entropy) is int and seed >= 2**64
            return self.of((type(bits), None if is_drawn else seed, bits.seed_seq.spawn_key))
        if package_of(kind) == "jinja2" and kind.__name__ == "Template":
            return self.of(value.root_render_func)
        if issubclass(kind, Mapping):
            return joined("dict", self._pairs(value, dict(value.items())))
        if issubclass(kind, Set):
            return joined("set", *self._unordered(list(value)))
        if issubclass(kind, Sequence) or (package_of(kind) == "builtins" and has(kind, "mapping")):
            return joined("list", *self._each(list(value)))
        if callable(value) and has(kind, "__name__"):  # written in C, as `"{}".format` is
            owner = value.__self__ if kind in (BuiltinFunctionType, MethodWrapperType) else None
            return joined(value.__name__, self.of(owner))
        return None

    def _of_class(self, kind: type) -> bytes:
        if not self._program.owns(kind):
            generic = vars(kind).get("__pydantic_generic_metadata__", {}).get("args")
            return joined(f"{package_of(kind)}.{kind.__name__}", self.of(generic))
        self.texts.update(classes.environment_names(kind))
        members = self._pairs(kind, classes.members(kind, self._program), sort=True)
        return joined(kind.__name__, self.of(kind.__bases__), members)

    def of_namespace(self, names: dict[str, Any]) -> bytes:
        """The digest of all of a module's globals."""
        public = {k: v for k, v in names.items() if not k.startswith("__")}
        return self._pairs(names, public, sort=True)

    def _pairs(self, holder: object, pairs: dict[Any, Any], sort: bool = False) -> bytes:
        """With `sort`, the order of the keys does not count. This may change `pairs`."""
        for key in self._writes.keys_of(holder):
            pairs.pop(key, None)
        if len(pairs) >= tables.ROWS and _can_be_sorted(pairs):
            keys = sorted(pairs) if sort else list(pairs)
            return joined("table", *self._each(keys), *self._each([*map(pairs.get, keys)]))
        spelt = [(self.of(key), key) for key in pairs]
        if sort:
            spelt.sort(key=operator.itemgetter(0))
        parts = [(name, self.named(key, pairs[key])) for name, key in spelt]
        if sort:  # two keys may have one digest
            parts.sort()
        return joined("pairs", *[each for pair in parts if pair[1] for each in pair])

    def _unordered(self, members: list[Any]) -> list[bytes]:
        if _can_be_sorted(members):
            return self._each(sorted(members))
        return sorted(map(self.of, members))

    def _each(self, members: list[Any]) -> list[bytes]:
        if len(members) < tables.ROWS:
            return list(map(self.of, members))
        starts = range(0, len(members), tables.ROWS)
        return [self._of_rows(members[n : n + tables.ROWS], tables.LEVELS) for n in starts]

    def _of_rows(self, rows: list[Any], levels: int) -> bytes:
        """Like rows are split into columns, since those are more often of built-in values."""
        written = self._writes.holders
        if quick := tables.quick_digest(rows, unless=written):
            return quick
        kind = type(rows[0])
        if levels and (columns := tables.columns(rows, self._program.owns(kind), unless=written)):
            parts = [joined(name, self._of_rows(each, levels - 1)) for name, each in columns]
            return joined("columns", self.of(kind), *parts)
        return joined("rows", *map(self.of, rows))


def _is_shown(name: str, value: object) -> bool:
    is_array = (package_of(type(value)), type(value).__name__) == ("numpy", "ndarray")
    return "cache" not in name and (is_array or not name.startswith("_"))


def _can_be_sorted(values: Collection[Any]) -> bool:
    kinds = set(map(type, values))
    if kinds == {tuple} and len(set(map(len, values))) == 1:
        columns = zip(*values, strict=True)
        return all(set(map(type, column)) in _SORTABLE for column in columns)
    return kinds in _SORTABLE


def _texts_in(value: Any) -> list[Any] | None:
    """A credential is text, or a collection of texts. A number or a regex of that name is none."""
    members = [value]
    if type(value) in (dict, list, tuple, set, frozenset):
        members = list(value.values() if type(value) is dict else value)
    if all(each is None or is_a(each, str | bytes) for each in members):
        return members
    return None
