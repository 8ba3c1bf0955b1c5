"""`batched`: when a batch goes, what it holds, and what each caller gets."""

import functools
import gc
import inspect
import math
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy
import pandas
import pytest
from batch_calls import Calls, gather, status
from helpers import background, idle
from loops import OTHER_LOOP, now, settle

from runpool import (
    Adaptive,
    Breaker,
    Deadlock,
    JobCancelled,
    Limiter,
    Queue,
    Rate,
    Rejected,
    Retry,
    RetryAfter,
    batched,
    current_job,
    in_process,
    in_thread,
    map_concurrent,
    map_settled,
    stream_concurrent,
    sync,
)
from runpool._run.job import usable_cpus
from runpool._run.tasks.workers import Workers


def tokens(item):
    return {"tokens": item}


# When a batch goes


async def test_full_batches_go_at_once_and_the_rest_after_the_wait(clock):
    calls = Calls()
    assert await map_concurrent(batched(calls, 4, wait=5), range(10)) == [-n for n in range(10)]
    assert sorted(calls.items) == list(range(10))
    assert list(zip(calls.sizes, calls.times, strict=True)) == [(4, 0), (4, 0), (2, 5)]


async def test_a_partial_batch_leaves_on_time_however_slow_the_input(clock):
    async def trickle():
        for item, gap in enumerate([0.2, 0.2, 100, 0.4, 3600]):
            yield item
            await anyio.sleep(gap)

    calls = Calls(seconds=0)
    await map_concurrent(batched(calls, 100, wait=0.5), trickle())
    assert calls.batches == [[0, 1, 2], [3, 4]]
    assert calls.times == pytest.approx([0.5, 100.9])


async def test_a_batch_goes_on_filling_until_it_has_a_slot(clock):
    calls = Calls(seconds=10)
    one = batched(calls, 100, wait=1, concurrency=1)
    async with background() as tasks:
        for item in range(4):
            await tasks.start(item, one, item)
            await anyio.sleep(3)
    assert (calls.batches, calls.times) == ([[0], [1, 2, 3]], [1, 11])


async def test_with_no_wait_those_who_come_together_still_go_together(clock):
    calls = Calls()
    await gather(batched(calls, 100, wait=0), range(10))
    assert (calls.sizes, calls.times) == ([10], [0])


@pytest.mark.parametrize(
    ("options", "most"),
    [
        (dict, 32),
        (lambda: {"concurrency": 3}, 3),
        (lambda: {"limiter": Limiter(50)}, 50),
        (lambda: {"limiter": Limiter(2), "concurrency": 5}, 2),
    ],
)
async def test_a_map_runs_enough_items_to_fill_every_call(clock, options, most):
    calls = Calls()
    await map_concurrent(batched(calls, 10, **options()), range(1200))
    assert (calls.peak, set(calls.sizes)) == (most, {10})


async def test_a_maps_workers_are_used_again_after_a_batch(clock, monkeypatch):
    retired, retire = [], Workers.retire_worker
    monkeypatch.setattr(Workers, "retire_worker", lambda self: retired.append(retire(self)))
    await map_concurrent(batched(Calls(), 5, concurrency=1), range(1000))
    assert len(retired) <= 20


async def test_a_map_keeps_a_concurrency_of_its_own(clock):
    calls = Calls()
    await map_concurrent(batched(calls, 10), range(12), concurrency=4)
    assert calls.sizes == [4, 4, 4]


async def test_a_map_follows_a_limit_that_rises(clock):
    calls, limit = Calls(), Limiter(1)
    async with background() as tasks:
        await tasks.start("map", map_concurrent, batched(calls, 5, limiter=limit), range(600))
        limit.concurrency = 20
    assert (calls.peak, set(calls.sizes)) == (20, {5})


async def test_an_adaptive_finds_more_room_under_a_map(clock):
    calls = Calls()
    await map_concurrent(batched(calls, 5, concurrency=Adaptive(max=40)), range(5000))
    assert calls.peak == 40


@pytest.mark.parametrize("size", [20, 500])
async def test_under_load_batches_are_nearly_full(clock, size):
    async def pipeline(item):
        await anyio.sleep(item % 7 / 1000)
        return await one(item)

    calls = Calls(seconds=0.02)
    one = batched(calls, size, concurrency=2)
    await map_concurrent(pipeline, range(30 * size), concurrency=4 * size)
    assert len(calls.items) / len(calls.batches) >= 0.9 * size


