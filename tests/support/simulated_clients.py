"""Runs real maps against a simulated server, on a clock that jumps, and scores them."""

import itertools
import math
import random
from dataclasses import dataclass

import anyio
import loops

import runpool


class Overloaded(Exception):
    """A 429 or 503 that names no time."""


class Plain:
    """A contender is a `limiter`, and a `call` that makes each attempt by awaiting `send()`."""

    def __init__(self, concurrency):
        self.limiter = runpool.Limiter(concurrency)

    def call(self, send):
        return send()


def adaptive(scenario):
    return Plain(runpool.Adaptive(max=scenario.most, on=Overloaded))


@dataclass
class Score:
    goodput: float  # successes, as a percentage of the most that the server allows
    refused: float  # the percentage of attempts that were refused or timed out
    latency: float  # of the successes, over an idle server's
    last_latency: float  # the same, in the last quarter of the run
    fairness: float  # Jain's index of the clients' successes, in the second half
    limits: list  # (time, the first client's limit)


def play(scenario, contender=adaptive, *, backend="asyncio", readings=0):
    """Each client has endless items, and retries each until it succeeds."""
    server, seconds, jitter = scenario.server, scenario.seconds, random.Random(0)
    successes, refusals, limits = [], [], []

    def backoff(attempt, error):  # Retry's default, but seeded
        return min(0.1 * 2 ** min(attempt - 1, 20), 30) * jitter.uniform(0.5, 1)

    async def client(number, mine):
        async def send():
            began = anyio.current_time()
            took, refusal = server.answer(began)
            await anyio.sleep(min(took, scenario.timeout or math.inf))
            if scenario.timeout and took > scenario.timeout:
                error = TimeoutError()
            elif refusal is None:
                successes.append((began + took, took / server.latency(began), number))
                return
            elif refusal.retry_after is None:
                error = Overloaded()
            else:
                error = runpool.RetryAfter(refusal.retry_after)
            refusals.append(began)
            raise error

        async def job(item):
            await mine.call(send)

        await anyio.sleep(scenario.clients[number])
        retry = runpool.Retry(10**9, backoff=backoff)
        options = {"concurrency": scenario.most, "limiter": mine.limiter, "retry": retry}
        await runpool.for_each(job, itertools.count(), **options)

    async def main():
        contenders = [contender(scenario) for _ in scenario.clients]
        async with anyio.create_task_group() as tasks:
            for number, each in enumerate(contenders):
                tasks.start_soon(client, number, each)
            for step in range(readings):
                await anyio.sleep_until(seconds * step / readings)
                limits.append((anyio.current_time(), contenders[0].limiter.concurrency))
            await anyio.sleep_until(seconds)
            tasks.cancel_scope.cancel()

    loops.run(backend, main)

    def latency(since):
        ratios = [ratio for ended, ratio, _ in successes if ended >= since]
        return sum(ratios) / len(ratios) if ratios else math.nan

    late = [number for ended, _, number in successes if ended >= seconds / 2]
    shares = [late.count(number) for number in range(len(scenario.clients))]
    return Score(
        goodput=100 * len(successes) / scenario.best(),
        refused=100 * len(refusals) / (len(refusals) + len(successes)),
        latency=latency(0),
        last_latency=latency(0.75 * seconds),
        fairness=len(late) ** 2 / len(shares) / max(1, sum(share**2 for share in shares)),
        limits=limits,
    )
