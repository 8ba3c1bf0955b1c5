"""Each way in, with few jobs and many, with jobs that fail and with large results."""

import asyncio
import logging
import statistics
import subprocess
import sys
from contextlib import suppress
from functools import partial

import httpx
from harness import AT_ONCE, asyncio_job, in_calls_of, race, table

import runpool
from runpool.httpx import AsyncTransport

LARGE = 100_000  # bytes


async def fails(item):
    await asyncio.sleep(0)
    raise ValueError(item)


async def returns_much(item):
    await asyncio.sleep(0)
    return bytes(LARGE)


async def each_in_a_worker(call, items):
    async def worker():
        for item in source:
            with suppress(ValueError):
                await call(item)

    source = iter(items)
    await asyncio.gather(*(worker() for _ in range(min(AT_ONCE, len(items)))))


async def by_hand(job, items):
    async def limited(item):
        async with semaphore:
            return await job(item)

    semaphore = asyncio.Semaphore(AT_ONCE)
    await asyncio.gather(*map(limited, items), return_exceptions=True)


async def a_map(job, items):
    await runpool.map_settled(job, items, concurrency=AT_ONCE)


async def an_unattended_map(job, items):
    options = {"concurrency": runpool.Adaptive(), "retry": runpool.Retry(on=OSError)}
    await runpool.map_settled(job, items, stop=runpool.Stop(), timeout=60, **options)


async def a_stream(job, items):
    async with runpool.stream_settled(job, items, concurrency=AT_ONCE) as results:
        async for _ in results:
            pass


async def a_queue(job, items):
    async with runpool.Queue(AT_ONCE, on_error=lambda *_: None) as queue:
        for item in items:
            queue.add(job, item)


async def a_wrapper(job, items):
    await each_in_a_worker(runpool.Limiter(AT_ONCE)(job), items)


async def a_block(job, items):
    async def call(item):
        async with limit:
            await job(item)

    limit = runpool.Limiter(AT_ONCE)
    await each_in_a_worker(call, items)


async def a_batched_function(job, items):
    async def many(items):
        return [await job(None)] * len(items)

    await runpool.map_settled(runpool.batched(many, 10), items)


async def a_transport(job, items):
    async def answer(_):
        await job(None)
        return response

    response, request = httpx.Response(200), httpx.Request("GET", "http://127.0.0.1/")
    transport = AsyncTransport(runpool.Limiter(AT_ONCE), httpx.MockTransport(answer))
    await each_in_a_worker(lambda _: transport.handle_async_request(request), items)


async def a_blocking_map(job, items):
    runpool.sync.map_settled(job, items, concurrency=AT_ONCE)


DOORS = {
    "gather and a Semaphore, for comparison": by_hand,
    "map": a_map,
    "map with `Adaptive`, `Retry`, `Stop` and a timeout": an_unattended_map,
    "stream": a_stream,
    "queue": a_queue,
    "wrapper": a_wrapper,
    "block": a_block,
    "batched, 10 at a time": a_batched_function,
    "transport, over a mock": a_transport,
    "`sync` map": a_blocking_map,
}


def in_small_calls(size, items):
    doors = {name: partial(in_calls_of, size, door) for name, door in DOORS.items()}
    return race("asyncio", doors, items, 5, job=asyncio_job)


def import_time(modules):
    code = f"import time; t = time.process_time(); import {modules}; print(time.process_time() - t)"
    runs = [subprocess.check_output([sys.executable, "-E", "-c", code]) for _ in range(7)]
    return statistics.median(map(float, runs)) * 1e3


def run():
    logging.getLogger("runpool").disabled = True  # it would warn of the failures
    columns = {
        "1 item": in_small_calls(1, 300),
        "10": in_small_calls(10, 2000),
        "100,000": race("asyncio", DOORS, 100_000, 3, job=asyncio_job),
        "20,000 that fail": race("asyncio", DOORS, 20_000, 3, job=fails),
        "5,000 that return 100 kB": race("asyncio", DOORS, 5_000, 3, job=returns_much),
    }
    rows = [[name, *(f"{times[name]:.1f}" for times in columns.values())] for name in DOORS]
    ours, base = import_time("runpool"), import_time("asyncio, anyio.from_thread, outcome")
    return (
        f"{table(['µs an item', *columns], rows)}\n\n`import runpool` takes {ours:.0f} ms, "
        f"of which asyncio, anyio and outcome take {base:.0f}."
    )
