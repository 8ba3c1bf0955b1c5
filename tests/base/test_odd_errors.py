"""A job's error arrives as itself through every entry point, however odd its class."""

import dataclasses
from contextlib import suppress

import anyio
import pytest
from helpers import idle, notes
from redis_helpers import connect

import runpool
from runpool import (
    Limiter,
    Queue,
    Retry,
    RetryAfter,
    for_each,
    in_thread,
    map_concurrent,
    map_settled,
    stream_concurrent,
    stream_settled,
)


def refuse(*_):
    raise AssertionError("this error's special method was called")


def odd(name, base=Exception, **members):
    return type(name, (base,), members)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 7


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots(Exception):
    code: int = 7


class Several(ExceptionGroup):
    def __new__(cls):
        return super().__new__(cls, "several", [KeyError(), ExceptionGroup("inner", [OSError()])])

    def __init__(self):
        pass


class FrozenSeveral(Several):
    __setattr__ = refuse

    def derive(self, _):
        return FrozenSeveral()


class FrozenRetryAfter(RetryAfter):
    def __init__(self):
        vars(self).update(vars(RetryAfter(0)))

    __setattr__ = refuse


def lone_group():
    return ExceptionGroup("the job's own", [KeyError()])


KINDS = [
    Frozen,
    FrozenSlots,
    Several,
    FrozenSeveral,
    FrozenRetryAfter,
    lone_group,
    StopAsyncIteration,
    odd("Slots", __slots__=()),
    odd("EqualToAll", __eq__=lambda *_: True, __hash__=lambda _: 0),
    odd("Incomparable", __eq__=refuse, __hash__=None),
    odd("Falsy", __bool__=lambda _: False),
    odd("Empty", __len__=lambda _: 0),
    odd("NoTruth", __bool__=refuse),
    odd("Unprintable", __str__=refuse, __repr__=refuse),
    odd("ReadOnly", __setattr__=refuse),
    odd("AnswersAnything", __getattr__=lambda *_: 5),
    odd("OwnWithTraceback", with_traceback=refuse),
    odd("TupleNotes", __init__=lambda self: setattr(self, "__notes__", ("mine",))),
    odd("TextNotes", __init__=lambda self: setattr(self, "__notes__", "mine")),
    odd("NoneNotes", __init__=lambda self: setattr(self, "__notes__", None)),
    odd("PropertyNotes", __notes__=property(lambda _: ["mine"])),
]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def error(request):
    return request.param()


def raising(error):
    async def job(_=None):
        raise error

    return job


async def raised_by(awaitable):
    try:
        await awaitable
    except Exception as caught:
        return caught


async def by_map(job):
    await map_concurrent(job, [0])


async def by_map_with_options(job):
    await for_each(job, [0], limiter=Limiter(1), timeout=9, retry=Retry(2), progress=True)


async def by_map_with_a_scope(job):
    await for_each(job, [0], cancel_scope=anyio.CancelScope())


async def by_nested_map(job):
    await for_each(lambda _: for_each(job, [0]), [0])


async def by_settled_map(job):
    raise (await map_settled(job, [0]))[0].error


async def by_stream(job):
    async with stream_concurrent(job, [0]) as results:
        try:
            await anext(results)
        except RuntimeError as wrapper:  # as itself, this one would pass for the end of the stream
            assert type(wrapper.__cause__) is StopAsyncIteration
            raise wrapper.__cause__ from None


async def by_stream_body(job):
    async with stream_concurrent(anyio.sleep, [9]):
        await job()


async def by_settled_stream(job):
    async with stream_settled(job, [0]) as results:
        settled = await anext(results)
    raise settled.outcome.error


async def by_queue(job):
    async with Queue() as queue:
        caught = await raised_by(queue.add(job))
    raise caught


async def by_queue_body(job):
    async with Queue() as queue:
        await queue.add(job)


async def by_fail_fast_queue(job):
    async with Queue(fail_fast=True) as queue:
        queue.add(job)
        await anyio.sleep(9)


async def by_on_error(job):
    seen = []
    async with Queue(on_error=lambda _, error: seen.append(error)) as queue:
        queue.add(job)
    raise seen[0]


async def by_unreceived(job):
    try:
        async with Queue() as queue:
            queue.group().add(job)
    except ExceptionGroup as group:
        (caught,) = group.exceptions
    raise caught


async def by_group(job):
    async with Queue() as queue:
        caught = await raised_by(queue.group().add_all([job, job]))
    raise caught


async def by_settled_group(job):
    async with Queue() as queue:
        (result,) = await queue.group().add_all([job]).settled()
    raise result.error


async def by_run(job):
    await Limiter(1).run(job, timeout=9, retry=Retry(2))


async def by_wrapper(job):
    await Limiter(1)(job)()


async def by_block(job):
    async with Limiter(1):
        await job()


async def by_slot(job):
    async with Limiter(1).slot():
        await job()


WAYS = [way for name, way in list(globals().items()) if name.startswith("by_")]


@pytest.mark.parametrize("way", WAYS)
async def test_it_arrives_as_itself(clock, way, error):
    arrived = await raised_by(way(raising(error))) is error
    assert arrived


@pytest.mark.parametrize("first", [True, False])
async def test_it_may_fail_together_with_another(clock, error, first):
    async def job(item):
        with suppress(anyio.get_cancelled_exc_class()):
            await anyio.sleep(item + 1)
        raise errors[item]

    errors = [error, ValueError()] if first else [ValueError(), error]
    caught = await raised_by(for_each(job, [0, 1]))
    arrived = caught is errors[0]
    assert arrived
    assert first or type(error).__name__ in notes(caught)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.__name__ in ("Falsy", "Frozen")])
async def test_it_is_logged_with_its_traceback(clock, kind, caplog):
    async with Queue() as queue:
        job = queue.add(raising(kind()))
        await queue.join()
        await raised_by(job)
    assert f"{kind.__name__}" in caplog.text and "in job" in caplog.text


async def test_it_arrives_from_a_thread(two_backends, error):
    def job(_):
        raise error

    arrived = await raised_by(for_each(in_thread(job), [0])) is error
    assert arrived


@pytest.mark.parametrize("plain", [False, True])
def test_it_arrives_from_a_sync_map(error, plain):
    def job(_):
        raise error

    arrived = False
    try:
        runpool.sync.map_concurrent(job if plain else raising(error), [0])
    except Exception as caught:
        arrived = caught is error
    assert arrived


async def test_it_leaves_the_block_of_a_redis_limiter(two_backends, redis):
    async def connected(error):
        async with connect(redis, concurrency=1) as limit:
            try:
                await limit.run(raising(error))
            finally:
                assert idle(limit)

    errors = [kind() for kind in KINDS]
    changed = [type(each) for each in errors if await raised_by(connected(each)) is not each]
    assert changed == []
