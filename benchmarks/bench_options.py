"""What options cost: beside the plain map, and beside what one would write by hand."""

import asyncio
import heapq
import itertools
from functools import partial

import aiolimiter
import anyio
import outcome
import trio
from bench_core import with_runpool
from bench_features import our_queue, our_retry
from harness import AT_ONCE, ITEMS, race, table, worker_loop

import runpool

FEWER_ITEMS, ROUNDS = 20_000, 5
KEYS, TIMEOUT, ATTEMPTS = 20, 30, 3
RATE = 1_000_000  # a second, which never binds


def key_of(item):
    return item % KEYS


async def our_everything(per_key, job, items):
    limiter = runpool.Limiter(AT_ONCE, rate=runpool.Rate(RATE), per_key=per_key)
    return await runpool.map_concurrent(
        job, items, limiter=limiter, key=key_of, timeout=TIMEOUT, retry=runpool.Retry(ATTEMPTS)
    )


class TrioBucket:
    """A token bucket like aiolimiter's, which runs only on asyncio."""

    def __init__(self, rate):
        self.rate, self.level, self.at = rate, rate, trio.current_time()

    async def acquire(self):
        now = trio.current_time()
        self.level, self.at = min(self.level + (now - self.at) * self.rate, self.rate) - 1, now
        if self.level < 0:
            await trio.sleep(-self.level / self.rate)


async def by_hand_on_asyncio(per_key, job, items):
    semaphores = [asyncio.Semaphore(per_key) for _ in range(KEYS)]
    rate, results, source = aiolimiter.AsyncLimiter(RATE, 1), [None] * len(items), enumerate(items)

    async def worker():
        for index, item in source:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    async with semaphores[key_of(item)], rate, asyncio.timeout(TIMEOUT):
                        results[index] = await job(item)
                    break
                except Exception:
                    if attempt == ATTEMPTS:
                        raise
                await asyncio.sleep(0.1 * attempt)

    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))
    return results


async def by_hand_on_trio(per_key, job, items):
    semaphores = [trio.Semaphore(per_key) for _ in range(KEYS)]
    rate, results, source = TrioBucket(RATE), [None] * len(items), enumerate(items)

    async def worker():
        for index, item in source:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    async with semaphores[key_of(item)]:
                        await rate.acquire()
                        with trio.fail_after(TIMEOUT):
                            results[index] = await job(item)
                    break
                except Exception:
                    if attempt == ATTEMPTS:
                        raise
                await trio.sleep(0.1 * attempt)

    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(worker)
    return results


async def with_adaptive(job, items):
    return await runpool.map_concurrent(job, items, concurrency=runpool.Adaptive(max=AT_ONCE))


async def with_subscriber(job, items):
    limiter = runpool.Limiter(AT_ONCE)
    limiter.subscribe(lambda _: None)
    return await runpool.map_concurrent(job, items, limiter=limiter)


async def contended(make_limiter, job, items):
    limiter = make_limiter(AT_ONCE // 10)

    async def limited(item):
        async with limiter:
            return await job(item)

    return await worker_loop(limited, items)


async def priority_queue(job, items):
    queue, order = asyncio.PriorityQueue(), itertools.count()

    async def worker():
        while True:
            _, _, item, future = await queue.get()
            try:
                future.set_result(await job(item))
            except Exception as error:
                future.set_exception(error)
            queue.task_done()

    workers = [asyncio.create_task(worker()) for _ in range(AT_ONCE)]
    for item in items:
        queue.put_nowait((0, next(order), item, asyncio.Future()))
    await queue.join()
    for each in workers:
        each.cancel()


async def trio_priority_queue(job, items):
    """trio has no priority queue and no future: a heap, and an event beside each outcome."""
    heap, order = [], itertools.count()

    async def worker():
        while heap:
            _, _, item, done, result = heapq.heappop(heap)
            result.append(await outcome.acapture(job, item))
            done.set()

    for item in items:
        heapq.heappush(heap, (0, next(order), item, trio.Event(), []))
    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(worker)


def steady(backend):
    """For each row: the work, runpool's way of doing it, and the name and way of its yardstick."""
    by_hand = by_hand_on_trio if backend == "trio" else by_hand_on_asyncio
    for per_key, binds in ((4, "which binds"), (10, "which does not")):
        yield (
            f"a rate, {KEYS} keys, timeout and retry; `per_key={per_key}`, {binds}",
            partial(our_everything, per_key),
            "a worker loop by hand",
            partial(by_hand, per_key),
        )
    yield "`timeout` and `retry`", our_retry, "the plain map", with_runpool
    yield "`Adaptive`", with_adaptive, "the plain map", with_runpool
    yield "a subscriber that does nothing", with_subscriber, "the plain map", with_runpool
    yield (
        "`async with limit`, 100 tasks for 10 slots",
        partial(contended, runpool.Limiter),
        "anyio.CapacityLimiter",
        partial(contended, anyio.CapacityLimiter),
    )


def all_at_once(backend):
    """Rows in which some contender holds every item at once, so that their number matters."""
    by_hand = trio_priority_queue if backend == "trio" else priority_queue
    yield "a queue", our_queue, "a priority queue by hand", by_hand


def ratios(backend, comparisons, items):
    found = list(comparisons(backend))
    ways = {way: way for _, ours, _, theirs in found for way in (ours, theirs)}
    times = race(backend, ways, items, ROUNDS)
    for work, ours, yardstick, theirs in found:
        yield work, f"{times[ours]:.1f}", yardstick, f"{times[ours] / times[theirs]:.2f}x"


def run():
    on_asyncio, on_trio = (
        [*ratios(backend, steady, FEWER_ITEMS), *ratios(backend, all_at_once, ITEMS)]
        for backend in ("asyncio", "trio")
    )
    rows = [[*row, other[-1]] for row, other in zip(on_asyncio, on_trio, strict=True)]
    return table(["work", "runpool, µs", "beside", "runpool / it", "on trio"], rows)
