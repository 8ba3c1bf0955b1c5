import asyncio
import contextvars
import signal
import threading
import time

import anyio
import pytest
from helpers import echo
from loops import BACKENDS, run
from outcome import Value
from process_helpers import signal_myself

from runpool import (
    Aborted,
    Limiter,
    Rate,
    current_job,
    for_each,
    in_process,
    in_thread,
    map_concurrent,
    map_settled,
)

var = contextvars.ContextVar("var")


async def test_as_many_threads_as_were_asked_for(real_clock):
    barrier = threading.Barrier(64, timeout=30)
    results = await map_concurrent(in_thread(lambda _: barrier.wait()), range(64), concurrency=64)
    assert sorted(results) == list(range(64))


async def test_a_thread_sees_the_jobs_context_and_takes_keywords(real_clock):
    def job(item, *, suffix="!"):
        """Doc."""
        return var.get(), current_job().index, item + suffix

    var.set("caller")
    assert await map_concurrent(in_thread(job), "ab") == [("caller", 0, "a!"), ("caller", 1, "b!")]
    wrapped = Limiter(1)(in_thread(job))
    assert (await wrapped("a", suffix="?"), wrapped.__doc__) == (("caller", None, "a?"), "Doc.")


async def test_a_thread_keeps_its_slot_and_its_result_past_a_timeout_or_cancellation(real_clock):
    running = []

    def job(item):
        running.append(item)
        time.sleep(0.5)
        return running.pop(), len(running)

    assert await map_concurrent(in_thread(job), "ab", concurrency=1, timeout=0.25) == [
        ("a", 0),
        ("b", 0),
    ]
    with pytest.raises(Aborted) as caught:
        await map_settled(
            in_thread(job), "cd", concurrency=1, cancel_scope=anyio.move_on_after(0.25)
        )
    assert caught.value.finished == {0: Value(("c", 0))}


async def test_a_thread_may_correct_its_cost(real_clock):
    def job(_):
        current_job().correct_cost(tokens=0)
        barrier.wait()

    barrier, limit = threading.Barrier(3, timeout=20), Limiter(rate=Rate(9, per=99, unit="tokens"))
    await for_each(in_thread(job), range(3), limiter=limit, cost={"tokens": 9})
    assert limit.statistics().succeeded == 3


async def test_a_thread_can_stop_early(real_clock):
    def job(_):
        while True:
            anyio.from_thread.check_cancelled()
            time.sleep(0.005)

    with pytest.raises(TimeoutError):
        await for_each(in_thread(job), [0], timeout=0.05)


async def test_an_abandoned_thread_lets_go_at_once(real_clock):
    release = threading.Event()
    with pytest.raises(TimeoutError):
        await for_each(in_thread(release.wait, abandon_on_cancel=True), [30], timeout=0.05)
    release.set()


def test_functions_that_cannot_be_offloaded():
    for offload in (in_thread, in_process):
        with pytest.raises(TypeError, match="got an async one"):
            offload(echo)
        with pytest.raises(TypeError, match="do not call it"):
            offload(5)
    with pytest.raises(TypeError, match=r"cannot be sent .*lambda.*top level of a module"):
        in_process(lambda: None)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_thread_keeps_its_slot_through_a_task_cancel(backend):
    def job():
        loop.call_soon_threadsafe(task.cancel)
        time.sleep(0.1)
        seen.append(limit.active_count)

    async def main():
        nonlocal loop, task
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(limit.run(in_thread(job)))
        await asyncio.wait([task])
        assert (task.cancelled(), seen, limit.active_count) == (True, [1], 0)

    limit, seen, loop, task = Limiter(1), [], None, None
    run(backend, main, jumping=False)


@pytest.mark.parametrize("abandon", [False, True])
async def test_a_call_back_from_the_thread_has_the_threads_context(real_clock, abandon):
    async def read():
        await anyio.sleep(0)
        seen = var.get(), current_job().index
        var.set("call")
        return seen

    def thread():
        var.set("thread")
        return anyio.from_thread.run(read), anyio.from_thread.run_sync(var.get)

    async def job(_):
        var.set("job")
        return await in_thread(thread, abandon_on_cancel=abandon)(), var.get()

    assert await map_concurrent(job, [0]) == [((("thread", 0), "thread"), "job")]


@pytest.mark.needs_trio
def test_ctrl_c_during_a_thread_arrives_bare_on_trio():
    def thread():
        time.sleep(0.05)
        signal_myself(signal.SIGINT)
        while True:
            anyio.from_thread.check_cancelled()
            time.sleep(0.005)

    with pytest.raises(KeyboardInterrupt):
        run("trio", in_thread(thread), jumping=False)
