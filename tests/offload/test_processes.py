"""What can be sent to a process and comes back, and what counts against a timeout."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import anyio
import blocking
import process_jobs as jobs
import psutil
import pytest
from helpers import notes
from loops import OTHER_LOOP
from process_helpers import alive, eventually, windows_lacks

from runpool import (
    Limiter,
    Queue,
    RunpoolError,
    for_each,
    in_process,
    map_concurrent,
    map_settled,
    sync,
)
from runpool._base.loops import current_loop
from runpool._offload.processes import keeper, windows
from runpool._run.tasks.guard import Guard, new_guard


async def test_as_many_processes_as_were_asked_for(two_backends, tmp_path):
    count = (os.cpu_count() or 1) % 6 + 1
    meet = in_process(partial(blocking.meet, tmp_path))
    assert len(set(await map_concurrent(meet, [count] * count, concurrency=count))) == count
    assert await in_process(blocking.power)(2, exponent=5) == 32


async def test_a_process_is_killed_on_timeout(two_backends, tmp_path):
    meet = in_process(partial(blocking.meet, tmp_path))
    pid = await meet(1)
    with pytest.raises(TimeoutError):
        await for_each(meet, [99], timeout=0.3)
    assert not psutil.pid_exists(pid)


async def test_what_goes_wrong_in_a_process_is_explained(two_backends):
    plain, awkward = await map_settled(in_process(blocking.raises), ["x", "awkward"], concurrency=1)
    assert (type(plain.error), type(awkward.error)) == (KeyError, RunpoolError)
    assert "blocking.py" in notes(plain.error) and "in raises" in notes(plain.error)
    assert "Awkward: 1 and 2" in notes(awkward.error)
    with pytest.raises(TypeError, match="the result cannot be sent"):
        await in_process(blocking.returns_a_lambda)(0)
    with pytest.raises(TypeError, match="an argument cannot be sent"):
        await in_process(blocking.power)(threading.Lock())
    with pytest.raises(TypeError, match="an argument cannot be sent"):
        await in_process(blocking.power)([bytes(1 << 20), threading.Lock()])
    with pytest.raises(TypeError, match=r"the result cannot be sent.*not a number"):
        await in_process(jobs.unloadable)(0)
    with pytest.raises(SystemExit, match="4"):
        await in_process(sys.exit)(4)
    with pytest.raises(EOFError):
        await in_process(input)()


def test_what_can_never_be_sent_is_refused_at_once():
    def inner(_): ...

    for fn in (inner, partial(inner), partial(abs, threading.Lock()), jobs.Scaler(inner).scale):
        with pytest.raises(TypeError, match="the function cannot be sent"):
            in_process(fn)


async def test_decorators_partials_and_methods(two_backends):
    for fn, expected in [(jobs.decorated, 2), (jobs.stacked, 3)]:
        value, pid = await fn(1)
        assert value == expected and pid != os.getpid()
    scaler = jobs.Scaler(3)
    for fn in (scaler, scaler.scale, partial(jobs.Scaler.scale, scaler)):
        assert await in_process(fn)(2) == 6
    assert await scaler.remotely(2) == 6
    assert await in_process(str.upper)("a") == "A"


async def test_connections_go_both_ways_and_no_copy_stays_open(two_backends):
    for padding in (None, bytes(1 << 20)):
        ours, theirs = multiprocessing.Pipe()
        with ours:
            with theirs, await in_process(jobs.write_to)(theirs, padding) as returned:
                assert (ours.recv(), returned.recv()) == ("hello", "back")
            with pytest.raises((EOFError, BrokenPipeError)):
                assert ours.poll(20)
                ours.recv()


async def test_large_values_are_not_pickled_on_the_loop(real_clock, monkeypatch):
    threads = []
    monkeypatch.setattr(jobs.Gate, "hook", lambda: threads.append(threading.get_ident()))
    large = [os.urandom(5 << 20), "é" * 300_000, bytearray(300_000), list(range(50_000))]
    *back, _ = await in_process(jobs.echo)([*large, jobs.Gate()])
    assert back == large
    assert len(threads) == 2 and threading.get_ident() not in threads


def test_arrays_arrive_as_multiprocessing_would_deliver_them():
    numpy = pytest.importorskip("numpy")
    table = numpy.arange(90_000).reshape(300, 300)
    arrays = [table, table.T, table[::2], numpy.frombuffer(bytes(8)), numpy.array([None])]
    returned = sync.map_concurrent(in_process(jobs.echo), arrays, concurrency=1)
    for sent, back in zip(arrays, returned, strict=True):
        assert numpy.array_equal(sent, back)
        assert back.flags.writeable == pickle.loads(pickle.dumps(sent)).flags.writeable


def test_a_job_may_have_processes_of_its_own():
    assert sync.map_concurrent(in_process(jobs.own_pools), [1]) == [(1, 1)]
    assert sync.map_concurrent(in_process(jobs.nested), [2]) == [[2]]


async def test_a_worker_leaves_ctrl_c_to_the_program(two_backends):
    assert await in_process(signal.raise_signal)(signal.SIGINT) is None


@windows_lacks("SIGINT for one process")
def test_a_job_may_interrupt_its_child():
    assert sync.map_concurrent(in_process(jobs.interrupt_a_child), [0]) == [-signal.SIGINT]


async def test_a_crash_fails_its_own_job_and_says_how(two_backends):
    ways = [None, 7, None]
    first, exited, last = await map_settled(in_process(jobs.die), ways, concurrency=2)
    assert first.value == last.value == "well"
    assert type(exited.error) is anyio.BrokenWorkerProcess
    assert str(exited.error) == "the worker process exited with code 7"
    assert "__main__" not in notes(exited.error)


@windows_lacks("SIGKILL")
async def test_a_signal_that_kills_a_worker_is_named(two_backends):
    with pytest.raises(anyio.BrokenWorkerProcess, match=r"process was killed by SIGKILL$"):
        await in_process(jobs.die)(-signal.SIGKILL)


@pytest.mark.parametrize("dead_for", [0, 0.2])
async def test_a_worker_that_dies_idle_fails_nobody(two_backends, monkeypatch, dead_for):
    def report_late(lifeline, channel, exit_code):
        """On Windows, the call comes when the keeper has found none unread, but not said so."""

        def send_late(report):
            time.sleep(1)
            lifeline.sendall(report)

        keeper.report(SimpleNamespace(sendall=send_late), channel, exit_code)

    monkeypatch.setattr(windows, "report", report_late)
    worker = psutil.Process(await in_process(jobs.pid)())
    worker.kill()
    eventually(lambda: not alive([worker.pid]))
    await anyio.sleep(dead_for)
    assert await in_process(jobs.pid)() != worker.pid


# Windows completes the read that a suspended process had begun, so a small call counts as read.
@pytest.mark.parametrize("size", [50_000, pytest.param(0, marks=windows_lacks("SIGSTOP"))])
async def test_nor_does_one_that_dies_with_a_call_sent_but_unread(two_backends, size):
    worker = psutil.Process(await in_process(jobs.pid)())
    worker.suspend()
    threading.Timer(0.1, worker.kill).start()
    assert await in_process(jobs.pid)(bytes(size)) != worker.pid


def test_calls_share_a_process_across_loops_and_threads():
    async def calls():
        pids = {await in_process(jobs.pid)() for _ in range(3)}
        return pids | {await Limiter(1).run(in_process(jobs.pid), timeout=60) for _ in range(3)}

    pids = anyio.run(calls) | anyio.run(calls, backend=OTHER_LOOP)
    assert len(pids | set(sync.map_concurrent(in_process(jobs.pid), [0]))) == 1


def test_each_call_sees_the_programs_present_surroundings(tmp_path, monkeypatch):
    async def main():
        await in_process(jobs.look)()
        for change in changes:
            change()
            assert await in_process(jobs.look)() == jobs.look()

    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    changes = [
        partial(monkeypatch.chdir, tmp_path),
        partial(monkeypatch.setenv, "COLOUR", "red"),
        partial(monkeypatch.setattr, sys, "path", [*sys.path, str(tmp_path)]),
        partial(monkeypatch.setattr, sys, "argv", [sys.argv[0], "--fast"]),
    ]
    anyio.run(main)


def test_what_a_job_changes_does_not_reach_the_next_map(tmp_path):
    class Item(str):
        __reduce__ = lambda self: (str, (str(self),))  # noqa: E731

    wander = partial(sync.map_concurrent, in_process(jobs.wander), concurrency=1)
    items = [Item(tmp_path)] * 2
    first, second = wander(items)
    assert first[0] == second[0]
    kept = weakref.ref(items[0])
    del items
    gc.collect()
    assert kept() is None
    assert wander([tmp_path])[0][1:] == first[1:] == (os.getcwd(), None)


async def test_start_up_is_not_timed(two_backends, tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text(
        "import multiprocessing, time\n"
        "time.sleep(0.6 if multiprocessing.parent_process() else 0)\n"
        "def nap(seconds): time.sleep(seconds)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "slow_import", raising=False)
    nap, limit = in_process(__import__("slow_import").nap), Limiter()

    async def queued():
        async with Queue(timeout=0.5) as queue:
            await (await queue.put(nap, 0))

    async def times_out():
        with pytest.raises(TimeoutError):
            await for_each(limit(nap), [99], timeout=0.1)

    async with anyio.create_task_group() as tasks:  # all at once, so each starts a process
        tasks.start_soon(partial(for_each, nap, [0], timeout=0.5))
        tasks.start_soon(partial(for_each, limit(nap), [0], timeout=0.5))
        tasks.start_soon(partial(limit.run, nap, 0, timeout=0.5))
        tasks.start_soon(queued)
        tasks.start_soon(times_out)


def test_starting_a_worker_does_not_wait_for_its_interpreter(tmp_path, monkeypatch):
    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_process(jobs.pid))
            await anyio.to_thread.run_sync(eventually, (tmp_path / "starting").exists)
            (tmp_path / "starting").unlink()  # only a loop that is not blocked gets here in time

    (tmp_path / "sitecustomize.py").write_text(SLOW_START)
    sync.for_each(in_process(abs), [0])  # multiprocessing starts its own helper with the first
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    anyio.run(main)
    assert not (tmp_path / "gave up").exists()


SLOW_START = """
import pathlib, time
(flag := pathlib.Path(__file__).with_name("starting")).touch()
deadline = time.monotonic() + 10
while flag.exists() and time.monotonic() < deadline:
    time.sleep(0.01)
