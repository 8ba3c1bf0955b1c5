"""The rules in docs/architecture.md, checked against the source."""

import ast
import functools
import pickle
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import outcome
import pytest

import runpool
import runpool.redis
from runpool._admission.limits import Limits
from runpool._admission.records import Counted
from runpool._admission.scheduler import Scheduler
from runpool._pushback import Failures

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "runpool"
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def floors():
    """Each floor's depth, from the table in the docs."""
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?) \|", text.split("## The floors")[1].split("\n## ")[0], re.M)
    return {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def imported(file, tree):
    """Wherever the import stands, under `TYPE_CHECKING` too."""
    package = ".".join(["runpool", *file.split("/")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{each.name}" for each in node.names]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1:] for name in names if name.startswith("runpool."))


def floors_imported(file, tree):
    return [parts[0] for parts in imported(file, tree)]


def file_of(parts):
    """The file that an import reads its name from."""
    paths = ("/".join(parts[:length]) for length in range(len(parts), 0, -1))
    files = (path + end for path in paths for end in (".py", "/__init__.py"))
    return next((file for file in files if file in SOURCES), "__init__.py")


def test_imports_form_no_circle():
    needs = {file: {*map(file_of, imported(file, tree))} - {file} for file, tree in SOURCES.items()}
    assert "_run/tasks/workers.py" in needs["_run/tasks/pool.py"]
    assert set(TopologicalSorter(needs).static_order()) == set(SOURCES)


def test_no_import_points_up():
    depth = floors()
    inside = {file: file.split("/")[0].removesuffix(".py") for file in SOURCES}
    del inside["__init__.py"]
    assert set(inside.values()) == set(depth)
    for file, floor in inside.items():
        for imported in floors_imported(file, SOURCES[file]):
            assert depth[imported] >= depth[floor], f"{file} imports from {imported}"


def test_the_import_check_sees_into_subpackages():
    tree = ast.parse("from ..._api.maps import x\nfrom ... import sync\nimport runpool.redis")
    assert list(floors_imported("_base/deep/er.py", tree)) == ["_api", "sync", "redis"]


@functools.cache
def assigned(tree):
    """The fields that code assigns or deletes on objects other than `self`."""
    fields = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    written = [node for node in fields if not isinstance(node.ctx, ast.Load)]
    return {node.attr for node in written if ast.unparse(node.value) != "self"}


SCHEDULER = ("_admission/scheduler.py", "_admission/moves.py")
OWNERS = {
    SCHEDULER: {
        *(set(Counted.__slots__) - {"audience", "rate_limited_keys"}),
        *["state", "attempt", "started", "since", "seq", "task", "key_state", "index", "rank"],
        *["kept", "kept_place", "succeeded"],
    },
    ("_admission/controls.py",): {
        *["cap", "ceiling", "follows_limiter", "paused", "halted", "pause_timer"],
        *["adaptive", "opens_at", "open_timer"],
    },
    ("_admission/order.py",): {
        *["entry", "lane", "turn", "next_lanes", "closed_from", "rate_limited_keys"],
    },
    ("_admission/limits.py",): {"paused_until", "meters"},
    ("_pushback/pushback.py", "_pushback/circuits.py"): {"listener_state", "served", "call_number"},
    ("_pushback/outage/circuit.py",): {"keep_until"},
    ("_pushback/pacing.py",): {"limit"},
    ("_pushback/holds.py",): {"is_broken"},
}


@pytest.mark.parametrize("owner", OWNERS, ids=lambda files: files[0])
def test_each_piece_of_admissions_state_has_one_writer(owner):
    for field in OWNERS[owner]:
        writers = {file for file, tree in SOURCES.items() if field in assigned(tree)}
        assert writers and writers <= set(owner), field


def test_tickets_do_not_change_their_own_state():
    for file, tree in SOURCES.items():
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                stores = [node for node in ast.walk(function) if isinstance(node, ast.Attribute)]
                writes = any(n.attr == "state" and isinstance(n.ctx, ast.Store) for n in stores)
                is_circuits = (file, function.name) == ("_pushback/outage/circuit.py", "_change")
                allowed = file in SCHEDULER or function.name == "__init__" or is_circuits
                assert allowed or not writes, f"{file}: {function.name}"


def test_a_jobs_failures_have_one_writer():
    fields = {name for name in vars(Failures) if re.fullmatch(r"_?[a-z]\w+", name)}
    fields = (fields | {"is_suspect"}) - {"error", "call_number", "deadline", "was_refused"}
    assert {"counted", "has_uncounted_failure"} <= fields
    for file, tree in SOURCES.items():
        assert file == "_pushback/failures.py" or not fields & assigned(tree), file
        for node in ast.walk(tree):  # those four are the names of other things too
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                assert not re.search(r"\bfailures(_of\(.*\))?$", ast.unparse(node.value)) or (
                    file == "_pushback/failures.py"
                ), file


def test_pushback_is_reached_through_its_one_interface():
    for file, tree in SOURCES.items():
        names = [parts for parts in imported(file, tree) if parts[0] == "_pushback"]
        assert file.startswith("_pushback/") or {*map(file_of, names)} <= {"_pushback/__init__.py"}


def test_nobody_reaches_into_the_scheduler():
    private = [*dir(Scheduler), *vars(runpool.Limiter()._scheduler)]
    private = {name for name in private if re.fullmatch(r"_[a-z]\w*", name)}
    assert {"_commit", "_grant"} <= private
    for file, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr in private:
                assert ast.unparse(node.value) == "self", f"{file}: {ast.unparse(node)}"


def our_classes():
    pending = [object]
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            pending.append(kind)
            if str(kind.__module__).startswith("runpool") and not issubclass(kind, BaseException):
                yield kind


def test_redis_plugs_in_and_overrides_nothing_private():
    assert Scheduler.__subclasses__() == []
    plugged = [kind for kind in our_classes() if kind.__module__.startswith("runpool.redis")]
    assert any(issubclass(kind, Limits) for kind in plugged)
    for kind in plugged:
        bases = [base for base in kind.__mro__[1:] if base.__module__.startswith("runpool")]
        inherited = {name for base in bases for name, v in vars(base).items() if callable(v)}
        assert not [name for name in vars(kind) if name in inherited and re.match("_[a-z]", name)]


def test_inheritance_is_shallow():
    for kind in our_classes():
        line = [base for base in kind.__mro__ if base.__module__.startswith("runpool")]
        assert len([base for base in line if base is not runpool.Job]) <= 3, kind


def test_public_classes_are_pickled_under_the_packages_name():
    public = [getattr(runpool, name) for name in runpool.__all__]
    kinds = [each for each in public if isinstance(each, type)]
    assert {each.__module__ for each in kinds} == {"runpool"}


def test_what_was_pickled_with_0_2_0_opens():
    stored = (ROOT / "tests" / "support" / "stored" / "values-0.2.0.pickle").read_bytes()
    retry, breaker, counts, queue_counts, event, rejected = pickle.loads(stored)
    assert (retry, retry.deadline, breaker) == (
        runpool.Retry(4, on=Exception),
        None,
        runpool.Breaker(OSError),
    )
    assert (counts.rejected, counts.breaker_open, event.limit, rejected.reason) == (
        9,
        False,
        3,
        "full",
    )
    assert (queue_counts.rejected, queue_counts.mean_run, queue_counts.breaker_open) == (
        9,
        0.25,
        False,
    )


def test_what_was_pickled_with_the_first_release_opens():
    stored = (ROOT / "tests" / "support" / "stored" / "values-0.1.0.pickle").read_bytes()
    settled, rate, bucket, retry, counts, queue_counts, *errors = pickle.loads(stored)
    assert settled == runpool.Settled(0, "a", outcome.Value(1))
    assert (rate, bucket, retry) == (
        runpool.Rate(5, per=2),
        runpool.Bucket(3),
        runpool.Retry(4, on=Exception),
    )
    assert (counts.pending, queue_counts.mean_run) == (2, 0.25)
    assert (errors[0].reason, errors[1].seconds, list(errors[2].finished)) == ("why", 7, [0])
    assert type(errors[-2]) is runpool.redis.LeaseLost
