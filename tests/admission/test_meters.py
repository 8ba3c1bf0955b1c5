"""The arithmetic of rates, on made-up samples: the time is handed in, and nothing sleeps."""

import gc
import math
import random
import tracemalloc

import pytest

from runpool import Bucket, Rate
from runpool._admission import history, meters
from runpool._admission.meters import Charge, Meters

DAY = 86_400


def begin(account, now, cost=None):
    charge = Charge(cost)
    account.reserve(charge, now)
    charge.start = now
    account.start(charge, now)
    return charge


def end(account, charge, now):
    charge.end = now
    account.finish(charge, now)


def run(account, now, cost=None):
    end(account, begin(account, now, cost), now)


def correct(account, charge, now, tokens):
    account.correct(charge, {"tokens": tokens}, now)
    charge.cost = {"tokens": tokens}


def replace(old, now, *rates, running=()):
    new = Meters(rates)
    new.inherit(old, running, now)
    return new


def true_opening(rate, charges, amount, now):
    """When `amount` fits, worked out from every charge that there ever was."""
    counted = []
    for charge in charges:
        time = charge.end if rate.from_finish else charge.start
        leaves = math.inf if time is None else time + rate.per
        if leaves > now:
            counted.append((leaves, charge.cost["tokens"] if rate.unit else 1))
    used, opens = sum(size for _, size in counted), now
    for leaves, size in sorted(counted):
        if used + amount <= rate.limit:
            break
        used, opens = used - size, leaves
    return opens


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("from_finish", [False, True])
@pytest.mark.parametrize("unit", [None, "tokens"])
def test_a_window_is_never_early_and_late_by_at_most_its_rounding(
    monkeypatch, unit, from_finish, crowded, seed
):
    if crowded:  # so that a hundred starts are a crowd
        monkeypatch.setattr(meters, "EXACT", 20)
        monkeypatch.setattr(history, "EXACT", 20)
    chance, rate = random.Random(seed), Rate(100, per=10, unit=unit, from_finish=from_finish)
    account, now, rounding = Meters((rate,)), 0.0, rate.per / 20 if crowded else 0
    charges, granted, running, refused, rounded = [], [], [], 0, 0
    for step in range(1500):
        now += chance.choice([0, 1 / 256, 1 / 64, 1 / 32]) + (12 if step == 900 else 0)
        cost = {"tokens": chance.choice([0, 1 / 1024, 0.5, 1, 1, 2, 30, 100])}
        amount = cost["tokens"] if unit else 1
        opens = max(account.ask(cost, now, now), now)
        earliest = true_opening(rate, charges, amount, now)
        latest = max(true_opening(rate, charges, amount, now - rounding) + rounding, now)
        assert earliest <= opens <= latest
        refused, rounded = refused + (opens > now), rounded + (opens > earliest)
        if opens == now:
            granted.append(Charge(cost))
            charges.append(granted[-1])
            account.reserve(granted[-1], now)
        if granted and chance.random() < 0.7:
            charge = granted.pop(chance.randrange(len(granted)))
            if chance.random() < 0.1:
                account.refund(charge)
                charges.remove(charge)
            else:
                charge.start = now
                account.start(charge, now)
                running.append(charge)
        if running and chance.random() < 0.3:
            charge, tokens = chance.choice(running), chance.choice([0, 0.25, 3])
            if not from_finish and charge.start + rate.per <= now:
                tokens = 0  # a late extra is charged now, which `true_opening` does not model
            correct(account, charge, now, tokens)
        if running and chance.random() < len(running) / 40:
            end(account, running.pop(chance.randrange(len(running))), now)
        if step % 200 == 199 and not crowded:
            account = replace(account, now, rate, running=granted + running)
    assert refused > 100
    assert bool(rounded) == crowded


@pytest.mark.parametrize("from_finish", [False, True])
@pytest.mark.parametrize("per", [0.05, 3, 100])
@pytest.mark.parametrize("unit", [None, "tokens"])
def test_a_new_rate_inherits_a_merged_history_late_by_at_most_a_64th(unit, per, from_finish):
    chance, old = random.Random(0), Meters((Rate(10**6, per=100, from_finish=from_finish),))
    now, charges, running = 0.0, [], []
    for _ in range(17_000):
        now += chance.random() / 100
        running.append(begin(old, now, {"tokens": chance.randrange(3)}))
        charges.append(running[-1])
        if len(running) > 3:
            end(old, running.pop(chance.randrange(4)), now)
        if len(charges) == 12_000:
            old = replace(old, now, Rate(10**7, per=100, from_finish=from_finish), running=running)
    for limit in (per * 60 + 7, per * 120 + 7):
        rate = Rate(int(limit), per=per, unit=unit, from_finish=from_finish)
        opens = max(replace(old, now, rate, running=running).opens_at({"tokens": 1}, now), now)
        earliest = true_opening(rate, charges, 1, now)
        assert earliest <= opens <= earliest + per / 64 + per / 5000


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize(("limit", "per"), [(50, 1), (5000, 1), (30_000, 6)])
def test_a_busy_rate_is_kept_and_used(limit, per, smooth):
    account, now, starts = Meters((Rate(limit, per, smooth=smooth),)), 0.0, []
    while (now := max(account.ask(None, now, 0), now + 1e-5)) < 3 * per:
        run(account, now)
        starts.append(now)
    assert len(starts) > 0.99 * 3 * limit
    assert all(a + per <= b for a, b in zip(starts, starts[limit:], strict=False))


