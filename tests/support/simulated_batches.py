"""Whole batches with `Adaptive` and `Retry(3)`, on a clock that jumps."""

import heapq
import random
from dataclasses import dataclass
from unittest import mock

import anyio
import loops
from simulated_servers import Cap, FixedWindow, Server, TokenBucket

import runpool

KINDS = {
    "cap": Cap,
    "quota": TokenBucket,
    "quota for each minute": FixedWindow,
    "quota of tokens": TokenBucket,
    "no limit": Server,
}
TOKENS = [0.1] * 6 + [1, 1, 3]  # what an item may cost, in calls of the usual size
RETRY = runpool.Retry(3)


@dataclass
class Ending:
    seconds: float
    lost: list  # good items that failed
    calls: list  # the item of each
    served_at: list
    failed_at: dict  # by item


def scattered(seed, share, items):
    return set(random.Random(seed).sample(range(items), round(share * items)))


def play_batch(seed, kind="no limit", size=1, latency=0.3, items=1500, **options):
    """A `bad` item always fails as overload does, and any call does so by `chance`.

    If the server `charges`, bad items count against its limit.
    """
    bad, rng = options.get("bad", ()), random.Random(seed)
    burst = {"burst": max(3, size)} if KINDS[kind] is TokenBucket else {}
    server = KINDS[kind](rng, size, latency, errors=options.get("chance", 0), **burst)
    sizes = rng.choices(TOKENS, k=items) if kind == "quota of tokens" else [1] * items
    calls, served_at, failed = [], [], {}

    async def call(item):
        calls.append(item)
        if item in bad and not options.get("charges"):
            took, refusal = 0.02, True
        else:
            took, refusal = server.answer(anyio.current_time(), sizes[item])
        await anyio.sleep(took)
        if refusal and kind == "quota of tokens" and item not in bad:
            raise runpool.RetryAfter  # nothing else could tell a large item from a bad one
        if refusal or item in bad:
            raise ConnectionError
        served_at.append(loops.now())

    async def main():
        adaptive, retry = runpool.Adaptive(on=ConnectionError), options.get("retry", RETRY)
        await runpool.map_settled(
            call,
            range(items),
            concurrency=adaptive,
            retry=retry,
            on_settled=lambda each: each.error and failed.update({each.item: loops.now()}),
        )
        return Ending(
            anyio.current_time(), sorted(set(failed) - set(bad)), calls, served_at, failed
        )

    with mock.patch("runpool._values.retry._random", random.Random(seed)):  # the jitter
        return loops.run("asyncio", main)


def drawn(seed, share=0, kinds=4):
    """Options for `play_batch`: a limited server, from two calls a minute to twenty a second."""
    rng = random.Random(f"batch {seed}")
    kind, items = rng.choice([*KINDS][:kinds]), rng.choice([12, 40, 300, 600])
    per_minute = round(2 * 600 ** rng.random())
    return {
        "kind": kind,
        "size": rng.choice([1, 2, 5, 20]) if kind == "cap" else per_minute / 60,
        "latency": 0.05 * 100 ** rng.random(),
        "items": items,
        "bad": scattered(seed, share, items),
        "chance": rng.choice([0, 0, 0, 0.02]),
    }


def cause_of_loss(ending, item):
    """Only a server that has served nobody for at least one share of the wait may lose an item."""
    when = ending.failed_at[item]
    silent_for = when - max((each for each in ending.served_at if each <= when), default=0)
    return "the wait ran out" if silent_for >= 30 else "unexplained"


def play_times(times, concurrency, workers=None):
    """Each item is its run time. Give the seconds, and the latency over an idle server's."""

    async def call(seconds):
        now = anyio.current_time()
        ends = (max(now, free_at[0]) if workers else now) + seconds
        heapq.heapreplace(free_at, ends)
        await anyio.sleep_until(ends)
        return ends - now

    async def main():
        latencies = await runpool.map_concurrent(call, times, concurrency=concurrency)
        return anyio.current_time(), sum(latencies) / sum(times)

    free_at = [0] * (workers or 1)
    return loops.run("asyncio", main)
