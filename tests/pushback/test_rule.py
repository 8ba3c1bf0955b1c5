"""The four points of docs/outages.md and their fine print, one situation at a time."""

import gc
import itertools
import math
import pickle
import random
import threading
import time
import weakref
from datetime import timedelta

import anyio
import pytest
from helpers import background, idle, notes
from loops import now
from outcome import Value
from sweep import WAYS, cancel_after, sweep

import runpool
from runpool import (
    Adaptive,
    Breaker,
    Checkpoint,
    Limiter,
    Rejected,
    Retry,
    RetryAfter,
    map_settled,
    sync,
)

DOWN, RETRY = ConnectionError, Retry(3, jitter=False)


class Server:
    """`error(item)` gives what a call raises, after 10 ms. Any other takes `seconds`."""

    def __init__(self, error, seconds=0.1):
        self.error, self.seconds, self.calls, self.served_at = error, seconds, [], 0
        self.running = self.peak = 0

    async def __call__(self, item=None):
        self.calls.append((now(), item))
        error, self.running = self.error(item), self.running + 1
        self.peak = max(self.peak, self.running)
        try:
            await anyio.sleep(0.01 if error else self.seconds)
        finally:
            self.running -= 1
        if error:
            raise error
        self.served_at = now()

    def times(self, item):
        return [when for when, each in self.calls if each == item]


def breaker(cap=8, **options):
    return Limiter(cap, breaker=Breaker(DOWN, **options))


def failed(outcomes):
    return {n: type(each.error) for n, each in enumerate(outcomes) if not isinstance(each, Value)}


async def test_a_bad_item_among_good_ones_has_just_its_attempts(clock):
    server = Server(lambda item: item == 5 and DOWN())
    outcomes = await map_settled(server, range(100), limiter=breaker(), retry=RETRY)
    assert failed(outcomes) == {5: DOWN} and len(server.times(5)) == 3 and now() < 2
    assert "this was attempt 3" in notes(outcomes[5].error)


@pytest.mark.parametrize(("left", "wait"), [(1, 30), (2, 60), (5, 150), (12, 300)])
async def test_each_waiting_job_adds_a_share(clock, left, wait):
    server = Server(lambda item: item >= 20 and DOWN())
    outcomes = await map_settled(server, range(20 + left), limiter=breaker(32), retry=RETRY)
    assert failed(outcomes) == dict.fromkeys(range(20, 20 + left), DOWN)
    assert now() == pytest.approx(1 + wait, abs=1.2)


async def test_short_of_failures_the_gaps_double_and_nothing_opens(clock):
    server, limit = Server(lambda _: DOWN()), breaker()
    await map_settled(server, [0], limiter=limit, retry=RETRY)
    assert server.times(0) == pytest.approx([0, 1, 3, 7, 15, 31], abs=0.1)
    assert not limit.statistics().breaker_open


@pytest.mark.parametrize("give_up", [0, 1])
async def test_short_of_failures_no_job_gets_fewer_calls_than_its_retry_allows(clock, give_up):
    server = Server(lambda _: DOWN())
    await map_settled(server, [0], limiter=breaker(give_up=give_up), retry=Retry(6))
    assert len(server.calls) == 6


async def test_a_direct_caller_has_only_its_retry_until_it_opens(clock):
    server, limit = Server(lambda _: now() < 20 and DOWN()), breaker()
    for _ in range(3):
        with pytest.raises(DOWN):
            await limit.run(server, retry=RETRY)
    assert len(server.calls) == 9 and now() < 2
    await limit.run(server, retry=RETRY)


async def test_items_that_failed_in_an_earlier_run_do_not_pass_for_an_outage(clock, tmp_path):
    server, kept = (
        Server(lambda item: item % 3 == 0 and DOWN()),
        Checkpoint(tmp_path / "db", version=1),
    )
    await map_settled(server, range(62), limiter=breaker(), retry=RETRY, checkpoint=kept)
    for fn, options in [
        (server, {"limiter": breaker(), "retry": RETRY}),
        (breaker()(server, retry=RETRY), {}),
    ]:
        server.calls, began = [], now()
        outcomes = await map_settled(fn, range(62), checkpoint=kept, **options)
        assert set(failed(outcomes).values()) == {DOWN} and len(server.calls) == 3 * 21
        assert now() < began + 1


async def test_resume_closes_it(clock):
    server, limit = Server(lambda _: now() < 100.5 and DOWN()), breaker()
    async with background() as tasks:
        await tasks.start("map", runpool.for_each, server, range(50), limiter=limit, retry=RETRY)
        await anyio.sleep(100.5)
        assert (statistics := limit.statistics()).breaker_open
        limit.resume()
        assert not limit.statistics().breaker_open and limit.active_count == 8
    assert not tasks.errors and pickle.loads(pickle.dumps(statistics)) == statistics


