import asyncio
import dataclasses
import itertools
import time
from datetime import timedelta
from email.utils import formatdate

import anyio
import pytest
from helpers import Counted, Probe, background, boom, echo, idle
from loops import now
from outcome import Value

import runpool
from runpool import (
    Aborted,
    JobCancelled,
    Limiter,
    Queue,
    Rate,
    Rejected,
    Retry,
    RetryAfter,
    current_job,
    for_each,
    map_concurrent,
    map_settled,
    stream_concurrent,
)


async def by_map(fn, limit, **options):
    return (await map_concurrent(fn, [0], limiter=limit, **options))[0]


async def by_stream(fn, limit, **options):
    async with stream_concurrent(fn, [0], limiter=limit, **options) as results:
        return await anext(results)


async def by_run(fn, limit, **options):
    return await limit.run(fn, 0, **options)


async def by_wrapper(fn, limit, **options):
    return await limit(**options)(fn)(0)


async def by_queue(fn, limit, **options):
    async with Queue(limiter=limit, fail_fast=True) as queue:
        return await queue.add(fn, 0, **options)


WAYS = pytest.mark.parametrize("way", [by_map, by_stream, by_run, by_wrapper, by_queue])


def fails_once(probe, error=ValueError):
    async def job(item):
        await probe(item)
        if current_job().attempt == 1:
            raise error
        return item

    return job


@WAYS
async def test_delays_double_up_to_the_most_and_the_last_error_is_raised(clock, way):
    starts, limit = [], Limiter()

    async def job(_):
        starts.append((current_job().attempt, now()))
        raise ValueError(len(starts))

    with pytest.raises(ValueError, match="5") as caught:
        await way(job, limit, retry=Retry(5, backoff=1, max_backoff=5, jitter=False))
    assert starts == [(1, 0), (2, 1), (3, 3), (4, 7), (5, 12)]
    assert caught.value.__context__ is None
    assert "runpool: this was attempt 5" in caught.value.__notes__
    assert (limit.statistics().failed, idle(limit)) == (1, True)


@WAYS
async def test_a_timeout_counts_from_each_attempts_start(clock, way):
    limit, probe = Limiter(), Probe(100)
    limit.pause(50)
    with pytest.raises(TimeoutError, match=r"2\.5 s"):
        await way(probe, limit, timeout=2.5, retry=Retry(2, backoff=1, jitter=False))
    assert (probe.times, probe.cancelled, now()) == ([50, 53.5], [0, 0], 56)


@WAYS
async def test_an_attempt_that_returns_past_its_timeout_has_succeeded(clock, way):
    async def job(_):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(5)
        return "done"

    assert await way(job, Limiter(), timeout=timedelta(seconds=1)) == "done"


async def test_a_timeout_harms_only_its_own_item(clock):
    results = await map_settled(Probe(lambda n: n), [5, 1, 1], concurrency=1, timeout=2)
    assert (type(results[0].error), results[1:]) == (TimeoutError, [Value(1)] * 2)


@WAYS
@pytest.mark.parametrize("moment", [0.5, 5])
async def test_cancellation_is_never_shown_to_the_predicate(clock, way, moment):
    seen, limit = [], Limiter(1)
    retry = Retry(9, on=lambda error: not seen.append(type(error)), backoff=100)
    with anyio.move_on_after(moment) as scope:
        await way(Probe(fail={0}), limit, retry=retry)
    assert (scope.cancelled_caught, now(), idle(limit)) == (True, moment, True)
    assert seen == ([ValueError] if moment > 1 else [])


@WAYS
async def test_an_error_raised_while_being_cancelled_is_not_retried_or_lost(clock, way):
    async def job(_):
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError

    with pytest.raises(OSError), anyio.move_on_after(1):
        await way(job, Limiter(), retry=Retry())


@WAYS
async def test_an_error_that_races_a_cancellation_is_cancelled_as_it_backs_off(clock, way):
    async def job(_):
        scope.cancel()
        raise OSError

    limit = Limiter()
    with anyio.CancelScope() as scope:
        await way(job, limit, retry=Retry(backoff=0))
    assert (scope.cancelled_caught, idle(limit), limit.statistics().cancelled) == (True, True, 1)