async def test_streams_and_queues_fill_batches_too(clock):
    calls = Calls()
    one = batched(calls, 50)
    async with stream_concurrent(one, range(200)) as results:
        assert [each async for each in results] == [-n for n in range(200)]
    async with Queue() as queue:
        jobs = [queue.add(one, item) for item in range(200)]
    assert [await job for job in jobs] == [-n for n in range(200)]
    assert calls.sizes == [50] * 8


# Keys, costs and limits


async def test_a_batch_has_one_key_and_obeys_that_keys_limits(clock):
    async def call(items):
        seen.append((current_job().key, {item % 2 for item in items}, now()))
        await anyio.sleep(1)

    seen = []
    one = batched(call, 5, limiter=Limiter(per_key=1), key=lambda item: item % 2)
    assert await map_concurrent(one, range(20)) == [None] * 20
    assert sorted(seen) == [(0, {0}, 0), (0, {0}, 1), (1, {1}, 0), (1, {1}, 1)]


async def test_max_cost_closes_a_batch_and_an_item_over_it_fails_alone(clock):
    calls = Calls()
    one = batched(calls, 100, cost=tokens, max_cost={"tokens": 10})
    outcomes = await gather(one, [4, 6, 11, 3, 8, 2])
    assert sorted(calls.batches) == [[3], [4, 6], [8, 2]]
    assert "11 tokens can never fit max_cost of 10" in str(outcomes[2])


async def test_a_call_is_one_start_and_costs_the_sum(clock):
    calls = Calls(seconds=0)
    limit = Limiter(rate=[Rate(1), Rate(20, per=60, unit="tokens")])
    await gather(batched(calls, 2, limiter=limit, cost=tokens), [5, 5, 4, 6, 1, 2])
    assert (calls.batches, calls.times) == ([[5, 5], [4, 6], [1, 2]], [0, 1, 60])


async def test_no_batch_costs_more_than_its_rate_could_allow(clock):
    calls = Calls(seconds=0)
    one = batched(calls, 100, limiter=Limiter(rate=Rate(10, unit="tokens")), cost=tokens)
    assert await gather(one, [6, 3, 7]) == [-6, -3, -7]
    assert calls.batches == [[6, 3], [7]]


async def test_items_that_join_or_leave_a_waiting_batch_change_its_cost(clock):
    calls, limit = Calls(seconds=0), Limiter(rate=Rate(10, per=60, unit="tokens"))
    one = batched(calls, 100, wait=0, limiter=limit, cost=tokens)
    await one(7)
    async with background() as tasks:
        await tasks.start("large", one, 8)
        await anyio.sleep(1)
        await tasks.start("small", one, 2)
        tasks.scopes["large"].cancel()
    await one(2)
    assert (calls.batches, calls.times) == ([[7], [2], [2]], [0, 1, 60])


async def test_the_limiters_max_wait_turns_away_a_whole_batch(clock):
    limit = Limiter(1, max_wait=3)
    outcomes = await gather(batched(Calls(seconds=10), 2, limiter=limit), range(4))
    assert outcomes[:2] == [0, -1]
    assert [(type(each), each.reason) for each in outcomes[2:]] == [(Rejected, "waited")] * 2


async def test_clear_queue_reaches_each_caller_of_a_waiting_batch(clock):
    limit = Limiter(1)
    one = batched(Calls(), 2, limiter=limit)
    async with background() as tasks:
        for item in range(4):
            await tasks.start(item, one, item)
        assert limit.clear_queue() == 1
    assert {item: type(e) for item, e in tasks.errors.items()} == {2: JobCancelled, 3: JobCancelled}


async def test_a_pause_holds_back_a_batch_that_has_its_slot(clock):
    calls, limit = Calls(), Limiter(1)
    one = batched(calls, 1, limiter=limit)
    for turns in range(5):
        async with background() as tasks:
            tasks.group.start_soon(one, turns)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            began, sent = now(), len(calls.times)
            limit.pause(10)
        assert calls.times[-1] == began + (0 if sent > turns else 10)
        limit.resume()


@pytest.mark.parametrize("size", [2, 3, 100])
async def test_callers_who_hold_every_slot_that_their_batch_needs_get_deadlock(clock, size):
    async def job(item):
        return await one(item)

    limit = Limiter(3)
    one = batched(Calls(), size, limiter=limit)
    with pytest.raises(Deadlock):
        await map_concurrent(job, range(9), limiter=limit)
    assert idle(limit)


