"""Random histories, judged by a model that looks at the whole record by brute force.

Every time is a whole second, so at each half second the limiter is at rest. Then no limit may
have been exceeded, and the first job in line must be one that could not start.

On a fair limiter the model does not work out whose turn it is. It holds the limiter to what turns
mean: while one key could start a job and does not, no other starts two of the same priority.
"""

import math
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import anyio
import pytest
from helpers import idle
from hypothesis import given
from hypothesis import strategies as st
from loops import BACKENDS, now, run, settle

from runpool import Bucket, Limiter, Queue, Rate, Rejected

SIZE = 4  # no cost is larger, and no rate with a unit is smaller


@dataclass(eq=False)
class Job:
    arrives: int
    runs: int
    priority: int
    key: str | None
    weight: int
    tokens: int
    cancelled: int | None
    way: str
    order: int = -1
    start: float | None = None
    end: float | None = None
    gone: bool = False
    rejected: bool = False


def rates(units):
    return st.one_of(
        st.builds(
            lambda unit, size, per, from_finish: Rate(
                size + (SIZE if unit else 0), per, unit=unit, from_finish=from_finish
            ),
            units,
            st.integers(1, 3),
            st.integers(1, 6),
            st.booleans(),
        ),
        st.builds(
            lambda unit, size, refill, every: Bucket(
                size + (SIZE if unit else 0), refill, every, unit=unit
            ),
            units,
            st.integers(1, 3),
            st.integers(1, 3),
            st.integers(1, 3),
        ),
        st.builds(
            lambda unit, size, gap: Rate(
                n := size + (SIZE if unit else 0), n * gap, unit=unit, smooth=True
            ),
            units,
            st.integers(1, 3),
            st.integers(1, 2),
        ),
    )


JOBS = st.builds(
    Job,
    arrives=st.integers(0, 8),
    runs=st.integers(0, 4),
    priority=st.integers(0, 2),
    key=st.sampled_from([None, "a", "b"]),
    weight=st.sampled_from([1, 1, 1, 2]),
    tokens=st.integers(1, SIZE),
    cancelled=st.none() | st.none() | st.integers(0, 12),
    way=st.sampled_from(["run", "slot", "queue"]),
)
RATES = st.lists(rates(st.sampled_from([None, "tokens"])), max_size=2)


def by_key(values):
    return st.fixed_dictionaries({"a": values, "b": values})


CHANGES = st.lists(
    st.tuples(
        st.integers(0, 12),
        st.sampled_from(["concurrency", "pause", "limit", "per_key", "pause_key"]),
        st.integers(1, 4),
    ),
    max_size=3,
)


def amount(rate, job):
    return job.tokens if rate.unit else 1


def room(rate, started, time):
    """What `rate` has left at `time`, after the `started` jobs."""
    if isinstance(rate, Rate):
        stamps = [(job.end if rate.from_finish else job.start, job) for job in started]
        gap = rate.per / rate.limit
        if rate.smooth and any(job.start + amount(rate, job) * gap > time for job in started):
            return 0
        counted = [job for stamp, job in stamps if stamp is None or stamp + rate.per > time]
        return rate.limit - sum(amount(rate, job) for job in counted)
    level, step_at = rate.capacity, None
    for second in range(int(time) + 1):
        if second == step_at:
            level = min(level + rate.refill, rate.capacity)
            step_at = None if level == rate.capacity else second + rate.every
        level -= sum(amount(rate, job) for job in started if job.start == second)
        if level < rate.capacity and step_at is None:
            step_at = second + rate.every
    return level


