"""Random histories, in which no notification may be lost, doubled or out of turn.

Every time here is a multiple of TICK, and the history is judged at rest after each tick. A failure
names its seed, and `History(seed).play` replays it.
"""

import asyncio
import math
import os
import random
import typing
from collections import Counter
from contextlib import suppress
from itertools import count

import anyio
import pytest
from loops import BACKENDS, now, on_trio, run, settle

from runpool import (
    Adaptive,
    Breaker,
    Bucket,
    JobCancelled,
    Limiter,
    Queue,
    QueueClosed,
    QueueFull,
    Rate,
    Rejected,
    Retry,
    RetryAfter,
    for_each,
    map_settled,
    stream_settled,
)
from runpool._values.events import EventKind

SEEDS = 2 * int(os.environ.get("EXAMPLES", 100))
STEPS = 25
TICK = 0.25
ADAPTIVE = Adaptive(max=6, on=OSError)

# For each event, the states that its job may be in, and the state that it leaves the job in.
GRAMMAR = {
    "queued": (["new"], "waiting"),
    "started": (["waiting"], "running"),
    "retrying": (["running"], "waiting"),
    "succeeded": (["running"], "over"),
    "failed": (["running", "waiting", "new"], "over"),  # new: its options were at fault
    "cancelled": (["running", "waiting"], "over"),
    "rejected": (["waiting", "new"], "over"),
}


class Witness:
    """What a subscriber can work out from its events alone."""

    def __init__(self, source):
        self.source, self.events, self.judged = source, [], 0
        self.jobs = Counter()  # by (name, attempt, state), since some jobs have no name
        self.kinds, self.endings = Counter(), {}
        self.owed = set()  # of `empty` and `idle`
        self.rate_limited = False
        source.subscribe(self.events.append)  # judged later: a subscriber's error is only logged

    def follow_job(self, event):
        job, (before, after) = event.job, GRAMMAR[event.kind]
        if job is None:
            assert isinstance(event.error, QueueFull)
            return
        assert event.key == job.key
        name = job.id or (job.priority, job.index) if job.id or job.priority else None
        assert name not in self.endings, f"{event} came after its job had ended"
        if event.kind not in ("queued", "started"):  # only an attempt that began has a run time
            before = [
                each for each in before if (each == "running") == (event.run_time is not None)
            ]
        if event.kind == "failed" and name is None and event.run_time is None:
            # A nameless job is a light one, which always fits. But it may be given up on.
            before = ["new" if job.attempt == 1 else "waiting"]
        if event.kind == "rejected":
            before = ["new" if event.wait_time is None else "waiting"]
        state = next((s for s in before if s == "new" or self.jobs[name, job.attempt, s]), None)
        assert state is not None, f"{event} is out of turn"
        if state == "new":
            assert job.attempt == 1
            assert name is None or not any(name == each[0] for each in +self.jobs), event
        else:
            self.jobs[name, job.attempt, state] -= 1
        if after != "over":
            self.jobs[name, job.attempt + (event.kind == "retrying"), after] += 1
        elif name is not None:
            self.endings[name] = event.kind.replace("rejected", "failed")
        if after == "waiting":
            self.owed = {"empty", "idle"}
        assert (event.error is not None) == (event.kind in ("failed", "retrying", "rejected")), (
            event
        )

    def follow_level(self, event):
        if event.kind in ("empty", "idle"):
            assert event.kind in self.owed, f"{event.kind} came twice"
            self.owed.remove(event.kind)
        elif event.kind == "limit_changed":
            assert 1 <= event.limit <= 6
        elif event.kind.startswith("breaker"):
            assert (event.error is None) == (event.kind == "breaker_closed")
        else:
            assert event.kind == ("rate_cleared" if self.rate_limited else "rate_limited")
            self.rate_limited = not self.rate_limited

    def check(self):
        for event in self.events[self.judged :]:
            self.kinds[event.kind] += 1
            (self.follow_job if event.kind in GRAMMAR else self.follow_level)(event)
        self.judged, stats = len(self.events), self.source.statistics()
        states = Counter(state for _, _, state in self.jobs.elements())
        assert (states["waiting"], states["running"]) == (stats.pending, stats.active)
        for kind in ("succeeded", "failed", "cancelled", "rejected"):
            assert self.kinds[kind] == getattr(stats, kind), kind
        assert ("empty" in self.owed) == (stats.pending > 0)
        assert ("idle" in self.owed) == (stats.pending + stats.active > 0)
        assert self.rate_limited == stats.rate_limited


class OpenQueue:
    def __init__(self, queue, shared):
        self.queue, self.shared = queue, shared
        self.scope, self.leave = anyio.CancelScope(), anyio.Event()
        self.witness, self.handles, self.attempts, self.predicates = None, [], 0, []


