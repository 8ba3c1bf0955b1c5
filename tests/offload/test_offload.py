import asyncio
import contextvars
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import anyio
import blocking
import pytest
from helpers import echo, notes
from loops import BACKENDS, run
from outcome import Value

from runpool import (
    Aborted,
    Limiter,
    Rate,
    RunpoolError,
    current_job,
    for_each,
    in_process,
    in_thread,
    map_concurrent,
    map_settled,
)

var = contextvars.ContextVar("var")


async def test_as_many_threads_as_were_asked_for(real_clock):
    barrier = threading.Barrier(64, timeout=30)
    results = await map_concurrent(in_thread(lambda _: barrier.wait()), range(64), concurrency=64)
    assert sorted(results) == list(range(64))


async def test_a_thread_sees_the_jobs_context_and_takes_keywords(real_clock):
    def job(item, *, suffix="!"):
        """Doc."""
        return var.get(), current_job().index, item + suffix

    var.set("caller")
    assert await map_concurrent(in_thread(job), "ab") == [("caller", 0, "a!"), ("caller", 1, "b!")]
    wrapped = Limiter(1)(in_thread(job))
    assert (await wrapped("a", suffix="?"), wrapped.__doc__) == (("caller", None, "a?"), "Doc.")


async def test_a_thread_keeps_its_slot_and_its_result_past_a_timeout_or_cancellation(real_clock):
    running = []

    def job(item):
        running.append(item)
        time.sleep(0.5)
        return running.pop(), len(running)

    assert await map_concurrent(in_thread(job), "ab", concurrency=1, timeout=0.25) == [
        ("a", 0),
        ("b", 0),
    ]
    with pytest.raises(Aborted) as caught:
        await map_settled(
            in_thread(job), "cd", concurrency=1, cancel_scope=anyio.move_on_after(0.25)
        )
    assert caught.value.finished == {0: Value(("c", 0))}


async def test_a_thread_may_correct_its_cost(real_clock):
    def job(_):
        current_job().correct_cost(tokens=0)
        barrier.wait()

    barrier, limit = threading.Barrier(3, timeout=20), Limiter(rate=Rate(9, per=99, unit="tokens"))
    await for_each(in_thread(job), range(3), limiter=limit, cost={"tokens": 9})
    assert limit.statistics().succeeded == 3


async def test_a_thread_can_stop_early(real_clock):
    def job(_):
        while True:
            anyio.from_thread.check_cancelled()
            time.sleep(0.005)

    with pytest.raises(TimeoutError):
        await for_each(in_thread(job), [0], timeout=0.05)


async def test_an_abandoned_thread_lets_go_at_once(real_clock):
    release = threading.Event()
    with pytest.raises(TimeoutError):
        await for_each(in_thread(release.wait, abandon_on_cancel=True), [30], timeout=0.05)
    release.set()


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
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_what_goes_wrong_in_a_process_is_explained(two_backends):
    plain, awkward = await map_settled(in_process(blocking.raises), ["x", "awkward"], concurrency=1)
    assert (type(plain.error), type(awkward.error)) == (KeyError, RunpoolError)
    assert "blocking.py" in notes(plain.error) and "in raises" in notes(plain.error)
    assert "Awkward: 1 and 2" in notes(awkward.error)
    with pytest.raises(TypeError, match="the result cannot be sent"):
        await in_process(blocking.returns_a_lambda)(0)
    with pytest.raises(TypeError, match="an argument cannot be sent"):
        await in_process(blocking.power)(threading.Lock())


def test_functions_that_cannot_be_offloaded():
    for offload in (in_thread, in_process):
        with pytest.raises(TypeError, match="got an async one"):
            offload(echo)
        with pytest.raises(TypeError, match="do not call it"):
            offload(5)
    with pytest.raises(TypeError, match=r"cannot be sent .*lambda.*top level of a module"):
        in_process(lambda: None)


def test_a_scripts_own_function_is_sent_but_not_a_prompts(tmp_path):
    code = (
        "import runpool\n"
        "def double(n): return 2 * n\n"
        "work = runpool.in_process(double)\n"
        "if __name__ == '__main__':\n"
        "    print(runpool.sync.map_concurrent(work, [1, 2]))"
    )
    (script := tmp_path / "script.py").write_text(code)
    python = partial(subprocess.run, capture_output=True, text=True)
    result = python([sys.executable, "-W", "error", script])
    assert (result.stdout, result.stderr) == ("[2, 4]\n", "")
    script.write_text(code.replace("if __name__ == '__main__'", "if True"))
    assert 'must be under \'if __name__ == "__main__"' in python([sys.executable, script]).stderr
    assert "notebook or prompt" in python([sys.executable, "-c", code]).stderr


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_thread_keeps_its_slot_through_a_task_cancel(backend):
    def job():
        loop.call_soon_threadsafe(task.cancel)
        time.sleep(0.1)
        seen.append(limit.active_count)

    async def main():
        nonlocal loop, task
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(limit.run(in_thread(job)))
        await asyncio.wait([task])
        assert (task.cancelled(), seen, limit.active_count) == (True, [1], 0)

    limit, seen, loop, task = Limiter(1), [], None, None
    run(backend, main, jumping=False)


@pytest.mark.parametrize("abandon", [False, True])
async def test_a_call_back_from_the_thread_has_the_threads_context(real_clock, abandon):
    async def read():
        await anyio.sleep(0)
        seen = var.get(), current_job().index
        var.set("call")
        return seen

    def thread():
        var.set("thread")
        return anyio.from_thread.run(read), anyio.from_thread.run_sync(var.get)

    async def job(_):
        var.set("job")
        return await in_thread(thread, abandon_on_cancel=abandon)(), var.get()

    assert await map_concurrent(job, [0]) == [((("thread", 0), "thread"), "job")]


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_during_a_thread_arrives_bare_on_trio():
    def thread():
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            anyio.from_thread.check_cancelled()
            time.sleep(0.005)

    with pytest.raises(KeyboardInterrupt):
        run("trio", in_thread(thread), jumping=False)
