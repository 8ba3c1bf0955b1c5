"""What one thread pays to go through a limiter that nobody else is using."""

import statistics
import threading
import time

import pyrate_limiter
from anyio.from_thread import start_blocking_portal
from harness import ROUNDS, table

import runpool

CALLS = 3000


def block_of(manager):
    def block():
        with manager:
            pass

    return block


def timed(call):
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6


def run():
    limit = runpool.sync.Limiter(8)
    rate = pyrate_limiter.Rate(10**9, pyrate_limiter.Duration.SECOND)
    with start_blocking_portal() as portal, pyrate_limiter.Limiter(rate) as pyrate:
        contenders = {
            "`BlockingPortal.call`": lambda: portal.call(int),
            "runpool, `with limit:`": block_of(limit),
            "runpool, `limit.run`": lambda: limit.run(int),
            "pyrate-limiter, `try_acquire`": lambda: pyrate.try_acquire("job"),
            "`threading.Semaphore`": block_of(threading.Semaphore(8)),
        }
        rounds = [[timed(call) for call in contenders.values()] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    rows = [
        [name, f"{spent:.1f}", f"{spent / times[0]:.2f}x"]
        for name, spent in zip(contenders, times, strict=True)
    ]
    return table(["contender", "wall µs a call", "relative"], rows)
