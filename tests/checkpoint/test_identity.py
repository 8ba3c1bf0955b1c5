"""Which item is which, and whether the function has changed."""

import collections
import datetime
import enum
import os
import pickle
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy
import pytest
from helpers import echo
from hypothesis import given
from hypothesis import strategies as st
from plain_values import MAY_DAY, VALUES, Colour, Pair

from runpool import Checkpoint, Limiter, in_thread, sync
from runpool._checkpoint.fingerprint import fingerprint
from runpool._checkpoint.identity import NotPlain, digest

SUPPORT = Path(__file__).parents[1] / "support"
SINGLE = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 1.0, "1", "", b"1", b"", Colour.RED, MAY_DAY]),
    st.integers(),
    st.floats(),
    st.text("s1:([", max_size=4),
    st.binary(max_size=3),
    st.uuids(),
    st.datetimes(),
    st.decimals(allow_nan=False),
)
PLAIN = st.recursive(
    SINGLE,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.sets(SINGLE, max_size=3),
        st.dictionaries(SINGLE, inner, max_size=3),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=8,
)


def shape(value):
    """Equal for values that are to count as the same, worked out in another way."""
    if isinstance(value, Pair):
        return Pair, shape(value.left), shape(value.right)
    if isinstance(value, dict):
        return dict, frozenset(collections.Counter(map(shape, value.items())).items())
    if isinstance(value, set):
        return set, frozenset(collections.Counter(map(shape, value)).items())
    if isinstance(value, list | tuple):
        return type(value), *map(shape, value)
    return type(value), str(value)


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return [*map(reordered, value)] if isinstance(value, list) else value


@given(st.lists(PLAIN, min_size=2, max_size=12))
def test_equal_items_match_and_different_ones_never_do(values):
    values += map(reordered, list(values))
    pairs = {(digest(value), shape(value)) for value in values}
    assert len(pairs) == len({found for found, _ in pairs}) == len({same for _, same in pairs})


def test_random_items_match_in_other_processes_under_other_hash_seeds():
    values = list(VALUES)
    given(PLAIN)(lambda value: values.append(value))()
    code = (
        "import pickle, sys; from runpool._checkpoint.identity import digest\n"
        "print(*[digest(value).hex() for value in pickle.load(sys.stdin.buffer)])"
    )
    for seed in "12":
        settings = os.environ | {"PYTHONHASHSEED": seed}
        options = {"input": pickle.dumps(values), "env": settings, "cwd": SUPPORT}
        printed = subprocess.check_output([sys.executable, "-c", code], **options)
        assert printed.decode().split() == [digest(value).hex() for value in values]


def test_a_file_of_format_1_opens_whole(tmp_path):
    """So each kind of item has the same digest on every Python, and in every later release."""

    def position(item):
        raise AssertionError(f"{item!r} was not recognised")

    os.chmod(path := shutil.copy(SUPPORT / "stored" / "checkpoint-1.db", tmp_path), 0o600)
    assert dict(Checkpoint(path).results()) == {n: ("stored", n) for n in range(len(VALUES))}
    results = sync.map_concurrent(
        position, VALUES[::-1], checkpoint=Checkpoint(path, on_change="keep")
    )
    assert results[::-1] == [("stored", n) for n in range(len(VALUES))]


def test_other_spellings_of_an_item():
    point = collections.namedtuple("point", "x y")
    for one, other in [
        (numpy.int64(3), 3),
        (numpy.float64(0.5), 0.5),
        (numpy.True_, True),
        (numpy.str_("a"), "a"),
        (point(1, 2), (1, 2)),
        (frozenset("ab"), set("ba")),
        (collections.OrderedDict(a=1, b=2), {"b": 2, "a": 1}),
        (bytearray(b"a"), b"a"),
    ]:
        assert digest(one) == digest(other)


def test_what_only_looks_alike():
    class Ask(Pair):
        def __init__(self, prompt):
            super().__init__(1)
            vars(self)["prompt"] = prompt

    class Repeats(dict):
        def items(self):
            return []

    zones = [datetime.time(9, tzinfo=ZoneInfo(name)) for name in ("Asia/Tokyo", "America/Lima")]
    models = [enum.Enum("Model", {"BEST": name}).BEST for name in "45"]
    for one, other in [(Ask("cat"), Ask("dog")), zones, models]:
        assert digest(one) != digest(other)
    for unknown in (Repeats(a=1), numpy.timedelta64(1, "Y"), numpy.array([True])):
        with pytest.raises(NotPlain):
            digest(unknown)


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def cyclic():
    (value := []).extend([value, value])
    return value


