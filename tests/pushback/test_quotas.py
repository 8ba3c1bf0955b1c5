"""An `Adaptive` paces by the quotas that replies advertise."""

import json
import math
import random
import time

import anyio
import httpx
import pytest
from loopback import serve
from loops import now
from vendor_server import (
    WAYS,
    Anthropic,
    Azure,
    GitHub,
    HuggingFace,
    OpenAI,
    play,
    prompts,
    send_all,
)

import runpool
from runpool import Adaptive, Limiter, check_response
from runpool._base.replies.headers import Headers, Quota
from runpool._pushback.adaptive.quota import MOST_QUOTAS, MOST_UNANSWERED, Quotas, is_usable
from runpool._pushback.adaptive.tuner import Tuner
from runpool._run.job import running
from runpool.httpx import AsyncTransport

QUOTAS = [
    (OpenAI, "requests", 60),
    (OpenAI, "tokens", 40_000),
    (Anthropic, "requests", 60),
    (Anthropic, "tokens", 40_000),
    (Azure, "requests", 180),
    (Azure, "tokens", 50_000),
    (GitHub, "requests", 60),
    (HuggingFace, "requests", 60),
]


def window(remaining, reset):
    return {"x-ratelimit-remaining": str(remaining), "x-ratelimit-reset": str(reset)}


def reply(headers, host="a.invalid", status=200):
    return httpx.Response(status, headers=headers, request=httpx.Request("GET", f"http://{host}"))


async def starts(respond, items=30, **options):
    async def job(item):
        began = now()
        await anyio.sleep(0.1)
        check_response(respond(item))
        return began

    options = {"concurrency": Adaptive(max=4)} | options
    return [each.unwrap() for each in await runpool.map_settled(job, range(items), **options)]


@pytest.mark.parametrize("row", range(len(QUOTAS)))
def test_each_vendors_quota_is_used_and_hardly_overrun(row):
    kind, unit, size = QUOTAS[row]
    vendor = kind(**{unit: size}, seed=row)
    assert play(vendor, [prompts(row, 250)], WAYS[row % 3])[1] == 0
    assert vendor.used(unit) > 0.94 and vendor.refused() < 0.01


@pytest.mark.parametrize("kind", [OpenAI, HuggingFace])
def test_two_clients_share_a_quota(kind):
    vendor = kind(100)
    assert play(vendor, [prompts(1, 150), prompts(2, 150)])[1] == 0
    assert vendor.used("requests") > 0.94 and vendor.refused() < 0.03


@pytest.mark.parametrize("way", WAYS)
async def test_a_spent_window_is_waited_out_and_explained(clock, way, caplog):
    vendor = GitHub(20)
    assert not await send_all(vendor.handle, [1] * 30, way)
    assert not vendor.refused() and vendor.log[19][0] - vendor.log[0][0] < 3
    assert "the quota that it advertises is spent" in caplog.text


@pytest.mark.parametrize("per_key", [False, True])
async def test_one_hosts_spent_quota_holds_up_no_other(clock, per_key):
    def handle(request):
        return reply(window(0, 100) if request.url.host == "a.invalid" else {})

    limiter = Limiter(8, per_key=Adaptive()) if per_key else Limiter(Adaptive())
    transport = AsyncTransport(limiter, httpx.MockTransport(handle))
    async with httpx.AsyncClient(transport=transport) as client, anyio.create_task_group() as tasks:
        await client.get("http://a.invalid")
        for _ in range(3):  # the key was idle in between, and is remembered
            tasks.start_soon(client.get, "http://a.invalid")
        for _ in range(20):
            await client.get("http://b.invalid")
        assert now() == 0
    assert now() >= 100


async def test_jobs_with_no_key_are_paced_only_while_there_is_one_origin(clock):
    def respond(item):
        return reply(window(0, 100) if item % 2 else {}, f"{item % 2}.invalid")

    assert max(await starts(respond)) < 5


async def test_a_map_that_reuses_its_slots_obeys_a_quota_that_appears(clock):
    began = await starts(lambda item: reply(window(0, 100) if item == 50 else {}), 60)
    assert began[50] < 5 and began[54] >= 100


async def test_an_adaptive_with_an_on_reads_no_quota(clock):
    assert max(await starts(lambda _: reply(window(0, 100)), concurrency=Adaptive(on=KeyError))) < 5