async def test_a_retry_never_swallows_a_task_cancel(asyncio_clock):
    async def job():
        try:
            await anyio.sleep(5)
        except asyncio.CancelledError:
            raise OSError from None

    with pytest.raises(OSError):
        async with asyncio.timeout(1):
            await Limiter().run(job, retry=Retry())
    assert now() == 1


@WAYS
async def test_a_job_that_fails_in_an_asyncio_task_group_is_retried(asyncio_clock, way):
    async def job(_):
        async with asyncio.TaskGroup() as group:
            group.create_task(probe())

    probe = Probe(fail={None})
    with pytest.raises(ExceptionGroup):
        await way(job, Limiter(), retry=Retry())
    assert len(probe.starts) == 3


@pytest.mark.parametrize("way", [by_map, by_run])
async def test_a_frozen_exception_arrives_as_itself(clock, way):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    async def job(_):
        raise Frozen(1)

    with pytest.raises(Frozen):
        await way(job, limit := Limiter(1), retry=Retry())
    assert idle(limit)


async def test_a_retryable_error_raised_while_a_failure_stops_the_batch_is_noted(clock):
    async def job(item):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(item)
        raise KeyError if item == 1 else OSError("late")

    with pytest.raises(KeyError, match="OSError: late"):
        await for_each(job, [1, 2], retry=Retry(on=OSError))


async def test_a_map_reads_on_while_the_jobs_of_one_key_back_off(clock):
    async def job(item):
        await (fails_once(probe) if item == "a" else probe)(item)

    probe, limit = Probe(0), Limiter(per_key_rate=Rate(4, per=1000))
    retry = Retry(backoff=1, jitter=False)
    await for_each(job, "aaaab", limiter=limit, concurrency=1, key=str, retry=retry)
    assert ("b", 0) in probe.starts


@pytest.mark.parametrize(
    ("on", "error", "attempts"),
    [
        (Exception, KeyError(), 3),
        (LookupError, KeyError(), 3),
        ((OSError, KeyError), KeyError(), 3),
        ([OSError], KeyError(), 1),
        (lambda error: error.args == (1,), KeyError(1), 3),
        (lambda error: error.args == (1,), KeyError(2), 1),
        (OSError, RetryAfter(1), 9),  # with the probes
        (OSError, RetryAfter(3600), 3),
        (Exception, RetryAfter(3601), 1),
        (BaseException, JobCancelled(), 1),
        (BaseException, Aborted(), 1),
    ],
)
async def test_what_is_retried(clock, on, error, attempts):
    calls = []

    async def job(_):
        calls.append(1)
        raise error

    (result,) = await map_settled(job, [0], retry=Retry(on=on))
    assert (len(calls), result.error) == (attempts, error)


async def test_backoff_may_be_a_function(clock):
    probe = Probe(0, fail={7})
    retry = Retry(backoff=lambda attempt, error: 10 * attempt * error.args[0])
    await map_settled(probe, [7], retry=retry)
    assert probe.times == [0, 70, 210]


@pytest.mark.parametrize("options", [{"on": lambda _: 1 / 0}, {"backoff": lambda *_: -1}])
async def test_a_fault_in_the_retry_policy_is_the_jobs_failure(clock, options):
    async def job(_):
        raise KeyError

    (result,) = await map_settled(job, [0], retry=Retry(**options))
    assert isinstance(result.error, ZeroDivisionError | ValueError)
    assert isinstance(result.error.__context__, KeyError)


async def test_jitter_spreads_delays_over_their_upper_half(clock):
    probe = Probe(0)
    await for_each(fails_once(probe), range(100), concurrency=100, retry=Retry(backoff=10))
    assert 5 <= probe.times[100] < 7 < 8 < probe.times[-1] <= 10


async def test_every_attempt_pays_the_rate(clock):
    probe = Probe(0)

    async def job(item):
        return await (fails_once(probe)(item) if item % 2 else probe(item))

    assert await map_concurrent(
        job, range(6), limiter=Limiter(rate=Rate(1)), retry=Retry()
    ) == list(range(6))
    assert probe.times == list(range(9))