if flag.exists():
    flag.with_name("gave up").touch()
"""


async def test_a_paused_timeout_goes_on_where_it_was(clock):
    async def pause(after, seconds):
        await anyio.sleep(after)
        with guard.timeout_paused():
            await anyio.sleep(seconds)

    for next_job_at, expected in [(None, 3 + 11), (4, 4 + 20)]:
        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            with pytest.raises(anyio.get_cancelled_exc_class()):
                async with new_guard(current_loop()) as guard:
                    guard.set_timeout(3)
                    tasks.start_soon(pause, 1, 5)
                    tasks.start_soon(pause, 2, 10)
                    if next_job_at:
                        await anyio.sleep(next_job_at)
                        assert guard.deadline == anyio.current_time() + 2
                        guard.set_timeout(20)
                    await anyio.sleep(99)
        assert anyio.current_time() - began == expected


def test_a_job_on_another_loop_is_left_alone(monkeypatch):
    def job(n):
        return anyio.run(in_process(abs), n, backend=OTHER_LOOP)

    monkeypatch.setenv("COLOUR", "new")  # so that a worker has to start
    monkeypatch.delattr(Guard, "timeout_paused")  # a guard is not safe from other threads
    assert sync.map_concurrent(job, [-1], timeout=60) == [1]
    assert sync.Limiter(1).run(job, -2) == 2
