import asyncio
import contextvars
import functools
import gc
import inspect
import itertools
import math
import traceback
import weakref

import anyio
import pandas
import pytest
import trio
from helpers import Counted, Probe, background, boom, checkpoints, echo, idle, notes
from loops import now, on_trio, settle, stall, task_count
from outcome import Error, Value

import runpool
from runpool import (
    Aborted,
    JobCancelled,
    Limiter,
    current_job,
    for_each,
    map_concurrent,
    map_settled,
)
from runpool._admission.scheduler import Scheduler

MAPS = pytest.mark.parametrize("call", [map_concurrent, map_settled, for_each])
var = contextvars.ContextVar("var", default="unset")


async def count_up(n, delay=0):
    for item in range(n):
        if delay:
            await anyio.sleep(delay)
        yield item


async def test_results_keep_input_order_and_a_free_slot_is_filled_at_once(clock):
    probe = Probe(lambda item: item)
    assert await map_concurrent(probe, [5, 1, 2, 3, 4], concurrency=2) == [5, 1, 2, 3, 4]
    assert probe.starts == [(5, 0), (1, 0), (2, 1), (3, 3), (4, 5)]


@pytest.mark.parametrize(
    ("options", "peak"),
    [
        ({}, 32),
        ({"concurrency": 7}, 7),
        ({"concurrency": 7.0}, 7),
        ({"concurrency": math.inf}, 300),
        ({"limiter": 50}, 50),
        ({"limiter": math.inf}, 32),
        ({"limiter": 50, "concurrency": 3}, 3),
        ({"limiter": 3, "concurrency": 50}, 3),
    ],
)
async def test_how_many_run_at_once(clock, options, peak):
    if "limiter" in options:
        options = options | {"limiter": Limiter(options["limiter"])}
    probe = Probe()
    assert await map_concurrent(probe, range(300), **options) == list(range(300))
    assert (probe.peak, now()) == (peak, math.ceil(300 / peak))
    assert probe.items == list(range(300))


async def test_any_callable_that_returns_an_awaitable_and_any_iterable(clock):
    class Awaitable:
        def __init__(self, item):
            self.item = item

        def __await__(self):
            return echo(self.item).__await__()

    class Indexed:
        def __getitem__(self, index):
            return [0, 1, 2][index]

    for fn in (lambda item: echo(item), functools.partial(echo), Awaitable):
        for items in ([0, 1, 2], iter(range(3)), dict.fromkeys(range(3)), Indexed(), count_up(3)):
            assert await map_concurrent(fn, items) == [0, 1, 2]


async def test_results_that_look_like_nothing_or_like_errors_are_kept(clock):
    results = [None, ValueError(), Error(KeyError()), StopIteration(), ()]
    assert await map_concurrent(echo, results) == results
    assert [each.value for each in await map_settled(echo, results)] == results


async def test_settled_has_an_outcome_for_each_item(clock):
    results = await map_settled(Probe(fail={1, 3}), range(5), concurrency=2)
    assert [type(each) for each in results] == [Value, Error, Value, Error, Value]
    assert (results[3].error.args, results[4].unwrap()) == ((3,), 4)


async def test_a_failure_stops_new_jobs_and_waits_for_clean_up(clock):
    started, cleaned = [], []

    async def job(item):
        started.append(item)
        if item == 2:
            await anyio.sleep(1)
            raise KeyError("secret")
        try:
            await anyio.sleep(10)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(3)
            cleaned.append(item)

    with pytest.raises(KeyError) as caught:
        await map_concurrent(job, range(100), concurrency=5)
    assert (started, sorted(cleaned), now()) == ([0, 1, 2, 3, 4], [0, 1, 3, 4], 4)
    assert notes(caught.value) == "runpool: raised by the item at index 2"


