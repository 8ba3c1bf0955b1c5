import itertools
import json
import sys
import threading
from functools import partial

import anyio
import pytest
from helpers import Counted, Probe, background, idle
from loops import now
from outcome import Value
from sweep import WAYS, cancel_after, sweep

import runpool
from runpool import (
    Aborted,
    Adaptive,
    Checkpoint,
    Limiter,
    Rate,
    Retry,
    current_job,
    for_each,
    map_concurrent,
    map_settled,
    stream_concurrent,
    sync,
)
from runpool._checkpoint.store import Store

FACES = ["map_concurrent", "map_settled", "for_each", "stream_concurrent", "stream_settled"]


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "run.db"
    assert [each.name for each in tmp_path.iterdir()] in ([], ["run.db"])


def stored(path, **options):
    return sorted(Checkpoint(path, **options).results())


def plain(results):
    outcomes = [getattr(each, "outcome", each) for each in results]
    return [getattr(each, "value", each) for each in outcomes]


async def async_items(items):
    for item in items:
        yield item


@pytest.mark.parametrize("face", FACES)
@pytest.mark.parametrize("kind", [list, iter, async_items])
async def test_a_resumed_call_is_as_if_its_stored_jobs_had_finished_instantly(
    clock, face, kind, path
):
    async def run(items, **options):
        call = getattr(runpool, face)(probe, kind(items), checkpoint=path, **options)
        if not face.startswith("stream"):
            return await call
        async with call as results:
            return [each async for each in results]

    probe, seen, limit = Probe(), [], Limiter(1, rate=Rate(1, per=10))
    await run("bd")
    results = await run("dcba", limiter=limit, on_settled=seen.append)
    assert face == "for_each" or plain(results) == list("dcba")
    assert sorted(seen) == [(n, item, Value(item)) for n, item in enumerate("dcba")]
    assert (sorted(probe.items[:2]), probe.starts[2:]) == (["b", "d"], [("c", 1), ("a", 11)])
    assert limit.statistics().succeeded == 2
    assert stored(path) == [(0, "b"), (1, "c"), (1, "d"), (3, "a")]


@pytest.mark.parametrize("face", FACES)
def test_the_blocking_face(face, path):
    def job(item):
        ran.append(item)
        return item * 2

    def run(items):
        call = getattr(sync, face)(job, iter(items), checkpoint=str(path), on_settled=seen.append)
        if not face.startswith("stream"):
            return call
        with call as results:
            return list(results)

    ran, seen = [], []
    run("a")
    results = run("ba")
    assert (ran, len(seen)) == (["a", "b"], 3)
    assert face == "for_each" or plain(results) == ["bb", "aa"]


async def test_failures_run_again_and_a_failure_keeps_every_success(clock, path):
    probe, kept = Probe(lambda item: item, fail=[3]), Checkpoint(path, version=1)
    with pytest.raises(ValueError):
        await for_each(probe, [1, 2, 3, 4], checkpoint=kept)
    probe.starts, probe.fail = [], []
    assert await map_concurrent(probe, [1, 2, 3, 4], checkpoint=kept) == [1, 2, 3, 4]
    assert sorted(probe.items) == [3, 4]


async def test_equal_items_are_jobs_of_their_own_and_keep_their_order(clock, path):
    async def sample(_):
        number = next(numbers)
        await anyio.sleep(-number % 7)
        return number

    numbers = itertools.count()
    first = await map_concurrent(sample, ["prompt"] * 100, checkpoint=path)
    assert len(set(first)) == 100
    assert await map_concurrent(sample, ["prompt"] * 102, checkpoint=path) in (
        [*first, 100, 101],
        [*first, 101, 100],
    )
    assert await map_concurrent(sample, ["prompt"] * 5, checkpoint=path) == first[:5]


async def test_ids(clock, path):
    async def job(item):
        ran.append(item)
        return len(ran)

    ran, ids = [], ["a", 7, ("x", 1), None, 2**70, b"b", "\ud800"]
    checkpoint = Checkpoint(path, id=lambda item: item[0])
    await for_each(job, [(each, object()) for each in ids], checkpoint=checkpoint, concurrency=1)
    assert list(checkpoint.results()) == [(each, n) for n, each in enumerate(ids, 1)]
    assert await map_concurrent(job, [(7, "changed")], checkpoint=checkpoint) == [2]
    for twice in ("a", "new"):
        with pytest.raises(ValueError, match=f"index 1 has the id '{twice}', as an earlier"):
            await map_settled(job, [(twice, 1), (twice, 2)], checkpoint=checkpoint)
    with pytest.raises(TypeError, match="what id= returns"):
        await map_settled(job, [[object()]], checkpoint=checkpoint)
    with pytest.raises(IndexError):
        await map_settled(job, [[]], checkpoint=checkpoint)


async def test_items_and_arguments_are_never_stored(clock, path):
    async def job(item, password):
        return 1

    await for_each(partial(job, password="hunter2"), ["top secret"], checkpoint=path)
    assert b"top secret" not in path.read_bytes() and b"hunter2" not in path.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_the_file_is_private(path):
    sync.for_each(str, [1], checkpoint=path)
    assert path.stat().st_mode & 0o777 == 0o600


