"""Files that releases have written open whole, on every Python."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import stored_jobs
from plain_values import VALUES
from stored_jobs import FAILING, ITEMS, JOB, Order, Speaker, User

from runpool import Checkpoint, sync

SUPPORT = Path(__file__).parents[1] / "support"
ALL = [("stored", n) for n in range(len(ITEMS))]


def copy_of(name, folder):
    os.chmod(path := shutil.copy(SUPPORT / "stored" / name, folder), 0o600)
    stored_jobs.ran.clear()
    return Path(path)


def format_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_each_kind_of_item_is_found_in_format_1_wherever_it_now_stands(tmp_path):
    path = copy_of("checkpoint-1.db", tmp_path)
    assert dict(Checkpoint(path).results()) == dict(enumerate(ALL[: len(VALUES)]))
    kept = Checkpoint(path, on_change="keep")
    assert sync.map_concurrent(JOB, VALUES[::-1], checkpoint=kept)[::-1] == ALL[: len(VALUES)]
    assert stored_jobs.ran == []


@pytest.mark.parametrize(
    ("name", "kind"), [("job-1.db", list), ("job-2.db", list), ("job-2.db", iter)]
)
def test_a_stored_file_resumes_with_only_its_failures_run(name, kind, tmp_path):
    path = copy_of(name, tmp_path)
    failures = [each[:4] for each in Checkpoint(path).failures()]
    recorded = [(n, "ConnectionError", f"no answer for {n}", 1) for n in FAILING]
    assert failures == (recorded if name == "job-2.db" else [])
    for _ in range(2):
        assert sync.map_concurrent(JOB, kind(ITEMS), checkpoint=path) == ALL
    assert sorted(stored_jobs.ran) == list(FAILING)
    assert format_of(path) == 2 and list(Checkpoint(path).failures()) == []


def test_format_1_is_compared_by_what_it_recorded_and_from_then_on_by_more(tmp_path, monkeypatch):
    path = copy_of("job-1.db", tmp_path)
    before, other = path.read_bytes(), stored_jobs.partial(JOB, speaker=Speaker("other"))
    for job, version, change in [(other, None, "arguments of job"), (str, 1, "code of str")]:
        with pytest.raises(ValueError, match=change):
            sync.for_each(job, ITEMS, checkpoint=Checkpoint(path, version=version))
    assert path.read_bytes() == before
    sync.for_each(JOB, [], checkpoint=path)
    monkeypatch.setitem(stored_jobs.STYLE, "tone", "warm")
    with pytest.raises(ValueError, match="STYLE"):
        sync.for_each(JOB, ITEMS, checkpoint=path)


def test_format_1_forgets_a_named_tuple_and_new_rows_are_told_apart(tmp_path):
    path = copy_of("job-1.db", tmp_path)
    assert Checkpoint(path).forget([Order(7)]) == 1
    assert sync.map_concurrent(JOB, [(7,)], checkpoint=path) == ALL[:1]
    assert sync.map_concurrent(JOB, [User(7), Order(7)], checkpoint=path) == ALL[:2]
    assert sorted(stored_jobs.ran) == [0, 0, 1]


KILLED = """
import os, sqlite3, sys
import runpool, stored_jobs

def connect(*args, connect=sqlite3.connect, **kwargs):
    connection = connect(*args, **kwargs)
    connection.set_trace_callback(before_statement)
    return connection

def before_statement(statement):
    global left
    if statement == "BEGIN" or left < int(sys.argv[2]):
        left -= 1
    if left < 0:
        os._exit(9)

left, sqlite3.connect = int(sys.argv[2]), connect
runpool.sync.for_each(stored_jobs.JOB, [], checkpoint=sys.argv[1])
"""


def test_a_kill_at_each_statement_of_the_migration_loses_nothing(tmp_path):
    formats = []
    for statements in range(99):
        (folder := tmp_path / str(statements)).mkdir()
        command = [
            sys.executable,
            "-c",
            KILLED,
            path := copy_of("job-1.db", folder),
            str(statements),
        ]
        ending = subprocess.run(command, cwd=SUPPORT).returncode
        formats.append(format_of(path))
        assert sync.map_concurrent(JOB, ITEMS, checkpoint=path) == ALL
        assert sorted(stored_jobs.ran) == list(FAILING)
        if ending != 9:
            break
    assert ending == 0 and formats.count(1) > 10 and formats[-1] == 2
