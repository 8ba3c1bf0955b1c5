"""How an `Adaptive` fits in with the rest. What it finds is for the tuner's own tests."""

import random

import anyio
import pytest
from helpers import Counted, Probe, background, idle
from loops import now
from outcome import Value

from runpool import (
    Adaptive,
    Limiter,
    Queue,
    Rate,
    Retry,
    RetryAfter,
    for_each,
    map_settled,
    stream_concurrent,
)


async def through_a_queue(job, items, **options):
    async with Queue(**options) as queue:
        for item in items:
            queue.add(job, item)


@pytest.mark.parametrize("face", [for_each, through_a_queue])
@pytest.mark.parametrize("where", ["own", "limiter"])
async def test_it_rises_to_its_max_and_no_further(clock, face, where):
    probe, adaptive = Probe(), Adaptive(max=50)
    options = {"concurrency": adaptive} if where == "own" else {"limiter": Limiter(adaptive)}
    await face(probe, range(2000), **options)
    assert probe.peak == 50 and probe.times.count(0) < 20


async def test_every_other_limit_still_holds(clock):
    probe = Probe()
    await for_each(probe, range(300), concurrency=Adaptive(), limiter=Limiter(7, rate=Rate(20, 4)))
    assert probe.peak == 7
    assert all(b - a >= 4 for a, b in zip(probe.times, probe.times[20:], strict=False))


async def test_changes_are_told_and_a_number_ends_the_search(clock):
    limit, told, probe = Limiter(Adaptive(max=64)), [], Probe()
    limit.subscribe(lambda e: e.kind == "limit_changed" and told.append(e.limit))
    await for_each(probe, range(1000), limiter=limit)
    assert told[-1] == limit.concurrency == 64
    limit.concurrency, probe = 3, Probe()
    del told[:]
    await for_each(probe, range(200), limiter=limit)
    assert (probe.peak, told) == (3, [])
    limit.concurrency = Adaptive(5, 6)
    await for_each(probe, range(200), limiter=limit)
    assert probe.peak == 6


async def test_each_key_finds_its_own_limit(clock):
    async def job(item):
        key = item % 2
        if running[key] >= (3, 30)[key]:
            await anyio.sleep(0.01)
            raise OSError
        running[key] += 1
        await anyio.sleep(1)
        running[key] -= 1

    running, told = [0, 0], {}
    limit = Limiter(100, per_key=Adaptive(on=OSError))
    limit.subscribe(lambda e: e.kind == "limit_changed" and told.update({e.key: e.limit}))
    await for_each(job, range(3000), limiter=limit, key=lambda n: n % 2, retry=Retry(3))
    assert told[0] <= 5 and 20 <= told[1] <= 40


@pytest.mark.parametrize(("quota", "latency"), [(0.3, 1), (2, 0.05)])
async def test_finding_a_quota_that_names_no_time_loses_no_item(clock, quota, latency):
    async def job(_):
        nonlocal tokens, filled_at
        tokens, filled_at = min(tokens + (now() - filled_at) * quota, 3), now()
        if tokens < 1:
            await anyio.sleep(0.01)
            raise OSError
        tokens -= 1
        await anyio.sleep(latency)

    tokens, filled_at = 3, 0
    jitter = random.Random(0)
    retry = Retry(3, backoff=lambda n, _: 0.1 * 2 ** (n - 1) * jitter.uniform(0.5, 1))
    await for_each(job, range(300), concurrency=Adaptive(on=OSError), retry=retry)
    assert now() < 1.2 * 300 / quota


async def test_other_errors_and_cancellations_teach_it_nothing(clock):
    limit = Limiter(Adaptive())
    first = limit.concurrency
    await map_settled(Probe(fail=range(99)), range(99), limiter=limit)
    for _ in range(20):
        with anyio.move_on_after(0.5):
            await for_each(Probe(), range(99), limiter=limit)
    assert limit.concurrency == first and now() < 40


async def test_one_item_that_always_times_out_ends_with_its_own_error(clock):
    items = [1] * 50 + [99] + [1] * 50
    options = {"concurrency": Adaptive(), "timeout": 2, "retry": Retry(3)}
    outcomes = await map_settled(anyio.sleep, items, **options)
    assert type(outcomes.pop(50).error) is TimeoutError and now() < 40
    assert outcomes == [Value(None)] * 100


async def test_a_weight_goes_by_max_and_a_heavy_job_runs_alone(clock):
    limit, probe = Limiter(Adaptive(max=20)), Probe()
    async with background() as tasks, Queue(Adaptive(max=20)) as queue:
        for n, weight in enumerate([1, 20, 1, 21]):
            await tasks.start(n, limit.run, probe, n, weight=weight)
        queued = [queue.add(Probe(), weight=weight) for weight in (1, 20, 1)]
    assert probe.starts == [(0, 0), (1, 1), (2, 2)] and list(tasks.errors) == [3] and idle(limit)
    assert [job.started_at for job in queued] == [0, 1, 2]


async def test_a_streams_buffer_goes_by_max(clock):
    items = Counted(range(999))
    async with stream_concurrent(Probe(), items, concurrency=Adaptive(max=25)):
        await anyio.sleep(99)
        assert items.read == 100


async def test_the_progress_bar_shows_the_limit(clock, capsys):
    await for_each(Probe(), range(9), concurrency=Adaptive(3, 3), progress=True)
    assert "limit=3" in capsys.readouterr().err


@pytest.mark.parametrize("weights", [[3], [1, 2, 9]])
async def test_heavy_jobs_are_paced_to_a_quota_too(clock, weights):
    async def call(item):
        nonlocal empty_at, refused
        if (after := max(empty_at, now() - 1) + 0.1) > now():  # ten a second, saved up for one
            refused += 1
            raise RetryAfter(0)
        empty_at = after
        await anyio.sleep(0.3)

    empty_at, refused = -1, 0
    options = {"weight": lambda item: weights[item % len(weights)], "retry": Retry(3, jitter=False)}
    await for_each(call, range(1500), limiter=Limiter(Adaptive()), **options)
    assert now() < 150 / 0.85 and refused < 75
