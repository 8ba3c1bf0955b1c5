from functools import partial

import anyio
import pytest
from helpers import Probe, boom, checkpoints, echo, notes
from loops import now
from outcome import Error, Value

from runpool import Deadlock, JobCancelled, Queue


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
