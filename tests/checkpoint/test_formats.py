"""Files that releases have written open whole, on every Python."""

import importlib
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import stored_jobs
import stored_programs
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
    ("name", "kind"),
    [("job-1.db", list), ("job-2.db", list), ("job-2.db", iter)],
)
def test_a_stored_file_resumes_with_only_its_failures_run(name, kind, tmp_path):
    path = copy_of(name, tmp_path)
    failures = [each[:4] for each in Checkpoint(path).failures()]
    recorded = [(n, "ConnectionError", f"no answer for {n}", 1) for n in FAILING]
    assert failures == (recorded if name == "job-2.db" else [])
    for _ in range(2):
        assert sync.map_concurrent(JOB, kind(ITEMS), checkpoint=path) == ALL
    assert sorted(stored_jobs.ran) == list(FAILING)
    assert format_of(path) == 3 and list(Checkpoint(path).failures()) == []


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


@pytest.fixture
def programs():
    return importlib.reload(stored_programs)


@pytest.mark.parametrize("name", ["limited-1", "limited-2", "service-2", "service-3", "typed-3"])
def test_a_job_with_counters_caches_and_clients_resumes(name, programs, tmp_path):
    path, job = copy_of(f"{name}.db", tmp_path), programs.JOBS[name[:-2]]
    for _ in range(2):
        assert "".join(sync.map_concurrent(job, "abc", checkpoint=path)).lower() == "abc"
    assert programs.ran == ["c"]


EDITS = {
    "STATE": lambda it: it.STATE.update(model="large"),
    "CONFIG": lambda it: it.CONFIG.update(tone="warm"),
    "self.style": lambda it: setattr(it.service, "style", "long"),
    "DATABASE": lambda it: setattr(it, "DATABASE", "postgresql://me:hunter@localhost/other"),
    "Answer": lambda it: setattr(it.Answer.model_fields["text"], "description", "Why"),
    "the environment variable STORED_SUFFIX": lambda _: os.environ.update(STORED_SUFFIX="!"),
    "the code of shout": lambda it: it.JOBS.update(service=it.shout),
}


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.parametrize("label", EDITS)
def test_its_code_and_plain_settings_are_compared(label, format, programs, tmp_path, monkeypatch):
    path = copy_of(f"service-{format}.db", tmp_path)
    monkeypatch.setenv("STORED_SUFFIX", "")  # so that it is taken out afterwards
    del os.environ["STORED_SUFFIX"]
    EDITS[label](programs)
    with pytest.raises(ValueError, match=f"a change to [^.]*{label}"):
        sync.for_each(programs.JOBS["service"], "ab", checkpoint=path)
    assert format_of(path) == format


def test_ignore_may_be_given_as_format_2_is_converted(programs, tmp_path):
    programs.CONFIG["tone"] = "warm"
    kept = Checkpoint(copy_of("service-2.db", tmp_path), ignore=["CONFIG"])
    assert sync.map_concurrent(programs.JOBS["service"], "ab", checkpoint=kept) == ["a", "b"]
    assert programs.ran == []


def test_format_3_knows_the_file_that_an_item_named(programs, tmp_path, monkeypatch):
    path, job = copy_of("service-3.db", tmp_path), programs.JOBS["service"]
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("as it was")
    assert sync.map_concurrent(job, "ab", checkpoint=path) == ["a", "b"] and programs.ran == []
    Path("a").write_text("edited")
    with pytest.raises(ValueError, match="a change to the file a,"):
        sync.for_each(job, "ab", checkpoint=path)


def test_a_fingerprint_from_a_later_release_is_refused(programs, tmp_path):
    with closing(sqlite3.connect(path := copy_of("service-3.db", tmp_path))) as connection:
        later = "json_set(value, '$.fingerprint', 4)"
        connection.executescript(f"UPDATE about SET value = {later} WHERE name = 'job'")
    with pytest.raises(ValueError, match="stored by a later release"):
        sync.for_each(programs.JOBS["service"], "ab", checkpoint=path)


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


@pytest.mark.parametrize("old", [1, 2])
def test_a_kill_at_each_statement_of_the_migration_loses_nothing(old, tmp_path):
    formats = []
    for statements in range(99):
        (folder := tmp_path / str(statements)).mkdir()
        command = [
            sys.executable,
            "-c",
            KILLED,
            path := copy_of(f"job-{old}.db", folder),
            str(statements),
        ]
        ending = subprocess.run(command, cwd=SUPPORT).returncode
        formats.append(format_of(path))
        assert sync.map_concurrent(JOB, ITEMS, checkpoint=path) == ALL
        assert sorted(stored_jobs.ran) == list(FAILING)
        if ending != 9:
            break
    assert ending == 0 and formats.count(old) > 10 and set(formats) == {old, 3}


def test_a_clients_version_and_codecs_are_no_change(programs, tmp_path):
    path, job = copy_of("service-3.db", tmp_path), programs.JOBS["service"]
    headers = programs.CONFIG["client"].headers
    headers.update({"User-Agent": "python-httpx/9.1.dev2", "Accept-Encoding": "br"})
    sync.for_each(job, "ab", checkpoint=path)
    headers["User-Agent"] = "Mobile/9.1"
    with pytest.raises(ValueError, match="a change to CONFIG"):
        sync.for_each(job, "ab", checkpoint=path)
