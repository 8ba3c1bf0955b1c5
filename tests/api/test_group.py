import gc
from functools import partial

import anyio
import pytest
from helpers import Probe, boom, checkpoints, echo, notes
from loops import now
from outcome import Error, Value

from runpool import Deadlock, JobCancelled, Limiter, Queue, QueueFull, Rate


async def test_results_come_in_the_order_added_and_jobs_may_add_more(clock):
    async def adds():
        await anyio.sleep(3)
        group.add(Probe(), "late")

    async with Queue() as queue:
        queue.add(anyio.sleep, 100)
        group = queue.group()
        with checkpoints():
            assert await group == []
        group.add(adds)
        group.add(Probe(), "early")
        await anyio.sleep(2)
        assert repr(group) == "<Group: 1 of 2 done>"
        assert await group == await group == [None, "early", "late"]
        assert (group.done, group.total, now()) == (3, 3, 4)


@pytest.mark.parametrize("awaited_at", [0, 2])
async def test_the_first_failure_in_time_cancels_the_rest(clock, awaited_at, caplog):
    async def bad_clean_up():
        try:
            await anyio.sleep(50)
        finally:
            raise OSError("second")

    probe = Probe(lambda item: item, fail={1})
    async with Queue(3) as queue:
        other, group = queue.add(anyio.sleep, 9), queue.group()
        group.add(bad_clean_up)
        group.add_all(partial(probe, item) for item in (1, 7, 8))
        await anyio.sleep(awaited_at)
        for _ in range(2):
            with pytest.raises(ValueError) as caught:
                await group
        assert (now(), notes(caught.value).count("OSError: second")) == (max(awaited_at, 1), 1)
        assert probe.items == ([1, 7] if awaited_at else [1])
    assert (other.status, caplog.records) == ("succeeded", [])


async def test_settled_lets_every_job_run(clock):
    async with Queue(1) as queue:
        group = queue.group().add_all([boom, partial(echo, 1), echo])
        group.add(echo).cancel()
        results = await group.settled()
    assert results[1:3] == [Value(1), Value(None)]
    assert [type(results[n].error) for n in (0, 3)] == [ValueError, JobCancelled]


async def test_settled_raises_a_deadlock(clock):
    async with Queue() as queue:
        with pytest.raises(Deadlock):
            await queue.group().add_all([queue.join]).settled()


async def test_one_cancelled_job_is_raised_once_the_others_have_finished(clock):
    async with Queue() as queue:
        group = queue.group()
        group.add(echo).cancel()
        other = group.add(anyio.sleep, 5)
        with pytest.raises(JobCancelled):
            await group
        assert other.status == "succeeded"


async def test_the_failure_of_a_group_that_nobody_awaits_is_raised_at_the_end(clock):
    with pytest.raises(ExceptionGroup, match=r"^1 queue job"):
        async with Queue() as queue:
            queue.group().add(boom)


async def test_cancelling_an_awaiter_leaves_the_group_alone(clock):
    async with Queue() as queue:
        group = queue.group().add_all([Probe(5, fail={None}), Probe(9)])
        with anyio.move_on_after(1):
            await group
        await queue.join()
        assert [type(each) for each in await group.settled()] == [Error, Value]


async def test_a_cancelled_group_takes_no_more_work(clock):
    async with Queue() as queue:
        group = queue.group()
        group.cancel()
        assert group.add(boom, id="x").status == "cancelled"
        assert await queue.add(echo, 1, id="x") == 1


async def test_an_error_in_on_step_cancels_the_group_and_is_raised(clock):
    probe = Probe()
    async with Queue(1) as queue:
        group = queue.group(1, lambda _: 1 / 0).add_all([probe] * 3)
        with pytest.raises(ZeroDivisionError):
            await group
    assert len(probe.starts) == 1
    with pytest.raises(ExceptionGroup) as caught:
        async with Queue() as queue:
            queue.group(1, lambda _: 1 / 0).add(echo)
    assert caught.group_contains(ZeroDivisionError)


async def test_on_step_may_add_jobs(clock):
    def more(outcomes):
        if group.total < 3:
            group.add(echo, group.total)

    async with Queue() as queue:
        group = queue.group(2, more)
        group.add(echo, 0)
        assert await group == [0, 1, 2]


async def test_add_all_adds_nothing_if_one_is_no_function(clock):
    async with Queue() as queue:
        group = queue.group()
        with pytest.raises(TypeError):
            group.add_all([echo, 5])
        assert group.total == 0


@pytest.mark.parametrize("ending", ["group kept", "group dropped", "awaiter left", "body raises"])
async def test_no_failure_of_a_group_that_nobody_awaits_is_lost(clock, caplog, ending):
    with pytest.raises((ExceptionGroup, KeyError)) as caught:
        async with Queue(500) as queue:
            group = queue.group().add_all(partial(boom, n) for n in range(500))
            if ending == "awaiter left":
                group.add(anyio.sleep, 2)
                with anyio.move_on_after(1):
                    await group.settled()
            await queue.join()
            if ending == "group dropped":
                del group
                gc.collect()
                assert len(caplog.records) == 400
            if ending == "body raises":
                raise KeyError
    raised = () if ending == "body raises" else caught.value.exceptions
    logged = [record.exc_info[1] for record in caplog.records]
    assert sorted(error.args[0] for error in (*raised, *logged)) == list(range(500))


async def test_failures_that_are_received_late_are_not_logged(clock, caplog):
    async with Queue() as queue:
        group = queue.group().add_all([boom] * 500)
        await queue.join()
        assert len(await group.settled()) == 500
    del group
    gc.collect()
    assert caplog.records == []


@pytest.mark.parametrize("paused", [False, True])
async def test_add_all_adds_all_or_none(clock, paused):
    probe, events, fit = Probe(), [], 3 if paused else 5
    async with Queue(2, max_pending=3, paused=paused) as queue:
        queue.subscribe(events.append)
        group = queue.group()
        for count in (10, fit + 1):
            with pytest.raises(QueueFull):
                group.add_all([probe] * count)
        assert (group.total, queue.jobs()) == (0, [])
        assert [event.kind for event in events] == ["rejected"] * (10 + fit + 1)
        group.add_all([probe] * fit)
        queue.resume()
    assert len(probe.starts) == fit


@pytest.mark.parametrize("bad_option", [False, True])
async def test_add_all_takes_back_jobs_that_a_limiter_leaves_no_room_for(clock, bad_option):
    probe, steps, weights = Probe(), [], iter([1, 0 if bad_option else 1, *[1] * 8])
    async with Queue(9, limiter=Limiter(rate=Rate(1)), max_pending=3) as queue:
        group = queue.group(1, steps.append)
        with pytest.raises(QueueFull):
            group.add_all([probe] * 10, weight=lambda: next(weights))
        assert queue.jobs() == []
        assert len(await group.settled()) == group.done == len(steps) == bad_option
        assert await queue.add(probe, "next") == "next"
    assert probe.starts == [("next", 0)]


async def test_add_all_may_evict(clock):
    async with Queue(1, max_pending=2, overflow="evict") as queue:
        results = await queue.group().add_all([echo] * 5).settled()
    assert [type(each) for each in results] == [Value, Error, Error, Value, Value]
