"""Failures that come whatever the load must not pass for overload, nor hide it."""

import random

import anyio
import httpx
import pytest
from loops import now, run
from outcome import Value

from runpool import Adaptive, Limiter, Retry, map_settled
from runpool.httpx import AsyncTransport

DOWN, ITEMS = ConnectionError, range(1500)
RETRY = Retry(3, jitter=False)


def batch(seed, *, bad=(), chance=0, quota=1e9, retry=RETRY):
    """Return how long it took, and the good items that failed. A call takes about 0.3 s."""

    async def call(item):
        nonlocal empty_at
        after = max(empty_at, now() - 1 - 1 / quota) + 1 / quota
        if item in bad or rng.random() < chance or after > now():
            await anyio.sleep(0.02)
            raise DOWN
        empty_at = after
        await anyio.sleep(rng.uniform(0.15, 0.45))

    async def main():
        outcomes = await map_settled(call, ITEMS, concurrency=Adaptive(on=DOWN), retry=retry)
        return now(), {n for n in ITEMS if not isinstance(outcomes[n], Value)} - set(bad)

    rng, empty_at = random.Random(seed), -99
    return run("asyncio", main)


def scattered(seed, share):
    return set(random.Random(seed).sample(ITEMS, int(share * len(ITEMS))))


@pytest.mark.parametrize("seed", range(3))
class TestNoCollapse:
    """At one call at a time these would take 450 s, and at the slowest pace a day."""

    @pytest.mark.parametrize("share", [0.15, 0.3])
    @pytest.mark.parametrize("retry", [RETRY, None])
    def test_scattered_bad_items(self, seed, share, retry):
        seconds, lost = batch(seed, bad=scattered(seed, share), retry=retry)
        assert seconds < 150 and not lost

    @pytest.mark.parametrize("length", [150, 600])
    def test_a_run_of_bad_items(self, seed, length):
        seconds, lost = batch(seed, bad=range(300, 300 + length))
        assert seconds < 150 and not lost

    def test_a_server_that_fails_at_random(self, seed):
        assert batch(seed, chance=0.3)[0] < 150

    def test_bad_items_under_a_quota(self, seed):
        seconds, lost = batch(seed, bad=scattered(seed, 0.1), quota=20)
        assert seconds < 2.5 * 1350 / 20 and not lost


@pytest.mark.parametrize("seed", range(3))
def test_items_that_a_slow_quota_keeps_refusing_are_not_taken_for_bad(seed):
    seconds, lost = batch(seed, quota=0.3)
    assert seconds < 1.2 * 1500 / 0.3 and not lost


@pytest.mark.parametrize("length", [40, 300])
async def test_a_transport_gets_past_a_run_that_is_shorter_than_the_maps_concurrency(clock, length):
    async def server(request):
        await anyio.sleep(0.1)
        return httpx.Response(expected[int(request.url.path[1:])])

    expected = [502 if 100 <= n < 100 + length else 200 for n in ITEMS]
    limit = Limiter(200, per_key=Adaptive())
    transport = AsyncTransport(limit, httpx.MockTransport(server), RETRY)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        outcomes = await map_settled(client.get, map(str, ITEMS), concurrency=1000)
    assert [each.unwrap().status_code for each in outcomes] == expected and now() < 150
