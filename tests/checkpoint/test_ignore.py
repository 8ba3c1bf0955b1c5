"""`ignore=`, and what a checkpoint accepts from a batch that has run in this process."""

import itertools
import os
import sys
from functools import partial
from types import ModuleType

import pytest

import runpool
from runpool import Checkpoint, sync

PROGRAM = """
import os, runpool
MODEL, STARTED, calls, first, second = "small", 1, 0, {}, {}

class Cache:
    def __init__(self): self.kept = {}
    def get(self, key): return self.kept.get(key, SIZE)

class Agent:
    def ask(self, p): return [p, MODEL, STARTED][:2]

def job(p):
    global calls
    calls += 1
    first[p], second[p] = len(first), len(second)
    cache.get(p), os.getenv("RUN_ID"), [open("notes.txt") for _ in ()]
    return Agent().ask(p)

cache, SIZE = Cache(), 1
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setitem(sys.modules, "program", module := ModuleType("program"))
    exec(compile(PROGRAM, path, "exec"), vars(module))
    return module


def run(job, items="a", **options):
    return sync.map_concurrent(job, items, checkpoint=Checkpoint("run.db", **options))


def test_a_refusal_suggests_names_that_can_be_added_to_the_file(program, monkeypatch, tmp_path):
    run(program.job)
    program.STARTED, program.cache.kept["a"] = 2, 2
    monkeypatch.setenv("RUN_ID", "2")
    (tmp_path / "notes.txt").write_text("2")
    with pytest.raises(ValueError, match=r"ignore=.*version=") as refusal:
        run(program.job)
    names = eval(str(refusal.value).split("ignore=")[1].split(". A version")[0])
    assert {*names} == {
        "STARTED",
        "self.kept",
        "the environment variable RUN_ID",
        "the file notes.txt",
    }
    for program.STARTED in (2, 3):
        assert run(program.job, ignore=names) == [["a", "small"]]
    assert (
        run(program.job, ignore=["STARTED", "self", "RUN_ID", "notes.txt"]) and program.calls == 1
    )


def test_an_ignored_name_hides_nothing_else_even_as_it_is_added(program):
    run(program.job)
    program.STARTED, program.MODEL = 2, "large"
    with pytest.raises(ValueError, match=r'a change to MODEL\..*ignore=\["STARTED", "MODEL"\]'):
        run(program.job, ignore=["STARTED"])


@pytest.mark.parametrize("models", [("b", "a"), ("a", "a"), ("a", None)], ids=str)
def test_nor_settings_that_have_changed_places_or_gone(models, program):
    def make(first, second, started):
        def ask(p, **options):
            return options

        one, other = partial(ask, model=first), partial(ask, **{"model": second} if second else {})
        return lambda p: (one(p), other(p), started)

    run(make("a", "b", 1))
    with pytest.raises(ValueError, match="a change to the job's settings"):
        run(make(*models, 2), ignore=["started"])
    run(make("a", "b", 2), ignore=["started"])


def test_what_is_reached_only_through_an_ignored_name_does_not_count(program):
    run(program.job, ignore=["cache"])
    program.SIZE, program.cache.kept = 2, {"a": 2}
    run(program.job, ignore=["cache"])
    run(program.job, ignore=["cache", "SIZE"])
    with pytest.raises(ValueError, match=r"a change to .*SIZE"):
        run(program.job)
    assert program.calls == 1


def test_bad_names(program, tmp_path):
    with pytest.raises(TypeError, match=r"a string: pass ignore=\['cache'\]"):
        Checkpoint("run.db", ignore="cache")
    for wrong in ([program.cache], program.cache, [b"cache"], None):
        with pytest.raises(TypeError, match="ignore must be a list of names"):
            Checkpoint("run.db", ignore=wrong)
    for name in ("STRATED", "", "MOD", "cache.other"):
        with pytest.raises(ValueError, match=f"ignore has '{name}', but the job reads nothing"):
            run(program.job, ignore=[name])
    assert not (tmp_path / "run.db").exists()
    assert run(program.job, ignore=iter(["calls"]))  # it is only written, and that is no mistake


def test_each_cache_may_be_new_or_as_the_last_batch_left_it(program):
    run(program.job, "a")
    program.first = {}
    run(program.job, "ab")
    program.second["other"] = 0
    with pytest.raises(ValueError, match=r"a change to second\."):
        run(program.job, "abc")


def test_a_change_after_the_batch_is_refused_though_the_job_fills_a_cache(program):
    run(program.job)
    program.MODEL = "large"
    with pytest.raises(ValueError, match=r"a change to MODEL\."):
        run(program.job)


async def test_the_state_that_a_failed_batch_left_is_accepted(two_backends, tmp_path):
    async def job(item):
        seen.append(item)
        return 1 / (len(seen) - 2)

    seen = []
    with pytest.raises(ZeroDivisionError):
        await runpool.map_concurrent(job, "ab", concurrency=1, checkpoint=tmp_path / "db")
    assert await runpool.map_concurrent(job, "ab", checkpoint=tmp_path / "db") == [-1, 1]


def test_a_maps_key_counts_if_the_job_reads_it(tmp_path):
    def run(job, name, key):
        return sync.map_concurrent(job, "a", key=key, checkpoint=tmp_path / name)

    def reading(_):
        return runpool.current_job().key

    assert run(str, "one", "small") == run(str, "one", "large") == ["a"]
    assert run(reading, "two", lambda _: "small") == ["small"]
    with pytest.raises(ValueError, match="a change to the code of <lambda>"):
        run(reading, "two", lambda _: "large")


def test_an_object_that_cannot_be_seen_into_is_named(program, caplog):
    def job(_, models=itertools.cycle(["small"])):  # noqa: B008
        return next(models), os.sep

    run(job)
    assert ["cannot see inside models" in each for each in caplog.messages] == [True]
    run(job, ignore=["models"])
    assert len(caplog.messages) == 1
