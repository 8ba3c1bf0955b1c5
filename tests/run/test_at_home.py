"""On asyncio a job is cancelled once, and on both backends no job inherits another's task."""

import asyncio
import contextlib
import contextvars
import subprocess
import sys
import threading
import time
import weakref

import anyio
import anyio.from_thread
import pytest
import trio
from helpers import echo, idle
from loops import now, on_trio, settle

import runpool
from runpool import (
    Aborted,
    JobCancelled,
    Limiter,
    Queue,
    Retry,
    for_each,
    in_thread,
    map_concurrent,
    map_settled,
    stream_concurrent,
)

# Each way runs `job()` through `limit`, and cancels it after one second.


async def by_a_sibling(job, limit):
    async def fail():
        await asyncio.sleep(1)
        raise KeyError

    with pytest.raises(KeyError):
        await for_each(lambda fn: fn(), [job, fail], limiter=limit)


async def by_timeout(job, limit):
    with pytest.raises(TimeoutError):
        await for_each(lambda _: job(), [0], limiter=limit, timeout=1)


async def by_cancel_scope(job, limit):
    with pytest.raises(Aborted):
        await for_each(lambda _: job(), [0], limiter=limit, cancel_scope=anyio.move_on_after(1))


async def by_an_enclosing_scope(job, limit):
    with anyio.move_on_after(1) as scope:
        await for_each(lambda _: job(), [0], limiter=limit)
    assert scope.cancelled_caught


async def by_task_cancel(job, limit):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await for_each(lambda _: job(), [0], limiter=limit)


async def by_cancelling_every_task(job, limit):
    before = asyncio.all_tasks()
    batch = asyncio.create_task(for_each(lambda _: job(), [0], limiter=limit))
    await asyncio.sleep(1)
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await asyncio.wait([batch])
    assert batch.cancelled()


async def by_job_cancel(job, limit):
    async with Queue(limiter=limit) as queue:
        handle = queue.add(job)
        await asyncio.sleep(1)
        handle.cancel()
        with pytest.raises(JobCancelled):
            await handle


async def by_a_scope_around_a_queue(job, limit):
    with anyio.move_on_after(1):
        async with Queue(limiter=limit) as queue:
            queue.add(job)


async def by_leaving_a_stream(job, limit):
    async with stream_concurrent(lambda _: job(), [0], limiter=limit):
        await asyncio.sleep(1)


async def by_the_timeout_of_run(job, limit):
    with pytest.raises(TimeoutError):
        await limit.run(job, timeout=1)


async def by_the_timeout_of_a_wrapper(job, limit):
    with pytest.raises(TimeoutError):
        await limit(job, timeout=1)()


async def through_nested_calls(job, limit):
    inner = limit(job, timeout=99)
    await by_timeout(lambda: for_each(lambda _: inner(), [0]), Limiter())


async def by_one_thing_after_another(job, limit):
    with anyio.move_on_after(2):
        async with Queue(limiter=limit, timeout=1) as queue:
            handle = queue.add(job)
            await asyncio.sleep(1.5)
            handle.cancel()


WAYS = [
    by_a_sibling,
    by_timeout,
    by_cancel_scope,
    by_an_enclosing_scope,
    by_task_cancel,
    by_job_cancel,
    by_a_scope_around_a_queue,
    by_leaving_a_stream,
    by_the_timeout_of_run,
    by_the_timeout_of_a_wrapper,
    through_nested_calls,
    by_one_thing_after_another,
]
EVERY_WAY = pytest.mark.parametrize("way", WAYS)


@pytest.mark.parametrize("way", [*WAYS, by_cancelling_every_task])
async def test_clean_up_that_awaits_finishes_with_the_slot_held(asyncio_clock, way, caplog):
    limit, log = Limiter(5), []

    async def job():
        try:
            await asyncio.sleep(99)
        finally:
            log.append((now(), asyncio.current_task().cancelling()))
            for _ in range(3):
                await asyncio.sleep(1)
            log.append((now(), limit.active_count))

    await way(job, limit)
    assert (log, now(), caplog.text) == ([(1, 1), (4, 1)], 4, "")
    assert idle(limit)
    assert asyncio.current_task().cancelling() == 0


@EVERY_WAY
async def test_a_cancellation_waits_for_the_end_of_a_shield(asyncio_clock, way):
    log = []

    async def job():
        try:
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(2)
                await asyncio.sleep(20)
            log.append(now())
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(9)
            log.append(now())

    await way(job, Limiter())
    assert log == [22, 31]


