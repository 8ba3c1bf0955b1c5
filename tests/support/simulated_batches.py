"""Whole batches with `Adaptive` and `Retry(3)`, on a clock that jumps."""

import random
from dataclasses import dataclass
from unittest import mock

import anyio
import loops
from simulated_servers import Cap, FixedWindow, Server, TokenBucket

import runpool

KINDS = {"cap": Cap, "quota": TokenBucket, "quota for each minute": FixedWindow, "no limit": Server}
RETRY = runpool.Retry(3)


@dataclass
class Ending:
    seconds: float
    lost: list  # good items that failed
    calls: list  # the item of each


def scattered(seed, share, items):
    return set(random.Random(seed).sample(range(items), round(share * items)))


def play_batch(seed, kind="no limit", size=1, latency=0.3, items=1500, **options):
    """A `bad` item always fails as overload does, and any call does so by `chance`.

    If the server `charges`, bad items count against its limit.
    """
    bad, rng = options.get("bad", ()), random.Random(seed)
    burst = {"burst": max(3, size)} if kind == "quota" else {}
    server = KINDS[kind](rng, size, latency, errors=options.get("chance", 0), **burst)
    calls = []

    async def call(item):
        calls.append(item)
        if item in bad and not options.get("charges"):
            took, refusal = 0.02, True
        else:
            took, refusal = server.answer(anyio.current_time())
        await anyio.sleep(took)
        if refusal or item in bad:
            raise ConnectionError

    async def main():
        adaptive, retry = runpool.Adaptive(on=ConnectionError), options.get("retry", RETRY)
        failed = []
        await runpool.map_settled(
            call,
            range(items),
            concurrency=adaptive,
            retry=retry,
            on_settled=lambda each: each.error and failed.append(each.item),
        )
        return Ending(anyio.current_time(), sorted(set(failed) - set(bad)), calls)

    with mock.patch("runpool._values.retry._random", random.Random(seed)):  # the jitter
        return loops.run("asyncio", main)


def drawn(seed, share=0):
    """Options for `play_batch`: a limited server, from two calls a minute to twenty a second."""
    rng = random.Random(f"batch {seed}")
    kind, items = rng.choice([*KINDS][:3]), rng.choice([12, 40, 300, 600])
    per_minute = round(2 * 600 ** rng.random())
    return {
        "kind": kind,
        "size": rng.choice([1, 2, 5, 20]) if kind == "cap" else per_minute / 60,
        "latency": 0.05 * 100 ** rng.random(),
        "items": items,
        "bad": scattered(seed, share, items),
        "chance": rng.choice([0, 0, 0, 0.02]),
    }