async def test_json(clock, path):
    await for_each(Probe(), [(1, 2)], checkpoint=Checkpoint(path, codec=json))
    assert stored(path) == stored(path, codec=json) == [(0, [1, 2])]
    with pytest.raises(ValueError, match="written with the codec json, not pickle"):
        await for_each(Probe(), [(1, 2)], checkpoint=path)


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 3},
        {"concurrency": 3, "key": lambda item: item % 2, "retry": Retry(backoff=0)},
        {"concurrency": Adaptive(max=3), "timeout": 5, "priority": lambda item: item},
    ],
)
async def test_a_result_is_committed_before_it_is_seen_or_its_place_reused(clock, path, options):
    async def job(item):
        started.add(item)
        if "retry" in options and current_job().attempt == 1 and item % 5 == 0:
            started.remove(item)
            raise OSError
        assert len(started) - len(stored(path)) <= 3
        await anyio.sleep(item % 3)
        return item

    def seen(settled):
        assert (settled.index, settled.item) in stored(path)

    started = set()
    given = {"checkpoint": path, "on_settled": seen, "ordered": False, **options}
    async with stream_concurrent(job, range(30), **given) as results:
        async for item in results:
            assert (item, item) in stored(path)
    assert len(stored(path)) == 30


async def test_clear_queue_stops_a_map_whose_next_item_is_stored(clock, path):
    probe, limit = Probe(), Limiter(1)
    await for_each(probe, [1], checkpoint=path)
    async with background() as tasks:
        await tasks.start("map", for_each, probe, range(9), limiter=limit, checkpoint=path)
        limit.clear_queue()
    assert isinstance(tasks.errors["map"], runpool.JobCancelled)


async def test_a_cancel_scope_keeps_what_had_finished(clock, path):
    await for_each(probe := Probe(lambda item: item), [2], checkpoint=path)
    with pytest.raises(Aborted) as caught:
        await map_settled(probe, [9, 1, 2], checkpoint=path, cancel_scope=anyio.move_on_after(1.5))
    assert caught.value.finished == {1: Value(1), 2: Value(2)} and len(stored(path)) == 2
    with anyio.CancelScope() as used, pytest.raises(ValueError, match="fresh scope"):
        await map_settled(probe, [1], checkpoint=path, cancel_scope=used)


async def test_a_resumed_stream_is_lazy_and_gives_other_tasks_their_turns(two_backends, path):
    async def job(item):
        return str(item) * 200

    async def count_turns():
        while True:
            await anyio.lowlevel.checkpoint()
            between_turns.append(items.read)

    await for_each(job, range(5000), checkpoint=path)
    items, between_turns = Counted(range(5000)), []
    async with stream_concurrent(job, items, buffer=10, checkpoint=path) as results:
        await anext(results)
        assert items.read <= 11
    items = Counted(range(5000))
    async with anyio.create_task_group() as group:
        group.start_soon(count_turns)
        await for_each(job, items, checkpoint=path)
        group.cancel_scope.cancel()
    assert max(b - a for a, b in itertools.pairwise(between_turns)) < 1000


async def test_long_work_is_done_in_a_thread_and_the_log_stays_short(
    two_backends, path, monkeypatch
):
    def commit(self, changes, commit=Store.commit):
        commit(self, changes)
        sizes.append(path.with_name("run.db-wal").stat().st_size)
        threads.add(threading.get_ident())

    async def job(item):
        return bytes(100_000)

    sizes, threads = [], set()
    monkeypatch.setattr(Store, "commit", commit)
    await for_each(job, range(400), concurrency=2, checkpoint=path)
    assert max(sizes) < 10e6 < 40e6 < path.stat().st_size and len(threads) > 1


async def test_the_progress_bar_leaves_resumed_items_out_of_its_rate(clock, path, capsys):
    await for_each(Probe(), range(100), checkpoint=path)
    await for_each(Probe(), range(100), checkpoint=path, progress=True)
    line = capsys.readouterr().err
    assert "100/100" in line and "resumed=100" in line and "?job/s" in line


@pytest.mark.turns("face")
@pytest.mark.parametrize(("backend", "way"), WAYS)
@pytest.mark.parametrize("face", ["map", "stream"])
def test_every_job_that_returned_is_stored_wherever_the_cancellation_lands(
    backend, way, face, tmp_path
):
    async def trial(steps):
        async def job(item):
            with anyio.CancelScope(shield=item == 2):  # that one returns after its cancellation
                await anyio.sleep(item % 3 / 2)
            returned.append(item)
            return item

        async def scenario():
            options = {"limiter": limit, "checkpoint": path, "on_settled": seen.append}
            if face == "map":
                await map_concurrent(job, range(5), **options)
            else:
                async with stream_concurrent(job, async_items(range(5)), **options) as results:
                    assert [each async for each in results] == list(range(5))

        path, limit, returned, seen = tmp_path / f"{steps}.db", Limiter(2), [], []
        await for_each(job, [1], checkpoint=path)
        finished = await cancel_after(steps, way, scenario)
        assert sorted(value for _, value in stored(path)) == sorted(returned) and idle(limit)
        assert {each.item for each in seen} | {1} == set(returned)
        start = now()
        await for_each(job, returned[:], checkpoint=path)  # and it has been let go of
        assert now() == start
        return finished

    sweep(backend, trial)
