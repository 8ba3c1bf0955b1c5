"""`Limiter(fair=True)`. A job is named for its key and its number there: "a0", "a1", "b0"."""

import gc
import math
import random

import anyio
import httpx
import pytest
from helpers import Probe, background, echo, idle
from loops import now, settle

from runpool import (
    Breaker,
    Deadlock,
    Limiter,
    Queue,
    Rate,
    Rejected,
    Retry,
    RetryAfter,
    current_job,
    for_each,
    sync,
)
from runpool._admission.order import FairOrder, Part, Share
from runpool._admission.records import KeyState
from runpool._run.calls.shedding import Crowd
from runpool.httpx import AsyncTransport
from runpool.redis import RedisLimiter


def key_of(name):
    return None if name[0] == "-" else name[0]


def jobs(key, count):
    return " ".join(f"{key}{n}" for n in range(count))


async def call(tasks, limit, fn, names, **options):
    for name in names.split():
        await tasks.start(name, limit.run, fn, name, key=key_of, **options)


def add(queue, fn, names, **options):
    return [queue.add(fn, name, key=key_of, **options) for name in names.split()]


def order(probe):
    return " ".join(probe.items)


def keys(probe):
    return "".join(name[0] for name in probe.items)


@pytest.mark.parametrize(("fair", "waits"), [(False, 0.995), (True, 0.005)])
async def test_a_quiet_tenant_waits_for_one_slot_and_none_idles(clock, fair, waits):
    limit, probe = Limiter(8, fair=fair), Probe(0.01)
    async with Queue(math.inf, limiter=limit) as queue:
        add(queue, probe, jobs("a", 800))
        await anyio.sleep(0.005)
        await limit.run(probe, "b0", key="b")
    assert dict(probe.starts)["b0"] == pytest.approx(0.005 + waits)
    assert probe.times == [round(n // 8 * 0.01, 6) for n in range(801)]


async def test_priority_comes_first_and_jobs_with_no_key_are_one_key(clock):
    limit, probe = Limiter(1, fair=True), Probe()
    async with background() as tasks:
        await call(tasks, limit, probe, "-0 -1 -2 -3 a0 a1 b0")
        await call(tasks, limit, probe, "a2 a3 b1", priority=1)
    assert order(probe) == "-0 a2 b1 a3 -1 a0 b0 -2 a1 -3"


async def test_it_needs_no_key(clock):
    limit, probe = Limiter(2, fair=True), Probe()
    await for_each(probe, range(9), limiter=limit, concurrency=5)
    async with limit:
        assert sorted(probe.items) == list(range(9)) and now() == 5


async def test_callers_maps_and_queues_share_their_keys_turns(clock):
    limit, probe = Limiter(1, fair=True), Probe()
    limit.pause(1)
    async with Queue(9, limiter=limit) as queue, background() as tasks:
        await call(tasks, limit, probe, "a0 a1")
        add(queue, probe, "a2 b0 b1")
        items = ["a3", "c0", "b2", "c1"]
        await tasks.start("map", for_each, probe, items, limiter=limit, key=key_of, concurrency=9)
    assert order(probe) == "a0 b0 c0 a1 b1 c1 a2 b2 a3"


async def test_a_map_reads_ahead_so_that_its_keys_can_take_turns(clock):
    probe, items = Probe(), jobs("a", 4) + " b0 b1"
    await for_each(probe, items.split(), limiter=Limiter(1, fair=True), key=key_of)
    assert order(probe) == "a0 a1 b0 a2 b1 a3"


async def test_a_key_that_comes_late_or_comes_back_has_saved_nothing_and_owes_nothing(clock):
    limit, probe = Limiter(1, fair=True), Probe()
    async with Queue(9, limiter=limit) as queue:
        add(queue, probe, jobs("a", 14))
        for _ in range(2):
            await anyio.sleep(4.25)
            add(queue, probe, jobs("b", 3))
            await anyio.sleep(5)
    assert keys(probe) == "aaaaa" + "ababab" + "aaa" + "ababab"


@pytest.mark.parametrize("paused", ["key", "queue"])
async def test_a_pause_saves_up_no_turns(clock, paused):
    limit, probe = Limiter(1, fair=True), Probe()
    async with Queue(9, limiter=limit) as one, Queue(9, limiter=limit) as other:
        limit.pause(4.5, key="b") if paused == "key" else other.pause(4.5)
        add(other, probe, jobs("b", 3))
        add(one, probe, jobs("a", 8))
    assert keys(probe) == "aaaaa" + "bababa"


@pytest.mark.parametrize("cancelled", [slice(800), slice(1, 801), slice(2, 802)])
async def test_a_key_does_not_pay_for_jobs_that_were_cancelled(clock, cancelled):
    limit, probe = Limiter(1, fair=True), Probe()
    async with Queue(9, limiter=limit) as queue:
        limit.pause(1)
        backlog = add(queue, probe, jobs("a", 802))
        add(queue, probe, jobs("b", 4))
        for job in backlog[cancelled]:
            job.cancel()
        add(queue, probe, "a802")
    assert keys(probe) == "abababb"


async def test_a_key_whose_oldest_callers_keep_timing_out_keeps_its_turns(clock):
    limit, probe = Limiter(1, fair=True, max_wait=3), Probe()
    async with Queue(9, limiter=limit) as queue, background() as tasks:
        add(queue, probe, jobs("b", 10))
        for n in range(80):
            await call(tasks, limit, probe, f"a{n}")
            await anyio.sleep(0.25)
    assert keys(probe).startswith("b" + "ba" * 9)


async def test_front_goes_first_in_its_key_and_a_new_priority_joins_that_round(clock):
    limit, probe = Limiter(1, fair=True), Probe()
    async with Queue(9, limiter=limit, paused=True) as queue:
        added = add(queue, probe, "a0 a1 a2 a3 b0 b1")
        add(queue, probe, "b2", front=True)
        for n in (3, 2, 5):
            added[n].priority = 1
        queue.resume()
    assert order(probe) == "a2 b1 a3 a0 b2 a1 b0"


@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError(), "a0 b0 a1 b1 a2 a0"), (RetryAfter(0.5), "a0 b0 a0 b1 a1 a2")],
)
async def test_a_retry_takes_a_turn_and_a_refused_job_keeps_its_place_in_its_key(
    clock, error, expected
):
    async def flaky(name):
        await probe(name)
        if name == "a0" and current_job().attempt == 1:
            raise error

    limit, probe = Limiter(1, fair=True), Probe()
    limit.pause(1)
    async with background() as tasks:
        await call(tasks, limit, flaky, "a0 a1 a2 b0 b1", retry=Retry(backoff=0.5, jitter=False))
    assert order(probe) == expected


