"""A thread other than the main one takes its own steps, when those concern nobody else."""

import contextlib
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from runpool import Adaptive, Breaker, Bucket, Rate, Rejected, Retry, current_job, sync
from runpool._admission.scheduler import Scheduler
from runpool.sync._loop import this_process


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def steps(monkeypatch):
    """The names of the threads in which jobs are submitted and finished."""

    def noted(method):
        def call(*args):
            names.append(threading.current_thread().name)
            return method(*args)

        return call

    names = []
    for name in ("submit", "finish"):
        monkeypatch.setattr(Scheduler, name, noted(getattr(Scheduler, name)))
    return names


def used(limit):
    """Its first use ties it to the loop."""
    limit.pause(0)
    return limit


def test_only_the_main_thread_needs_the_loop(threads, steps):
    def use():
        with limit, limit.slot(key="a"):
            limit.run(int)
        return limit.statistics().succeeded

    limit = used(sync.Limiter(Adaptive(), rate=Rate(100)))
    assert threads.submit(use).result() == 3
    assert len(steps) == 6 and "runpool limiters" not in steps
    steps.clear()
    assert use() == 6
    assert steps == ["runpool limiters"] * 6


def test_no_function_of_the_users_runs_during_a_visit(threads):
    def note(*_):
        seen.append(threading.get_ident() in this_process().visitors)
        return 1

    def flaky():
        if current_job().attempt == 1:
            raise OSError

    seen, by_key = [], used(sync.Limiter(per_key=note))
    watched, judged = used(sync.Limiter()), used(sync.Limiter(breaker=Breaker(note)))
    watched.subscribe(note)
    for limit in (by_key, watched, judged):
        retry = Retry(on=note, backoff=lambda *_: note() * 0)
        threads.submit(limit.run, flaky, key=lambda: note(), retry=retry).result()
    assert len(seen) > 12 and not any(seen)


def test_a_finalizer_in_the_middle_of_a_visit_leaves_its_step_to_the_loop(threads):
    class Key:
        def __hash__(self):  # stands for the collector, which may run a finalizer anywhere
            if threading.get_ident() in this_process().visitors and not refusals:
                block.close()
                with pytest.raises(RuntimeError, match="would block") as refused:
                    limit.run(int)
                refusals.append(refused)
            return 0

    def hold():
        with limit:
            yield

    limit, block, refusals = used(sync.Limiter(2)), hold(), []
    threads.submit(next, block).result()
    threads.submit(limit.run, int, key=Key()).result()
    assert refusals and (limit.active_count, limit.statistics().succeeded) == (0, 1)


def test_a_visit_does_not_overtake_the_end_of_a_block_that_the_loop_has_yet_to_hear_of(threads):
    def enter():
        with limit.slot(wait=False):
            pass

    limit = used(sync.Limiter(1))
    with limit:
        this_process().loop.post(time.sleep, 0.05)
    threads.submit(enter).result()


def test_a_visitor_is_turned_away_or_waits_as_anyone_would(threads):
    limit = used(sync.Limiter(1, max_pending=1, rate=Bucket(9, unit="tokens")))
    options = {"cost": {"tokens": 1}}
    with limit.slot(**options):
        with pytest.raises(anyio.WouldBlock):
            threads.submit(limit.slot(wait=False, **options).__enter__).result()
        with pytest.raises(ValueError, match="never fit"):
            threads.submit(limit.run, int, cost={"tokens": 10}).result()
        waiter = threads.submit(limit.run, int, **options)
        while not limit.pending_count:
            time.sleep(0.001)
        with pytest.raises(Rejected):
            threads.submit(limit.run, int, **options).result()
    assert (waiter.result(), limit.statistics().rejected) == (0, 2)
    threads.submit(limit.run, lambda: current_job().correct_cost(tokens=7), **options).result()
    with pytest.raises(anyio.WouldBlock):
        threads.submit(limit.slot(wait=False, **options).__enter__).result()


@pytest.mark.timeout(300)  # under Wine it can take a minute and a half
@pytest.mark.parametrize("cap", [3, 8])
def test_a_soak_in_which_visits_and_the_loop_take_turns(threads, steps, cap, monkeypatch):
    def job():
        with counting:
            inside.append(None)
            calls.append(len(inside))
        time.sleep(0)
        with counting:
            inside.pop()

    def flaky():
        job()
        if current_job().attempt == 1:
            raise OSError

    def hammer(seed):
        choices, jobs = random.Random(seed), 0
        for _ in range(5 * int(os.environ.get("EXAMPLES", 100))):
            time.sleep(choices.choice([0, 0, 0.001]))
            match choices.randrange(60):
                case 0:
                    sync.for_each(lambda _: job(), range(3), limiter=limit)
                    jobs += 3
                case 1:
                    limit.run(flaky, retry=Retry(2, backoff=0))
                    jobs += 1
                case 2:
                    limit.subscribe(id)()
                case 3:
                    limit.concurrency = choices.choice([cap - 1, cap])
                case 4 | 5 | 6:
                    with contextlib.suppress(anyio.WouldBlock), limit.slot(wait=False):
                        job()
                        jobs += 1
                case _:
                    with limit.slot(key=choices.randrange(3)):
                        job()
                    jobs += 1
        return jobs

    limit, counting, inside, calls = sync.Limiter(cap, rate=Rate(10**6)), threading.Lock(), [], []
    loop = used(limit)._visits.loop
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    # Or debug mode would look up the files of a stack for each callback, which is slow on Windows.
    monkeypatch.setattr("asyncio.constants.DEBUG_STACK_DEPTH", 0)
    loop.call(lambda: loop._loop.set_debug(True))  # it then refuses calls from other threads
    try:
        jobs = sum(threads.map(hammer, range(8)))
    finally:
        sys.setswitchinterval(interval)
        loop.call(lambda: loop._loop.set_debug(False))
    counts = limit.statistics()
    assert (counts.succeeded, counts.active, counts.pending) == (jobs, 0, 0)
    assert max(calls) <= cap and len(set(steps)) > 1


def test_runaway_recursion_loses_no_slot(threads):
    def recurse():
        with limit:
            pass
        recurse()

    limit = used(sync.Limiter(1))
    with pytest.raises(RecursionError):
        threads.submit(recurse).result()
    assert (limit.active_count, limit.pending_count) == (0, 0)
