"""What failed and why, which of several equal items did, and forgetting."""

import json
import subprocess
import sys
from collections import namedtuple
from datetime import UTC, datetime

import anyio
import httpx
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runpool import (
    Adaptive,
    Breaker,
    Checkpoint,
    Limiter,
    Rejected,
    Retry,
    current_job,
    for_each,
    map_settled,
    stream_settled,
    sync,
)

User, Order = namedtuple("User", "id"), namedtuple("Order", "id")


@pytest.fixture
def kept(tmp_path):
    return Checkpoint(tmp_path / "run.db", version=1)


def failed(kept):
    return [each[:4] for each in kept.failures()]


def indexes(kept, items, fail=(), tag=0):
    """For each item, the `tag` and the index of the job whose result it got."""

    def job(_):
        if (index := current_job().index) in fail:
            raise OSError(tag)
        return tag + index

    outcomes = sync.map_settled(job, items, checkpoint=kept)
    return [getattr(each, "value", None) for each in outcomes]


async def test_the_latest_failure_is_recorded_until_its_item_succeeds(clock, kept):
    async def job(item):
        if item in errors:
            raise errors[item]

    errors, began = {"a": OSError("down"), "c": KeyError("c")}, datetime.now(UTC)
    await map_settled(job, "abc", checkpoint=kept, retry=Retry(3, on=OSError))
    assert failed(kept) == [(2, "KeyError", "'c'", 1), (0, "OSError", "down", 3)]
    assert all(began <= each.at <= datetime.now(UTC) for each in kept.failures())
    errors = {"a": TimeoutError()}
    await map_settled(job, "ba", checkpoint=kept)
    assert failed(kept) == [(2, "KeyError", "'c'", 1), (1, "TimeoutError", "", 1)]
    errors = {}
    await map_settled(job, iter("ac"), checkpoint=kept)
    assert failed(kept) == [] and len(list(kept.results())) == 3


async def test_a_failure_is_committed_before_it_is_seen(clock, kept):
    async def job(item):
        await anyio.sleep(item % 3)
        raise OSError

    def seen(settled):
        assert settled.index in [each.id for each in kept.failures()]

    async with stream_settled(job, range(9), concurrency=2, checkpoint=kept, on_settled=seen) as s:
        assert len([seen(each) async for each in s]) == 9


async def test_rejected_and_cancelled_items_are_not_failures(clock, kept):
    async def job(item):
        await anyio.sleep(item)
        raise OSError if item else Rejected("full")

    await map_settled(job, [0], checkpoint=kept)
    with pytest.raises(OSError):
        await for_each(job, [2, 1, 3], checkpoint=kept, limiter=Limiter(2), concurrency=3)
    assert failed(kept) == [(1, "OSError", "", 1)]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def test_a_message_keeps_no_credential(tmp_path, monkeypatch):
    def job(item):
        raise Unprintable if item is None else ValueError(item.format(api_key))

    api_key, kept = "hunter2-closure", Checkpoint(tmp_path / "db")
    monkeypatch.setenv("SOME_TOKEN", "hunter2-environment")
    messages = {
        "404 for url 'https://me:hunter2@host/a?sig=hunter2#hunter2'": "404 for url 'https://host/a'",
        "with url: /v1/a?k=hunter2 (Caused by it)": "with url: /v1/a (Caused by it)",
        "redis://:p@ss-hunter2@host:1 is down. Why?": "redis://host:1 is down. Why?",
        "bad key {}, or hunter2-environment": "bad key ***, or ***",
        "sent Bearer hunter2.abc, password=hunter2 n=1": "sent Bearer ***, password=*** n=1",
        "{{'x-api-key': 'hunter2', 'n': '1'}}": "{'x-api-key': '***', 'n': '1'}",
        "\ud800" + "/" * 10**6: "\\ud800" + "/" * 1999,
        None: "",
    }
    sync.map_settled(job, list(messages), concurrency=1, checkpoint=kept)
    assert [each.message for each in kept.failures()] == list(messages.values())
    assert b"hunter2" not in kept.path.read_bytes()


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("items", [["p"] * 3, [User(1), Order(1), (1,)]], ids=["equal", "alike"])
def test_the_item_that_failed_is_the_one_that_runs_again(kept, kind, items):
    assert indexes(kept, kind(items), fail=[0]) == [None, 1, 2]
    assert indexes(kept, kind(items), tag=100) == indexes(kept, kind(items)) == [100, 1, 2]


