"""What it costs for keys to take turns, and what a quiet tenant gains."""

import asyncio
import math
import statistics
import time

import anyio
from harness import AT_ONCE, asyncio_job, race, table

from runpool import Limiter, Queue

JOBS = 100_000
ROUNDS = 3
SLOTS, BACKLOG, SECONDS = 8, 800, 0.01


def backlog(keys, fair):
    """All of the jobs wait before the first starts, so every key is in the round at once."""

    async def contender(job, items):
        limit = Limiter(AT_ONCE, fair=fair)
        async with Queue(limiter=limit) as queue:
            limit.pause()
            for item in items:
                queue.add(job, item, key=item % keys)
            limit.resume()

    return contender


async def two_tenants(options):
    """The quiet tenant's wait, and the time that the other's backlog takes, in milliseconds."""
    limit = Limiter(SLOTS, **options)
    began = time.perf_counter()
    async with Queue(math.inf, limiter=limit) as queue:
        for _ in range(BACKLOG):
            queue.add(asyncio.sleep, SECONDS, key="busy")
        await asyncio.sleep(SECONDS / 2)
        asked = time.perf_counter()
        async with limit.slot(key="quiet"):
            waited = time.perf_counter() - asked
            await asyncio.sleep(SECONDS)
    return waited * 1e3, (time.perf_counter() - began) * 1e3


def run():
    rows = []
    for keys in (2, 1_000, 100_000):
        contenders = {fair: backlog(keys, fair) for fair in (False, True)}
        times = race("asyncio", contenders, JOBS, ROUNDS, job=asyncio_job)
        rows.append([f"CPU a job, {keys:,} keys", *(f"{t:.1f} µs" for t in times.values()), ""])
    waits, totals = [], []
    for options in ({}, {"fair": True}, {"per_key": SLOTS // 2}):
        runs = [anyio.run(two_tenants, options) for _ in range(ROUNDS)]
        for column, figures in zip((waits, totals), zip(*runs, strict=True), strict=True):
            column.append(f"{statistics.median(figures):,.0f} ms")
    rows.append([f"A quiet tenant's wait behind {BACKLOG} jobs of 10 ms", *waits])
    rows.append([f"Those {BACKLOG} jobs, on {SLOTS} slots", *totals])
    return table(["", "by arrival", "`fair=True`", f"`per_key={SLOTS // 2}`"], rows)
