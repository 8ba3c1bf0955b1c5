import itertools
import random
from datetime import timedelta

import anyio
import pytest
from helpers import Probe, background, boom, echo, idle
from loops import now, settle, stall
from outcome import Error, Value

from runpool import Bucket, Limiter, Rate, current_job, for_each, map_settled


def tokens(amount):
    return {"tokens": amount}


@pytest.mark.parametrize(
    ("rate", "times"),
    [
        (Rate(10, per=60), [0] * 10 + [60] * 10 + [120] * 10),
        (Rate(2, per=timedelta(minutes=1)), [0, 0, 60]),
        (Rate(1, per=0.5), [0, 0.5, 1, 1.5]),
        (Rate(4, per=2, smooth=True), [0, 0.5, 1, 1.5, 2, 2.5]),
        (Rate(2, per=10, from_finish=True), [0, 0, 13, 13, 26]),
        (Rate(2, per=10, from_finish=True, smooth=True), [0, 5, 13, 18, 26]),
        (Bucket(3, refill=2, every=10), [0, 0, 0, 10, 10, 20, 20]),
        (Bucket(1, refill=0.25, every=0.1), [0, 0.4, 0.8, 1.2]),
        (Bucket(2, refill=9), [0, 0, 1, 1, 2]),
        ([Rate(2), Rate(3, per=10)], [0, 0, 1, 10, 10, 11]),
    ],
)
@pytest.mark.parametrize("way", ["map", "wrapper", "slot"])
async def test_start_times(clock, rate, times, way):
    limit, probe = Limiter(rate=rate), Probe(3)

    async def slot(item):
        async with limit.slot():
            await probe(item)

    if way == "map":
        await for_each(probe, times, limiter=limit)
    else:
        await for_each(slot if way == "slot" else limit(probe), times)
    assert probe.times == times


async def test_the_window_slides(clock):
    limit, probe = Limiter(rate=Rate(2, per=10)), Probe(0)
    await limit.run(probe)
    await anyio.sleep(9)
    await for_each(probe, range(3), limiter=limit)
    assert probe.times == [0, 9, 10, 19]


@pytest.mark.parametrize("rate", [Rate(10, smooth=True), Bucket(1, refill=1, every=0.1)])
async def test_idle_time_earns_no_burst(clock, rate):
    limit, probe = Limiter(rate=rate), Probe(0)
    await for_each(probe, range(2), limiter=limit)
    await anyio.sleep(5.03)
    await for_each(probe, range(3), limiter=limit)
    assert probe.times == [0, 0.1, 5.13, 5.23, 5.33]


async def test_a_bucket_keeps_its_step_while_it_is_not_full(clock):
    limit, probe = Limiter(rate=Bucket(3, refill=1, every=10)), Probe(0)
    await for_each(probe, range(3), limiter=limit)
    await anyio.sleep(25)
    await for_each(probe, range(3), limiter=limit)
    assert probe.times == [0, 0, 0, 25, 25, 30]


@pytest.mark.parametrize("keyed", [False, True])
async def test_a_smooth_rate_makes_up_for_a_late_timer(clock, keyed):
    rate, probe = Rate(1000, smooth=True), Probe(0)
    limit = Limiter(per_key_rate=rate) if keyed else Limiter(rate=rate)
    async with background() as tasks:
        await tasks.start(0, for_each, probe, range(8), limiter=limit, key="k")
        stall(0.0045)
    assert probe.times == [0, 0.0045, 0.0045, 0.0045, 0.0045, 0.005, 0.006, 0.007]


@pytest.mark.parametrize(
    ("rate", "times"),
    [
        (Rate(2), [5, 5, 6, 6]),
        (Bucket(2, refill=2), [5, 5, 6, 6]),
        (Rate(2, smooth=True), [5, 5.48, 6, 6.5]),
    ],
)
async def test_a_stall_between_grant_and_start_bunches_nothing(clock, rate, times):
    limit, probe = Limiter(rate=rate), Probe(0)
    async with background() as tasks:
        limit.pause()
        await tasks.start(0, for_each, probe, range(4), limiter=limit)
        limit.resume()
        stall(5)
    assert probe.times == times


