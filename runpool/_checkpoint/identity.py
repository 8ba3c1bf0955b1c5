"""Which item is which: a digest of its content, the same in every process and Python version.

`hash` is salted, and `pickle` and `repr` depend on versions, on the order of a set and on which
objects are shared. So each value is spelt out as a letter for its kind, a length and its content,
which no two different values have in common. Stored digests depend on this spelling: it is part of
the file's format.

A container goes by its members, up to 100 levels deep, whatever the order of a dict's keys. An
enum, named tuple, dataclass or model goes by its fields and its class's name, without the module.
An array or table goes by its shape, types, values and labels.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import numbers
from collections import OrderedDict
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from hashlib import blake2b
from pathlib import PurePath
from typing import Any
from uuid import UUID

from .libraries import taken_apart
from .objects import attributes, is_model, tuple_fields

_DEEPEST = 100


class NotPlain(Exception):
    """Says what it is about a value that has no digest."""


def digest(value: object, format: int = 2) -> bytes:
    """Format 1 took a named tuple for a tuple, and knew no models and no libraries' values."""
    return blake2b(_spelt(value, 0, format), digest_size=16).digest()


def _part(kind: bytes, content: bytes) -> bytes:
    return b"%b%d:%b" % (kind, len(content), content)


def _text(kind: bytes, text: str) -> bytes:
    return _part(kind, str.encode(text, "utf-8", "surrogatepass"))


def _spelt(value: Any, depth: int, format: int) -> bytes:
    if type(value) is str:
        return _text(b"s", value)
    if type(value) is int:
        return _part(b"i", b"%x" % value)
    if isinstance(value, enum.Enum):  # before the numbers and text that it may also be
        # A combination of flags may have no name, and its name depends on the Python version.
        member: list[object] = [
            type(value).__qualname__,
            None if isinstance(value, enum.Flag) else value.name,
        ]
        with suppress(NotPlain):
            member.append(_spelt(value.value, depth, 1))  # in format 2 as well
        return _part(b"e", _spelt(member, 0, 1))
    kind = type(value)
    is_dataclass = dataclasses.is_dataclass(kind)
    if not is_dataclass and not isinstance(value, tuple | list | dict | set | frozenset):
        if (spelt := single(value)) is not None:
            return spelt
        if format == 1 or (parts := _parts(value)) is None:
            raise NotPlain(f"is or holds a {kind.__qualname__}")
        return _part(b"o", _spelt(parts, depth, format))
    if depth >= _DEEPEST:
        raise NotPlain(f"contains itself, or is over {_DEEPEST} levels deep")
    depth += 1
    if is_dataclass:
        fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        fields |= _attributes(value)
        return _part(b"c", _text(b"s", kind.__qualname__) + _pairs(fields, depth, format))
    hides_items = isinstance(value, dict) and kind.items not in (dict.items, OrderedDict.items)
    if hides_items or _attributes(value):  # as a MultiDict does
        raise NotPlain(f"is or holds a {kind.__qualname__}")
    if isinstance(value, dict):
        return _pairs(value, depth, format)
    members = [_spelt(each, depth, format) for each in value]
    if isinstance(value, set | frozenset):
        return _part(b"{", b"".join(sorted(members)))
    if format > 1 and kind is not tuple and (names := tuple_fields(kind)) is not None:
        return _part(b"n", _spelt((kind.__qualname__, *names), 0, format) + b"".join(members))
    return _part(b"(" if isinstance(value, tuple) else b"[", b"".join(members))


def _parts(value: object) -> tuple[str, object] | None:
    kind = type(value)
    return (kind.__qualname__, attributes(value)) if is_model(kind) else taken_apart(value)


def _attributes(value: object) -> dict[str, Any]:
    """All that an object has been given, such as by a subclass, but for what it merely caches."""
    own = getattr(value, "__dict__", {})
    cached = (name for name in own if isinstance(getattr(type(value), name, None), cached_property))
    return {name: own[name] for name in own.keys() - {*cached, "__orig_class__"}}


def _pairs(values: dict[Any, Any], depth: int, format: int) -> bytes:
    pairs = [_spelt(k, depth, format) + _spelt(v, depth, format) for k, v in values.items()]
    return _part(b"m", b"".join(sorted(pairs)))


def single(value: Any) -> bytes | None:
    """The spelling of a value that has no parts, such as a number or a date. Else None."""
    numpy_kind = getattr(getattr(value, "dtype", None), "kind", None)
    if value is None or isinstance(value, bool) or (numpy_kind == "b" and value.ndim == 0):
        return _text(b"k", str(value))
    if isinstance(value, str):
        return _text(b"s", value)
    if isinstance(value, bytes | bytearray):
        return _part(b"b", bytes(value))
    if numpy_kind == "m":  # a timedelta64 passes for an integer, whatever its unit
        return None
    if isinstance(value, numbers.Integral):  # numpy's too
        return _spelt(int(value), 0, 1)
    if isinstance(value, numbers.Rational):
        return _text(b"q", f"{value.numerator:x}/{value.denominator:x}")
    if isinstance(value, numbers.Real):
        return _text(b"f", float(value).hex())
    if isinstance(value, numbers.Complex):
        return _text(b"j", f"{float(value.real).hex()},{float(value.imag).hex()}")
    if isinstance(value, Decimal):
        return _text(b"d", str(value).upper())  # the case of its exponent is a setting
    if isinstance(value, PurePath):
        return _text(b"p", value.as_posix())
    if isinstance(value, UUID):
        return _part(b"u", value.bytes)
    if isinstance(value, datetime.time) and value.tzinfo and value.utcoffset() is None:
        return _text(b"t", f"{value.isoformat()} {value.tzinfo}")  # the offset depends on the day
    if isinstance(value, datetime.date | datetime.time):
        return _text(b"t", value.isoformat())
    if isinstance(value, datetime.timedelta):
        nanoseconds = getattr(value, "nanoseconds", 0)  # pandas has them
        return _text(b"l", f"{value.days},{value.seconds},{value.microseconds},{nanoseconds}")
    return None
