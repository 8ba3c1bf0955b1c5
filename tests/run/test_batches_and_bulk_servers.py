"""`batched` against servers that fail a whole call for one item, or turn some items away."""

import math
from collections import Counter

import anyio
import httpx
import pydantic
import pytest
from batch_calls import Calls, gather, status
from helpers import background, idle
from loops import now

from runpool import (
    Adaptive,
    Breaker,
    Checkpoint,
    Limiter,
    Retry,
    RetryAfter,
    batched,
    map_concurrent,
    map_settled,
)
from runpool.httpx import AsyncTransport

LIMITS = {
    "a number": lambda: {"concurrency": 4},
    "an Adaptive": lambda: {"concurrency": Adaptive()},
    "a Breaker": lambda: {"limiter": Limiter(4, breaker=Breaker())},
}


def failed(outcomes):
    return [index for index, each in enumerate(outcomes) if hasattr(each, "error")]


def server(error_for, sizes):
    async def call(items):
        sizes.append(len(items))
        await anyio.sleep(0.1)
        if (error := error_for(items)) is not None:
            raise error
        return items

    return call


# A whole call fails


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("split", [True, httpx.HTTPStatusError, lambda error: True])
@pytest.mark.parametrize("bad", [[40, 130, 300], list(range(7, 320, 32))], ids=["3", "each batch"])
async def test_a_500_for_one_item_loses_no_other(clock, limit, split, bad):
    call = server(lambda items: status(500) if set(bad) & set(items) else None, [])
    one = batched(call, 32, split=split, retry=Retry(), **LIMITS[limit]())
    assert failed(await map_settled(one, range(320))) == bad


@pytest.mark.parametrize("error", [status(503), status(401), TimeoutError(), ConnectionError()])
async def test_a_predicate_is_obeyed(clock, error):
    call = server(lambda items: error if 2 in items else None, [])
    assert failed(await map_settled(batched(call, 8, split=lambda _: True), range(8))) == [2]


@pytest.mark.parametrize("code", [429, 502, 503, 504, 529])
async def test_a_type_does_not_split_what_no_item_has_caused(clock, code):
    sizes = []
    call = server(lambda _: status(code) if now() < 5 else None, sizes)
    one = batched(call, 32, split=httpx.HTTPStatusError, concurrency=Adaptive(), retry=Retry())
    assert await map_concurrent(one, range(320)) == list(range(320))
    assert set(sizes) == {32}


@pytest.mark.parametrize("limit", ["an Adaptive", "a Breaker"])
@pytest.mark.parametrize("begins", [0, 0.25])
async def test_a_minute_of_500s_for_everyone_loses_nothing(clock, limit, begins):
    sizes = []
    call = server(lambda _: status(500) if begins < now() < begins + 60 else None, sizes)
    one = batched(call, 32, split=True, retry=Retry(), **LIMITS[limit]())
    assert await map_concurrent(one, range(3200)) == list(range(3200))
    assert len(sizes) < 250  # 100 would do without the outage


async def test_a_good_item_that_is_cancelled_during_a_split_has_not_failed(clock, tmp_path):
    async def call(items):
        with anyio.CancelScope(shield=True):  # as a thread's call would be
            await anyio.sleep(1)
        if 3 in items:
            raise ValueError("a bad item")

    checkpoint = Checkpoint(tmp_path / "split.db")
    with anyio.move_on_after(0.5) as scope:
        await map_settled(batched(call, 4, split=True), range(4), checkpoint=checkpoint)
    assert scope.cancelled_caught
    assert list(checkpoint.failures()) == []


# Some items are turned away


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("error", [OSError, lambda: status(429), lambda: RetryAfter(2)])
async def test_only_the_items_that_were_turned_away_go_again(clock, limit, error):
    calls = Calls(busy={1: 1, 6: 2}, error=error)
    one = batched(calls, 4, retry=Retry(), **LIMITS[limit]())
    assert await map_concurrent(one, range(8)) == [-item for item in range(8)]
    assert Counter(calls.items) == Counter([*range(8), 1, 6, 6])


