"""Whole batches that meet an outage and bad items, in each way of calling, on a virtual clock."""

import random
from typing import NamedTuple

import anyio
import loops
from outcome import Error

import runpool
from runpool import Adaptive, Breaker, Limiter, Retry

GIVE_UP = 300
FEW = 4  # with three attempts each, one of so many jobs can end before the tenth failure


class Call(NamedTuple):
    item: int
    began: float
    ended: float
    served: bool


class Ending(NamedTuple):
    calls: list[Call]  # in the order sent
    lost: dict[int, tuple[float, Exception]]  # the good items that failed, with when and how
    seconds: float


def drawn(seed):
    rng = random.Random(seed)
    items, reply = rng.choice([30, 200, 800]), 0.02 * 200 ** rng.random()
    most, first = rng.choice([2, 8, 32, 100]), rng.randrange(items // 2)
    scattered = rng.sample(range(items), int(items * rng.choice([0.02, 0.1, 0.3])))
    down_from = rng.random() * items * reply / most
    return {
        "items": items,
        "reply": reply,
        "failing": rng.choice([0.01, 0.01, 1, 10]),
        "most": most,
        "bad": {*rng.choice([[], scattered, range(first, first + rng.randrange(1, items // 3))])},
        "outage": (down_from, down_from + rng.choice([0, 3, 30, 120, 240])),
        "adaptive": rng.random() < 0.5,
        "way": rng.choice(["map", "key", "wrapper"]),
        "backend": rng.choice(["asyncio", "trio"]),
    }


def play(seed, items, reply, failing, most, bad, outage, adaptive, way, backend):
    """`reply` and `failing` are the seconds that a success and a failure take."""

    async def job(item):
        began = loops.now()
        served = item not in bad and not outage[0] <= began < outage[1]
        seconds = reply * rng.uniform(0.5, 1.5) if served else failing
        calls.append(Call(item, began, began + seconds, served))
        await anyio.sleep(seconds)
        if not served:
            raise ConnectionError

    def settled(each):
        if isinstance(each.outcome, Error) and each.item not in bad:
            lost[each.item] = loops.now(), each.error

    async def main():
        search, retry = Adaptive(max=most, on=ConnectionError), Retry(3, jitter=False)
        if not adaptive:
            limit = Limiter(most, breaker=Breaker(ConnectionError))
        else:
            limit = Limiter(200, per_key=search) if way == "key" else Limiter(search)
        if way == "wrapper":
            await runpool.map_settled(limit(job, retry=retry), range(items), on_settled=settled)
        else:
            options = {"limiter": limit, "retry": retry, "key": "host" if way == "key" else None}
            await runpool.map_settled(job, range(items), on_settled=settled, **options)
        return loops.now()

    rng, calls, lost = random.Random(seed), [], {}
    return Ending(calls, lost, loops.run(backend, main))


def cause_of_loss(ending, item):
    """One of the two that the breaker's settings allow, or else "unexplained"."""
    when, error = ending.lost[item]
    calls = [each for each in ending.calls if each.began <= when]
    if isinstance(error, runpool.Rejected):
        silent = not any(each.served and when - GIVE_UP < each.ended < when for each in calls)
        return "gave up" if silent else "unexplained"
    last_served = max((n for n, each in enumerate(calls) if each.served), default=-1)
    doubted = {each.item for each in calls[: last_served + 1] if not each.served}
    left = {each.item for each in ending.calls[last_served + 1 :]} - doubted
    return "too few" if item in left and len(left) <= FEW else "unexplained"
