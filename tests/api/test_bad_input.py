import math
import pickle
import types
from decimal import Decimal
from fractions import Fraction
from functools import partial

import anyio
import pytest
from helpers import Counted, Probe, echo, idle
from loops import now
from outcome import Value

import runpool
from runpool import (
    Bucket,
    Limiter,
    Queue,
    Rate,
    Retry,
    for_each,
    map_concurrent,
    map_settled,
    stream_concurrent,
    stream_settled,
)

NAN, INF = math.nan, math.inf
BAD = (TypeError, ValueError)


async def streamed(fn, items, *, stream=stream_concurrent, **options):
    async with stream(fn, items, **options) as results:
        return [each async for each in results]


CALLS = pytest.mark.parametrize(
    "call",
    [map_concurrent, map_settled, for_each, streamed, partial(streamed, stream=stream_settled)],
)


@pytest.mark.parametrize("value", [0, -1, 2.5, NAN, -INF, True, "3"])
async def test_concurrency(clock, value):
    async def assign(target):
        target.concurrency = value

    limit = Limiter(2)
    for attempt in (
        lambda: Limiter(value),
        lambda: Queue(value),
        lambda: assign(limit),
        lambda: assign(Queue()),
        lambda: map_concurrent(echo, [], concurrency=value),
        lambda: streamed(echo, [], concurrency=value),
    ):
        with pytest.raises(BAD, match="concurrency must be a whole number from 1") as caught:
            await attempt()
        assert repr(value) in str(caught.value)
    assert limit.concurrency == 2


def test_numbers_in_other_spellings():
    assert [Limiter(n).concurrency for n in (3.0, Decimal(3), Fraction(6, 2))] == [3] * 3
    assert Rate(Decimal(5), per=Fraction(1, 2)) == Rate(5.0, 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[(partial(Rate, 1, per=per), "per must be") for per in (0, -1, NAN, INF, "1s")],
        *[(partial(Rate, limit), "limit must be") for limit in (0, 0.5, 2.5, NAN, INF, True)],
        *[(partial(Rate, limit, unit="t"), "limit must be") for limit in (0, -1, NAN, INF)],
        *[(partial(Bucket, 1, every=every), "every must be") for every in (0, NAN, INF)],
        *[(partial(Rate, limit, smooth=True), "limit must be") for limit in (0, -0.5, NAN, INF)],
        (partial(Rate, 0.5), "smooth=True"),
        (partial(Rate, 1, unit=5), "unit must be"),
        (partial(Rate, 1, smooth="no"), "smooth must be"),
        (partial(Bucket, 0), "capacity must be"),
        (partial(Bucket, 1, refill=0), "refill must be"),
        (partial(Limiter, Rate(1)), "a Rate goes in a Limiter's rate="),
        (partial(Queue, Limiter()), "a Limiter goes in limiter="),
        (partial(Limiter, rate=10), r"rate must be a Rate.*Rate\(100"),
        (partial(Limiter, rate="10/s"), "rate must be a Rate"),
        (partial(Limiter, per_key_rate=[Rate(1), 2]), "per_key_rate must be"),
        (partial(Limiter, per_key=0), "per_key must be"),
        (partial(Limiter().pause, -1), "seconds must be"),
        (partial(Limiter().refill, 1), "exactly one Bucket"),
        (partial(Limiter(rate=Bucket(1)).refill, -1), "amount must be"),
        (partial(Limiter().subscribe, echo), "plain function"),
        (partial(Limiter().slot, wait=0), "wait must be"),
        (partial(Limiter(), 5), "fn must be"),
        (partial(Retry, 0), "attempts must be"),
        (partial(Retry, on=ValueError()), "on must be"),
        (partial(Retry, on=int), "on must be"),
        (partial(Retry, on=echo), "plain function"),
        (partial(Retry, backoff=-1), "backoff must be"),
        (partial(Queue, overflow="drop"), "'raise' or 'evict'"),
        (partial(Queue, max_pending=0), "max_pending must be"),
        (partial(Queue, on_error=echo), "plain function"),
        (partial(Queue, timeout=0), "timeout must be"),
        (partial(Queue().group, step=2), "go together"),
        (partial(Queue().group, step=0, on_step=print), "step must be"),
        (partial(Queue().clear, -1), "n must be"),
        (partial(stream_concurrent, echo, [], buffer=0), "buffer must be"),
        (partial(stream_concurrent, echo, [], ordered=None), "ordered must be"),
    ],
)
def test_constructors_and_methods(make, message):
    with pytest.raises(BAD, match=message):
        make()


@CALLS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limiter": 5}, "goes in concurrency="),
        ({"cancel_scope": 5}, "move_on_after"),
        ({"on_settled": echo}, "on_settled must be a plain function"),
        ({"on_settled": []}, "on_settled must be a function"),
        ({"progress": 1}, "progress must be"),
        ({"retry": 3}, r"Retry\(attempts=3\)"),
        *[({"timeout": value}, "timeout must be") for value in (0, -1, NAN, "1")],
        *[({"priority": value}, "priority must be") for value in (NAN, "high", None, False)],
        *[({"weight": value}, "weight must be") for value in (0, 1.5, INF, True)],
        *[({"cost": {"t": value}}, r"cost\['t'\] must be") for value in (-1, NAN, INF, "1")],
        ({"cost": 5}, "cost must map"),
        ({"key": []}, "key must be hashable"),
        ({"key": echo}, "key must be a plain function"),
    ],
)
async def test_options_are_refused_before_any_input_is_read(asyncio_clock, call, options, message):
    items = Counted([1])
    with pytest.raises(BAD, match=message):
        await call(echo, items, **options)
    assert items.read == 0


