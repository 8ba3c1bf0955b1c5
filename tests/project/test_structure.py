"""The rules in docs/architecture.md, checked against the source."""

import ast
import pickle
import re
from importlib.util import resolve_name
from pathlib import Path

import outcome
import pytest

import runpool
import runpool.redis
from runpool._admission.limits import Limits
from runpool._admission.scheduler import Scheduler
from runpool._admission.ticket import Counts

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


def floors_imported(file, tree):
    package = ".".join(["runpool", *file.split("/")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{each.name}" for each in node.names]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("runpool."))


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


def assigned(tree):
    """The fields that code assigns or deletes on objects other than `self`."""
    for node in ast.walk(tree):
        written = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if written and ast.unparse(node.value) != "self":
            yield node.attr


OWNERS = {
    "_admission/scheduler.py": {
        *(set(Counts.__slots__) - {"audience", "feedback"}),
        *["state", "attempt", "started", "since", "seq", "task", "key_state", "index", "rank"],
        "kept",
    },
    "_admission/controls.py": {
        *["cap", "ceiling", "first_cap", "follows_limiter", "paused", "halted", "pause_timer"],
    },
    "_admission/order.py": {
        "entry",
        "lane",
        "turn",
        "next_lanes",
        "closed_from",
        "rate_limited_keys",
    },
    "_admission/limits.py": {"paused_until", "meters"},
    "_admission/learning.py": {"feedback", "was_open", "limit"},
}


@pytest.mark.parametrize("owner", OWNERS)
def test_each_piece_of_admissions_state_has_one_writer(owner):
    for field in OWNERS[owner]:
        writers = {file for file, tree in SOURCES.items() if field in assigned(tree)}
        assert writers == {owner}, field


def test_tickets_do_not_change_their_own_state():
    for file, tree in SOURCES.items():
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                stores = [node for node in ast.walk(function) if isinstance(node, ast.Attribute)]
                writes = any(n.attr == "state" and isinstance(n.ctx, ast.Store) for n in stores)
                allowed = file.endswith("scheduler.py") or function.name == "__init__"
                assert allowed or not writes, f"{file}: {function.name}"


def test_nobody_reaches_into_the_scheduler():
    private = [*vars(Scheduler), *vars(runpool.Limiter()._scheduler)]
    private = {name for name in private if re.fullmatch(r"_[a-z]\w*", name)}
    assert {"_commit", "_notices"} <= private
    for file, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr in private:
                assert ast.unparse(node.value) == "self", f"{file}: {ast.unparse(node)}"


def our_classes():
    pending = [object]
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            pending.append(kind)
            if str(kind.__module__).startswith("runpool.") and not issubclass(kind, BaseException):
                yield kind


def test_redis_plugs_in_and_overrides_nothing_private():
    assert Scheduler.__subclasses__() == []
    plugged = [kind for kind in our_classes() if kind.__module__.startswith("runpool.redis")]
    assert any(issubclass(kind, Limits) for kind in plugged)
    for kind in plugged:
        bases = [base for base in kind.__mro__[1:] if base.__module__.startswith("runpool.")]
        inherited = {name for base in bases for name, v in vars(base).items() if callable(v)}
        assert not [name for name in vars(kind) if name in inherited and re.match("_[a-z]", name)]


def test_inheritance_is_shallow():
    for kind in our_classes():
        line = [base for base in kind.__mro__ if base.__module__.startswith("runpool.")]
        assert len([base for base in line if base is not runpool.Job]) <= 3, kind


def test_what_was_pickled_with_the_first_release_opens():
    stored = (ROOT / "tests" / "support" / "stored" / "values-0.1.0.pickle").read_bytes()
    settled, rate, bucket, retry, counts, queue_counts, *errors = pickle.loads(stored)
    assert settled == runpool.Settled(0, "a", outcome.Value(1))
    assert (rate, bucket, retry) == (runpool.Rate(5, per=2), runpool.Bucket(3), runpool.Retry(4))
    assert (counts.pending, queue_counts.mean_run) == (2, 0.25)
    assert (errors[0].reason, errors[1].seconds, list(errors[2].finished)) == ("why", 7, [0])
    assert type(errors[-2]) is runpool.redis.LeaseLost