@pytest.mark.parametrize(
    "headers",
    [
        window(-1, 100),
        window("nan", 100),
        window(0, "soon"),
        window(0, -5),
        {"x-ratelimit-remaining": "0"},
        window(0, 100) | {"x-ratelimit-limit": "0"},
        window(2, 100) | {"x-ratelimit-limit": "1"},
        {"x-ratelimit-remaining-tokens": "-1", "x-ratelimit-reset-tokens": "0"},
    ],
)
async def test_nonsense_changes_nothing(clock, headers):
    assert max(await starts(lambda _: reply(headers))) < 2


@pytest.mark.parametrize("reset", ["86400", "1e300"])
async def test_no_header_holds_jobs_for_over_an_hour(clock, reset):
    began = await starts(lambda item: reply(window(0, reset) if item == 0 else {}))
    assert began[4] == pytest.approx(3600, abs=1) and max(began) < 3665  # then it is forgotten


@pytest.mark.parametrize("key", [None, "a"])
async def test_a_number_in_place_of_the_adaptive_ends_the_pacing(clock, key):
    options = {"limiter": Limiter(Adaptive()), "key": key, "concurrency": 4}
    await starts(lambda _: reply(window(0, 100)), 1, **options)
    options["limiter"].concurrency = 4
    assert max(await starts(lambda _: reply({}), **options)) < 5


async def test_the_quota_of_jobs_with_no_key_holds_up_no_other_host(clock):
    options = {"limiter": Limiter(Adaptive()), "concurrency": 4}
    await starts(lambda _: reply(window(0, 100)), 1, **options)
    assert max(await starts(lambda _: reply({}, "b.invalid"), key="b.invalid:80", **options)) < 5


@pytest.mark.parametrize("is_sent", [False, True])
async def test_a_start_that_is_taken_back_costs_nothing_but_a_bad_item_does(clock, is_sent):
    async def second():
        job = running.get()[0]
        if is_sent:
            check_response(reply({}, status=404))
        job.scheduler.listener.taken_back(job, now())

    async def first():
        check_response(reply(window(1, 100)))

    limiter = Limiter(Adaptive())
    await limiter.run(first)
    await runpool.map_settled(lambda _: second(), [0], limiter=limiter)
    await limiter.run(anyio.sleep, 0)
    assert now() == (100 if is_sent else 0)


def test_a_start_that_is_taken_back_frees_the_throttles_pace():
    tuner = Tuner(1, 10)
    tuner.succeeded(tuner.started(0, 1), 0, 1)
    tuner.refused(tuner.started(1, 1), 2, 1, False)
    call = tuner.started(50, 1)
    assert tuner.next_start > 50
    tuner.taken_back(call)
    assert tuner.next_start <= 50


def test_memory_and_waits_are_bounded_whatever_is_sent():
    rng, quotas, figures = random.Random(0), Quotas(), [0, 1e-300, 0.5, 1, 7, 1e14, 1e308, None]
    for call in range(1, 8000):
        quotas.started(call, call)
        kind = str(rng.randrange(12)), rng.choice(["requests", "tokens"]), rng.random() < 0.5
        if is_usable(quota := Quota(*kind, *rng.choices(figures, k=3))):
            quotas.heard(call, [quota], call, lambda call=call: {call: call})
        assert quotas.next_start <= call + 3600 and len(quotas._gauges) <= MOST_QUOTAS
        assert not any(math.isnan(each.next_start()) for each in quotas._gauges.values())
    for call in range(8000, 8001 + MOST_UNANSWERED):
        quotas.started(call, 8000)
    assert not quotas


def test_a_bare_number_marks_azures_window():
    for kind, is_bucket in [(OpenAI, True), (Azure, False)]:
        headers = Headers(kind().answer(time.time()).headers)
        assert [each.is_bucket for each in headers.quotas()] == [is_bucket] * 2


def test_the_stand_in_serves_real_http():
    body = json.dumps({"messages": [{"content": "word" * 50}]})
    with serve(OpenAI(tokens=60, speed=100).respond) as server:
        replies = [httpx.post(server.url, content=body, trust_env=False) for _ in range(2)]
    assert [each.status_code for each in replies] == [200, 429]