async def test_a_jobs_requests_go_before_the_jobs_that_have_yet_to_start(clock):
    async def respond(request):
        await anyio.sleep(1)
        return httpx.Response(200)

    async def job(name):
        await probe(name)
        for _ in range(2):
            await client.get("http://example.test/")

    limit, probe = Limiter(1, fair=True), Probe()
    transport = AsyncTransport(limit, httpx.MockTransport(respond))
    async with httpx.AsyncClient(transport=transport) as client, background() as tasks:
        await call(tasks, limit, job, "a0 a1 a2 b0 c0")
    # A job starts only in a moment when no request is waiting.
    assert probe.starts == [("a0", 0), ("a1", 2), ("b0", 5), ("c0", 8), ("a2", 11)]


async def test_a_key_at_its_own_limit_is_passed_over(clock):
    limit = Limiter(3, fair=True, per_key={"a": 1}.get, per_key_rate={"b": Rate(1, per=2)}.get)
    probe = Probe()
    limit.pause(1)
    async with background() as tasks:
        await call(tasks, limit, probe, f"{jobs('a', 3)} {jobs('b', 2)} {jobs('c', 4)}")
    started = ["".join(sorted(name[0] for name, at in probe.starts if at == n)) for n in (1, 2, 3)]
    assert started == ["abc", "acc", "abc"]


