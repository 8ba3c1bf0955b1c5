import contextlib
import contextvars
import dataclasses
import gc
import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from helpers import complaints, echo, idle
from redis_servers import wait_for

import runpool
from runpool import Bucket, Deadlock, JobCancelled, Rate, Retry, RetryAfter, current_job, sync

var = contextvars.ContextVar("var", default="unset")


class Gauge:
    def __init__(self):
        self.lock, self.now, self.peak, self.calls = threading.Lock(), 0, 0, 0

    def __call__(self, seconds=0, weight=1):
        with self.lock:
            self.now, self.calls = self.now + weight, self.calls + 1
            self.peak = max(self.peak, self.now)
        time.sleep(seconds)
        with self.lock:
            self.now -= weight


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def test_every_way_in_runs_in_the_callers_thread():
    limit, me = sync.Limiter(1), threading.get_ident()

    def look(a=0, *, b=0):
        """Doc."""
        seen = threading.get_ident(), limit.active_count, current_job().priority, var.get(), a + b
        var.set("job")
        return seen

    class Client:
        @limit(priority=lambda self, a: a)
        def get(self, a):
            return look(a)

    var.set("caller")
    assert limit.run(look, 2, priority=3) == (me, 1, 3, "caller", 2)
    assert limit(look)(1, b=2) == (me, 1, 0, "caller", 3)
    assert Client().get(5) == (me, 1, 5, "caller", 5)
    assert (limit(look).__doc__, var.get()) == ("Doc.", "caller")
    with limit:
        assert limit.active_count == 1
    with limit.slot(key="k") as job:
        assert (job.key, limit.active_count) == ("k", 1)
    assert idle(limit) and limit.statistics().succeeded == 5


def test_waiters_go_by_priority_and_can_be_refused_or_cleared(threads):
    limit, order = sync.Limiter(1), []
    with limit:
        waiters = [threads.submit(limit.run, order.append, n, priority=n) for n in range(3)]
        wait_for(lambda: limit.pending_count == 3)
        with pytest.raises(anyio.WouldBlock), limit.slot(wait=False):
            pass
    for waiter in waiters:
        waiter.result()
    assert order == [2, 1, 0]
    limit.pause()
    waiter = threads.submit(limit.run, int)
    wait_for(lambda: limit.pending_count)
    assert limit.clear_queue() == 1
    assert isinstance(waiter.exception(), JobCancelled)


def test_live_changes_reach_waiting_threads(threads):
    limit = sync.Limiter(1, rate=Bucket(3))
    barrier = threading.Barrier(3, timeout=20)
    waiters = [threads.submit(limit.run, barrier.wait) for _ in range(3)]
    wait_for(lambda: limit.pending_count == 2)
    limit.concurrency = 3
    assert sorted(waiter.result() for waiter in waiters) == [0, 1, 2]
    for let_in in (lambda: limit.refill(1), lambda: setattr(limit, "rate", None)):
        waiter = threads.submit(limit.run, int)
        wait_for(lambda: limit.statistics().rate_limited)
        let_in()
        assert waiter.result() == 0
    assert repr(limit) == "<sync.Limiter(concurrency=3): 0 active, 0 pending>"


