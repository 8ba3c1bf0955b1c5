"""Which item is which: a digest of its content, the same in every process and Python version.

`hash` is salted, and `pickle` and `repr` depend on versions, on the order of a set and on which
objects are shared. So each value is spelt out as a letter for its kind, a length and its content,
which no two different values have in common. Stored digests depend on this spelling: it is part of
the file's format.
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

_DEEPEST = 100


class NotPlain(Exception):
    """Says what it is about a value that has no digest."""


def digest(value: object) -> bytes:
    return blake2b(_spelt(value, 0), digest_size=16).digest()


def _part(kind: bytes, content: bytes) -> bytes:
    return b"%b%d:%b" % (kind, len(content), content)


def _text(kind: bytes, text: str) -> bytes:
    return _part(kind, str.encode(text, "utf-8", "surrogatepass"))


def _spelt(value: Any, depth: int) -> bytes:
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
            member.append(_spelt(value.value, depth))
        return _part(b"e", _spelt(member, 0))
    is_dataclass = dataclasses.is_dataclass(type(value))
    if not is_dataclass and not isinstance(value, tuple | list | dict | set | frozenset):
        return _single(value)
    if depth == _DEEPEST:
        raise NotPlain(f"contains itself, or is over {_DEEPEST} levels deep")
    depth += 1
    if is_dataclass:
        fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        fields |= _attributes(value)
        return _part(b"c", _text(b"s", type(value).__qualname__) + _pairs(fields, depth))
    hides_items = isinstance(value, dict) and type(value).items not in (
        dict.items,
        OrderedDict.items,
    )
    if hides_items or _attributes(value):  # as a MultiDict does
        raise NotPlain(f"is or holds a {type(value).__qualname__}")
    if isinstance(value, dict):
        return _pairs(value, depth)
    parts = [_spelt(each, depth) for each in value]
    if isinstance(value, set | frozenset):
        return _part(b"{", b"".join(sorted(parts)))
    return _part(b"(" if isinstance(value, tuple) else b"[", b"".join(parts))


def _attributes(value: object) -> dict[str, Any]:
    """All that an object has been given, such as by a subclass, but for what it merely caches."""
    own = getattr(value, "__dict__", {})
    cached = (name for name in own if isinstance(getattr(type(value), name, None), cached_property))
    return {name: own[name] for name in own.keys() - {*cached, "__orig_class__"}}


def _pairs(values: dict[Any, Any], depth: int) -> bytes:
    pairs = [_spelt(key, depth) + _spelt(value, depth) for key, value in values.items()]
    return _part(b"m", b"".join(sorted(pairs)))


def _single(value: Any) -> bytes:
    numpy_kind = getattr(getattr(value, "dtype", None), "kind", None)
    if value is None or isinstance(value, bool) or (numpy_kind == "b" and value.ndim == 0):
        return _text(b"k", str(value))
    if isinstance(value, str):
        return _text(b"s", value)
    if isinstance(value, bytes | bytearray):
        return _part(b"b", bytes(value))
    if numpy_kind == "m":  # a timedelta64 passes for an integer, whatever its unit
        raise NotPlain("is or holds a numpy timedelta64")
    if isinstance(value, numbers.Integral):  # numpy's too
        return _spelt(int(value), 0)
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
    raise NotPlain(f"is or holds a {type(value).__qualname__}")
