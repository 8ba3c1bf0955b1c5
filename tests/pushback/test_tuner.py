"""The arithmetic of `Adaptive`, on made-up calls."""

import heapq
import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runpool._pushback.adaptive.tuner import Tuner


class Caller:
    """Keeps a tuner as busy as it allows. `server(caller)` gives a run time, or None to refuse."""

    def __init__(self, low=1, high=200, origin=0.0):
        self.tuner, self.now = Tuner(low, high), origin
        self.flying, self.limits = [], []
        self.served = self.refused = 0

    @property
    def crowd(self):
        """The calls that the server is working on."""
        return sum(accepted for *_, accepted in self.flying)

    def start(self, took):
        call = self.tuner.started(self.now, len(self.flying) + 1)
        ends = self.now + (0.01 if took is None else took)
        heapq.heappush(self.flying, (ends, call, self.now, took is not None))

    def run(self, server, calls, *, most=math.inf, drops=lambda: False):
        """Return the successes a second."""
        tuner, since, before = self.tuner, self.now, self.served
        while calls:
            has_room = len(self.flying) < min(tuner.limit, most)
            next_end = self.flying[0][0] if self.flying else math.inf
            if has_room and tuner.next_start <= next_end:
                self.now = max(self.now, tuner.next_start)
                self.start(server(self))
                continue
            assert next_end < math.inf, "it is stuck"
            self.now, call, began, accepted = heapq.heappop(self.flying)
            if drops():
                tuner.dropped(call)
            elif accepted:
                tuner.succeeded(call, began, self.now)
                self.served += 1
            else:
                tuner.refused(call, self.now, None, False)
                self.refused += 1
            self.limits.append(tuner.limit)
            calls -= 1
        return (self.served - before) / (self.now - since or 1)

    def lately(self):
        return sum(self.limits[-1000:]) / len(self.limits[-1000:])

    def fail_one(self, pause=None, timed_out=False):
        """Return whether the limit has been cut."""
        self.tuner.refused(
            self.tuner.started(self.now, self.tuner.limit), self.now, pause, timed_out
        )
        return self.tuner.has_cut


def boundless(caller):
    return 1.0


def queue(workers, work=1.0):
    free_at, rng = [-math.inf] * workers, random.Random(0)

    def server(caller):
        ends = max(caller.now, free_at[0]) + work * rng.uniform(0.7, 1.3)
        heapq.heapreplace(free_at, ends)
        return ends - caller.now

    return server


def cap(size):
    rng = random.Random(0)
    return lambda caller: rng.uniform(0.7, 1.3) if caller.crowd < size else None


def bucket(rate, took, burst=5):
    empty_at = -math.inf

    def server(caller):
        nonlocal empty_at
        after = max(empty_at, caller.now - burst / rate) + 1 / rate
        if after > caller.now:
            return None
        empty_at = after
        return took

    return server


# Run times


def test_a_short_batch_soon_has_a_high_limit():
    caller = Caller()
    caller.run(boundless, 300)
    assert caller.tuner.limit == 200 and caller.now <= 10


@pytest.mark.parametrize("quick", range(8))
def test_one_instant_reply_does_not_make_the_others_look_queued(quick):
    times = itertools.chain([1.0] * quick, [0.005], itertools.repeat(1.0))
    caller = Caller()
    caller.run(lambda _: next(times), 2000)
    assert caller.limits == sorted(caller.limits) and caller.tuner.limit == 200


@pytest.mark.parametrize("workers", [3, 20, 100])
def test_it_keeps_a_queue_short_for_a_long_time(workers):
    caller, server = Caller(high=1000), queue(workers)
    caller.run(server, 2000)
    assert caller.run(server, 30_000) > 0.95 * workers
    assert caller.lately() < 1.2 * workers + 2


def test_a_slower_server_is_not_taken_for_a_queue():
    caller = Caller()
    caller.run(queue(30), 3000)
    caller.run(slower := queue(30, work=3), 1500)
    assert caller.run(slower, 2000) > 0.93 * 10 and caller.lately() < 42


def test_it_follows_a_capacity_down_and_up():
    caller = Caller()
    for workers in 50, 5, 50:
        caller.run(queue(workers), 3000)
        assert 0.9 * workers < caller.lately() < 1.3 * workers + 2