class History:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), count(1)
        self.counts_tokens = self.chance(0.2)
        self.limit = Limiter(
            self.pick(1, 2, 3, math.inf, ADAPTIVE),
            rate=self.rates(),
            per_key=self.per_key(),
            per_key_rate=self.per_key_rate(),
            breaker=self.pick(None, Breaker(OSError, failures=1, give_up=self.pick(0, 2, 9))),
            max_pending=self.pick(None, None, 1),
            max_wait=self.pick(None, None, 1),
        )
        # Not everything has a subscriber, since one's notifications can cover for another's.
        self.witness = Witness(self.limit) if self.chance(0.7) else None
        self.attempts = 0  # under the limiter, as the jobs count them
        self.scopes, self.queues, self.accepting, self.busy = [], [], [], 0
        # Each history leaves out some actions, so that the rest come thick and fast.
        self.actions = [each for each in ACTIONS if self.chance(0.6)] or ACTIONS

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, odds):
        return self.random.random() < odds

    def rates(self):
        starts = [Rate(2, per=1), Rate(2, smooth=True), Rate(1, from_finish=True), Bucket(2, 1)]
        tokens = [Rate(4, unit="tokens")] if self.counts_tokens else []
        return tokens + ([self.pick(*starts)] if self.chance(0.5) else [])

    def per_key(self):
        return self.pick(None, 1, 2, {"a": 1}.get, ADAPTIVE)

    def per_key_rate(self):
        return self.pick(None, None, Rate(1, per=1), {"b": Rate(2, per=1)}.get)

    # Jobs

    def body(self, home=None):
        """A job function, whose attempts each take a while and then return or raise."""
        script = random.Random(self.random.random())

        async def job(_item=None):
            self.attempts += home is None or home.shared
            if home is not None:
                home.attempts += 1
            if (ticks := script.choice([None, 0, 1, 2, 5])) is not None:
                await anyio.sleep(ticks * TICK)
            if (fate := script.random()) < 0.3:
                raise OSError if fate < 0.2 else RetryAfter(script.choice([0, 1, 3]) * TICK)

        return job

    def slot_options(self):
        """The priority's fraction is unique, and names the job in its events."""
        options = {"priority": self.pick(0, 1) + next(self.numbers) / 1024}
        options["key"] = self.pick(None, None, None, "a", "b")
        if self.chance(0.2):
            options["weight"] = self.pick(2, 3)
        if self.counts_tokens:
            options["cost"] = {"tokens": self.pick(0, 1, 1, 3, 5)}
        return options

    def job_options(self):
        if self.chance(0.2):
            return {"key": None}
        options = self.slot_options()
        if self.chance(0.4):
            options["retry"] = Retry(3, backoff=self.pick(0, TICK, 1), jitter=False)
        if self.chance(0.2):
            options["timeout"] = self.pick(TICK, 1)
        if self.chance(0.1):
            options["key"] = lambda _: 1 / 0
        return options

    def start(self, fn, *args, scope=None, **options):
        async def task():
            expected = OSError, RetryAfter, ValueError, ZeroDivisionError, JobCancelled, Rejected
            with scope, suppress(*expected, anyio.WouldBlock, QueueClosed):
                await fn(*args, **options)
            self.busy -= 1

        if scope is None:
            self.scopes.append(scope := anyio.CancelScope())
        self.busy += 1
        self.tasks.start_soon(task)

    # Actions on the limiter

    def call(self):
        self.start(self.limit.run, self.body(), None, **self.job_options())

    def block(self):
        async def hold(slot, job):
            async with slot:
                await job()

        slot = self.limit.slot(**self.slot_options(), wait=self.chance(0.6))
        self.start(hold, self.pick(slot, slot, self.limit), self.body())

    def batch(self):
        async def stream(*args, **options):
            async with stream_settled(*args, **options) as results:
                async for each in results:
                    if each.index == 3:
                        break

        options = {"limiter": self.limit, "concurrency": self.pick(None, 1, 2, ADAPTIVE)}
        kind, items = self.pick(for_each, map_settled, stream), range(self.pick(1, 3, 6))
        self.start(kind, self.body(), items, **options, **self.job_options())

    def cancel_caller(self):
        if self.scopes:
            self.scopes.pop(self.pick(-1, self.random.randrange(len(self.scopes)))).cancel()

    def clear_limiter(self):
        self.limit.clear_queue()

    def set_rate(self):
        self.limit.rate = self.rates()

    def set_key_limits(self):
        self.limit.per_key, self.limit.per_key_rate = self.per_key(), self.per_key_rate()

    def pause_key(self):
        self.limit.pause(self.pick(TICK, 5), key="a")
        self.limit.resume(key=self.pick("a", "b", "b"))

    # Actions on the limiter or a queue

    def either(self):
        return self.pick(self.limit, *(each.queue for each in self.accepting))

    def pause(self):
        self.either().pause(self.pick(None, TICK, 1))

    def resume(self):
        self.either().resume()

    def resize(self):
        self.either().concurrency = self.pick(1, 2, 4, ADAPTIVE)

    # Actions on a queue

    def open_queue(self):
        async def host():
            async with queue:
                self.accepting.append(home)
                await home.leave.wait()

        shared = self.chance(0.8)
        queue = Queue(
            self.pick(None, 1, 2, ADAPTIVE),
            limiter=self.limit if shared else None,
            max_pending=self.pick(None, None, 2),
            overflow=self.pick("raise", "evict"),
            on_error=lambda job, error: None,
        )
        self.queues.append(home := OpenQueue(queue, shared))
        home.witness = Witness(queue) if self.chance(0.7) else None
        self.start(host, scope=home.scope)

    def some_queue(self):
        """One that is open, in a list. If none is, the list is empty and one is on its way."""
        if not self.accepting or (len(self.accepting) < 3 and self.chance(0.1)):
            self.open_queue()
        return [self.pick(*self.accepting)] if self.accepting else []

    def add(self):
        for home in self.some_queue():
            name, options = f"job {next(self.numbers)}", self.job_options()
            with suppress(QueueFull):
                home.handles.append(home.queue.add(self.body(home), None, id=name, **options))

    def cancel_job(self):
        for home in self.some_queue():
            if jobs := home.queue.jobs():
                self.pick(*jobs).cancel()

    def reprioritize(self):
        for home in self.some_queue():
            if jobs := [job for job in home.queue.jobs() if job.status != "running"]:
                self.pick(*jobs).priority = self.pick(-1, 3)

    def clear_jobs(self):
        for home in self.some_queue():
            home.queue.clear(self.pick(None, 1))

    def close_queue(self):
        for home in self.some_queue():
            self.accepting.remove(home)
            self.pick(home.leave.set, home.scope.cancel)()

    def watch(self):
        """Wait, again and again, for one figure to differ from what it last was."""

        async def watcher(home, field):
            while True:
                last = getattr(home.queue.statistics(), field)
                home.predicates.append(entry := (field, last))
                try:
                    await home.queue.wait_until(
                        lambda stats, was=last: getattr(stats, field) != was
                    )
                finally:
                    home.predicates.remove(entry)

        fields = "active pending succeeded failed cancelled paused rate_limited saturated"
        for home in self.some_queue():
            for field in self.random.sample(fields.split(), 3):
                self.start(watcher, home, field)

    # Judging

    async def check_at_rest(self):
        await settle()
        if self.witness is not None:
            self.witness.check()
            assert self.witness.kinds["started"] == self.attempts
        for home in self.queues:
            stats = home.queue.statistics()
            for field, last in home.predicates:
                assert getattr(stats, field) == last, f"wait_until missed a change of {field}"
            if home.witness is not None:
                home.witness.check()
                assert home.witness.kinds["started"] == home.attempts
                over = [job for job in home.handles if job.status in GRAMMAR.keys() - {"retrying"}]
                assert home.witness.endings == {job.id: job.status for job in over}

    async def tick(self):
        await anyio.sleep(TICK)
        await self.check_at_rest()

    async def play(self):
        if self.chance(0.15) and not on_trio():  # under a task factory, each job has its own task
            asyncio.get_running_loop().set_task_factory(
                lambda loop, coro, **options: asyncio.Task(coro, loop=loop, **options)
            )
        async with anyio.create_task_group() as self.tasks:
            for _ in range(STEPS):
                for _ in range(self.pick(1, 1, 2, 4)):
                    self.pick(*self.actions)(self)
                    for _ in range(self.pick(0, 1, 2)):  # the next may fall before a job's start
                        await anyio.lowlevel.checkpoint()
                await self.check_at_rest()
                for _ in range(self.pick(0, 0, 1, 3)):
                    await self.tick()
            self.limit.resume()
            for home in self.queues:
                home.queue.resume()
                home.leave.set()
            await self.check_at_rest()
            while self.busy:
                assert now() < 1000, "some job never ends"
                await self.tick()
        stats = self.limit.statistics()
        assert (stats.active, stats.pending) == (0, 0)
        return self.witness.kinds if self.witness else Counter()


ACTIONS = [
    *[History.call, History.block, History.add] * 3,
    *[History.batch, History.cancel_caller, History.clear_limiter, History.set_rate],
    *[History.pause, History.resume, History.resize, History.watch],
    *[History.set_key_limits, History.pause_key],
    *[History.cancel_job, History.reprioritize, History.clear_jobs, History.close_queue],
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_events_tell_the_whole_story(backend):
    seen, first = Counter(), BACKENDS.index(backend) * SEEDS
    for seed in range(first, first + SEEDS):
        try:
            seen += run(backend, History(seed).play)
        except BaseException as error:
            error.add_note(f"the seed was {seed}")
            raise
    assert set(seen) == set(typing.get_args(EventKind))