def test_a_rate_holds_over_threads(threads):
    limit, began = sync.Limiter(rate=Rate(5, per=0.2)), time.monotonic()
    starts = sorted(threads.map(lambda _: limit.run(time.monotonic), range(16)))
    assert all(start - began >= n // 5 * 0.2 for n, start in enumerate(starts))


def test_a_cost_can_be_corrected_and_options_are_worked_out_in_the_callers_thread():
    limit, asked_in = sync.Limiter(rate=Rate(9, per=99, unit="tokens")), []

    def cost():
        asked_in.append(threading.get_ident())
        return {"tokens": 9}

    limit.run(lambda: current_job().correct_cost(tokens=0), cost=cost)
    with limit.slot(cost={"tokens": 9}, wait=False) as job:
        job.correct_cost(tokens=0)
    with pytest.raises(ZeroDivisionError):
        limit.run(int, key=lambda: 1 / 0)
    assert (asked_in, limit.statistics().failed) == ([threading.get_ident()], 1)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize("error", [Frozen(1), StopIteration(), SystemExit(3), KeyboardInterrupt()])
def test_an_error_arrives_as_itself(error):
    def job():
        raise error

    limit = sync.Limiter(1)
    for call in (lambda: limit.run(job, retry=Retry(2, backoff=0)), lambda: block(limit, job)):
        try:
            call()
        except BaseException as caught:
            assert caught is error
        else:
            pytest.fail("nothing was raised")
        assert idle(limit)


def block(limit, fn):
    with limit:
        return fn()


def test_retry_and_retry_after():
    limit, events = sync.Limiter(1), []
    unsubscribe = limit.subscribe(lambda event: events.append(event.kind))

    def flaky():
        if current_job().attempt < 3:
            raise OSError if current_job().attempt == 1 else RetryAfter(0.05)
        return current_job().attempt

    assert limit.run(flaky, retry=Retry(3, backoff=0)) == 3
    assert (events.count("retrying"), events[-2:]) == (2, ["succeeded", "idle"])
    unsubscribe()
    with pytest.raises(RetryAfter), limit:
        raise RetryAfter(60)
    assert limit.statistics().paused and "failed" not in events


def nested_block(limit):
    with limit, limit:
        pass


def nested_call(limit):
    limit.run(lambda: limit.run(int))


def map_in_a_block(limit):
    with limit:
        sync.for_each(int, [1], limiter=limit)


def wrapper_in_a_map_in_a_block(limit):
    with limit:
        sync.for_each(limit(int), [1])


def stream_in_a_block(limit):
    with limit, sync.stream_concurrent(int, iter([1]), limiter=limit) as results:
        next(results)


def block_in_a_map(limit):
    sync.for_each(lambda _: block(limit, int), range(3), limiter=limit)


def input_in_a_block(limit):
    with limit:
        sync.for_each(int, (limit.run(int) for _ in range(2)))


@pytest.mark.parametrize(
    "stuck",
    [
        nested_block,
        nested_call,
        map_in_a_block,
        wrapper_in_a_map_in_a_block,
        stream_in_a_block,
        block_in_a_map,
        input_in_a_block,
    ],
)
def test_a_wait_for_ones_own_slot_is_a_deadlock(stuck):
    limit = sync.Limiter(1)
    with pytest.raises(Deadlock):
        stuck(limit)
    assert idle(limit)
    stuck(sync.Limiter(4))


def test_a_deadlock_across_two_limiters_fails_one_thread(threads):
    a, b, barrier = sync.Limiter(1), sync.Limiter(1), threading.Barrier(2, timeout=20)

    def both(first, second):
        with first:
            barrier.wait()
            second.run(int)

    errors = [each.exception() for each in [threads.submit(both, a, b), threads.submit(both, b, a)]]
    assert {type(error) for error in errors} == {Deadlock, type(None)}


def test_a_second_slot_is_waited_for_while_another_thread_can_free_one(threads):
    limit, go = sync.Limiter(2), threading.Event()
    threads.submit(limit.run, go.wait)
    wait_for(lambda: limit.active_count)
    nested = threads.submit(nested_block, limit)
    wait_for(lambda: limit.pending_count)
    go.set()
    nested.result()


def test_a_slot_can_be_handed_to_another_thread(threads):
    limit, done = sync.Limiter(2), []
    for _ in range(6):
        stack = contextlib.ExitStack()
        stack.enter_context(limit)
        done.append(threads.submit(lambda stack=stack: (time.sleep(0.01), stack.close())))
    assert [each.exception() for each in done] == [None] * 6 and idle(limit)


def test_blocks_in_generators_may_end_in_any_order_and_any_thread(threads):
    limit = sync.Limiter(2)

    def rows():
        with limit:
            yield

    first, second = rows(), rows()
    next(first), next(second)
    threads.submit(first.close).result()
    assert limit.active_count == 1
    del second
    gc.collect()
    assert idle(limit)


def test_a_thread_that_waits_for_a_slot_is_cancelled_with_its_map():
    limit, ran = sync.Limiter(rate=Rate(1, per=600)), []

    @limit
    def job(item):
        ran.append(item)
        wait_for(lambda: limit.pending_count == 2)
        raise OSError

    with pytest.raises(OSError):
        sync.for_each(job, range(3))
    assert len(ran) == 1 and idle(limit)


def test_misuse_says_what_to_do():
    limit = sync.Limiter(1)
    for call in (lambda: limit(echo), lambda: limit.run(echo), lambda: limit.run(lambda: echo())):
        with pytest.raises(TypeError, match=r"use runpool\.Limiter"):
            call()
    with pytest.raises(TypeError, match="do not call it"):
        limit.run(5)
    with pytest.raises(TypeError, match="generator function"):
        limit(lambda: (yield))
    with pytest.raises(TypeError, match="timeout"):
        limit.run(int, timeout=1)
    with pytest.raises(ValueError, match="already wrapped"):
        sync.for_each(limit(int), [1], limiter=limit)
    with pytest.raises(ValueError, match="concurrency"):
        limit.concurrency = 0
    for wrong in (runpool.Limiter(1), runpool.Limiter(1).slot(), runpool.stream_settled(echo, [])):
        with pytest.raises(TypeError, match=r"write 'async with', or use .*runpool\.sync"), wrong:
            pass
    with pytest.raises(RuntimeError, match="left more often"):
        limit.__exit__(None, None, None)

    async def blocks_its_loop(_):
        limit.run(int)

    with pytest.raises(RuntimeError, match="would block the event loop"):
        sync.for_each(blocks_its_loop, [1], limiter=limit)
    assert idle(limit)


async def test_async_code_is_pointed_to_the_async_limiter(two_backends):
    limit = sync.Limiter(1)
    with pytest.raises(TypeError, match="write 'with'"):
        async with limit:
            pass
    with pytest.raises(TypeError, match="is for threads"):
        await runpool.for_each(echo, [1], limiter=limit)
    job = runpool.in_thread(limit(lambda _: current_job().index))
    assert await runpool.map_concurrent(job, "ab") == [0, 1]


def test_a_soak_with_a_tiny_switch_interval(threads):
    limit, gauge = sync.Limiter(4, per_key=2), Gauge()

    def flaky(item):
        gauge()
        if item == 3 and current_job().attempt == 1:
            raise OSError

    def hammer(seed):
        choices = random.Random(seed)
        for _ in range(int(os.environ.get("EXAMPLES", 100)) // 2):
            match choices.randrange(8):
                case 0:
                    with limit.slot(key=None):
                        gauge()
                case 1:
                    limit.run(gauge, 0.001, 3, weight=3, key=choices.randrange(2))
                case 2:
                    with contextlib.suppress(anyio.WouldBlock), limit.slot(key=0, wait=False):
                        gauge()
                case 3:
                    options = {"retry": Retry(2, backoff=0), "key": bool, "on_settled": id}
                    sync.for_each(flaky, iter(range(5)), limiter=limit, **options)
                case 4:
                    with sync.stream_settled(flaky, iter(range(99)), limiter=limit, key=1) as each:
                        next(each)
                case 5:
                    with contextlib.suppress(OSError):
                        sync.for_each(flaky, range(9), limiter=limit, key=None)
                case 6:
                    limit.concurrency = choices.choice([3, 4])
                case 7:
                    limit.pause(0.001)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        list(threads.map(hammer, range(12)))
    finally:
        sys.setswitchinterval(interval)
    assert gauge.calls > 500 and 3 <= gauge.peak <= 4 and idle(limit)


def python(code):
    command = [sys.executable, "-X", "dev", "-W", "ignore::DeprecationWarning", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, complaints(done.stderr)) == (0, "")
    return done.stdout


def test_it_starts_no_thread_until_used_and_does_not_keep_the_program_alive():
    assert (
        python("""
import threading
from runpool import sync
limit = sync.Limiter(2)
print(threading.active_count())
def rows():
    with limit, sync.stream_settled(int, iter("12"), limiter=limit) as results:
        yield from results
left_open = rows()
next(left_open)
limit.pause()
threading.Thread(target=limit.run, args=[int], daemon=True).start()
""")
        == "1\n"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_forked_child_has_a_limiter_of_its_own():
    printed = python("""
import json, os, sys, threading, time
from runpool import sync
limit, seen, go = sync.Limiter(1), [], threading.Event()
limit.concurrency = 2
unsubscribe = limit.subscribe(lambda event: seen.append(event.kind))
threading.Thread(target=limit.run, args=[go.wait], daemon=True).start()
while not limit.active_count:
    time.sleep(0.01)
with limit:
    child = os.fork()
if not child:
    seen.clear()
    with limit, limit:
        report = [limit.concurrency, limit.active_count]
    unsubscribe()
    report.append(sync.map_concurrent(int, "12", limiter=limit))
    print(json.dumps([*report, seen.count("started")]))
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
go.set()
limit.run(int, weight=2)
""")
    assert json.loads(printed) == [2, 2, [1, 2], 2]


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize(
    "use",
    [
        "limit.run(int, retry=Retry())",
        "sync.map_settled(int, iter('1x'), timeout=9, retry=Retry(2, backoff=0))",
    ],
)
def test_a_fork_during_the_first_use_in_another_thread(use):
    assert (
        python(f"""
import os, signal, sys, threading, time
from runpool import Rate, Retry, sync

class Slow:
    def find_spec(self, name, *_):
        if name.startswith("anyio._backends."):
            sys.meta_path.remove(self)
            return Slowly(name)

def Slowly(name):
    import importlib.util
    spec = importlib.util.find_spec(name)
    run = spec.loader.exec_module
    spec.loader.exec_module = lambda module: (importing.set(), time.sleep(0.3), run(module))
    return spec

def use():
    {use}

limit, importing = sync.Limiter(2, rate=Rate(100)), threading.Event()
sys.meta_path.insert(0, Slow())
threading.Thread(target=use).start()
importing.wait()
if not (child := os.fork()):
    signal.alarm(10)
    before = set(sys.modules)
    use()
    print(sorted(set(sys.modules) - before), flush=True)  # or it could happen with those
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
""")
        == "[]\n"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_threads_take_turns_by_key_and_so_do_a_forked_childs():
    printed = python("""
import os, threading, time
from runpool import sync
limit = sync.Limiter(1, fair=True)

def take_turns():
    order, threads = [], []
    with limit:
        for key in "aaabb":
            options = {"args": [order.append, key], "kwargs": {"key": key}}
            threads.append(threading.Thread(target=limit.run, **options))
            threads[-1].start()
            while limit.pending_count < len(threads):
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    print("".join(order), flush=True)

take_turns()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    take_turns()
""")
    assert printed.split() == ["ababa", "ababa"]


@pytest.mark.parametrize("subscribed", [False, True])
def test_a_block_that_has_been_left_is_counted_at_once(subscribed):
    limit, events = sync.Limiter(1), []
    if subscribed:
        limit.subscribe(events.append)
    reads = [lambda: limit.active_count, lambda: limit.statistics().active]
    for n in range(300):
        with limit.slot(wait=False):
            pass
        assert [each.kind for each in events[-1:]] == ["idle"] * subscribed
        assert n % 3 == 2 or reads[n % 3]() == 0


def test_a_subscribers_exit_request_does_not_leave_a_retry_in_line():
    def leave(event):
        if event.kind == "retrying":
            raise SystemExit

    limit = sync.Limiter(1)
    limit.subscribe(leave)
    with pytest.raises(SystemExit):
        limit.run(int, "no number", retry=Retry(2, backoff=0))
    assert idle(limit)