@pytest.mark.parametrize("each", [0, 5e-6])
def test_jobs_that_only_yield_do_not_hold_the_limit_down(each):
    caller = Caller()
    caller.run(lambda caller: each * (len(caller.flying) + 1), 20_000)
    assert caller.lately() > 150


def test_a_lucky_start_does_not_cut_a_limit_that_is_not_used():
    caller = Caller()
    caller.run(boundless, 200, most=12)
    caller.run(lambda caller: 1.35, 1000, most=12)
    assert min(caller.limits[200:]) >= 12


def test_a_limit_that_is_not_used_does_not_grow():
    caller = Caller()
    caller.run(boundless, 3000, most=10)
    assert min(caller.limits[100:]) >= 10 and max(caller.limits) < 40


@pytest.mark.parametrize("share", [0.3, 0.7])
def test_dropped_calls_do_not_stop_the_search(share):
    caller, rng = Caller(), random.Random(0)
    caller.run(queue(30), 6000, drops=lambda: rng.random() < share)
    assert 25 < caller.lately() < 50


def test_dropped_calls_teach_it_nothing():
    caller = Caller()
    caller.run(boundless, 500, drops=lambda: True)
    assert set(caller.limits) == {4}


@pytest.mark.parametrize("hung", [1, 3])
@pytest.mark.parametrize(("kind", "size"), [(queue, 1), (queue, 30), (bucket, 2)])
def test_calls_that_never_end_hold_nothing_up(hung, kind, size):
    caller = Caller()
    server = queue(size) if kind is queue else bucket(size, 0.01)
    for _ in range(hung):
        caller.start(math.inf)
    caller.run(server, 1000)
    assert caller.run(server, 2000) > 0.85 * size


def test_one_very_slow_call_does_not_upset_the_pace():
    caller, server = Caller(), bucket(10, 0.05)
    caller.start(200)
    caller.run(server, 1500)
    assert caller.now < 200 and caller.run(server, 1500) > 9.5 and caller.now > 200


# Refusals


@pytest.mark.parametrize("size", [1, 5, 40])
def test_it_keeps_to_a_cap(size):
    caller, server = Caller(), cap(size)
    caller.run(server, 1000)
    caller.refused = 0
    assert caller.run(server, 4000) > 0.8 * size and caller.refused < 0.08 * 4000


@pytest.mark.parametrize(("rate", "took"), [(0.1, 0.5), (10, 0), (10, 0.05), (10, 4)])
def test_it_keeps_to_a_quota(rate, took):
    caller, server = Caller(), bucket(rate, took)
    caller.run(server, 3000)
    caller.refused = 0
    assert caller.run(server, 3000) > 0.93 * rate and caller.refused < 0.05 * 3000


@pytest.mark.parametrize("calls", range(600, 1000, 40))
def test_a_check_for_a_queue_does_not_end_the_pacing(calls):
    caller, quota = Caller(), bucket(40, 0.3)
    caller.run(quota, calls)
    slow_until, gaps = caller.now + 2, []

    def server(caller):
        gaps.append(caller.tuner.gap)
        took = quota(caller)
        return took and took * (2.5 if caller.now < slow_until else 1)

    caller.run(server, 600)
    assert min(gaps) > 0


def test_an_outage_leaves_the_pace_as_it_was():
    caller, server = Caller(), bucket(40, 0.3)
    caller.run(server, 3000)
    caller.run(lambda caller: None, 25)
    caller.now += 20
    caller.tuner.outage_ended(caller.now, 30)
    assert caller.run(server, 80) > 0.89 * 40


def test_a_lifted_quota_is_noticed_and_pacing_ends():
    caller = Caller()
    caller.run(bucket(10, 1), 1000)
    caller.run(boundless, 20_000)
    assert caller.tuner.limit == 200 and caller.tuner.next_start < caller.now


@pytest.mark.parametrize("share", [0.02, 0.1])
def test_random_failures_do_not_hold_it_back(share):
    caller, rng = Caller(high=50), random.Random(0)

    def flaky(caller):
        return None if rng.random() < share else 1.0

    caller.run(flaky, 3000)
    assert caller.run(flaky, 10_000) > 45


@pytest.mark.parametrize("high", [2, 200])
@pytest.mark.parametrize("history", [0, 10, 5000])
@pytest.mark.parametrize("timed_out", [False, True])
def test_a_lone_failure_is_chance(high, history, timed_out):
    caller = Caller(high=high)
    caller.run(boundless, history)
    before = caller.tuner.limit
    assert not caller.fail_one(timed_out=timed_out)
    assert (caller.tuner.limit, caller.tuner.next_start) == (before, -math.inf)


