"""A quick digest of many plain values at once, for a job that reads a large table.

Looking at each value in Python takes seconds for a million. `marshal` writes the built-in types at
the speed of C and, in its version 2, in the same way on every Python. But it takes any buffer for
bytes, and repeats a shared value as often as it is referred to. So the values are vetted first, a
level at a time, and also in C.
"""

from __future__ import annotations

import datetime
import gc
import hashlib
import marshal
from decimal import Decimal
from operator import length_hint
from typing import Any
from uuid import UUID

from ..objects import WRITTEN_IN_C, attribute_reader, package_of, tuple_fields

ROWS = 256  # that are taken at a time
LEVELS = 3  # of records within records, that are split into columns

_PRINTABLE = {datetime.date, datetime.datetime, Decimal, UUID}
_BUILT_IN = {type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset}
_DEEPEST = 8
_LARGEST = 8 << 20  # members and characters in one level


def quick_digest(rows: list[Any]) -> bytes | None:
    """None if the rows hold anything but built-in values."""
    level = rows
    for _ in range(_DEEPEST):
        if not _BUILT_IN.issuperset(map(type, level)) or sum(map(length_hint, level)) > _LARGEST:
            return None
        below = gc.get_referents(*level)
        if not below:
            return hashlib.sha256(marshal.dumps(rows, 2)).digest()
        level = below
    return None


def columns(rows: list[Any], is_own: bool) -> list[tuple[str, list[Any]]] | None:
    """Each field's values, if the rows are records of one class that have the same fields."""
    kind = type(rows[0])
    if len(set(map(type, rows))) > 1:
        return None
    if kind in _PRINTABLE:
        return [("", list(map(str, rows)))]
    if (package_of(kind), kind.__name__) == ("numpy", "ndarray"):  # such as embeddings
        if any(row.dtype.kind not in "biufc" for row in rows):
            return None
        return [("", [(r.shape, r.dtype.str, hashlib.sha256(r.tobytes()).digest()) for r in rows])]
    if kind is tuple or tuple_fields(kind) is not None:
        rows = [dict(enumerate(tuple.__iter__(row))) for row in rows]
    elif is_own and all(
        base is object or not base.__flags__ & WRITTEN_IN_C for base in kind.__mro__
    ):
        rows = list(map(attribute_reader(kind), rows))
    elif kind is not dict:
        return None
    names = list(rows[0])
    if not {str, int}.issuperset(map(type, names)) or any(list(row) != names for row in rows):
        return None
    return [(repr(name), [row[name] for row in rows]) for name in names]
