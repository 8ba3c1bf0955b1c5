"""The input and `on_settled` in the calling thread, and the streams that are built on that."""

import itertools
import sqlite3
import threading
import time
import weakref
from contextlib import closing

import anyio
import pytest
from helpers import Counted, echo, idle, notes
from redis_servers import wait_for

from runpool import Limiter, sync


@pytest.fixture(params=[lambda: None, lambda: Limiter(4), lambda: sync.Limiter(4)])
def limiter(request):
    yield (limiter := request.param())
    assert limiter is None or idle(limiter)


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table numbers (n)")
        database.execute("create table squares (n)")
        database.executemany("insert into numbers values (?)", [[n] for n in range(300)])
        yield database


def test_a_cursor_as_the_input_and_a_connection_in_on_settled(database, limiter):
    def store(settled):
        database.execute("insert into squares values (?)", [settled.outcome.value])

    squares = [n * n for n in range(300)]
    options = {"limiter": limiter, "on_settled": store}
    rows = database.execute("select n from numbers")
    assert sync.map_concurrent(lambda row: row[0] ** 2, rows, **options) == squares
    rows = database.execute("select n from numbers")
    with sync.stream_concurrent(lambda row: row[0] ** 2, rows, **options) as results:
        assert list(results) == squares
    assert [n for (n,) in database.execute("select n from squares order by n")] == sorted(
        squares * 2
    )


def test_an_input_of_both_kinds_is_read_as_a_plain_one():
    class Both:
        def __iter__(self):
            yield threading.get_ident()

        def __aiter__(self):
            raise AssertionError

    assert sync.map_concurrent(echo, Both()) == [threading.get_ident()]


def test_a_slow_read_holds_up_no_running_job(limiter):
    finished = threading.Event()

    async def job(_):
        await anyio.sleep(0.01)
        finished.set()

    def items():
        yield 0
        assert finished.wait(20)

    sync.for_each(job, items(), limiter=limiter)


def test_no_more_is_read_than_can_run_and_nothing_after_a_failure():
    items, barrier = Counted(itertools.count()), threading.Barrier(3, timeout=20)

    def job(item):
        barrier.wait()
        time.sleep(0 if item == 1 else 0.3)
        raise OSError(item)

    with pytest.raises(OSError, match="index 1"):
        sync.for_each(job, items, concurrency=3)
    assert items.read == 3


def test_an_item_that_is_read_as_the_batch_fails_is_counted():
    limit, reading = sync.Limiter(), threading.Event()

    def job(_):
        reading.wait(20)
        raise ValueError

    def items():
        yield 0
        reading.set()
        wait_for(lambda: limit.statistics().failed)
        yield 1

    with pytest.raises(ValueError) as caught:
        sync.for_each(job, items(), limiter=limit)
    assert "1 item(s) had been read" in notes(caught.value)


@pytest.mark.parametrize("error", [OSError(), SystemExit(), KeyboardInterrupt()])
@pytest.mark.parametrize("where", ["input", "on_settled", "the last on_settled"])
def test_an_error_in_the_callers_thread_stops_the_jobs_and_arrives_as_itself(where, error, limiter):
    started, ended = [], []

    async def job(seconds):
        try:
            started.append(seconds)
            await anyio.sleep(seconds)
        finally:
            await anyio.sleep(0.01)
            ended.append(seconds)

    def fail(_=None):
        raise error

    def items():
        yield 60
        wait_for(lambda: started)
        fail()

    source = {"input": items(), "on_settled": [60, 0], "the last on_settled": [0]}[where]
    with pytest.raises(type(error)) as caught:
        sync.map_settled(job, source, limiter=limiter, on_settled=fail)
    assert caught.value is error and sorted(started) == sorted(ended) != []