async def test_of_two_failures_in_one_tick_the_second_goes_in_the_notes(clock):
    raised = []

    async def job(item):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(1)
        raised.append(ValueError(f"number {item}"))
        raise raised[-1]

    with pytest.raises(ValueError) as caught:
        await for_each(job, range(2))
    assert caught.value is raised[0]
    assert f"ValueError: {raised[1]}" in notes(caught.value)
    assert "in job" in notes(caught.value)


async def test_many_like_errors_are_all_noted_but_not_all_with_tracebacks(clock):
    async def job(item):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(item + 1)
        raise (KeyError if item == 9 else ValueError)(item)

    with pytest.raises(ValueError) as caught:
        await for_each(job, range(10))
    assert all(f"Error: {item}" in notes(caught.value) for item in range(1, 10))
    assert notes(caught.value).count("Traceback") == 4


async def test_one_error_raised_by_many_jobs_is_noted_once(clock):
    error = ValueError()

    async def job(item):
        try:
            await anyio.sleep(item)
        finally:
            raise error

    with pytest.raises(ValueError):
        await for_each(job, range(3))
    assert len(error.__notes__) == 1


async def test_a_jobs_own_group_and_context_stay_intact(clock):
    group = ExceptionGroup("mine", [ValueError()])

    async def job(_):
        try:
            raise KeyError
        except KeyError:
            raise group  # noqa: B904

    with pytest.raises(ExceptionGroup) as caught:
        await map_concurrent(job, [0])
    assert caught.value is group
    assert isinstance(group.__context__, KeyError)


async def test_a_traceback_shows_the_users_frames_and_few_of_ours(clock):
    for call in (lambda: map_concurrent(boom, [1], timeout=5), lambda: Limiter(1)(boom)(1)):
        with pytest.raises(ValueError) as caught:
            await call()
        frames = traceback.extract_tb(caught.value.__traceback__)
        assert frames[-1].name == "boom"
        assert len(frames) <= 5


@MAPS
async def test_an_outer_deadline_cancels_and_is_no_outcome(clock, call):
    probe, seen = Probe(lambda item: item + 1), []
    with anyio.move_on_after(1.5) as scope:
        await call(probe, range(10), concurrency=2, on_settled=seen.append)
    assert scope.cancelled_caught
    assert (probe.running, sorted(probe.cancelled)) == (0, [1, 2])
    assert [each.outcome for each in seen] == [Value(0)]


@MAPS
async def test_asyncio_timeout_works(asyncio_clock, call):
    probe = Probe()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(2.5):
            await call(probe, itertools.count(), concurrency=2)
    assert (len(probe.starts), probe.running, asyncio.current_task().cancelling()) == (6, 0, 0)


async def test_a_job_with_its_own_task_group_is_cancelled_like_any_other(clock):
    async def job(_):
        async with trio.open_nursery() if on_trio() else anyio.create_task_group() as inner:
            inner.start_soon(anyio.sleep_forever)

    seen = []
    with anyio.move_on_after(1) as scope:
        await map_settled(job, range(3), on_settled=seen.append)
    assert (scope.cancelled_caught, seen) == (True, [])


async def test_an_error_in_clean_up_outranks_the_cancellation(clock):
    async def job(_):
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError

    with pytest.raises(OSError), anyio.move_on_after(1):
        await map_concurrent(job, [0])


async def test_a_stray_cancellation_is_that_items_failure(asyncio_clock):
    future = asyncio.get_running_loop().create_future()
    future.cancel()

    async def job(item):
        if item == 1:
            await future
        if item == 2:
            asyncio.current_task().cancel()
        await anyio.sleep(1)
        return item, asyncio.current_task().cancelling()

    results = await map_settled(job, range(6), concurrency=2)
    assert [type(each.error) for each in results[1:3]] == [JobCancelled] * 2
    assert isinstance(results[1].error.__cause__, asyncio.CancelledError)
    assert [each.value for each in results if isinstance(each, Value)] == [
        (item, 0) for item in (0, 3, 4, 5)
    ]
    with pytest.raises(JobCancelled):
        await map_concurrent(job, range(4), concurrency=2)
    with pytest.raises(JobCancelled):
        await Limiter(1).run(job, 1)