async def test_keys_take_turns_at_a_rate(clock):
    limit, probe = Limiter(rate=Rate(1), fair=True), Probe()
    async with background() as tasks:
        await call(tasks, limit, probe, "a0 a1 a2 a3 b0 b1")
    assert (keys(probe), probe.times) == ("aababa", [0, 1, 2, 3, 4, 5])


async def test_keys_take_turns_at_a_queues_own_cap_and_others_use_the_rest(clock):
    limit, probe, others = Limiter(3, fair=True), Probe(), Probe()
    async with Queue(1, limiter=limit) as queue, background() as tasks:
        add(queue, probe, "a0 a1 a2 a3 b0 b1 c0")
        await call(tasks, limit, others, jobs("d", 4))
    assert (order(probe), others.times) == ("a0 a1 b0 c0 a2 b1 a3", [0, 0, 1, 1])


@pytest.mark.parametrize(("limiters", "queues"), [(2, 9), (9, 2)])
async def test_a_heavy_job_whose_turn_it_is_is_not_overtaken(clock, limiters, queues):
    limit, probe = Limiter(limiters, fair=True), Probe()
    async with Queue(queues, limiter=limit) as queue:
        add(queue, probe, "a0")
        add(queue, probe, "b0", weight=2)
        add(queue, probe, "c0")
    assert probe.starts == [("a0", 0), ("b0", 1), ("c0", 2)]


async def test_a_holder_that_came_before_a_heavy_job_but_is_behind_it_is_deadlocked(clock):
    async def holder():
        await anyio.sleep(0.25)
        await limit.run(echo, key="a")

    limit, probe = Limiter(2, fair=True), Probe()
    async with background() as tasks:
        await tasks.start("holder", limit.run, holder)
        await call(tasks, limit, probe, "c0 a0")
        await anyio.sleep(0.5)
        await call(tasks, limit, probe, "b0", weight=2)
    assert isinstance(tasks.errors["holder"], Deadlock) and order(probe) == "c0 a0 b0"


async def test_a_holder_that_came_after_a_heavy_job_but_is_ahead_of_it_is_not(clock):
    async def holder():
        await anyio.sleep(0.5)
        await queue.add(probe, "b0", key="b")

    limit, probe = Limiter(2, fair=True), Probe()
    async with Queue(2, limiter=limit) as queue, background() as tasks:
        outer = queue.add(holder)
        await call(tasks, limit, probe, "c0 b1")
        add(queue, probe, "a0", weight=2)
        await anyio.sleep(0.75)
        tasks.scopes["b1"].cancel()
        await outer
    assert order(probe) == "c0 b0 a0"


@pytest.mark.parametrize("seed", range(20))
async def test_no_slot_idles_among_queues_with_caps_of_their_own(clock, seed):
    async def work(job):
        waiting.remove(job)
        running.append(job)
        await anyio.sleep(pick.randint(1, 3))
        running.remove(job)

    def could_start(queue, key, _):
        in_queue, in_key = (
            sum(each[n] == x for each in running) for n, x in [(0, queue), (1, key)]
        )
        return queue not in paused and in_queue < queue.concurrency and in_key < caps.get(key, 9)

    pick, waiting, running, paused, caps = random.Random(seed), [], [], set(), {"a": 1, "b": 2}
    limit = Limiter(4, fair=True, per_key=caps.get)
    a, b, c = queues = [Queue(n, limiter=limit) for n in (1, 2, 3)]
    async with a, b, c:
        for second in range(40):
            for n in range(pick.randrange(5)):
                job = pick.choice(queues), pick.choice([*"abcd", None]), (second, n)
                waiting.append(job)
                job[0].add(work, job, key=job[1], priority=pick.randrange(2), front=n == 3)
            await anyio.sleep(0.5)
            assert len(running) == 4 or not any(could_start(*job) for job in waiting)
            await anyio.sleep(0.5)
            paused = set(pick.sample(queues, pick.randrange(2) * (second < 39)))
            for queue in queues:
                queue.pause() if queue in paused else queue.resume()
    assert idle(limit) and not waiting