async def test_a_job_gives_up_its_slot_while_it_backs_off(clock):
    probe = Probe()

    async def job(item):
        return await (fails_once(probe)(item) if item == "a" else probe(item))

    await for_each(job, "ab", concurrency=1, retry=Retry(backoff=10, jitter=False))
    assert probe.starts == [("a", 0), ("b", 1), ("a", 11)]


async def test_the_item_after_a_retried_one_begins_at_its_first_attempt(clock):
    attempts = []

    async def job(item):
        attempts.append((item, current_job().attempt))
        await anyio.sleep(1)
        assert len(attempts) > 1

    await for_each(job, range(4), concurrency=1, retry=Retry(backoff=0))
    assert attempts == [(0, 1), (0, 2), (1, 1), (2, 1), (3, 1)]


async def test_a_map_stops_reading_while_many_back_off(clock):
    items = Counted(itertools.count())
    with anyio.move_on_after(10):
        await for_each(boom, items, concurrency=1, retry=Retry(backoff=100))
    assert items.read == 4


async def test_a_retry_that_can_no_longer_fit_fails(clock):
    limit = Limiter(2)

    async def job():
        limit.concurrency = 1
        raise KeyError

    with pytest.raises(ValueError, match="never fit") as caught:
        await limit.run(job, weight=2, retry=Retry())
    assert isinstance(caught.value.__context__, KeyError)


async def test_many_retry_afters_make_one_pause_and_the_rate_holds_after_it(clock):
    probe = Probe()
    limit = Limiter(rate=Rate(20, per=2))
    await for_each(fails_once(probe, RetryAfter(5)), range(20), limiter=limit, retry=Retry())
    await limit.run(probe)
    assert probe.times == [0] * 20 + [6] * 20 + [8]


async def test_retry_after_pauses_a_map_that_has_no_limiter(clock):
    probe = Probe()
    await map_settled(fails_once(probe, RetryAfter("5")), range(2), concurrency=1)
    assert probe.times == [0, 6]


async def test_retry_after_in_a_block_pauses_or_above_an_hour_refuses(clock):
    async def refused(seconds):
        with pytest.raises(RetryAfter):
            async with limit:
                raise RetryAfter(seconds)

    limit = Limiter()
    await refused(3600)
    await limit.run(echo)
    await refused(3601)
    with pytest.raises(Rejected, match="asked to wait 3601 s"):
        await limit.run(echo)
    assert now() == 3600


async def test_resume_ends_the_wait_of_a_job_that_was_told_to_retry_after(clock):
    limit, probe = Limiter(), Probe(0)
    async with background() as tasks:
        await tasks.start(0, limit.run, fails_once(probe, RetryAfter(60)), 0, retry=Retry())
        await anyio.sleep(1)
        limit.resume()
    assert probe.times == [0, 1]


async def test_a_keyed_wrappers_pause_does_not_spread_to_the_map_around_it(clock):
    probe, calls = Probe(0), []

    @Limiter()(key=str)
    async def fetch(host):
        await probe(host)
        calls.append(host)
        if calls == ["a"]:
            raise RetryAfter(5)

    await for_each(fetch, "ab", concurrency=1, retry=Retry())
    assert probe.starts == [("a", 0), ("b", 0), ("a", 5)]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (2.5, 2.5),
        (0, 0),
        (" 120\r\n", 120),
        ("1.5", 1.5),
        (b"7", 7),
        (timedelta(minutes=1), 60),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0),
        (None, 1),
        ("", 1),
        ("soon", 1),
        ("nan", 1),
        (-3, 1),
        ("Wed, 21 Oct 99999999999999 07:28:00 GMT", 1),
    ],
)
def test_reading_retry_after(value, seconds):
    assert RetryAfter(value).seconds == seconds


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="Windows has no tzset")
@pytest.mark.parametrize("form", ["imf", "rfc850", "asctime"])
def test_every_form_of_http_date_is_read_as_gmt(form, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    later = time.time() + 100
    text = {
        "imf": formatdate(later, usegmt=True),
        "rfc850": time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(later)),
        "asctime": time.asctime(time.gmtime(later)),
    }[form]
    try:
        assert 90 < RetryAfter(text).seconds <= 100
    finally:
        monkeypatch.undo()
        time.tzset()