async def test_a_worker_survives_being_cancelled_between_jobs(asyncio_clock):
    async def job(item):
        asyncio.get_running_loop().call_later(0.5, asyncio.current_task().cancel)
        return item

    assert await map_concurrent(job, count_up(3, delay=1), concurrency=1) == [0, 1, 2]
    before = task_count()
    async with runpool.stream_concurrent(job, count_up(9, delay=1)) as results:
        assert len({task_count() - before async for each in results if each < 8}) == 1


@MAPS
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("grouped", [False, True])
async def test_exit_requests_arrive_bare(clock, call, kind, grouped):
    probe, seen = Probe(10), []

    async def job(item):
        if item == 2:
            raise BaseExceptionGroup("", [kind()]) if grouped else kind
        await probe(item)

    with pytest.raises(kind):
        await call(job, range(9), concurrency=3, on_settled=seen.append, retry=runpool.Retry())
    assert (probe.running, seen, now()) == (0, [], 0)


@pytest.mark.parametrize("native", [False, True])
async def test_cancel_scope_aborts_and_keeps_what_finished(clock, native):
    scope = trio.move_on_after(2.5) if native and on_trio() else anyio.move_on_after(2.5)
    probe = Probe(lambda item: 9 if item == 0 else 1, fail={2})
    with pytest.raises(Aborted, match="2 outcome") as caught:
        await map_settled(probe, range(9), concurrency=2, cancel_scope=scope)
    finished = caught.value.finished
    assert (list(finished), finished[1], finished[2].error.args) == ([1, 2], Value(1), (2,))
    assert (probe.running, now()) == (0, 2.5)


async def test_for_each_aborts_with_nothing_kept_and_clean_up_errors_in_the_notes(clock):
    async def job(item):
        try:
            await anyio.sleep(item)
        finally:
            if item == 5:
                raise OSError("in clean-up")

    with pytest.raises(Aborted) as caught:
        await for_each(job, [1, 5], cancel_scope=anyio.move_on_after(2))
    assert caught.value.finished == {}
    assert "OSError: in clean-up" in notes(caught.value)


async def test_a_failure_before_the_scope_fires_is_raised_as_itself(clock):
    async def job(item):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(item)
        assert item != 1

    with pytest.raises(AssertionError):
        await for_each(job, [1, 5], cancel_scope=anyio.move_on_after(2))


@MAPS
async def test_a_cancelled_scope_aborts_before_any_input_is_read(clock, call):
    scope, items = anyio.CancelScope(), Counted(range(3))
    scope.cancel()
    with pytest.raises(Aborted):
        await call(echo, items, cancel_scope=scope)
    assert items.read == 0


async def test_a_scope_that_does_not_fire_changes_nothing(clock):
    assert await map_concurrent(Probe(), [1], cancel_scope=anyio.move_on_after(5)) == [1]


async def test_a_job_that_returns_past_its_cancellation_has_succeeded(clock):
    async def job(item):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(5)
        return item

    seen = []
    with pytest.raises(Aborted) as caught:
        await map_concurrent(
            job, "abc", concurrency=1, cancel_scope=anyio.move_on_after(1), on_settled=seen.append
        )
    assert caught.value.finished == {0: Value("a")}
    assert seen == [(0, "a", Value("a"))]


@pytest.mark.parametrize("who", ["job", "input", "on_settled"])
async def test_no_job_starts_after_a_cancellation_from_within(clock, who):
    started, scope = [], anyio.CancelScope()

    def maybe_cancel(caller, item):
        if caller == who and item == 3:
            scope.cancel()
        return item

    async def job(item):
        started.append(item)
        await anyio.sleep(1)
        maybe_cancel("job", item)

    on_settled = (lambda each: maybe_cancel(who, each.item)) if who == "on_settled" else None
    items = (maybe_cancel("input", item) for item in range(9))
    with scope:
        await for_each(job, items, concurrency=1, on_settled=on_settled)
    assert started == ([0, 1, 2] if who == "input" else [0, 1, 2, 3])