async def test_the_newest_of_the_longest_key_is_shed_and_a_tie_sheds_the_newcomer(clock):
    limit, probe, events = Limiter(1, fair=True, max_pending=4), Probe(), []
    limit.subscribe(lambda event: events.append(event.kind))
    async with background() as tasks:
        await call(tasks, limit, probe, "a0 a1 a2 a3 a4 a5 -0 -1 -2 a6")
        assert list(tasks.errors) == ["a5", "a4", "a3", "-2", "a6"] and limit.pending_count == 4
        with pytest.raises(anyio.WouldBlock):  # it would not wait, so nobody makes way for it
            await limit.slot(key="b", wait=False).__aenter__()
    assert {(type(each), each.reason) for each in tasks.errors.values()} == {(Rejected, "full")}
    assert order(probe) == "a0 a1 -0 a2 -1"
    assert limit.statistics().rejected == events.count("rejected") == 6


async def test_a_queues_jobs_are_not_shed_and_do_not_count_against_their_key(clock):
    limit, probe = Limiter(1, fair=True, max_pending=2), Probe()
    async with Queue(9, limiter=limit) as queue, background() as tasks:
        add(queue, probe, jobs("a", 9))
        await call(tasks, limit, probe, "b0 b1 a9")
    assert list(tasks.errors) == ["b1"]


@pytest.mark.parametrize("breaker", [None, Breaker(OSError, failures=2)])
async def test_callers_that_back_off_or_are_held_are_shed_too(clock, breaker):
    async def fails_at_first(name):
        if now() < 1:
            raise OSError

    limit, probe = Limiter(1, fair=True, max_pending=3, breaker=breaker), Probe(0.25)
    async with background() as tasks:
        await call(tasks, limit, fails_at_first, "a0 a1 a2", retry=Retry(backoff=5))
        await call(tasks, limit, probe, "b0 b1")
    assert (list(tasks.errors), order(probe)) == (["a2"], "b0 b1")


async def test_nothing_is_kept_of_keys_that_are_gone(clock):
    def kept():
        gc.collect()
        return sum(type(each) in (Share, Part, Crowd, KeyState) for each in gc.get_objects())

    limit, before = Limiter(2, fair=True, max_pending=20), kept()
    async with Queue(1, limiter=limit) as queue, background() as tasks:
        for n in range(60):
            queue.add(anyio.sleep, 1, key=n)
            await tasks.start(n, limit.run, anyio.sleep, 1, key=n // 3)
        tasks.scopes[9].cancel()
    assert kept() <= before and idle(limit)


async def test_a_start_takes_no_more_steps_with_more_keys_or_more_maps(clock, monkeypatch):
    async def steps_per_job(key_count, map_count, concurrency):
        steps.clear()
        limit, items = Limiter(2, fair=True), range(600 // map_count)
        options = {"limiter": limit, "concurrency": concurrency, "key": lambda n: n % key_count}
        limit.pause(1)
        async with background() as tasks:
            for n in range(map_count):
                await tasks.start(n, for_each, Probe(), items, **options)
            await settle()
        return len(steps) / 600

    steps, place = [], FairOrder._place_share
    monkeypatch.setattr(FairOrder, "_place_share", lambda *args: steps.append(place(*args)))
    for shape in [(2, 1, 2), (600, 1, 1), (600, 1, 9), (1, 100, 1), (3, 100, 9)]:
        assert await steps_per_job(*shape) < 8, shape


def test_fair_is_a_flag_that_redis_does_not_take():
    for kind in (Limiter, sync.Limiter):
        with pytest.raises(TypeError, match="fair must be True or False, got 1"):
            kind(fair=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'fair'"):
        RedisLimiter.connect("redis://unused", name="unused", fair=True)
