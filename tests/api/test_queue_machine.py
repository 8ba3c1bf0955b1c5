"""A state machine that drives a live queue, whose loop waits in a thread between rules."""

import collections
import queue as mailboxes
import threading

import anyio
import outcome
import pytest
from helpers import idle
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from loops import BACKENDS, run, settle

from runpool import JobCancelled, Limiter, Queue, QueueClosed, QueueFull, Retry, current_job

FINAL = {"succeeded", "failed", "cancelled"}
SPEC = st.fixed_dictionaries(
    {
        "seconds": st.integers(0, 3),
        "failures": st.sampled_from([0, 0, 1, 2]),
        "priority": st.integers(-1, 1),
        "front": st.booleans(),
    }
)
is_open = precondition(lambda machine: not machine.closed)


class Machine(RuleBasedStateMachine):
    def __init__(self, backend, overflow):
        super().__init__()
        self.limit = Limiter(3)
        self.queue = Queue(
            2,
            limiter=self.limit,
            max_pending=4,
            overflow=overflow,
            retry=Retry(2, backoff=1, jitter=False),
            on_error=lambda job, _: self.errors.append(job),
        )
        self.settled = collections.Counter()
        self.queue.subscribe(lambda e: e.kind in FINAL and self.settled.update([e.job.id]))
        self.jobs, self.errors, self.faults = [], [], []
        self.running = self.waiters = 0
        self.paused = self.closed = False
        self.orders, self.replies = mailboxes.Queue(), mailboxes.Queue()
        self.thread = threading.Thread(target=self.loop, args=[backend], daemon=True)
        self.thread.start()

    def loop(self, backend):
        self.replies.put(outcome.capture(run, backend, self.serve))

    async def serve(self):
        async def obey(until):
            while (order := self.orders.get()) not in until:
                result = await outcome.acapture(order)
                await settle()
                self.replies.put(result)
            return order

        async with anyio.create_task_group() as self.tasks:
            with anyio.CancelScope() as scope:
                async with self.queue:
                    if await obey(until=("leave", "cancel")) == "cancel":
                        scope.cancel()
                    self.paused = False
                    self.queue.resume()
            await settle()
            self.replies.put(outcome.Value(None))
            await obey(until=("end",))

    def do(self, order):
        self.orders.put(order)
        return self.replies.get(timeout=60).unwrap()

    def call(self, fn, *args):
        async def order():
            return fn(*args)

        return self.do(order)

    async def work(self, spec):
        self.running += 1
        if self.paused or self.running > min(self.queue.concurrency, 3):
            self.faults.append("started against a limit")
        try:
            await anyio.sleep(spec["seconds"])
        finally:
            self.running -= 1
        if current_job().attempt <= spec["failures"]:
            raise ValueError

    async def submit(self, method, spec):
        self.waiters += 1
        try:
            job = method(self.work, spec, priority=spec["priority"], front=spec["front"])
            job = await job if method == self.queue.put else job
            self.jobs.append(job)
            status = "succeeded"
            await job
        except (QueueClosed, QueueFull):
            return
        except JobCancelled:
            status = "cancelled"
        except ValueError:
            status = "failed"
        finally:
            self.waiters -= 1
        if job.status != status:
            self.faults.append(f"{job} gave {status}")

    @rule(spec=SPEC, count=st.integers(1, 4), method=st.sampled_from(["add", "put"]))
    def add(self, spec, count, method):
        for _ in range(count):
            self.call(self.tasks_start, getattr(self.queue, method), spec)

    def tasks_start(self, method, spec):
        self.tasks.start_soon(self.submit, method, spec)

    @rule(seconds=st.sampled_from([0.5, 1, 3]))
    def wait(self, seconds):
        self.do(lambda: anyio.sleep(seconds))

    @precondition(lambda self: self.jobs)
    @rule(pick=st.integers(1, 8), priority=st.none() | st.integers(-2, 2))
    def cancel_or_reprioritize(self, pick, priority):
        job = self.jobs[-min(pick, len(self.jobs))]
        if priority is None:
            live = job.status not in FINAL
            assert self.call(job.cancel) == live
            assert job.status == "cancelled" or not live
        elif job.status in ("waiting", "retrying"):
            self.call(setattr, job, "priority", priority)

    @rule(n=st.none() | st.integers(0, 3))
    def clear(self, n):
        pending = self.queue.pending_count
        assert self.call(self.queue.clear, n) == (pending if n is None else min(n, pending))

    @is_open
    @rule()
    def pause_or_resume(self):
        self.paused = not self.paused
        self.call(self.queue.pause if self.paused else self.queue.resume)

    @rule(cap=st.integers(1, 4))
    def resize(self, cap):
        self.call(setattr, self.queue, "concurrency", cap)

    @precondition(lambda self: not self.closed and len(self.jobs) > 8)
    @rule(how=st.sampled_from(["leave", "cancel"]))
    def close(self, how):
        self.closed = True
        self.do(how)
        assert idle(self.limit) and self.waiters == 0
        assert all(job.status in FINAL for job in self.jobs)
        assert sorted(map(id, self.errors)) == sorted(
            id(job) for job in self.jobs if job.status == "failed"
        )

    @invariant()
    def limits_hold_and_each_job_settles_once(self):
        queue, statuses = self.queue, collections.Counter(job.status for job in self.jobs)
        assert not self.faults
        assert self.settled == {job.id: 1 for job in self.jobs if job.status in FINAL}
        assert queue.active_count == self.running == statuses["running"]
        assert queue.pending_count == statuses["waiting"] + statuses["retrying"]
        if statuses["waiting"] and not self.paused:
            assert self.running >= min(queue.concurrency, 3), "a job waits beside a free slot"
        if self.waiters > queue.active_count + queue.pending_count:
            assert queue.pending_count >= 4, "a producer waits beside free room"

    def teardown(self):
        if self.thread.is_alive():
            if not self.closed:
                self.close("leave")
            self.do("end")
        self.thread.join()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("overflow", ["raise", "evict"])
def test_every_accepted_job_settles_once_limits_hold_and_nobody_is_left_waiting(backend, overflow):
    few = settings(max_examples=settings().max_examples // 4, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(backend, overflow), settings=few)