async def test_on_settled_sees_finishing_order_in_the_callers_context(clock):
    seen = []
    var.set("caller")

    def record(each):
        seen.append((each.index, each.item, each.outcome.unwrap(), var.get()))

    results = await map_settled(Probe(lambda item: item), [3, 1], on_settled=record)
    assert seen == [(1, 1, 1, "caller"), (0, 3, 3, "caller")]
    assert [each.unwrap() for each in results] == [3, 1]


async def test_on_settled_sees_the_failure_and_its_own_error_fails_the_call(clock):
    seen = []
    with pytest.raises(ValueError):
        await map_concurrent(boom, [0], on_settled=seen.append)
    assert isinstance(seen[0].outcome, Error)
    probe = Probe()
    with pytest.raises(ZeroDivisionError):
        await map_settled(probe, range(9), concurrency=1, on_settled=lambda _: 1 / 0)
    assert probe.items == [0]


@MAPS
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_error_of_the_input_is_the_calls(clock, call, is_async):
    def items():
        yield from range(3)
        raise OSError

    async def async_items():
        for item in items():
            yield item

    probe = Probe(lambda item: item + 1)
    with pytest.raises(OSError):
        await call(probe, async_items() if is_async else items(), concurrency=2)
    assert (probe.running, now()) == (0, 2)


async def test_a_stray_cancellation_in_the_input_is_an_error(asyncio_clock):
    async def items():
        yield 1
        raise asyncio.CancelledError

    with pytest.raises(JobCancelled):
        await map_settled(echo, items())


async def test_input_is_read_only_as_slots_come_free(clock):
    items = Counted(itertools.count())
    with anyio.move_on_after(2.5):
        await for_each(Probe(), items, concurrency=4)
    await anyio.sleep(10)
    assert items.read == 12


async def test_an_uncapped_map_behind_a_limiter_reads_a_bounded_way_ahead(clock):
    items = Counted(itertools.count())
    with anyio.move_on_after(0.5):
        await for_each(Probe(), items, concurrency=math.inf, limiter=Limiter(2))
    assert items.read == 130


async def test_an_async_generator_is_read_and_closed_by_one_task(clock):
    tasks, closed = set(), []

    async def items():
        try:
            with anyio.CancelScope():
                for item in itertools.count():
                    tasks.add(anyio.get_current_task().id)
                    yield item
        finally:
            await anyio.sleep(1)
            closed.append(anyio.get_current_task().id)

    with pytest.raises(ValueError):
        await for_each(Probe(fail={5}), items(), concurrency=2)
    assert list(tasks) == closed


async def test_an_error_in_closing_the_input_is_not_lost(clock):
    async def items():
        try:
            yield 0
            yield 1
        finally:
            raise OSError("in closing")

    with pytest.raises(ValueError) as caught:
        await for_each(boom, items(), concurrency=1)
    assert "in closing" in notes(caught.value)


async def test_a_slow_input_holds_back_neither_jobs_nor_failures(clock):
    seen = []
    await for_each(Probe(), count_up(2, delay=10), on_settled=lambda _: seen.append(now()))
    assert seen == [11, 21]
    with pytest.raises(ValueError):
        await for_each(Probe(fail={0}), count_up(2, delay=10))
    assert now() == 32


async def test_each_job_has_a_fresh_copy_of_the_callers_context(clock):
    async def job(item):
        before = var.get()
        token = var.set(item)
        await anyio.sleep(1)
        after = var.get()
        if item % 2:
            var.reset(token)
        return before, after

    def items():
        token = var.set("input")
        yield from range(6)
        var.reset(token)

    var.set("caller")
    assert await map_concurrent(job, items(), concurrency=2) == [("caller", n) for n in range(6)]
    assert await map_concurrent(lambda n: echo(var.set(n).old_value), range(2)) == ["caller"] * 2
    assert await Limiter(1).run(job, 0) == ("caller", 0)
    assert var.get() == "caller"


