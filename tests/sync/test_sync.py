import contextvars
import threading

import pytest
from helpers import boom, echo
from jupyter_client.manager import start_new_kernel
from outcome import Value

import runpool
from runpool import Limiter, Rate, Retry, current_job, sync

var = contextvars.ContextVar("var")


@pytest.mark.parametrize("fn", [echo, int, lambda item: echo(item), runpool.in_thread(int)])
def test_async_and_plain_functions_alike(fn):
    assert sync.map_concurrent(fn, range(3)) == [0, 1, 2]
    assert sync.map_settled(fn, [7]) == [Value(7)]
    assert sync.for_each(fn, []) is None


def test_plain_functions_run_in_threads_with_the_callers_context():
    barrier = threading.Barrier(50, timeout=30)

    def job(_):
        barrier.wait()
        return var.get(), current_job().index

    var.set("caller")
    assert sync.map_concurrent(job, range(50), concurrency=50) == [("caller", n) for n in range(50)]
    assert "runpool" not in [thread.name for thread in threading.enumerate()]


def test_options_and_errors_are_the_maps():
    limit, seen = Limiter(1, rate=Rate(1000)), []
    for _ in range(2):
        with pytest.raises(ValueError, match="index 0"):
            sync.for_each(boom, [0], limiter=limit, retry=Retry(backoff=0), on_settled=seen.append)
    assert (len(seen), limit.statistics().failed) == (2, 2)
    with pytest.raises(TypeError, match="swapped"):
        sync.map_concurrent([1], echo)
    with pytest.raises(ValueError, match="already wrapped"):
        sync.map_concurrent(limit(echo), [1], limiter=limit)
    with pytest.raises(SystemExit):
        sync.map_settled(lambda _: exit(), [1])


async def test_it_works_where_a_loop_is_running(real_clock):
    assert sync.map_concurrent(echo, [1]) == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_in_a_real_notebook_kernel():
    manager, client = start_new_kernel()

    def cell(code):
        shown = {"stdout": "", "stderr": "", "error": ""}

        def hook(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
                if "interrupt me" in content["text"]:
                    manager.interrupt_kernel()
            elif message["msg_type"] == "error":
                shown["error"] = content["ename"]

        client.execute_interactive(code, output_hook=hook, timeout=60)
        return shown

    try:
        cell("import anyio, time, runpool\nfrom runpool import sync")
        shown = cell(
            "print(sync.map_concurrent(abs, [-1, -2]), sync.map_settled(anyio.sleep, [0]))\n"
            "sync.for_each(time.sleep, [0.3, 0], progress='cells')\n"
            "print(await runpool.map_concurrent(anyio.sleep, [0], progress='awaited'))"
        )
        assert shown["stdout"] == "[1, 2] [Value(None)]\n[None]\n"
        for text in ("\rcells:  50%", "\rcells: 100%", "\rawaited: 100%"):
            assert text in shown["stderr"]
        shown = cell(
            "cleaned = []\n"
            "async def job(n):\n"
            "    try:\n"
            "        print('interrupt me' * n, flush=True)\n"
            "        await anyio.sleep(60)\n"
            "    finally:\n"
            "        cleaned.append(n)\n"
            "sync.for_each(job, range(9), concurrency=2)"
        )
        assert shown["error"] == "KeyboardInterrupt"
        assert cell("print(sorted(cleaned))")["stdout"] == "[0, 1]\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
