"""Four processes of four tasks under a cap of three, beside redis-rate-limiters."""

import asyncio
import multiprocessing
import re
import statistics
import time
from contextlib import asynccontextmanager

import anyio
import limiters
import redis.asyncio
from harness import table
from redis_servers import INSTALL_HINT, Server, redis_binary

from runpool.redis import RedisLimiter

PROCESSES, TASKS, CAP, SECONDS, ROUNDS = 4, 4, 3, 3, 5


def ours(url):
    return RedisLimiter.connect(url, name="bench", concurrency=CAP)


@asynccontextmanager
async def peer(url):
    async with redis.asyncio.Redis.from_url(url) as client:
        yield limiters.AsyncSemaphore(name="bench", capacity=CAP, expiry=30, connection=client)


async def grants(connect, url, hold, begin_at):
    async def task():
        count = 0
        await asyncio.sleep(begin_at - time.time())
        while time.time() < begin_at + SECONDS:
            async with limit:
                count += time.time() < begin_at + SECONDS
                if hold:
                    await asyncio.sleep(hold)
        return count

    async with connect(url) as limit:
        return sum(await asyncio.gather(*(task() for _ in range(TASKS))))


def process(*args):
    return asyncio.run(grants(*args))


def contest(pool, server, connect, hold):
    """Grants a second, round trips a grant, and how far apart the processes' shares are."""
    server.cli("FLUSHALL")
    server.cli("CONFIG", "RESETSTAT")
    counts = pool.starmap(process, [(connect, server.url, hold, time.time() + 0.5)] * PROCESSES, 1)
    reads = int(re.search(r"total_reads_processed:(\d+)", server.cli("INFO", "stats"))[1])
    return sum(counts) / SECONDS, reads / sum(counts), max(counts) / max(min(counts), 1) - 1


async def quiet_calls(server, seconds):
    async with ours(server.url) as limit, anyio.create_task_group() as tasks:
        for _ in range(16):
            tasks.start_soon(limit.run, anyio.sleep_forever)
        await anyio.sleep(0.5)
        server.cli("CONFIG", "RESETSTAT")
        await anyio.sleep(seconds)
        calls = server.command_stats()["evalsha"]["calls"]
        tasks.cancel_scope.cancel()
    return calls


def run():
    if redis_binary() is None:
        raise SystemExit(INSTALL_HINT)
    rows, contenders = [], {"runpool": ours, "redis-rate-limiters": peer}
    with Server() as server, multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
        contest(pool, server, ours, 0)  # lets the processes finish importing
        for hold in (0, 0.01):
            runs = {name: [] for name in contenders}
            for _ in range(ROUNDS):
                for name, connect in contenders.items():
                    runs[name].append(contest(pool, server, connect, hold))
            medians = {n: [*map(statistics.median, zip(*r, strict=True))] for n, r in runs.items()}
            for name, (rate, trips, spread) in medians.items():
                best = CAP / hold if hold else medians["redis-rate-limiters"][0]
                relative = f"{rate / best:.0%} of the ideal" if hold else f"{rate / best:.2f}x"
                row = [f"{rate:,.0f}", relative, f"{trips:.2f}", f"{spread:.1%}"]
                rows.append([f"{hold * 1000:.0f} ms", name, *row])
        calls = anyio.run(quiet_calls, server, 10)
    header = ["hold", "contender", "grants a second", "relative", "round trips a grant", "spread"]
    return (
        f"{table(header, rows)}\n\n"
        f"With 3 jobs holding and 13 waiting for 10 s, a process made {calls:.0f} script calls."
    )
