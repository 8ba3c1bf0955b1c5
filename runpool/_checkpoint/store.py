"""One batch's use of its checkpoint: finding each item's stored result, and adding new outcomes.

An item without a result may have a row in `unfinished`. That records its failure, or else only
holds its place. Suppose that of two equal items the second is stored, and the process dies while
the first runs. Without a row of its own, the first would take the second's result on a resume.

Every method blocks. For those that can take long, it also says how much work they are.
"""

from __future__ import annotations

import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._base import checks
from .._base.credentials import without_credentials
from . import file, rows
from .change import Job
from .checkpoint import Checkpoint
from .contents import stamp_of
from .identity import NotPlain, digest
from .item_files import ItemFiles
from .rows import Finder, Found
from .values import can_run_code, codec_name, decode, encode, other_codec, stored_id

_LONGEST_LOG = 8 << 20  # bytes, roughly, after which the log is moved into the file
_PER_COMMIT, _PER_ROW = 12_000, 100  # bytes that each adds to the log, besides the values
_TO_INDEX = 4096  # bytes that may have to be read to index one row
_LONGEST_MESSAGE = 2000  # characters

MISSING: Any = object()


@dataclass(slots=True)
class _Item:
    """One that is being run."""

    item: object
    digest: bytes
    position: int
    id: str | int | bytes | None
    row: int | None  # in `unfinished`
    was_suspect: bool  # whether it has failed in an earlier run while others were served


@dataclass
class Changes:
    """What is to go into the next commit."""

    results: list[tuple[Any, ...]] = field(default_factory=list)
    unfinished: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by row
    finished: list[tuple[int]] = field(default_factory=list)  # rows to delete from `unfinished`
    stale: list[tuple[int]] = field(default_factory=list)  # rows to delete from `results`
    files: list[tuple[str, int]] = field(default_factory=list)  # the new `file` of old rows
    size: int = 0  # bytes, roughly
    to_read: int = 0  # bytes in the files that the new results' items name


