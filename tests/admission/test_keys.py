import collections
import gc
import itertools
import random

import anyio
import pytest
from helpers import Counted, Probe, background, echo, idle
from loops import now, settle

from runpool import Bucket, Limiter, Queue, Rate, Retry, RetryAfter, current_job, for_each


def first(item):
    return item[0]


@pytest.mark.parametrize("cap_on", ["limiter", "map"])
async def test_a_slow_host_at_the_front_holds_back_no_other(clock, cap_on):
    urls = [(host, n) for host in range(10) for n in range(200)]
    running, peaks = collections.Counter(), collections.Counter()
    probe = Probe(lambda url: 1 if url[0] else 50)

    async def fetch(url):
        running[url[0]] += 1
        peaks[url[0]] = max(peaks[url[0]], running[url[0]])
        await probe(url)
        running[url[0]] -= 1

    if cap_on == "limiter":
        await for_each(fetch, urls, limiter=Limiter(32, per_key=4), key=first)
    else:
        await for_each(fetch, urls, limiter=Limiter(per_key=4), concurrency=32, key=first)
    assert (probe.times.count(0), probe.peak, set(peaks.values())) == (32, 32, {4})
    assert now() == 2500


async def test_a_job_waiting_for_its_key_holds_no_slot_and_keeps_its_place(clock):
    limit, probe = Limiter(2, per_key=1), Probe()
    async with background() as tasks:
        for name in ("a1", "a2", "b1", "c1", "a3"):
            await tasks.start(name, limit.run, probe, name, key=first)
    assert sorted(probe.starts) == [("a1", 0), ("a2", 1), ("a3", 2), ("b1", 0), ("c1", 1)]


async def test_no_key_is_exempt_and_per_key_counts_jobs(clock):
    probe = Probe()
    limit = Limiter(per_key=2, per_key_rate=Rate(2, unit="tokens"))
    await for_each(probe, range(3), limiter=limit, key=lambda _: None)
    await for_each(probe, range(3), limiter=limit, key=0, weight=5, cost={"tokens": 0.1})
    assert probe.times == [0, 0, 0, 1, 1, 2]


async def test_each_key_has_its_own_rate_under_the_overall_one(clock):
    probe = Probe(0)
    limit = Limiter(rate=Rate(2), per_key_rate=Rate(1, per=10))
    await for_each(probe, "aabbc", limiter=limit, key=str)
    assert probe.starts == [("a", 0), ("b", 0), ("c", 1), ("a", 10), ("b", 10)]


async def test_within_a_key_only_priority_overtakes(clock):
    limit, probe = Limiter(per_key_rate=Rate(10, per=10, unit="tokens")), Probe(0)
    async with background() as tasks:
        for name, cost, priority in [("a", 5, 0), ("big", 10, 0), ("small", 1, 0), ("hot", 1, 1)]:
            options = {"key": "k", "cost": {"tokens": cost}, "priority": priority}
            await tasks.start(name, limit.run, probe, name, **options)
        await anyio.sleep(3)
        tasks.scopes["big"].cancel()
    assert probe.starts == [("a", 0), ("hot", 0), ("small", 3)]


async def test_a_full_map_does_not_block_its_key_for_others(clock):
    limit, probe = Limiter(per_key=1), Probe(lambda item: 9 if item == "slow" else 1)
    async with background() as tasks:
        await tasks.start(0, limit.run, probe, "k1", key=first)
        await tasks.start(
            1, for_each, probe, ["k2", "slow"], limiter=limit, concurrency=1, key=first
        )
        await tasks.start(2, limit.run, probe, "k3", key=first)
    assert probe.starts == [("k1", 0), ("slow", 0), ("k3", 1), ("k2", 9)]


async def test_a_map_reads_at_most_ten_thousand_ahead(clock):
    items = Counted(itertools.count())
    with anyio.move_on_after(0.5):
        await for_each(Probe(), items, limiter=Limiter(per_key=1), key="same")
    assert items.read == 10_001


