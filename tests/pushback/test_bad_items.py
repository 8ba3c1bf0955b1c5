"""Failures that come whatever the load must not pass for overload, nor hide it.

A good item that fails often enough looks like a bad one, and the rule lets it be lost. So on each
seed, every loss must have a reason that the rule gives. The rule promises no speed, and one seed
can be ten times as slow as the next, so speed is judged by the median.

`SEEDS=2000 make test` plays a hundred times as many batches, and `FIRST_SEED` chooses others.
"""

import math
import os
import random
from dataclasses import dataclass
from statistics import median
from unittest import mock

import anyio
import httpx
import pytest
from loops import now
from outcome import Value
from simulated_batches import RETRY, cause_of_loss, play_batch, scattered

from runpool import Adaptive, Breaker, Limiter, Queue, Rejected, Retry, map_concurrent, map_settled
from runpool.httpx import AsyncTransport

FIRST, COUNT = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 20))
SEEDS = range(FIRST, FIRST + max(COUNT, 20), 4)  # a median needs at least five

pytestmark = pytest.mark.timeout(0 if "SEEDS" in os.environ else 120)


@pytest.fixture(params=SEEDS[::5])
def jitter(request):
    with mock.patch("runpool._values.retry._random", random.Random(request.param)):
        yield


@dataclass
class Call:
    item: int
    ended: float = math.inf
    is_served: bool = False


def play(seed, *server, items=1500, **options):
    """`play_batch`, with a check that it has lost nothing against the rule."""

    def map_and_record(fn, *args, **kwargs):
        async def record(item):
            calls.append(call := Call(item))
            try:
                await fn(item)
                call.is_served = True
            finally:
                call.ended = now()

        return map_settled(record, *args, **kwargs)

    calls = []
    with mock.patch("runpool.map_settled", map_and_record):
        ending = play_batch(seed, *server, items=items, **options)
    assert len(calls) == len(ending.calls)
    for item in ending.lost:
        assert may_be_lost(item, ending, calls, items), f"seed {seed} has lost item {item}"
    return ending


def may_be_lost(item, ending, calls, items):
    """By the rule in docs/outages.md, for `Retry(3)`. The calls are in the order of sending."""
    if cause_of_loss(ending, item) == "the wait ran out":
        return True
    when = ending.failed_at[item]
    served = {call.item: n for n, call in enumerate(calls) if call.is_served and call.ended <= when}
    overtaken = calls[: max(served.values(), default=0)]
    counted = [call.item for call in overtaken if not call.is_served]
    # Once any job has needed a second call, an `Adaptive` adds at least two attempts.
    has_learnt = any(calls[served[each]].ended < when for each in served.keys() & counted)
    attempts = 5 if has_learnt else 3
    if counted.count(item) >= attempts:
        return True
    failed = {each for each, at in ending.failed_at.items() if at <= when}
    in_flight = {call.item for call in overtaken if call.ended > when}
    left = set(range(items)) - served.keys() - failed - in_flight
    return {item, *left} <= set(counted) and ending.calls.count(item) >= attempts


def median_seconds(endings):
    return median(each.seconds for each in endings)


def most_lost(endings):
    return max(len(each.lost) for each in endings)


class TestNoCollapse:
    """At one call at a time these would take 450 s, and at the slowest pace a day."""

    @pytest.mark.parametrize(("share", "bound"), [(0.15, 150), (0.3, 300)])
    @pytest.mark.parametrize("retry", [RETRY, None])
    def test_scattered_bad_items(self, share, bound, retry):
        endings = [play(seed, bad=scattered(seed, share, 1490), retry=retry) for seed in SEEDS]
        assert median_seconds(endings) < bound and not most_lost(endings)

    @pytest.mark.parametrize("length", [150, 600])
    def test_a_run_of_bad_items(self, length):
        endings = [play(seed, bad=range(300, 300 + length)) for seed in SEEDS]
        assert median_seconds(endings) < 100 + length / 3 and not most_lost(endings)

    def test_a_run_of_bad_items_with_no_retry(self):
        endings = [play(seed, bad=range(300, 450), retry=None) for seed in SEEDS]
        assert median_seconds(endings) < 150 and not most_lost(endings)

    def test_a_server_that_fails_at_random(self):
        endings = [play(seed, chance=0.3) for seed in SEEDS]
        assert median_seconds(endings) < 300
        assert most_lost(endings) <= 10  # three attempts alone would lose about 40

    def test_bad_items_under_a_quota(self):
        endings = [play(seed, "quota", 20, bad=scattered(seed, 0.1, 1490)) for seed in SEEDS]
        assert median_seconds(endings) < 6 * 1350 / 20 and most_lost(endings) <= 5