@pytest.mark.parametrize("kind", ["plain", "list", "async"])
def test_a_slow_on_settled_holds_the_input_back(kind):
    started, ahead = [], []

    async def items():
        for item in range(600):
            yield item

    async def job(item):
        started.append(item)

    def slow(_):
        time.sleep(0 if ahead else 0.2)
        ahead.append(len(started) - len(ahead))

    source = {"plain": iter(range(600)), "list": list(range(600)), "async": items()}[kind]
    sync.for_each(job, source, concurrency=4, on_settled=slow)
    assert len(ahead) == 600 and max(ahead) < 150


def test_an_input_may_use_the_maps_limiter():
    limit = sync.Limiter(1)
    pages = (limit.run(int, page) for page in "123")
    assert sync.map_concurrent(str, pages, limiter=limit) == ["1", "2", "3"]


def test_maps_in_many_threads_share_a_limiter():
    limit, seen = sync.Limiter(3), []

    def job(_):
        seen.append(limit.active_count)
        time.sleep(0.002)

    sync.for_each(lambda _: sync.for_each(job, range(20), limiter=limit), range(5))
    assert (len(seen), max(seen)) == (100, 3)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_stream_is_lazy_and_flat_and_break_stops_it(ordered, limiter):
    class Page:
        pass

    items, alive, running = Counted(itertools.count()), weakref.WeakSet(), []

    def job(item):
        running.append(item)
        time.sleep(0.0005)
        alive.add(page := Page())
        running.remove(item)
        return page

    options = {"concurrency": 4, "ordered": ordered, "limiter": limiter}
    with sync.stream_settled(job, items, **options) as results:
        for taken, _ in enumerate(results, 1):
            assert items.read <= taken + 16 and len(alive) < 40
            if taken == 300:
                break
    assert running == []
    with pytest.raises(RuntimeError, match="inside its 'with' block"):
        next(results)


def test_a_slow_consumer_keeps_the_jobs_running():
    items = Counted(range(40))
    with sync.stream_concurrent(time.sleep, (0.02 for _ in items), concurrency=8) as results:
        for taken, _ in enumerate(results, 1):
            time.sleep(0.03)
            assert items.read >= min(taken + 3, 40)


def test_a_stream_yields_what_had_finished_and_then_raises(limiter):
    seen = []
    with pytest.raises(ValueError, match="index 2"):
        with sync.stream_concurrent(int, iter("12x4"), concurrency=1, limiter=limiter) as results:
            seen.extend(results)
    assert seen == [1, 2]
    with sync.stream_settled(int, "1x", limiter=limiter) as results:
        assert [type(each.outcome).__name__ for each in results] == ["Value", "Error"]
        assert list(results) == []


@pytest.mark.parametrize("limiter", [None, sync.Limiter(4)], ids=["alone", "shared"])
def test_streams_in_generators_may_be_closed_in_any_order(limiter):
    def numbers():
        with sync.stream_concurrent(int, itertools.count(), limiter=limiter) as results:
            yield from results

    first, second = numbers(), numbers()
    assert list(itertools.islice(zip(first, second, strict=True), 3)) == [(0, 0), (1, 1), (2, 2)]
    first.close()
    assert next(second) == 3
    second.close()


def test_misuse_of_a_stream():
    with pytest.raises(ValueError, match="buffer"):
        sync.stream_settled(int, [], buffer=0)
    stream = sync.stream_concurrent(int, "1")
    with pytest.raises(TypeError, match="must be entered first"):
        list(stream)
    with stream, pytest.raises(RuntimeError, match="only once"), stream:
        pass
    with pytest.raises(TypeError, match="on_settled must be a plain function"):
        sync.stream_settled(int, [], on_settled=echo)


def test_one_line_says_which_thread_is_being_waited_for(caplog):
    def download(_):
        wait_for(lambda: caplog.records)
        return "late"

    assert sync.map_concurrent(download, range(3), timeout=0.05) == ["late"] * 3
    (line,) = caplog.messages
    assert "timeout of 0.05 s" in line and "download cannot be interrupted" in line
    assert "(3 running)" in line
