"""What `Retry()`, `Adaptive()` and `Breaker()` do about HTTP errors, on a virtual clock."""

import json
import random

import anyio
import httpx
import pytest
from loops import now
from outcome import Value

from runpool import Adaptive, Breaker, Limiter, Rejected, Retry, check_response, map_settled
from runpool.httpx import AsyncTransport

NO_CREDIT = json.dumps({"error": {"message": "Add credit.", "code": "insufficient_quota"}})
TOO_LARGE = json.dumps({"error": {"message": "Request too large", "code": "rate_limit_exceeded"}})
WAYS = ["adaptive", "breaker", "transport"]


class Api:
    """`trouble(item)` gives a status, headers and a body, or nothing for a success."""

    def __init__(self, trouble):
        self.trouble, self.calls, self.random = trouble, [], random.Random(0)

    async def __call__(self, request):
        self.calls.append((now(), item := int(request.url.path[1:])))
        status, headers, body = self.trouble(item) or (200, {}, "")
        await anyio.sleep(self.random.uniform(0.4, 0.6) if status == 200 else 0.01)
        return httpx.Response(status, headers=headers, text=body)

    def times(self, item):
        return [when for when, each in self.calls if each == item]

    async def errors(self, way, items, **options):
        async def job(item):
            check_response(await client.get(f"http://api.invalid/{item}"))

        transport, options = httpx.MockTransport(self), {"retry": Retry()} | options
        if way == "transport":
            transport = AsyncTransport(Limiter(Adaptive()), transport, options.pop("retry"))
        elif way == "adaptive":
            options["concurrency"] = Adaptive()
        elif way == "breaker":
            options["limiter"] = Limiter(16, breaker=Breaker())
        async with httpx.AsyncClient(transport=transport) as client:
            outcomes = await map_settled(job, range(items), **options)
        return {n: each.error for n, each in enumerate(outcomes) if not isinstance(each, Value)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("status", [429, 500, 503, 529])
async def test_an_outage_loses_nothing(clock, way, status):
    api = Api(lambda _: 2 < now() < 42 and (status, {}, ""))
    assert not await api.errors(way, 200) and now() < 80 and len(api.calls) < 400


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reply", [(400, {}, ""), (429, {}, TOO_LARGE)])
async def test_a_bad_item_is_sent_once_and_holds_up_nobody(clock, way, reply):
    await Api(lambda _: None).errors(way, 500)
    clean, api = now(), Api(lambda item: item % 100 == 99 and reply)
    errors = await api.errors(way, 500)
    assert {type(each) for each in errors.values()} == {httpx.HTTPStatusError}
    assert len(errors) == 5 and len(api.calls) == 500 and now() - clean < 1.2 * clean


@pytest.mark.parametrize("way", WAYS)
async def test_no_credit_ends_the_batch_at_once(clock, way):
    errors = await (api := Api(lambda _: (429, {}, NO_CREDIT))).errors(way, 2000)
    rejected = [each for each in errors.values() if isinstance(each, Rejected)]
    assert len(errors) == 2000 == len(rejected) + len(api.calls) and len(api.calls) < 40
    assert now() < 2 and "429" in str(rejected[-1])
    assert way != "transport" or "Add credit." in str(rejected[-1])


async def test_a_limiter_works_again_once_someone_has_paid(clock):
    api, limit = Api(lambda _: now() < 30 and (402, {}, "")), Limiter(4, breaker=Breaker())
    assert len(await api.errors(None, 50, limiter=limit)) == 50
    await anyio.sleep(61)
    assert not await api.errors(None, 50, limiter=limit)


@pytest.mark.parametrize("way", WAYS)
async def test_a_spent_window_is_waited_out(clock, way):
    def spent(item):
        headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": f"{2000 - now():.0f}"}
        return item >= 100 and now() < 1999 and (403, headers, "")

    assert not await (api := Api(spent)).errors(way, 800)
    assert len(api.calls) < 800 + 200 and now() < 2200  # each call in flight may let ten more go


@pytest.mark.parametrize("key", [None, "host"])
async def test_a_refusal_pauses_its_key_or_else_only_its_job(clock, key):
    api = Api(lambda item: item == 20 and now() < 25 and (429, {"Retry-After": "30"}, ""))
    assert not await api.errors("breaker", 100, key=key)
    assert api.times(20)[1] >= 30 and (api.times(99)[0] > 30) == (key is not None)


@pytest.mark.parametrize("key", [None, "host"])
@pytest.mark.parametrize("wait", ["7200", "1e300"])
async def test_one_long_ban_stops_a_key_but_not_a_map_that_has_none(clock, key, wait):
    api = Api(lambda item: item == 20 and (429, {"Retry-After": wait}, ""))
    errors = await api.errors("breaker", 100, key=key)
    assert (len(errors) > 50 if key else list(errors) == [20]) and now() < 10


async def test_a_ban_on_everyone_stops_a_map_that_has_no_key(clock):
    api = Api(lambda _: (429, {"Retry-After": "7200"}, ""))
    assert len(await api.errors("breaker", 1000)) == 1000 and len(api.calls) < 40 and now() < 2


@pytest.mark.parametrize(("wait", "times"), [("20", [0, 20, 40]), ("61", [0])])
async def test_a_retry_alone_takes_a_named_wait_for_its_back_off(clock, wait, times):
    api = Api(lambda item: item == 0 and (429, {"Retry-After": wait}, ""))
    assert list(await api.errors(None, 100)) == [0]
    assert api.times(0) == pytest.approx(times, abs=0.1) and api.times(99)[0] < 3


async def test_with_an_on_they_do_just_what_it_says(clock):
    api = Api(lambda _: (429, {"Retry-After": "20"}, ""))
    options = {"limiter": Limiter(16, breaker=Breaker(KeyError)), "retry": Retry(on=Exception)}
    assert len(await api.errors(None, 30, **options)) == 30 and len(api.calls) == 90 and now() < 1


async def test_a_reply_that_is_the_items_fault_shows_that_the_server_is_back(clock):
    api = Api(lambda _: (503 if now() < 20 else 404, {}, ""))
    errors = await api.errors("breaker", 100)
    assert {each.response.status_code for each in errors.values()} == {404} and now() < 30
