"""A map that runs on a loop in another thread, while its caller blocks.

The caller is not idle. It reads the input and calls `on_settled`, since those often use objects
that belong to its thread, such as a database connection. The loop only says how far it may read,
and never waits for it, so a slow read holds up no running job. `on_settled` always comes before
the next read, so a slow one holds back the input, and results do not pile up for it.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from .._api.limiter import scheduler_of
from .._api.maps import make_map_run
from .._base import checks
from .._base.raising import reraise
from .._offload.threads import in_thread
from .._run.batches.batcher import is_batched
from .._run.job import JobRecord, is_bare_wrapper, refuse_wrapped, running
from .._run.maps.inputs import MOST_IN_ONE_GO, is_inert
from .._run.maps.results import ResultBuffer, Results
from .._run.maps.stream import Stream
from .._values.events import Settled
from ._limiter import BaseLimiter
from ._loop import (
    LoopCall,
    LoopThread,
    ThreadWaker,
    callers_context,
    ctrl_c_held_back,
    this_process,
)
from ._waits import awaited_by, here

R = TypeVar("R")


class BlockingMapRun:
    def __init__(self, given: dict[str, Any], results: Results, *, fail_fast: bool) -> None:
        """`given` is the `locals()` of one of the blocking maps or streams."""
        fn, items, limiter = given["fn"], given["items"], given["limiter"]
        is_blocking = isinstance(limiter, BaseLimiter)
        refuse_wrapped(fn, limiter if is_blocking else scheduler_of(limiter))
        # A map reads on past the calls that its wrapper's limiter holds, if they share a loop.
        is_wrapper = is_bare_wrapper(fn) and not checks.is_async(fn) and limiter is None
        # Maps in several threads can fill the same batches, if they share a loop too.
        self._shares_loop = is_blocking or is_wrapper or is_batched(fn)
        self._on_settled = on_settled = given["on_settled"]
        if on_settled is not None:
            checks.callback("on_settled", on_settled)
        self._outer_jobs: tuple[JobRecord, ...] = ()  # those that wait for all of ours
        changed = {
            "fn": fn if not callable(fn) or checks.is_async(fn) else self._threaded(fn),
            "limiter": limiter._inner if is_blocking else limiter,
            "on_settled": None if on_settled is None else self._job_settled,
            "cancel_scope": None,
        }
        self.map_run = map_run = make_map_run(given | changed, results, fail_fast=fail_fast)
        map_run.pool.submitter.maps_a_wrapper |= is_wrapper
        self._items = items
        self._input: Iterator[Any] | None = None  # while this thread has it to read
        self._waker = ThreadWaker()
        self._settled: deque[Settled[Any, Any]] = deque()
        self._caught_up: asyncio.Event | None = None
        self._read = 0  # items. Only the thread changes this, and only the loop the next two.
        self._may_read = 0
        self._prepared = self._asking = False
        self.task = None  # to be a `Reader`: none of the loop's tasks does the reading

        # What is both kinds, as a Django QuerySet is, is read as blocking code would read it.
        is_async = isinstance(items, AsyncIterable) and not isinstance(items, Iterable)
        self._reads_here = not is_async and (on_settled is not None or not is_inert(items))
        if self._reads_here:
            map_run.open_reader = lambda: self
        elif is_async and on_settled is not None:
            map_run.open_reader = lambda: map_run.read_async(self._paced(items))

    def _threaded(self, fn: Callable[[Any], Any]) -> Any:
        def call(item: object) -> Any:
            job = running.get()
            assert job is not None
            jobs, here.jobs = here.jobs, [*self._outer_jobs, job[0]]
            try:
                return fn(item)
            finally:
                here.jobs = jobs

        async def either(item: object) -> Any:
            result = await threaded(item)  # a lambda may turn out to wrap an async function
            return await result if inspect.isawaitable(result) else result

        checks.not_generator("fn", fn)
        call.__qualname__ = checks.name_of(fn)
        threaded = in_thread(call)
        vars(either)["__wrapped__"] = fn  # for a checkpoint to see
        return either

    # On the loop

    async def _run(self) -> None:
        map_run = self.map_run
        map_run.prepare()
        self._prepared = True
        self._waker.wake()
        with awaited_by(self._outer_jobs) if self._outer_jobs else nullcontext():
            await map_run.pool.serve_here(map_run)

    def wake(self) -> None:
        if not self._asking:  # the scheduler may be in the middle of a change
            self._asking = True
            asyncio.get_running_loop().call_soon(self._ask)

    def _ask(self) -> None:
        self._asking, before = False, self._may_read
        self._may_read = self.map_run.count + self.map_run.room()
        if self._may_read > before:
            self._waker.wake()

    def _hand_in(self, take: Callable[..., object], *args: object) -> None:
        try:
            take(*args)
            self.map_run.pool.review_waiters()
        except BaseException as error:  # an exit request from a subscriber or an option
            self.map_run.pool.stop(error)
        self.wake()

    def _job_settled(self, settled: Settled[Any, Any]) -> None:
        self._settled.append(settled)
        self._waker.wake()

    async def _paced(self, items: AsyncIterable[Any]) -> AsyncIterator[Any]:
        """An async input, which waits for an `on_settled` that has fallen behind."""
        source = aiter(items)
        try:
            async for item in source:
                yield item
                self._caught_up = caught_up = asyncio.Event()
                if len(self._settled) >= MOST_IN_ONE_GO:
                    await caught_up.wait()
                self._caught_up = None
        finally:
            if inspect.isasyncgen(source):
                await source.aclose()

    # In the calling thread

    def run(self) -> None:
        self._outer_jobs = tuple(here.jobs)
        self.prepare()
        try:
            self.start()
            self.serve_until_done(self._loop_call)
        except BaseException as error:
            self.finish(error, self.map_run.take_error)
            raise
        self.finish(None, self.map_run.take_ending)

    def prepare(self) -> None:
        """Once this has returned, `finish` must follow."""
        self._input = iter(self._items) if self._reads_here else None
        self._loop = this_process().loop if self._shares_loop else LoopThread("runpool")
        self._loop_call = self.loop_call(self._run)
        self._context, self._started = callers_context(), False

    def start(self) -> None:
        if not self._shares_loop:
            self._loop.start()
        self._started = True
        self._loop_call.start()
        while not self._prepared and not self._loop_call.done:
            self._waker.wait()
        self._loop_call.result()

    def loop_call(self, work: Callable[[], Any]) -> LoopCall[Any]:
        return LoopCall(self._loop, work, self._waker)

    def serve_until_done(self, loop_call: LoopCall[Any]) -> None:
        # A stream's consumer whose results are always ready must still replace each with an item.
        must_read = True
        while True:
            done, may_read = loop_call.done, self._may_read
            while self._settled:
                self._tell_user()
            if (caught_up := self._caught_up) is not None:
                self._loop.post(caught_up.set)
            is_open = self.map_run.pool.open and not self.map_run.exhausted
            wanted = self._input is not None and self._read < may_read and is_open
            if wanted and (must_read or not done):
                self._read_one()
                must_read = False
            elif done:
                return
            else:
                self._waker.wait()

    def _read_one(self) -> None:
        assert self._input is not None
        try:
            call = self.map_run.submit_item, self._read, next(self._input)
            self._read += 1
        except Exception as error:
            self._input = None
            self._loop.post(self._hand_in, self.map_run.input_ended, error)
        else:
            self._loop.post(self._hand_in, *call, context=self._context)

    def _tell_user(self) -> None:
        try:
            with ctrl_c_held_back():  # so that no result goes untold or half written
                checks.call("on_settled", self._on_settled, self._settled.popleft())
        except KeyboardInterrupt:
            raise
        except BaseException as fault:
            self._input = None
            self._loop.post(self.map_run.pool.stop, fault)

    def finish(self, error: BaseException | None, take_error: Callable[[], Any]) -> None:
        """Stop, wait for every job, and raise the first error unless that is the caller's own."""
        self._input, self._items, ended = None, (), not self._started
        try:
            if self._started:
                self._loop.post(self._stop, error)
                if self._loop.can_answer:
                    self.serve_until_done(self._loop_call)
                    first, ended = self._loop.call(take_error), True
                    if first is not error:
                        reraise(first)
        finally:
            if not self._shares_loop:
                self._loop.close(wait=ended)

    def _stop(self, error: BaseException | None) -> None:
        if not self._prepared:
            self._loop_call.cancel()
        self.map_run.pool.stop_for(error)


