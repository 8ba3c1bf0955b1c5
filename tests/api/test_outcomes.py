"""`Outcomes`, and what a batch says when it is going wrong."""

import inspect
import logging
import pickle
import typing

import anyio
import pytest
from batch_calls import status
from helpers import boom
from loops import now
from outcome import Value

import runpool
from runpool import Adaptive, Breaker, Limiter, Outcomes, Retry, map_settled, stream_settled, sync


async def job(item):
    if item % 10 == 7:
        raise status(400)
    if item == 3:
        raise KeyError("colour")
    return item


async def test_outcomes_are_a_list_that_can_be_read_many_times(clock):
    outcomes = await map_settled(job, range(9))
    assert isinstance(outcomes, Outcomes) and isinstance(outcomes, list)
    assert outcomes[:2] == [Value(0), Value(1)] and outcomes[0].unwrap() == 0
    with pytest.raises(KeyError):
        outcomes[3].unwrap()
    for _ in range(2):
        assert outcomes.values() == [0, 1, 2, None, 4, 5, 6, None, 8]
        assert outcomes.values(default=-1)[3] == -1
        assert list(outcomes.errors()) == [3, 7]
        with pytest.raises(ExceptionGroup, match="2 of 9") as caught:
            outcomes.raise_errors()
        assert list(caught.value.exceptions) == list(outcomes.errors().values())


def test_blocking_outcomes_with_no_failure():
    outcomes = pickle.loads(pickle.dumps(sync.map_settled(abs, [-1, 2])))
    assert (outcomes.values(), outcomes.errors(), outcomes.raise_errors()) == ([1, 2], {}, None)
    assert outcomes.summary() == "2 of 2 succeeded."


async def test_a_summary_groups_by_class_and_status(clock):
    assert (await map_settled(job, range(1000))).summary().splitlines() == [
        "899 of 1,000 succeeded.",
        "100 x HTTPStatusError 400 (first at 7)",
        "1 x KeyError (first at 3): 'colour'",
    ]


async def test_a_summary_is_short_and_masked(clock):
    async def fail(item):
        raise type(f"Kind{item}", (Exception,), {})("https://me:hunter2@a.example/ " + "x" * 9999)

    text = (await map_settled(fail, range(50))).summary()
    assert len(text) < 2000 and "hunter2" not in text and "45 more, of 45 other" in text


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize("concurrency", [4, Adaptive()])
async def test_twenty_failures_in_a_row_draw_one_warning(clock, caplog, concurrency):
    await map_settled(boom, range(19), concurrency=concurrency)
    await map_settled(job, range(1000), concurrency=concurrency)
    assert warnings(caplog) == []
    async with stream_settled(boom, range(300), concurrency=concurrency) as results:
        assert len([each async for each in results]) == 300
    [text] = warnings(caplog)
    assert "20 items in a row" in text and "ValueError" in text and "max_failures" in text
    assert ("on=" in text) == (concurrency != 4)


async def test_it_says_so_if_an_on_has_left_out_the_servers_trouble(clock, caplog):
    async def down(item):
        raise status(503)

    await map_settled(down, range(30), concurrency=Adaptive(on=KeyError))
    [text] = warnings(caplog)
    assert "on=, which replaces" in text


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_an_outage_explains_failures_in_a_row(clock, caplog, is_wrapped):
    async def down(item):
        raise status(503)

    limit = Limiter(4, breaker=Breaker())
    await map_settled(
        limit(down) if is_wrapped else down, range(99), limiter=[limit, None][is_wrapped]
    )
    assert not [each for each in warnings(caplog) if "in a row" in each]


@pytest.mark.parametrize(("usual", "warned_after"), [(1, 60), (20, 200)])
async def test_a_frozen_server_draws_one_warning(clock, caplog, usual, warned_after):
    async def call(item):
        await anyio.sleep(usual if item < 2 else 10_000)

    with anyio.move_on_after(usual + warned_after - 1):
        await map_settled(call, range(4), limiter=Limiter(2, breaker=Breaker()))
    assert warnings(caplog) == []
    await map_settled(call, range(4), limiter=Limiter(2, breaker=Breaker()))
    [text] = warnings(caplog)
    assert f"for {warned_after} s" in text and "timeout" in text
    assert "index 2" in text or "index 3" in text


async def test_slow_jobs_under_a_plain_cap_draw_none(clock, caplog):
    await map_settled(anyio.sleep, [1000], concurrency=2)
    assert warnings(caplog) == []


async def test_a_hold_that_goes_on_past_its_time_says_so_once(clock, caplog):
    async def call(item):
        if now() < 140:
            raise status(503)

    async def items():
        for item in range(9):  # each adds to the wait
            yield item
            await anyio.sleep(15)

    async with runpool.Queue(
        limiter=Limiter(breaker=Breaker(failures=20, give_up=600)), retry=Retry()
    ) as queue:
        async for item in items():
            queue.add(call, item)
    assert [each.split()[0] for each in warnings(caplog)] == ["waiting", "still"]


async def test_the_summary_and_each_failed_attempt_are_logged(clock, caplog, capsys):
    caplog.set_level(logging.DEBUG, "runpool")
    outcomes = await map_settled(job, range(5), retry=Retry(2), progress=True)
    assert [(each.levelname, each.getMessage()) for each in caplog.records] == [
        ("DEBUG", "attempt 1 of the job at index 3 failed with KeyError ('colour')"),
        ("DEBUG", "attempt 2 of the job at index 3 failed with KeyError ('colour')"),
        ("INFO", outcomes.summary()),
    ]
    assert capsys.readouterr().err.endswith(outcomes.summary() + "\n")


@pytest.mark.parametrize("module", [runpool, sync])
def test_every_public_function_has_hints_that_can_be_read(module):
    for value in map(vars(module).get, module.__all__):
        members = vars(value).items() if inspect.isclass(value) else [("it", value)]
        for name, each in members:
            if inspect.isfunction(each) and (name == "__init__" or name[0] != "_"):
                assert "return" in typing.get_type_hints(each), each