async def test_current_job_keeps_its_index_in_wrappers_and_in_tasks_that_outlive_it(clock):
    later = []

    @Limiter(5)
    async def wrapped():
        return current_job().index

    async def afterwards():
        await anyio.sleep(100)
        later.append(current_job().index)

    async def job(_):
        me = current_job()
        group.start_soon(afterwards)
        await anyio.sleep(1)
        return me, await wrapped()

    async with anyio.create_task_group() as group:
        results = await map_concurrent(job, "abc", concurrency=1)
    assert [(me.index, me.attempt, inner) for me, inner in results] == [(n, 1, n) for n in range(3)]
    assert sorted(later) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="outside a job"):
        current_job()


@pytest.mark.parametrize(("items", "concurrency", "most"), [(10, 10**6, 10), (2000, 5, 5)])
async def test_tasks_follow_the_work_in_flight(clock, items, concurrency, most):
    async def job(_):
        await anyio.sleep(1)
        return task_count(), anyio.get_current_task().name

    before = task_count()
    counts = await map_concurrent(job, range(items), concurrency=concurrency)
    assert max(count for count, _ in counts) - before == most
    assert task_count() == before


async def test_workers_are_reused_under_a_rate_and_few_stay_idle(clock):
    async def job(_):
        return task_count()

    before = task_count()
    counts = await map_concurrent(job, range(50), limiter=Limiter(rate=runpool.Rate(1)))
    assert max(counts) - before <= 3

    async def burst(item):
        await anyio.sleep(1 if item else 5)
        return task_count()

    async def with_more_to_come():
        for item in range(500):
            yield item
        await anyio.sleep(9)

    assert (await map_concurrent(burst, range(500), concurrency=500))[0] - before == 1
    assert (await map_concurrent(burst, with_more_to_come(), concurrency=500))[0] - before == 130


@MAPS
async def test_every_call_is_a_checkpoint(clock, call):
    for items in ([], [1]):
        with checkpoints():
            await call(echo, items)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await call(boom, items)
        assert scope.cancelled_caught


@pytest.mark.parametrize(
    ("fn", "options"),
    [(echo, {"concurrency": 1}), (boom, {"concurrency": 1}), (echo, {"key": lambda item: 1 / 0})],
)
@pytest.mark.parametrize("source", [range, count_up])
async def test_jobs_that_never_await_do_not_starve_other_tasks(clock, fn, options, source):
    seen, progress = [], []

    async def neighbour():
        while len(seen) < 1000:
            progress.append(len(seen))
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        group.start_soon(neighbour)
        await map_settled(fn, source(1000), on_settled=seen.append, **options)
    assert max(b - a for a, b in itertools.pairwise([0, *progress, 1000])) <= 300


async def test_jobs_that_never_await_do_not_outrun_a_deadline(clock):
    async def job(_):
        stall(1)

    with anyio.move_on_after(4.5) as scope:
        await for_each(job, itertools.count())
    assert (scope.cancelled_caught, now()) == (True, 5)


async def test_maps_on_one_limiter_take_turns(clock):
    limit, probe = Limiter(1), Probe()
    async with background() as tasks:
        await tasks.start("a", for_each, probe, "aaa", limiter=limit)
        await tasks.start("b", for_each, probe, "bbb", limiter=limit)
        await tasks.start("c", limit.run, probe, "c")
    assert "".join(probe.items) == "abcabab"
    assert idle(limit)
    assert limit.statistics().succeeded == 7


async def test_a_map_follows_its_limiters_cap(clock):
    limit, probe = Limiter(1), Probe()
    async with background() as tasks:
        await tasks.start("map", for_each, probe, range(9), limiter=limit)
        await anyio.sleep(1.5)
        limit.concurrency = 3
        await settle()
        limit.concurrency = 2
    assert probe.times == [0, 1, 1.5, 1.5, 2.5, 2.5, 3.5, 3.5, 4.5]
    assert limit.statistics().succeeded == 9


