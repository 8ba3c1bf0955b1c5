"""A process for the Redis tests. It prints a line for each thing that happens to it."""

import json
import sys
import time

import anyio

from runpool import Rate, for_each
from runpool.redis import LeaseLost, RedisLimiter


def say(*words):
    print(*words, flush=True)


async def main(url, seconds, jobs=1, priority=0, rate=None, skew=0, key=None, caps=None, **options):
    if caps:
        options["per_key"] = caps.get
    real = time.monotonic
    if skew:  # every clock in this process is wrong
        time.time = lambda wall=time.time: wall() + skew
        time.monotonic = lambda: real() + skew

    async def job(_):
        say("start", real())
        try:
            await anyio.sleep(seconds)
        finally:
            say("end", real())

    async with RedisLimiter.connect(url, name="t", rate=rate and Rate(*rate), **options) as limit:
        say("ready")
        try:
            await for_each(job, range(jobs), limiter=limit, priority=priority, key=key)
        except LeaseLost:
            say("lost")


anyio.run(lambda: main(**json.loads(sys.argv[2])), backend=sys.argv[1])
