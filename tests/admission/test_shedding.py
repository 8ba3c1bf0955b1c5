import pickle

import anyio
import pytest
from helpers import Probe, background, echo, idle
from loops import now

from runpool import (
    Limiter,
    Queue,
    QueueFull,
    Rate,
    Rejected,
    Retry,
    current_job,
    for_each,
    map_settled,
    sync,
)


@pytest.mark.parametrize("most", [0, 2])
async def test_the_waiter_beyond_max_pending_is_rejected_at_once(clock, most):
    limit, probe, events = Limiter(1, max_pending=most), Probe(), []
    limit.subscribe(lambda event: events.append(event.kind))
    async with background() as tasks:
        for n in range(most + 3):
            await tasks.start(n, limit.run, probe, n, retry=Retry())
        assert {n: error.reason for n, error in tasks.errors.items()} == {
            most + 1: "full",
            most + 2: "full",
        }
        with pytest.raises(anyio.WouldBlock):
            await limit.slot(wait=False).__aenter__()
    stats = limit.statistics()
    assert (stats.succeeded, stats.failed, stats.rejected) == (most + 1, 0, 3)
    assert (events.count("queued"), events.count("rejected")) == (most + 1, 3)


async def test_a_caller_that_need_not_wait_is_let_in_past_a_full_line(clock):
    limit = Limiter(9, per_key=1, max_pending=1)
    async with background() as tasks:
        for n, key in enumerate("aaab"):
            await tasks.start(n, limit.run, anyio.sleep, 1, key=key)
    assert list(tasks.errors) == [2]


async def test_max_wait_is_for_each_attempt_and_spends_nothing(clock):
    async def flaky():
        if current_job().attempt == 1:
            raise OSError

    limit = Limiter(rate=Rate(1, per=10), max_wait=3)
    await limit.run(flaky, retry=Retry(backoff=8, jitter=False))  # backing off is not waiting
    assert now() == 10
    with pytest.raises(Rejected, match="max_wait of 3 s") as caught:
        await limit.run(echo, retry=Retry())
    assert (now(), caught.value.reason, idle(limit)) == (13, "waited", True)
    await anyio.sleep(5)
    async with limit:
        assert now() == 20


async def test_maps_and_queues_are_not_shed_and_a_settled_map_stores_a_refusal(clock):
    limit = Limiter(1, max_pending=0, max_wait=0)
    await for_each(Probe(), range(5), limiter=limit, concurrency=5)
    async with Queue(5, limiter=limit) as queue:
        queue.group().add_all([Probe()] * 5)
    outcomes = await map_settled(limit(Probe()), range(3))
    assert sum(isinstance(getattr(each, "error", None), Rejected) for each in outcomes) == 2


async def test_a_full_queue_is_a_refusal_too(clock):
    async with Queue(1, max_pending=1, paused=True) as queue:
        queue.add(echo)
        with pytest.raises(Rejected) as caught:
            queue.add(echo)
        queue.resume()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.reason, str(copy)) == (QueueFull, "full", str(caught.value))
    assert queue.statistics().rejected == 1


def test_threads_are_shed_too():
    limit = sync.Limiter(max_wait=0.01)
    limit.pause()
    with pytest.raises(Rejected), limit:
        pass


@pytest.mark.parametrize("bad", [{"max_pending": -1}, {"max_pending": 1.5}, {"max_wait": -1}])
def test_bad_input(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Limiter(**bad)
