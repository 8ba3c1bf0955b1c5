import contextlib
import itertools
import math

import anyio
import pytest
from helpers import Counted, Probe, boom, checkpoints, echo, idle, notes
from loops import now, settle, task_count
from outcome import Error, Value

from runpool import Aborted, Limiter, stream_concurrent, stream_settled


async def collect(results, into):
    async for each in results:
        into.append(each)
    return into


@pytest.mark.parametrize(
    ("ordered", "expected"),
    [(True, [(3, 3), (1, 3), (2, 3)]), (False, [(1, 1), (2, 2), (3, 3)])],
)
async def test_results_come_as_soon_as_the_order_allows(clock, ordered, expected):
    async with stream_concurrent(Probe(lambda n: n), [3, 1, 2], ordered=ordered) as results:
        assert [(value, now()) async for value in results] == expected


async def test_settled_yields_index_item_and_outcome(clock):
    async with stream_settled(Probe(fail={"b"}), "abc") as results:
        first, second, third = await collect(results, [])
    assert (first, third) == ((0, "a", Value("a")), (2, "c", Value("c")))
    assert (second.index, second.item, type(second.outcome)) == (1, "b", Error)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    ("options", "buffer"),
    [
        ({"concurrency": 10}, 40),
        ({"concurrency": 10, "buffer": 3}, 3),
        ({"concurrency": math.inf}, 128),
        ({"concurrency": 2, "key": str}, 8),
        ({"limiter": 5}, 20),
    ],
)
async def test_a_slow_consumer_holds_the_input_to_the_buffer(clock, ordered, options, buffer):
    if "limiter" in options:
        options = {"limiter": Limiter(options["limiter"])}
    items, ahead = Counted(itertools.count()), []
    async with stream_concurrent(Probe(), items, ordered=ordered, **options) as results:
        for consumed in range(1, 20):
            await anext(results)
            await anyio.sleep(100)
            ahead.append(items.read - consumed)
    assert set(ahead) == {buffer}