def test_after_a_kill_what_succeeded_what_failed_and_what_never_ran(kept):
    program = f"""
import os, time, runpool
def job(_):
    time.sleep(99 * ((index := runpool.current_job().index) in (0, 3)))
    return 1 / (index - 2)
def die(_, seen=[]):
    seen.append(1)
    if len(seen) == 2:
        os._exit(0)
kept = runpool.Checkpoint({str(kept.path)!r}, version=1)
runpool.sync.map_settled(job, iter("pppp"), checkpoint=kept, on_settled=die)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(kept.results()) == [(1, -1)]
    assert failed(kept) == [(2, "ZeroDivisionError", "division by zero", 1)]
    assert indexes(kept, iter("pppp"), tag=100) == [100, -1, 102, 103]


def test_many_equal_items_that_have_moved(kept):
    indexes(kept, "q" * 200 + "p" * 300)
    assert sorted(indexes(kept, iter("p" * 300), tag=1000)) == list(range(200, 500))
    assert indexes(kept, list("p" * 500), tag=1000) == [*range(1000, 1200), *range(200, 500)]
    assert sorted(indexes(kept, iter("p" * 500 + "q" * 200), tag=2000)[500:]) == list(range(200))


INPUT = st.lists(st.sampled_from("abc"), max_size=8)


@given(INPUT, st.sets(st.integers(0, 7)), INPUT)
def test_results_stay_at_their_positions_and_none_is_wasted(tmp_path_factory, before, fail, after):
    kept = Checkpoint(tmp_path_factory.mktemp("run") / "db", version=1)
    stored = {n: before[n] for n in indexes(kept, before, fail) if n is not None}
    results = indexes(kept, after, tag=100)
    assert len(set(results)) == len(after)
    for n, (item, result) in enumerate(zip(after, results, strict=True)):
        assert result == n if stored.get(n) == item else result == 100 + n or stored[result] == item
        assert result < 100 or all(m in results for m in stored if stored[m] == item)


def test_forget(kept):
    indexes(kept, "aabcd", fail=[3])
    with pytest.raises(TypeError, match="index 1"):
        kept.forget(["b", object()])
    assert (kept.forget(iter("acz")), kept.forget(["a"]), failed(kept)) == (2, 0, [])
    assert indexes(kept, "aabcd", tag=100) == [100, 101, 2, 103, 4]
    for bad in ("a", {"a": 1}, 1, pandas.DataFrame()):
        with pytest.raises(TypeError, match=r"pass (\[item\]|its rows)"):
            kept.forget(bad)
    with pytest.raises(RuntimeError, match="in use"):
        sync.for_each(lambda _: kept.forget(["b"]), "z", checkpoint=kept)
    with pytest.raises(FileNotFoundError):
        Checkpoint(kept.path.with_name("none.db")).forget([])
    assert list(kept.path.parent.iterdir()) == [kept.path]


def test_with_ids_and_json(tmp_path):
    kept = Checkpoint(tmp_path / "db", id=str.lower, codec=json, version=1)
    indexes(kept, "AB", fail=[0])
    assert failed(Checkpoint(kept.path)) == [("a", "OSError", "0", 1)]
    with pytest.raises(ValueError, match="written with id="):
        Checkpoint(kept.path).forget(["b"])
    assert kept.forget(["B"]) == 1
    assert indexes(kept, "ba", tag=100) == [100, 101] and failed(kept) == []


def answer(status):
    request = httpx.Request("GET", "http://127.0.0.1/")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


@pytest.mark.parametrize("error", [answer(401), KeyError("a slip in the job")])
async def test_items_that_failed_for_another_reason_still_wait_out_an_outage(clock, kept, error):
    async def job(item):
        await anyio.sleep(0.1)
        if is_first_run or began + 0.15 < anyio.current_time() < began + 60:
            raise error if is_first_run else answer(503)

    options = {
        "concurrency": Adaptive(max=8),
        "retry": Retry(),
        "checkpoint": Checkpoint(kept.path, version=1),
    }
    for is_first_run in (True, False):
        began = anyio.current_time()
        await map_settled(job, range(30), **options)
        assert len(list(kept.failures())) == 30 * is_first_run


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("items", [2, 3], ids=["nothing is served", "the last is served"])
async def test_items_that_were_suspects_have_only_their_retry_next_time(
    clock, kept, is_wrapped, items
):
    async def job(item):
        if item < 2:
            raise KeyError

    took = []
    for _ in range(2):
        began, limit = anyio.current_time(), Limiter(breaker=Breaker(KeyError))
        if is_wrapped:
            await map_settled(limit(job, retry=Retry()), range(items), checkpoint=kept)
        else:
            await map_settled(job, range(items), limiter=limit, retry=Retry(), checkpoint=kept)
        took.append(anyio.current_time() - began)
    assert took[1] < 5 if items == 3 else min(took) >= 60