async def test_a_start_is_timed_after_the_first_step_but_not_much_after(clock):
    starts = []

    async def job(seconds):
        starts.append(now())
        stall(seconds)

    await for_each(job, [0.005, 0.5, 0], limiter=Limiter(rate=Rate(1)))
    assert starts == [0, 1.005, 2.025]


async def test_waiting_for_tokens_spends_no_requests(clock):
    limit = Limiter(rate=[Rate(5, per=10), Rate(100, per=60, unit="tokens")])
    probe = Probe(0)
    await for_each(probe, [100] + [1] * 20, limiter=limit, cost=tokens)
    assert probe.times == [0] + [60] * 5 + [70] * 5 + [80] * 5 + [90] * 5


async def test_a_cost_that_can_never_fit_fails_at_once_and_blocks_nobody(clock):
    limit = Limiter(rate=Rate(1000, per=60, unit="tokens"))
    results = await map_settled(echo, [1001, 1000], limiter=limit, cost=tokens)
    assert (results[1], now()) == (Value(1000), 0)
    assert "1001 tokens can never fit a limit of 1000" in str(results[0].error)


async def test_a_large_cost_starts_in_its_turn(clock):
    probe = Probe(0)
    limit = Limiter(rate=Rate(10, unit="tokens"))
    await for_each(probe, [1] * 15 + [10] + [1] * 15, limiter=limit, cost=tokens)
    assert probe.starts[14:17] == [(1, 1), (10, 2), (1, 3)]


async def test_fractional_costs_fill_the_limit_exactly(clock):
    for rate in (Rate(0.3, unit="tokens"), Bucket(0.3, refill=0.1, unit="tokens")):
        probe, start = Probe(0), now()
        await for_each(probe, range(4), limiter=Limiter(rate=rate), cost=tokens(0.1))
        assert [time - start for time in probe.times] == [0, 0, 0, 1]