@EVERY_WAY
async def test_a_job_that_swallows_its_cancellation_ends_after_ten_seconds(
    asyncio_clock, way, caplog
):
    cancelled = []

    async def job():
        for _ in range(3):
            try:
                await asyncio.sleep(99)
            except asyncio.CancelledError:
                cancelled.append(now())
        with anyio.CancelScope(shield=True):
            await asyncio.sleep(5)
        await asyncio.sleep(99)

    await way(job, Limiter())
    assert (cancelled, now()) == ([1, 11, 11], 16)
    assert len(caplog.records) == 1
    assert "clean-up" in caplog.text
    assert asyncio.current_task().cancelling() == 0


@EVERY_WAY
async def test_the_helpers_in_a_jobs_own_task_group_outlast_its_clean_up(asyncio_clock, way):
    log = []

    async def helper():
        try:
            await anyio.sleep_forever()
        finally:
            log.append(("helper", now()))

    async def job():
        async with anyio.create_task_group() as group, Queue():
            group.start_soon(helper)
            try:
                await asyncio.sleep(99)
            finally:
                await asyncio.sleep(2)
                log.append(("cleaned", now()))
        log.append("the cancellation was swallowed")

    await way(job, Limiter())
    assert log == [("cleaned", 3), ("helper", 3)]


@EVERY_WAY
async def test_waiting_for_a_slow_clean_up_takes_few_turns_of_the_loop(asyncio_clock, way):
    loop, turns = asyncio.get_running_loop(), []

    async def child():
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(5)  # the clock jumps only while the loop is idle

    async def job():
        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    look = loop.look
    loop.look = lambda: (turns.append(1), look())
    await way(job, Limiter())
    assert now() == 6
    assert len(turns) < 100


@pytest.mark.parametrize("own", [asyncio.timeout, anyio.fail_after])
async def test_a_timeout_of_the_jobs_own_at_the_same_moment_hides_nothing(asyncio_clock, own):
    log = []

    async def job():
        try:
            with contextlib.suppress(TimeoutError):
                async with contextlib.AsyncExitStack() as stack:
                    if own is asyncio.timeout:
                        await stack.enter_async_context(own(1))
                    else:
                        stack.enter_context(own(1))
                    await asyncio.sleep(99)
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(2)
            log.append(now())

    await by_timeout(job, Limiter())
    assert log == [3]


async def test_what_a_job_has_just_received_is_not_lost(asyncio_clock):
    reply = asyncio.get_running_loop().create_future()

    async def job():
        return await reply

    async with Queue() as queue:
        handle = queue.add(job)
        await settle()
        handle.cancel()
        reply.set_result("kept")
        assert await handle == "kept"


async def test_the_callers_own_cancellation_of_run_stays_the_callers(asyncio_clock):
    async def job():
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(5)

    with anyio.move_on_after(1) as scope:
        await Limiter().run(job, timeout=50)
    assert (scope.cancelled_caught, now()) == (True, 1)
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(2):
            await Limiter().run(job, timeout=1, retry=Retry())
    assert (caught.value.args, now()) == ((), 3)


async def test_a_timeout_works_in_the_clean_up_of_a_cancelled_job(asyncio_clock):
    async def job():
        try:
            await asyncio.sleep(99)
        finally:
            with pytest.raises(TimeoutError):
                await Limiter().run(asyncio.sleep, 99, timeout=2)

    await by_timeout(job, Limiter())
    assert now() == 3


async def test_an_input_and_a_failing_queues_block_clean_up_too(asyncio_clock):
    log = []

    async def hang():
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(2)
            log.append(now())

    async def items():
        yield 0
        await hang()

    with pytest.raises(TimeoutError):
        await for_each(anyio.sleep, (9 async for _ in items()), timeout=1)
    with pytest.raises(TimeoutError):
        async with Queue(fail_fast=True, timeout=1) as queue:
            queue.add(anyio.sleep, 9)
            await hang()
    assert log == [3, 6]
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("offload", [in_thread, lambda fn: lambda: anyio.to_thread.run_sync(fn)])
async def test_a_thread_sees_the_cancellation_and_its_job_then_cleans_up(real_clock, offload):
    log = []

    def work():
        try:
            while True:
                anyio.from_thread.check_cancelled()
                time.sleep(0.005)
        finally:
            log.append("thread")

    async def job(_):
        try:
            await offload(work)()
        finally:
            with anyio.CancelScope(shield=on_trio()):
                await anyio.sleep(0.01)
            log.append("cleaned")

    with pytest.raises(TimeoutError):
        await for_each(job, [0], timeout=0.2)
    assert log == ["thread", "cleaned"]