class Store:
    def __init__(self, checkpoint: Checkpoint, job: Job, items: object) -> None:
        """Open the file, or raise. Then `start` must come first, and `close` last."""
        self._checkpoint, self._path, self._job = checkpoint, checkpoint.path, job
        self._items: Any = items if type(items) in (list, tuple) and checkpoint.id is None else ()
        self.unflushed = 0  # bytes in the log, roughly
        self._running: dict[int, _Item] = {}  # by position
        self._latest: dict[bytes, _Item] = {}  # the last of those with each digest
        self._changes, self._files = Changes(), ItemFiles(checkpoint)
        self._any_ran = self._is_started = False
        with file.explained(self._path), ExitStack() as opened:
            if can_run_code(checkpoint.codec):
                file.check_owner(self._path)
            self._writer = writer = opened.enter_context(file.writer(self._path, create=True))
            self._about = file.about(writer)
            self._last = {table: rows.last_row(writer, table) for table in rows.LOOKUPS}
            count = "SELECT count(*) FROM unfinished" if self._last["unfinished"] else "SELECT 0"
            (self._unfinished_rows,) = writer.execute(count).fetchone()
            self._next_row = self._last["unfinished"] + 1
            self._format_1_rows = self._about.get("format 1 rows", self._last["results"])
            self._largest = writer.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) - _PER_COMMIT
            self._starts_over = self._must_start_over()
            # A connection of its own, since the writer's may be busy in a thread.
            self._reader = opened.enter_context(closing(file.open_existing(self._path)))
            self._results = Finder(self._reader, "results", "value, file", self._last["results"])
            self._unfinished = Finder(
                self._reader, "unfinished", "was_suspect", self._last["unfinished"]
            )
            if checkpoint.id is not None:  # in a temporary file, so that memory stays flat
                self._ids = opened.enter_context(
                    closing(sqlite3.connect("", check_same_thread=False))
                )
                self._ids.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY) WITHOUT ROWID")
            self._opened = opened.pop_all()

    def _must_start_over(self) -> bool:
        checkpoint = self._checkpoint
        changes = self._job.changes_since(self._about)
        starts_over = bool(changes) and checkpoint.on_change == "rerun"
        if not self._writer.execute("SELECT 1 FROM results LIMIT 1").fetchone():
            return starts_over
        if not starts_over and self._about["codec"] != codec_name(checkpoint.codec):
            raise other_codec(self._path, self._about["codec"], checkpoint.codec)
        if changes:
            (count,) = self._writer.execute("SELECT count(*) FROM results").fetchone()
            self._job.refuse_or_warn(changes, count)
        return starts_over

    @property
    def work_to_start(self) -> int:
        """About how many bytes `start` goes through."""
        indexed = 0 if self._starts_over else self._about.get("indexed", 0)
        return int((self._last["results"] - indexed + self._unfinished_rows) * _TO_INDEX)

    def start(self) -> None:
        about = {"job": self._job.record(), "codec": codec_name(self._checkpoint.codec)}
        with file.explained(self._path), self._writer as writer:
            writer.execute("BEGIN")
            file.migrate(writer)
            for table, (lookup, _) in rows.LOOKUPS.items() if self._starts_over else ():
                writer.execute(f"DELETE FROM {table}")
                writer.execute(f"DELETE FROM {lookup}")
            rows.index(writer)
            writer.execute("DELETE FROM about WHERE name = 'function'")  # format 1's record
            writer.executemany("REPLACE INTO about VALUES (?, ?)", about.items())
        self._is_started = True
        self.unflushed += self.work_to_start // _TO_INDEX * _PER_ROW

    # Finding

    def look_up(self, item: object, position: int) -> Any:
        """The item's stored value, or MISSING if it is to be run. `rest` must follow.

        Raises if the item cannot be recognised, has another's id, or is a file that has changed.
        """
        value, found = rows.identify(item, position, self._checkpoint.id)
        result = row = name = None
        try:
            if self._checkpoint.id is not None:
                self._take_id(value, found, position)
            if self._last["results"] or self._last["unfinished"]:
                result, row = self._find(value, found, position)
        except sqlite3.Error:
            with file.explained(self._path):
                raise
        if result is not None and (result[2] is None or self._file_allows(item, position, result)):
            if row is not None:
                self._drop(row[0])
            return decode(self._path, self._checkpoint.codec, result[0], result[1])
        if self._checkpoint.id is not None:
            name = stored_id(value)
        if (equal := self._latest.get(found)) is not None:
            self._hold_place(equal)
        running = _Item(
            item, found, position, name, None if row is None else row[0], bool(row and row[1])
        )
        self._running[position] = self._latest[found] = running
        self._any_ran = True
        return MISSING

    def _file_allows(self, item: object, position: int, result: Found) -> bool:
        """Whether a stored result still stands, now that its item is known to be a file."""
        row, _, stored = result
        kept = self._files.check(item, position, stored)
        if kept is None:
            self._changes.stale.append((row,))
        elif kept != stored:
            self._changes.files.append((kept, row))
        self._changes.size += _PER_ROW * (kept != stored)
        return kept is not None

    def was_suspect(self, position: int) -> bool:
        return self._running[position].was_suspect

    def _take_id(self, value: object, found: bytes, position: int) -> None:
        if not self._ids.execute("INSERT OR IGNORE INTO ids VALUES (?)", [found]).rowcount:
            raise ValueError(
                f"the item at index {position} has the id {checks.show(value)}, as an earlier one "
                "has: make id= tell them apart"
            )

    def _find(self, value: object, found: bytes, at: int) -> tuple[Found | None, Found | None]:
        """The item's row in `results`, and its row in `unfinished`."""
        if not self._reader.in_transaction:  # else each query would lock and unlock the file
            self._reader.execute("BEGIN")
        if result := self._results.own(found, at, self._last["results"]):
            return result, None
        spellings = [(found, self._last["results"])]
        if self._format_1_rows and (old := rows.digest_in_format_1(value)) not in (None, found):
            spellings.append((old, self._format_1_rows))
            if result := self._results.own(old, at, self._format_1_rows):
                return result, None
        is_wanted, unfinished = self._stands_at, self._last["unfinished"]
        row = self._unfinished.own(found, at, unfinished) if unfinished else None
        # A list shows which rows its later items want. Any other input is taken to be unchanged.
        if row is None or self._items or self._checkpoint.id is not None:
            for each, last in spellings:
                if result := self._results.spare(each, at, last, partial(is_wanted, each)):
                    return result, row
        if row is None and unfinished:
            row = self._unfinished.spare(found, at, unfinished, partial(is_wanted, found))
        return None, row

    def _stands_at(self, found: bytes, position: int) -> bool:
        """Whether the input is known to have an item with that digest there."""
        with suppress(IndexError, NotPlain):
            item = self._items[position]
            is_old = self._format_1_rows and rows.digest_in_format_1(item) == found
            return is_old or digest(item) == found
        return False

    def rest(self) -> None:
        """End the read that `look_up` began, which keeps the log from shrinking."""
        self._reader.rollback()

    # Adding

    def add_result(self, position: int, value: object) -> None:
        item, codec = self._ended(position), self._checkpoint.codec
        try:
            data = encode(codec, value, lambda: self._job.credentials)
            # SQLite would refuse these, or a lone surrogate, and the whole commit with them.
            size = len(data if isinstance(data, bytes) or data.isascii() else data.encode())
            if size > self._largest:
                raise ValueError(f"it takes {size} bytes, and SQLite allows {self._largest}")
            codec.loads(data)  # better to learn of a failure now than on resuming
        except Exception as error:
            raise TypeError(
                f"the result of the item at index {position} cannot be stored in the "
                f"checkpoint {self._path} ({type(error).__name__}: {error}): return plain data, "
                "or pass another codec="
            ) from error
        stamp = stamp_of(item.item) if self._files.are_checked else None
        self._changes.results.append((item.digest, position, item.id, data, stamp))
        self._changes.to_read += stamp.size + _PER_COMMIT if stamp else 0
        self._changes.size += size + _PER_ROW
        if item.row is not None:
            self._drop(item.row)

    def add_failure(
        self, position: int, error: BaseException, attempts: int, was_suspect: bool
    ) -> None:
        item, text = self._ended(position), ""
        with suppress(Exception):  # its `__str__` may fail
            text = str(error)[: 4 * _LONGEST_MESSAGE]
        text = without_credentials(text, self._job.credentials)[:_LONGEST_MESSAGE]
        if not text.isascii():
            text = text.encode(errors="backslashreplace").decode()
        if item.row is not None:
            self._drop(item.row)
        self._add_unfinished(item, type(error).__name__, text, attempts, time.time(), was_suspect)
        self._changes.size += len(text)

    def pass_over(self, position: int) -> None:
        """The item has ended with neither a result nor a failure."""
        self._hold_place(self._ended(position))

    def _ended(self, position: int) -> _Item:
        item = self._running.pop(position)
        if self._latest.get(item.digest) is item:
            del self._latest[item.digest]
        return item

    def _hold_place(self, item: _Item) -> None:
        if item.row is None:
            self._add_unfinished(item, None, None, None, None, None)

    def _add_unfinished(self, item: _Item, *failure: object) -> None:
        item.row = row = self._next_row
        self._next_row += 1
        self._changes.unfinished[row] = (row, item.digest, item.position, item.id, *failure)
        self._changes.size += _PER_ROW

    def _drop(self, row: int) -> None:
        if self._changes.unfinished.pop(row, None) is None:
            self._changes.finished.append((row,))
            self._changes.size += _PER_ROW

    @property
    def has_changes(self) -> bool:
        return bool(self._changes.size)

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        changes.size += _PER_COMMIT
        return changes

    def work_to_commit(self, changes: Changes) -> int:
        """About how many bytes `commit` goes through."""
        is_log_full = self.unflushed + changes.size >= _LONGEST_LOG
        return (_LONGEST_LOG if is_log_full else changes.size) + changes.to_read

    def commit(self, changes: Changes) -> None:
        """All of them, or none."""
        results = changes.results
        if changes.to_read:
            results = [(*row, stamp and stamp.stored()) for *row, stamp in results]
        with file.explained(self._path), self._writer as writer:
            if self.unflushed + changes.size >= _LONGEST_LOG:
                # The commit after this also waits for the disk, as it starts the log afresh.
                writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                self.unflushed = 0
            writer.execute("BEGIN")
            writer.executemany("INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?)", results)
            if changes.stale or changes.files:
                writer.executemany("DELETE FROM results WHERE row = ?", changes.stale)
                writer.executemany("UPDATE results SET file = ? WHERE row = ?", changes.files)
            if changes.finished or changes.unfinished:
                writer.executemany("DELETE FROM unfinished WHERE row = ?", changes.finished)
                insert = "INSERT INTO unfinished VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
                writer.executemany(insert, changes.unfinished.values())
        self.unflushed += changes.size

    def close(self) -> None:
        """The work is `unflushed`. If the disk is full, the log stays for the next to open it."""
        with file.explained(self._path):
            self._opened.close()
        if self._is_started:
            self._is_started = False
            self._files.report()
            self._job.batch_ended(self._any_ran)