async def test_a_retry_after_shorter_than_the_backoff_is_all_that_is_waited(clock):
    probe = Probe(0)
    await for_each(fails_once(probe, RetryAfter(0.25)), [0], retry=Retry(backoff=9))
    assert probe.times == [0, 0.25]


def grouped(*errors):
    return ExceptionGroup("outer", [ExceptionGroup("inner", errors[:1]), *errors[1:]])


@WAYS
async def test_a_failure_in_the_jobs_own_task_group_is_retried_as_itself(clock, way):
    async def refuse():
        raise ConnectionError

    async def job(_):
        if current_job().attempt == 1:
            async with anyio.create_task_group() as group:
                group.start_soon(refuse)
        return current_job().attempt

    assert await way(job, Limiter(), retry=Retry(on=ConnectionError)) == 2


@pytest.mark.parametrize(
    ("errors", "on", "again_after"),
    [
        ([ConnectionError(), KeyError()], (OSError, KeyError), 2),
        ([ConnectionError(), KeyError()], OSError, None),
        ([OSError(), OSError()], lambda error: isinstance(error, OSError), 2),
        ([OSError(), KeyError()], lambda error: isinstance(error, OSError), None),
        ([KeyError()], ExceptionGroup, 2),
        ([KeyError()], lambda error: isinstance(error, ExceptionGroup), 2),
        ([JobCancelled()], Exception, None),
        ([OSError(), Aborted()], Exception, None),
        ([RetryAfter(1)], OSError, 1),
        ([RetryAfter(7), RetryAfter(1)], OSError, 7),
        ([RetryAfter(7), OSError()], OSError, 7),
        ([RetryAfter(1), OSError()], OSError, 2),
        ([RetryAfter(1), KeyError()], OSError, None),
        ([RetryAfter(1), RetryAfter(3601)], Exception, None),
    ],
)
async def test_a_group_is_retried_if_all_its_errors_would_be(clock, errors, on, again_after):
    probe = Probe(0)
    retry = Retry(on=on, backoff=2, jitter=False)
    await map_settled(fails_once(probe, grouped(*errors)), [0], retry=retry)
    assert probe.times == ([0] if again_after is None else [0, again_after])


@pytest.mark.parametrize(("other", "pause"), [(RetryAfter, 7), (KeyError, 0)])
async def test_a_group_of_nothing_but_retry_afters_pauses_for_the_longest(clock, other, pause):
    limit = Limiter()
    with pytest.raises(ExceptionGroup):
        async with limit:
            raise grouped(RetryAfter(1), other(7))
    await limit.run(echo)
    assert now() == pause


async def test_a_map_leaves_a_grouped_retry_after_to_the_limiter_that_obeyed_it(clock):
    inner, probe = Limiter(), Probe(0)

    async def job(item):
        await probe(item)
        if item == 0:
            async with inner:
                raise grouped(RetryAfter(5))

    await map_settled(job, [0, 1], concurrency=1)
    assert probe.times == [0, 0]
    assert inner.statistics().paused


async def test_a_retry_that_is_granted_as_its_map_stops_gives_its_slot_back(clock):
    async def job(_):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)
        raise OSError

    limit = Limiter(1)
    with anyio.move_on_after(1):
        await runpool.for_each(job, [0], limiter=limit, retry=Retry(backoff=0))
    assert (limit.active_count, limit.pending_count) == (0, 0)


async def test_a_job_that_its_retrys_predicate_cancels_is_not_retried(clock):
    probe = Probe(fail={None})
    async with runpool.Queue(on_error=lambda *_: None) as queue:
        job = queue.add(probe, retry=Retry(on=lambda _: job.cancel()))
    assert len(probe.starts) == 1
