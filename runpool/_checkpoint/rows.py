"""Finding an item's row in a table of the file.

Rows are only appended, which costs the same however many there are. An index by digest would cost
a page written at random for each. So a batch begins by indexing what earlier ones stored, all at
once and in order, and never looks up a row of its own.

Equal items are separate jobs, so each row is given to one item only. An item takes the row of its
own position. If the input has changed and there is none, it takes one that no other item wants.
"""

from __future__ import annotations

import sqlite3
import sys
from collections.abc import Callable
from typing import Any

from .._base import checks
from .identity import NotPlain, digest

_FEW_EQUAL = 32  # rows that may be stepped over. Beyond that, we remember where we were.
_END = sys.maxsize

LOOKUPS = {
    "results": ("lookup", "indexed"),
    "unfinished": ("unfinished_lookup", "unfinished indexed"),
}


Found = tuple[Any, ...]  # a row's number, and the columns that were asked for


def identify(
    item: object, position: int, by_id: Callable[[Any], object] | None
) -> tuple[object, bytes]:
    """What the item is recognised by, and its digest."""
    value = item if by_id is None else checks.call("id", by_id, item)
    try:
        return value, digest(value)
    except NotPlain as why:
        what = "the item" if by_id is None else "what id= returns for the item"
        raise TypeError(
            f"{what} at index {position} {why}, so a checkpoint cannot recognise it: pass "
            "Checkpoint(path, id=...) with a function that gives a plain value"
        ) from None


def digest_in_format_1(value: object) -> bytes | None:
    try:
        return digest(value, format=1)
    except NotPlain:
        return None


def last_row(connection: sqlite3.Connection, table: str) -> int:
    """The highest number that a row has ever had. None is used twice."""
    found = connection.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", [table]).fetchone()
    return found[0] if found else 0


def index(writer: sqlite3.Connection) -> None:
    """Bring both indexes up to date, within the caller's transaction."""
    for table, (lookup, mark) in LOOKUPS.items():
        writer.execute(
            f"INSERT OR IGNORE INTO {lookup} SELECT digest, position, row FROM {table} WHERE "
            "row > coalesce((SELECT value FROM about WHERE name = ?), 0) ORDER BY 1, 2, 3",
            [mark],
        )
        writer.execute("REPLACE INTO about VALUES (?, ?)", [mark, last_row(writer, table)])
    # Those rows come and go, and a search would have to step over every one that has gone.
    writer.execute("DELETE FROM unfinished_lookup WHERE row NOT IN (SELECT row FROM unfinished)")


def remove(writer: sqlite3.Connection, value: object, digest: bytes, format_1_rows: int) -> int:
    """Delete the rows of an item and of its equals. Return how many were results."""

    def delete(table: str, digest: bytes | None, last: int = _END) -> int:
        rows = f"SELECT row FROM {LOOKUPS[table][0]} WHERE digest = ? AND row <= ?"
        return writer.execute(f"DELETE FROM {table} WHERE row IN ({rows})", [digest, last]).rowcount

    delete("unfinished", digest)
    return delete("results", digest) + delete("results", digest_in_format_1(value), format_1_rows)


class Finder:
    """Gives out the rows of one table that are numbered up to `last`, each once."""

    def __init__(self, reader: sqlite3.Connection, table: str, columns: str, last: int) -> None:
        self._reader, self._taken = reader, bytearray(last // 8 + 1)  # a bit for each row
        lookup = LOOKUPS[table][0]
        select = (
            f"SELECT l.position, row, {columns} FROM {lookup} AS l JOIN {table} USING (row) "
            "WHERE l.digest = ?"
        )
        self._at = f"{select} AND l.position = ? AND l.row <= ?"
        select += " AND (l.position, l.row) > (?, ?) AND (l.position, l.row) < (?, ?)"
        self._forwards = f"{select} ORDER BY l.position, l.row"
        self._backwards = f"{select} ORDER BY l.position DESC, l.row DESC"
        self._any = f"SELECT 1 FROM {lookup} WHERE digest = ? LIMIT 1"
        self._reached: dict[tuple[str, bytes], tuple[int, int]] = {}

    def own(self, digest: bytes, position: int, last: int) -> Found | None:
        for found in self._reader.execute(self._at, (digest, position, last)).fetchall():
            if self._take(found[1]):
                return tuple(found[1:])
        return None

    def spare(
        self, digest: bytes, position: int, last: int, is_wanted: Callable[[int], bool]
    ) -> Found | None:
        """A row from an earlier position, which the input has gone past. Else the row from the
        farthest one that is not known to be wanted there."""
        if not self._reader.execute(self._any, [digest]).fetchone():
            return None
        before = *self._reached.get((self._forwards, digest), (-1, 0)), position, 0
        after = position, _END, *self._reached.get((self._backwards, digest), (_END, 0))
        for query, between in ((self._forwards, before), (self._backwards, after)):
            rows = self._reader.execute(query, (digest, *between))
            for passed, (place, row, *content) in enumerate(rows):
                if passed >= _FEW_EQUAL or (query, digest) in self._reached:
                    self._reached[query, digest] = place, row
                if row <= last and not (place > position and is_wanted(place)) and self._take(row):
                    rows.close()
                    return row, *content
        return None

    def _take(self, row: int) -> bool:
        was_free = not self._taken[row >> 3] & 1 << (row & 7)
        self._taken[row >> 3] |= 1 << (row & 7)
        return was_free
