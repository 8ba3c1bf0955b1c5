"""For the tests of `batched`."""

import anyio
from loops import now


class Calls:
    """A function of a list, which negates each item and records each call."""

    def __init__(self, seconds=1, bad=()):
        self.seconds, self.bad = seconds, set(bad)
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
        if self.bad.intersection(items):
            raise ValueError("a bad item")
        return [-item for item in items]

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
