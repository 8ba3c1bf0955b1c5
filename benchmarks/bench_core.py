"""A plain map beside every peer, and the chart."""

import asyncio
import contextlib
import io
from functools import partial

import aioitertools.asyncio
import aiometer
import aiostream
import asyncio_pool
import matplotlib.pyplot as plt
import streamable
import trio
from harness import AT_ONCE, HAS_PYARALLEL, ROOT, in_calls_of, race, table, worker_loop

import runpool

FLOOR, OURS, WITH_BAR = "bare worker loop (the floor)", "runpool", "runpool, progress=True"


async def with_runpool(job, items):
    return await runpool.map_concurrent(job, items, concurrency=AT_ONCE)


async def with_progress(job, items):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with contextlib.redirect_stderr(Terminal()):
        return await runpool.map_concurrent(job, items, concurrency=AT_ONCE, progress=True)


async def with_aiometer(job, items):
    return await aiometer.run_all([partial(job, item) for item in items], max_at_once=AT_ONCE)


async def with_aiostream(job, items):
    source = aiostream.stream.iterate(items)
    return await aiostream.stream.list(aiostream.stream.map(source, job, task_limit=AT_ONCE))


async def with_aioitertools(job, items):
    return await aioitertools.asyncio.gather(*map(job, items), limit=AT_ONCE)


async def with_streamable(job, items):
    return [each async for each in streamable.stream(items).map(job, concurrency=AT_ONCE)]


async def with_asyncio_pool(job, items):
    return await asyncio_pool.AioPool(size=AT_ONCE).map(job, items)


async def with_pyarallel(job, items):
    import pyarallel

    return (await pyarallel.async_parallel_map(job, items, concurrency=AT_ONCE)).values()


async def with_gather(job, items):
    semaphore = asyncio.Semaphore(AT_ONCE)

    async def limited(item):
        async with semaphore:
            return await job(item)

    return await asyncio.gather(*map(limited, items))


async def with_nursery(job, items):
    limiter, results = trio.CapacityLimiter(AT_ONCE), [None] * len(items)

    async def limited(index, item):
        async with limiter:
            results[index] = await job(item)

    async with trio.open_nursery() as nursery:
        for index, item in enumerate(items):
            nursery.start_soon(limited, index, item)
    return results


PEERS = {
    "asyncio": {
        "streamable": with_streamable,
        "aiometer": with_aiometer,
        "aiostream": with_aiostream,
        "aioitertools": with_aioitertools,
        "asyncio-pool": with_asyncio_pool,
        "gather + Semaphore": with_gather,
        **({"pyarallel": with_pyarallel} if HAS_PYARALLEL else {}),
    },
    "trio": {"aiometer": with_aiometer, "nursery + CapacityLimiter": with_nursery},
}


def draw(results):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "runpool"}
    figure, axes = plt.subplots(
        len(results), figsize=(8, 4.6), height_ratios=[len(each) for each in results.values()]
    )
    for axis, (backend, times) in zip(axes, results.items(), strict=True):
        names = sorted(set(times) - {WITH_BAR}, key=times.get, reverse=True)
        ratios = [times[name] / times[OURS] for name in names]
        colours = ["#1f6feb" if name == OURS else "#afb8c1" for name in names]
        axis.bar_label(axis.barh(names, ratios, color=colours), fmt="%.1fx", padding=3)
        axis.set_title(f"{backend}: CPU time an item, relative to runpool", loc="left", size=11)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
        axis.set_xticks([])
    figure.tight_layout()
    figure.savefig(ROOT / "docs" / "benchmarks.svg", metadata={"Date": None})


def in_tens(backend, contenders):
    small = {name: partial(in_calls_of, 10, each) for name, each in contenders.items()}
    return race(backend, small, 5000)


def run():
    ours = {FLOOR: worker_loop, OURS: with_runpool, WITH_BAR: with_progress}
    results = {backend: race(backend, ours | peers) for backend, peers in PEERS.items()}
    draw(results)
    rows = []
    for backend, large in results.items():
        small = in_tens(backend, {OURS: with_runpool} | PEERS[backend])
        for name in sorted(large, key=large.get):
            rows.append([backend, name, *cells(large, name), *cells(small, name)])
    return table(["backend", "contender", "µs an item", "relative", "in tens", "relative"], rows)


def cells(times, name):
    if name not in times:
        return ["", ""]
    return [f"{times[name]:.2f}", f"{times[name] / times[OURS]:.2f}x"]
