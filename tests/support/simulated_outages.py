"""Whole batches that meet an outage and bad items, in every shape, on a virtual clock."""

import math
import random
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import anyio
import httpx
import loops

import runpool
from runpool import Adaptive, Breaker, Checkpoint, Limiter, Retry
from runpool.httpx import AsyncTransport

ATTEMPTS = 3
SHAPES = {
    "keys": ["none", "shuffled", "grouped"],
    "door": ["plain", "wrapped", "inside", "batched", "transport"],
    "input": ["list", "stream", "queue"],
    "before": ["nothing", "a run with no network", "half a run"],  # which the checkpoint has kept
    "bad": ["none", "scattered", "a run"],
    "limit": ["breaker", "adaptive", "adaptive by key"],
    "backend": ["asyncio", "trio"],
}


class Call(NamedTuple):
    items: list
    began: float
    ended: float
    served: bool


@dataclass
class Ending:
    shape: dict
    keys: list  # each item's
    bad: set
    earlier: list = field(default_factory=list)  # the calls of the run before
    calls: list = field(default_factory=list)  # in the order sent
    settled: dict = field(default_factory=dict)  # when each item ended, and its error if any


def drawn(seed):
    rng = random.Random(seed)
    shape = {name: rng.choice(choices) for name, choices in SHAPES.items()}
    items, reply = rng.choice([4, 12, 30, 180, 600]), 0.02 * 200 ** rng.random()
    most = rng.choice([2, 8, 32, 100])
    down_from = rng.choice([0, rng.random(), rng.random()]) * items * reply / most
    return shape | {
        "items": items,
        "key_count": rng.choice([1, 3, 6, 40]),
        "size": rng.choice([3, 20, 200]),  # of a batched call
        "buffer": rng.choice([None, None, 5]),
        "most": most,
        "reply": reply,  # seconds that a success takes,
        "failing": rng.choice([0.01, 0.01, 1, 10]),  # and a failure
        "outage": (down_from, down_from + rng.choice([0, 3, 25, 45, 120, 240, 1e9])),
        "has_retry": rng.random() < 0.9,
        "before": "nothing" if shape["input"] == "queue" else shape["before"],
    }


def play(seed, shape):
    rng = random.Random(seed)
    ending = Ending(shape, keys_of(shape, rng), bad_items_of(shape, rng))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("runpool._values.retry._random", random.Random(seed)),  # the jitter
        mock.patch(
            "runpool._run.maps.recorder._QUICK", math.inf
        ),  # the clock would outrun a thread
    ):
        kept = None if shape["before"] == "nothing" else Checkpoint(Path(folder, "db"), version=1)
        if kept:
            loops.run(shape["backend"], Batch(ending, rng, kept).run_before)
            ending.earlier, ending.calls, ending.settled = ending.calls, [], {}
        loops.run(shape["backend"], Batch(ending, rng, kept).run)
    return ending


def keys_of(shape, rng):
    items, count = shape["items"], shape["key_count"]
    keys = [None if shape["keys"] == "none" else f"k{n * count // items}" for n in range(items)]
    return rng.sample(keys, items) if shape["keys"] == "shuffled" else keys


def bad_items_of(shape, rng):
    items = shape["items"]
    if shape["bad"] == "scattered":
        return {*rng.sample(range(items), math.ceil(items * rng.choice([0.02, 0.1, 0.3])))}
    first = rng.randrange(items)
    return {*range(first, first + rng.randint(1, items // 3))} if shape["bad"] == "a run" else set()


class Batch:
    def __init__(self, ending, rng, checkpoint):
        self.ending, self.shape, self.rng, self.checkpoint = ending, ending.shape, rng, checkpoint
        self.outage = self.shape["outage"]

    async def server(self, items):
        began, shape = loops.now(), self.shape
        is_down = self.outage[0] <= began < self.outage[1]
        served = not is_down and self.ending.bad.isdisjoint(items)
        seconds = shape["reply"] * self.rng.uniform(0.5, 1.5) if served else shape["failing"]
        self.ending.calls.append(Call(items, began, round(began + seconds, 6), served))
        await anyio.sleep(seconds)
        if not served:
            raise ConnectionError

    async def job(self, item):
        await self.server([item])

    async def http(self, request):
        try:
            await self.job(int(request.url.path[1:]))
        except ConnectionError:
            return httpx.Response(502)
        return httpx.Response(200)

    def settled(self, item, error):
        self.ending.settled[item] = loops.now(), error

    def limiter(self):
        most, search = self.shape["most"], Adaptive(max=self.shape["most"])
        if self.shape["limit"] == "breaker":
            return Limiter(most, breaker=Breaker())
        is_by_key = self.shape["limit"] == "adaptive by key" and self.shape["keys"] != "none"
        return Limiter(200, per_key=search) if is_by_key else Limiter(search)

    async def wired(self, stack):
        """The function, and the options of its map or queue."""
        door, limit, keys = self.shape["door"], self.limiter(), self.ending.keys
        retry = Retry(ATTEMPTS) if self.shape["has_retry"] else None
        options = {"retry": retry, "key": keys.__getitem__}
        if door == "plain":
            return self.job, options | {"limiter": limit}
        if door == "batched":
            return runpool.batched(self.server, self.shape["size"], limiter=limit, **options), {}
        if door == "transport":

            async def post(item):
                runpool.check_response(await client.post(f"http://127.0.0.1/{item}"))

            def key(request):
                return keys[int(request.url.path[1:])]

            transport = AsyncTransport(limit, httpx.MockTransport(self.http), key=key)
            client = await stack.enter_async_context(httpx.AsyncClient(transport=transport))
            return post, {"limiter": limit, "retry": retry, "key": None}
        wrapper = limit(self.job, **options)
        return wrapper if door == "wrapped" else lambda item: wrapper(item), {}

    async def run(self):
        items = range(self.shape["items"])
        async with AsyncExitStack() as stack:
            fn, options = await self.wired(stack)
            if self.shape["input"] == "queue":
                return await self.in_queue(fn, items, options)
            options["on_settled"] = lambda each: self.settled(each.item, each.error)
            options["checkpoint"] = self.checkpoint
            if self.shape["input"] == "list":
                return await runpool.map_settled(fn, items, **options)
            buffer = self.shape["buffer"]
            async with runpool.stream_settled(fn, items, buffer=buffer, **options) as results:
                return [each async for each in results]

    async def in_queue(self, fn, items, options):
        async def wait_for(item, job):
            try:
                self.settled(item, await job)
            except Exception as error:
                self.settled(item, error)

        key = {"key": options.pop("key")} if "key" in options else {}
        async with runpool.Queue(**options) as queue, anyio.create_task_group() as tasks:
            for item in items:
                tasks.start_soon(wait_for, item, queue.add(fn, item, **key))

    async def run_before(self):
        shape = self.shape
        if shape["before"] == "half a run":
            self.outage = 0, 0
            with anyio.move_on_after(shape["items"] * shape["reply"] / shape["most"] / 2):
                await self.run()
        else:
            self.outage = 0, math.inf
            options = {"retry": Retry(ATTEMPTS), "checkpoint": self.checkpoint}
            await runpool.map_settled(self.job, range(shape["items"]), **options)
