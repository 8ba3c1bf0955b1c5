"""Workers fetch items from an async input's reader. Nobody can tell, but by the speed."""

import anyio
import pytest
from anyio.lowlevel import checkpoint
from hypothesis import given
from hypothesis import strategies as st
from loops import BACKENDS, run
from sweep import WAYS, cancel_after, sweep

from runpool import Aborted, map_concurrent, map_settled, stream_concurrent
from runpool._admission.scheduler import Scheduler


async def turns(count):
    for _ in range(count):
        await checkpoint()


async def numbers(count, log):
    for item in range(count):
        log.append(item)
        yield item


async def test_most_items_take_the_short_cut(clock, monkeypatch):
    submitted, submit = [], Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda *args: submitted.append(submit(*args)))
    await map_concurrent(lambda _: checkpoint(), numbers(1000, []), concurrency=10)
    assert len(submitted) < 500


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    plans=st.lists(st.tuples(st.sampled_from([0, 0, 0, 1, 3]), st.integers(0, 3), st.booleans())),
    concurrency=st.integers(1, 5),
    buffer=st.sampled_from([None, 2, 7]),
)
def test_each_item_is_read_by_one_task_only_as_it_can_start(backend, plans, concurrency, buffer):
    async def items():
        for index, (delay, _, _) in enumerate(plans):
            assert index - len(ended) < concurrency
            assert buffer is None or index - len(results) <= buffer
            await turns(delay)
            readers.add(anyio.get_current_task().id)
            yield index

    async def job(index):
        _, length, keeps_task = plans[index]
        started.append(index)
        if keeps_task:  # so that its worker cannot go on to the item that it has asked for
            kept.append(anyio.get_current_task())
        await turns(length)
        ended.append(index)
        return index

    async def main():
        options = {"concurrency": concurrency, "buffer": buffer}
        async with stream_concurrent(job, items(), **options) as stream:
            async for result in stream:
                results.append(result)

    started, ended, results, kept, readers = [], [], [], [], set()
    run(backend, main)
    assert results == sorted(started) == list(range(len(plans))) and len(readers) <= 1


async def test_on_settled_comes_before_the_next_read(clock):
    async def frontier():
        while found:
            yield found.pop()

    def add_the_next(settled):
        found.extend([settled.item + 1] * (settled.item < 5))

    found = [0]
    options = {"concurrency": 1, "on_settled": add_the_next}
    assert len(await map_concurrent(lambda _: checkpoint(), frontier(), **options)) == 6


@pytest.mark.parametrize(("backend", "way"), WAYS)
def test_a_job_that_has_returned_keeps_its_result_whenever_a_cancellation_comes(backend, way):
    async def trial(steps):
        async def job(item):
            await checkpoint()
            returned.add(item)

        async def abort():
            await turns(steps)
            scope.cancel()

        returned, scope = set(), anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(abort)
            try:
                await map_settled(job, numbers(12, []), concurrency=3, cancel_scope=scope)
            except Aborted as aborted:
                assert set(aborted.finished) == returned
        return await cancel_after(steps, way, lambda: map_settled(job, numbers(99, [])), pause=0)

    sweep(backend, trial)


async def test_a_slot_that_comes_free_while_a_worker_asks_is_filled(clock):
    async def job(item):
        if item < 2:
            await anyio.sleep(0.1)
        if item == 1:
            raise ValueError
        if item == 2:
            await has_started.wait()
        if item == 3:
            has_started.set()

    has_started = anyio.Event()
    with anyio.fail_after(1):
        await map_settled(job, numbers(4, []), concurrency=2)
