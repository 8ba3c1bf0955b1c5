"""The SQLite file: making it, refusing what is not one, and letting in one writer.

It is made private to its owner, in WAL mode with `synchronous=NORMAL`. So a commit waits for no
disk and still survives the process, others can read meanwhile, and a power cut can take the latest
commits but cannot corrupt it. While a batch runs, and after a crash, part of the data is in `-wal`
and `-shm` files beside it. An empty `-lock` file is the writer's lock.

The format is its `user_version`, and its `application_id` is the bytes `rnpl`. Format 3 has:

- `results`: a row for each success. `digest` is 16 bytes of BLAKE2b over the item or its id, as
  `identity` spells it. `position` is the item's index. `id` is null, text, an integer or a pickle.
  `value` is what the codec made, within SQLite's limit of a billion bytes. If the item is a path,
  `file` has the size, time and SHA-256 that its job left that file with. Delete a row to have its
  item run again.
- `unfinished`: a row for each failure, where `at` is a Unix time, and `was_suspect` says whether
  the item had failed while others were served. A row with no `error` only holds an item's place, so
  that it does not take an equal item's result.
- `lookup` and `unfinished_lookup`: indexes, which each batch brings up to date as it begins.
- `about`: the `job`, as `change` describes; the `codec`'s name; the last rows that are `indexed`
  and `unfinished indexed`; and the last of the `format 1 rows`.

An older file is converted in one transaction. Format 2 had no `file` or `was_suspect`. Format 1
recorded no failures either, and took a named tuple for a plain one. So in its rows such items are
told apart by position only, and reliably only if the input is a list or tuple.
"""

from __future__ import annotations

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

FORMAT = 3
_APPLICATION = int.from_bytes(b"rnpl")
_LOOKUP = """(
    digest BLOB, position INTEGER, row INTEGER, PRIMARY KEY (digest, position, row)
) WITHOUT ROWID"""
_SCHEMA = f"""
    PRAGMA journal_mode = OFF;
    BEGIN;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = 1;
    CREATE TABLE about (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE results (
        row INTEGER PRIMARY KEY AUTOINCREMENT,
        digest BLOB NOT NULL,
        position INTEGER NOT NULL,
        id,
        value NOT NULL
    );
    CREATE TABLE lookup {_LOOKUP};
    COMMIT;
"""
# What each format adds. A new file goes the same way as an old one, so the two cannot differ.
_TO_FORMAT_2 = (
    """CREATE TABLE unfinished (
        row INTEGER PRIMARY KEY AUTOINCREMENT,
        digest BLOB NOT NULL,
        position INTEGER NOT NULL,
        id,
        error TEXT,
        message TEXT,
        attempts INTEGER,
        at REAL,
        was_trouble INTEGER
    )""",
    f"CREATE TABLE unfinished_lookup {_LOOKUP}",
    "INSERT INTO about SELECT 'format 1 rows', coalesce(max(row), 0) FROM results",
    "PRAGMA user_version = 2",
)
_TO_FORMAT_3 = (
    "ALTER TABLE results ADD COLUMN file TEXT",
    "ALTER TABLE unfinished RENAME COLUMN was_trouble TO was_suspect",
    "UPDATE unfinished SET was_suspect = NULL",  # to have met an outage makes no suspect
    "PRAGMA user_version = 3",
)
_NO_LOCKS = "win32-none" if sys.platform == "win32" else "unix-none"
_LOGS = ("-wal", "-shm")  # SQLite's, beside the file while it is in use or after a crash


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn SQLite's and the system's errors into ones that name the file and the cause."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # one of ours
            raise
        raise OSError(
            error.errno, f"the checkpoint cannot be used: {error.strerror}", str(path)
        ) from None
    except sqlite3.Error as error:
        kind = getattr(error, "sqlite_errorname", "")
        if kind == "SQLITE_NOTADB":
            raise _not_a_checkpoint(path) from None
        if kind.startswith("SQLITE_CORRUPT"):
            raise _damaged(path) from None
        hint = ", as when the disk is full" if kind.startswith("SQLITE_IOERR") else ""
        raise OSError(f"the checkpoint {path} cannot be used: {error}{hint}") from error


def _not_a_checkpoint(path: Path) -> ValueError:
    return ValueError(f"{path} is not a checkpoint, and was left as it is: choose another path")


def _damaged(path: Path) -> ValueError:
    return ValueError(
        f"the checkpoint {path} is damaged or truncated: restore a whole copy, or salvage it with "
        "sqlite3's .recover"
    )


