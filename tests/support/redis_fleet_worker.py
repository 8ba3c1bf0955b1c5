"""A process of a `Fleet`. It keeps a limiter busy, and writes down when each job starts and ends.

It imports everything and then waits for a line of input, so that it can join at a chosen moment.
"""

import itertools
import json
import os
import random
import signal
import sys
import time
from contextlib import asynccontextmanager, suppress

import anyio
import coredis
from coredis.connection import TCPLocation

from runpool import Rate, for_each
from runpool.redis import LeaseLost, RedisLimiter


def note(word, *details):
    os.write(1, f"{json.dumps([word, time.monotonic(), *details])}\n".encode())


def woke(_, frame):
    waiting_for_io = frame.f_code.co_name in ("select", "get_events")  # asyncio's, trio's
    note("woke idle" if waiting_for_io else "woke busy")


def address(url=None, cluster=None, sentinel=None):
    @asynccontextmanager
    async def primary():
        async with coredis.Sentinel([TCPLocation("127.0.0.1", sentinel)]) as sentinels:
            async with sentinels.primary_for("main") as client:
                yield client

    return url or (primary if sentinel else lambda: coredis.RedisCluster("127.0.0.1", cluster))


async def main(where, holds=(0,), tasks=None, keys=(None,), seed=0, **limits):
    """Each job lasts one of `holds`. They come from `tasks` callers, or else from one map."""
    chance, numbers = random.Random(seed), itertools.count()
    items = ((chance.choice(keys), chance.choice(holds)) for _ in itertools.count())

    async def job(item):
        note("start", number := next(numbers), item[0])
        try:
            if item[1]:
                await anyio.sleep(item[1])
        finally:
            note("end", number)

    async def work(**options):
        while True:
            with suppress(LeaseLost):
                await for_each(job, items, limiter=limit, **keyed, **options)
            note("lost")

    keyed = {"key": lambda item: item[0]} if any(keys) else {}
    if "rate" in limits:
        limits["rate"] = Rate(**limits["rate"])
    with anyio.open_signal_receiver(signal.SIGUSR1) as stalls:
        async with RedisLimiter.connect(address(**where), **{"name": "t"} | limits) as limit:
            note("joined")
            async with anyio.create_task_group() as group:
                for _ in range(tasks or 1):
                    group.start_soon(lambda: work(concurrency=1) if tasks else work())
                async for _ in stalls:
                    note("stalled")
                    time.sleep(4)
                    note("recovered")


if __name__ == "__main__":
    signal.signal(signal.SIGCONT, woke)
    note("loaded")
    if sys.stdin.readline():
        anyio.run(lambda: main(**json.loads(sys.argv[2])), backend=sys.argv[1])
