"""Whole batches that meet an outage and bad items, in each way of calling, on a virtual clock."""

import random
from typing import NamedTuple

import anyio
import loops

import runpool
from runpool import Adaptive, Breaker, Limiter, Retry

GIVE_UP, SHARE, ATTEMPTS = 300, 30, 3
WAYS = ["map", "key", "wrapper", "many keys", "small buffer", "queue", "no retry", "inside"]


class Call(NamedTuple):
    item: int
    began: float
    ended: float
    served: bool


class Ending(NamedTuple):
    calls: list[Call]  # in the order sent
    errors: dict[int, tuple[float, Exception]]  # the items that failed, with when and how
    lost: set[int]  # the good ones among them
    seconds: float


def drawn(seed, ways=WAYS):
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
        "way": rng.choice(ways),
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

    def settled(item, error):
        if error is not None:
            errors[item] = loops.now(), error

    async def main():
        search = Adaptive(max=most, on=ConnectionError)
        retry = None if way == "no retry" else Retry(ATTEMPTS, jitter=False)
        if not adaptive:
            limit = Limiter(most, breaker=Breaker(ConnectionError))
        else:
            limit = Limiter(200, per_key=search) if way == "key" else Limiter(search)
        key = {"key": "host", "many keys": lambda item: item // 2}.get(way)
        fn, options = job, {"limiter": limit, "retry": retry, "key": key}
        if way in ("wrapper", "inside"):
            wrapper, options = limit(job, retry=retry), {}
            fn = wrapper if way == "wrapper" else lambda item: wrapper(item)
        told = {"on_settled": lambda each: settled(each.item, each.error)}
        if way == "queue":
            options = {"limiter": limit, "retry": retry}
            async with runpool.Queue(on_error=lambda j, e: settled(j.id, e), **options) as queue:
                for item in range(items):
                    queue.add(job, item, id=item)
        elif way == "small buffer":
            async with runpool.stream_settled(fn, range(items), buffer=5, **options, **told) as s:
                assert len([each async for each in s]) == items
        else:
            await runpool.map_settled(fn, range(items), **options, **told)
        return loops.now()

    rng, calls, errors = random.Random(seed), [], {}
    seconds = loops.run(backend, main)
    return Ending(calls, errors, errors.keys() - bad, seconds)


def cause_of_loss(ending, item, way):
    """Which part of the outage rule allows this good item to fail, or else "unexplained"."""
    when = ending.errors[item][0]
    calls = [each for each in ending.calls if each.began <= when]
    own = [each for each in calls if each.item == item]
    if own and way == "no retry":
        return "no retry" if len(own) == 1 else "unexplained"
    peers = [each for each in calls if way != "many keys" or each.item // 2 == item // 2] or calls
    served = [each for each in peers if each.served and each.ended <= when]
    # Point 3: nothing was served for a share for each job that then failed, and this was one.
    last_served = max((each.began for each in served), default=-1)
    silent_for = when - next(each.began for each in peers if each.began > last_served)
    ended = [n for n, (at, _) in ending.errors.items() if at == when]
    shares = len([n for n in ended if way != "many keys" or n // 2 == item // 2])
    is_unknown = way == "many keys" and not served
    wait = SHARE if is_unknown else min(GIVE_UP, SHARE * shares)
    return "the wait ran out" if silent_for >= wait else "unexplained"
