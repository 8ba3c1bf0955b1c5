"""One batch's use of its checkpoint: finding each item's stored result, and adding new ones.

Rows are only appended, which costs the same however many there are. An index by digest would cost
a page written at random for each. So a batch begins by indexing what earlier ones stored, all at
once and in order, and never looks up a row of its own.

Every method blocks. For those that can take long, it also says how much work they are.
"""

from __future__ import annotations

import json
import sqlite3
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from .._base import checks
from . import file
from .checkpoint import Checkpoint, codec_name, decode, other_codec, stored_id
from .fingerprint import Fingerprint
from .identity import NotPlain, digest

_LONGEST_LOG = 8 << 20  # bytes, roughly, after which the log is moved into the file
_PER_COMMIT, _PER_ROW = 12_000, 100  # bytes that each adds to the log, besides the values
_FEW_EQUAL = 32  # equal items that may be stepped over. Beyond that, we remember where we were.

_FIND = """
    SELECT lookup.position, row, value FROM lookup JOIN results USING (row)
    WHERE lookup.digest = ? AND (lookup.position, lookup.row) > (?, ?)
    ORDER BY lookup.position, lookup.row
"""


class Name(NamedTuple):
    """What a row says about its item."""

    digest: bytes
    position: int
    id: str | int | bytes | None


Row = tuple[bytes, int, str | int | bytes | None, str | bytes]  # a name and a value

MISSING: Any = object()


