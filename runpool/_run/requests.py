"""A request belongs to the job that makes it. This is what the job knows of its requests.

A transport runs each request as a job of its own limiter, and an SDK or the job's `Retry` may send
it again. Without this record, each layer would count the same failure afresh. For the slot that the
two share, see `Moves._lend`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from .._admission.limits import Correction
from .._admission.records import ENDED, GRANTED, PENDING
from .._base.errors import Rejected
from .._pushback.failures import Failures


class Requests:
    """Those of one item, through all of its job's attempts."""

    def __init__(self, job: Any) -> None:
        self.job, self.index = job, job.index
        # If the latest has met the server's trouble for good, or been turned away: its failures.
        self.failures: Failures | None = None
        self.failed_key: Hashable = None  # that request's
        self._history: Failures | None = None  # the same, for the request that may repeat it
        self._live: list[Any] = []
        self._latest: Any = None  # that has begun
        self._correct: Correction | None = None  # for its cost, once it has ended
        self._timeout_paused: ExitStack | None = None

    def add(self, request: Any) -> None:
        if self._history is not None:
            request.failures, self._history = self._history.carried_over(), None
        self._live.append(request)
        self.failures = None

    def left_line(self, request: Any) -> None:
        if request.state == GRANTED:
            self._latest, limits = request, request.scheduler.limits
            self._correct = limits.correction_for(request) if limits.counts_units else None
        elif isinstance(request.error, Rejected) and request.error.reason == "unavailable":
            self.failures = Failures(is_suspect=False)
            self.failures.was_given_up = True
        self.review()

    def has_failed(self, failures: Failures, key: Hashable) -> None:
        self.failures = self._history = failures
        self.failed_key = key

    def review(self) -> None:
        """Stop the job's timeout while all of its requests are in line. Any thread may call."""
        self._live = [each for each in self._live if each.state not in ENDED]
        guard, loop = self.job.guard, self.job.scheduler.loop
        if self._timeout_paused is not None or (guard is not None and guard.timeout is not None):
            with suppress(RuntimeError):  # a request has outlived its job's loop
                self._set_timeout() if loop.is_current() else loop.post(self._set_timeout)

    def _set_timeout(self) -> None:
        job, live = self.job, self._live
        all_wait = bool(live) and all(each.state in PENDING for each in live)
        if not all_wait and self._timeout_paused is not None:
            self._timeout_paused.close()
            self._timeout_paused = None
        elif all_wait and self._timeout_paused is None and self.is_current():
            self._timeout_paused = ExitStack()
            self._timeout_paused.enter_context(job.guard.timeout_paused())

    def is_current(self) -> bool:
        return self.job.stands_for(self.index)  # type: ignore[no-any-return]

    def correct_cost(self, amounts: Mapping[str, float]) -> bool:
        """Correct the latest request. Return False if the job's own limiter should hear of it."""
        request, correct = self._latest, self._correct
        if correct is None or not self.is_current():
            return False
        scheduler = request.scheduler
        if scheduler is not self.job.scheduler:
            try:
                scheduler.limits.check_units(amounts)
            except ValueError:
                return False
        scheduler.call(lambda: scheduler.correct_cost(request, amounts, correct))
        return scheduler is self.job.scheduler or not self.job.scheduler.limits.counts_units
