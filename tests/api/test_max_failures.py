"""`max_failures` on the settled maps and streams."""

import itertools
import pickle
from contextlib import nullcontext

import anyio
import pytest
from helpers import Probe
from loops import now
from outcome import Value

from runpool import (
    Aborted,
    Breaker,
    Checkpoint,
    Limiter,
    Rate,
    Rejected,
    Retry,
    map_settled,
    stream_settled,
    sync,
)


async def aborted_by(fn, items, **options):
    with pytest.raises(Aborted) as caught:
        await map_settled(fn, items, **options)
    return caught.value


def is_clean(limit):
    return (limit.active_count, limit.pending_count) == (0, 0)


async def test_below_the_limit_nothing_changes(clock):
    assert len(await map_settled(Probe(fail={0, 1}), range(5), max_failures=3)) == 5


async def test_running_jobs_finish_and_the_input_is_read_no_further(clock):
    probe, items, told = Probe(lambda n: 9 if n == 0 else 1, fail={1, 3}), itertools.count(), []
    aborted = await aborted_by(probe, items, max_failures=2, concurrency=2, on_settled=told.append)
    assert (probe.items, next(items), now()) == ([0, 1, 2, 3], 4, 9)
    assert (aborted.finished[0], [each.index for each in told]) == (Value(0), [1, 2, 3, 0])
    assert aborted.__cause__ is aborted.finished[3].error
    assert "max_failures=2" in str(pickle.loads(pickle.dumps(aborted)))


async def test_the_last_item_counts(clock):
    assert len((await aborted_by(Probe(fail={2}), range(3), max_failures=1)).finished) == 3


async def test_retries_count_once_and_end_at_the_limit(clock):
    probe = Probe(lambda n: [1, 4, 9][n], fail={0, 1, 2})
    retry = Retry(2, backoff=3, jitter=False)
    aborted = await aborted_by(probe, range(3), max_failures=1, retry=retry)
    assert (probe.items, list(aborted.finished), now()) == ([0, 1, 2, 0], [0, 2], 9)
    assert aborted.__cause__ is aborted.finished[2].error


async def test_jobs_that_a_breaker_holds_do_not_start(clock):
    async def job(item):
        starts.append(now())
        await anyio.sleep(0.1 if item else 20)
        raise OSError if item else KeyError

    starts, limit = [], Limiter(4, breaker=Breaker(OSError))
    retry = Retry(99, on=OSError)
    await aborted_by(job, range(50), max_failures=1, limiter=limit, retry=retry)
    assert max(starts) <= 20 and now() < 21 and is_clean(limit)


async def test_rejections_count(clock):
    async def job(_):
        raise OSError

    limit = Limiter(1, breaker=Breaker(OSError, failures=2, give_up=5))
    aborted = await aborted_by(job, itertools.count(), max_failures=40, limiter=limit)
    assert isinstance(aborted.__cause__, Rejected) and is_clean(limit)


async def test_a_shared_limiter_serves_its_other_users(clock):
    limit, ours, theirs = Limiter(2, rate=Rate(1, per=2)), Probe(fail={0}), Probe()
    async with stream_settled(ours, range(9), max_failures=1, limiter=limit) as results:
        await anyio.sleep(0.5)
        assert await limit.run(theirs, "a") == "a"
        assert (await anext(results)).index == 0
        with pytest.raises(Aborted):
            await anext(results)
    assert (ours.items, theirs.times, is_clean(limit)) == ([0], [2], True)


async def test_the_checkpoint_keeps_what_was_running(clock, tmp_path):
    async def job(item):
        ran.append(item)
        await anyio.sleep(5 if item == 0 else 1)
        return 1 / (item != bad)

    ran, bad = [], 1
    options = {"checkpoint": Checkpoint(tmp_path / "run.db", on_change="keep"), "concurrency": 2}
    assert list((await aborted_by(job, range(4), max_failures=1, **options)).finished) == [0, 1]
    bad = None
    await map_settled(job, range(4), max_failures=1, **options)
    assert ran == [0, 1, 1, 2, 3]


async def test_a_read_that_waits_is_cancelled_at_once(clock):
    async def items():
        try:
            yield 1
            yield 9
            await anyio.sleep_forever()
        finally:
            closed.append(now())

    closed = []
    aborted = await aborted_by(Probe(lambda n: n, fail={1}), items(), max_failures=1)
    assert (closed, aborted.finished[1], now()) == ([1], Value(9), 9)


async def test_items_that_fail_as_they_are_read(clock):
    async def endless():
        for item in itertools.count():
            yield item

    for items in (itertools.count(), endless()):
        aborted = await aborted_by(Probe(), items, max_failures=3, priority=lambda _: 1 / 0)
        assert list(aborted.finished) == [0, 1, 2]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_stream_loses_no_outcome(clock, ordered):
    probe, seen = Probe(lambda n: 9 if n == 3 else 1, fail={2}), []
    options = {"limiter": Limiter(2), "concurrency": 4, "priority": lambda n: n}
    with pytest.raises(Aborted) as caught:
        async with stream_settled(
            probe, range(4), max_failures=1, ordered=ordered, **options
        ) as results:
            async for each in results:
                seen.append(each.index)
    assert sorted([*seen, *caught.value.finished]) == sorted(probe.items)


@pytest.mark.parametrize("wait", [0, 2])
async def test_leaving_a_stream_raises_only_after_the_limit(clock, wait):
    probe = Probe(lambda n: n, fail={1})
    with pytest.raises(Aborted) if wait else nullcontext():
        async with stream_settled(probe, [1, 9], max_failures=1):
            await anyio.sleep(wait)
    assert (probe.running, now()) == (0, wait)


async def test_cancellation_while_the_last_jobs_finish(clock):
    limit, probe = Limiter(2), Probe(lambda n: n, fail={1})
    options = {"max_failures": 1, "limiter": limit}
    with anyio.move_on_after(2) as outer:
        await map_settled(probe, [1, 9, 9], **options)
    with anyio.move_on_after(2) as around_stream:
        async with stream_settled(probe, [1, 9, 9], **options) as results:
            _ = [each async for each in results]
    aborted = await aborted_by(probe, [1, 9, 9], cancel_scope=anyio.move_on_after(2), **options)
    assert outer.cancelled_caught and around_stream.cancelled_caught
    assert (list(aborted.finished), probe.running, now(), is_clean(limit)) == ([0], 0, 6, True)


@pytest.mark.parametrize("value", [0, -1, True, 1.5, "3"])
@pytest.mark.parametrize("function", [stream_settled, sync.map_settled, sync.stream_settled])
def test_a_bad_value(function, value):
    with pytest.raises((TypeError, ValueError), match="max_failures must be a whole number from 1"):
        function(Probe(), [], max_failures=value)


def test_a_blocking_map():
    items = itertools.count()
    with pytest.raises(Aborted) as caught:
        sync.map_settled(lambda n: 1 / (n % 2), items, max_failures=2, concurrency=1)
    assert (list(caught.value.finished), next(items)) == ([0, 1, 2], 3)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("taken", [1, None])
def test_a_blocking_stream(taken):
    block = sync.stream_settled(lambda n: 1 / n, itertools.count(), max_failures=1, concurrency=1)
    seen = []
    with pytest.raises(Aborted), block as results:
        seen.extend(each.index for each in itertools.islice(results, taken))
    assert seen == [0]
