"""CPU-bound jobs in processes, beside the standard library's pool."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import anyio
from harness import ROUNDS, table

import runpool
from runpool._offload.processes.pool import pool

WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SECONDS = 1  # of work for each worker, in each timing


def burn(seconds, item):
    """Use that much of this process's CPU time, however long that takes."""
    until = time.process_time() + seconds
    while time.process_time() < until:
        sum(range(500))
    return item


def new_executor():
    return ProcessPoolExecutor(WORKERS, mp_context=multiprocessing.get_context("spawn"))


async def timed(run_map, job, items):
    """Seconds for a first map, which starts the processes, and for a second on the same ones."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        results = await run_map(job, items)
        times.append(time.perf_counter() - began)
        assert results == list(items)
    return times


async def with_executor(job, items):
    async def run_map(job, items):
        return list(executor.map(job, items))

    with new_executor() as executor:
        return await timed(run_map, job, items)


async def with_in_process(job, items):
    run_map = partial(runpool.map_concurrent, concurrency=WORKERS)
    try:
        return await timed(run_map, runpool.in_process(job), items)
    finally:
        pool.clear()


def run():
    rows = []
    for seconds in (0.001, 0.05):
        job, items = partial(burn, seconds), range(round(WORKERS * SECONDS / seconds))
        for backend in ("asyncio", "trio"):
            times = {with_executor: [], with_in_process: []}
            for _ in range(ROUNDS):
                for contender, found in times.items():
                    found.append(anyio.run(contender, job, items, backend=backend))
            for n, processes in enumerate(["started in the timing", "already running"]):
                theirs, ours = (statistics.median(t[n] for t in each) for each in times.values())
                figures = [f"{theirs * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{ours / theirs:.2f}x"]
                rows.append([f"{len(items)} of {seconds * 1e3:g} ms", backend, processes, *figures])
    header = ["jobs", "backend", "processes", "ProcessPoolExecutor, ms", "in_process, ms", "ratio"]
    return table(header, rows)


if __name__ == "__main__":
    print(run())
