"""Whenever a job is stopped, its process and all that it started are gone, and nothing leaks."""

import asyncio
import multiprocessing
import os
import socket
import subprocess
import threading
from contextlib import suppress
from functools import partial

import anyio
import process_jobs as jobs
import psutil
import pytest
from helpers import idle
from loops import on_trio
from process_helpers import (
    alive,
    descendants,
    eventually,
    once_published,
    open_descriptors,
    published,
)

from runpool import Limiter, for_each, in_process, sync
from runpool._offload.processes import keeper as process_keeper
from runpool._offload.processes import pool as process_pool
from runpool._offload.processes import windows as process_windows
from runpool._offload.processes.pool import pool


@pytest.fixture
def others():
    """The processes that are not workers. multiprocessing keeps one from its first start on."""
    if psutil.POSIX:
        multiprocessing.resource_tracker.ensure_running()
    pool.clear()
    return descendants()


async def test_a_timeout_ends_all_that_the_job_started(two_backends, tmp_path):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(in_process(jobs.start_programs), tmp_path)
        pids = await once_published(tmp_path)
        tasks.cancel_scope.cancel()
    assert not alive(pids)
    (tmp_path / "pids").unlink()
    await in_process(jobs.start_programs)(tmp_path, "return")
    with pytest.raises(TimeoutError):
        await for_each(in_process(jobs.nap), [99], timeout=0.05)
    assert not alive(published(tmp_path))


@pytest.mark.skipif(not (psutil.LINUX or psutil.WINDOWS), reason="here an orphan cannot be found")
async def test_so_does_a_crash(two_backends, tmp_path):
    with pytest.raises(anyio.BrokenWorkerProcess, match="code 3"):
        await in_process(jobs.start_programs)(tmp_path, "crash")
    assert not alive(published(tmp_path))


async def test_timeouts_during_start_up_leave_nothing(two_backends, others):
    for n in range(8):
        with anyio.move_on_after(n / 100):
            await for_each(in_process(jobs.nap), [99, 99], concurrency=2)
        assert descendants() <= others


async def stopped_at(step, native, call, monkeypatch):
    """Cancel `call` as it comes to its nth wait for a socket or thread. Return if it got there."""
    steps, waits_for = 0, {anyio: ["wait_readable", "wait_writable"], anyio.to_thread: ["run_sync"]}

    async def counted(wait, *args, **options):
        nonlocal steps
        steps += 1
        if steps == step or (native and steps == step + 1):  # and again, in its clean-up
            cancel()
        return await wait(*args, **options)

    with monkeypatch.context() as patch:
        for module, names in waits_for.items():
            for name in names:
                patch.setattr(module, name, partial(counted, getattr(module, name)))
        if native:
            task = asyncio.ensure_future(call())
            cancel = task.cancel
            with suppress(asyncio.CancelledError):
                await task
        else:
            with anyio.CancelScope() as scope:
                cancel = scope.cancel
                await call()
    return steps >= step


async def test_cancelling_at_every_step(real_clock, others, monkeypatch):
    limit, large = Limiter(1), bytes(250_000)
    echo = in_process(jobs.echo)
    await anyio.to_thread.run_sync(int)
    descriptors = open_descriptors()

    async def call():
        await anyio.lowlevel.checkpoint()
        if step % 2:
            assert await limit.run(echo, large) == large
        else:
            await for_each(echo, [large], limiter=limit)

    # Pickling, start-up, sending, loading, running, receiving and unpickling.
    ways = {"asyncio": [False, True], "uvloop": [True], "eager": [True]}
    for native in [False] if on_trio() else ways[real_clock]:
        step = 0
        while await stopped_at(step := step + 1, native, call, monkeypatch):
            assert idle(limit)
            if descendants() - others:  # the reply had come, so the worker is idle and sound
                assert step > 3 and await echo(step) == step
                pool.clear()
            assert descendants() <= others and open_descriptors() <= descriptors
        assert step > 4
        pool.clear()


def test_idle_workers_neither_pile_up_nor_stay(others, monkeypatch):
    pids = []
    for colour in "abc":
        monkeypatch.setenv("COLOUR", colour)
        pids += sync.map_concurrent(in_process(jobs.pid), [0])
    eventually(lambda: alive(pids) == pids[-1:])
    pool.clear()
    eventually(lambda: "runpool idle" not in [each.name for each in threading.enumerate()])
    monkeypatch.setattr(process_pool, "IDLE_SECONDS", 0.05)
    sync.for_each(in_process(jobs.pid), [0])
    eventually(lambda: descendants() <= others)


async def test_a_start_that_fails_leaks_nothing(two_backends, others, monkeypatch):
    def refuse(_):
        raise OSError("no more processes")

    monkeypatch.setattr(multiprocessing.context.SpawnProcess, "start", refuse)
    descriptors = open_descriptors()
    with pytest.raises(OSError, match="no more"):
        await in_process(jobs.pid)()
    assert open_descriptors() <= descriptors


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux has a signal for a parent's death")
async def test_a_worker_dies_with_its_keeper(two_backends, others):
    pid = await in_process(jobs.pid)()
    with pytest.raises(ExceptionGroup) as caught:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_process(jobs.nap), 99)
            await anyio.sleep(0.05)
            (keeper,) = [
                each for each in multiprocessing.active_children() if each.pid not in others
            ]
            keeper.kill()
    assert caught.group_contains(anyio.BrokenWorkerProcess, match="SIGKILL")
    eventually(lambda: not alive([pid]))


@pytest.mark.skipif(not (psutil.POSIX and os.path.exists("/bin/ps")), reason="no ps")
def test_finding_children_without_proc():
    with subprocess.Popen(jobs.SLEEPER) as child:
        pairs = process_keeper._parents_from_ps()
        child.kill()
    assert (child.pid, os.getpid()) in pairs


def test_the_thread_that_keeps_a_worker_on_windows():
    """All but the job object can be run anywhere."""
    process = multiprocessing.get_context("spawn").Process(target=jobs.nap, args=[99])
    process.start()
    (ours, lifeline), (calls, channel) = socket.socketpair(), socket.socketpair()
    with ours, calls:
        with lifeline, channel:
            process_windows.keep(process, lifeline, channel)
        calls.send(b"a call")
        ours.shutdown(socket.SHUT_WR)
        assert ours.recv(64) == (b"1 1" if psutil.WINDOWS else b"-9 1")
    process.close()
