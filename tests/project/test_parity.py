"""Each row of the tables in docs/migrating.md, and each pitfall listed there."""

import math
import threading
from functools import partial

import anyio
import pytest
from helpers import Probe, background, boom, echo
from loops import now, settle
from outcome import Value

from runpool import (
    Aborted,
    Bucket,
    Deadlock,
    JobCancelled,
    Limiter,
    Queue,
    QueueClosed,
    QueueFull,
    Rate,
    Retry,
    current_job,
    in_thread,
    map_concurrent,
    map_settled,
)


class TestLimitAndMap:
    async def test_limit_counts_and_clear_queue(self, clock):
        limit, probe = Limiter(1), Probe()
        assert await limit.run(echo, 1) == await limit(echo)(1) == 1
        async with background() as tasks:
            for item in range(3):
                await tasks.start(item, limit.run, probe, item)
            assert (limit.active_count, limit.pending_count, limit.clear_queue()) == (1, 2, 2)
        assert probe.items == [0]

    async def test_maps_and_their_default_cap(self, clock):
        capped, uncapped = Probe(), Probe()
        assert await map_concurrent(capped, range(40)) == list(range(40))
        assert (await map_settled(uncapped, range(40), concurrency=math.inf))[39] == Value(39)
        assert (capped.peak, uncapped.peak) == (32, 40)

    async def test_signal_and_index(self, clock):
        async def job(seconds):
            await anyio.sleep(seconds)
            return current_job().index

        with pytest.raises(Aborted) as caught:
            await map_concurrent(job, [9, 1], cancel_scope=anyio.move_on_after(2))
        assert caught.value.finished == {1: Value(1)}


class TestPQueue:
    async def test_add_add_all_priority_id_set_priority_and_signal(self, clock):
        probe = Probe()
        async with Queue(1, paused=True) as queue:
            group = queue.group().add_all([partial(probe, "a"), partial(probe, "b")])
            queue.add(probe, "high", priority=1)
            queue.add(probe, "raised", id="r").priority = 2
            queue.add(probe, "cancelled").cancel()
            queue.resume()
            assert await group == ["a", "b"]
        assert probe.items == ["raised", "high", "a", "b"]

    async def test_concurrency_timeout_auto_start_pause_start_and_clear(self, clock):
        probe = Probe(5)
        async with Queue(1, timeout=9, paused=True) as queue:
            jobs = [queue.add(probe, item) for item in range(4)]
            queue.concurrency, queue.timeout = 2, 1
            queue.resume()
            await settle()
            queue.pause()
            for job in jobs[:2]:
                with pytest.raises(TimeoutError):
                    await job
            assert queue.clear() == 2
        assert probe.starts == [(0, 0), (1, 0)]

    @pytest.mark.parametrize(
        ("rate", "times"),
        [
            (Bucket(2, refill=2, every=10), [0, 9, 10, 10]),
            (Rate(2, per=10), [0, 9, 10, 19]),
            (Rate(2, per=10, from_finish=True), [0, 9, 11, 20]),
        ],
    )
    async def test_interval_cap_strict_and_carryover(self, clock, rate, times):
        probe = Probe()
        async with Queue(limiter=Limiter(rate=rate)) as queue:
            queue.add(probe)
            await anyio.sleep(9)
            queue.group().add_all([probe] * 3)
        assert probe.times == times

    async def test_size_pending_size_by_and_running_tasks(self, clock):
        async with Queue(1) as queue:
            for priority in (0, 1, 1):
                queue.add(anyio.sleep, 1, priority=priority)
            assert (queue.pending_count, queue.active_count) == (2, 1)
            assert [(job.status, job.priority) for job in queue.jobs()] == [
                ("running", 0),
                ("waiting", 1),
                ("waiting", 1),
            ]

    async def test_is_paused_is_rate_limited_is_saturated_and_events(self, clock):
        kinds = set()
        async with Queue(limiter=Limiter(rate=Rate(1))) as queue:
            queue.subscribe(lambda event: kinds.add(event.kind))
            queue.group().add_all([echo, echo])
            stats = queue.statistics()
        assert (stats.paused, stats.rate_limited, stats.saturated) == (False, True, True)
        assert kinds >= {"queued", "started", "empty", "idle", "rate_limited", "rate_cleared"}

    @pytest.mark.parametrize(
        ("predicate", "time"),
        [
            (lambda stats: stats.pending == 0, 20),
            (lambda stats: stats.active == 0, 1),
            (lambda stats: stats.pending < 2, 10),
            (lambda stats: stats.rate_limited, 0),
            (lambda stats: not stats.rate_limited, 20),
        ],
    )
    async def test_on_empty_on_pending_zero_and_the_like(self, clock, predicate, time):
        async with Queue(limiter=Limiter(rate=Rate(1, per=10))) as queue:
            queue.group().add_all([Probe()] * 3)
            await queue.wait_until(predicate)
            assert now() == time