async def test_a_slow_first_item_does_not_idle_the_other_slots(clock):
    probe = Probe(lambda item: 1 if item else 100)
    async with stream_concurrent(probe, range(50), concurrency=4) as results:
        assert await collect(results, []) == list(range(50))
    assert probe.times[:17] == [0] + [n // 3 for n in range(15)] + [100]


async def test_leaving_early_cancels_the_rest(clock):
    limit, probe, before = Limiter(5), Probe(lambda item: item + 1), task_count()
    async with stream_concurrent(probe, range(200), limiter=limit) as results:
        async for _ in results:
            break
    assert (probe.running, now(), task_count()) == (0, 1, before)
    assert len(probe.starts) <= 6
    assert idle(limit)
    with pytest.raises(RuntimeError, match="inside its 'async with'"):
        await anext(results)


@pytest.mark.parametrize(("ordered", "expected"), [(True, [1]), (False, [1, 2])])
async def test_a_failure_spares_the_body_and_follows_what_had_finished(clock, ordered, expected):
    probe, seen = Probe(lambda n: n, fail={3}), []
    async with stream_concurrent(probe, [1, 9, 2, 3], ordered=ordered) as results:
        await anyio.sleep(5)
        assert probe.cancelled == [9]
        with pytest.raises(ValueError, match="index 3"):
            await collect(results, seen)
        assert await collect(results, seen) == expected


async def test_an_undelivered_failure_is_raised_when_the_block_ends(clock):
    with pytest.raises(ValueError):
        async with stream_concurrent(boom, [1]):
            await settle()


async def test_the_bodys_error_leaves_bare_with_the_jobs_in_its_notes(clock):
    with pytest.raises(KeyError) as caught:
        async with stream_concurrent(boom, ["first"]):
            await settle()
            raise KeyError
    assert "ValueError: first" in notes(caught.value)
    with pytest.raises(ValueError) as caught:
        async with stream_concurrent(boom, [1]) as results:
            await anext(results)
    assert "another error" not in notes(caught.value)


@pytest.mark.parametrize("stream", [stream_concurrent, stream_settled])
async def test_cancel_scope_spares_the_body_and_keeps_what_follows_the_gap(clock, stream):
    seen = []
    with pytest.raises(Aborted) as caught:
        scope = anyio.move_on_after(5)
        async with stream(Probe(lambda n: n), [1, 9, 2], cancel_scope=scope) as results:
            await anyio.sleep(7)
            await collect(results, seen)
    assert (len(seen), caught.value.finished, now()) == (1, {2: Value(2)}, 7)


async def test_a_cancelled_scope_aborts_the_iterator_before_any_input_is_read(clock):
    scope, items = anyio.CancelScope(), Counted("abc")
    scope.cancel()
    async with stream_concurrent(echo, items, cancel_scope=scope) as results:
        with pytest.raises(Aborted):
            await anext(results)
    assert items.read == 0


async def test_a_deadline_on_one_step_loses_no_result(clock):
    async with stream_concurrent(Probe(5), "ab") as results:
        with anyio.move_on_after(1):
            await anext(results)
        assert await anext(results) == "a"
        await settle()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(results)
        assert await collect(results, []) == ["b"]


async def test_a_slow_input_does_not_hold_back_results(clock):
    async def items():
        yield 1
        await anyio.sleep_forever()

    async with stream_concurrent(Probe(), items()) as results:
        assert (await anext(results), now()) == (1, 1)


async def test_several_consumers_share_the_results(clock):
    seen = []
    async with stream_concurrent(Probe(), range(30), concurrency=4) as results:
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(collect, results, seen)
    assert seen == list(range(30))


async def test_an_empty_stream_is_a_checkpoint(clock):
    with checkpoints():
        async with stream_concurrent(echo, []) as results:
            with checkpoints():
                assert await collect(results, []) == []


async def test_a_stream_must_be_entered_and_only_once(clock):
    stream = stream_concurrent(echo, [])
    with pytest.raises(TypeError, match="async with"):
        aiter(stream)
    async with stream:
        pass
    with pytest.raises(RuntimeError, match="only once"):
        await stream.__aenter__()


async def test_a_jobs_stop_async_iteration_is_not_taken_for_the_end(clock):
    async def job(_):
        raise StopAsyncIteration

    async with stream_concurrent(job, [1]) as results:
        with pytest.raises(RuntimeError, match="StopAsyncIteration"):
            await collect(results, [])


async def test_closing_a_generator_around_a_stream_loses_no_failure(clock):
    async def results(fail):
        async with stream_concurrent(Probe(lambda n: n, fail=fail), [1, 2, 9]) as stream:
            async for each in stream:
                yield each

    for fail in ({2}, ()):
        await anext(generator := results(fail))
        await anyio.sleep(2)
        with pytest.raises(ValueError) if fail else contextlib.nullcontext():
            await generator.aclose()


async def test_an_endless_buffer_lets_the_jobs_run_ahead(clock):
    probe = Probe()
    async with stream_concurrent(probe, range(500), buffer=math.inf) as results:
        await anyio.sleep(99)
        assert len(probe.starts) == 500
        assert await collect(results, []) == list(range(500))


async def test_a_settleds_value_and_error_can_be_read_again_and_again(clock):
    async with stream_settled(Probe(fail=["bad"]), ["good", "bad"]) as results:
        good, bad = [each async for each in results]
    assert (good.value, good.value, good.error, good.outcome.unwrap()) == (
        "good",
        "good",
        None,
        "good",
    )
    frames = []
    for _ in range(3):
        with pytest.raises(ValueError) as caught:
            _ = bad.value
        assert caught.value is bad.error
        frames.append([entry.name for entry in caught.traceback])
    assert frames[0] == frames[2] and frames[0][-1] == "__call__"