class Store:
    def __init__(self, checkpoint: Checkpoint, function: Fingerprint) -> None:
        """Open the file, or raise. Then `start` must come first, and `close` last."""
        self._checkpoint, self._path, self._function = checkpoint, checkpoint.path, function
        self.unflushed = 0  # bytes in the log, roughly
        self._resume_at: dict[bytes, tuple[int, int]] = {}
        with file.explained(self._path), ExitStack() as opened:
            opened.enter_context(file.sole_writer(self._path))
            file.create_if_absent(self._path)
            self._writer = file.open_existing(self._path, to_write=True)
            opened.callback(self._writer.close)
            self._writer.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")
            self._about = dict(self._writer.execute("SELECT name, value FROM about"))
            (last_row,) = self._writer.execute("SELECT max(row) FROM results").fetchone()
            self._last_row = last_row or 0
            self._starts_over = bool(self._last_row) and self._must_start_over()
            # A connection of its own, since the writer's may be busy in a thread.
            self._reader = opened.enter_context(closing(file.open_existing(self._path)))
            if checkpoint.id is not None:  # in a temporary file, so that memory stays flat
                self._ids = opened.enter_context(
                    closing(sqlite3.connect("", check_same_thread=False))
                )
                self._ids.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY) WITHOUT ROWID")
            self._claimed = bytearray(self._last_row // 8 + 1)  # a bit for each row
            self._opened = opened.pop_all()

    def _must_start_over(self) -> bool:
        checkpoint, stored = self._checkpoint, Fingerprint(**json.loads(self._about["function"]))
        change = self._function.difference_from(stored)
        if change is not None and checkpoint.on_change == "rerun":
            return True
        if self._about["codec"] != codec_name(checkpoint.codec):
            raise other_codec(checkpoint, self._about["codec"])
        if change is not None and checkpoint.on_change == "raise":
            (count,) = self._writer.execute("SELECT count(*) FROM results").fetchone()
            raise ValueError(
                f"the checkpoint {self._path} holds {count} result(s) {change}. To use them "
                'anyway, pass Checkpoint(path, on_change="keep"); to delete them, '
                'on_change="rerun"'
            )
        return False

    @property
    def work_to_start(self) -> int:
        """About how many bytes `start` goes through."""
        rows = self._last_row - (0 if self._starts_over else self._about.get("indexed", 0))
        return int(rows * 4096)

    def start(self) -> None:
        about = {
            "function": json.dumps(self._function._asdict()),
            "codec": codec_name(self._checkpoint.codec),
            "indexed": self._last_row,
        }
        if about == self._about:
            return
        with file.explained(self._path), self._writer as writer:
            writer.execute("BEGIN")
            if self._starts_over:
                writer.execute("DELETE FROM results")
                writer.execute("DELETE FROM lookup")
            writer.execute(
                "INSERT OR IGNORE INTO lookup SELECT digest, position, row FROM results "
                "WHERE row > ? ORDER BY 1, 2, 3",
                [self._about.get("indexed", 0)],
            )
            writer.executemany("REPLACE INTO about VALUES (?, ?)", about.items())
        self.unflushed += (self._last_row - self._about.get("indexed", 0)) * _PER_ROW

    # Finding

    def name(self, item: object, position: int) -> Name:
        """Raises if the item cannot be recognised, or has another's id."""
        by_id = self._checkpoint.id
        value = item if by_id is None else checks.call("id", by_id, item)
        try:
            found = digest(value)
        except NotPlain as why:
            what = "the item" if by_id is None else "what id= returns for the item"
            raise TypeError(
                f"{what} at index {position} {why}, so a checkpoint cannot recognise it: pass "
                "Checkpoint(path, id=...) with a function that gives a plain value"
            ) from None
        if by_id is None:
            return Name(found, position, None)
        with file.explained(self._path):
            is_new = self._ids.execute("INSERT OR IGNORE INTO ids VALUES (?)", [found]).rowcount
        if not is_new:
            raise ValueError(
                f"the item at index {position} has the id {checks.show(value)}, as an earlier one "
                "has: make id= tell them apart"
            )
        return Name(found, position, stored_id(value))

    def claim(self, name: Name) -> Any:
        """A stored value that no equal item has been given, or MISSING. `rest` must follow."""
        if not self._last_row:
            return MISSING
        claimed, after = self._claimed, self._resume_at.get(name.digest, (-1, 0))
        try:
            if not self._reader.in_transaction:  # else each query would lock and unlock the file
                self._reader.execute("BEGIN")
            rows = self._reader.execute(_FIND, (name.digest, *after))
            for passed, (position, row, data) in enumerate(rows):
                if passed >= _FEW_EQUAL or after[0] >= 0:
                    self._resume_at[name.digest] = position, row
                if not claimed[row >> 3] & 1 << (row & 7):
                    claimed[row >> 3] |= 1 << (row & 7)
                    rows.close()
                    return decode(self._path, self._checkpoint.codec, row, data)
        except sqlite3.Error:
            with file.explained(self._path):
                raise
        return MISSING

    def rest(self) -> None:
        """End the read that `claim` began, which keeps the log from shrinking."""
        self._reader.rollback()

    # Adding

    def encode(self, name: Name, value: object) -> Row:
        codec = self._checkpoint.codec
        try:
            data = codec.dumps(value)
            if not isinstance(data, bytes) and not data.isascii():
                data.encode()  # SQLite would refuse a lone surrogate, and the whole commit with it
            codec.loads(data)  # better to learn of a failure now than on resuming
        except Exception as error:
            raise TypeError(
                f"the result of the item at index {name.position} cannot be stored in the "
                f"checkpoint {self._path} ({type(error).__name__}: {error}): return plain data, "
                "or pass another codec="
            ) from error
        return (*name, data)

    def work_to_add(self, rows: list[Row]) -> int:
        """About how many bytes `add` goes through."""
        size = self._size(rows)
        return size if self.unflushed + size < _LONGEST_LOG else _LONGEST_LOG

    def _size(self, rows: list[Row]) -> int:
        return _PER_COMMIT + sum([len(row[3]) + _PER_ROW for row in rows])

    def add(self, rows: list[Row]) -> None:
        """Commit all of them, or none."""
        size = self._size(rows)
        with file.explained(self._path), self._writer as writer:
            if self.unflushed + size >= _LONGEST_LOG:
                # The commit after this also waits for the disk, as it starts the log afresh.
                writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                self.unflushed = 0
            writer.execute("BEGIN")
            writer.executemany("INSERT INTO results VALUES (NULL, ?, ?, ?, ?)", rows)
        self.unflushed += size

    def close(self) -> None:
        """The work is `unflushed`. If the disk is full, the log stays for the next to open it."""
        with file.explained(self._path):
            self._opened.close()
