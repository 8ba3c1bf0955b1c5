"""The details of anyio and multiprocessing that runpool leans on, and that they do not document.

If one of these fails after an upgrade, its name says which file must change.
"""

import asyncio
import subprocess
import sys

import anyio
import anyio.abc
import anyio.lowlevel
import anyio.to_thread


async def test_for_loops_py_the_asyncio_backend_is_a_direct_subclass(asyncio_clock):
    anyio.get_cancelled_exc_class()
    backends = anyio.abc.AsyncBackend.__subclasses__()
    (ours,) = [b for b in backends if b.cancelled_exception_class() is asyncio.CancelledError]
    assert ours.get_current_task() == anyio.get_current_task()
    assert type(ours.create_cancel_scope()) is type(anyio.CancelScope())
    assert type(ours.create_task_group()) is type(anyio.create_task_group())


async def test_for_guard_py_a_task_group_with_no_tasks_is_only_its_scope(asyncio_clock):
    with anyio.CancelScope(deadline=50):
        group = await anyio.create_task_group().__aenter__()
        group.cancel_scope.deadline = 1
        group.cancel_scope.__exit__(None, None, None)
        assert anyio.current_effective_deadline() == 50
        await asyncio.sleep(2)


async def test_for_guard_py_lowering_a_shield_cancels_nothing_while_a_round_is_due(asyncio_clock):
    async def peek():
        with anyio.CancelScope():
            group.cancel_scope.cancel()
        screen.shield = False
        seen.extend([waiter.has_pending_cancellation(), task.cancelling()])
        screen.shield = True

    seen, waiter, task = [], anyio.get_current_task(), asyncio.current_task()
    async with anyio.create_task_group() as group:
        with anyio.CancelScope(shield=True) as screen:
            group.start_soon(peek)
            await asyncio.sleep(1)
    assert seen == [True, 0]


async def test_for_guard_py_a_task_that_sees_a_cancelled_scope_spins_by_that_name(asyncio_clock):
    with anyio.CancelScope() as scope:
        scope.cancel()
        names, link = [], (call := anyio.lowlevel.checkpoint_if_cancelled())
        assert [call.send(None) for _ in range(3)] == [None] * 3
        while link is not None:
            names.append(link.__name__)
            link = getattr(link, "cr_await", None)
        call.close()
    assert "checkpoint_if_cancelled" in names


async def test_for_threads_py_a_threads_limiter_needs_only_two_methods(two_backends):
    class Limiter(anyio.CapacityLimiter):
        def __new__(cls):
            return object.__new__(cls)

        async def acquire_on_behalf_of(self, borrower):
            calls.append("acquire")

        def release_on_behalf_of(self, borrower):
            calls.append("release")

    calls = []
    await anyio.to_thread.run_sync(calls.append, "run", limiter=Limiter())
    assert calls == ["acquire", "run", "release"]


def test_for_spawning_py_a_process_unpickles_its_name_before_it_imports_the_script(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import multiprocessing, operator

class Print:
    def __reduce__(self):
        return print, ("name",)

class Name(str):
    def __reduce__(self):
        return operator.getitem, ((Print(), "worker"), 1)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(name=Name("worker"))
    process.start()
    process.join()
else:
    print("script")
""")
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert printed.split() == ["name", "script", "name"]
