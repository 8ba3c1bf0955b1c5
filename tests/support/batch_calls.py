"""For the tests of `batched`."""

from collections import Counter

import anyio
import httpx
from loops import now


def status(code):
    request = httpx.Request("POST", "http://127.0.0.1/")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(code))


class Calls:
    """A function of a list, which negates each item and records each call.

    A `bad` item fails its whole call. `busy` says how many times an item gets an `error` in its
    place. While `is_down()`, each call fails with a 503.
    """

    def __init__(self, seconds=1, bad=(), busy=(), error=OSError, is_down=lambda: False):
        self.seconds, self.bad = seconds, set(bad)
        self.busy, self.error, self.is_down = Counter(dict(busy)), error, is_down
        self.answered, self.served = [], []  # the items of calls outside outages, and successes
        self.batches, self.times = [], []
        self.running = self.peak = 0

    async def __call__(self, items):
        self.batches.append(list(items))
        self.times.append(now())
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await anyio.sleep(self.seconds() if callable(self.seconds) else self.seconds)
        finally:
            self.running -= 1
        if self.is_down():
            raise status(503)
        if self.bad.intersection(items):
            raise ValueError("a bad item")
        return [self.result_for(item) for item in items]

    def result_for(self, item):
        self.answered.append(item)
        if self.busy[item]:
            self.busy[item] -= 1
            return self.error()
        self.served.append(item)
        return -item

    @property
    def sizes(self):
        return [len(batch) for batch in self.batches]

    @property
    def items(self):
        return [item for batch in self.batches for item in batch]


async def gather(fn, items):
    """Call `fn` directly from a task for each item, in order. Give each result or error."""

    async def call():
        index = next(order)  # trio starts tasks in any order
        try:
            outcomes[index] = await fn(items[index])
        except Exception as error:
            outcomes[index] = error

    outcomes, order = [None] * len(items), iter(range(len(items)))
    async with anyio.create_task_group() as tasks:
        for _ in items:
            tasks.start_soon(call)
    return outcomes
