"""How closely a rate is kept, and how much of it is used, on the real clock."""

import bisect
import time

import aiolimiter
import aiometer
import anyio
from harness import table, worker_loop

from runpool import Limiter, Rate, for_each

SECONDS = 4


async def strict(job, items, rate):
    await for_each(job, items, limiter=Limiter(rate=Rate(rate)))


async def smooth(job, items, rate):
    await for_each(job, items, limiter=Limiter(rate=Rate(rate, smooth=True)))


async def with_aiometer(job, items, rate):
    await aiometer.run_on_each(job, items, max_per_second=rate)


async def with_aiolimiter(job, items, rate):
    limiter = aiolimiter.AsyncLimiter(rate, 1)

    async def limited(item):
        async with limiter:
            await job(item)

    await worker_loop(limited, items, at_once=32)


async def measure(contender, rate):
    starts = []

    async def job(_):
        starts.append(time.monotonic())
        await anyio.lowlevel.checkpoint()

    with anyio.move_on_after(SECONDS + 1):
        await contender(job, range(SECONDS * rate + 1), rate)
    worst = max(bisect.bisect_left(starts, start + 1) - n for n, start in enumerate(starts))
    return f"{worst / rate:.3f}x", f"{(len(starts) - 1) / (starts[-1] - starts[0]) / rate:.1%}"


def run():
    contenders = [
        ("runpool", "asyncio", strict),
        ("runpool", "trio", strict),
        ("runpool, smooth", "asyncio", smooth),
        ("aiometer", "asyncio", with_aiometer),
        ("aiolimiter", "asyncio", with_aiolimiter),
    ]
    return table(
        ["starts a second", "contender", "backend", "worst second", "rate used"],
        [
            [f"{rate:,}", name, backend, *anyio.run(measure, contender, rate, backend=backend)]
            for rate in (50, 5000)
            for name, backend, contender in contenders
        ],
    )
