"""Streams, timeouts with retry, and the queue, each beside its fastest peer."""

from functools import partial

import aiojobs
import aiometer
import aiostream
import anyio
import stamina
from bench_core import with_aiometer, with_streamable
from harness import AT_ONCE, race, table

import runpool


async def our_stream(job, items):
    async with runpool.stream_concurrent(job, items, concurrency=AT_ONCE) as results:
        return [each async for each in results]


async def aiostream_stream(job, items):
    mapped = aiostream.stream.map(aiostream.stream.iterate(items), job, task_limit=AT_ONCE)
    async with mapped.stream() as results:
        return [each async for each in results]


async def aiometer_stream(job, items):
    async with aiometer.amap(job, items, max_at_once=AT_ONCE) as results:
        return sorted([each async for each in results])


async def our_retry(job, items):
    return await runpool.map_concurrent(
        job, items, concurrency=AT_ONCE, timeout=30, retry=runpool.Retry(3)
    )


async def stamina_retry(job, items):
    @stamina.retry(on=Exception, attempts=3)
    async def guarded(item):
        with anyio.fail_after(30):
            return await job(item)

    return await with_aiometer(guarded, items)


async def our_queue(job, items):
    async with runpool.Queue(AT_ONCE) as queue:
        for item in items:
            queue.add(job, item)


async def aiojobs_queue(job, items, **options):
    async with aiojobs.Scheduler(limit=AT_ONCE, **options) as scheduler:
        for item in items:
            await scheduler.spawn(job(item))


RACES = [
    (
        "ordered stream",
        ["asyncio"],
        our_stream,
        {"streamable": with_streamable, "aiostream": aiostream_stream},
    ),
    ("ordered stream", ["trio"], our_stream, {"aiometer.amap (unordered)": aiometer_stream}),
    (
        "map with timeout and retry",
        ["asyncio", "trio"],
        our_retry,
        {"aiometer + stamina + fail_after": stamina_retry},
    ),
    (
        "queue",
        ["asyncio"],
        our_queue,
        {
            "aiojobs": aiojobs_queue,
            "aiojobs with no bound on waiting jobs": partial(aiojobs_queue, pending_limit=0),
        },
    ),
]


def run():
    rows = []
    for work, backends, ours, peers in RACES:
        for backend in backends:
            times = race(backend, {"runpool": ours} | peers)
            mine = times.pop("runpool")
            for peer, time in times.items():
                rows.append(
                    [work, backend, f"{mine:.1f}", peer, f"{time:.1f}", f"{time / mine:.2f}x"]
                )
    return table(["work", "backend", "runpool, µs", "peer", "peer, µs", "peer / runpool"], rows)