def test_items_that_a_slow_quota_keeps_refusing_are_seldom_taken_for_bad():
    endings = [play(seed, "quota", 0.3, items=500) for seed in SEEDS]
    assert median_seconds(endings) < 1.2 * 500 / 0.3 and most_lost(endings) <= 5
    assert median(len(each.lost) for each in endings) == 0


def test_a_job_that_comes_back_in_step_with_a_quota_is_not_refused_every_time():
    options = {"items": 200, "retry": Retry(3, jitter=False)}
    endings = [play(seed, "quota", 0.05 + seed % 20 / 100, 1, **options) for seed in SEEDS]
    assert most_lost(endings) <= 2 and median(len(each.lost) for each in endings) == 0


def test_a_bad_item_that_is_all_that_fails_gets_just_its_attempts():
    for seed in SEEDS:
        assert play(seed, bad={700}).calls.count(700) == 3, seed


def test_bad_items_on_a_limited_server_get_few_more():
    bad = range(100, 1500, 100)
    counts = [[*map(play(seed, "quota", 20, bad=bad).calls.count, bad)] for seed in SEEDS]
    assert min(map(min, counts)) >= 3 and median(map(max, counts)) <= 15


@pytest.mark.parametrize(
    ("length", "concurrency", "seconds"),
    [(150, 1000, 150), (40, None, 400), (150, None, 400), (40, 2, 500)],
)
@pytest.mark.parametrize("options", [{"per_key": Adaptive()}, {"breaker": Breaker(())}])
async def test_a_transport_gets_past_a_run_of_bad_urls(
    clock, jitter, length, concurrency, seconds, options
):
    async def server(request):
        await anyio.sleep(0.1)
        return httpx.Response(expected[int(request.url.path[1:])])

    expected = [502 if 100 <= n < 100 + length else 200 for n in range(400)]
    transport = AsyncTransport(Limiter(200, **options), httpx.MockTransport(server), RETRY)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        outcomes = await map_settled(client.get, map(str, range(400)), concurrency=concurrency)
    statuses = [each.value.status_code if isinstance(each, Value) else 502 for each in outcomes]
    assert statuses == expected and now() < seconds


@pytest.mark.parametrize("way", ["map", "queue"])
async def test_so_does_a_wrapped_function(clock, jitter, way):
    async def job(item):
        await anyio.sleep(0.1)
        if 100 <= item < 200:
            raise ConnectionError
        served.append(item)

    served, limited = [], Limiter(breaker=Breaker(ConnectionError))(job, retry=RETRY)
    if way == "map":
        await map_settled(limited, range(400))
    else:
        async with Queue(concurrency=32, on_error=lambda *_: None) as queue:
            for item in range(400):
                queue.add(limited, item)
    assert sorted(served) == [*range(100), *range(200, 400)]


@pytest.mark.turns("first")
@pytest.mark.parametrize("first", range(40, 120, 20))
async def test_a_run_of_bad_items_after_an_outage_is_not_taken_for_a_slow_quota(
    clock, jitter, first
):
    async def job(item):
        if 1.5 <= now() < 30 or first <= item < 300:
            await anyio.sleep(0.01)
            raise ConnectionError
        await anyio.sleep(0.2 + item * 7 % 11 / 25)
        served.append(item)

    served, adaptive = [], Adaptive(max=32, on=ConnectionError)
    async with Queue(concurrency=adaptive, retry=RETRY, on_error=lambda *_: None) as queue:
        for item in range(800):
            queue.add(job, item)
    assert len(served) == 500 + first and now() < 900  # not hours


