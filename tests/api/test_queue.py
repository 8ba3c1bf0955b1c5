import asyncio
import contextvars
import gc
import math
import traceback
import weakref

import anyio
import pytest
from helpers import Probe, background, boom, checkpoints, echo, idle, notes
from loops import now, settle, task_count

from runpool import (
    Deadlock,
    JobCancelled,
    Limiter,
    Queue,
    QueueClosed,
    QueueFull,
    Rate,
    Retry,
    RetryAfter,
    current_job,
    for_each,
)


async def result(job):
    return await job


async def test_a_job_can_be_awaited_any_number_of_times_even_after_the_block(clock):
    async with Queue(1) as queue:
        good, bad = queue.add(Probe(), "x"), queue.add(boom)
        assert (good.status, bad.status, good.id, bad.id) == (
            "running",
            "waiting",
            "job-0",
            "job-1",
        )
        assert await good == await good == "x"
        depths = []
        for _ in range(3):
            with pytest.raises(ValueError) as caught:
                await bad
            depths.append(len(traceback.extract_tb(caught.value.__traceback__)))
    with checkpoints():
        assert await good == "x"
    assert (good.status, bad.status, len(set(depths))) == ("succeeded", "failed", 1)
    assert (repr(good), good.cancel()) == ("<Job 'job-0': succeeded>", False)


async def test_a_job_is_an_awaitable_to_asyncio_too(asyncio_clock):
    async with Queue() as queue:
        assert await asyncio.gather(queue.add(echo, 1), queue.add(echo, 2)) == [1, 2]


async def test_waiting_jobs_take_no_tasks_and_an_idle_queue_keeps_no_workers(clock):
    async with Queue(3) as queue:
        before = task_count()
        for item in range(500):
            queue.add(Probe(), item)
        await settle()
        assert task_count() == before + 3
        assert "3 active, 497 pending" in repr(queue)
        await queue.join()
        await settle()
        assert task_count() == before


async def test_a_job_runs_in_the_context_that_it_was_added_in(clock):
    var = contextvars.ContextVar("var")

    async def job():
        return var.get(), current_job().id, current_job().index, var.set("changed").old_value

    async with Queue(1) as queue:
        jobs = [var.set(name) and queue.add(job, id=name) for name in "ab"]
    assert [await job for job in jobs] == [("a", "a", 0, "a"), ("b", "b", 1, "b")]


