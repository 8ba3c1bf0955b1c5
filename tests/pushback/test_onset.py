"""The start of an outage, when too few calls have failed to open a breaker."""

import random

import anyio
import pytest
from loops import now
from outcome import Value

import runpool
from runpool import Adaptive, Breaker, Limiter, Retry, map_settled

RETRY = Retry(3, jitter=False)


async def batch(way, job, items, concurrency, **options):
    limit = Limiter(concurrency, breaker=Breaker(ConnectionError, **options))
    if way == "wrapper":
        outcomes = await map_settled(limit(job, retry=RETRY), range(items))
    else:
        key = "host" if way == "key" else None
        outcomes = await map_settled(job, range(items), limiter=limit, retry=RETRY, key=key)
    return [n for n, each in enumerate(outcomes) if not isinstance(each, Value)]


@pytest.mark.parametrize("way", ["map", "key", "wrapper"])
@pytest.mark.parametrize("concurrency", [2, 3])
async def test_few_jobs_that_fail_slowly_keep_an_attempt(clock, way, concurrency):
    async def job(item):
        down = 5 <= now() < 60
        await anyio.sleep(1 + item % 3 / 10)
        if down:
            raise ConnectionError

    assert await batch(way, job, 60, concurrency) == []


@pytest.mark.parametrize("way", ["map", "key", "wrapper"])
@pytest.mark.parametrize(("items", "concurrency"), [(200, 8), (200, 32), (48, 32)])
async def test_a_server_that_finishes_slow_calls_while_it_refuses_new_ones(
    clock, way, items, concurrency
):
    async def job(item):
        if 1 <= now() < 60:
            await anyio.sleep(0.01)
            raise ConnectionError
        await anyio.sleep(2 + item * 7 % 32)

    assert await batch(way, job, items, concurrency) == []


async def test_bad_items_among_slow_calls_get_about_their_attempts(clock):
    async def job(item):
        calls.append(item)
        await anyio.sleep(0.01 if item in bad else 20 + item * 7 % 32)
        if item in bad:
            raise ConnectionError

    calls, bad = [], range(40, 300, 4)
    assert await batch("map", job, 300, 32) == [*bad]
    assert 300 + 2 * len(bad) <= len(calls) < 300 + 2.2 * len(bad)


@pytest.mark.parametrize("seed", range(50, 55))
async def test_an_adaptive_does_not_take_older_successes_for_a_sign_of_a_bad_item(clock, seed):
    async def job(item):
        if 25 <= now() < 60:
            await anyio.sleep(0.01)
            raise ConnectionError
        await anyio.sleep(rng.uniform(0.5, 1.5))

    rng, adaptive = random.Random(seed), Adaptive(max=32, on=ConnectionError)
    outcomes = await map_settled(job, range(900), concurrency=adaptive, retry=RETRY)
    assert all(isinstance(each, Value) for each in outcomes)


@pytest.mark.parametrize("way", ["map", "key", "wrapper"])
@pytest.mark.parametrize(("concurrency", "failures"), [(1, 10), (2, 50)])
async def test_a_map_reads_on_until_there_can_be_enough_failures(clock, way, concurrency, failures):
    async def job(item):
        await anyio.sleep(0.001 if 5 <= now() < 60 else 1)
        if 5 <= now() < 60:
            raise ConnectionError

    assert await batch(way, job, 100, concurrency, failures=failures) == []


@pytest.mark.parametrize("way", ["map", "key", "wrapper"])
@pytest.mark.parametrize("left", [5, 9])
async def test_an_outage_among_the_last_items_while_older_calls_succeed(clock, way, left):
    async def job(item):
        if item >= 200 - left and now() < 150:
            await anyio.sleep(0.01)
            raise ConnectionError
        await anyio.sleep(seconds[item])

    rng = random.Random(0)
    seconds = [rng.uniform(1, 10) for _ in range(200)]
    assert await batch(way, job, 200, 32) == []


@pytest.mark.parametrize("way", ["map", "key", "wrapper"])
@pytest.mark.parametrize("left", [1, 2, 3, 4])
async def test_each_of_the_last_items_is_worth_a_share_of_the_wait(clock, way, left):
    async def job(item):
        await anyio.sleep(0.01)
        if item >= 50 - left and now() < 30 * left:
            raise ConnectionError

    assert await batch(way, job, 50, 8) == []


@pytest.mark.parametrize("paused", ["queue", "key"])
async def test_jobs_that_are_paused_do_not_keep_the_probes_from_going(clock, paused):
    async def job(item):
        raise ConnectionError

    limit = Limiter(8, breaker=Breaker(ConnectionError))
    async with runpool.Queue(limiter=limit) as queue:
        queue.pause() if paused == "queue" else limit.pause(key="host")
        queue.add(anyio.sleep, 0, key="host")
        await map_settled(job, range(2), limiter=limit, retry=RETRY)
        assert 60 < now() < 62
        queue.resume() if paused == "queue" else limit.resume(key="host")
