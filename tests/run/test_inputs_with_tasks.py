"""An input that runs tasks of its own. On trio, their cancellation may leave it in a group."""

import asyncio

import anyio
import pytest

from runpool import Aborted, Stop, map_concurrent, map_settled, stream_concurrent


async def wait_in_a_task(seconds):
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.sleep(seconds))
    else:
        import trio

        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, seconds)


async def pages_from_tasks():
    yield 0
    await wait_in_a_task(50)
    yield 1


async def pages_from_a_map():
    yield 0
    await map_concurrent(anyio.sleep, [50, 50], concurrency=2)
    yield 1


PAGES = pytest.mark.parametrize("pages", [pages_from_tasks, pages_from_a_map])


async def slow(item):
    await anyio.sleep(1)
    return item


async def fails(_):
    await anyio.sleep(1)
    raise ValueError("the job's")


@PAGES
async def test_a_jobs_error_comes_out_alone(clock, pages):
    with pytest.raises(ValueError, match="the job's") as caught:
        await map_concurrent(fails, pages(), concurrency=2)
    assert "another error" not in str(getattr(caught.value, "__notes__", ""))


@PAGES
async def test_a_stream_can_be_left(clock, pages):
    async with stream_concurrent(slow, pages(), concurrency=2) as results:
        assert await anext(results) == 0


@PAGES
async def test_too_many_failures_abort(clock, pages):
    with pytest.raises(Aborted):
        await map_settled(fails, pages(), concurrency=2, max_failures=1)


@PAGES
async def test_a_stop_keeps_what_was_running(clock, pages):
    async def job(item):
        await anyio.sleep(1)
        stop.request()
        return await slow(item)

    stop = Stop()
    with pytest.raises(Aborted) as caught:
        await map_settled(job, pages(), concurrency=2, stop=stop)
    assert caught.value.finished[0].unwrap() == 0


@pytest.mark.trio
@pytest.mark.needs_trio
async def test_an_error_in_its_clean_up_comes_out_without_the_cancellation(autojump_clock):
    import trio

    async def fails_to_clean_up():
        try:
            await trio.sleep(50)
        finally:
            raise OSError("the input's")

    async def pages():
        yield 0
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails_to_clean_up)
            await trio.sleep(50)

    with pytest.RaisesGroup(OSError):
        async with stream_concurrent(slow, pages(), concurrency=2) as results:
            await anext(results)