@CALLS
async def test_fn_and_items(clock, call):
    for fn, items, message in [
        ([1, 2], echo, "swapped"),
        (echo(1), [1], r"coroutine object: pass echo itself, not echo\(\.\.\.\)"),
        (None, [1], "fn must be an async function"),
        (echo, 5, "items must be an iterable"),
        (echo, async_generator, "call it first"),
        (str, [1], "in_thread"),
        (lambda item: [item], [1], "returned list"),
        (lambda item: async_generator(item), [1], "returned async_generator"),
    ]:
        with pytest.raises(TypeError, match=message):
            await call(fn, items, retry=Retry())
    assert now() == 0


async def test_a_plain_function_or_coroutine_given_to_a_limiter(clock):
    limit = Limiter(1)
    with pytest.raises(TypeError, match="in_thread"):
        await limit.run(str, 1)
    with pytest.raises(TypeError, match="coroutine object"):
        await limit.run(echo())
    assert idle(limit)


async def test_a_lambda_that_hides_an_async_callback(clock):
    with pytest.raises(TypeError, match="on_settled must be a plain function"):
        await for_each(echo, [1], on_settled=lambda each: echo(each))


@CALLS
async def test_a_scope_that_is_entered_or_has_served(clock, call):
    with anyio.CancelScope() as entered, pytest.raises(ValueError, match="fresh scope"):
        await call(echo, [1], cancel_scope=entered)
    await call(echo, [1], cancel_scope=(used := anyio.CancelScope()))
    with pytest.raises(ValueError, match="fresh scope"):
        await call(echo, [1], cancel_scope=used)


async def test_a_function_that_the_same_limiter_already_wraps(clock):
    limit = Limiter(1)

    class Client:
        get = limit(echo)

    async with Queue(limiter=limit) as queue:
        for fn in (limit(echo), partial(limit(echo)), Limiter()(limit(echo)), Client().get):
            for attempt in (
                partial(for_each, items=[], limiter=limit),
                limit.run,
                limit,
                queue.add,
            ):
                with pytest.raises(ValueError, match="already wrapped"):
                    await attempt(fn)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cost": lambda n: {"tokens": n or -1}}, r"cost\['tokens'\] must be"),
        ({"cost": lambda n: {"tokens": 1} if n else None}, "a rate counts 'tokens'"),
        ({"cost": lambda n: {"tokens": 1} if n else {"tokens": 1, "tokns": 1}}, "'tokns'"),
        ({"cost": lambda n: {"tokens": 1 / n}}, "division"),
        ({"weight": lambda n: 1 if n else 3}, "never fit"),
        ({"weight": lambda n: n}, "weight must be"),
        ({"priority": lambda n: 1 / n}, "division"),
        ({"key": lambda n: n or []}, "hashable"),
    ],
)
async def test_one_items_bad_option_is_its_own_failure_and_spends_nothing(clock, options, error):
    limit, probe = Limiter(2, rate=[Rate(2), Rate(2, unit="tokens")]), Probe()
    options = {"cost": {"tokens": 1}} | options
    first, bad, last = await map_settled(probe, [1, 0, 1], limiter=limit, retry=Retry(), **options)
    assert (first, last, probe.times) == (Value(1), Value(1), [0, 0])
    for attempt in (partial(echo, None), partial(limit.run, probe, 0, **options)):
        with pytest.raises((*BAD, ZeroDivisionError), match=error):
            await attempt() or bad.unwrap()
    assert idle(limit)


async def test_a_cost_without_a_limiter_or_a_correction_in_an_unknown_unit(clock):
    with pytest.raises(ValueError, match="no rate counts"):
        await for_each(echo, [1], cost={"tokens": 1})
    async with Limiter(rate=Rate(5, unit="tokens")).slot(cost={"tokens": 1}) as job:
        with pytest.raises(ValueError, match="no rate counts"):
            job.correct_cost(tokns=1)
        with pytest.raises(ValueError, match="tokens must be"):
            job.correct_cost(tokens=-1)


@pytest.mark.parametrize(
    "error",
    [
        runpool.Aborted({1: Value("x")}),
        runpool.JobCancelled("why"),
        runpool.Deadlock("text"),
        runpool.QueueFull("text"),
        runpool.QueueClosed("text"),
        runpool.RetryAfter("12"),
    ],
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, runpool.RunpoolError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def generator(item=None):
    yield item


async def async_generator(item=None):
    yield item


def spellings(fn):
    instance = type("Callable", (), {"__call__": fn, "method": fn})()
    return [fn, partial(fn), instance, instance.method, partial(instance)]


@pytest.mark.parametrize("fn", [*spellings(generator), *spellings(async_generator)])
async def test_a_generator_function_is_refused_at_once(clock, fn):
    limit, items = Limiter(), Counted([1])
    async with Queue() as queue:
        for attempt in (
            partial(map_settled, items=items),
            partial(stream_concurrent, items=items),
            partial(runpool.sync.map_settled, items=items),
            runpool.in_thread,
            runpool.in_process,
            limit,
            limit.run,
            limit.subscribe,
            queue.add,
            queue.put,
            lambda fn: queue.group().add_all([echo, fn]),
        ):
            with pytest.raises(TypeError, match="generator function"):
                await attempt(fn)
        assert (items.read, queue.jobs()) == (0, [])


async def test_a_generator_that_can_be_awaited_is_a_job_like_any_other(clock):
    @types.coroutine
    def job(item):
        return (yield from echo(item).__await__())

    assert await map_concurrent(job, [1]) == [1]