@pytest.mark.parametrize(
    ("rate", "tokens"),
    [
        (Rate(10_000_000, per=DAY), 1),
        (Rate(10_000_000, per=DAY, from_finish=True), 1),
        (Rate(1, per=DAY, unit="tokens"), 0),
        (Bucket(10_000_000, every=DAY), 1),
    ],
)
def test_memory_stays_bounded(rate, tokens):
    account = Meters((rate,))
    tracemalloc.start()
    try:
        for n in range(60_000):
            run(account, n * 1.0, {"tokens": tokens})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8_000_000  # a record for each of these starts would take twice that


def test_a_finished_job_leaves_the_garbage_collector_nothing_to_track():
    account = Meters((Rate(5000),))
    gc.collect()
    before = len(gc.get_objects())
    for n in range(3000):
        run(account, n / 5000)
    assert len(gc.get_objects()) - before < 100


def test_a_large_cost_does_not_walk_the_log_each_time_that_it_asks():
    class Counted(float):
        def __radd__(self, other):
            additions.append(self)
            return other + float(self)

        def __rsub__(self, other):
            return -self.__radd__(-other)

    account, additions = Meters((Rate(1000, per=60, unit="tokens"),)), []
    for n in range(1000):
        run(account, n / 1000, {"tokens": Counted(1)})
    additions.clear()
    for _ in range(50):
        assert account.opens_at({"tokens": 1000}, 1) == 60.999
        assert account.opens_at({"tokens": 500}, 1) == 60.499
    assert len(additions) < 2000  # one pass over the log, and not one for each question


def test_a_start_that_is_stamped_out_of_order_can_still_be_corrected():
    account = Meters((Rate(10, unit="tokens"),))
    run(account, 0, {"tokens": 1})
    run(account, 0.5, {"tokens": 1})
    charge = begin(account, 0.49, {"tokens": 8})
    assert account.opens_at({"tokens": 2}, 0.6) == 1.5
    correct(account, charge, 0.6, 7)
    assert account.opens_at({"tokens": 2}, 0.6) == 1


def test_an_enormous_correction_does_not_hide_later_costs():
    account = Meters((Rate(2, unit="tokens"),))
    correct(account, begin(account, 0, {"tokens": 1}), 0, 1e20)
    for now in (5, 5.5):
        assert account.opens_at({"tokens": 1}, now) <= now
        run(account, now, {"tokens": 1})
    assert account.opens_at({"tokens": 1}, 5.5) == 6


def test_a_new_rate_inherits_only_what_the_old_ones_still_counted():
    old = Meters((Rate(9, per=10),))
    run(old, 0)
    assert replace(old, 9, Rate(1, per=60)).opens_at(None, 9) == 60
    assert replace(old, 10, Rate(1, per=60)).opens_at(None, 10) <= 10


def test_a_new_rate_inherits_a_late_correction_from_when_it_was_made():
    rate = Rate(10, per=10, unit="tokens")
    old = Meters((rate,))
    charge = begin(old, 0, {"tokens": 1})
    correct(old, charge, 20, 11)
    end(old, charge, 20)
    assert replace(old, 21, rate).opens_at({"tokens": 1}, 21) == 30


def test_a_job_that_ends_while_the_rate_is_lifted_counts_when_it_returns():
    rate = Rate(1, per=60)
    old = Meters((rate,))
    charge = begin(old, 0)
    replace(old, 1, running=[charge])
    charge.end = 2
    assert replace(old, 3, rate).opens_at(None, 3) == 60


def test_merged_jobs_do_not_set_the_pace_of_a_new_smooth_rate_as_one():
    old = Meters((Rate(10**6, per=DAY),))
    for _ in range(20_000):
        run(old, 0)
    assert replace(old, 5, Rate(10, smooth=True)).opens_at(None, 5) <= 5
