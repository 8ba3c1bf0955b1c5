"""The outage rule in shapes of input that are easy to get wrong. The fuzzer draws many more."""

import random
from itertools import pairwise

import anyio
import httpx
import pytest
from helpers import background, echo
from loops import now
from test_rule import DOWN, RETRY, Server, breaker, failed

from runpool import (
    Adaptive,
    Checkpoint,
    Limiter,
    Rejected,
    Retry,
    batched,
    check_response,
    map_settled,
    stream_settled,
)
from runpool._pushback.outage import states, timing
from runpool.httpx import AsyncTransport

BOT_TOKEN = "123456:hunter-9f8c1d7e52b04a6c"
LIMITS = {"breaker": breaker, "adaptive": lambda: Limiter(Adaptive())}
either = pytest.mark.parametrize("limit", LIMITS)


@either
async def test_input_that_is_grouped_by_key(clock, limit):
    server = Server(lambda _: 0.25 < now() < 45.25 and DOWN())
    options = {"limiter": LIMITS[limit](), "retry": RETRY, "key": lambda item: item // 60}
    assert not failed(await map_settled(server, range(180), **options))


@either
@pytest.mark.parametrize("seed", range(6))
async def test_keys_with_a_few_items_each(clock, limit, seed):
    keys = random.Random(seed).choices("abcdef", k=30)
    server = Server(lambda _: 0.15 < now() < 120.15 and DOWN())
    options = {"limiter": LIMITS[limit](), "retry": RETRY, "key": keys.__getitem__}
    assert not failed(await map_settled(server, range(30), **options)) and now() < 160


async def test_a_key_that_is_back_later_than_the_others_has_its_wait_afresh(clock):
    server = Server(lambda item: 0.05 < now() < (125 if item == 2 else 100) and DOWN())
    await (limit := breaker()).run(server, 0, key=True)
    options = {"limiter": limit, "retry": RETRY, "key": lambda item: item == 2}
    assert not failed(await map_settled(server, range(12), **options))


async def test_a_key_is_not_given_up_on_while_its_probe_waits_behind_other_keys(clock):
    back = {0: 46, 1: 50, 2: 40}
    server = Server(lambda item: 1 < now() < back[item // 2000] and DOWN(), seconds=3)
    options = {"limiter": breaker(), "retry": RETRY, "key": lambda item: item // 2000}
    assert not failed(await map_settled(server, range(6000), **options))


async def test_a_dead_key_is_given_up_on_though_the_others_are_served_only_now_and_then(clock):
    async def now_and_then():
        while True:
            await limit.run(echo, key="alive")
            await anyio.sleep(25)

    limit = breaker()
    await limit.run(echo, key="dead")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(now_and_then)
        options = {"limiter": limit, "retry": RETRY, "key": "dead"}
        assert len(failed(await map_settled(Server(lambda _: DOWN()), range(2), **options))) == 2
        tasks.cancel_scope.cancel()
    assert 60 < now() < 130


@pytest.mark.parametrize(("others_first", "wait"), [(False, 30), (True, 150)])
async def test_a_dead_host_has_one_share_unless_it_is_the_very_last(clock, others_first, wait):
    server = Server(lambda item: item >= 50 and DOWN())
    items = range(55) if others_first else range(54, -1, -1)
    options = {"limiter": breaker(1), "retry": RETRY, "key": lambda item: item >= 50}
    assert len(failed(await map_settled(server, items, **options))) == 5
    assert wait < now() < wait + 8


@pytest.mark.parametrize("buffer", [1, 3])
async def test_keys_do_not_keep_their_jobs_from_a_limiter_that_is_probing(clock, buffer):
    async def dead(_):
        sent.append(now())
        raise ConnectionError

    sent, options = [], {"limiter": breaker(), "key": lambda item: item}
    await map_settled(dead, range(10), **options)
    items = range(10, 11 + buffer)
    async with stream_settled(dead, items, buffer=buffer, retry=RETRY, **options) as results:
        await anext(results)
    assert 300 <= now() < 325
    assert max(later - earlier for earlier, later in pairwise(sent)) < 10.1


@pytest.mark.parametrize("cap", [1, 8])
@pytest.mark.parametrize("key", [None, "k"])
async def test_suspects_do_not_take_all_the_probes_from_the_job_that_is_waited_for(clock, cap, key):
    async def job(item):
        await anyio.sleep(0.01)
        if item == "bad" or (item == "last" and now() < 20):
            raise ConnectionError

    items = (["bad"] * 9 + ["good"]) * 8 + ["last"]
    outcomes = await map_settled(job, items, limiter=breaker(cap), retry=Retry(2), key=key)
    assert {items[index] for index in failed(outcomes)} == {"bad"}


@either
async def test_each_item_of_a_batched_call_has_a_share(clock, limit):
    async def many(items):
        await server()

    server = Server(lambda _: now() < 120 and DOWN())
    fn = batched(many, 1000, limiter=LIMITS[limit](), retry=RETRY)
    assert not failed(await map_settled(fn, range(3000)))


async def test_a_run_with_no_network_makes_no_suspects(clock, tmp_path):
    server, kept = Server(lambda _: now() < 30 and DOWN()), Checkpoint(tmp_path / "db", version=1)
    assert len(failed(await map_settled(server, range(100), retry=RETRY, checkpoint=kept))) == 100
    options = {"limiter": breaker(), "retry": RETRY, "checkpoint": kept}
    assert not failed(await map_settled(server, range(100), **options))


@either
async def test_a_bad_last_item_costs_one_share_however_many_came_before(clock, limit):
    server = Server(lambda item: item % 10 == 9 and DOWN())
    outcomes = await map_settled(server, range(200), limiter=LIMITS[limit](), retry=RETRY)
    assert list(failed(outcomes)) == list(range(9, 200, 10)) and now() < server.served_at + 35


@pytest.mark.parametrize("key", [None, "k"])
async def test_an_hourly_quota_that_names_its_wait_is_used_as_a_fixed_limit_would(clock, key):
    def refusal(_):
        hour, request = now() // 3600, httpx.Request("GET", "http://127.0.0.1")
        used[hour] = used.get(hour, 0) + 1
        reply = httpx.Response(429, headers={"Retry-After": f"{3600 - now() % 3600}"})
        return used[hour] > 100 and httpx.HTTPStatusError("", request=request, response=reply)

    used, options = {}, {"concurrency": Adaptive(), "retry": RETRY, "key": key}
    assert not failed(await map_settled(Server(refusal, 1), range(300), **options))
    assert now() < 7210


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("retry", [None, RETRY], ids=["the job retries", "the transport too"])
async def test_a_few_prompts_that_are_always_refused(clock, shared, retry):
    async def respond(request):
        is_refused = request.url.path in ("/50", "/150", "/250")
        await anyio.sleep(0.01 if is_refused else 1)
        served_at.extend([] if is_refused else [now()])
        return httpx.Response(429 if is_refused else 200, text="not today")

    async def ask(item):
        check_response(await client.post(f"http://127.0.0.1/{item}"))

    limit, served_at = Limiter(Adaptive()), []
    transport = AsyncTransport(limit, httpx.MockTransport(respond), retry)
    async with httpx.AsyncClient(transport=transport) as client:
        options = {"limiter": limit if shared else None, "retry": RETRY}
        outcomes = await map_settled(ask, range(300), **options)
    assert failed(outcomes) == dict.fromkeys([50, 150, 250], httpx.HTTPStatusError)
    assert now() < 28 + 150


async def test_failing_fast_goes_on_probing_past_a_probe_that_hangs(clock):
    limit = breaker(failures=1, give_up=0)
    async with background() as tasks:
        await tasks.start("down", limit.run, Server(lambda _: DOWN()))
        await anyio.sleep(2)
        await tasks.start("hung", limit.run, anyio.sleep, 1000)
        await anyio.sleep(59)
        with pytest.raises(Rejected):
            await limit.run(echo)
        await anyio.sleep(2)
        await limit.run(echo)
        assert not limit.statistics().breaker_open


async def test_a_token_in_a_url_reaches_neither_the_log_nor_a_rejection(clock, caplog):
    async def send(item):
        check_response(await client.get(f"http://127.0.0.1/bot{BOT_TOKEN}/send"))

    transport = httpx.MockTransport(lambda _: httpx.Response(502))
    async with httpx.AsyncClient(transport=transport) as client:
        outcomes = await map_settled(send, range(200), limiter=Limiter(Adaptive()), retry=RETRY)
    rejected = next(each.error for each in outcomes if isinstance(each.error, Rejected))
    for text in (str(rejected), *caplog.messages):
        assert "http://127.0.0.1/bot***/send" in text and "mozilla" not in text


def test_every_state_can_be_reached_and_left():
    moves = [pair for row in states.TRANSITIONS.values() for pair in row.items()]
    assert {after for before, after in moves if after is not before} == set(states.State)
    assert {before for before, after in moves if after is not before} == set(states.State)


@pytest.mark.parametrize(
    ("latest", "gap", "last_round", "due"),
    [(0, 0.1, 1, 1), (10, 8, 1, 18), (25, 8, 1, 30), (25, 8, 3, 28), (29.5, 8, 3, 30.5)],
)
def test_probes_bunch_at_the_end_of_a_wait(latest, gap, last_round, due):
    assert timing.next_probe_at(latest, gap, 30, last_round) == due