@pytest.mark.parametrize("others", [0, 3])
async def test_an_item_has_the_attempts_that_retry_allows(clock, others):
    calls = Calls(seconds=0, busy={0: math.inf})
    one = batched(calls, others + 1, wait=0, retry=Retry(3, backoff=10, jitter=False))
    outcomes = await gather(one, range(others + 1))
    assert (type(outcomes[0]), outcomes[1:]) == (OSError, [-1, -2, -3][:others])
    assert calls.times == pytest.approx([0, 10, 30], abs=0.01)


@pytest.mark.parametrize("retry", [None, Retry(on=KeyError)])
async def test_an_error_that_retry_does_not_match_is_final(clock, retry):
    calls = Calls(busy={1: 1})
    assert failed(await map_settled(batched(calls, 4, retry=retry), range(4))) == [1]
    assert calls.sizes == [4]


async def test_a_retry_after_among_the_results_pauses_the_next_call(clock):
    calls = Calls(busy={1: 1}, error=lambda: RetryAfter(20))
    await map_concurrent(batched(calls, 4, concurrency=1, retry=Retry()), range(8))
    assert calls.times[1] >= 21


async def test_a_call_whose_items_are_all_turned_away_is_an_outage(clock):
    async def call(items):
        await anyio.sleep(1)
        return [status(503) if 3 < now() < 100 else item for item in items]

    one = batched(call, 10, concurrency=Adaptive(max=4), retry=Retry())
    assert await map_concurrent(one, range(1000)) == list(range(1000))


async def test_a_reply_with_as_many_fields_as_items_is_no_list_of_results(clock):
    class Reply(pydantic.BaseModel):
        data: list = []
        model: str = ""

    async def call(items):
        return Reply()

    with pytest.raises(TypeError, match=r"must return a list .* but it returned Reply"):
        await map_concurrent(batched(call, 2), range(2))


# Large batches


async def test_a_list_goes_out_in_full_calls_with_a_checkpoint(real_clock, tmp_path):
    calls = Calls(seconds=0)
    await map_concurrent(batched(calls, 2048), range(10_240), checkpoint=tmp_path / "full.db")
    assert calls.sizes == [2048] * 5


async def test_a_slow_input_still_goes_out_on_the_timer(clock):
    async def trickle():
        for item in range(3):
            yield item
            await anyio.sleep(10)

    calls = Calls()
    await map_concurrent(batched(calls, 100, wait=1), trickle())
    assert calls.times == pytest.approx([1, 11, 21], abs=1.1)


@pytest.mark.parametrize(("size", "most"), [(2000, 10_000), (6000, 12_000)])
async def test_a_map_holds_a_bounded_number_of_items(clock, size, most):
    calls = Calls(seconds=100)
    with anyio.move_on_after(50):
        await map_concurrent(batched(calls, size), range(1_000_000))
    assert len(calls.items) == most


# Transports


async def test_a_cancelled_host_does_not_wait_for_a_request_that_is_unsent(clock):
    async def call(items):
        await client.post("http://127.0.0.1/", json=items)
        return items

    async def ask(item):
        try:
            await one(item)
        finally:
            left[item] = now()

    def handle(request):
        sent.append(request.content)
        return httpx.Response(200)

    limit, sent, left = Limiter(1), [], {}
    client = httpx.AsyncClient(transport=AsyncTransport(limit, httpx.MockTransport(handle)))
    one = batched(call, 2, timeout=5)
    limit.pause(100)
    async with client, background() as tasks:
        for item in range(2):
            await tasks.start(item, ask, item)
        await anyio.sleep(1)
        tasks.scopes[0].cancel()
    assert left == pytest.approx({0: 1, 1: 100}, abs=0.1)
    assert (sent, tasks.errors, idle(limit)) == ([b"[1]"], {}, True)