async def test_a_batch_that_follows_one_that_ended_in_bad_items_is_not_refused(clock):
    server, limit = Server(lambda item: item < 0 and DOWN()), breaker()
    await map_settled(server, [-1] * 12, limiter=limit, retry=RETRY)
    assert limit.statistics().breaker_open
    assert not failed(await map_settled(server, range(50), limiter=limit))


async def test_a_queue_that_is_resumed_in_an_outage_sends_only_probes(clock):
    server, limit = Server(lambda _: now() < 200 and DOWN()), breaker()
    async with (
        runpool.Queue(limiter=limit, retry=RETRY, paused=True) as queue,
        background() as tasks,
    ):
        for item in range(100, 400):
            queue.add(server, item)
        await tasks.start("map", runpool.for_each, server, range(50), limiter=limit, retry=RETRY)
        await anyio.sleep(50)
        queue.resume()
    assert sum(when < 200 for when, _ in server.calls) < 70 and not tasks.errors


# Keys


@pytest.mark.parametrize("begins", [0, 2])
async def test_a_thousand_keys_do_not_hide_that_everything_is_down(clock, begins, caplog):
    server = Server(lambda _: begins <= now() < begins + 30 and DOWN())
    options = {"limiter": breaker(32), "retry": RETRY, "key": lambda item: item % 1000}
    assert not failed(await map_settled(server, range(2000), **options))
    assert len(server.calls) < 2100 and len(caplog.messages) == 1


async def test_a_hundred_tenants_fail_fast_together(clock):
    server, limit = Server(lambda _: DOWN()), breaker(give_up=0)
    for call in range(500):
        await anyio.sleep(0.01)
        with pytest.raises((DOWN, Rejected)):
            await limit.run(server, key=call % 100)
    assert len(server.calls) < 24


@pytest.mark.parametrize("ports", [1, 2])
async def test_links_to_a_host_that_has_never_answered_get_one_share(clock, ports):
    server, limit = (
        Server(lambda item: item >= 50 and DOWN()),
        Limiter(200, per_key=Adaptive(on=DOWN)),
    )
    options = {"limiter": limit, "retry": RETRY, "key": lambda n: n < 50 or f"port {n % ports}"}
    assert failed(await map_settled(server, range(52), **options)) == {50: DOWN, 51: DOWN}
    assert 30 < now() < 33


async def test_a_key_that_has_answered_is_waited_for_though_it_was_idle(clock):
    server, limit = Server(lambda item: item and 1 < now() < 100 and DOWN()), breaker()
    await map_settled(server, [0, 1], limiter=limit, key=bool)
    await anyio.sleep(1)
    assert not failed(await map_settled(server, [1] * 5, limiter=limit, key=bool, retry=RETRY))


# Refusals