@pytest.mark.parametrize("bad", [object(), {"a": [print]}, nested(101), cyclic(), Pair], ids=type)
def test_an_item_that_cannot_be_recognised_ends_the_call_before_it_runs(bad, tmp_path):
    ran, items = [], [nested(100), bad]
    with pytest.raises(TypeError, match=r"item at index 1 .* id=\.\.\."):
        sync.map_settled(ran.append, items, concurrency=1, checkpoint=tmp_path / "db")
    assert ran == items[:1] and len(list(Checkpoint(tmp_path / "db").results())) == 1


SCRIPT = """
import functools, runpool
{decorator}
async def ask(item, model="", client=None):
    return {answer}

job = {job}
"""


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ({}, {"decorator": "\n\n@runpool.Limiter(3)(priority=2)"}, None),
        ({}, {"answer": "item + 1"}, "source of ask changed"),
        ({}, {"job": "abs"}, "of ask, not of abs"),
        ({"job": "functools.partial(ask, model='a')"}, {}, "other arguments"),
        (
            {"job": "functools.partial(ask, model='a', client=object())"},
            {"job": "runpool.Limiter()(functools.partial(ask, client=object(), model='a'))"},
            None,
        ),
        (
            {"job": "functools.partial(ask, model='a')"},
            {"job": "functools.partial(ask, model='b')"},
            "other arguments",
        ),
        (
            {"job": "functools.partial(ask, model={'name': 'a', 'format': int})"},
            {"job": "functools.partial(ask, model={'name': 'b', 'format': int})"},
            "other arguments",
        ),
        (
            {"job": "functools.partial(runpool.Limiter().run, ask)"},
            {"job": "functools.partial(runpool.Limiter().run, ask)", "answer": "-item"},
            "other arguments",
        ),
        ({"job": "[lambda n: n, 8][0]"}, {"job": "[lambda _: 0, lambda n: n, 99][1]"}, None),
        ({"job": "lambda n: ask(n, 'a')"}, {"job": "lambda n: ask(n, 'bb')"}, "source of <lambda>"),
    ],
)
def test_what_counts_as_a_changed_function(before, after, change, tmp_path):
    def run(name, parts):
        text = SCRIPT.format(**{"decorator": "", "answer": "item", "job": "ask"} | parts)
        (tmp_path / name).write_text(text)
        job = runpy.run_path(str(tmp_path / name))["job"]
        return sync.map_concurrent(job, [1, 2], checkpoint=tmp_path / "db")

    assert run("before.py", before) == [1, 2]
    if change is None:
        assert run("after.py", after) == [1, 2]
    else:
        with pytest.raises(ValueError, match=rf'holds 2 result.*{change}.*"keep".*"rerun"'):
            run("after.py", after)


def test_a_script_that_is_edited_as_it_runs(tmp_path):
    def load(text):
        script.write_text(text)
        return runpy.run_path(str(script))["ask"]

    script, text = tmp_path / "script.py", "def ask(_):\n    return 'old'\n"
    ask = load(text)
    unedited = fingerprint(ask, False)
    load("def helper():\n    pass\n\n" + text)
    assert fingerprint(ask, False) == unedited
    edited = load(text.replace("old", "newer"))
    assert fingerprint(ask, False).difference_from(fingerprint(edited, False))


def test_wrappers_methods_and_callable_objects_are_seen_through():
    class Client:
        def __call__(self, item):
            return item

    plain = fingerprint(Client.__call__, False)
    assert plain.source is not None and plain != fingerprint(echo, False)
    for wrapped in (Client(), Client().__call__, Limiter()(in_thread(partial(Client())))):
        assert fingerprint(wrapped, False) == plain


def test_keep_and_rerun(tmp_path):
    def run(fn, items, **options):
        return sync.map_concurrent(fn, items, checkpoint=Checkpoint(tmp_path / "db", **options))

    assert run(str, []) == [] and run(float, [1, 2]) == [1.0, 2.0]  # nothing was stored by `str`
    assert run(str, [1, 3], on_change="keep") == [1.0, "3"]
    assert run(str, [2, 3], on_change="rerun") == [2.0, "3"]  # it has not changed since
    with pytest.raises(ValueError, match="stored without id="):
        run(str, [1], id=str)
    assert run(hex, [2, 1], on_change="rerun") == run(hex, [2, 1]) == ["0x2", "0x1"]
    assert len(list(Checkpoint(tmp_path / "db").results())) == 2
