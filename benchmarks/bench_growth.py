"""Work that could grow faster than its input. Each case does `n` of something, timing a part."""

import asyncio
import gc
import math
import statistics
import time
from contextlib import AsyncExitStack, contextmanager
from functools import partial

import anyio
from harness import AT_ONCE, asyncio_job, table
from redis_servers import INSTALL_HINT, Server, redis_binary

from runpool import Limiter, Queue, Rate, Retry, RetryAfter, current_job, for_each
from runpool.redis import RedisLimiter

ROUNDS = 5
MOST_GROWTH = 15
DAY = 86_400


def ignore(event):
    pass


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def retry_afters(n, timed):
    async def job(_):
        if current_job().attempt == 1:
            raise RetryAfter(0.001)

    with timed():
        async with Queue(n, retry=Retry(2)) as queue:
            for item in range(n):
                queue.add(job, item, key=item)


async def resizes(n, timed):
    async def job(item):
        limit.concurrency = n + item % 2
        await asyncio.sleep(0)

    limit = Limiter(n)
    with timed():
        async with Queue(limiter=limit) as queue:
            for item in range(n):
                queue.add(job, item)


async def heavy_waiter(n, timed):
    outer, inner = Limiter(n), Limiter(1)
    inner.pause()
    async with asyncio.TaskGroup() as tasks:
        for item in range(n):
            tasks.create_task(outer.run(inner.run, asyncio_job, item))
        await until(lambda: inner.pending_count == n)
        tasks.create_task(outer.run(asyncio_job, 0, weight=n))
        await until(lambda: outer.pending_count == 1)
        with timed():
            inner.resume()
            await outer.run(asyncio_job, 0)  # the last in line


async def many_maps(limit, n, **options):
    async with asyncio.TaskGroup() as tasks:
        for _ in range(n):
            tasks.create_task(for_each(asyncio_job, range(5), limiter=limit, **options))


async def maps_on_one_key(n, timed):
    with timed():
        await many_maps(Limiter(AT_ONCE, per_key=1), n, key="host")


async def adds_on_redis(url, n, timed):
    async with RedisLimiter.connect(url, name="growth", concurrency=100_000) as limit:
        async with Queue(n // 2, limiter=limit) as queue:
            with timed():
                for item in range(n):
                    queue.add(asyncio_job, item)


async def subscriber_and_maps(n, timed):
    limit = Limiter(10, rate=Rate(1_000_000))
    limit.subscribe(ignore)
    with timed():
        await many_maps(limit, n)


async def subscribed_queues(n, timed):
    limit = Limiter(10)
    with timed():
        async with AsyncExitStack() as stack:
            queues = [await stack.enter_async_context(Queue(limiter=limit)) for _ in range(n)]
            for queue in queues:
                queue.subscribe(ignore)
            for queue in queues * 5:
                queue.add(asyncio_job, 0)


async def subscriber_beside_keys(n, timed):
    limit = Limiter(AT_ONCE, per_key_rate=Rate(1, per=DAY))
    async with Queue(limiter=limit) as held, Queue(limiter=limit) as watched:
        for key in [*range(n)] * 2:
            held.add(asyncio_job, 0, key=key)
        await held.wait_until(lambda stats: stats.succeeded == n)
        watched.subscribe(ignore)
        with timed():
            for item in range(n):
                watched.add(asyncio_job, item, key=None)
            await watched.join()
        assert held.clear() == n


async def large_cost_first(n, timed):
    limit = Limiter(AT_ONCE, rate=Rate(n, per=DAY, unit="tokens"))
    await for_each(asyncio_job, range(n), limiter=limit, cost={"tokens": 1})
    async with Queue(limiter=limit) as queue:
        queue.add(asyncio_job, 0, cost={"tokens": n})
        with timed():
            for item in range(n):
                queue.add(asyncio_job, item, cost={"tokens": 1})
        assert queue.clear() == n + 1


async def rate_settings(n, timed):
    limit = Limiter(AT_ONCE, rate=Rate(10_000_000, per=DAY))
    with timed():
        for step in range(n // 500):
            await for_each(asyncio_job, range(500), limiter=limit)
            limit.rate = Rate(10_000_001 + step, per=DAY)


def cases(url):
    return [
        ("n jobs with distinct keys, each raising one `RetryAfter`", 60, retry_afters),
        ("n jobs, each setting `concurrency`", 60, resizes),
        ("a weighted waiter, while n holders wait on another limiter", 100, heavy_waiter),
        ("n maps on one key", 40, maps_on_one_key),
        ("n `Queue.add` on a `RedisLimiter` with a large cap", 1000, partial(adds_on_redis, url)),
        ("a subscriber, with a rate and n maps", 100, subscriber_and_maps),
        ("n subscribed queues on one limiter", 30, subscribed_queues),
        ("a subscribed queue of n jobs, beside n rate-limited keys", 300, subscriber_beside_keys),
        ("n jobs behind a large cost, over a history of n starts", 500, large_cost_first),
        ("n starts, with `rate` set after each 500", 5000, rate_settings),
    ]


def cpu_seconds(case, n):
    spent = math.nan

    @contextmanager
    def timed():
        nonlocal spent
        gc.collect()
        began = time.process_time()
        yield
        spent = time.process_time() - began

    anyio.run(case, n, timed)
    return spent


def row(work, n, case):
    rounds = [(cpu_seconds(case, n), cpu_seconds(case, 10 * n)) for _ in range(ROUNDS)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    verdict = "" if many / few <= MOST_GROWTH else f", **over {MOST_GROWTH}x**"
    times = f"{few * 1000:,.1f} ms", f"{many * 1000:,.1f} ms"
    return [work, f"{n:,}", *times, f"{many / few:.1f}x{verdict}"]


def run():
    if redis_binary() is None:
        raise SystemExit(INSTALL_HINT)
    with Server() as server:
        rows = [row(*case) for case in cases(server.url)]
    return table(["work", "n", "CPU at n", "at 10n", "growth"], rows)