def _connect(path: Path, wait: float = 5, options: str = "mode=rw") -> sqlite3.Connection:
    """Its owner sees to it that one thread at a time uses it."""
    # Not `as_uri`, which makes a host of the server in \\server\share. SQLite refuses a host.
    uri = f"file:{quote(os.fsencode(path), safe='')}?{options}"
    connection = sqlite3.connect(
        uri, timeout=wait, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.execute("PRAGMA fullfsync = ON")  # on macOS, a plain sync does not reach the disk
    connection.execute("PRAGMA checkpoint_fullfsync = ON")
    return connection


def _make_empty(path: Path) -> None:
    # It must not open one that exists: closing that would drop this process's locks on it.
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"the checkpoint {path} is a folder: give the path of a file")


def check_owner(path: Path) -> None:
    """This must come before anything in the file is unpickled."""
    _refuse_folder(path)
    if sys.platform == "win32":  # it has access lists, of which `stat` says nothing
        return
    for each in (path, *(beside(path, log) for log in _LOGS)):
        with suppress(FileNotFoundError):
            status = each.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise PermissionError(
                    f"another user owns or can write {each}, and unpickling it can run code. If "
                    "you trust it, make it yours and 'chmod 600' it. A checkpoint with codec=json "
                    "may be shared"
                )


def open_existing(path: Path, *, to_write: bool = False) -> sqlite3.Connection:
    _refuse_folder(path)
    has_log, size = beside(path, "-wal").exists(), path.stat().st_size
    # The last connection to close deletes the log, unless it is read-only. A reader must not, lest
    # it belong to a writer whose locks have gone, as they do if that process copies the file.
    options = "mode=ro" if has_log and not to_write else "mode=rw"
    # A reader makes the log and its index if they are not there, unless it is told not to lock.
    is_alone = not (to_write or beside(path, "-shm").exists() or _can_write(path.parent))
    if is_alone:
        options = f"mode=ro&vfs={_NO_LOCKS}" if has_log else "immutable=1"
    connection = _connect(path, options=options)
    try:
        if is_alone:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keep the index in memory
        application, version, page = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "page_size")
        )
        if application != _APPLICATION:
            raise _not_a_checkpoint(path)
        if version > FORMAT:
            raise ValueError(
                f"the checkpoint {path} has format {version}, and this runpool reads up to "
                f"{FORMAT}: upgrade runpool"
            )
        if size % page and not has_log:  # SQLite would fill the last page up with zeros
            raise _damaged(path)
    except BaseException:
        connection.close()
        raise
    return connection


def _can_write(folder: Path) -> bool:
    return os.access(folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(writer: sqlite3.Connection) -> None:
    """Within the caller's transaction, so that a crash leaves the old format whole."""
    for statements in (_TO_FORMAT_2, _TO_FORMAT_3)[format_of(writer) - 1 :]:
        for statement in statements:
            writer.execute(statement)


def about(connection: sqlite3.Connection) -> dict[str, Any]:
    return dict(connection.execute("SELECT name, value FROM about"))


def _create_if_absent(path: Path) -> None:
    """Only the writer may call this. The file appears whole or not at all."""
    _refuse_folder(path)
    if path.exists() and (path.stat().st_size or not path.is_file()):
        return
    for suffix in ("-new", *_LOGS):  # the logs of a deleted file would be applied to this one
        beside(path, suffix).unlink(missing_ok=True)
    _make_empty(draft := beside(path, "-new"))
    try:
        with closing(_connect(draft)) as connection:
            connection.executescript(_SCHEMA)
            migrate(connection)
            connection.execute("PRAGMA journal_mode = WAL")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writer(path: Path, *, create: bool) -> Iterator[sqlite3.Connection]:
    if not create:
        path.stat()  # to fail before a lock is made beside nothing
    with _sole_writer(path):
        _create_if_absent(path)
        with closing(open_existing(path, to_write=True)) as connection:
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")
            yield connection


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    """Hold a lock that the system lets go of when the process dies.

    It is SQLite's lock on an empty file beside the checkpoint, since one on the checkpoint itself
    would end with each commit, or keep readers out.
    """
    lock = beside(path, "-lock")
    in_use = RuntimeError(
        f"the checkpoint {path} is in use by another batch: wait for that, or choose another path"
    )
    with suppress(FileExistsError):
        _make_empty(lock)
    identity = _identity(lock)
    if identity is None:
        raise in_use
    with closing(_connect(lock, wait=0)) as connection:
        try:
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            raise (in_use if error.sqlite_errorname == "SQLITE_BUSY" else error) from None
        if _identity(lock) != identity:  # we have locked one that its last holder has deleted
            raise in_use
        try:
            yield
        finally:
            _delete_lock(lock, connection)


def _delete_lock(lock: Path, holder: sqlite3.Connection) -> None:
    """Never from under the next writer. So it goes while we still hold it, where that can be done.

    Windows deletes no open file: neither while we hold it, nor once the next writer does.
    """
    if sys.platform == "win32":
        holder.close()
    with suppress(OSError):
        lock.unlink()


def _identity(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None
