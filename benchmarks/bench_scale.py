"""How time and memory grow with the amount of work."""

import asyncio
import gc
import random
import statistics
import time
import tracemalloc

import anyio
from harness import AT_ONCE, allocated, asyncio_job, table, traced

from runpool import Adaptive, Limiter, Queue, Rate, for_each, stream_concurrent

MILLION = 1_000_000


async def stream_peak(count):
    async with stream_concurrent(asyncio_job, range(count), concurrency=AT_ONCE) as results:
        async for _ in results:
            pass
    return tracemalloc.get_traced_memory()[1]


async def keyed_waiters(count):
    """Microseconds a job, for callers that all wait on one limiter."""
    limit, pick = Limiter(AT_ONCE, per_key=4), random.Random(0).randrange
    began = time.process_time()
    limit.pause()
    calls = [limit.run(asyncio_job, n, key=pick(1000), priority=pick(10)) for n in range(count)]
    everyone = asyncio.gather(*calls)
    await anyio.sleep(0)
    assert limit.pending_count == count
    limit.resume()
    await everyone
    return {"run": (time.process_time() - began) / count * 1e6}


async def queue_operations(count):
    """Microseconds for each operation on a queue that holds `count` jobs of mixed priority."""
    pick, times = random.Random(0), [time.process_time()]
    async with Queue(AT_ONCE, paused=True) as queue:
        jobs = [queue.add(asyncio_job, n, priority=pick.randrange(10)) for n in range(count)]
        times.append(time.process_time())
        for job in pick.sample(jobs, count // 2):
            job.priority = pick.randrange(10)
        times.append(time.process_time())
        for job in pick.sample(jobs, count // 2):
            job.cancel()
        times.append(time.process_time())
        queue.resume()
    times.append(time.process_time())
    counts = {"add": count, "change priority": count // 2, "cancel": count // 2, "run": count // 2}
    return {name: (times[n + 1] - times[n]) / counts[name] * 1e6 for n, name in enumerate(counts)}


def growth(what, measure):
    runs = {10_000: [], 100_000: []}
    for _ in range(5):
        for count, results in runs.items():
            gc.collect()
            results.append(anyio.run(measure, count))
    for name in runs[10_000][0]:
        few, many = (statistics.median(each[name] for each in found) for found in runs.values())
        yield [f"{what}: {name}", f"{few:.1f} µs", f"{many:.1f} µs", f"{many / few:.2f}x"]


async def left_by_a_million_keys(per_key):
    limit = Limiter(AT_ONCE, per_key=per_key, per_key_rate=Rate(1, per=2))
    await for_each(asyncio_job, range(1000), limiter=limit, key=None)
    before = allocated()
    await for_each(asyncio_job, range(MILLION), limiter=limit, key=str)
    await anyio.sleep(2)
    await limit.run(asyncio_job, 0, key=None)
    return allocated() - before


async def a_million_queued():
    async with Queue(AT_ONCE, paused=True) as queue:
        before = allocated()
        for item in range(MILLION):
            queue.add(asyncio_job, item, priority=item % 3)
        waiting = allocated() - before
        queue.resume()
        await queue.join()
        await anyio.sleep(0.1)
        return waiting / MILLION, allocated() - before


def run():
    anyio.run(stream_peak, 1000)  # so that no import is counted
    few, many = traced(stream_peak, MILLION // 10), traced(stream_peak, MILLION)
    each, left = traced(a_million_queued)
    sizes = [
        ["peak of a stream over 100,000 items", f"{few / 1024:.0f} KiB"],
        ["and over 1,000,000", f"{many / 1024:.0f} KiB ({many / few:.2f}x)"],
        [
            "left by a million keys, each with an `Adaptive` and a rate",
            f"{traced(left_by_a_million_keys, Adaptive()) / 1024:.0f} KiB",
        ],
        [
            "each of a million waiting queue jobs, with its argument and priority",
            f"{each:.0f} bytes",
        ],
        ["left in the open queue once they have run", f"{left / 1024:.0f} KiB"],
    ]
    return table(["", "measured"], sizes)


def times():
    rows = [
        *growth("limiter, callers over 1,000 keys", keyed_waiters),
        *growth("queue", queue_operations),
    ]
    return table(["time for one", "10,000 waiting", "100,000 waiting", "growth"], rows)