class Model:
    def __init__(self, cap, rate, per_key, per_key_rate, fair):
        self.fair = fair
        self.passed_by = {}  # for each job that only waits for its turn: the keys that had theirs
        self.callers_at_arrival = []  # those that waited as the latest job came, and that job
        self.cap, self.per_key, self.per_key_rate = cap, per_key, per_key_rate
        self.rate = [Rate(10**6, unit="tokens"), *rate]
        self.paused_until = self.a_paused_until = 0
        self.started, self.arrived = [], []

    def running(self):
        return [job for job in self.started if job.end is None]

    def fits(self, job, rates, started):
        return all(room(rate, started, now()) >= amount(rate, job) for rate in rates)

    def key_allows(self, job):
        same = [other for other in self.started if other.key == job.key]
        running = sum(other.end is None for other in same)
        if job.key == "a" and now() < self.a_paused_until:
            return False
        return job.key is None or (
            running < (self.per_key[job.key] or math.inf)
            and self.fits(job, self.per_key_rate[job.key], same)
        )

    def allows(self, job):
        used = sum(other.weight for other in self.running())
        if now() < self.paused_until or used + job.weight > self.cap:
            return False
        return self.fits(job, self.rate, self.started)

    def waiting(self):
        return [job for job in self.arrived if job.start is None and not job.gone]

    def waiting_callers(self):
        return [job for job in self.waiting() if job.way != "queue"]

    def fronts(self):
        """The first job of each key, if the key allows it, by priority and arrival."""
        firsts = {}
        for job in sorted(self.waiting(), key=lambda job: (-job.priority, job.order)):
            firsts.setdefault(job.key, job)
        return [job for job in firsts.values() if self.key_allows(job)]

    def may_be_next(self):
        fronts = self.fronts()
        if not self.fair:
            return fronts[:1]
        best = [job for job in fronts if job.priority == fronts[0].priority]
        had_turns = {key for job in best for key in self.passed_by.get(job, ())}
        return [job for job in best if job.key not in had_turns]

    def judge_turns(self, second, is_changed):
        """At rest. A change or a cancellation may take back a grant, which then cost a turn."""
        started = [job for job in self.started if job.start == second]
        before, self.passed_by = self.passed_by, {job: [] for job in self.fronts()}
        for job in before.keys() & self.passed_by.keys():
            if not is_changed and not any(
                second in (other.start, other.cancelled)
                or (other.arrives == second and other.priority > job.priority)
                for other in self.arrived
                if other.key == job.key
            ):
                assert all(other.priority >= job.priority for other in started)
                keys = before[job] + [each.key for each in started if each.priority == job.priority]
                assert len(keys) == len(set(keys)), "a key had two turns while another had none"
                self.passed_by[job] = keys

    def judge_shedding(self, job, max_pending):
        callers = self.callers_at_arrival
        newcomer, counts = callers[-1], Counter(each.key for each in callers)
        assert now() == newcomer.arrives and len(callers) > max_pending
        if self.fair and counts[newcomer.key] < max(counts.values()):
            assert counts[job.key] == max(counts.values()), "a key with fewer waiting was shed"
            assert job is [each for each in callers if each.key == job.key][-1]
        else:
            assert job is newcomer
            assert self.may_be_next() != [job] or not self.allows(job)


