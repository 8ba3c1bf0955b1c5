"""Failures that come whatever the load must not pass for overload, nor hide it."""

import anyio
import httpx
import pytest
from loops import now
from outcome import Value
from simulated_batches import RETRY, play_batch, scattered

from runpool import Adaptive, Breaker, Limiter, Queue, Rejected, Retry, map_concurrent, map_settled
from runpool.httpx import AsyncTransport

pytestmark = pytest.mark.turns("seed")


@pytest.mark.parametrize("seed", range(3))
class TestNoCollapse:
    """At one call at a time these would take 450 s, and at the slowest pace a day."""

    @pytest.mark.parametrize("share", [0.15, 0.3])
    @pytest.mark.parametrize("retry", [RETRY, None])
    def test_scattered_bad_items(self, seed, share, retry):
        ending = play_batch(seed, bad=scattered(seed, share, 1490), retry=retry)
        assert ending.seconds < 150 and not ending.lost

    @pytest.mark.parametrize("length", [150, 600])
    def test_a_run_of_bad_items(self, seed, length):
        ending = play_batch(seed, bad=range(300, 300 + length))
        assert ending.seconds < 100 + length / 3 and not ending.lost

    def test_a_run_of_bad_items_with_no_retry(self, seed):
        ending = play_batch(seed, bad=range(300, 450), retry=None)
        assert ending.seconds < 150 and not ending.lost

    def test_a_server_that_fails_at_random(self, seed):
        ending = play_batch(seed, chance=0.3)
        assert ending.seconds < 150 and not ending.lost

    def test_bad_items_under_a_quota(self, seed):
        ending = play_batch(seed, "quota", 20, bad=scattered(seed, 0.1, 1490))
        assert ending.seconds < 6 * 1350 / 20 and not ending.lost


@pytest.mark.parametrize("seed", range(3))
def test_items_that_a_slow_quota_keeps_refusing_are_not_taken_for_bad(seed):
    ending = play_batch(seed, "quota", 0.3, items=500)
    assert ending.seconds < 1.2 * 500 / 0.3 and not ending.lost


def test_a_job_that_comes_back_in_step_with_a_quota_is_not_refused_every_time():
    options = {"items": 200, "retry": Retry(3, jitter=False)}
    for seed in range(0, 20, 4):
        assert not play_batch(seed, "quota", 0.05 + seed / 100, 1, **options).lost


def test_a_bad_item_that_is_all_that_fails_gets_just_its_attempts():
    assert play_batch(0, bad={700}).calls.count(700) == 3


def test_bad_items_on_a_limited_server_get_few_more():
    calls = play_batch(0, "quota", 20, bad=range(100, 1500, 100)).calls
    assert all(3 <= calls.count(item) <= 15 for item in range(100, 1500, 100))


@pytest.mark.parametrize(
    ("length", "concurrency", "seconds"),
    [(150, 1000, 150), (40, None, 400), (150, None, 400), (40, 2, 500)],
)
@pytest.mark.parametrize("options", [{"per_key": Adaptive()}, {"breaker": Breaker(())}])
async def test_a_transport_gets_past_a_run_of_bad_urls(
    clock, length, concurrency, seconds, options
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
async def test_so_does_a_wrapped_function(clock, way):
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


@pytest.mark.parametrize("seed", range(4))
async def test_a_run_of_bad_items_after_an_outage_is_not_taken_for_a_slow_quota(clock, seed):
    async def job(item):
        if 1.5 <= now() < 30 or 40 + seed * 20 <= item < 300:
            await anyio.sleep(0.01)
            raise ConnectionError
        await anyio.sleep(0.2 + item * 7 % 11 / 25)
        served.append(item)

    served, adaptive = [], Adaptive(max=32, on=ConnectionError)
    async with Queue(concurrency=adaptive, retry=RETRY, on_error=lambda *_: None) as queue:
        for item in range(800):
            queue.add(job, item)
    assert len(served) == 540 + seed * 20 and now() < 900  # not hours


@pytest.mark.parametrize("first", range(0, 20, 5))
async def test_probes_that_go_twice_are_not_all_from_one_run_of_bad_items(clock, first):
    async def job(item):
        await anyio.sleep(0.01)
        if now() < 240 or item in bad:
            raise ConnectionError

    bad, limit = range(first, first + 10), Limiter(2, breaker=Breaker(ConnectionError))
    outcomes = await map_settled(job, range(30), limiter=limit, retry=RETRY)
    assert sum(isinstance(each, Value) for each in outcomes) == 20


async def test_the_next_jobs_are_not_all_refused_for_one_bad_item_among_them(clock):
    async def job(item):
        await anyio.sleep(0.1)
        if item in bad:
            raise ConnectionError

    bad, limit = [*range(100, 132), 162, 163], Limiter(breaker=Breaker(ConnectionError))
    outcomes = await map_settled(limit(job, retry=RETRY), range(400))
    assert [n for n, each in enumerate(outcomes) if not isinstance(each, Value)] == bad


async def test_a_dead_server_behind_a_wrapped_function_still_ends_the_batch(clock):
    async def job(item):
        calls.append(item)
        await anyio.sleep(0.01)
        raise ConnectionError

    calls, limit = [], Limiter(breaker=Breaker(ConnectionError))
    outcomes = await map_settled(limit(job, retry=RETRY), range(3000))
    assert {type(each.error) for each in outcomes} == {Rejected, ConnectionError}
    assert 300 < now() < 305 and len(calls) < 100


async def test_good_items_that_failed_in_an_outage_are_found_among_the_bad(clock):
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
    calls = play_batch(0, latency=30, items=200, bad=bad, retry=retry).calls
    assert max(map(calls.count, bad)) <= 20  # the last two are the probes for a minute


def test_a_good_item_at_the_end_is_not_taken_for_bad_because_others_were():
    options = {"items": 40, "chance": 0.02, "bad": scattered(85, 0.1, 40)}
    assert not play_batch(85, "quota for each minute", 35 / 60, 0.058, **options).lost


async def test_jobs_may_reach_the_limiter_out_of_order(clock):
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
async def test_one_maps_bad_items_do_not_take_every_probe(clock, way):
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