@pytest.mark.parametrize("first", range(0, 20, 5))
async def test_probes_that_go_twice_are_not_all_from_one_run_of_bad_items(clock, jitter, first):
    async def job(item):
        await anyio.sleep(0.01)
        if now() < 240 or item in bad:
            raise ConnectionError

    bad, limit = range(first, first + 10), Limiter(2, breaker=Breaker(ConnectionError))
    outcomes = await map_settled(job, range(30), limiter=limit, retry=RETRY)
    assert sum(isinstance(each, Value) for each in outcomes) == 20


async def test_the_next_jobs_are_not_all_refused_for_one_bad_item_among_them(clock, jitter):
    async def job(item):
        await anyio.sleep(0.1)
        if item in bad:
            raise ConnectionError

    bad, limit = [*range(100, 132), 162, 163], Limiter(breaker=Breaker(ConnectionError))
    outcomes = await map_settled(limit(job, retry=RETRY), range(400))
    assert [n for n, each in enumerate(outcomes) if not isinstance(each, Value)] == bad


async def test_a_dead_server_behind_a_wrapped_function_still_ends_the_batch(clock, jitter):
    async def job(item):
        calls.append(item)
        await anyio.sleep(0.01)
        raise ConnectionError

    calls, limit = [], Limiter(breaker=Breaker(ConnectionError))
    outcomes = await map_settled(limit(job, retry=RETRY), range(3000))
    assert {type(each.error) for each in outcomes} == {Rejected, ConnectionError}
    assert 300 < now() < 305 and len(calls) < 100


async def test_good_items_that_failed_in_an_outage_are_found_among_the_bad(clock, jitter):
    async def job(item):
        await anyio.sleep(0.1)
        if item < 100 or item >= 150 or now() < 5:
            raise ConnectionError

    limit = Limiter(250, breaker=Breaker(ConnectionError))
    outcomes = await map_settled(job, range(250), limiter=limit, retry=RETRY)
    assert [n for n, each in enumerate(outcomes) if isinstance(each, Value)] == [*range(100, 150)]


@pytest.mark.parametrize("backoff", [0.1, 0, lambda attempt, error: 0.1])
def test_bad_items_do_not_hammer_a_server_whose_replies_are_slow(backoff):
    bad, retry = range(20, 200, 40), Retry(3, backoff=backoff)
    endings = [play(seed, latency=30, items=200, bad=bad, retry=retry) for seed in SEEDS]
    most = [max(map(each.calls.count, bad)) for each in endings]
    assert median(most) <= 20  # the last two are the probes for a minute


def test_a_good_item_at_the_end_is_not_taken_for_bad_because_others_were():
    """The quota is one short. Only an item that had failed by chance before then may be lost."""
    for seed in range(SEEDS.start, SEEDS.stop):
        options = {"items": 40, "chance": 0.02, "bad": scattered(seed, 0.1, 40)}
        play(seed, "quota for each minute", 35 / 60, 0.058, **options)


async def test_jobs_may_reach_the_limiter_out_of_order(clock, jitter):
    async def job(item):
        await anyio.sleep(item * 7 % 11 / 5)
        await limit.run(call, item, retry=RETRY)

    async def call(item):
        await anyio.sleep(0.01)
        if 50 <= item < 150:
            raise ConnectionError

    limit = Limiter(breaker=Breaker(ConnectionError))
    outcomes = await map_settled(job, range(400))
    assert [n for n, each in enumerate(outcomes) if not isinstance(each, Value)] == [
        *range(50, 150)
    ]


@pytest.mark.parametrize("way", ["map", "call"])
async def test_one_maps_bad_items_do_not_take_every_probe(clock, jitter, way):
    async def job(item):
        await anyio.sleep(0.1)
        if item >= 500:
            raise ConnectionError

    limit = Limiter(8, breaker=Breaker(ConnectionError))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: map_settled(job, range(600), limiter=limit, retry=RETRY))
        await anyio.sleep(30)
        await (limit.run(job, 0) if way == "call" else map_concurrent(job, [0, 1], limiter=limit))
        assert now() < 60
        tasks.cancel_scope.cancel()