async def test_a_data_frame_is_refused_since_it_would_give_its_column_names(clock):
    frame = pandas.DataFrame({"url": ["a", "b"]})
    with pytest.raises(TypeError, match="itertuples"):
        await map_concurrent(echo, frame)
    assert await map_concurrent(echo, frame["url"]) == ["a", "b"]


@pytest.mark.parametrize("aborted", [False, True])
async def test_the_error_counts_the_items_that_a_channel_has_lost(clock, aborted):
    send, receive = anyio.create_memory_object_stream(math.inf)
    with send, receive:
        for item in range(300):
            send.send_nowait(item)
        options = {"limiter": Limiter(per_key=1), "key": "busy"}
        options["cancel_scope"] = anyio.move_on_after(2.5 if aborted else 99)
        with pytest.raises(Aborted if aborted else ValueError) as caught:
            await for_each(Probe(fail={3}), receive, **options)
    assert f"{298 if aborted else 296} item(s) had been read" in notes(caught.value)


async def test_a_jobs_thread_keeps_its_context_in_calls_back_to_the_loop(two_backends):
    async def read():
        await anyio.lowlevel.checkpoint()
        return var.get()

    def work():
        var.set("thread")
        return anyio.from_thread.run(read), anyio.from_thread.run_sync(var.get)

    async def job(_):
        var.set("job")
        return await anyio.to_thread.run_sync(work), var.get()

    assert await map_concurrent(job, [0]) == [(("thread", "thread"), "job")]
    assert await Limiter().run(job, 0) == (("thread", "thread"), "job")


async def test_a_debugger_can_see_where_a_job_waits(clock):
    async def hanging(_):
        tasks.append(trio.lowlevel.current_task() if on_trio() else asyncio.current_task())
        await anyio.sleep(9)

    tasks = []
    async with background() as others:
        await others.start("map", for_each, hanging, [0])
        await others.start("run", Limiter().run, hanging, 0)
        for task in tasks:
            if on_trio():
                frames = [frame for frame, _ in task.iter_await_frames()]
            else:  # as asyncio.print_call_graph() does, from Python 3.14
                frames, link = [], task.get_coro()
                while hasattr(link, "cr_await"):
                    frames.append(link.cr_frame)
                    link = link.cr_await
            assert "hanging" in [frame.f_code.co_name for frame in frames if frame]


@pytest.mark.parametrize("options", [{}, {"timeout": 9, "on_settled": lambda _: None}])
async def test_a_map_with_only_a_cap_submits_a_job_for_each_slot_and_not_each_item(
    clock, options, monkeypatch
):
    submitted, submit = [], Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda *args: submitted.append(submit(*args)))
    assert await map_concurrent(Probe(), range(99), concurrency=3, **options) == list(range(99))
    assert len(submitted) == 3


@pytest.mark.parametrize("run", [map_concurrent, map_settled, runpool.sync.map_concurrent])
async def test_items_and_results_are_freed_without_the_collector(two_backends, run):
    class Large: ...

    async def job(item):
        await anyio.lowlevel.checkpoint()
        made.append(weakref.ref(result := Large()))
        return result

    items = [Large() for _ in range(50)]
    made = [weakref.ref(each) for each in items]
    gc.disable()
    try:
        if inspect.isawaitable(results := run(job, items, concurrency=4)):
            await results
        del items, results
        await anyio.sleep(0.01)
        assert sum(each() is not None for each in made) == 0
    finally:
        gc.enable()


async def test_an_async_input_is_freed_without_the_collector(two_backends):
    async def generate():
        for item in range(50):
            yield item

    async def job(item):
        await anyio.lowlevel.checkpoint()
        return item

    kept = weakref.ref(items := generate())
    gc.disable()
    try:
        assert await map_concurrent(job, items, concurrency=4) == list(range(50))
        del items
        await anyio.sleep(0.01)
        assert kept() is None
    finally:
        gc.enable()
