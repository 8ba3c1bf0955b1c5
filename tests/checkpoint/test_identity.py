"""Which item is which."""

import collections
import datetime
import enum
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path
from zoneinfo import ZoneInfo

import attrs
import numpy
import pandas
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain_values import MAY_DAY, VALUES, Colour, Pair

from runpool import Checkpoint, sync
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


def test_other_spellings_of_an_item():
    hash(hashed := Task("a"))
    for one, other in [
        (numpy.int64(3), 3),
        (numpy.float64(0.5), 0.5),
        (numpy.True_, True),
        (numpy.str_("a"), "a"),
        (numpy.arange(6)[::2], numpy.array([0, 2, 4])),
        (numpy.array(["a", "long"])[:1], numpy.array(["a"])),
        (Prompt(text="a", source=None), Prompt(text="a")),
        (hashed, Task("a")),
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
    for unknown in (Repeats(a=1), numpy.array([print]), Prompt(text="a", more=print)):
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


User, Order = collections.namedtuple("User", "id"), collections.namedtuple("Order", "id")


class Prompt(pydantic.BaseModel, extra="allow"):
    text: str
    source: pydantic.AnyUrl | None = None


@attrs.frozen(cache_hash=True)
class Task:
    text: str


def table():
    frame = pandas.DataFrame(
        {
            "n": pandas.array([1, None, 1], dtype="Int64"),
            "text": ["a", None, "b"],
            "day": pandas.to_datetime(["2030-05-01", None, "2030-05-01"], utc=True),
            "kind": pandas.Categorical(list("xyx")),
        }
    )
    return frame.assign(month=pandas.period_range("2030-01", periods=3, freq="M"))


def items_of_data_people():
    grid = numpy.arange(6)
    return [
        *[User(1), Order(1), (1,), collections.namedtuple("User", "age")(1)],
        *[Prompt(text="a"), Prompt(text="b"), Prompt(text="a", more=1), Task("a"), Task("b")],
        *[Prompt(text="a", source=f"http://localhost/{n}") for n in (1, 2)],
        *[grid, grid.reshape(2, 3), grid.reshape(3, 2), grid.reshape(3, 2).T, grid.astype("f8")],
        *[grid.view("f8"), numpy.ma.masked_equal(grid, 2), numpy.array(["a", "bc"]), grid[:0]],
        *[numpy.array([{"a": 1}]), numpy.array(1), numpy.datetime64("2030-05"), pandas.NA],
        *[numpy.timedelta64(1, "Y"), numpy.timedelta64(1, "s"), pandas.NaT, None, float("nan")],
        *[*table().itertuples(), *table().iterrows(), *table().to_dict("records"), *table().values],
        *[*table().to_records(), table(), table().iloc[:2], table().rename(columns={"n": "m"})],
    ]


def test_the_items_of_data_people_get_their_own_results(tmp_path):
    def run(items):
        job = lambda _: next(numbers)  # noqa: E731
        return sync.map_concurrent(job, items, concurrency=1, checkpoint=tmp_path / "db")

    numbers, count = itertools.count(), len(items_of_data_people())
    assert len(set(map(digest, items_of_data_people()))) == count
    assert run(items_of_data_people()) == list(range(count))
    assert run(items_of_data_people()[::-1]) == list(range(count))[::-1]
