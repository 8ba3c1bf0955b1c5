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
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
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

from ..._base.credentials import Secrets
from ..identity import single
from ..objects import ABSENT, attributes, has, instance_dict, is_a, package_of, tuple_fields
from . import classes, foreign, tables
from .ownership import is_runpools
from .program import Bound, Program, getter_of, wrapped_by

NOTHING = b""  # the digest of what is no setting

_DEEPEST = 40  # levels that are gone into at once. What lies deeper waits its turn.
LONG = 1000  # characters, from which a text is worth remembering
_SINGLE = (str, bytes, bytearray, numbers.Number, PurePath, UUID)
_SINGLE_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_SORTABLE = ({str}, {int}, {bytes})
_NAMESPACES = (SimpleNamespace, argparse.Namespace, partialmethod)


def joined(kind: str, *parts: bytes) -> bytes:
    framed = [b"%d:%b" % (len(part), part) for part in parts]
    return sha256(b"".join([kind.encode("utf-8", "surrogatepass"), b":", *framed])).digest()


class Settings:
    def __init__(self, program: Program, secrets: Secrets, of_call: Callable[[Bound], bytes]):
        self.texts: set[str] = set()  # that may name environment variables
        self.opaque: set[int] = set()  # the ids of objects whose state could not be seen
        self._program, self._secrets, self._of_call = program, secrets, of_call
        self._known: dict[object, tuple[object, bytes]] = {}  # the object keeps its id in use
        self._depth = 0
        self._postponed: list[Callable[[], bytes]] = []

    def whole(self, value: object) -> list[bytes]:
        """The digests of the outermost value, and of whatever lay too deep within it."""
        parts = [self.of(value)]
        for work in self._postponed:  # which grows meanwhile
            parts.append(work())
        return parts

    def named(self, name: object, value: Any, only_looked_up: bool = False) -> bytes:
        """The digest of a value that goes by a name, which may say that it is a credential.

        The order of a dict cannot matter to a job that only looks up keys in it. That lets a table
        be built from a set, whose order differs in each process.
        """
        if type(name) is str and self._secrets.is_secret(name, value):
            return NOTHING
        if only_looked_up and type(value) in (dict, defaultdict, Counter):
            return self._once(("in any order", id(value)), value, partial(self._of_dict, sort=True))
        return self.of(value)

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str and len(value) < LONG:
            self.texts.add(value)
            return b"s" + self._secrets.without_password(value).encode("utf-8", "surrogatepass")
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
        if issubclass(kind, type):
            return self._of_class(value)
        if issubclass(kind, ModuleType):
            return self._of_module(value)
        if self._program.owns(kind):
            return self._of_own(value)
        if is_runpools(kind) or foreign.holds_no_setting(kind):
            return NOTHING
        if wrapped_by(value) is not ABSENT:  # such as a function under `functools.cache`
            return self._of_call(Bound(value, (), {}))
        if foreign.is_record(kind) or issubclass(kind, _NAMESPACES):
            return self._of_record(value)
        content = self._content(value, is_own=False)
        return self._of_foreign(value) if content is None else content

    def _of_module(self, module: ModuleType) -> bytes:
        names = instance_dict(module)
        if self._program.owns(module):
            return self.of_namespace(names)
        public = {name: value for name, value in list(names.items()) if name[:1] != "_"}
        return self.of(names.get("__name__")) + self._urls([public])  # as `openai.base_url`

    def _of_own(self, value: Any) -> bytes:
        kind = type(value)
        fields = {"": value._name_} if issubclass(kind, enum.Enum) else attributes(value)
        inherited = self._content(value, is_own=True) or NOTHING
        if of_client := fields.keys() & self._kept_by_clients(kind):
            inherited += self._of_client(value)
        own = {name: each for name, each in fields.items() if name not in of_client}
        return joined("object", self.of(kind), inherited, self._pairs(own))

    def _kept_by_clients(self, kind: type) -> set[str]:
        """The attributes in which a base such as `httpx.Client` may keep its state."""
        bases = [base for base in kind.__mro__[:-1] if not self._program.owns(base)]
        if not any(foreign.is_resource(base) or foreign.holds_no_setting(base) for base in bases):
            return set()
        members = [getter_of(each) for base in bases for each in vars(base).values()]
        return {n for each in members if type(each) is FunctionType for n in each.__code__.co_names}

    def _of_record(self, value: Any) -> bytes:
        """Another package's model, dataclass or namespace. A client keeps its public fields."""
        fields, urls = attributes(value), NOTHING
        if foreign.is_record(type(value)) and foreign.is_client(value):
            fields = {name: each for name, each in fields.items() if name[:1] != "_"}
            urls = self._urls(foreign.fields_within(value, foreign.URL_DEPTH))
        return joined(type(value).__name__, self._pairs(fields)) + urls

    def _of_foreign(self, value: Any) -> bytes:
        if foreign.is_client(value):
            return self._of_client(value)
        fields = foreign.without_own_ids(foreign.named_attributes(value))
        state = foreign.state_in_c(value)
        if state == "" and not fields and type(value) is not object:
            self.opaque.add(id(value))
        shown = [self.of(state)] if state else []
        return joined(type(value).__name__, self._pairs(fields, sort=True), *shown)

    def _of_client(self, client: Any) -> bytes:
        if foreign.holds_no_setting(type(client)):
            return NOTHING
        public = foreign.public_settings(client)
        urls = self._urls(foreign.fields_within(client, foreign.URL_DEPTH))
        return (self._pairs(public, sort=True) if public else NOTHING) + urls

    def _urls(self, all_fields: Iterable[dict[Any, Any]]) -> bytes:
        urls: set[str] = set()
        for fields in all_fields:
            self._secrets.note_among(fields)
            urls.update(foreign.urls_among(fields, self._program.owns))
        return joined("urls", *sorted(set(map(self.of, urls)))) if urls else NOTHING

    def _content(self, value: Any, is_own: bool) -> bytes | None:
        """The digest of a value of Python's or a library's, or of a subclass's share in one."""
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return joined(kind.__name__, self.of(value._value_))
        if issubclass(kind, random.Random):
            return joined("Random", self.of(foreign.state_of(value)))
        if issubclass(kind, dict) and (is_own or package_of(kind) in ("builtins", "collections")):
            return self._of_dict(value)
        if (names := tuple_fields(kind)) is not None:
            fields = dict(zip(names, tuple.__iter__(value), strict=False))
            return joined(kind.__name__, self.of(names), self._pairs(fields))
        for base in (list, tuple, deque):
            if issubclass(kind, base):
                return joined(base.__name__, *self._each(list(base.__iter__(value))))
        for base in (set, frozenset):  # type: ignore[assignment]
            if issubclass(kind, base):
                return joined("set", *self._unordered(list(base.__iter__(value))))
        for plain in (str, bytes, int, float) if is_own else ():
            if issubclass(kind, plain):
                return self.of(*vars(plain)["__getnewargs__"](value))
        depth = self._depth
        with suppress(Exception):  # a library's own code may fail, and then its value is not plain
            return self._of_value(value, is_own) or (None if is_own else self._of_shape(value))
        self._depth = depth
        return None

    def _of_dict(self, value: Any, sort: bool = False) -> bytes:
        # An OrderedDict keeps an order of its own, which `move_to_end` changes.
        items = OrderedDict.items(value) if is_a(value, OrderedDict) else dict.items(value)
        factory = value.default_factory if type(value) is defaultdict else None
        return joined("dict", self._pairs(dict(items), sort), self.of(factory))

    def _of_value(self, value: Any, is_own: bool) -> bytes | None:
        """One of a kind that we know, such as a date, an array or a template."""
        kind = type(value)
        if (parts := foreign.parts_of(value)) is not None:
            return joined(parts[0], self.of(parts[1]))
        may_be_single = issubclass(kind, _SINGLE + _SINGLE_TIMES) or package_of(kind) == "numpy"
        if may_be_single and (spelt := single(value)) is not None:
            if kind is str or (issubclass(kind, PurePath) and not is_own):
                self.texts.add(str(value))
            return joined("single", spelt)
        return None

    def _of_shape(self, value: Any) -> bytes | None:
        """One that acts as a type, a collection or a function."""
        kind = type(value)
        if (origin := typing.get_origin(value)) is not None:  # such as `list[Answer]`
            return joined("generic", self.of(typing.get_args(value)), self._of_origin(origin))
        if foreign.is_client(value):  # such as a cache with a lock, or a database
            return None
        if issubclass(kind, Mapping):
            return joined("dict", self._pairs(foreign.members_of(value)))
        if issubclass(kind, Set):
            return joined("set", *self._unordered(list(value)))
        if issubclass(kind, Sequence) or (package_of(kind) == "builtins" and has(kind, "mapping")):
            return joined("list", *self._each(list(value)))
        if callable(value) and has(kind, "__name__"):  # written in C, as `"{}".format` is
            owner = value.__self__ if kind in (BuiltinFunctionType, MethodWrapperType) else None
            return joined(value.__name__, self.of(owner))
        return None

    def _of_origin(self, origin: Any) -> bytes:
        """What `Union`, `Literal` and `Annotated` are made of changes with each Python."""
        if origin.__module__ in ("typing", "types"):
            return self.of(origin.__name__.removesuffix("Type"))
        return self.of(origin)

    def _of_class(self, kind: type) -> bytes:
        if not self._program.owns(kind):
            generic = vars(kind).get("__pydantic_generic_metadata__", {}).get("args")
            return joined(f"{package_of(kind)}.{kind.__name__}", self.of(generic))
        self.texts.update(classes.environment_names(kind))
        members = self._pairs(classes.members(kind, self._program), sort=True)
        return joined(kind.__name__, self.of(kind.__bases__), members)

    def of_namespace(self, names: dict[str, Any]) -> bytes:
        """The digest of all of a module's globals."""
        public = {k: v for k, v in names.items() if not k.startswith("__")}
        return self._pairs(public, sort=True)

    def _pairs(self, pairs: dict[Any, Any], sort: bool = False) -> bytes:
        """With `sort`, the order of the keys does not count."""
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
        if quick := tables.quick_digest(rows):
            return quick
        kind = type(rows[0])
        if levels and (columns := tables.columns(rows, self._program.owns(kind))):
            parts = [joined(name, self._of_rows(each, levels - 1)) for name, each in columns]
            return joined("columns", self.of(kind), *parts)
        return joined("rows", *map(self.of, rows))


def _can_be_sorted(values: Collection[Any]) -> bool:
    kinds = set(map(type, values))
    if kinds == {tuple} and len(set(map(len, values))) == 1:
        columns = zip(*values, strict=True)
        return all(set(map(type, column)) in _SORTABLE for column in columns)
    return kinds in _SORTABLE
