"""`in_process` itself: one call, from taking a worker to giving it back."""

from __future__ import annotations

import functools
import pickle
import sys
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import anyio

from ..._admission.records import RUNNING
from ..._base import checks
from ..._base.errors import RunpoolError
from ..._base.loops import current_loop, protected
from ..._base.raising import note, reraise
from ..._run.calls.call import Call
from ..._run.job import JobRecord, mark_enough, running, usable_cpus
from . import functions, messages
from .messages import ALTERED, Kind, Pieces
from .pool import pool
from .serving import is_importing_script
from .surroundings import flush_streams
from .worker import Worker

P = ParamSpec("P")
R = TypeVar("R")

_GUARD = "whatever starts work must be under 'if __name__ == \"__main__\":'"
_BARE_CALLS = object()


def in_process(fn: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a job function of a CPU-bound one, run in a worker process. It can be a decorator.

    A timeout or cancellation kills the process, and all that it has started. The time that a
    process takes to start does not count against ``timeout``. ``fn``, its arguments and its result
    are pickled. An error arrives with the process's traceback in its notes, and a process that
    dies raises ``anyio.BrokenWorkerProcess``.

    Raises:
        TypeError: ``fn`` cannot be sent to a process.
    """
    checks.blocking("in_process", fn)
    if not is_importing_script():
        functions.check_early(fn)

    @functools.wraps(fn, updated=())
    async def remote(*args: P.args, **kwargs: P.kwargs) -> R:
        return await _call(fn, args, kwargs)  # type: ignore[no-any-return]

    functions.mark_wrapper(remote, fn)
    mark_enough(remote, usable_cpus)
    return remote


@protected
async def _call(fn: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    if is_importing_script():  # an ordinary error could be stored, and the script would run on
        sys.exit(f"runpool: a worker process imports your script, so {_GUARD}")
    call = await _pickled_call(fn, args, kwargs)
    module, taker = functions.module_of(fn), _taker()
    while True:
        await current_loop().checkpoint_if_cancelled()
        flush_streams()
        worker = pool.take_idle(taker)
        reused = worker is not None
        if worker is None:
            with _timeouts_paused():
                worker = pool.start()
        try:
            kind, reply = await _exchange(worker, call, module)
            break
        except ConnectionError:
            with _timeouts_paused():  # it has crashed, and a timeout must not hide that
                await _end(worker)
        except GeneratorExit:  # the task is being destroyed, and cannot wait
            pool.discard(worker)
            raise
        except BaseException:
            await _end(worker)
            raise
        if not (reused and worker.left_call_unread):  # if so it died idle: take another
            raise _broken(worker)
    del call
    if kind & ALTERED:
        worker.only_for = taker
    try:
        value = await messages.load(reply)  # a socket in it is fetched from the worker
    except Exception as error:
        raise messages.unsendable("the result", error, "return plain data") from error
    finally:
        pool.give_back(worker)
    if kind & ~ALTERED == Kind.RAISED:
        reraise(_rebuilt_error(*value))
    return value


async def _pickled_call(fn: object, args: object, kwargs: object) -> Pieces:
    call = functions.sendable(fn), args, kwargs
    try:
        return messages.dump_if_small(call) or await messages.dump_in_thread(call)
    except Exception as error:
        functions.check(fn)
        raise messages.unsendable("an argument", error, "pass plain data") from None


async def _exchange(worker: Worker, call: Pieces, module: object) -> tuple[int, Pieces]:
    if module in worker.modules:
        await worker.send(Kind.CALL, call)
    else:
        with _timeouts_paused():  # importing the function's module is part of the start
            await worker.send(Kind.FIRST_CALL, call)
            kind, reply = await worker.receive()
        if kind != Kind.LOADED:
            return kind, reply
        worker.modules.add(module)
    return await worker.receive()


async def _end(worker: Worker) -> None:
    worker.kill()
    try:
        await worker.ended()
    finally:
        pool.discard(worker)


def _jobs() -> Iterator[JobRecord]:
    """The running job and, if it is that of a wrapper or `limit.run`, those that await it."""
    found = running.get()
    while found is not None:
        job, index = found
        if job.state != RUNNING or job.index != index:  # this task has outlived it
            return
        if not job.scheduler.loop.is_current():  # we are in its thread, on a new loop
            return
        yield job
        found = job.context.get(running) if isinstance(job, Call) else None


@contextmanager
def _timeouts_paused() -> Iterator[None]:
    with ExitStack() as pauses:
        for job in _jobs():
            if job.guard is not None:
                pauses.enter_context(job.guard.timeout_paused())
        yield


def _taker() -> object:
    """Stands for the map, queue or limiter that is calling."""
    taker: object = _BARE_CALLS
    for job in _jobs():
        taker = weakref.ref(job.submitter)  # an idle worker must not keep a map's results alive
    return taker


def _broken(worker: Worker) -> anyio.BrokenWorkerProcess:
    when = "" if worker.modules else " as it started"
    error = anyio.BrokenWorkerProcess(f"the worker process {worker.how_it_died()}{when}")
    if not worker.modules and (worker.exit_code or 0) >= 0:
        note(error, f"see its standard error. Each worker imports your script, so {_GUARD}")
    return error


def _rebuilt_error(pickled: bytes | None, summary: str, traceback: str) -> BaseException:
    error = None
    with suppress(Exception):
        error = pickled and pickle.loads(pickled)
    if not isinstance(error, BaseException):
        error = RunpoolError(f"{summary} was raised in a process, and cannot be pickled")
    note(error, f"in the worker process:\n{traceback}")
    return error
