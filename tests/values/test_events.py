import sys

import anyio
import pytest
from helpers import Probe, background, echo
from loops import now

from runpool import Limiter, Queue, Rate, Retry, for_each, map_settled


def record(source):
    events = []
    source.subscribe(lambda event: events.append((event.kind, now())))
    return events


async def test_a_jobs_events_carry_it_and_its_times(clock):
    limit, events = Limiter(1), []
    limit.subscribe(events.append)
    limit.pause(2)
    retry = Retry(2, backoff=5, jitter=False)
    await map_settled(Probe(3, fail={"x"}), "x", limiter=limit, retry=retry, key=str, priority=4)
    assert [(e.kind, e.job and e.job.attempt, e.wait_time, e.run_time) for e in events] == [
        ("queued", 1, None, None),
        ("started", 1, 2, None),
        ("empty", None, None, None),
        ("retrying", 1, 2, 3),
        ("started", 2, 0, None),
        ("empty", None, None, None),
        ("failed", 2, 0, 3),
        ("idle", None, None, None),
    ]
    assert (events[0].job.index, events[0].job.key, events[0].job.priority) == (0, "x", 4)
    assert [e.kind for e in events if isinstance(e.error, ValueError)] == ["retrying", "failed"]


async def test_idle_comes_once_at_the_end_of_a_map(clock):
    limit = Limiter(2)
    events = record(limit)
    await for_each(Probe(), range(6), limiter=limit)
    assert [each for each in events if each[0] == "idle"] == [("idle", 3)]
    assert [kind for kind, _ in events].count("succeeded") == 6


async def test_cancelled_waiters_and_holders_are_reported(clock):
    limit = Limiter(1)
    async with background() as tasks:
        for name in "ab":
            await tasks.start(name, limit.run, anyio.sleep, 9)
        events = record(limit)
        for name in "ba":
            await anyio.sleep(1)
            tasks.scopes[name].cancel()
    assert events == [("cancelled", 1), ("empty", 1), ("cancelled", 2), ("idle", 2)]


async def test_a_job_that_fails_before_it_is_queued_is_reported(clock):
    limit = Limiter(1)
    events = record(limit)
    await map_settled(echo, [0], limiter=limit, weight=2)
    assert events == [("failed", 0)]


async def test_rate_events_mark_when_a_rate_holds_jobs_back(clock):
    for limit in (Limiter(rate=Rate(2, per=10)), Limiter(per_key_rate=Rate(2, per=10))):
        start, events = now(), record(limit)
        await for_each(Probe(), range(3), limiter=limit, key="k")
        rates = [(kind, time - start) for kind, time in events if kind.startswith("rate")]
        assert rates == [("rate_limited", 0), ("rate_cleared", 10)]


async def test_a_subscriber_added_during_a_map_misses_nothing(clock):
    limit = Limiter(1)
    async with background() as tasks:
        await tasks.start(0, for_each, Probe(), range(4), limiter=limit)
        await anyio.sleep(1.5)
        events = record(limit)
    assert [time for kind, time in events if kind == "succeeded"] == [2, 3, 4]


async def test_a_subscribers_error_is_logged_and_harms_nothing(clock, caplog):
    limit, events = Limiter(), []
    stop_failing = limit.subscribe(lambda event: 1 / 0)
    unsubscribe = limit.subscribe(events.append)
    assert await limit.run(echo, 1) == 1
    assert len(caplog.records) == len(events) == 5
    assert "ZeroDivisionError" in caplog.text
    for each in (stop_failing, unsubscribe, unsubscribe):
        each()
    await limit.run(echo)
    assert len(caplog.records) == len(events) == 5


async def test_a_subscriber_may_steer_the_limiter(clock):
    limit, probe = Limiter(1), Probe()

    def steer(event):
        if event.kind == "succeeded":
            limit.concurrency += 1

    limit.subscribe(steer)
    await for_each(probe, range(7), limiter=limit)
    assert probe.times == [0, 1, 1, 2, 2, 2, 2]


async def test_one_listener_leaving_does_not_silence_another(clock):
    looks = []
    async with Queue() as queue:
        events = record(queue)
        queue.add(anyio.sleep, 1)
        await queue.wait_until(lambda stats: looks.append(1) or stats.succeeded)
        seen = len(looks)
        queue.add(anyio.sleep, 1)
    assert (events[-1], len(looks)) == (("idle", 2), seen)


async def test_the_flags_describe_the_one_who_is_asked(clock):
    limit = Limiter(9, rate=Rate(5, unit="t"), per_key_rate=Rate(1, per=9))
    async with Queue(1, limiter=limit) as a, Queue(2, limiter=limit) as b:

        def flags():
            return [(s.rate_limited, s.saturated) for s in (a.statistics(), b.statistics())]

        for queue in (a, a):
            queue.add(anyio.sleep, 0.5, key=None, cost={"t": 2})
        assert flags() == [(False, True), (False, False)]
        b.add(echo, key=None, cost={"t": 5})
        assert flags() == [(False, True), (True, True)]
        await anyio.sleep(5)
        for _ in range(2):
            b.add(echo, key="k", cost={"t": 1})
        await anyio.sleep(1)
        assert flags() == [(False, False), (True, True)]
        assert limit.statistics().rate_limited


async def test_an_exit_request_from_a_subscriber_ends_the_call(clock):
    limit = Limiter()
    limit.subscribe(lambda event: event.kind == "succeeded" and sys.exit())
    with pytest.raises(SystemExit):
        await for_each(Probe(), range(3), limiter=limit, concurrency=1)
    assert (now(), limit.active_count) == (1, 0)


async def test_a_block_that_cannot_wait_and_loses_its_grant_was_never_a_job(asyncio_clock):
    limit = Limiter(1)
    events = record(limit)

    async def block():
        with pytest.raises(anyio.WouldBlock):
            await limit.slot(wait=False).__aenter__()

    async def pause():
        assert limit.active_count == 1
        limit.pause()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(block)
        tasks.start_soon(pause)
    assert events == [("rejected", 0)]


async def test_a_subscriber_from_before_the_first_use_hears_of_the_rate(clock):
    limit = Limiter(1, rate=Rate(1, per=5))
    events = record(limit)
    async with anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(limit.run, anyio.sleep, 10)
    assert [each for each in events if "rate" in each[0]] == [
        ("rate_limited", 0),
        ("rate_cleared", 5),
    ]


async def test_a_map_reads_on_when_a_subscriber_raises_the_cap_as_it_submits(clock):
    limit, probe = Limiter(1), Probe(10)
    limit.subscribe(lambda e: e.job and e.job.index == 1 and setattr(limit, "concurrency", 4))
    await for_each(probe, range(5), limiter=limit)
    assert probe.times == [0, 10, 10, 10, 10]


@pytest.mark.parametrize("kind", ["queued", "started", "succeeded"])
async def test_a_subscribers_exit_request_leaks_no_slot(clock, kind):
    limit = Limiter(1)
    limit.subscribe(lambda event: event.kind == kind and sys.exit())
    with pytest.raises(SystemExit):
        await limit.run(echo)
    assert (limit.active_count, limit.pending_count) == (0, 0)