async def test_a_deadlock_is_seen_if_the_batchs_first_caller_holds_nothing(clock):
    limit = Limiter(1)
    one = batched(Calls(), 10, limiter=limit)
    with anyio.fail_after(9):
        async with background() as tasks:
            await tasks.start("first", one, 0)
            await tasks.start("holder", limit.run, lambda: one(1))
    assert type(tasks.errors["holder"]) is Deadlock


async def test_a_caller_that_has_just_been_cancelled_is_part_of_no_deadlock(clock):
    calls_limit, other = Limiter(1), Limiter(1)
    one = batched(Calls(), 2, limiter=calls_limit)
    async with background() as tasks, calls_limit:
        await tasks.start("first", one, 0)
        await tasks.start("holder", other.run, one, 1)
        tasks.scopes["holder"].cancel()
        async with other:
            pass
    assert not tasks.errors


async def test_an_adaptive_remembers_its_limit_while_the_function_is_idle(clock):
    one, took = batched(Calls(), 2, concurrency=Adaptive(max=64), limiter=Limiter()), []
    for _ in range(4):
        began = now()
        await map_concurrent(one, range(256))
        took.append(now() - began)
    assert took[-1] < took[0] / 2


# Results and errors


async def test_an_exception_among_the_results_fails_only_its_item(clock):
    async def call(items):
        return [KeyError(item) if item == 1 else item for item in items]

    first, second, third = await map_settled(batched(call, 3, retry=Retry()), range(3))
    assert (first.value, type(second.error), third.value) == (0, KeyError, 2)


@pytest.mark.parametrize("kind", [tuple, iter, numpy.array, pandas.Series])
async def test_results_may_come_in_any_sequence(clock, kind):
    async def call(items):
        return kind(items)

    assert await map_concurrent(batched(call, 3), range(6)) == list(range(6))


@pytest.mark.parametrize(
    ("result", "kind", "words"),
    [
        ([1], ValueError, "given 2 item.* returned 1 result"),
        ("ab", TypeError, "returned str"),
        ({"a": 1, "b": 2}, TypeError, "returned dict"),
        ({1, 2}, TypeError, "returned set"),
        (pandas.DataFrame({"a": [1, 2], "b": [3, 4]}), TypeError, "returned DataFrame"),
        (2, TypeError, "returned int"),
    ],
)
async def test_a_wrong_result_fails_the_call_and_is_not_sent_again(clock, result, kind, words):
    async def call(items):
        sent.append(items)
        return result

    sent = []
    with pytest.raises(kind, match=words):
        await map_concurrent(batched(call, 2, retry=Retry(), split=True), range(2))
    assert len(sent) == 1


async def test_fn_may_change_its_list(clock):
    async def call(items):
        results = [-item for item in items]
        items.clear()
        return results

    assert await gather(batched(call, 3), range(3)) == [0, -1, -2]


async def test_timeout_and_retry_apply_to_calls(clock):
    calls = Calls(seconds=lambda: 100 if len(calls.batches) == 1 else 1)
    one = batched(calls, 3, timeout=5, retry=Retry(backoff=2, jitter=False))
    assert await map_concurrent(one, range(3)) == [0, -1, -2]
    assert (calls.sizes, calls.times) == ([3, 3], [0, 7])


async def test_a_failed_call_fails_its_items_and_no_others(clock):
    calls = Calls(bad={4})
    outcomes = await gather(batched(calls, 3), range(9))
    assert [n for n, each in enumerate(outcomes) if isinstance(each, ValueError)] == [3, 4, 5]
    assert len(calls.batches) == 3


