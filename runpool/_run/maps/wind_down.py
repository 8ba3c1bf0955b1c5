"""How a map ends gently, at `max_failures` or for a `Stop`.

It reads no more, and drops the jobs that wait. Those that run are left to finish, and then the map
stops its pool as usual. A job that is only waiting for a call of its own is cancelled, and so is
every job once the grace is over.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import anyio

from ..._base.errors import JobCancelled
from ..._base.loops import protected
from ..._base.raising import in_one_line
from ..._values.stop import Stop, listen, stop_listening
from ..calls.inner import InnerCalls
from ..tasks.pool import Pool

_LOOK_EVERY = 0.05  # seconds. Other limiters do not tell a map when one of its calls has to wait.


class WindDown:
    def __init__(
        self, pool: Pool, max_failures: int | None, stop: Stop | None, cut_input: Callable[[], None]
    ) -> None:
        self.has_begun = False
        self.cause: BaseException | None = None  # the latest failure, from `max_failures` on
        self._pool, self._stop, self._cut_input = pool, stop, cut_input
        self._max_failures, self._failures = max_failures, 0
        self._grace_ends = math.inf
        self._inner = pool.submitter.inner_calls = InnerCalls(lambda: self.is_due)

    def __enter__(self) -> None:
        if self._stop is not None:
            listen(self._stop, self._on_request)

    def __exit__(self, *_: object) -> None:
        self._inner.clear()
        self._pool.submitter.inner_calls = None
        if self._stop is not None:
            stop_listening(self._stop, self._on_request)

    @property
    def is_due(self) -> bool:
        return self.has_begun or (self._stop is not None and self._stop.requested)

    def why(self) -> str:
        if self.cause is None:
            return "the batch was asked to stop"
        reached = f"the batch reached max_failures={self._max_failures}"
        return f"{reached}, and the latest failure was {in_one_line(self.cause)}"

    def count_failure(self, error: BaseException) -> None:
        """`review` must follow."""
        if self._max_failures is not None and (self._pool.open or self._pool.complete):
            self._failures += 1
            if self._failures >= self._max_failures:
                self.cause, self._pool.allows_retries = error, False
                self._begin()

    def review(self) -> None:
        """The map calls this before any job starts."""
        pool = self._pool
        if not (self.is_due and pool.open):
            return
        self._begin()
        if pool.submitter.pending or pool.submitter.starting:
            pool.scheduler.withdraw_all(pool.submitter, "the batch is ending")
        if pool.scheduler.clock.now() >= self._grace_ends:
            pool.stop()

    def pool_is_stopping(self) -> None:
        """A request may have come so lately that nothing has acted on it yet."""
        if self.is_due and self._pool.open:
            self._begin()

    def _begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._cut_input()
            self._cancel_those_that_only_wait()
            self._pool.start_helper(self._keep_looking, "runpool wind-down")

    def _cancel_those_that_only_wait(self) -> None:
        for job in self._inner.jobs_that_only_wait():
            if not job.guard.used:
                job.interrupt(JobCancelled("the batch is ending"))

    @protected
    async def _keep_looking(self) -> None:
        while self._pool.open:
            left = self._grace_ends - self._pool.scheduler.clock.now()
            await anyio.sleep(min(max(left, 0.001), _LOOK_EVERY))
            self._cancel_those_that_only_wait()
            self.review()

    def _on_request(self, grace: float) -> None:
        """From any thread, or a signal's handler in the middle of anything."""

        def on_loop() -> None:
            self._grace_ends = min(self._grace_ends, self._pool.scheduler.clock.now() + grace)
            self._pool.workers.request_feed()

        with suppress(RuntimeError):  # the map has just ended, and its loop too
            self._pool.loop.post(on_loop)
