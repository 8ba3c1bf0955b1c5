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
from contextlib import suppress

import anyio
import coredis
from coredis.connection import TCPLocation

from runpool import Rate, for_each
from runpool.redis import LeaseLost, RedisLimiter

STALL, ADD_CALLERS = signal.SIGUSR1, signal.SIGUSR2  # block the loop for 4 s; start four more


def note(word, *details):
    os.write(1, f"{json.dumps([word, time.monotonic(), *details])}\n".encode())


def woke(_, frame):
    waiting_for_io = frame.f_code.co_name in ("select", "get_events")  # asyncio's, trio's
    note("woke idle" if waiting_for_io else "woke busy")


def address(url=None, cluster=None, sentinel=None):
    if sentinel:
        return lambda: coredis.Sentinel([TCPLocation("127.0.0.1", sentinel)]).primary_for("main")
    return url or (lambda: coredis.RedisCluster(startup_nodes=[TCPLocation("127.0.0.1", cluster)]))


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

    async def call():
        for item in items:
            await limit.run(job, item, key=item[0])

    async def map_all():
        key = (lambda item: item[0]) if any(keys) else None
        await for_each(job, items, limiter=limit, key=key)

    async def keep_at(work):
        while True:
            with suppress(LeaseLost):
                await work()
            note("lost")

    if "rate" in limits:
        limits["rate"] = Rate(**limits["rate"])
    with anyio.open_signal_receiver(STALL, ADD_CALLERS) as orders:
        async with RedisLimiter.connect(address(**where), **{"name": "t"} | limits) as limit:
            note("joined")
            async with anyio.create_task_group() as group:
                for work in [call] * tasks if tasks else [map_all]:
                    group.start_soon(keep_at, work)
                async for order in orders:
                    if order == ADD_CALLERS:
                        for _ in range(4):
                            group.start_soon(keep_at, call)
                    else:
                        time.sleep(4)
                        note("recovered")


if __name__ == "__main__":
    signal.signal(signal.SIGCONT, woke)
    note("loaded")
    if sys.stdin.readline():
        anyio.run(lambda: main(**json.loads(sys.argv[2])), backend=sys.argv[1])
