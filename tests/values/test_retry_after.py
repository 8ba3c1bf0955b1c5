"""A refusal means that the item is fine, and what services send to say how long to wait."""

import time
from datetime import UTC, datetime

import anyio
import httpx
import pytest
from helpers import Probe, background
from loops import now

from runpool import Limiter, Retry, RetryAfter, current_job, for_each, map_settled

NOW = datetime(2030, 5, 1, 12, tzinfo=UTC).timestamp()
DATE, LATER = "Wed, 01 May 2030 12:00:00 GMT", "Wed, 01 May 2030 12:01:30 GMT"


@pytest.fixture
def frozen(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[("6m0s", 360), ("250ms", 0.25), ("1h2m3.5s", 3723.5), (b" 20S ", 20), ("0s", 0)],
        *[(NOW + 90, 90), (str(int(NOW + 90)), 90), ((NOW + 90) * 1000, 90), (NOW - 5, 0)],
        *[(datetime.fromtimestamp(NOW + 90, UTC), 90), (datetime.fromtimestamp(NOW + 90), 90)],
        *[(LATER, 90), ("Wednesday, 01-May-30 12:01:30 GMT", 90), ("2030-05-01T12:01:30Z", 90)],
        *[("120, 120", 120), ("5,120", 120), (f"{DATE}, {LATER}", 90), (f"{LATER}, 7", 90)],
        *[("soon", 1), ("", 1), (",", 1), ("-5s", 1), ("5 lightyears", 1)],
    ],
)
def test_what_it_reads(frozen, value, seconds):
    assert RetryAfter(value).seconds == pytest.approx(seconds)


@pytest.mark.parametrize("kind", [dict, httpx.Headers])
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "9", "retry-after-ms": "1500"}, 1.5),
        ({"RETRY-AFTER": "9", "RateLimit-Reset": "5"}, 9),
        ({b"ratelimit-reset": b"5", b"X-RateLimit-Reset": b"7"}, 5),
        ({"x-ratelimit-reset": str(NOW + 7)}, 7),
        ({"retry-after-ms": "?", "Retry-After": "", "X-RateLimit-Reset": "6m0s"}, 360),
        ({"retry-after-ms": "250, 250"}, 0.25),
        ({"Retry-After": LATER}, 90),
        ({"Retry-After": LATER, "Date": "Wed, 01 May 2030 12:01:00 GMT"}, 30),
        ({"X-RateLimit-Reset": str(NOW + 7), "date": "Wed, 01 May 2030 11:59:00 GMT"}, 67),
        ({"Retry-After": LATER, "Date": "today"}, 90),
        ({"Retry-After": "0"}, 0),
        ({}, 1),
    ],
)
def test_headers(frozen, kind, headers, seconds):
    assert RetryAfter.from_headers(kind(headers)).seconds == pytest.approx(seconds)


def test_a_response_is_not_its_headers():
    with pytest.raises(TypeError, match=r"pass response\.headers"):
        RetryAfter.from_headers(httpx.Response(429))


@pytest.mark.parametrize("latency", [0.1, 5])
@pytest.mark.parametrize("key", [None, "k"])
async def test_a_healthy_server_that_rations_loses_no_item(clock, latency, key):
    async def call(item):
        if sum(start > now() - 1 for start in accepted) >= 3:
            await anyio.sleep(0.01)
            raise RetryAfter(1)
        accepted.append(now())
        await anyio.sleep(latency)

    accepted = []
    await for_each(call, range(90), retry=Retry(3), key=key)
    assert len(accepted) == 90 and now() < 42


async def test_a_server_that_refuses_everyone_is_waited_for_and_then_ends_the_jobs(clock):
    async def call(item):
        calls.append(item)
        await anyio.sleep(0.01 * (item % 3))
        raise RetryAfter(1)

    calls = []
    outcomes = await map_settled(call, range(20), retry=Retry(3))
    assert {type(each.error) for each in outcomes} == {RetryAfter}
    assert 300 < now() < 305 and len(calls) < 110


@pytest.mark.parametrize(("others_key", "lasts"), [("k", 3600), ("another", 120)])
async def test_refusals_keep_a_job_alive_for_an_hour_and_only_its_keys_successes_count(
    clock, others_key, lasts
):
    async def refused():
        await anyio.sleep(10)
        raise RetryAfter(60)

    async def others():
        while True:
            await limit.run(anyio.sleep, 7, key=others_key)

    limit = Limiter()
    async with background() as tasks:
        await tasks.start("others", others)
        with pytest.raises(RetryAfter):
            await limit.run(refused, key="k", retry=Retry(3))
        tasks.group.cancel_scope.cancel()
    assert lasts <= now() <= lasts + 200


async def test_a_refused_job_keeps_its_place(clock):
    async def job(item):
        await probe(item)
        if item == 0 and current_job().attempt == 1:
            raise RetryAfter(5)

    probe = Probe()
    await for_each(job, range(3), limiter=Limiter(1), concurrency=3, retry=Retry())
    assert probe.items == [0, 0, 1, 2]


async def test_a_pause_of_nothing_still_backs_off(clock):
    async def job(_):
        await probe()
        raise RetryAfter(0)

    probe = Probe(0)
    await map_settled(job, [0], retry=Retry(3, backoff=1, jitter=False))
    assert probe.times == [0, 1, 3, 7, 15, 31, 63] and now() == 71
