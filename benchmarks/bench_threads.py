"""What threads pay to go through a limiter with a rate."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyrate_limiter
from harness import table

import runpool

CALLS, ROUNDS = 8000, 7
RATE = 10**9  # a second, which never binds


def block(limit):
    with limit:
        pass


def repeat(call, times):
    for _ in range(times):
        call()


def timed(call, pool, threads):
    """With no threads, it is the main one that calls."""
    began = time.process_time()
    if threads:
        list(pool.map(repeat, [call] * threads, [CALLS // threads] * threads))
    else:
        repeat(call, CALLS)
    return (time.process_time() - began) / CALLS * 1e6


def row(name, pool, threads, cap):
    def ours():
        limit = runpool.sync.Limiter(cap, rate=runpool.Rate(RATE))
        return timed(partial(block, limit), pool, threads)

    def theirs():
        rate = pyrate_limiter.Rate(RATE, pyrate_limiter.Duration.SECOND)
        with pyrate_limiter.Limiter(rate) as limit:
            return timed(partial(limit.try_acquire, "job"), pool, threads)

    rounds = [(ours(), theirs()) for _ in range(ROUNDS)]
    mine, other = map(statistics.median, zip(*rounds, strict=True))
    return [name, f"{mine:.1f}", f"{other:.1f}", f"{mine / other:.1f}x"]


def run():
    with ThreadPoolExecutor(8) as pool:
        rows = [
            row("one thread", pool, 1, 8),
            row("eight threads", pool, 8, 8),
            row("eight threads that wait for two slots", pool, 8, 2),
            row("the main thread", pool, 0, 8),
        ]
    return table(["callers", "runpool, µs", "pyrate-limiter, µs", "runpool / it"], rows)
