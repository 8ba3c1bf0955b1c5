import math
import os
from functools import partial

import pytest
from helpers import Probe

from runpool import Limiter, Queue, for_each, in_process
from runpool._run.job import enough_for, mark_enough, usable_cpus

CPUS = usable_cpus()


def cpu_bound():
    """Stands for an `in_process` function, so that the clock may jump."""
    mark_enough(probe := Probe(), usable_cpus)
    return probe


def test_which_functions_count():
    job = in_process(math.factorial)
    assert set(map(enough_for, [job, partial(job), Limiter()(job)])) == {usable_cpus}
    assert enough_for(Probe()) is None


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it sets the CPU affinity")
def test_only_usable_cpus_count():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("concurrency", "cap", "peak"),
    [(None, None, CPUS), (None, CPUS + 9, CPUS), (None, 1, 1), (CPUS + 3, None, CPUS + 3)],
)
async def test_maps_and_queues(clock, concurrency, cap, peak):
    limiter = cap and Limiter(cap)
    await for_each(job := cpu_bound(), range(CPUS + 9), concurrency=concurrency, limiter=limiter)
    async with Queue(concurrency, limiter=limiter) as queue:
        queue.group().add_all([queued := cpu_bound()] * (CPUS + 9))
    assert (job.peak, queued.peak) == (peak, peak)


async def test_a_queue_with_other_jobs_too_has_the_usual_cap(clock):
    for other, options in [(Probe(), {}), (cpu_bound(), {"weight": 32})]:
        async with Queue() as queue:
            queue.add(cpu_bound())
            assert queue.concurrency == CPUS
            queue.add(other, **options)
            queue.add(cpu_bound())
            assert queue.concurrency == 32