class TestRateQueue:
    @pytest.mark.parametrize(
        ("limit", "times"),
        [
            (partial(Limiter, 2), [0, 0, 1]),
            (partial(Limiter, rate=Rate(1, per=0.25)), [0, 0.25, 0.5]),
            (partial(Limiter, rate=Rate(2, per=5)), [0, 0, 5]),
            (partial(Limiter, rate=Bucket(2, refill=2, every=7)), [0, 0, 7]),
        ],
    )
    async def test_max_concurrent_min_time_max_per_interval_and_reservoir(
        self, clock, limit, times
    ):
        probe = Probe()
        await map_concurrent(limit()(probe), times)
        assert probe.times == times

    async def test_increment_reservoir_and_cancel_by_id(self, clock):
        limit, probe = Limiter(rate=Bucket(1)), Probe()
        async with Queue(limiter=limit) as queue:
            for name in "abc":
                queue.add(probe, name, id=name)
            assert queue.cancel("b")
            await anyio.sleep(5)
            limit.refill(1)
        assert probe.starts == [("a", 0), ("c", 5)]

    async def test_priority_weight_timeout_and_retry(self, clock):
        probe = Probe(5)
        async with Queue(2, paused=True, on_error=lambda *_: None) as queue:
            queue.add(probe, "low", timeout=1, retry=Retry(2, backoff=3, jitter=False))
            queue.add(probe, "high", priority=1, weight=2)
            queue.resume()
        assert probe.starts == [("high", 0), ("low", 5), ("low", 9)]

    async def test_high_water_and_strategy(self, clock):
        async with (
            Queue(1, max_pending=1) as strict,
            Queue(1, max_pending=1, overflow="evict") as leaky,
        ):
            jobs = [queue.add(Probe()) for queue in (strict, strict, leaky, leaky, leaky)]
            with pytest.raises(QueueFull):
                strict.add(echo)
            await strict.put(echo)
            assert (now(), jobs[3].status) == (1, "cancelled")


class TestAsyncQueue:
    async def test_push_unshift_length_and_drain(self, clock):
        probe, drained = Probe(), []
        async with Queue(1) as queue:
            queue.subscribe(lambda event: event.kind == "idle" and drained.append(now()))
            job = queue.add(probe, "a")
            queue.add(probe, "b")
            queue.add(probe, "c", front=True)
            queue.add(probe, "d", front=True)
            assert (queue.pending_count, await job) == (3, "a")
            await queue.join()
        assert (probe.items, drained) == (["a", "d", "c", "b"], [4])


