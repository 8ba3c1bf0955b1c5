"""Whoever leaves a batch, and whenever, the others get their own results."""

import asyncio
import math

import anyio
import pytest
from batch_calls import Calls
from helpers import background, idle
from hypothesis import example, given
from hypothesis import strategies as st
from loops import BACKENDS, now, run, settle, task_count
from sweep import WAYS, cancel_after, sweep

from runpool import Adaptive, Breaker, Limiter, Rate, Retry, batched, map_concurrent, map_settled

SCENES = {
    "a full batch": lambda: (Calls(), {"size": 4}),
    "on the timer": lambda: (Calls(), {"size": 9, "wait": 1}),
    "in line for a slot": lambda: (Calls(), {"size": 2, "concurrency": 1}),
    "under a rate": lambda: (Calls(seconds=0), {"size": 2, "limiter": Limiter(rate=Rate(1))}),
    "a split": lambda: (Calls(seconds=0.3, bad={2}), {"size": 4, "split": True, "concurrency": 1}),
    "an item that backs off": lambda: (
        Calls(seconds=0.3, busy={0: 1, 2: 2}),
        {"size": 2, "wait": 0.2, "retry": Retry(3, backoff=0.6, jitter=False)},
    ),
    "a retry": lambda: (
        Calls(seconds=0.3, bad={2}),
        {"size": 2, "retry": Retry(2, backoff=0.6, jitter=False)},
    ),
}


@pytest.mark.turns("victim")
@pytest.mark.parametrize("victim", range(4))
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(("backend", "way"), WAYS)
def test_cancelling_one_caller_at_any_step_harms_no_other(backend, way, scene, victim):
    async def trial(steps):
        async def call(item):
            while len(arrived) < item and not gone:  # so that each has its turn as the host
                await anyio.lowlevel.checkpoint()
            arrived.append(item)
            try:
                outcomes[item] = await one(item)
            except ValueError:
                outcomes[item] = "bad"

        calls, options = SCENES[scene]()
        options.setdefault("limiter", Limiter(4))
        one, outcomes, arrived, gone = batched(calls, **options), {}, [], []
        async with anyio.create_task_group() as tasks:
            for item in {0, 1, 2, 3} - {victim}:
                tasks.start_soon(call, item)
            finished = await cancel_after(steps, way, lambda: call(victim), lambda: gone.append(1))
        for item in {0, 1, 2, 3} - {victim}:
            last = [batch for batch in calls.batches if item in batch][-1]
            assert outcomes[item] == ("bad" if calls.bad.intersection(last) else -item)
            assert outcomes[item] != "bad" or scene != "a split" or item == 2
        assert all(calls.batches) and not calls.running and idle(options["limiter"])
        return finished

    sweep(backend, trial)


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(("backend", "way"), WAYS)
def test_cancelling_every_caller_at_any_step_leaves_no_call_behind(backend, way, scene):
    async def trial(steps):
        calls, options = SCENES[scene]()
        options.setdefault("limiter", Limiter(4))
        one, cancelled_at = batched(calls, **options), []
        finished = await cancel_after(
            steps, way, lambda: map_settled(one, range(4)), lambda: cancelled_at.append(now())
        )
        assert finished or now() == cancelled_at[0]
        assert all(calls.batches) and not calls.running and idle(options["limiter"])
        assert await one(7) == -7
        return finished

    sweep(backend, trial)


@pytest.mark.parametrize("leaver", range(3))
async def test_a_caller_leaves_a_waiting_batch_at_once_and_its_item_is_not_sent(clock, leaver):
    calls, limit = Calls(), Limiter(1)
    one = batched(calls, 3, limiter=limit)
    limit.pause(100)
    async with background() as tasks:
        for item in range(4):
            await tasks.start(item, one, item)
        await anyio.sleep(1)
        before = task_count()
        tasks.scopes[leaver].cancel()
        await settle()
        assert task_count() == before - 1
    assert calls.batches == [[item for item in range(3) if item != leaver], [3]]


@pytest.mark.parametrize("others", [0, 1])
async def test_the_item_of_a_caller_that_is_cancelled_already_is_not_sent(clock, others):
    calls = Calls()
    one = batched(calls, others + 1)
    async with background() as tasks:
        for item in range(others):
            await tasks.start(item, one, item)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await one(9)
    assert calls.items == list(range(others))


async def test_a_call_is_cancelled_only_once_all_of_its_callers_are(clock):
    calls = Calls(seconds=100)
    one = batched(calls, 3)
    async with background() as tasks:
        for item in range(3):
            await tasks.start(item, one, item)
        for item in range(3):
            assert calls.running
            tasks.scopes[item].cancel()
            await anyio.sleep(1)
        assert not calls.running
    assert (now(), tasks.errors) == (3, {})


async def test_an_items_timeout_in_a_map_harms_no_other(clock):
    async def job(item):
        await anyio.sleep(0 if item == 0 else 4)
        return await one(item)

    async def slow_start(item):
        with anyio.fail_after(5 if item == 0 else 50):
            return await job(item)

    one = batched(Calls(seconds=3), 3, wait=60)
    first, *others = await map_settled(slow_start, range(3))
    assert (type(first.error), [each.value for each in others]) == (TimeoutError, [-1, -2])


async def test_a_host_that_waits_long_for_the_others_is_not_warned_about(clock, caplog):
    one = batched(Calls(seconds=60), 2, wait=5)
    async with background() as tasks:
        await tasks.start("host", map_settled, one, [0], timeout=2)
        assert await one(1) == -1
    assert not caplog.records