def test_a_burst_of_refusals_is_overshoot_and_is_cut_for_once():
    caller = Caller(high=100)
    caller.run(boundless, 1000)
    tuner = caller.tuner
    calls = [tuner.started(caller.now, 100) for _ in range(50)]
    for call in calls:
        tuner.refused(call, caller.now, None, False)
    assert 80 < tuner.limit < 100


def test_timeouts_cut_deeper():
    caller = Caller(high=100)
    caller.run(boundless, 1000)
    assert [caller.fail_one(timed_out=True) for _ in range(2)] == [False, True]
    assert 50 <= caller.tuner.limit < 60


def test_a_named_time_is_believed_at_once():
    caller = Caller(high=100)
    caller.run(boundless, 1000)
    assert caller.fail_one(pause=5) and caller.tuner.limit < 100


def test_an_outage_leaves_the_limit_near_where_it_was():
    caller = Caller(high=100)
    caller.run(boundless, 1000)
    caller.run(lambda caller: None, 300)
    caller.now += 30
    caller.tuner.outage_ended(caller.now, 30)
    assert caller.tuner.next_start <= caller.now and caller.tuner.limit > 70
    assert caller.run(boundless, 1000) > 70


def test_the_same_count_between_outages_is_spread_over_their_period():
    caller = Caller()
    for minute in 1, 2:
        answers = iter([0.05] * 600)
        caller.run(lambda caller, answers=answers: next(answers, None), 650)
        while caller.flying:
            caller.run(boundless, 1, most=0)
        caller.now = 60 * minute
        caller.tuner.outage_ended(caller.now, 30)
    assert 10 < caller.run(lambda caller: 0.05, 500) < 12


# Whatever happens


@pytest.mark.parametrize("origin", [-(2.0**20), 2.0**30])
def test_the_origin_of_time_does_not_matter(origin):
    def rate(origin):
        caller = Caller(origin=origin)
        return caller.run(bucket(10, 0.5), 2000), caller.refused

    assert rate(origin) == pytest.approx(rate(0.0), rel=0.1)


def test_it_is_deterministic_and_leaves_the_global_generator_alone():
    state, callers = random.getstate(), [Caller(), Caller()]
    for caller in callers:
        caller.run(cap(10), 1000)
    assert callers[0].limits == callers[1].limits and random.getstate() == state


SPELLS = st.tuples(
    st.integers(1, 150),  # calls
    st.sampled_from([0, 1e-6, 0.01, 1, 1e5]),  # the longest step of the clock
    st.lists(st.sampled_from(["ok", "refused", "named", "late", "drop", "back"]), min_size=1),
)


@given(st.integers(1, 9), st.sampled_from([0, 1, 7, 500]), st.lists(SPELLS), st.integers(0, 99))
def test_the_limit_keeps_its_bounds(low, room, spells, seed):
    tuner, rng, now, flying = Tuner(low, low + room), random.Random(seed), -50.0, []
    for calls, step, endings in spells:
        for _ in range(calls):
            for _ in range(rng.randint(not flying, 3)):  # weights can take it over the limit
                flying.append((tuner.started(now, len(flying) + 1), now))
            now += step * rng.random()
            call, began = flying.pop(rng.randrange(len(flying)))
            ending = rng.choice(endings)
            if ending == "back":
                tuner.outage_ended(now, 30)
            if ending in ("ok", "back"):
                tuner.succeeded(call, began, now)
            elif ending == "drop":
                tuner.dropped(call)
            else:
                pause = rng.choice([0, 1, 3600]) if ending == "named" else None
                tuner.refused(call, now, pause, ending == "late")
            assert type(tuner.limit) is int and low <= tuner.limit <= low + room
            assert tuner.next_start < math.inf


def test_an_outage_that_begins_during_a_check_goes_back_to_the_limit_before_it():
    caller, server = Caller(), queue(40)
    caller.run(server, 2000)
    while caller.tuner.limit > 25:  # until a check lowers it
        caller.run(server, 1)
    for _ in range(10):
        caller.fail_one()
    caller.tuner.outage_ended(caller.now + 30, 30)
    assert caller.tuner.gap < caller.tuner.mean_latency / 35
