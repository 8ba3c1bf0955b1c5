"""A failed job's frames go with its error, and do not wait for the collector."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from runpool import (
    Adaptive,
    Limiter,
    Queue,
    Retry,
    batched,
    in_executor,
    in_thread,
    stream_settled,
    sync,
)

ITEMS = 60
alive = weakref.WeakSet()


class Local:
    pass


def fail(item):
    alive.add(local := Local())
    raise ValueError(id(local))


async def fail_later(item):
    await anyio.sleep(0)
    fail(item)


@pytest.fixture(autouse=True)
def no_collector():
    alive.clear()
    gc.disable()
    yield
    gc.enable()


DOORS = {
    "async": lambda _: (fail_later, {}),
    "retried": lambda _: (fail_later, {"retry": Retry(2, backoff=0)}),
    "adaptive": lambda _: (fail_later, {"concurrency": Adaptive(max=4)}),
    "wrapped": lambda _: (Limiter(2)(fail_later), {}),
    "batched": lambda _: (batched(fail_later, 1), {}),
    "thread": lambda _: (in_thread(fail), {}),
    "executor": lambda executor: (in_executor(executor, fail), {}),
}


@pytest.mark.parametrize("door", DOORS)
async def test_in_a_stream(real_clock, door):
    with ThreadPoolExecutor(2) as executor:
        fn, options = DOORS[door](executor)
        async with stream_settled(fn, range(ITEMS), **{"concurrency": 2} | options) as results:
            async for each in results:
                try:
                    assert each.value is None
                except ValueError:
                    continue
    assert len(alive) <= 4


@pytest.mark.parametrize("fn", [fail, fail_later, sync.Limiter(2)(fail, retry=Retry(2, backoff=0))])
def test_in_blocking_code(fn):
    with sync.stream_settled(fn, range(ITEMS), concurrency=2) as results:
        assert sum(each.error is not None for each in results) == ITEMS
    assert len(sync.map_settled(fn, range(ITEMS), concurrency=2).errors()) == ITEMS
    assert len(alive) <= 4


async def test_in_a_queue(clock):
    async with Queue(2) as queue:
        for item in range(ITEMS):
            with suppress(ValueError):
                await queue.add(fail_later, item)
        assert len(alive) <= 4
