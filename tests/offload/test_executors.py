import asyncio
import gc
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import loky
import psutil
import pytest
from helpers import echo, idle
from loops import BACKENDS, run
from outcome import Value
from process_helpers import UNDER_WINE
from redis_servers import wait_for

from runpool import (
    Aborted,
    JobCancelled,
    Limiter,
    Retry,
    for_each,
    in_executor,
    in_thread,
    map_concurrent,
    map_settled,
    sync,
)


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


async def test_results_errors_and_keywords(real_clock, executor):
    parse = in_executor(executor, int)
    good, bad = await map_settled(parse, "1x")
    assert (good, type(bad.error), await parse("ff", base=16)) == (Value(1), ValueError, 255)
    assert executor.submit(int).result() == 0  # it has not been shut down


@pytest.mark.parametrize("way", ["timeout", "scope", "timeout of a wrapper"])
async def test_a_waiting_future_is_cancelled_and_a_running_one_keeps_its_slot_and_result(
    real_clock, executor, way
):
    limit, ran = Limiter(2), []

    def work(item):
        ran.append(item)
        wait_for(lambda: limit.active_count == 1)  # the other job has been cancelled
        return item

    job = in_executor(executor, work)
    if way == "scope":
        with pytest.raises(Aborted) as caught:
            await map_settled(job, "ab", limiter=limit, cancel_scope=anyio.move_on_after(0.2))
        outcomes = caught.value.finished.values()
    elif way == "timeout":
        outcomes = await map_settled(job, "ab", limiter=limit, timeout=0.2)
    else:
        outcomes = await map_settled(limit(job, timeout=0.2), "ab")
    kept = [each.value for each in outcomes if isinstance(each, Value)]
    errors = [type(each.error) for each in outcomes if not isinstance(each, Value)]
    assert len(ran) == 1 and kept == ran and errors == ([] if way == "scope" else [TimeoutError])


async def test_the_cancellation_lands_at_the_next_await_and_one_line_is_logged(
    two_backends, executor, caplog
):
    def stubborn():
        wait_for(lambda: caplog.records)

    async def job(_):
        await in_executor(executor, stubborn)()
        await anyio.sleep(60)

    with pytest.raises(TimeoutError):
        await for_each(job, [0], timeout=0.1)
    (line,) = caplog.messages
    assert "stubborn cannot be interrupted in its executor" in line


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("way", ["scope", "task"])
@pytest.mark.parametrize("offload", ["executor", "thread"])
def test_cancelled_at_every_step_nothing_outlives_the_call(backend, way, offload, executor):
    limit, started, ended = Limiter(2), [], []

    def work(item):
        started.append(item)
        time.sleep(0.001)
        ended.append(item)

    job = in_executor(executor, work) if offload == "executor" else in_thread(work)

    async def victim(scope):
        with scope:
            await limit.run(job, -1)
            await for_each(job, range(4), limiter=limit)

    async def trial(steps):
        scope, native = anyio.CancelScope(), way == "task" and backend != "trio"
        async with anyio.create_task_group() as group:
            task = (
                asyncio.ensure_future(victim(scope)) if native else group.start_soon(victim, scope)
            )
            for step in range(steps):
                await anyio.sleep(0.001 if step % 4 == 3 else 0)
            (task if native else scope).cancel()
            if native:
                await asyncio.wait([task])
        seen = sorted(started), sorted(ended)
        executor.submit(int).result()
        assert idle(limit) and seen == (sorted(started), sorted(started))
        return len(started)

    for steps in range(1000):
        del started[:], ended[:]
        if run(backend, trial, steps, jumping=False) == 5:
            break
    assert 3 < steps < 999


async def test_a_future_that_the_executor_cancels_fails_its_job(real_clock, executor):
    def work(_):
        wait_for(lambda: limit.active_count == 2)
        time.sleep(0.1)
        executor.shutdown(wait=False, cancel_futures=True)

    limit = Limiter(2)
    outcomes = await map_settled(in_executor(executor, work), "ab", limiter=limit)
    assert {type(getattr(each, "error", None)) for each in outcomes} == {type(None), JobCancelled}


def test_bad_input(executor):
    with pytest.raises(TypeError, match=r"must be a concurrent\.futures\.Executor, got 4"):
        in_executor(4, int)
    with pytest.raises(TypeError, match="swapped"):
        in_executor(int, executor)
    with pytest.raises(TypeError, match="got an async one"):
        in_executor(executor, echo)


def spawning(workers):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def refuses_at_once(executor):
    with pytest.raises(RuntimeError, match="has shut down"):
        sync.map_settled(in_executor(executor, int), "12", retry=Retry(9, backoff=60))


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, spawning, loky.ProcessPoolExecutor])
def test_an_executor_that_has_shut_down_ends_the_call(kind):
    with kind(1) as executor:
        assert sync.map_concurrent(in_executor(executor, int), "12") == [1, 2]
    refuses_at_once(executor)


async def test_loky_takes_a_closure(two_backends):
    offset = 10
    with loky.ProcessPoolExecutor(2) as executor:
        job = in_executor(executor, lambda n: (n + offset, os.getpid()))
        sums, pids = zip(*await map_concurrent(job, range(50), concurrency=4), strict=True)
    assert list(sums) == list(range(10, 60)) and os.getpid() not in pids


@pytest.mark.skipif(UNDER_WINE, reason="Dask waits for Windows' coarse clock, which Wine lacks")
@pytest.mark.filterwarnings("ignore")  # Dask's own, about what its killed worker leaves open
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_dask_cluster_that_loses_a_worker(backend, tmp_path):
    from distributed import Client, LocalCluster

    def work(item, key=""):
        time.sleep(0.02)
        return f"{key}{item}", os.getpid()

    def kill_one(settled):
        if settled.index == 20:
            psutil.Process(pids[0]).kill()

    async def main():
        job = in_executor(executor, work)
        assert (await job(1, key="k"))[0] == "k1"  # a keyword that Dask's submit also has
        samples = await map_concurrent(in_executor(executor, os.urandom), [16] * 4)
        assert len(set(samples)) == 4  # Dask would take equal calls for one
        options = {"limiter": limit, "retry": Retry(3), "on_settled": kill_one}
        results = await map_concurrent(job, range(100), **options)
        with pytest.raises(TimeoutError):
            await for_each(in_executor(executor, time.sleep), [1], timeout=0.1)
        return results

    limit = Limiter(8)
    size = {"n_workers": 2, "threads_per_worker": 2, "local_directory": tmp_path}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **size) as cluster,
        Client(cluster) as client,
    ):
        pids = list(client.run(os.getpid).values())
        with pytest.raises(TypeError, match=r"pass its get_executor\(\)"):
            in_executor(client, work)
        with client.get_executor() as executor:
            results = run(backend, main, jumping=False)
        refuses_at_once(executor)
    gc.collect()  # while its warnings are ignored
    assert [text for text, _ in results] == [str(n) for n in range(100)]
    assert set(pids) <= {pid for _, pid in results} and pids[0] not in dict(results[60:]).values()
