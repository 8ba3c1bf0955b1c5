"""However a job is cancelled, its library cleans up as well as it does under the control."""

import asyncio
import signal
import subprocess
import sys
from contextlib import nullcontext

import batches
import pytest
from batches import ENTRIES, TIMEOUT, WAYS, eventually, when
from libraries import (
    JOBS,
    LIBRARIES,
    SLOW_INSERT,
    Databases,
    Psycopg,
    RedisLock,
    with_its_own_client,
)
from redis_servers import wait_for


def starting(clock, condition):
    """Stop the clock. The function returned waits for the condition, and starts it again."""
    clock.stop()

    async def in_place():
        reached = await asyncio.to_thread(eventually, condition)
        clock.start()
        assert reached, "the jobs did not get to where they hang"

    return in_place


def nonzero(counts):
    return {what: count for what, count in counts.items() if count}


async def cancel_jobs(library, witness, clock, way, entry, own_clients):
    """Cancel `JOBS` hanging jobs, and count what is wrong afterwards."""
    run = with_its_own_client(library) if own_clients else library.job
    cancelled = []

    async def job(item):
        try:
            await run(item)
        except asyncio.CancelledError:
            cancelled.append(item)
            raise

    async with nullcontext() if own_clients else library.open():
        await way(entry, job, range(JOBS), starting(clock, lambda: witness.hanging() == JOBS))
        left = {"jobs that had not ended as cancelled": JOBS - len(cancelled)}
        left |= await asyncio.to_thread(witness.left_behind)
        if not own_clients:
            left["lost connections"] = await library.lost_connections()
    return nonzero(left)


@pytest.fixture(scope="module")
def control_results():
    """Many cases have the same control, which need run only once."""
    return {}


@pytest.mark.turns("entry")
@pytest.mark.parametrize(
    ("way", "entry"), [(way, entry) for way, (_, entries, _) in WAYS.items() for entry in entries]
)
@pytest.mark.parametrize("name", LIBRARIES)
def test_cancelled_jobs_leave_nothing(name, way, entry, new_witness, loop_clock, control_results):
    library, server = LIBRARIES[name]
    runpools_way, _, controls_way = WAYS[way]
    own_clients = entry == "sync"

    def left_by(way, entry):
        with new_witness(server) as witness:
            client = library(witness.address)
            return asyncio.run(cancel_jobs(client, witness, loop_clock, way, entry, own_clients))

    if (case := (name, controls_way, own_clients)) not in control_results:
        control_results[case] = left_by(controls_way, "control")
    assert left_by(runpools_way, entry) == control_results[case] == {}


@pytest.mark.turns("entry")
@pytest.mark.parametrize("entry", ["control", "map", "stream", "queue", "sync"])
@pytest.mark.parametrize("name", ["psycopg", "redis"])
def test_ctrl_c_leaves_nothing(name, entry, new_witness):
    script = batches.__file__.replace("batches.py", "interrupted_library.py")
    with new_witness(LIBRARIES[name][1]) as witness:
        command = [sys.executable, script, name, witness.address, entry]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as child:
            try:
                wait_for(lambda: witness.hanging() == JOBS or child.poll() is not None)
                child.send_signal(signal.SIGINT)
                printed = child.communicate(timeout=30)
            finally:
                child.kill()
        assert (nonzero(witness.left_behind()), printed) == ({}, ("KeyboardInterrupt()\n", ""))


# Damage that adds up over a long batch. These share one client, which rules out `runpool.sync`.
with_a_shared_client = pytest.mark.parametrize("entry", [e for e in ENTRIES if e != "sync"])


@pytest.mark.turns("entry")
@with_a_shared_client
def test_hung_transactions_cost_the_healthy_ones_nothing(entry, postgres, loop_clock):
    """400 transactions of `databases` on ten connections, of which 16 hang and time out."""
    library = Databases(postgres.address, size=10)
    committed = []

    def hangs(item):
        return item % 25 == 0

    async def job(item):
        async with library.database.transaction():
            await library.database.execute(f"INSERT INTO written VALUES ({item})")
            if hangs(item):
                await library.database.execute(SLOW_INSERT)
        committed.append(item)

    async def hundred(first):
        committed.clear()
        only_hung_left = starting(
            loop_clock, lambda: len(committed) == 96 and postgres.hanging() == 4
        )
        async with when(only_hung_left):
            return await ENTRIES[entry](job, range(first, first + 100), 10, TIMEOUT)

    async def main():
        async with library.open():
            for first in range(0, 400, 100):
                results = await hundred(first)
                expected = [TimeoutError if hangs(item) else type(None) for item in range(100)]
                assert [type(each) for each in results] == expected
                assert await library.lost_connections() == 0

    asyncio.run(main())
    assert postgres.rows() == [item for item in range(400) if not hangs(item)]


@pytest.mark.turns("entry")
@with_a_shared_client
def test_queries_that_timed_out_write_no_rows(entry, postgres, loop_clock):
    """psycopg in autocommit, where only cancelling the query on the server stops its write."""
    library = Psycopg(postgres.address, size=4)

    async def four_timeouts():
        before = postgres.hanging()
        in_place = starting(loop_clock, lambda: postgres.hanging() == before + 4)
        await batches.by_timeout(entry, library.job, range(4), in_place)

    async def main():
        async with library.open():
            for _ in range(10):
                await four_timeouts()
            return await asyncio.to_thread(postgres.left_behind)

    assert asyncio.run(main()) == {"running queries": 0, "open transactions": 0, "rows": 0}


@pytest.mark.turns("entry")
@with_a_shared_client
def test_locks_are_released_after_a_timeout_in_a_command(entry, new_witness, loop_clock):
    async def main(witness):
        library = RedisLock(witness.address, size=20)
        async with library.open():
            in_place = starting(
                loop_clock, lambda: witness.hanging() == len(witness.client.keys("lock-*")) == 20
            )
            await batches.by_timeout(entry, library.job, range(20), in_place)
            return await asyncio.to_thread(witness.left_behind)

    with new_witness("redis") as witness:
        assert asyncio.run(main(witness)) == {"blocked commands": 0, "locks": 0}