async def test_a_fault_in_key_or_cost_fails_only_that_item(clock):
    calls = Calls()
    outcomes = await gather(batched(calls, 2, key=lambda item: 6 // item > 0), [1, 0, 2])
    assert (outcomes[::2], type(outcomes[1])) == ([-1, -2], ZeroDivisionError)


# Splitting


@pytest.mark.parametrize("split", [True, ValueError, (KeyError, ValueError), lambda _: True])
async def test_a_split_leaves_the_bad_items_alone(clock, split):
    calls, limit = Calls(bad={5, 40}), Limiter(4)
    outcomes = await gather(batched(calls, 64, limiter=limit, split=split), range(64))
    assert [n for n, each in enumerate(outcomes) if each != -n] == [5, 40]
    assert len(calls.batches) == 1 + 2 * 11
    assert limit.statistics().succeeded + limit.statistics().failed == len(calls.batches)


async def test_only_a_lone_item_uses_up_retries(clock):
    calls = Calls(bad={0})
    await gather(batched(calls, 4, split=True, retry=Retry(3)), range(4))
    assert sorted(calls.sizes) == [1, 1, 1, 1, 2, 2, 4]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TimeoutError(), {}),
        (RetryAfter(1), {}),
        (status(503), {}),
        (status(429), {}),
        (status(401), {}),
        (ConnectionResetError(), {}),
        (Rejected(), {}),
        (ExceptionGroup("", [KeyError(), TimeoutError()]), {}),
        (KeyError(), {"split": ValueError}),
        (KeyError(), {"limiter": Limiter(breaker=Breaker(KeyError))}),
        (KeyError(), {"concurrency": Adaptive(on=KeyError)}),
    ],
)
async def test_what_no_item_has_caused_is_never_split(clock, error, options):
    async def call(items):
        sizes.append(len(items))
        raise error

    sizes = []
    assert await gather(batched(call, 4, **{"split": True} | options), range(4)) == [error] * 4
    assert sizes == [4]


async def test_a_call_that_runs_out_of_time_is_not_split(clock):
    calls = Calls(seconds=10)
    outcomes = await gather(batched(calls, 4, timeout=1, split=True), range(4))
    assert ({type(each) for each in outcomes}, calls.sizes) == ({TimeoutError}, [4])


async def test_a_bad_request_is_split(clock):
    async def call(items):
        if 2 in items:
            raise status(400)

    outcomes = await gather(batched(call, 4, split=True, concurrency=Adaptive()), range(4))
    assert [each is None for each in outcomes] == [True, True, False, True]


async def test_batches_wait_out_an_outage_under_a_map(clock):
    async def call(items):
        await anyio.sleep(1)
        if 5 < now() < 100:
            raise status(503)
        return items

    one = batched(call, 10, concurrency=Adaptive(max=4), retry=Retry())
    assert await map_concurrent(one, range(1000)) == list(range(1000))


async def test_a_maps_items_wait_out_an_outage_whoever_shares_their_batch(clock):
    async def call(items):
        if now() < 8:
            raise status(503)
        return items

    one = batched(call, 100, limiter=Limiter(breaker=Breaker()), retry=Retry())
    async with background() as tasks:
        await tasks.start("a direct caller", one, -1)
        assert await map_concurrent(one, range(50)) == list(range(50))


# With the rest of runpool

MODEL = "small"
paid_for = []


async def embed_many(texts):
    paid_for.extend(texts)
    return [f"{MODEL} {text}" for text in texts]


@pytest.mark.parametrize("is_inside", [False, True])
async def test_a_checkpoint_is_by_item_and_sees_into_fn(clock, tmp_path, monkeypatch, is_inside):
    async def pipeline(text):
        return await embed(text)

    paid_for.clear()
    embed, path = batched(embed_many, 4), tmp_path / "kept.db"
    job = pipeline if is_inside else embed
    await map_concurrent(job, range(6), checkpoint=path)
    results = await map_concurrent(job, range(-1, 7), checkpoint=path)
    assert results == [f"small {n}" for n in range(-1, 7)]
    assert sorted(paid_for) == list(range(-1, 7))
    monkeypatch.setitem(globals(), "MODEL", "large")
    with pytest.raises(ValueError, match="MODEL"):
        await map_concurrent(job, range(6), checkpoint=path)


async def test_fn_may_run_in_a_thread_or_a_process(two_backends):
    for offload in (in_thread, in_process):
        assert await map_concurrent(batched(offload(list), 7), range(30)) == list(range(30))


async def test_calls_in_processes_are_one_for_each_cpu_by_default(clock):
    calls = Calls()
    calls._runpool_enough = in_process(list)._runpool_enough
    await map_concurrent(batched(calls, 3), range(300))
    assert calls.peak == min(usable_cpus(), 100)


def test_blocking_maps_in_several_threads_fill_the_same_batches():
    def call(items):
        sizes.append(len(items))
        return items

    def work(number):
        together.wait()
        return sync.map_concurrent(one, [number])

    sizes, together = [], threading.Barrier(4)
    one = batched(in_thread(call), 4, wait=60)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[0], [1], [2], [3]]
    assert sizes == [4]


def test_it_serves_one_event_loop_after_another():
    one = batched(Calls(seconds=0), 3)
    for backend in ("asyncio", OTHER_LOOP, "asyncio"):
        assert anyio.run(map_concurrent, one, range(4), backend=backend) == [0, -1, -2, -3]


