"""What the benchmarks share: the job, interleaved timing and tables."""

import asyncio
import gc
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

import anyio
import trio

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "examples"), str(ROOT / "tests" / "support")]  # for their servers

HAS_PYARALLEL = sys.version_info >= (3, 12)  # which it needs

ITEMS = 50_000
AT_ONCE = 100
ROUNDS = 7


async def asyncio_job(item):
    await asyncio.sleep(0)
    return item


async def trio_job(item):
    await trio.lowlevel.checkpoint()
    return item


JOBS = {"asyncio": asyncio_job, "trio": trio_job}


def race(backend, contenders, items=ITEMS, rounds=ROUNDS, clock=time.process_time, job=None):
    """Median microseconds an item for each `contender(job, items)`, which take turns.

    A contender that returns its results must return the right ones.
    """

    async def timed(contender):
        began = clock()
        results = await contender(job or JOBS[backend], range(items))
        spent = clock() - began
        assert results is None or list(results) == list(range(items))
        return spent / items * 1e6

    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            gc.collect()
            times[name].append(anyio.run(timed, contender, backend=backend))
    return {name: statistics.median(each) for name, each in times.items()}


async def in_calls_of(size, contender, job, items):
    """The same items, through a new call for every few."""
    for first in range(0, len(items), size):
        await contender(job, range(first, first + size))


async def worker_loop(job, items, at_once=AT_ONCE):
    """The floor: no contexts, no cancellation checks, no error handling."""
    results, source = [None] * len(items), enumerate(items)

    async def worker():
        for index, item in source:
            results[index] = await job(item)

    async with anyio.create_task_group() as tasks:
        for _ in range(min(at_once, len(items))):
            tasks.start_soon(worker)
    return results


def allocated():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def traced(main, *args):
    """Run `main` on asyncio while tracemalloc counts."""
    tracemalloc.start()
    try:
        return anyio.run(main, *args)
    finally:
        tracemalloc.stop()


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
