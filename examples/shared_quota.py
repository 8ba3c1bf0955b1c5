"""Four processes under one quota. Run it with a Redis URL: shared_quota.py redis://localhost"""

import multiprocessing
import sys
import time

import anyio

from runpool import Rate, map_concurrent
from runpool.redis import RedisLimiter


async def call_api(_):
    started = time.time()
    await anyio.sleep(0.01)
    return started


async def work(url):
    limits = {"concurrency": 3, "rate": Rate(20)}
    async with RedisLimiter.connect(url, name="example", **limits) as limit:
        return await map_concurrent(call_api, range(15), limiter=limit)


def worker(url):
    return anyio.run(work, url)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with multiprocessing.get_context("spawn").Pool(4) as processes:
        starts = [start for each in processes.map(worker, [sys.argv[1]] * 4) for start in each]
    print(f"{len(starts)} calls at 20 a second began over {max(starts) - min(starts):.1f} s")