class BlockingStream(Iterator[R]):
    def __init__(self, map_run: BlockingMapRun, buffer: ResultBuffer) -> None:
        self._map_run, self.inner = map_run, Stream(map_run.map_run, buffer)
        self._next: LoopCall[Any] | None = None  # it stays if Ctrl-C interrupts the wait for it
        self.left = False

    def __next__(self) -> R:
        async def take() -> Any:
            with awaited_by(jobs) if jobs else nullcontext():
                return await anext(self.inner)

        if self.left:
            raise RuntimeError("a stream must be read inside its 'with' block")
        if (loop_call := self._next) is None:
            jobs, loop_call = tuple(here.jobs), self._map_run.loop_call(take)
            loop_call.start()
            self._next = loop_call
        self._map_run.serve_until_done(loop_call)
        self._next = None
        try:
            return loop_call.result()  # type: ignore[no-any-return]
        except StopAsyncIteration:
            raise StopIteration from None
        except StopIteration as error:  # it would pass for the end of the stream
            raise RuntimeError("on_settled raised StopIteration") from error


class StreamBlock(AbstractContextManager[Iterator[R], None]):
    """What the blocking stream functions return: enter it with ``with``, once."""

    def __init__(self, map_run: BlockingMapRun, buffer: ResultBuffer) -> None:
        self._map_run, self._stream = map_run, BlockingStream[R](map_run, buffer)
        self._entered = False

    def __enter__(self) -> Iterator[R]:
        if self._entered:
            raise RuntimeError("a stream can be entered only once: call the function again")
        self._entered = True
        self._map_run.prepare()
        try:
            self._map_run.start()
            return self._stream
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._stream.left = True
        self._map_run.finish(error, lambda: self._stream.inner.take_error(error))

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a stream must be entered first, so that its jobs end with the block: write "
            "'with sync.stream_concurrent(...) as results:' and then 'for x in results:'"
        )

    if not TYPE_CHECKING:
        __aenter__ = __aexit__ = checks.refusal(
            "this stream is for blocking code: write 'with', or leave out 'sync.' in async code"
        )
