"""One run of a map or a stream: an input, a pool, and a place for results."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ..._admission.records import CANCELLED, ENDED
from ..._admission.scheduler import Scheduler
from ..._base import checks
from ..._base.errors import Aborted, JobCancelled, is_outcome
from ..._base.loops import protected
from ..._base.raising import add_notes, note, reraise, stray, without_cancellation
from ..._pushback import READ_AHEAD
from ..._values.events import Settled
from ..._values.options import JobOptions
from ..._values.pushback import Adaptive
from ..._values.stop import Stop
from ..job import JobRecord, enough_for, is_bare_wrapper, limiters_of
from ..tasks.pool import Pool
from .failure_log import FailureLog
from .inputs import MOST_IN_ONE_GO, AsyncReader, Items, Reader, is_all_read, is_inert, open_plain
from .progress import Bar, Progress
from .results import Results, settled_of
from .wind_down import WindDown

if TYPE_CHECKING:
    from .recorder import Recorder

MOST_WAITING = 128  # items that wait for the limiter
MOST_WAITING_WITH_KEYS = 10_000  # since a later item may have a key that is free

_END_OF_INPUT = StopIteration, StopAsyncIteration
_used_scopes: weakref.WeakSet[Any] = weakref.WeakSet()


class MapRun:
    def __init__(
        self,
        fn: Callable[[Any], Awaitable[Any]],
        items: Items[Any],
        results: Results,
        options: JobOptions,
        *,
        fail_fast: bool,
        max_failures: int | None,
        stop: Stop | None,
        concurrency: float | Adaptive | None,
        scheduler: Scheduler | None,
        cancel_scope: Any,
        on_settled: Callable[[Settled[Any, Any]], object] | None,
        progress: Progress,
        checkpoint: object,
    ) -> None:
        self.pool = pool = Pool(self, scheduler, concurrency, before_clear=self._before_clear)
        pool.scheduler.limits.require_key(options)
        self.count = 0  # items read
        self._resumed = 0  # those whose results were in the checkpoint
        self.exhausted = self.needs_feeding = False
        self.reader: Reader | None = None  # unless the workers read the input themselves
        self.open_reader: Callable[[], Reader] | None = None
        if isinstance(items, AsyncIterable):
            self.open_reader = partial(self.read_async, items)
        if (enough := enough_for(fn)) is not None:
            pool.scheduler.controls.set_ceiling(pool.submitter, enough())
        pool.submitter.maps_a_wrapper, pool.submitter.has_input = is_bare_wrapper(fn), True
        pool.submitter.has_items_ready = self.has_items_ready
        self._scheduler, self._submitter = pool.scheduler, pool.submitter
        self._fn, self._items, self._results, self._options = fn, items, results, options
        self._fail_fast, self._on_settled, self._scope = fail_fast, on_settled, cancel_scope
        self._bar = (
            None
            if progress is False
            else Bar(
                pool.scheduler,
                pool.submitter,
                limiters_of(fn),
                items,
                progress,
                lambda: self._resumed,
            )
        )
        self._recorder: Recorder | None = None
        if checkpoint is not None:
            from .recorder import Recorder  # it brings SQLite, and much else

            self._recorder = Recorder(pool, checkpoint, fn, options.given_key, self._deliver)
        self._keyed = options.key is not None or options.computes("key")
        self._takes_turns = pool.scheduler.limits.fair and options.computes("key")
        self._input: Iterator[tuple[int, Any]] | None = None  # unless only a reader has it
        self._fetcher: AsyncReader | None = None  # the reader, if workers may ask it for items
        self._is_collection = isinstance(items, Collection)
        self._input_is_inert = is_inert(items) or self.open_reader is not None
        self._aborted = False  # whether `cancel_scope` fired before any error
        self._wind_down: WindDown | None = None
        if max_failures is not None or stop is not None:
            self._wind_down = WindDown(pool, max_failures, stop, self._cut_input)
        self._has_unread_input = False  # for all that is known, once that has been cut short
        self._failure_log: FailureLog | None = None
        self._delivered: JobRecord | None = None  # one whose result `_reload` has dealt with

    # Its life

    def prepare(self) -> None:
        if self.open_reader is None:
            self._input = open_plain(self._items)  # type: ignore[arg-type]
            # With a limiter, `on_settled` could see that the job still counts as active.
            if self._are_jobs_alike() and (self._on_settled is None or self._scheduler.private):
                self.pool.workers.reload = self._choose_reload()
        self._surroundings = ExitStack()
        if self._recorder is None:
            self.pool.prepare()
            return
        with self._surroundings as opened:
            opened.enter_context(self._recorder.open_store(self._items))
            self.pool.prepare()
            self._surroundings = opened.pop_all()

    def _are_jobs_alike(self) -> bool:
        """Whether one record could stand for item after item."""
        is_timed = self._options.retry is not None and self._options.retry.deadline is not None
        return not (self._keyed or self._options.computed or self._recorder or is_timed)

    @protected
    async def run(self) -> None:
        self.prepare()
        await self.pool.serve_here(self)
        reraise(self.take_ending())

    def __enter__(self) -> None:
        """Surround the pool's tasks with the user's cancel scope and its `Stop`."""
        try:
            if self._scope is not None:
                _enter_scope(self._surroundings, self._scope)
            if self._wind_down is not None:
                self._surroundings.enter_context(self._wind_down)
        except BaseException:
            self._surroundings.close()
            raise

    def __exit__(self, *error: Any) -> Any:
        # Only the collector can free a map, and the input may be large.
        self._items, self._input, self.open_reader = (), None, None
        self.reader = self._fetcher = None
        if self._failure_log is not None or self._bar is not None:
            self._surroundings.callback(self._sum_up)
        return self._surroundings.__exit__(*error)

    def _sum_up(self) -> None:
        log, done = self._failure_log, self._submitter.settled + self._resumed
        summary = "" if log is None else log.log_summary(done)
        if self._bar is not None:
            self._bar.close(summary)

    def opened(self) -> None:
        if self._wind_down is not None:
            self._wind_down.review()
        if self._bar is not None:
            self.pool.start_helper(self._bar.run, "runpool progress")
        if self._recorder is not None:
            self.pool.start_helper(self._recorder.run, "runpool checkpoint")
        if self.open_reader is not None:
            self.reader = self.open_reader()
        self.job_changed(None)

    def stopping(self, error: BaseException | None) -> None:
        if self._recorder is not None:
            self._recorder.wake()
        if self._wind_down is not None:
            self._wind_down.pool_is_stopping()
        if self._scope is not None and not self.pool.errors and self._scope.cancel_called:
            self._aborted = True

    def take_ending(self) -> BaseException | None:
        """Whatever ended the map early."""
        pool, wind_down = self.pool, self._wind_down
        caught = self._aborted and self._scope.cancelled_caught
        if self._is_done() or (pool.errors and not caught) or not all(map(is_outcome, pool.errors)):
            return self.take_error()
        if wind_down is not None and wind_down.has_begun:
            aborted = Aborted(self._results.finished(), wind_down.why())
            aborted.__cause__ = wind_down.cause
        else:
            aborted = Aborted(self._results.finished())
        add_notes(aborted, pool.errors)
        pool.errors[:] = [aborted]
        return self.take_error()

    def _is_done(self) -> bool:
        if self._wind_down is None or not self._wind_down.has_begun:
            return self.pool.complete
        return self._wind_down.cause is None and not (self._has_unread_input or self._unfinished())

    def take_error(self) -> BaseException | None:
        error, unfinished = self.pool.take_error(), self._unfinished()
        if unfinished and isinstance(error, Exception) and not self._is_collection:
            note(error, f"{unfinished} item(s) had been read from the input and did not finish")
        return error

    def _unfinished(self) -> int:
        return self.count - self._submitter.settled - self._resumed

    @property
    def is_winding_down(self) -> bool:
        return self._wind_down is not None and self._wind_down.has_begun

    def _cut_input(self) -> None:
        """`feed` stops the pool once no job runs."""
        self._has_unread_input = not (self.exhausted or is_all_read(self._items, self.count))
        if self.reader is not None and not self.exhausted and self.reader.task in self.pool.members:
            self.pool.members[self.reader.task].cancel()
        self.exhausted, self._submitter.has_input = True, False

    # Reading

    def read_async(self, items: AsyncIterable[Any]) -> Reader:
        reader = AsyncReader(self.pool, items, self.wants_more, self.submit_item, self.input_ended)
        # `on_settled` must see a result before the next item is read, and a fetch reads first.
        if self._are_jobs_alike() and self._on_settled is None:
            self._fetcher, self._input = reader, iter(reader.fetched.popleft, None)
            self.pool.workers.fetch, self.pool.workers.reload = self._fetch, self._choose_reload()
        return reader

    def _fetch(self, job: JobRecord) -> Coroutine[Any, Any, None] | None:
        """What the worker of a job that has returned must await, if `_reload` may then succeed."""
        reader: Any = self._fetcher
        if (
            reader.is_parked
            and self._submitter.used >= self._submitter.cap  # else the reader reads unasked
            and self.count + reader.asked < self._results.read_limit
            and self._scheduler.may_reuse(job)
        ):
            return reader.ask()  # type: ignore[no-any-return]
        return None

    def room(self) -> int:
        """How many items could be read at once, with `wants_more` true before each."""
        if not self.wants_more():
            return 0
        submitter = self._submitter
        free = min(submitter.cap - submitter.used, MOST_WAITING) - submitter.pending
        return max(int(min(free, self._results.read_limit - self.count)), 1)

    def has_items_ready(self, has_brought_some: bool) -> bool:
        """Whether it is about to start more jobs, for a batch that is not full to wait for.

        An input with no end may have no more for that batch's key, so it must keep bringing some.
        """
        if not self.pool.open or not (self._is_collection or has_brought_some):
            return False
        is_plain = self.reader is None and not self.exhausted
        return self._submitter.starting > 0 or (is_plain and self._has_room())

    def wants_more(self) -> bool:
        recorder = self._recorder
        if self.exhausted or self._submitter.starting >= MOST_IN_ONE_GO:
            return False
        return (recorder is None or recorder.ready) and self._has_room()

    def _has_room(self) -> bool:
        submitter = self._submitter
        # Keys can take turns only among the items that have been read.
        if submitter.used >= submitter.cap and not self._takes_turns:
            return False
        waiting, results, away = submitter.pending, self._results, len(submitter.away)
        if self.count >= results.read_limit:
            passed_over = waiting if self._keyed and results.is_unordered else len(submitter.held)
            if self.count - (passed_over + away) * results.stretches >= results.read_limit:
                return False
        if self._keyed:  # one key's trouble must not hold up the others
            return waiting + away < MOST_WAITING_WITH_KEYS
        if away or submitter.held or submitter.backing_off:
            held, backing_off = len(submitter.held), len(submitter.backing_off)
            most = min(submitter.most, MOST_WAITING_WITH_KEYS)
            if held + away >= READ_AHEAD + most or backing_off >= 4 * most:
                return False
            waiting -= backing_off + held
        taken = submitter.active - away + submitter.kept
        return taken + waiting < submitter.cap and waiting < MOST_WAITING

    def feed(self, _: object = None) -> None:
        self.needs_feeding = False
        if self._wind_down is not None:
            self._wind_down.review()
        if self.reader is not None:
            if self._fetcher is not None and self._fetcher.fetched:
                self._fetcher.hand_in(but_for=self._fetcher.asked)
            self.reader.wake()
        elif not self.exhausted:
            last = self.count + MOST_IN_ONE_GO
            while self.wants_more() and self.pool.open:
                # An item that fails at once may stop the map, when the scheduler gets to say so.
                if self.count == last or not self._read_one():
                    self.needs_feeding = True
                    return
        submitter = self._submitter
        if self.exhausted and not (submitter.active or submitter.pending or submitter.kept):
            if self.is_winding_down:
                self.pool.stop()
            else:
                self.pool.close(cancel_the_rest=self._bar is not None)
            if self._recorder is not None:
                self._recorder.wake()

    def _read_one(self) -> bool:
        """Return False if the item has failed already."""
        try:
            index, item = next(self._input)  # type: ignore[arg-type]
        except BaseException as error:
            self.input_ended(error)
            return True
        return self.submit_item(index, item)

    def submit_item(self, index: int, item: object) -> bool:
        self.count, pool = index + 1, self.pool
        if not pool.open or self.exhausted:
            return True
        job = JobRecord(
            self._scheduler, self._submitter, index, self._options, self._fn, (item,), pool.context
        )
        if self._recorder is not None:
            try:
                is_stored = self._recorder.look_up(job)
            except BaseException as error:
                pool.stop(error)
                return True
            if is_stored:
                self._resumed += 1
                self._deliver(job)
                return True
        job.submit()
        return job.state not in ENDED

    def input_ended(self, raised: BaseException) -> None:
        self.exhausted, self._submitter.has_input = True, False
        if (error := without_cancellation(raised, self.pool.loop.cancelled)) is None:
            if not self.is_winding_down:  # else `_cut_input` has cancelled the read
                self.pool.stop(stray(raised))
        elif isinstance(error, _END_OF_INPUT):
            if self.reader is not None:
                self.feed()
        elif self.is_winding_down and self.pool.open and is_outcome(error):
            self.pool.errors.append(error)  # it is the call's, once the running jobs have finished
        else:
            self.pool.stop(error)

    def _choose_reload(self) -> Callable[[JobRecord], bool]:
        if (wind_down := self._wind_down) is None:
            return self._reload
        return lambda job: not wind_down.is_due and self._reload(job)

    def _reload(self, job: JobRecord) -> bool:
        """Load the next item into a job that has just returned, keeping its slot.

        A map with no limits but a cap spends nearly all its time here and in `stepping`. If this
        returns False, the job is finished in the ordinary way.
        """
        scheduler, results = self._scheduler, self._results
        if self.count >= results.read_limit or self.exhausted or not scheduler.may_reuse(job):
            return False
        if self._fetcher is not None and not self._fetcher.fetched:
            return False
        results.keep(job)
        if self._on_settled is not None:
            self._tell_user(job)
        if self.pool.open:
            try:
                index, item = next(self._input)  # type: ignore[arg-type]
            except BaseException as error:
                self.input_ended(error)
            else:
                if self._input_is_inert or (self.pool.open and scheduler.may_reuse(job)):
                    scheduler.reuse(job, index)
                    self.count, job.args = index + 1, (item,)
                    return True
                self.submit_item(index, item)
        self._delivered = job
        return False

    def expects_more(self) -> bool:
        return not self.exhausted or self._submitter.pending > 0

    def job_changed(self, job: JobRecord | None) -> None:
        if job is None:
            self._results.fit_to(self._submitter.most)
        if self.reader is not None:
            self.reader.wake()
        if self.reader is not None or self._input is not None:
            self.pool.workers.request_feed()

    def _before_clear(self) -> None:
        """At the limiter's cap and with input left, a map is waiting for the limiter too."""
        submitter = self._submitter
        held_back = submitter.follows_limiter and submitter.used >= self._scheduler.limits.cap
        if self.pool.open and held_back and not submitter.pending and not self.exhausted:
            if self.reader is None and self._recorder is None:
                self._read_one()  # there is no other way to learn whether any input is left
            else:
                self.pool.stop(JobCancelled("the limiter's queue was cleared"))

    # Results

    def job_ended(self, job: JobRecord) -> None:
        error = job.error
        if job is self._delivered:
            self._delivered = None
            return
        is_kept = self._recorder is not None and self._recorder.job_ended(job)
        if job.state == CANCELLED:
            is_left_undone = self._wind_down is not None and self._wind_down.is_due
            if isinstance(error, JobCancelled) and self.pool.open and not is_left_undone:
                self.pool.stop(error)  # it was cancelled by `clear_queue`
            return
        if error is not None and (self._fail_fast or not is_outcome(error)):
            self._stop_for(job, error)
        elif error is not None:
            self._count_failure(job, error)
        if self._wind_down is not None:
            self._wind_down.review()
        if not is_kept:
            self._deliver(job)

    def _stop_for(self, job: JobRecord, error: BaseException) -> None:
        # The items of a batched call share its error, and one note will do.
        is_noted = any(error is e for e in self.pool.errors) and vars(error).get("__notes__")
        if isinstance(error, Exception) and not is_noted:
            note(error, f"raised by the item at index {job.index}")
        self.pool.stop(error)

    def _count_failure(self, job: JobRecord, error: BaseException) -> None:
        if self._failure_log is None:
            has_bar = self._bar is not None
            self._failure_log = FailureLog(self._submitter, limiters_of(self._fn), has_bar)
        self._failure_log.add(job, error)
        if self._wind_down is not None:
            self._wind_down.count_failure(error)

    def _deliver(self, job: JobRecord) -> None:
        """Hand over a job's value or error."""
        if job.error is None:
            self._results.keep(job)
        elif is_outcome(job.error):
            self._results.keep_error(job)
        else:
            return
        if self._on_settled is not None:
            self._tell_user(job)
        job.error = None  # its frames may lead back to this record

    def _tell_user(self, job: JobRecord) -> None:
        try:
            checks.not_coroutine("on_settled", self._on_settled(settled_of(job)))  # type: ignore[misc]
        except BaseException as fault:
            self.pool.stop(fault)


def _enter_scope(stack: ExitStack, scope: Any) -> None:
    if scope not in _used_scopes:  # anyio would let a scope be entered again, on asyncio
        with suppress(RuntimeError):
            stack.enter_context(scope)
            _used_scopes.add(scope)
            return
    raise ValueError(
        "cancel_scope must be a fresh scope for this event loop, got one that has been entered: "
        "make a new one for each call, and leave the entering to runpool"
    )
