"""`import runpool` loads what a plain map needs, and the rest as it is first used."""

import subprocess
import sys
from modulefinder import ModuleFinder
from pathlib import Path

import pytest

import runpool

ROOT = Path(__file__).parents[2]
HEAVY = ["sqlite3", "multiprocessing", "runpool.sync", "runpool._pushback.pushback", "trio"]
LATE = ["Checkpoint", "Group", "Queue", "batched", "in_executor", "in_process", "in_thread", "sync"]


def printed_by(code, *arguments):
    return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()


def test_a_plain_map_loads_nothing_heavy():
    code = """
import asyncio, sys, runpool
asyncio.run(runpool.map_settled(asyncio.sleep, [0, None]))
print(*sys.modules)
"""
    loaded = printed_by(code)
    assert "runpool._run.maps.map_run" in loaded and not set(HEAVY) & set(loaded)


def test_every_name_is_listed_and_can_be_imported_before_it_was_used():
    code = """
import runpool
print(*(set(runpool.__all__) - set(vars(runpool))) & set(dir(runpool)))
from runpool import *
"""
    assert sorted(printed_by(code)) == LATE


def test_a_name_that_does_not_exist():
    with pytest.raises(AttributeError, match="has no attribute 'Limitter'"):
        runpool.Limitter  # noqa: B018


@pytest.mark.parametrize("name", LATE[:3])
def test_a_class_is_unpickled_before_it_was_used(name):
    code = f"import pickle; print(pickle.loads(b'crunpool\\n{name}\\n.').__module__)"
    assert printed_by(code) == ["runpool"]


def test_a_tool_that_freezes_a_program_finds_the_late_modules(tmp_path):
    (script := tmp_path / "program.py").write_text("import runpool")
    (finder := ModuleFinder([str(ROOT)])).run_script(str(script))
    late = [getattr(runpool, name).__module__ for name in LATE[3:-1]]
    assert {*late, *HEAVY[2:4], "runpool._run.maps.recorder"} <= set(finder.modules)


def test_a_checkpoint_does_not_mind_whether_a_name_was_used_before(tmp_path):
    (script := tmp_path / "program.py").write_text("""
import asyncio, sys, runpool

async def job(item):
    print("ran")
    return await runpool.in_thread(abs)(item), runpool.sync.Limiter, runpool.Queue

if sys.argv[2] == "used":
    from runpool import *
asyncio.run(runpool.for_each(job, [1], checkpoint=sys.argv[1]))
""")
    command = [sys.executable, script, tmp_path / "run.db"]
    runs = [subprocess.check_output([*command, each]).strip() for each in ("new", "used", "new")]
    assert runs == [b"ran", b"", b""]