def test_the_sync_maps_cancel_once():
    cleaned = threading.Event()

    async def job(_):
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(0.01)
            cleaned.set()

    with pytest.raises(TimeoutError):
        runpool.sync.for_each(job, [0], timeout=0.01)
    assert cleaned.is_set()


# No job inherits another's task


def this_task():
    return trio.lowlevel.current_task() if on_trio() else asyncio.current_task()


def by_reference(state):
    return state.setdefault(this_task(), [])


def by_weak_key(state):
    return state.setdefault("weak", weakref.WeakKeyDictionary()).setdefault(this_task(), [])


def by_weak_reference(state):
    return state.setdefault(weakref.ref(this_task()), [])


def by_attribute(state):
    this_task().state = getattr(this_task(), "state", [])
    return this_task().state


def by_name(state):
    return state.setdefault(anyio.get_current_task().name, [])


def by_id_until_done(state):
    this_task().add_done_callback(lambda task: state.pop(id(task), None))
    return state.setdefault(id(this_task()), [])


async def through_a_map(job):
    return await map_concurrent(job, range(6), concurrency=2)


async def through_a_stream_with_options(job):
    options = {"limiter": Limiter(2, per_key=1), "key": bool, "timeout": 99}
    async with stream_concurrent(job, range(6), **options) as results:
        return [each async for each in results]


async def through_a_queue(job):
    async with Queue(2) as queue:
        return [await each for each in [queue.add(job, n) for n in range(6)]]


FACES = pytest.mark.parametrize(
    "face", [through_a_map, through_a_stream_with_options, through_a_queue]
)
WAITS = pytest.mark.parametrize("wait", [None, 0, 1])


@FACES
@WAITS
@pytest.mark.parametrize("keep", [by_reference, by_weak_key, by_weak_reference, by_name])
async def test_state_kept_by_task_is_private(clock, face, keep, wait):
    state = {}

    async def job(item):
        keep(state).append(item)
        if wait is not None:
            await anyio.sleep(wait)
        return list(keep(state))

    assert await face(job) == [[n] for n in range(6)]


@FACES
@pytest.mark.parametrize("keep", [by_attribute, by_id_until_done])
async def test_so_is_state_put_on_an_asyncio_task(asyncio_clock, face, keep):
    await test_state_kept_by_task_is_private(asyncio_clock, face, keep, 1)


@FACES
@WAITS
async def test_workers_are_reused_where_no_job_can_tell(clock, face, wait):
    async def job(_):
        if wait is not None:
            await anyio.sleep(wait)
        return anyio.get_current_task().name.upper()

    assert len(set(await face(job))) <= 2


async def test_a_retry_does_not_inherit_what_the_attempt_before_kept_by_task(clock):
    found, sessions = [], weakref.WeakKeyDictionary()

    async def job(_):
        task = trio.lowlevel.current_task() if on_trio() else asyncio.current_task()
        found.append(sessions.get(task))
        sessions[task] = "broken"
        raise OSError

    await map_settled(job, [0], retry=Retry(3))
    assert found == [None] * 3


@FACES
async def test_a_cancel_count_or_a_name_is_not_handed_on(asyncio_clock, face):
    async def fail():
        raise OSError

    async def job(item):
        task = asyncio.current_task()
        found = task.cancelling(), task.get_name().startswith("runpool")
        if item % 2:
            task.set_name("mine")
        else:
            with contextlib.suppress(ExceptionGroup):
                async with asyncio.TaskGroup() as group:  # Python 3.11 leaves the count raised
                    group.create_task(fail())
        return found

    assert await face(job) == [(0, True)] * 6


@FACES
async def test_each_job_gets_what_the_task_factory_sets_up(asyncio_clock, face):
    tags = contextvars.ContextVar("tags")

    def factory(loop, coro, **options):
        async def with_own_tags():
            tags.set(list(tags.get()))
            return await coro

        return asyncio.Task(with_own_tags(), loop=loop, **options)

    async def job(item):
        tags.get().append(item)
        await asyncio.sleep(1)
        return tags.get()

    tags.set(["caller"])
    asyncio.get_running_loop().set_task_factory(factory)
    assert await face(job) == [["caller", n] for n in range(6)]
    async with Queue(1) as queue:
        jobs = []
        for submitter in "ab":
            tags.set([submitter])
            jobs.append(queue.add(job, 0))
        assert [await each for each in jobs] == [["a", 0], ["b", 0]]
    asyncio.get_running_loop().set_task_factory(None)