async def test_retry_after_pauses_just_the_key_and_outlasts_its_jobs(clock):
    limit, probe = Limiter(), Probe(0)

    async def job(item):
        await probe(item)
        if item == "a" and current_job().attempt == 1:
            raise RetryAfter(5)

    with pytest.raises(RetryAfter):
        await limit.run(job, "a", key=str)
    assert not limit.statistics().paused
    await for_each(job, "ab", limiter=limit, key=str, retry=Retry())
    assert probe.starts == [("a", 0), ("b", 0), ("a", 5), ("a", 10)]


async def test_an_idle_key_remembers_its_rate_until_it_no_longer_matters(clock):
    limit, probe = Limiter(per_key_rate=Rate(1, per=10)), Probe(0)
    for pause in (5, 30, 0):
        await limit.run(probe, key="k")
        await anyio.sleep(pause)
    budget = Limiter(per_key_rate=Bucket(1))
    await budget.run(echo, key="k")
    await anyio.sleep(1e6)
    with anyio.move_on_after(1):
        await budget.run(probe, key="k")
    assert probe.times == [0, 10, 40]


@pytest.mark.parametrize("rate", [None, Rate(1, per=10), Bucket(2, refill=1, every=10)])
@pytest.mark.parametrize("next_use", ["run", "statistics"])
async def test_idle_keys_are_forgotten(clock, rate, next_use):
    class Key:
        pass

    limit = Limiter(per_key=1, per_key_rate=rate)
    await for_each(echo, range(300), limiter=limit, key=lambda _: Key())
    await anyio.sleep(10)
    await limit.run(echo, key=None) if next_use == "run" else limit.statistics()
    gc.collect()
    assert not any(type(each) is Key for each in gc.get_objects())
    assert idle(limit)


async def test_a_per_key_rate_checks_the_cost_of_keyed_jobs_only(clock):
    limit = Limiter(per_key_rate=Rate(5, unit="tokens"))
    await limit.run(echo, key=None)
    await limit.run(echo, key=None, cost={"tokens": 9})
    for cost, message in [(None, "a rate counts"), ({"tokens": 9}, "never fit")]:
        with pytest.raises(ValueError, match=message):
            await limit.run(echo, key="k", cost=cost)


async def test_priority_holds_at_a_key_whose_next_job_waits_for_room_in_its_queue(clock):
    probe = Probe(lambda job: job[1])
    jobs = [(0, "a", 0, 2), (0, "a", 0, 1), (0, None, 0, 3), (1, "a", 5, 2)]
    jobs += [(2.5, "a", 9, 1), (2.5, None, 1, 5)]
    async with Queue(2, limiter=Limiter(per_key=1)) as queue:
        for at, key, priority, seconds in jobs:
            await anyio.sleep_until(at)
            queue.add(probe, (key and priority, seconds), key=key, priority=priority)
    assert [priority for priority, _ in probe.items if priority is not None] == [0, 5, 9, 0]


async def test_a_heavy_job_stops_its_queue_only_while_its_key_is_free(clock):
    limit, probe = Limiter(per_key=1), Probe()
    async with Queue(2, limiter=limit) as queue:
        queue.add(anyio.sleep, 100, key=None)
        queue.add(echo, key="a", weight=2)
        queue.add(probe, key=None)
        await anyio.sleep(1)
        await limit.run(anyio.sleep, 200, key="a")
    assert probe.times == [1]


@pytest.mark.parametrize("seed", range(20))
async def test_each_key_starts_its_jobs_in_order_and_none_waits_in_vain(clock, seed):
    pick, started = random.Random(seed), collections.defaultdict(list)
    limit = Limiter(per_key=2)

    async def job(queue, key, number, seconds):
        started[queue, key].append(number)
        await anyio.sleep(seconds)

    async with Queue(2, limiter=limit) as a, Queue(3, limiter=limit) as b:
        for number in range(120):
            queue, key = pick.choice([a, b]), pick.choice("aab")
            queue.add(job, queue, key, number, pick.uniform(0.5, 3), key=key, id=(key, number))
            await anyio.sleep(pick.uniform(0, 0.8))
            await settle()
            live = [(q, job.id[0], job.status) for q in (a, b) for job in q.jobs()]
            busy = collections.Counter(key for _, key, status in live if status == "running")
            for queue, key, status in live:
                assert (
                    status == "running" or busy[key] == 2 or queue.active_count == queue.concurrency
                )
    assert all(numbers == sorted(numbers) for numbers in started.values())
