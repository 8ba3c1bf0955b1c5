"""One exception object that reaches runpool many times."""

import pickle
import traceback
from functools import partial

import anyio
import pytest
from helpers import boom, notes

from runpool import Limiter, Queue, Retry, for_each, in_thread, map_settled


def depth(error):
    return len(traceback.extract_tb(error.__traceback__))


@pytest.mark.parametrize("wrapped", [False, True])
async def test_many_jobs_of_a_group_await_one_failed_job(clock, wrapped):
    async def depend(wrap):
        try:
            await failed
        except ValueError as error:
            if wrap:
                raise KeyError("no input") from error
            raise

    async with Queue(1) as queue:
        failed = queue.add(boom, "the cause")
        group = queue.group().add_all(partial(depend, wrapped and n > 0) for n in range(22))
        await queue.join()
        with pytest.raises(ValueError, match="the cause") as caught:
            await group
    assert notes(caught.value).count("another error") == (21 if wrapped else 0)


async def test_notes_do_not_multiply_along_a_chain_of_groups(clock):
    async def depend(before):
        try:
            await before
        except Exception as error:
            raise KeyError("no input") from error

    async with Queue() as queue:
        stage = queue.group().add_all([boom])
        for _ in range(10):
            await queue.join()
            stage = queue.group().add_all([partial(depend, stage)] * 4)
        await queue.join()
        with pytest.raises(KeyError) as caught:
            await stage
    assert len(notes(caught.value)) < 100_000


@pytest.mark.parametrize("how", ["raised", "raised afresh", "kept from before", "awaited"])
async def test_one_error_in_many_calls_describes_the_latest(clock, how):
    def origin():
        raise error

    async def job(bad):
        if bad and how == "awaited":
            await failed
        if bad:
            raise error.with_traceback(None) if how == "raised afresh" else error

    error, depths = ValueError(), []
    error.add_note("the user's own")
    if how == "kept from before":
        with pytest.raises(ValueError):
            origin()
    async with Queue() as queue:
        if how == "awaited":
            failed = queue.add(origin)
        for call in range(100):
            items, retry = [False] * call + [True], Retry(2 + call % 2)
            with pytest.raises(ValueError):
                await for_each(job, items, retry=retry)
            depths.append(depth(error))
    assert error.__notes__ == [
        "the user's own",
        "runpool: this was attempt 3",
        "runpool: raised by the item at index 99",
    ]
    assert depths[-1] == depths[0]
    if how in ("kept from before", "awaited"):
        assert traceback.extract_tb(error.__traceback__)[-1].name == "origin"


async def test_one_error_from_every_job_of_a_settled_map_does_not_grow(clock):
    async def job(_):
        raise error

    error = ValueError()
    with pytest.raises(ValueError, match="at index 0"):
        await for_each(job, [0])
    await map_settled(job, range(1000))
    assert (notes(error), depth(error)) == ("", 1)


async def test_one_error_from_an_options_function_in_many_calls(clock):
    def priority(_):
        raise error

    error = ValueError()
    for _ in range(20):
        with pytest.raises(ValueError):
            await for_each(boom, [0], priority=priority)
    assert notes(error) == "runpool: raised by the item at index 0"


async def test_one_error_from_many_threads_does_not_grow(two_backends):
    def job():
        raise error

    async def calls_it():
        await in_thread(job)()

    error, depths = ValueError(), set()
    for _ in range(20):
        with pytest.raises(ValueError):
            await Limiter().run(calls_it)
        depths.add(depth(error))
    assert len(depths) == 1


async def test_one_error_from_the_body_of_many_blocks_does_not_gather_notes(clock):
    error = KeyError()
    for call in range(20):
        with pytest.raises(KeyError):
            async with Queue() as queue:
                queue.add(boom, f"call {call}")
                await queue.join()
                raise error
    assert (len(error.__notes__), "call 19" in notes(error)) == (1, True)


async def test_nested_calls_keep_a_note_and_the_frames_of_each_level(clock):
    async def walk(level):
        if level == 0:
            raise ValueError
        if level is not None:
            await for_each(walk, [None] * level + [level - 1])

    with pytest.raises(ValueError) as caught:
        await walk(4)
    expected = [f"runpool: raised by the item at index {n}" for n in (1, 2, 3, 4)]
    assert caught.value.__notes__ == pickle.loads(pickle.dumps(caught.value)).__notes__ == expected
    assert [entry.name for entry in caught.traceback].count("walk") == 5


async def test_a_job_that_passes_an_inner_failure_on_keeps_its_notes_and_origin(clock):
    async def job(_):
        (result,) = await map_settled(boom, [0], retry=Retry(2))
        await anyio.sleep(1)
        result.unwrap()

    with pytest.raises(ValueError, match="attempt 2") as caught:
        await for_each(job, [0])
    assert caught.traceback[-1].name == "boom"
