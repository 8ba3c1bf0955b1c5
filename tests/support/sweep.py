"""Cancel a scenario at its first scheduler step, then at its second, and so on to its end."""

import asyncio
import itertools

import anyio
import pytest
from loops import BACKENDS, run, settle, task_count

WAYS = [
    pytest.param(backend, way, id=f"{backend}-{way}")
    for backend in BACKENDS
    for way in ("scope", "scope twice", "task", "task twice", "scope and task")
    if backend != "trio" or "task" not in way
]


async def cancel_after(steps, way, scenario, note_cancelled=lambda: None, pause=0.5):
    """Run `scenario()` and cancel it after `steps` turns of the loop. Return whether it ended
    by itself first. Every twelfth step is a `pause`, which lets time pass."""
    outer, inner, ended, done = anyio.CancelScope(), anyio.CancelScope(), [], anyio.Event()

    async def victim():
        try:
            with outer, inner:
                await scenario()
                ended.append(True)
        finally:
            done.set()

    async def step(n):
        await (anyio.sleep(pause) if n % 12 == 11 else anyio.lowlevel.checkpoint())

    async with anyio.create_task_group() as group:
        task = asyncio.ensure_future(victim()) if "task" in way else group.start_soon(victim)
        for n in range(steps):
            await step(n)
        if not (early := done.is_set()):
            note_cancelled()
            (task if way.startswith("task") else inner).cancel()
            if way != "scope" and way != "task":
                await anyio.lowlevel.checkpoint()
                (task if "task" in way else outer).cancel()
        if "task" in way:
            await asyncio.wait([task])
            if way.startswith("task") and not early:
                assert task.cancelled(), "the cancellation was swallowed"
            assert task.cancelled() or task.exception() is None
    return early and bool(ended)


def sweep(backend, trial):
    """Call `trial(steps)` with more and more steps until it returns True."""

    async def checked(steps):
        before = task_count()
        finished = await trial(steps)
        await settle()
        assert task_count() == before, "a task lives on"
        return finished

    steps = next(n for n in itertools.count() if run(backend, checked, n))
    assert steps > 1