async def test_a_cancelled_call_may_await_its_clean_up_on_asyncio(asyncio_clock):
    async def call(items):
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            cleaned.append(now())

    cleaned = []
    with anyio.move_on_after(2):
        await map_concurrent(batched(call, 2), range(2))
    assert cleaned == [3] == [now()]


async def test_an_error_in_that_clean_up_is_raised(clock):
    async def call(items):
        try:
            await anyio.sleep(100)
        finally:
            raise OSError("the roll-back failed")

    with pytest.raises(OSError, match="roll-back"), anyio.move_on_after(2):
        await batched(call, 1)(0)


async def test_an_exit_request_from_fn_ends_the_map(clock):
    async def call(items):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        await map_settled(batched(call, 4), range(8))


ITEMS = st.tuples(
    st.sampled_from([0, 0, 0, 0.3, 1, 4]),  # when it comes
    st.integers(0, 2),  # key
    st.integers(0, 12),  # cost
    st.sampled_from([False] * 5 + [True]),  # whether it is bad
    st.sampled_from([None] * 4 + [0, 0.2, 0.5, 1.5, 3]),  # when it gives up
)


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    plans=st.lists(ITEMS, max_size=40),
    size=st.integers(1, 8),
    wait=st.sampled_from([0, 0.5, 2]),
    slots=st.integers(1, 3),
    quota=st.sampled_from([None, 15, 40]),
    split=st.booleans(),
)
def test_each_item_gets_its_own_result_once(backend, plans, size, wait, slots, quota, split):
    async def caller(item):
        comes, _, _, _, patience = plans[item]
        await anyio.sleep(comes)
        with anyio.move_on_after(patience):
            try:
                outcomes[item] = await one(item)
            except ValueError as error:
                outcomes[item] = str(error)

    async def main():
        async with anyio.create_task_group() as tasks:
            for item in range(len(plans)):
                tasks.start_soon(caller, item)

    calls, outcomes = Calls(bad=[item for item, plan in enumerate(plans) if plan[3]]), {}
    limit = Limiter(slots, rate=quota and Rate(quota, per=2, unit="tokens"))
    one = batched(
        calls,
        size,
        wait=wait,
        limiter=limit,
        key=lambda item: plans[item][1],
        cost=lambda item: {"tokens": plans[item][2]},
        max_cost={"tokens": 10},
        split=split,
    )
    run(backend, main)

    costs = [sum(plans[item][2] for item in batch) for batch in calls.batches]
    assert calls.peak <= slots and idle(limit) and max(costs, default=0) <= 10
    for batch, began in zip(calls.batches, calls.times, strict=True):
        assert 0 < len(batch) <= size and len({plans[item][1] for item in batch}) == 1
        window = [c for c, t in zip(costs, calls.times, strict=True) if 0 <= began - t < 1.99]
        assert quota is None or sum(window) <= quota
    served = [item for batch in calls.batches if calls.bad.isdisjoint(batch) for item in batch]
    assert len(served) == len(set(served))
    for item, (_, _, cost, is_bad, patience) in enumerate(plans):
        if item not in outcomes:
            assert patience is not None
        elif cost > 10:
            assert "never fit" in outcomes[item] and item not in calls.items
        elif item in served:
            assert outcomes[item] == -item
        else:
            assert outcomes[item] == "a bad item" and (is_bad or not split)


FAILING_ITEMS = st.tuples(
    st.sampled_from([0, 0, 0, 0.3, 1, 4]),  # how long its job takes to make the call
    st.sampled_from([0, 0, 0, 1, 2, 3, math.inf]),  # how many times it is turned away
    st.sampled_from([False] * 7 + [True]),  # whether it fails its whole call
)
LIMITERS = {
    "plain": lambda: Limiter(2),
    "adaptive": lambda: Limiter(Adaptive()),
    "breaker": lambda: Limiter(2, breaker=Breaker()),
}


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    plans=st.lists(FAILING_ITEMS, max_size=30),
    size=st.integers(1, 8),
    attempts=st.integers(1, 4),
    kind=st.sampled_from(list(LIMITERS)),
    outage=st.sampled_from([(0, 0), (0, 3), (1.5, 6), (2.5, 25)]),
)
@example(plans=[(0, 1, False)], size=1, attempts=3, kind="adaptive", outage=(1.5, 6))
def test_items_that_fail_for_a_while(backend, plans, size, attempts, kind, outage):
    async def job(item):
        await anyio.sleep(plans[item][0])
        return await one(item)

    calls = Calls(
        busy={item: plan[1] for item, plan in enumerate(plans)},
        bad=[item for item, plan in enumerate(plans) if plan[2]],
        is_down=lambda: outage[0] < now() < outage[1],
    )
    limit, retry = LIMITERS[kind](), Retry(attempts, jitter=False)
    one = batched(calls, size, wait=0.5, limiter=limit, retry=retry, split=ValueError)
    outcomes = run(backend, lambda: map_settled(job, range(len(plans)), concurrency=30))

    assert idle(limit) and len(calls.served) == len(set(calls.served))
    # An outage that is waited out costs one attempt, once a later call has been served.
    may_cost = 0 if outage == (0, 0) else math.inf if kind == "plain" else 1
    for item, (_, refusals, is_bad) in enumerate(plans):
        assert calls.answered.count(item) <= attempts
        assert getattr(outcomes[item], "value", None) == (-item if item in calls.served else None)
        if refusals + may_cost < attempts and not is_bad:
            assert item in calls.served
        if kind == "plain" and not calls.bad:
            assert calls.items.count(item) <= attempts