async def play(jobs, cap, rate, per_key, per_key_rate, changes, max_pending, max_wait, fair):
    model = Model(cap, rate, per_key, per_key_rate, fair)
    options = {"max_pending": max_pending, "max_wait": max_wait, "fair": fair}
    for name, values in {"per_key": per_key, "per_key_rate": per_key_rate}.items():
        options[name] = values["a"] if values["a"] == values["b"] else values.get
    limit = Limiter(cap, rate=model.rate, **options)
    scopes = {job: anyio.CancelScope() for job in jobs}

    async def work(job):
        assert model.allows(job) and model.key_allows(job)
        job.start = now()
        model.started.append(job)
        try:
            await anyio.sleep(job.runs)
        finally:
            job.end = now()

    async def submit(job):
        options = {"priority": job.priority, "key": job.key, "weight": job.weight}
        options["cost"] = {"tokens": job.tokens}
        job.order, handle = len(model.arrived), None
        model.arrived.append(job)
        model.callers_at_arrival = model.waiting_callers()
        with scopes[job]:
            try:
                if job.way == "run":
                    await limit.run(work, job, **options)
                elif job.way == "slot":
                    async with limit.slot(**options):
                        await work(job)
                else:
                    await (handle := queue.add(work, job, **options))
            except ValueError:
                assert job.weight > model.cap
            except Rejected as refusal:
                job.rejected = True
                if refusal.reason == "waited":
                    assert now() == job.arrives + max_wait
                else:
                    model.judge_shedding(job, max_pending)
        if handle is not None:
            handle.cancel()
        job.gone = True

    def change(what, value):
        if what == "concurrency":
            limit.concurrency = model.cap = value
        elif what == "pause":
            model.paused_until = max(model.paused_until, now() + value)
            limit.pause(value)
        elif what == "per_key":
            model.per_key = {"a": value, "b": None}
            limit.per_key = model.per_key.get
        elif what == "pause_key":
            model.a_paused_until = max(model.a_paused_until, now() + value)
            limit.pause(value, key="a")
        elif isinstance(old := model.rate[-1], Rate) and not old.smooth:
            size = value + (SIZE if old.unit else 0)
            model.rate[-1] = Rate(size, old.per, unit=old.unit, from_finish=old.from_finish)
            limit.rate = model.rate

    def on_error(_, error):
        assert "never fit" in str(error)

    queue = Queue(math.inf, limiter=limit, on_error=on_error)
    async with queue, anyio.create_task_group() as group:
        for second in range(600):
            for _, what, value in (each for each in changes if each[0] == second):
                change(what, value)
            for job in jobs:
                if job.arrives == second:
                    await settle()
                    group.start_soon(submit, job)
                    await settle()
                if job.cancelled == second:
                    scopes[job].cancel()
            await anyio.sleep(0.5)
            if fair:
                model.judge_turns(second, any(each[0] == second for each in changes))
            could_start = [model.allows(job) for job in model.may_be_next()]
            assert not (model.fronts() and all(could_start)), "a job waits that could start"
            assert limit.active_count == len(model.running())
            callers = model.waiting_callers()
            assert max_pending is None or len(callers) <= max_pending
            assert all(now() < job.arrives + (max_wait or math.inf) for job in callers)
            if all(job.gone for job in jobs):
                break
            await anyio.sleep(0.5)
        assert all(job.gone for job in jobs)
    assert idle(limit)
    for job in jobs:
        assert job.start is not None or job.cancelled is not None or job.weight > 1 or job.rejected


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    jobs=st.lists(JOBS, min_size=5, max_size=16),
    cap=st.integers(1, 5),
    rate=RATES,
    per_key=by_key(st.sampled_from([1, 2, None])),
    per_key_rate=by_key(RATES),
    changes=CHANGES,
    shedding=st.tuples(st.none() | st.integers(0, 3), st.none() | st.integers(1, 5)),
    fair=st.booleans(),
)
def test_no_limit_is_exceeded_no_job_waits_in_vain_and_nothing_stays_held(
    backend, jobs, cap, rate, per_key, per_key_rate, changes, shedding, fair
):
    # A smooth rate that was held up may gain 20 ms, which would take it off the whole seconds.
    with mock.patch("runpool._admission.meters.CATCH_UP", 0):
        run(backend, play, jobs, cap, rate, per_key, per_key_rate, changes, *shedding, fair)


CROWDS = st.builds(
    Job,
    arrives=st.integers(0, 3),
    runs=st.integers(1, 2),
    priority=st.sampled_from([0, 0, 0, 1]),
    key=st.sampled_from(["a", "a", "a", "b", None]),
    weight=st.just(1),
    tokens=st.just(1),
    cancelled=st.none() | st.none() | st.integers(0, 12),
    way=st.sampled_from(["run", "slot", "queue"]),
)


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    jobs=st.lists(CROWDS, min_size=10, max_size=24),
    cap=st.integers(1, 3),
    per_key=by_key(st.sampled_from([None, 1, 2])),
    changes=CHANGES,
    shedding=st.tuples(st.none() | st.integers(2, 6), st.none() | st.integers(3, 9)),
)
def test_in_a_long_line_keys_take_turns_and_the_longest_is_shed(
    backend, jobs, cap, per_key, changes, shedding
):
    changes = [each for each in changes if each[1] != "limit"]
    run(backend, play, jobs, cap, [], per_key, {"a": [], "b": []}, changes, *shedding, True)
