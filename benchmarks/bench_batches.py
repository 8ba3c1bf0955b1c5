"""Batches and async inputs, beside the libraries that have them."""

import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import streamable
from aiodataloader import DataLoader
from async_batcher.batcher import AsyncBatcher
from batched import aio
from harness import AT_ONCE, race, table, worker_loop

import runpool

ITEMS, ROUNDS = 50_000, 5
SIZE, WAIT = 50, 0.01
CALLERS = 1000  # tasks that each make call after call


def of_a_list(job):
    async def many(items):
        return await job(items)

    return many


async def our_pipeline(job, items):
    middle = runpool.batched(of_a_list(job), SIZE, wait=WAIT)

    async def steps(item):
        return await job(await middle(await job(item)))

    return await runpool.map_concurrent(steps, items, concurrency=AT_ONCE)


def their_pipeline(within):
    async def contender(job, items):
        stream = streamable.stream(items).map(job, concurrency=AT_ONCE).group(SIZE, within=within)
        stream = stream.map(of_a_list(job), concurrency=2).flatten().map(job, concurrency=AT_ONCE)
        return [each async for each in stream]

    return contender


async def generate(items):
    for item in items:
        yield item


async def our_map(job, items):
    return await runpool.map_concurrent(job, generate(items), concurrency=AT_ONCE)


async def our_stream(job, items):
    async with runpool.stream_concurrent(job, generate(items), concurrency=AT_ONCE) as results:
        return [each async for each in results]


async def their_stream(job, items):
    return [each async for each in streamable.stream(generate(items)).map(job, concurrency=AT_ONCE)]


async def our_calls(job, items):
    return await worker_loop(runpool.batched(of_a_list(job), SIZE, wait=WAIT), items, CALLERS)


async def with_aiodataloader(job, items):
    loader = DataLoader(of_a_list(job), max_batch_size=SIZE, cache=False)
    return await worker_loop(loader.load, items, CALLERS)


async def with_batched(job, items):
    one = aio.dynamically(of_a_list(job), batch_size=SIZE, timeout_ms=WAIT * 1000)
    return await worker_loop(one, items, CALLERS)


async def with_async_batcher(job, items):
    class Batcher(AsyncBatcher):
        async def process_batch(self, batch):
            return await job(batch)

    batcher = Batcher(max_batch_size=SIZE, max_queue_time=WAIT, concurrency=32)
    try:
        return await worker_loop(batcher.process, items, CALLERS)
    finally:
        await batcher.stop(force=True)


def same(item):
    return item


def each_the_same(items):
    return [same(item) for item in items]


async def our_processes(_, items):
    return await runpool.map_concurrent(
        runpool.batched(runpool.in_process(each_the_same), 100), items
    )


def their_processes(executor):
    async def contender(_, items):
        return list(executor.map(same, items, chunksize=100))

    return contender


COMPARISONS = [
    ("Map, batches of 50, map", our_pipeline, {
        "streamable, `within=`": their_pipeline(timedelta(seconds=WAIT)),
        "streamable, with no timer": their_pipeline(None),
    }),
    ("A map over an async generator", our_map, {"streamable": their_stream}),
    ("A stream over an async generator", our_stream, {"streamable": their_stream}),
    (f"Direct calls from {CALLERS:,} tasks", our_calls, {
        "batched": with_batched,
        "async-batcher": with_async_batcher,
        "aiodataloader, which has no timer": with_aiodataloader,
    }),
]  # fmt: skip


def rows_of(work, ours, peers, clock=time.process_time):
    times = race("asyncio", {"runpool": ours} | peers, ITEMS, ROUNDS, clock)
    on_trio = race("trio", {"runpool": ours}, ITEMS, 3, clock)["runpool"]
    for peer in peers:
        mine, theirs = times["runpool"], times[peer]
        yield [
            work,
            f"{mine:.1f}",
            f"{on_trio:.1f}",
            peer,
            f"{theirs:.1f}",
            f"{theirs / mine:.2f}x",
        ]


def run():
    rows = [row for comparison in COMPARISONS for row in rows_of(*comparison)]
    with ProcessPoolExecutor() as executor:
        peer = {"`ProcessPoolExecutor.map(chunksize=100)`": their_processes(executor)}
        work = "Tiny jobs in `batched(in_process(f), 100)`, wall time"
        rows += rows_of(work, our_processes, peer, time.perf_counter)
    return table(["work", "runpool, µs", "on trio", "peer", "its µs", "runpool's lead"], rows)
