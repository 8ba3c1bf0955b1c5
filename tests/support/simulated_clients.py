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


@dataclass
class Score:
    goodput: float  # successes, as a percentage of the most that the server allows
    refused: float  # the percentage of attempts that were refused or timed out
    latency: float  # of the successes, over an idle server's
    last_latency: float  # the same, in the last quarter of the run
    fairness: float  # Jain's index of the clients' successes, in the second half


class Trial:
    """One run against a scenario's server."""

    def __init__(self, scenario):
        self.scenario, self.jitter = scenario, random.Random(0)
        self.successes, self.refusals = [], 0

    def attempt(self, client, now):
        """How long an attempt takes, and its error if it fails."""
        server, timeout = self.scenario.server, self.scenario.timeout or math.inf
        took, refusal = server.answer(now)
        if took > timeout:
            took, error = timeout, TimeoutError()
        elif refusal is None:
            if now + took < self.scenario.seconds:
                self.successes.append((now + took, took / server.latency(now), client))
            return took, None
        elif refusal.retry_after is None:
            error = Overloaded()
        else:
            error = runpool.RetryAfter(refusal.retry_after)
        self.refusals += 1
        return took, error

    def backoff(self, attempt, error):
        """`Retry`'s default, but seeded."""
        return min(0.1 * 2 ** min(attempt - 1, 20), 30) * self.jitter.uniform(0.5, 1)

    def score(self):
        seconds, successes = self.scenario.seconds, self.successes

        def latency(since):
            ratios = [ratio for ended, ratio, _ in successes if ended >= since]
            return sum(ratios) / len(ratios) if ratios else math.nan

        late = [client for ended, _, client in successes if ended >= seconds / 2]
        shares = [late.count(client) for client in range(len(self.scenario.clients))]
        return Score(
            goodput=100 * len(successes) / self.scenario.best(),
            refused=100 * self.refusals / (self.refusals + len(successes)),
            latency=latency(0),
            last_latency=latency(0.75 * seconds),
            fairness=len(late) ** 2 / len(shares) / max(1, sum(share**2 for share in shares)),
        )


def play(scenario, concurrency=None, *, backend="asyncio", listener=None):
    """Each client maps endless items, and retries each until it succeeds.

    `concurrency` is an `Adaptive` unless given. A `listener` hears the events of their limiters.
    """
    trial = Trial(scenario)
    concurrency = concurrency or runpool.Adaptive(max=scenario.most, on=Overloaded)

    async def client(number):
        async def job(item):
            took, error = trial.attempt(number, anyio.current_time())
            await anyio.sleep(took)
            if error:
                raise error

        options = {"concurrency": concurrency}
        if listener:
            options = {"limiter": runpool.Limiter(concurrency)}
            options["limiter"].subscribe(listener)
        await anyio.sleep(scenario.clients[number])
        retry = runpool.Retry(10**9, backoff=trial.backoff)
        await runpool.for_each(job, itertools.count(), retry=retry, **options)

    async def main():
        with anyio.move_on_after(scenario.seconds):
            async with anyio.create_task_group() as tasks:
                for number in range(len(scenario.clients)):
                    tasks.start_soon(client, number)

    loops.run(backend, main)
    return trial.score()
