"""What other threads may do with a limiter."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from helpers import echo, idle

import runpool
from runpool import Limiter, Queue, Rate


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


async def test_statistics_can_be_polled_from_another_thread(two_backends):
    limit = Limiter(8, rate=Rate(40, per=0.005), per_key=2, per_key_rate=Rate(3, per=0.002))
    done = threading.Event()

    def poll(queue):
        seen = set()
        while not done.is_set():
            seen |= {limit.statistics().succeeded, queue.statistics().succeeded}
        return seen

    with ThreadPoolExecutor() as threads:
        async with Queue(limiter=limit) as queue:
            polled = threads.submit(poll, queue)
            try:
                for item in range(3000):
                    queue.add(anyio.sleep, 0, key=item % 50, priority=item % 3)
                with anyio.fail_after(60):
                    await queue.join()
            finally:
                done.set()
        assert len(polled.result()) > 2
    assert (limit.statistics().succeeded, idle(limit)) == (3000, True)


def test_polling_an_idle_limiter_does_not_take_it_from_its_loop():
    limit = Limiter(1)

    async def calls():
        for _ in range(2000):
            await limit.run(echo)

    with ThreadPoolExecutor() as threads:
        calling = threads.submit(anyio.run, calls)
        while not calling.done():
            limit.statistics()
        calling.result()
    assert limit.statistics().succeeded == 2000


class SlowToOpen:
    def __iter__(self):
        time.sleep(0.05)
        return iter(range(20))


def slow_key(*_):
    time.sleep(0.05)


@pytest.mark.parametrize(
    "use",
    [
        lambda limit: runpool.sync.for_each(echo, SlowToOpen(), limiter=limit),
        lambda limit: anyio.run(lambda: limit.run(anyio.sleep, 0.01, key=slow_key)),
    ],
)
def test_of_two_loops_that_arrive_together_each_works_or_is_refused(use):
    limit, ended = Limiter(2), []

    def attempt():
        try:
            use(limit)
            ended.append("worked")
        except RuntimeError as error:
            ended.append("refused" if "another event loop" in str(error) else error)

    threads = [threading.Thread(target=attempt, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert sorted(ended) in (["refused", "worked"], ["worked", "worked"])
    assert idle(limit)