class TestTaskQueueLib:
    async def test_max_len_refills_a_free_slot_at_once(self, clock):
        probe = Probe(lambda item: item)
        async with Queue(2) as queue:
            for item in (5, 1, 1):
                queue.add(probe, item)
        assert probe.times == [0, 0, 1]

    async def test_plain_functions(self, real_clock):
        async with Queue() as queue:
            assert await queue.add(in_thread(threading.get_ident)) != threading.get_ident()

    async def test_a_group_per_key(self, clock):
        async with Queue(1) as queue:
            groups = {key: queue.group().add_all([partial(echo, key)] * 2) for key in "ab"}
            assert (await groups["b"], await groups["a"]) == (["b", "b"], ["a", "a"])

    async def test_unshift_n_and_clear_queue(self, clock):
        async with Queue(paused=True) as queue:
            jobs = [queue.add(echo, priority=(item == 4 and 1) or 0) for item in range(5)]
            assert (queue.clear(0), queue.clear(3), queue.jobs()) == (0, 3, jobs[2:4])
            assert queue.clear() == 2

    async def test_steps_and_stopping_from_one(self, clock):
        steps, probe = [], Probe(lambda item: 3 if item == 0 else 1)

        def on_step(outcomes):
            steps.append([each.value for each in outcomes])
            if stop:
                group.cancel()

        async with Queue(2) as queue:
            stop, group = False, queue.group(step=2, on_step=on_step)
            group.add_all(partial(probe, item) for item in range(5))
            await queue.join()
            assert steps == [[0, 1], [2, 3]]
            await group
            stop, group = True, queue.group(step=2, on_step=on_step)
            with pytest.raises(JobCancelled):
                await group.add_all(partial(probe, item) for item in range(5, 50))
        assert (steps[2:], probe.items[5:]) == ([[4], [5, 6]], [5, 6, 7, 8][: len(probe.items) - 5])
        assert len(probe.items) <= 8


class TestPitfalls:
    async def test_an_uncaught_failure_is_logged_and_raised_once(self, clock, caplog):
        with pytest.raises(ExceptionGroup) as caught:
            async with Queue() as queue:
                queue.add(boom)
                later = queue.add(Probe(), "later")
                await settle()
                assert len(caplog.records) == 1
        assert (len(caught.value.exceptions), await later) == (1, "later")

    async def test_add_all_leaves_nothing_in_the_background(self, clock):
        probe = Probe(9)
        async with Queue() as queue:
            with pytest.raises(ValueError):
                await queue.group().add_all([probe, Probe(fail={None})])
            assert (probe.running, queue.active_count, now()) == (0, 0, 1)

    async def test_join_on_a_paused_queue_does_not_hang(self, clock):
        async with Queue() as queue:
            queue.add(echo)
            queue.pause()
            with pytest.raises(Deadlock, match="resume"):
                await queue.join()
            queue.resume()

    async def test_join_can_be_called_again_and_again(self, clock):
        async with Queue() as queue:
            for time in (1, 2):
                queue.add(anyio.sleep, 1)
                await queue.join()
                await queue.join()
                assert now() == time
            queue.add(anyio.sleep, 1)
        assert now() == 3

    async def test_wait_until_ends_with_the_queue_or_a_deadline(self, clock):
        async with background() as tasks, Queue() as queue:
            await tasks.start(0, queue.wait_until, lambda stats: stats.failed)
            with anyio.move_on_after(1):
                await queue.wait_until(lambda stats: stats.rate_limited)
        assert isinstance(tasks.errors[0], QueueClosed)

    async def test_put_checks_and_adds_in_one_step(self, clock):
        sizes = []
        async with background() as tasks, Queue(1, max_pending=2) as queue:
            queue.subscribe(lambda _: sizes.append(queue.pending_count))
            for item in range(20):
                tasks.group.start_soon(queue.put, Probe(), item)
            await queue.wait_until(lambda stats: stats.active + stats.pending == 3)
        assert (max(sizes), queue.statistics().succeeded) == (2, 20)

    async def test_rate_limited_follows_the_clock_on_a_paused_queue(self, clock):
        async with Queue(limiter=Limiter(rate=Rate(1, per=10))) as queue:
            await queue.add(echo)
            queue.add(echo)
            queue.pause()
            await queue.wait_until(lambda stats: not stats.rate_limited)
            assert now() == 10
            queue.resume()

    async def test_clear_settles_every_job(self, clock):
        async with Queue(paused=True) as queue:
            job = queue.add(echo)
            queue.clear()
            with pytest.raises(JobCancelled):
                await job