async def test_a_job_that_pauses_the_queue(clock):
    probe = Probe()

    async def pauser():
        queue.pause()

    async with Queue(5) as queue:
        queue.add(pauser)
        for item in range(20):
            queue.add(probe, item)
        await anyio.sleep(10)
        assert (probe.starts, queue.pending_count, queue.statistics().paused) == ([], 20, True)
        queue.resume()
    assert probe.starts == [(item, 10 + item // 5) for item in range(20)]


async def test_timed_pauses_overlap_and_spare_the_limiters_other_users(clock):
    limit, probe = Limiter(5), Probe()
    queue = Queue(limiter=limit)
    queue.pause(2)
    async with queue:
        queue.add(probe, "queued")
        queue.pause(5)
        queue.pause(3)
        await limit.run(probe, "direct")
        await queue.join()
        queue.pause(1)
        queue.pause()
        queue.pause(2)
        queue.add(probe, "later")
        await anyio.sleep(10)
        queue.resume()
    assert probe.starts == [("direct", 0), ("queued", 5), ("later", 16)]


async def test_resume_ends_the_pause_of_a_retry_after(clock):
    async def job():
        if current_job().attempt == 1:
            raise RetryAfter(60)

    async with Queue(retry=Retry()) as queue:
        queue.add(job)
        await anyio.sleep(1)
        assert queue.statistics().paused
        queue.resume()
    assert now() == 1


async def test_clear_fails_awaiters_and_lets_producers_go_on(clock):
    probe = Probe(10)
    async with background() as tasks, Queue(1, max_pending=5) as queue:
        queue.add(probe, "running")
        for item in range(5):
            await tasks.start(item, result, queue.add(probe, item))
        await tasks.start("producer", queue.put, probe, "put")
        assert queue.clear() == 5
        await settle()
        assert queue.pending_count == 1
    assert [tasks.errors[item].reason for item in range(5)] == ["the queue was cleared"] * 5
    assert probe.items == ["running", "put"]
    assert (queue.statistics().cancelled, queue.statistics().failed) == (5, 0)


async def test_producers_take_turns_and_a_cancelled_one_adds_nothing(clock):
    probe = Probe()
    async with background() as tasks, Queue(1, max_pending=1) as queue:
        for item in range(6):
            await tasks.start(item, queue.put, probe, item)
        tasks.scopes[2].cancel()
        await queue.put(probe, "last")
        assert (now(), queue.pending_count) == (4, 1)
    assert probe.items == [0, 1, 3, 4, 5, "last"]


async def test_a_blocked_producer_learns_that_the_queue_has_closed(clock):
    async with background() as tasks:
        with anyio.move_on_after(1):
            async with Queue(1, max_pending=1) as queue:
                for item in range(4):
                    await tasks.start(item, queue.put, anyio.sleep, 9)
    assert {name: type(error) for name, error in tasks.errors.items()} == dict.fromkeys(
        [2, 3], QueueClosed
    )


async def test_eviction_takes_the_oldest_of_the_lowest_priority(clock):
    async with Queue(1, max_pending=3, overflow="evict") as queue:
        queue.add(anyio.sleep, 1, priority=-9)
        jobs = {name: queue.add(echo, priority=int(name[1])) for name in ("a1", "b0", "c0", "d1")}
        jobs["a1"].priority = -1
        jobs |= {"e0": queue.add(echo), "low": queue.add(echo, priority=-1)}
        invalid = queue.add(echo, weight=2)
        with pytest.raises(ValueError):
            await invalid
        with pytest.raises(JobCancelled, match="evicted"):
            await jobs["b0"]
    assert [name for name, job in jobs.items() if job.status == "succeeded"] == ["c0", "d1", "e0"]


async def test_a_job_that_backs_off_can_be_evicted(clock):
    async with Queue(1, max_pending=1, overflow="evict") as queue:
        flaky = queue.add(Probe(fail={None}), retry=Retry(backoff=50))
        queue.add(echo), queue.add(anyio.sleep, 5)
        await anyio.sleep(2)
        assert flaky.status == "retrying"
        queue.add(echo)
        assert flaky.status == "cancelled"


async def test_cancelling_a_running_job_frees_its_slot_after_clean_up_and_only_it(clock):
    async def job():
        try:
            await anyio.sleep(100)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(2)

    probe = Probe()
    async with Queue(1, retry=Retry()) as queue:
        first, second = queue.add(job), queue.add(probe, 2)
        await anyio.sleep(1)
        assert queue.cancel(first.id)
        with pytest.raises(JobCancelled):
            await first
        assert (await second, probe.times, first.status) == (2, [3], "cancelled")
        assert not queue.cancel(first.id)


async def test_a_cancelled_job_that_returns_has_succeeded_and_one_that_raises_has_failed(clock):
    async def job(fail):
        queue.cancel(current_job().id)
        assert not fail
        return "kept"

    async with Queue(1, retry=Retry(backoff=9)) as queue:
        jobs = [queue.add(job, False), queue.add(job, True), queue.add(Probe(), "next")]
        with pytest.raises(AssertionError):
            await jobs[1]
    assert (await jobs[0], await jobs[2], now()) == ("kept", "next", 1)


async def test_cancelling_an_awaiter_leaves_the_job_alone(clock):
    async with Queue() as queue:
        job = queue.add(Probe(5), "x")
        with anyio.move_on_after(1):
            await job
    assert await job == "x"


async def test_on_error_receives_a_failure_instead_of_the_block(clock, caplog):
    seen = []
    async with Queue(on_error=lambda job, error: seen.append((job, error.args))) as queue:
        job = queue.add(boom, 1)
        queue.add(Probe(9)).cancel()
    assert (seen, caplog.records) == ([(job, (1,))], [])


async def test_an_error_in_on_error_ends_the_queue(clock):
    with pytest.raises(ZeroDivisionError) as caught:
        async with Queue(on_error=lambda *_: 1 / 0) as queue:
            queue.add(boom)
            await anyio.sleep_forever()
    assert isinstance(caught.value.__context__, ValueError)


async def test_only_unreceived_failures_are_raised_at_the_end(clock, caplog):
    with pytest.raises(ExceptionGroup, match=r"^1 queue job") as caught:
        async with Queue(1) as queue:
            awaited, late = queue.add(Probe(fail={0}), 0), queue.add(boom, "late")
            queue.add(boom, "lost")
            with pytest.raises(ValueError):
                await awaited
            await queue.join()
            with pytest.raises(ValueError):
                await late
    assert [error.args for error in caught.value.exceptions] == [("lost",)]
    assert [record.exc_info[1].args for record in caplog.records] == [("late",), ("lost",)]


async def test_the_first_hundred_failures_are_raised_with_the_count(clock):
    with pytest.raises(ExceptionGroup, match=r"^250 queue job") as caught:
        async with Queue(1) as queue:
            for item in range(250):
                queue.add(boom, item)
    assert [error.args[0] for error in caught.value.exceptions] == list(range(100))


async def test_a_failure_past_the_first_hundred_is_not_lost_when_those_are_received(clock):
    with pytest.raises(ExceptionGroup, match=r"^1 queue job"):
        async with Queue() as queue:
            jobs = [queue.add(boom) for _ in range(100)]
            queue.add(boom)
            await queue.join()
            gc.collect()
            for job in jobs:
                with pytest.raises(ValueError):
                    await job


async def test_the_bodys_error_cancels_the_jobs_and_leaves_bare(clock):
    probe = Probe(9)
    with pytest.raises(KeyError) as caught:
        async with Queue(1) as queue:
            jobs = [queue.add(boom, "early"), queue.add(probe, 1), queue.add(probe, 2)]
            await anyio.sleep(1)
            raise KeyError
    assert (probe.items, probe.cancelled, now()) == ([1], [1], 1)
    assert "ValueError: early" in notes(caught.value)
    for job in jobs[1:]:
        with pytest.raises(JobCancelled, match="stopped"):
            await job


@pytest.mark.parametrize("body", ["sleeps", "awaits another", "ends"])
async def test_fail_fast_cancels_the_block_and_raises_bare(clock, body):
    probe = Probe(lambda item: item, fail={1})
    with pytest.raises(ValueError) as caught:
        async with Queue(2, fail_fast=True) as queue:
            jobs = [queue.add(probe, item) for item in (1, 5, 6)]
            if body != "ends":
                await (jobs[2] if body == "awaits another" else anyio.sleep_forever())
    assert (probe.items, probe.cancelled, now(), notes(caught.value)) == ([1, 5], [5], 1, "")


async def test_an_exit_request_in_a_job_ends_the_block_bare(clock):
    async def job():
        raise SystemExit

    with pytest.raises(SystemExit):
        async with Queue() as queue:
            queue.add(job)
            await anyio.sleep_forever()


async def test_adding_just_after_a_cancellation_is_no_error(clock):
    with anyio.CancelScope() as scope:
        async with Queue() as queue:
            scope.cancel()
            job = queue.add(boom)
    assert (scope.cancelled_caught, job.status) == (True, "cancelled")


async def test_the_block_ends_once_accepted_work_has_settled(clock):
    with checkpoints():
        async with Queue():
            pass
    async with Queue() as queue:
        queue.add(anyio.sleep, 1)
        await anyio.sleep(1)

    async def flaky():
        assert current_job().attempt == 2

    async with Queue() as queue:
        job = queue.add(flaky, retry=Retry(backoff=5, jitter=False))
        await anyio.sleep(1)
    assert (job.status, now()) == ("succeeded", 6)


async def test_jobs_add_jobs(clock):
    depths = []

    async def visit(depth):
        depths.append(depth)
        await anyio.sleep(1)
        for _ in range(3 if depth < 5 else 0):
            queue.add(visit, depth + 1)

    async with Queue(4) as queue:
        queue.add(visit, 1)
    assert len(depths) == 121


async def test_weights_count_against_the_queues_cap_and_the_limiters(clock):
    probe = Probe()
    async with Queue(4, limiter=Limiter(5)) as queue:
        jobs = [queue.add(probe, weight, weight=weight) for weight in (3, 2, 1, 4, 1)]
        queue.concurrency = 3
        with pytest.raises(ValueError, match="never fit a concurrency of 3"):
            await jobs[3]
    assert probe.starts == [(3, 0), (2, 1), (1, 1), (1, 2)]


async def test_a_heavy_job_that_waits_for_its_queue_does_not_block_the_limiter(clock):
    limit, probe = Limiter(9), Probe(5)
    async with background() as tasks, Queue(2, limiter=limit) as queue:
        queue.add(probe, "a")
        heavy = queue.add(probe, "heavy", weight=2)
        queue.add(probe, "b")
        await tasks.start(0, limit.run, probe, "direct")
        await anyio.sleep(1)
        heavy.cancel()
    assert sorted(probe.starts) == [("a", 0), ("b", 1), ("direct", 0)]


async def test_concurrency_follows_the_limiter_until_it_is_set(clock):
    limit = Limiter(3)
    assert Queue().concurrency == 32
    async with Queue(limiter=limit) as queue:
        limit.concurrency = 50
        assert queue.concurrency == 50
        queue.concurrency = 2
        limit.concurrency = 60
        assert queue.concurrency == 2


async def test_jobs_lists_running_then_waiting_with_times(clock):
    async with Queue(1, timeout=10) as queue:
        await anyio.sleep(2)
        first = queue.add(anyio.sleep, 5)
        low, high = queue.add(anyio.sleep, 1, timeout=math.inf), queue.add(echo, priority=1)
        await anyio.sleep(3)
        queue.timeout = 1
        assert queue.jobs() == [first, high, low]
        assert [(j.priority, j.started_at, j.time_left) for j in queue.jobs()[:2]] == [
            (0, 2, 7),
            (1, None, None),
        ]
        with pytest.raises(RuntimeError, match="only while a job waits"):
            first.priority = 1
    stats = queue.statistics()
    assert (stats.succeeded, stats.mean_wait, stats.mean_run) == (3, pytest.approx(10 / 3), 2)


async def test_a_parked_jobs_priority_can_be_changed(clock):
    probe = Probe()
    async with Queue(limiter=Limiter(per_key=1)) as queue:
        jobs = [queue.add(probe, item, key="k") for item in range(4)]
        jobs[3].priority = 1
        jobs[1].priority = -1
    assert probe.items == [0, 3, 2, 1]


async def test_wait_until_sees_a_passing_state_and_raises_the_predicates_error(clock):
    async with Queue(1) as queue:
        for _ in range(5):
            queue.add(echo)
        assert (await queue.wait_until(lambda stats: stats.succeeded == 2)).succeeded == 2
        with checkpoints():
            await queue.wait_until(lambda stats: True)
        with pytest.raises(ZeroDivisionError):
            await queue.wait_until(lambda stats: 1 / 0)
    with pytest.raises(QueueClosed):
        await queue.wait_until(lambda stats: False)


async def test_events_and_counts_are_the_queues_own(clock):
    limit, events = Limiter(5, rate=Rate(9)), []
    queue = Queue(limiter=limit)
    queue.subscribe(events.append)
    async with queue:
        await limit.run(echo)
        queue.add(echo, id="mine")
    assert [event.kind for event in events] == ["queued", "started", "empty", "succeeded", "idle"]
    assert events[0].job.id == "mine"
    assert (queue.statistics().succeeded, limit.statistics().succeeded) == (1, 2)


@pytest.mark.parametrize("kind", ["queued", "started", "retrying"])
async def test_a_subscriber_may_cancel_the_job_that_it_hears_of(clock, kind):
    async with Queue(retry=Retry()) as queue:
        queue.subscribe(lambda event: event.kind == kind and queue.cancel(event.job.id))
        job = queue.add(Probe(fail={None}))
    assert (job.status, now()) == ("cancelled", kind == "retrying")


async def test_clearing_the_limiter_cancels_the_queues_waiting_jobs(clock):
    limit = Limiter(1)
    async with Queue(limiter=limit) as queue:
        jobs = [queue.add(Probe()) for _ in range(3)]
        assert limit.clear_queue() == 2
    assert [job.status for job in jobs] == ["succeeded", "cancelled", "cancelled"]
    assert idle(limit)


@pytest.mark.parametrize("nested", [False, True])
async def test_join_from_one_of_its_own_jobs(clock, nested):
    async with Queue() as queue:
        job = queue.add(for_each, Queue.join, [queue]) if nested else queue.add(queue.join)
        with pytest.raises(Deadlock):
            await job


async def test_leaving_from_the_task_that_paused(clock):
    with pytest.raises(Deadlock, match=r"leaving the block.*resume\(\)"):
        async with Queue(paused=True) as queue:
            job = queue.add(echo)
    assert job.status == "cancelled"


async def test_a_chain_of_jobs_that_each_await_the_next(clock):
    async def link(more):
        await (queue.add(link, more - 1) if more else echo())

    async with Queue(300, on_error=lambda *_: None) as queue:
        with pytest.raises(Deadlock):
            await queue.add(link, 300)
        await queue.join()
        await queue.add(link, 299)


async def test_adding_while_the_block_closes_runs_the_job_or_is_refused(clock):
    async def adder(turns):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        jobs.append(queue.add(echo))

    jobs, refused = [], []
    for turns in range(12):
        async with background() as tasks:
            async with Queue() as queue:
                tasks.group.start_soon(tasks.start, turns, adder, turns)
        refused += tasks.errors.values()
    assert {job.status for job in jobs} <= {"succeeded"}
    assert {type(error) for error in refused} == {QueueClosed}


async def test_the_pauser_learns_of_a_job_that_is_added_while_it_joins(clock):
    async def adds():
        await anyio.sleep(1)
        queue.add(echo)
        await anyio.sleep(9)

    async with Queue() as queue:
        queue.add(adds)
        await settle()
        queue.pause()
        with pytest.raises(Deadlock):
            await queue.join()
        assert now() == 1
        queue.resume()


async def test_a_pause_by_another_task_or_with_nothing_waiting_is_no_deadlock(clock):
    async def pauser():
        queue.pause()
        await anyio.sleep(5)
        queue.resume()

    async with Queue(paused=True):
        pass
    async with background() as tasks, Queue() as queue:
        await tasks.start(0, pauser)
        queue.add(echo)
    assert now() == 5


@pytest.mark.parametrize("wait", ["room", "job", "group"])
@pytest.mark.parametrize("shared", [False, True])
async def test_every_running_job_waiting_for_what_cannot_start(clock, wait, shared):
    async def parent(delay):
        await anyio.sleep(delay)
        if wait == "room":
            await queue.put(echo)
            await queue.put(echo)
        else:
            await (queue.add(echo) if wait == "job" else queue.group().add_all([echo]))

    options = {"concurrency": 9, "limiter": Limiter(2)} if shared else {"concurrency": 2}
    async with Queue(**options, max_pending=1 if wait == "room" else None) as queue:
        first, last = queue.add(parent, 1), queue.add(parent, 2)
        with pytest.raises(Deadlock):
            await last
    assert first.status == "succeeded"


async def test_a_job_may_await_a_job_that_can_start_but_not_itself(clock):
    async def parent():
        return await queue.add(Probe(), "child")

    async with Queue(2) as queue:
        assert await queue.add(parent) == "child"
        job = queue.add(lambda: result(job))
        with pytest.raises(Deadlock):
            await job


async def test_misuse_harms_no_accepted_job(clock):
    queue = Queue(1, max_pending=1)
    with pytest.raises(QueueClosed, match="not been entered"):
        queue.add(echo)
    async with queue:
        job = queue.add(Probe(), 1, id=7)
        with pytest.raises(ValueError, match="id 7 belongs to a job"):
            queue.add(echo, id=7)
        with pytest.raises(TypeError, match="id must be hashable"):
            queue.add(echo, id=[])
        other = queue.add(echo, 2)
        with pytest.raises(QueueFull, match="put"):
            queue.add(echo)
        assert (await job, await other, await queue.add(echo, 3, id=7)) == (1, 2, 3)
    with pytest.raises(QueueClosed, match="has closed"):
        await queue.put(echo)
    with pytest.raises(RuntimeError, match="only once"):
        await queue.__aenter__()


async def test_adding_from_a_thread_is_refused(real_clock):
    async with Queue() as queue:
        with pytest.raises(RuntimeError, match="from_thread"):
            await anyio.to_thread.run_sync(queue.add, echo)
        job = await anyio.to_thread.run_sync(anyio.from_thread.run_sync, queue.add, echo, 1)
    assert await job == 1


async def test_asyncios_plain_callbacks_may_add_jobs_and_steer(asyncio_clock):
    limit, probe, loop = Limiter(1, rate=Rate(1, per=5)), Probe(), asyncio.get_running_loop()
    async with Queue(limiter=limit) as queue:
        limit.pause()
        for _ in range(2):
            loop.call_later(1, queue.add, probe)
        loop.call_later(2, limit.resume)
        await anyio.sleep(3)
    assert probe.times == [2, 7]


async def test_a_queue_keeps_neither_jobs_nor_arguments_nor_results(clock):
    class Thing:
        pass

    async def job(_):
        await anyio.sleep(1)
        things.add(made := Thing())
        return made

    things = weakref.WeakSet()
    async with Queue(3, max_pending=50, overflow="evict") as queue:
        queue.add(anyio.sleep, 1000)
        for item in range(100):
            things.add(thing := Thing())
            things.add(queue.add(job, thing, id=item, key=thing, priority=item % 3))
        del thing
        await anyio.sleep(500)
        gc.collect()
        assert len(things) == 0


async def test_priority_may_change_just_after_a_grant_or_during_a_backoff(clock):
    async with Queue(1, on_error=lambda *_: None) as queue:
        probe = Probe(0, fail={None})
        job = queue.add(probe, retry=Retry(2, backoff=10, jitter=False))
        job.priority = 1
        await anyio.sleep(1)
        job.priority = 2
    assert (probe.times, job.priority) == ([0, 10], 2)


async def test_a_job_whose_grant_was_taken_back_can_be_evicted(clock):
    async with Queue(1, max_pending=1, overflow="evict") as queue:
        job = queue.add(echo)
        queue.pause(1)
        queue.add(echo)
        assert job.status == "cancelled"


async def test_a_queue_under_a_rate_reuses_its_worker(clock):
    async def job():
        return anyio.get_current_task().name.upper()  # a copy, which ties nothing to the task

    async with Queue(limiter=Limiter(rate=Rate(1))) as queue:
        tasks = await queue.group().add_all([job] * 5)
    assert len(set(tasks)) == 1


async def test_a_child_too_heavy_for_what_its_parent_leaves_free(clock):
    async def parent(weight):
        await queue.add(echo, weight=weight)

    async with Queue(3) as queue:
        await queue.add(parent, 1, weight=2)
        with pytest.raises(Deadlock):
            await queue.add(parent, 2, weight=2)


@pytest.mark.parametrize("jump", [{"priority": 1}, {"front": True}])
async def test_a_late_job_that_comes_first_passes_the_limiters_other_users_too(clock, jump):
    limit, probe = Limiter(1), Probe()
    async with Queue(limiter=limit) as a, Queue(limiter=limit) as b:
        for queue, name in [(a, "running"), (a, "a"), (b, "b")]:
            queue.add(probe, name)
        b.add(probe, "jumps", **jump)
    assert probe.items == ["running", "jumps", "a", "b"]


async def test_a_heavy_job_that_comes_to_the_front_can_close_the_trap(clock):
    async def parent():
        await anyio.sleep(0.5)
        await queue.add(echo)

    async with Queue(2) as queue:
        job = queue.add(parent)
        queue.add(anyio.sleep, 1), queue.add(anyio.sleep, 1), queue.add(echo, weight=2)
        with pytest.raises(Deadlock):
            await job


async def test_a_heavy_jobs_slots_are_not_handed_to_a_single_light_one(clock):
    limit, probe = Limiter(2), Probe()
    async with Queue(limiter=limit) as queue:
        queue.add(anyio.sleep, 1, weight=2)
        await settle()
        limit.resume()  # any call that makes the limiter take stock
        for item in range(4):
            queue.add(probe, item)
    assert probe.times == [1, 1, 2, 2]


async def test_failures_are_counted_and_a_closed_queue_is_let_go_by_its_limiter(clock):
    limit, kinds = Limiter(), []
    async with Queue(limiter=limit, on_error=lambda *_: None) as queue:
        queue.subscribe(listener := lambda event: kinds.append(event.kind))
        queue.add(boom), queue.add(boom)
    assert queue.statistics().failed == limit.statistics().failed == kinds.count("failed") == 2
    listener = weakref.ref(listener)
    del queue
    await settle()
    gc.collect()
    assert listener() is None


@pytest.mark.parametrize("settled", [False, True])
async def test_a_made_up_id_is_never_that_of_another_live_job(clock, settled):
    async with Queue() as queue:
        named = [queue.add(anyio.sleep, 9, id=name) for name in ("job-2", "job-2+")]
        unnamed = queue.add(anyio.sleep, 1)
        if settled:
            await unnamed
        assert queue.cancel(unnamed.id) is not settled
    assert [job.status for job in named] == ["succeeded"] * 2
    assert unnamed.status == ("succeeded" if settled else "cancelled")