async def test_a_second_loop_at_the_same_time_is_refused(two_backends):
    one = batched(Calls(seconds=0), 2, wait=60)
    async with background() as tasks:
        tasks.group.start_soon(one, 1)
        await anyio.sleep(0.01)
        with pytest.raises(RuntimeError, match="another event loop"):
            await anyio.to_thread.run_sync(anyio.run, one, 2)
        assert await one(3) == -3


async def test_nothing_is_kept_once_the_callers_have_their_answers(clock):
    class Item: ...

    async def call(items):
        return items

    limit = Limiter(2)
    one, items = batched(call, 4, limiter=limit, key=id), [Item() for _ in range(6)]
    await gather(one, items)
    await settle()
    left = [weakref.ref(each) for each in [*items, call]]
    del items, one, call
    gc.collect()
    assert [each() for each in left] == [None] * 7


def test_it_has_the_name_of_fn_and_a_signature_of_its_own():
    one = batched(embed_many, 2)
    assert (one.__name__, list(inspect.signature(one).parameters)) == ("embed_many", ["item"])


async def test_notes_do_not_pile_up_on_an_error_that_a_batch_shares(clock):
    with pytest.raises(ValueError) as raised:
        await map_concurrent(batched(Calls(bad={0}), 50), range(50))
    assert len(raised.value.__notes__) == 1
    retry = Retry(2, jitter=False)
    outcomes = await map_settled(batched(Calls(bad=range(50)), 50), range(50), retry=retry)
    assert outcomes[0].error.__notes__ == ["runpool: this was attempt 2"]


# Bad input


def blocking(items):
    time.sleep(1)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((embed_many, 0), {}, ValueError, "size must be a whole number from 1"),
        ((embed_many, math.inf), {}, ValueError, "size"),
        ((blocking, 2), {}, TypeError, "in_thread"),
        ((functools.partial(blocking), 2), {}, TypeError, "in_thread"),
        ((sorted, 2), {}, TypeError, "in_thread"),
        ((2, embed_many), {}, TypeError, "fn must be"),
        ((embed_many, 2), {"wait": -1}, ValueError, "wait"),
        ((embed_many, 2), {"wait": math.inf}, ValueError, "wait must be a finite"),
        ((embed_many, 2), {"max_cost": {"tokens": 9}}, ValueError, "'tokens', which no cost has"),
        ((embed_many, 2), {"max_cost": {"a": 9}, "cost": {"b": 1}}, ValueError, "no cost has"),
        ((embed_many, 2), {"max_cost": 9, "cost": tokens}, TypeError, "max_cost must map"),
        ((embed_many, 2), {"max_cost": {"a": 1}, "cost": {"a": 2}}, ValueError, "never fit"),
        ((embed_many, 2), {"cost": {"tokens": 1}}, ValueError, "no rate counts"),
        ((embed_many, 2), {"split": "yes"}, TypeError, "split must be"),
        ((embed_many, 2), {"retry": 3}, TypeError, "retry must be"),
        ((embed_many, 2), {"limiter": 3}, TypeError, "limiter must be"),
        ((embed_many, 2), {"limiter": sync.Limiter()}, TypeError, "in_thread"),
        ((embed_many, 2), {"limiter": Limiter(per_key=1)}, ValueError, "no key was given"),
        ((embed_many, 2), {"limiter": Limiter(rate=Rate(9, unit="a"))}, ValueError, "pass cost="),
    ],
)
def test_bad_input_is_refused_at_once(arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        batched(*arguments, **options)


async def test_a_max_cost_whose_unit_an_item_lacks_fails_that_item(clock):
    with pytest.raises(ValueError, match="max_cost counts 'token'"):
        await batched(embed_many, 2, cost=tokens, max_cost={"token": 9})(1)


async def test_a_lambda_that_blocks_ends_the_map(clock):
    with pytest.raises(TypeError, match="in_thread"):
        await map_settled(batched(lambda items: items, 2), range(4))


async def test_a_map_may_not_have_the_limiter_of_its_batches(clock):
    limit = Limiter(3)
    with pytest.raises(ValueError, match="batched with it"):
        await map_concurrent(batched(embed_many, 2, limiter=limit), range(4), limiter=limit)
    with pytest.raises(ValueError, match="already wrapped"):
        batched(limit(embed_many), 2, limiter=limit)