@FACES
async def test_without_reference_counts_every_job_has_a_new_task(clock, face, monkeypatch):
    async def job(_):
        await echo()
        return anyio.get_current_task().name.upper()

    monkeypatch.delattr(sys, "getrefcount")
    monkeypatch.setattr("runpool._run.tasks.reuse._COUNTS_REFERENCES", False)
    assert len(set(await face(job))) == 6


@pytest.mark.needs_trio
def test_code_imported_after_trio_has_started_is_protected_from_ctrl_c():
    code = """
import trio, runpool
from runpool._base.loops import protected

async def main():
    await runpool.for_each(trio.sleep, [0])
    late = protected(lambda: trio.lowlevel.currently_ki_protected())
    print(late())

trio.run(main)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


async def test_a_job_that_always_has_a_reply_waiting_is_cancelled_too(asyncio_clock):
    async def job(_):
        for _ in range(1000):
            await replies.get()

    async def produce():
        for _ in range(1000):
            replies.put_nowait(None)
            await asyncio.sleep(0)

    replies = asyncio.Queue()
    async with Queue() as queue, asyncio.TaskGroup() as group:
        handle = queue.add(job, 0)
        await settle()
        group.create_task(produce())
        handle.cancel()
        with pytest.raises(JobCancelled):
            await handle


async def test_a_cancellation_that_a_job_merely_keeps_delays_nothing(asyncio_clock):
    async def job():
        kept = asyncio.CancelledError()
        await asyncio.sleep(99)
        return kept

    await by_timeout(job, Limiter())
    assert now() == 1


async def test_clean_up_in_an_async_generator_is_not_cancelled_again(asyncio_clock):
    log = []

    async def rows():
        try:
            yield await asyncio.sleep(99)
        finally:
            await asyncio.sleep(2)
            log.append(now())

    await by_cancelling_every_task(lambda: anext(rows()), Limiter())
    assert log == [3]


@pytest.mark.parametrize("raw", [False, True])
async def test_clean_up_after_a_thread_may_take_an_anyio_lock(real_clock, raw, caplog):
    log = []

    def work():
        while True:
            anyio.from_thread.check_cancelled()
            time.sleep(0.005)

    async def job(_):
        try:
            await (anyio.to_thread.run_sync(work) if raw else in_thread(work)())
        finally:
            async with anyio.Lock():
                log.append("cleaned")

    with pytest.raises(TimeoutError):
        await for_each(job, [0], timeout=0.2)
    # Where runpool cannot see the thread, anyio's lock raises. It must not spin out the grace.
    assert (log, caplog.text) == ([] if raw or on_trio() else ["cleaned"], "")


async def test_an_abandoned_thread_learns_of_its_cancellation(real_clock):
    stopped = threading.Event()

    def work(_):
        try:
            for _ in range(1000):
                anyio.from_thread.check_cancelled()
                time.sleep(0.005)
        except BaseException:
            stopped.set()

    with pytest.raises(TimeoutError):
        await for_each(in_thread(work, abandon_on_cancel=True), [0], timeout=0.2)
    assert await anyio.to_thread.run_sync(stopped.wait, 4)


@pytest.mark.parametrize("queued", [False, True])
async def test_a_task_cancel_while_a_block_waits_for_clean_up_is_not_lost(asyncio_clock, queued):
    async def job(_):
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(3)

    async def caller():
        async with asyncio.timeout(1):
            async with Queue() if queued else stream_concurrent(job, [0]) as block:
                queued and block.add(job, 0)
                await asyncio.sleep(0.5)

    task = asyncio.create_task(caller())
    await asyncio.sleep(2)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_task_factory_holds_back_neither_a_map_nor_a_put(asyncio_clock):
    loop = asyncio.get_running_loop()
    loop.set_task_factory(lambda loop, coro, **options: asyncio.Task(coro, loop=loop, **options))
    await for_each(asyncio.sleep, [10] * 400, concurrency=400)
    assert now() == 10
    async with Queue(4, max_pending=1, paused=True) as queue:
        queue.add(asyncio.sleep, 10)
        loop.call_later(1, queue.resume)
        await queue.put(echo)
        assert now() == 11
