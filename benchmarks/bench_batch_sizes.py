"""How full large batches go out, and what a map over them holds."""

import asyncio
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import table

import runpool

SIZES, LISTED, MANY = (100, 2048), 40_960, 1_000_000


def calls_over_a_list(size):
    async def send(items):
        sizes.append(len(items))
        await asyncio.sleep(0.05)
        return items

    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        one, path = runpool.batched(send, size), Path(folder, "batches.db")
        asyncio.run(runpool.map_concurrent(one, list(range(LISTED)), checkpoint=path))
    return len(sizes)


def peak_megabytes(size):
    async def send(items):
        await asyncio.sleep(0.05)
        return items

    asyncio.run(runpool.map_concurrent(runpool.batched(send, size), range(MANY)))
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def row(size):
    calls = calls_over_a_list(size)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        peak = new_process.submit(peak_megabytes, size).result()
    return [f"{size:,}", calls, f"{LISTED / (calls * size):.1%}", f"{peak:.0f}"]


def run():
    return table(["size", "calls", "how full", "peak MB"], map(row, SIZES))
