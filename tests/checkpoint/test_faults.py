"""Crashes, and files and disks that are not as they should be. Nothing stored may be lost."""

import asyncio
import json
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest
from loopback import serve
from loops import OTHER_LOOP
from process_helpers import windows_lacks
from redis_servers import wait_for

import runpool
from runpool import Checkpoint, Retry, sync
from runpool._checkpoint import file

ROOT = Path(__file__).parents[2]
KILLS = int(os.environ.get("KILLS", 9))
posix = pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX's limits and modes")


def padded(item):
    return f"{item:<500}"


@pytest.fixture
def path(tmp_path):
    sync.for_each(padded, range(100), checkpoint=tmp_path / "run.db")
    return tmp_path / "run.db"


def count(path):
    return len(list(Checkpoint(path).results()))


def edit(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def test_killed_again_and_again_it_repeats_no_more_than_were_running(tmp_path):
    def started():
        return len(log.read_bytes().split()) if log.exists() else 0

    moments, items, kills, batches, worst = random.Random(0), 3000, 0, 0, 0
    while kills < KILLS:
        (folder := tmp_path / str(batches)).mkdir()
        log, path, repeats, batches = folder / "log", folder / "run.db", 0, batches + 1
        while True:
            face = moments.choice(["asyncio", OTHER_LOOP, "sync"])
            command = [sys.executable, ROOT / "tests/support/crashing_batch.py", folder, face]
            with subprocess.Popen(
                [*command, str(items)], stdout=subprocess.PIPE, text=True
            ) as batch:
                assert batch.stdout.readline() == "ready\n"
                try:  # from as it makes the file, to as it closes it
                    batch.wait(
                        moments.choice([0.02, 0.3, 0.3]) * moments.random() if kills < KILLS else 99
                    )
                except subprocess.TimeoutExpired:
                    batch.kill()
                printed = batch.stdout.read()
            # Reading the file would tidy up after the crash, so the next run is often left to.
            if not printed and moments.random() < 0.5:
                kills, repeats = kills + 1, repeats + 8
                continue
            before, repeats = repeats, started() - (count(path) if path.exists() else 0)
            worst = max(worst, repeats - before)
            if printed:
                assert printed == "true\n" and count(path) == items and repeats <= before
                break
            kills += 1
        path.unlink()
    print(f"{kills} kills in {batches} batches; one kill repeated at most {worst} jobs")
    assert worst <= 8


def test_a_blocking_script_is_killed_halfway_and_resumes(tmp_path, monkeypatch):
    def respond(request):
        asked[prompt := request.rpartition("=")[2]] += 1
        if len(asked) >= 100:
            halfway.set()
            killed.wait(30)
        return 200, prompt.upper(), {}

    asked, halfway, killed = Counter(), threading.Event(), threading.Event()
    requests = [{"prompt": f"p{n}"} for n in range(200)]
    (prompts := tmp_path / "prompts.jsonl").write_text(
        "\n".join(map(json.dumps, requests)) + "\n\n"
    )
    monkeypatch.setenv("no_proxy", "*")
    with serve(respond) as server:
        command = [sys.executable, ROOT / "tests/support/resumable_prompts.py", prompts, server.url]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
            assert halfway.wait(60)
            first.kill()
        killed.set()
        lines = subprocess.check_output(command).splitlines()
    assert [*map(json.loads, lines)] == [
        each | {"answer": each["prompt"].upper()} for each in requests
    ]
    assert 200 < asked.total() <= 208


@posix
def test_a_full_disk(path):
    code = f"""
import resource, sys
import runpool
from runpool import Checkpoint, sync
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
seen = []
try:
    keep = Checkpoint({str(path)!r}, on_change="keep")
    sync.map_settled("{{:<500}}".format, range(10**9), checkpoint=keep, on_settled=seen.append)
except OSError as error:
    print(len(seen), error)
"""
    seen, error = subprocess.check_output([sys.executable, "-c", code], text=True).split(" ", 1)
    assert str(path) in error and "disk is full" in error
    assert count(path) == int(seen) > 100


@posix
def test_a_read_only_folder(tmp_path):
    code = """
import os, tempfile
import runpool
from runpool import sync
sync.for_each(str, [1], checkpoint="warm-up.db")  # so that nothing is left to import
if os.geteuid() == 0:
    os.seteuid(65534)  # root may write anywhere
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    sync.for_each(str, [1], checkpoint=f"{folder}/old.db")
    os.chmod(folder, 0o500)
    for name in ("old.db", "new.db"):
        try:
            sync.for_each(print, [1], checkpoint=f"{folder}/{name}")
        except PermissionError as error:
            print(error)
    os.chmod(folder, 0o700)
    print(sync.map_concurrent(str, [1], checkpoint=f"{folder}/old.db"))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    old, new, results = printed.splitlines()
    assert "Permission denied" in old and old.endswith("old.db'") and new.endswith("new.db'")
    assert results == "['1']"


@posix
def test_results_are_read_in_a_read_only_folder_even_after_a_crash(tmp_path):
    code = """
import os, shutil, tempfile
import runpool
from runpool import Checkpoint, sync
sync.for_each(str, [1], checkpoint="warm-up.db")
if os.geteuid() == 0:
    os.seteuid(65534)
def crash(settled):
    for name, suffixes in [("whole", ["", "-wal", "-shm"]), ("moved", ["", "-wal"])]:
        for suffix in suffixes if settled.index else ():
            shutil.copy(f"{folder}/closed{suffix}", f"{folder}/{name}{suffix}")
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    sync.map_settled(int, "x1", concurrency=1, checkpoint=f"{folder}/closed", on_settled=crash)
    os.chmod(folder, 0o500)
    for name in ("closed", "whole", "moved"):
        kept = Checkpoint(f"{folder}/{name}")
        print(*kept.results(), *[each.error for each in kept.failures()])
    os.chmod(folder, 0o700)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    assert printed.splitlines() == ["(1, 1) ValueError"] * 3


@posix
def test_a_shared_file_opens_if_nothing_in_it_is_unpickled(tmp_path):
    kept = Checkpoint(tmp_path / "db", codec=json, id=lambda item: item)
    sync.for_each(str, [1], checkpoint=kept)
    kept.path.chmod(0o660)
    assert sync.map_concurrent(str, [1, 2], checkpoint=kept) == ["1", "2"] and count(kept.path) == 2
    sync.for_each(str, [(3,)], checkpoint=kept)
    with pytest.raises(PermissionError, match="unpickling"):
        count(kept.path)


def test_every_sync_reaches_the_disk_on_macos(path):
    with closing(file.open_existing(path)) as connection:
        assert connection.execute("PRAGMA checkpoint_fullfsync").fetchone() == (1,)


def other_database(path):
    path.unlink()
    edit(path, "CREATE TABLE results (row)")


SPOILT = {
    "text": (lambda path: path.write_text("a,b\n1,2\n"), "not a checkpoint"),
    "one byte": (lambda path: path.write_text("\n"), "not a checkpoint"),
    "another database": (other_database, "not a checkpoint"),
    "newer": (lambda path: edit(path, "PRAGMA user_version = 4"), "format 4.*upgrade runpool"),
    "half": (lambda path: os.truncate(path, 8 * 4096), "damaged or truncated"),
    "a byte short": (lambda path: os.truncate(path, path.stat().st_size - 1), "damaged or trunc"),
}


@pytest.mark.parametrize("how", SPOILT)
def test_a_file_that_cannot_be_used_is_refused_untouched(path, how):
    spoil, words = SPOILT[how]
    spoil(path)
    path.chmod(0o600)
    before, checkpoint = path.read_bytes(), Checkpoint(path, on_change="rerun")
    for use in (
        lambda: sync.map_settled(pytest.fail, [1], checkpoint=checkpoint),
        checkpoint.results,
    ):
        with pytest.raises(ValueError, match=f"run.db.*{words}"):
            use()
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_second_writer_is_refused_and_a_reader_is_not(path):
    def items():
        yield 100
        wait_for(lambda: count(path) == 101)
        with pytest.raises(RuntimeError, match=r"run\.db is in use by another batch"):
            sync.for_each(padded, [1], checkpoint=path)
        code = f"import runpool; runpool.sync.for_each(str, [], checkpoint={str(path)!r})"
        assert "in use" in subprocess.run([sys.executable, "-c", code], stderr=-1, text=True).stderr

    sync.for_each(padded, items(), checkpoint=path)
    assert count(path) == 101


def test_a_second_writer_is_refused_through_a_link_too(path):
    def items():
        with pytest.raises(RuntimeError, match=r"run\.db is in use by another batch"):
            sync.for_each(padded, [1], checkpoint=link)
        yield 100

    with suppress(OSError):  # Windows asks for a privilege, and Wine silently makes nothing
        (link := path.with_name("link")).symlink_to(path)
    if not link.is_symlink():
        pytest.skip("no symbolic link can be made here")
    sync.for_each(padded, items(), checkpoint=path)
    assert count(path) == 101


def test_a_backup_by_the_batch_itself_and_then_a_reader_lose_nothing(path):
    def count_elsewhere():
        code = f"import runpool; print(len([*runpool.Checkpoint({str(path)!r}).results()]))"
        return int(subprocess.check_output([sys.executable, "-c", code]))

    def items():
        path.read_bytes()
        for item in (100, 101):
            yield item
            wait_for(lambda item=item: count_elsewhere() == item + 1)

    sync.for_each(padded, items(), checkpoint=path)
    assert count(path) == 102


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(a)


@pytest.mark.parametrize("value", [threading.Lock(), Awkward(1, 2)], ids=type)
def test_a_value_that_cannot_be_stored_ends_the_call_and_is_not_retried(tmp_path, value):
    def job(item):
        ran.append(item)
        time.sleep(0.2 * (item == 2))
        return [value if item == 1 else item]

    ran, options = [], {"concurrency": 3, "retry": Retry(), "checkpoint": tmp_path / "run.db"}
    with pytest.raises(TypeError, match=r"index 1 cannot be stored in the checkpoint .*run\.db"):
        sync.map_settled(job, range(10**9), **options)
    assert count(tmp_path / "run.db") == len(ran) - 1 and ran.count(1) == 1


def test_a_row_that_cannot_be_decoded_is_an_error_until_it_is_deleted(path):
    edit(path, "UPDATE results SET value = x'00' WHERE row = 100")
    for use in (lambda: sync.map_settled(padded, range(100), checkpoint=path), lambda: count(path)):
        with pytest.raises(ValueError, match=r"row 100 of the checkpoint .*run\.db can no longer"):
            use()
    edit(path, "DELETE FROM results WHERE row = 100")
    for _ in range(2):
        assert sync.map_concurrent(padded, range(101), checkpoint=path) == [
            *map(padded, range(101))
        ]
    assert count(path) == 101


@posix
@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_file_that_another_user_can_write_or_owns_is_refused(path, suffix, monkeypatch):
    def refused():
        for use in (lambda: sync.for_each(padded, [1], checkpoint=path), lambda: count(path)):
            with pytest.raises(PermissionError, match=r"another user owns or can write .*run\.db"):
                use()

    (loose := Path(f"{path}{suffix}")).touch()
    loose.chmod(0o620)
    refused()
    loose.chmod(0o644)
    assert count(path) == 100
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    refused()


def test_an_empty_file_is_a_new_one_and_a_deleted_ones_log_is_not_taken_over(path):
    def crash(_):
        logs.append(Path(f"{path}-wal").read_bytes())

    logs = []
    # A blocking map calls `on_settled` in its own time, perhaps when the log has gone.
    asyncio.run(
        runpool.for_each(runpool.in_thread(padded), [100], checkpoint=path, on_settled=crash)
    )
    path.write_bytes(b"")
    Path(f"{path}-wal").write_bytes(logs[0])
    Path(f"{path}-wal").chmod(0o600)
    assert sync.map_concurrent(str, [100], checkpoint=path) == ["100"] and count(path) == 1


@pytest.mark.parametrize(
    "name",
    [
        "a b#c%41.db",
        "é.db",
        *(
            pytest.param(name, marks=windows_lacks("? or : in a name"))
            for name in ("a?b.db", ":memory:")
        ),
    ],
)
def test_any_name_is_a_files_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sync.for_each(str, [1], checkpoint=name)
    assert os.listdir() == [name] and count(name) == 1


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has such paths")
def test_a_path_that_begins_as_a_network_shares_does(tmp_path):
    path = rf"\\?\{tmp_path}\run.db"
    sync.for_each(str, [1], checkpoint=path)
    assert os.listdir(tmp_path) == ["run.db"] and count(path) == 1


def test_bad_input(tmp_path):
    for checkpoint, error, words in [
        (True, TypeError, "must be a path"),
        ("", TypeError, "must be a path"),
        (tmp_path, IsADirectoryError, "is a folder"),
        (tmp_path / "no" / "run.db", FileNotFoundError, r"run\.db'"),
    ]:
        with pytest.raises(error, match=words):
            sync.for_each(pytest.fail, [1], checkpoint=checkpoint)
    for bad in ({"id": "name"}, {"on_change": "skip"}, {"codec": "json"}):
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"):
            Checkpoint("run.db", **bad)
    with pytest.raises(FileNotFoundError):
        Checkpoint(tmp_path / "run.db").results()
    assert list(tmp_path.iterdir()) == []