@pytest.mark.turns("seed")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("renews", ["steadily", "each minute"])
async def test_large_items_under_a_quota_of_tokens(clock, seed, renews):
    def refusal(size):
        nonlocal tokens, seen
        earned = (
            (now() - seen) * 500 if renews == "steadily" else 30_000 * (now() // 60 > seen // 60)
        )
        tokens, seen = min(tokens + earned, 30_000), now()
        if size > tokens:
            return RetryAfter()
        tokens -= size

    rng, tokens, seen = random.Random(seed), 30_000, 0
    sizes = [
        rng.choice([50, 200, 1000]) if rng.random() < 0.9 else rng.uniform(5, 29) * 1000
        for _ in range(400)
    ]
    assert not failed(await map_settled(Server(refusal, 1), sizes, retry=RETRY))
    assert now() < 1.6 * sum(sizes) / 500


async def test_a_job_that_is_always_refused_waits_alone(clock):
    server = Server(lambda item: item in (300, 1200) and RetryAfter(5), seconds=1)
    outcomes = await map_settled(server, range(2000), retry=RETRY)
    assert failed(outcomes) == {300: RetryAfter, 1200: RetryAfter}
    assert server.served_at < 2000 / 32 + 3 * 5 and now() < server.served_at + 85
    gaps = [b - a for a, b in itertools.pairwise(server.times(300)) if b < server.served_at - 1]
    assert gaps[-1] > 1.9 * gaps[-2] > 19


async def test_direct_callers_that_a_server_rations_lose_nothing(clock):
    def refusal(_):
        if sum(when > now() - 1 for when in accepted) >= 3:
            return RetryAfter(1)
        accepted.append(now())

    accepted, server, limit = [], Server(refusal), Limiter()
    async with anyio.create_task_group() as tasks:
        for _ in range(60):
            tasks.start_soon(limit(server, retry=RETRY))
    assert now() < 25


@pytest.mark.parametrize("key", [None, "host"])
async def test_nothing_is_sent_into_a_ban_but_a_probe_every_ten_minutes(clock, key, caplog):
    async def call():
        return failed(await map_settled(server, [0], limiter=limit, key=key)).get(0)

    server, limit = Server(lambda _: 0.5 <= now() < 1500 and RetryAfter(7200)), Limiter(10)
    errors = failed(await map_settled(server, range(1000), limiter=limit, retry=RETRY, key=key))
    assert len(server.calls) == 60 and now() < 1 and [*errors.values()].count(Rejected) == 940
    assert "fail unsent" in caplog.text
    while await call():
        await anyio.sleep(100)
    assert [round(when, -2) for when, _ in server.calls[60:]] == [600, 1200, 1800]


async def test_a_ban_ends_when_the_server_said(clock):
    server, limit = Server(lambda _: now() < 1 and RetryAfter(3700)), Limiter()
    await map_settled(server, range(5), limiter=limit)
    await anyio.sleep(3700)
    assert not failed(await map_settled(server, range(50), limiter=limit))


async def test_a_ban_of_one_key_behind_a_wrapper_stops_no_other(clock):
    server = Server(lambda item: item % 2 and RetryAfter(7200))
    outcomes = await map_settled(Limiter()(server, key=lambda n: n % 2), range(200), retry=RETRY)
    assert list(failed(outcomes)) == list(range(1, 200, 2))


# Reading on


async def test_a_map_over_a_wrapper_reads_on_and_still_keeps_its_cap(clock):
    server = Server(lambda item: (now() < 40 or item < 100) and DOWN())
    outcomes = await map_settled(breaker(100)(server, retry=RETRY), range(400), concurrency=4)
    assert list(failed(outcomes)) == list(range(100)) and server.peak == 4 and now() < 100


def test_so_does_a_blocking_one():
    @sync.Limiter(breaker=Breaker(DOWN, failures=3))(retry=Retry(2, backoff=0))
    def job(item):
        with counted:
            peaks.append(4 - counted._value)
            time.sleep(0.002)
        if item < 2:
            raise DOWN

    counted, peaks, began = threading.Semaphore(4), [], time.monotonic()
    assert list(failed(sync.map_settled(job, range(30), concurrency=2))) == [0, 1]
    assert max(peaks) <= 2 and time.monotonic() < began + 25  # not the two shares of 100 s


@pytest.mark.parametrize("way", ["inside", "buffer"])
async def test_a_map_that_cannot_read_on_gets_past_a_run_of_bad_items(clock, way):
    server, limit = Server(lambda item: 20 <= item < 70 and DOWN()), breaker()
    options = {"limiter": limit, "retry": RETRY, "buffer": 8}
    fn = server if way == "buffer" else lambda item: limit.run(server, item, retry=RETRY)
    async with runpool.stream_settled(
        fn, range(200), **options if way == "buffer" else {"concurrency": 8}
    ) as results:
        assert [each.item async for each in results if each.error] == list(range(20, 70))
    assert now() < 320


@pytest.mark.parametrize(("backend", "way"), WAYS[::2])
def test_cancelling_a_map_whose_jobs_have_stepped_aside(backend, way):
    async def trial(steps):
        async def scenario():
            await map_settled(limit(server, retry=RETRY), range(4), concurrency=2)

        server, limit = Server(lambda _: now() < 1 and DOWN()), breaker(failures=2)
        finished = await cancel_after(steps, way, scenario)
        assert idle(limit) and not server.running and server.peak <= 2
        return finished

    sweep(backend, trial)


# Deadlines


@pytest.mark.parametrize(
    "error", [DOWN, OSError, lambda: RetryAfter(4)], ids=["outage", "other", "pauses"]
)
@pytest.mark.parametrize("direct", [False, True])
async def test_no_attempt_starts_after_the_deadline(clock, error, direct):
    server, limit = Server(lambda _: error()), breaker(failures=2)
    retry = Retry(99, deadline=timedelta(seconds=10))
    fn, options = (
        (limit(server, retry=retry), {}) if direct else (server, {"limiter": limit, "retry": retry})
    )
    await anyio.sleep(5)
    assert set(failed(await map_settled(fn, range(3), **options)).values()) == {type(error())}
    assert 8 < server.calls[-1][0] <= 15 and now() < 15.1 and idle(limit)


async def test_a_job_whose_next_attempt_would_be_too_late_fails_at_once(clock):
    for error, options in [(RetryAfter(20), {}), (OSError(), {"backoff": 20})]:
        with pytest.raises(type(error)):
            await Limiter().run(Server(lambda _, e=error: e), retry=Retry(deadline=9, **options))
    assert now() == 0.02


async def test_the_deadline_counts_from_the_first_start_of_each_item(clock):
    server = Server(lambda item: item == 3 and DOWN(), seconds=100)
    await map_settled(server, range(4), concurrency=1, retry=Retry(9, jitter=False, deadline=1))
    assert server.times(3) == pytest.approx([300, 300.1, 300.3, 300.7], abs=0.05)


@pytest.mark.parametrize("bad", [0, -1, math.nan, "1m", True])
def test_a_bad_deadline(bad):
    with pytest.raises((TypeError, ValueError), match="deadline must be a number of seconds"):
        Retry(deadline=bad)


# Holds


async def test_a_long_pause_is_explained_once_and_on_the_bar(clock, caplog, capsys):
    server = Server(lambda _: 0.3 < now() < 3000 and RetryAfter(3000))
    assert not failed(await map_settled(server, range(200), retry=RETRY, progress=True))
    (warning,) = caplog.messages
    assert "asked for a pause, until" in warning and "3000 s" in warning
    assert "asked for a pause, until" in capsys.readouterr().err


async def test_holds_are_merged(clock, caplog):
    def refusal(item):
        return len(server.times(item)) == 1 and RetryAfter(20)

    server = Server(refusal)
    await map_settled(server, range(300), key=lambda n: n % 100, limiter=Limiter(), retry=RETRY)
    assert len(caplog.messages) == 1


async def test_short_waits_and_known_rates_are_no_holds(clock, caplog):
    server = Server(lambda _: now() < 5 and RetryAfter(9))
    await map_settled(server, range(3), limiter=Limiter(rate=runpool.Rate(1, per=60)), retry=RETRY)
    assert not caplog.messages


async def test_the_servers_words_are_short_and_keep_no_secret(clock, caplog):
    server = Server(lambda _: DOWN("no route\nto https://me:pw@host/a?key=hunter2 " + "x" * 9999))
    outcomes = await map_settled(server, range(200), limiter=breaker(), retry=RETRY)
    rejected = next(each.error for each in outcomes if isinstance(each.error, Rejected))
    for text in (str(rejected), *caplog.messages):
        assert "no route to https://host/a x" in text and len(text) < 500


@pytest.mark.parametrize("shared", [11, 100])
async def test_a_key_that_the_limiters_probes_have_opened_is_probed_again(clock, shared):
    server, items = Server(lambda _: now() < 30 and DOWN()), range(10 + shared)
    limit = Limiter(8, per_key=2, breaker=Breaker(DOWN))
    with anyio.fail_after(60):
        outcomes = await map_settled(server, items, limiter=limit, key=lambda item: min(item, 10))
    assert Rejected not in failed(outcomes).values()


@pytest.mark.parametrize(("items", "keys"), [(12, 12), (10, 10), (12, 6), (9, 9), (4, 2)])
async def test_keys_do_not_shorten_the_wait_when_everything_is_down(clock, items, keys):
    options = {"limiter": breaker(), "key": lambda item: item % keys, "retry": RETRY}
    outcomes = await map_settled(Server(lambda _: DOWN()), range(items), **options)
    assert len(failed(outcomes)) == items and 0 <= now() - min(30 * items, 300) < 45


@pytest.mark.parametrize("items", [3, 100])
@pytest.mark.parametrize("key", [None, "host"])
async def test_the_wait_does_not_run_out_during_a_pause_of_the_users(clock, items, key):
    async def pause():
        await anyio.sleep(10)
        limit.pause(900, key=key)

    server, limit = Server(lambda _: now() < 930 and DOWN()), breaker()
    options = {"key": lambda _: key} if key else {}
    async with anyio.create_task_group() as group:
        group.start_soon(pause)
        outcomes = await map_settled(server, range(items), limiter=limit, retry=RETRY, **options)
    assert not failed(outcomes)


async def test_the_latest_error_is_let_go_of_after_an_outage(clock):
    class Down(DOWN):
        def __init__(self):
            errors.add(self)

    errors, limit = weakref.WeakSet(), breaker()
    await map_settled(Server(lambda _: now() < 5 and Down()), range(50), limiter=limit, retry=RETRY)
    await anyio.sleep(1)
    gc.collect()
    assert not errors
