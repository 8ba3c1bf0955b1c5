"""Items that are the paths of files."""

import os
from pathlib import Path

import pytest

from runpool import Checkpoint, sync
from runpool._checkpoint import contents

ran = []


def shout(path):
    ran.append(Path(path).name)
    return Path(path).read_text().upper()


@pytest.fixture(params=[str, Path])
def paths(request, tmp_path):
    ran.clear()
    for name in "abc":
        (tmp_path / name).write_text(name)
    return [request.param(tmp_path / name) for name in "abc"]


@pytest.fixture
def run(paths, tmp_path):
    def run(job=shout, **options):
        kept = Checkpoint(tmp_path / "db", **options)
        return "".join(sync.map_concurrent(job, paths, concurrency=1, checkpoint=kept))

    return run


def edit(path, text):
    """With a later time, which a coarse clock might not give."""
    later = os.stat(path).st_mtime_ns + 10**9
    Path(path).write_text(text)
    os.utime(path, ns=(later, later))


def test_an_edited_file_is_a_change_for_its_item_alone(run, paths, caplog):
    assert run() == "ABC"
    edit(paths[1], "x")
    with pytest.raises(ValueError, match=r"a change to the file .*b, the item at index 1\."):
        run()
    assert run(on_change="rerun") == run() == "AXC"
    edit(paths[2], "yy")
    assert run(on_change="keep") == run() == "AXC"
    assert ran == [*"abcb"]
    assert [each.split("They are ")[1][:4] for each in caplog.messages] == ["dele", "kept"]


def test_a_job_that_edits_or_moves_its_file_runs_once(run):
    def job(path):
        edit(path, text := shout(path))
        if text == "B":
            os.rename(path, f"{path}.done")
        return text

    assert run(job) == run(job) == "ABC" and ran == [*"abc"]


def test_a_file_is_read_again_only_once_it_has_been_touched(run, paths, monkeypatch):
    def digest_of_file(path, real=contents.digest_of_file):
        read.append(Path(path).name)
        return real(path)

    run()
    read = []
    monkeypatch.setattr(contents, "digest_of_file", digest_of_file)
    edit(paths[0], "a")
    assert run() == run() == "ABC" and read == ["a"] and ran == [*"abc"]


@pytest.mark.parametrize("option", [{"id": str}, {"version": 1}], ids=["id", "version"])
def test_some_checkpoints_do_not_look(option, run, paths):
    run(**option)
    edit(paths[0], "x")
    assert run(**option) == "ABC"


def test_texts_and_paths_that_are_no_files(tmp_path):
    items = ["", "a\0b", "x" * 300, "\ud800", tmp_path, str(tmp_path), os.devnull]
    if hasattr(os, "mkfifo"):
        os.mkfifo(pipe := tmp_path / "pipe")
        items.append(pipe)
    for _ in range(2):
        assert sync.map_concurrent(bool, items, checkpoint=tmp_path / "db") == [*map(bool, items)]
