"""Looking into any object without running its code.

`getattr`, `hasattr`, `vars` and even `isinstance` can run a property or a `__getattr__`, which may
open a connection or never return. These read the dictionaries and slots that lie beneath.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

ABSENT: Any = object()
WRITTEN_IN_C = 1 << 8  # among a class's flags

# Bookkeeping of Python's and pydantic's, which equal objects need not share.
_NOT_CONTENT = {"__orig_class__", "__pydantic_fields_set__", "__fields_set__", "__dict__"}
_NOT_CONTENT |= {"__weakref__", "_attrs_cached_hash"}


def is_a(value: object, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def class_attribute(kind: type, name: str) -> Any:
    """What the class or a base has under that name, with no descriptor applied, or ABSENT."""
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return ABSENT


def has(kind: type, *names: str) -> bool:
    return any(class_attribute(kind, name) is not ABSENT for name in names)


def _dict_getter(kind: type) -> Callable[[Any], Any]:
    for base in kind.__mro__:
        found: Any = vars(base).get("__dict__")
        if type(found) in (GetSetDescriptorType, MemberDescriptorType):
            return found.__get__  # type: ignore[no-any-return]
    return lambda _: {}


def instance_dict(value: object) -> dict[str, Any]:
    return own if isinstance(own := _dict_getter(type(value))(value), dict) else {}


def attributes(value: object) -> dict[str, Any]:
    """All that an object has been given, in its dictionary or slots, but for what it caches."""
    return attribute_reader(type(value))(value)


def attribute_reader(kind: type) -> Callable[[Any], dict[str, Any]]:
    """`attributes`, for many objects of one class."""

    def read(value: object) -> dict[str, Any]:
        found = dict(dict_of(value))
        for name, slot in slots:
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
        for name in ("__pydantic_extra__", "__pydantic_private__") if slots else ():
            found |= found.pop(name, None) or {}
        for name in found.keys() - content:
            if name in _NOT_CONTENT or type(class_attribute(kind, name)) is cached_property:
                del found[name]
            else:
                content.add(name)
        return found

    dict_of = _dict_getter(kind)
    content: set[str] = set()  # the names that have been found to count
    slotted = [members for members in map(vars, kind.__mro__) if members.get("__slots__")]
    slots = [(k, v) for each in slotted for k, v in each.items() if type(v) is MemberDescriptorType]
    return read


def is_model(kind: type) -> bool:
    """Whether it is a class of pydantic's, of either version, or of attrs'."""
    return has(kind, "__pydantic_fields_set__", "__fields_set__", "__attrs_attrs__")


def tuple_fields(kind: type) -> tuple[str, ...] | None:
    """The fields of a named tuple's class."""
    fields = class_attribute(kind, "_fields") if issubclass(kind, tuple) else None
    return fields if type(fields) is tuple else None


def package_of(kind: type) -> str:
    module = vars(kind).get("__module__")
    return (module if type(module) is str else str(kind.__module__)).partition(".")[0]