async def test_the_rate_holds_over_several_maps(clock):
    limit, probe = Limiter(rate=Rate(5)), Probe(0)
    async with background() as tasks:
        for name in "ab":
            await tasks.start(name, for_each, probe, range(6), limiter=limit)
    await for_each(probe, range(6), limiter=limit)
    assert probe.times == [n // 5 for n in range(18)]


async def test_the_clock_is_still_watched_when_its_keeper_leaves(clock):
    limit, probe = Limiter(rate=Rate(1, per=10)), Probe(0)
    async with background() as tasks:
        await limit.run(probe, "first")
        await tasks.start("map", for_each, probe, "m", limiter=limit)
        for name in "abc":
            await tasks.start(name, limit.run, probe, name)
        for name in ("map", "a", "c"):
            await anyio.sleep(1)
            tasks.scopes[name].cancel()
    assert probe.starts == [("first", 0), ("b", 10)]


@pytest.mark.parametrize(
    ("before", "after", "times"),
    [
        (Rate(1, per=60), Rate(10), [0, 5, 5, 5]),
        (Rate(1, per=60), None, [0, 5, 5, 5]),
        (Rate(1, per=60), Rate(2, per=30), [0, 5, 30, 35]),
        (Rate(1, per=60), Rate(3, per=30, smooth=True), [0, 10, 20, 30]),
        (Rate(1, per=60), Rate(1, per=10, from_finish=True), [0, 11, 22, 33]),
        (Rate(1, per=60), Bucket(2, refill=1, every=8), [0, 5, 8, 16]),
        (Bucket(1, refill=1, every=60), Rate(1, per=10), [0, 10, 20, 30]),
        (Bucket(1, refill=1, every=60), Bucket(2, refill=1, every=8), [0, 5, 8, 16]),
        (Bucket(2), Bucket(1, refill=1, every=8), [0, 0, 13, 21]),
    ],
)
async def test_a_live_change_reschedules_waiters_and_past_use_counts(clock, before, after, times):
    limit, probe = Limiter(rate=before), Probe()
    async with background() as tasks:
        await tasks.start(0, for_each, probe, range(4), limiter=limit)
        await anyio.sleep(5)
        limit.rate = after
    assert (probe.times, limit.rate) == (times, after)


async def test_past_use_counts_again_when_a_lifted_rate_returns(clock):
    limit = Limiter(rate=Rate(1, per=60))
    await limit.run(echo)
    limit.rate = None
    limit.rate = Rate(1, per=60)
    await limit.run(echo)
    assert now() == 60


@pytest.mark.parametrize(("from_finish", "start"), [(False, 10), (True, 13)])
async def test_a_first_rate_counts_the_jobs_that_are_running(clock, from_finish, start):
    limit, probe = Limiter(), Probe(3)
    async with background() as tasks:
        await tasks.start(0, limit.run, probe)
        await anyio.sleep(1)
        limit.rate = Rate(1, per=10, from_finish=from_finish)
        await limit.run(probe)
    assert probe.times == [0, start]


async def test_a_live_change_fails_the_waiters_that_no_longer_fit(clock):
    limit, results = Limiter(rate=Rate(10, unit="tokens")), []

    async def batch():
        results.extend(await map_settled(echo, [10, 9, 3], limiter=limit, cost=tokens))

    async with background() as tasks:
        await tasks.start(0, batch)
        limit.rate = Rate(5, unit="tokens")
    assert [type(each) for each in results] == [Value, Error, Value]
    assert (now(), idle(limit)) == (1, True)


async def test_a_budget_is_restored_only_by_refill_and_only_to_its_capacity(clock):
    limit, probe = Limiter(rate=[Rate(99), Bucket(2)]), Probe(0)
    async with background() as tasks:
        await tasks.start(0, for_each, probe, range(6), limiter=limit)
        for amount in (1, 50, 1):
            await anyio.sleep(100)
            assert limit.statistics().rate_limited
            limit.refill(amount)
            await settle()
    assert probe.times == [0, 0, 100, 200, 200, 300]


async def test_refill_picks_a_bucket_by_unit(clock):
    limit = Limiter(rate=[Bucket(5), Bucket(10, unit="tokens")])
    await limit.run(echo, cost=tokens(10))
    limit.refill(4, unit="tokens")
    limit.refill(1)
    await limit.run(echo, cost=tokens(4))
    with pytest.raises(anyio.WouldBlock):
        async with limit.slot(cost=tokens(1), wait=False):
            pass
    with pytest.raises(ValueError, match="exactly one Bucket"):
        limit.refill(1, unit="bytes")


@pytest.mark.parametrize(
    ("rate", "after", "real", "start"),
    [
        (Rate(100, per=10, unit="tokens"), 1, 40, 1),
        (Rate(100, per=10, unit="tokens"), 0, 0, 0),
        (Rate(100, per=10, unit="tokens"), 1, 41, 10),
        (Rate(100, per=10, unit="tokens", from_finish=True), 1, 40, 1),
        (Rate(100, per=10, unit="tokens", smooth=True), 1, 40, 4),
        (Bucket(100, refill=10, unit="tokens"), 0.5, 40, 0.5),
        (Bucket(100, refill=10, unit="tokens"), 0.5, 150, 11),
    ],
)
@pytest.mark.parametrize("keyed", [False, True])
async def test_correct_cost(clock, rate, after, real, start, keyed):
    limit, probe = Limiter(per_key_rate=rate) if keyed else Limiter(rate=rate), Probe(0)

    async def job():
        if after:
            await anyio.sleep(after)
        current_job().correct_cost(tokens=real)
        await anyio.sleep(1)

    async with background() as tasks:
        await tasks.start(0, limit.run, job, cost=tokens(80), key="k")
        await limit.run(probe, cost=tokens(60), key="k")
    assert (probe.times, tasks.errors) == ([start], {})


@pytest.mark.parametrize(
    ("rate", "real", "start"),
    [
        (Rate(100, per=10, unit="tokens"), 150, 30),
        (Rate(100, per=10, unit="tokens"), 0, 30),
        (Bucket(100, refill=100, every=10, unit="tokens"), 0, 30),
    ],
)
async def test_a_late_correction_is_charged_today_but_refunds_nothing(clock, rate, real, start):
    limit = Limiter(rate=rate)
    async with limit.slot(cost=tokens(80)) as job:
        await anyio.sleep(20)
        if not real:
            await limit.run(echo, cost=tokens(70))
        job.correct_cost(tokens=real)
    await limit.run(echo, cost=tokens(31))
    assert now() == start
    with pytest.raises(RuntimeError, match="while its job runs"):
        job.correct_cost(tokens=1)


async def test_a_job_that_fails_in_its_first_step_has_still_started(clock):
    await map_settled(boom, range(3), limiter=Limiter(rate=Rate(1)))
    assert now() == 2


async def test_a_first_rate_counts_a_job_that_a_worker_went_straight_on_to(clock):
    limit, probe = Limiter(1), Probe()
    async with background() as tasks:
        await tasks.start(0, for_each, probe, range(3), limiter=limit)
        await anyio.sleep(1.5)
        limit.rate = Rate(1, per=10)
    # A worker that goes straight on does not read the clock, and its job then counts from 1.5.
    assert probe.times in ([0, 1, 11], [0, 1, 11.5])


async def test_a_new_overall_rate_counts_the_cost_of_a_running_job(clock):
    limit = Limiter(per_key_rate=Rate(99, unit="tokens"))
    async with limit.slot(key=None, cost=tokens(5)):
        limit.rate = Rate(5, per=10, unit="tokens")
    await limit.run(echo, key=None, cost=tokens(1))
    assert now() == 10


# An estimate fills the window while its job runs. So in the long run no schedule can use more
# than 93.7% of the quota if jobs take one second, or 88.2% if they take two.
@pytest.mark.parametrize(("seconds", "used"), [(1, 0.92), (2, 0.86)])
@pytest.mark.parametrize(("keyed", "spread"), [(False, 0), (False, 0.5), (True, 0.5)])
async def test_a_smooth_rate_spends_what_corrections_give_back(
    asyncio_clock, seconds, used, keyed, spread
):
    async def job(_):
        starts.append(now())
        await anyio.sleep(seconds * chance.uniform(1 - spread, 1 + spread))
        current_job().correct_cost(tokens=2000)

    rate, starts, chance = Rate(600_000, per=60, unit="tokens", smooth=True), [], random.Random(0)
    limit = Limiter(256, per_key_rate=rate) if keyed else Limiter(256, rate=rate)
    with anyio.move_on_after(300):
        await for_each(job, itertools.count(), limiter=limit, cost=tokens(10_000), key="k")
    assert len(starts) * 2000 / (5 * 600_000) > used
    assert all(b - a >= 60 - 1e-6 for a, b in zip(starts, starts[300:], strict=False))


async def test_what_a_correction_gives_back_is_not_saved_up_for_a_burst(clock):
    async def job(_):
        await anyio.sleep(20)
        current_job().correct_cost(tokens=0)

    limit, probe = Limiter(rate=Rate(60, per=60, unit="tokens", smooth=True)), Probe(0)
    await for_each(job, range(10), limiter=limit, cost=tokens(1))
    await anyio.sleep(2)
    await for_each(probe, range(3), limiter=limit, cost=tokens(1))
    assert probe.times == [31, 32, 33]
