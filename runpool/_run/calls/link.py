"""The link between a job and the requests that it makes through transports.

A transport runs each request as a job of its own limiter, and an SDK or the job's `Retry` may send
it again. Without the link, each layer would take a slot, count a failure and run a timeout of its
own. With it, the job and its requests have one of each:

- One slot. If both are on one limiter, the job lends its slot: see `Loan`, which this extends.
- One history. A request that is sent anew carries on from the failures of the last.
- One timeout, which stands still while all the requests are in line.
- One cost, which the job may correct.

The first request is charged to the rates in place of the job's start, with the job's `cost` where
it has none. On Redis, a job that has a limited key of its own, other than its request's, does not
lend, and a request that has ended can only be charged more. After a request that is turned away in
line, or cancelled while it is set aside, the job goes on at once, even if its place has been taken.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ..._admission.limits import Correction
from ..._admission.records import ENDED, FAILED, GRANTED, PENDING, Loan
from ..._base.errors import Rejected
from ..._base.raising import is_rejection
from ..._base.replies.reading import Reading
from ..._pushback import Failures
from ..._values.retry import is_overload


class Link(Loan):
    """For one item, through all of its job's attempts."""

    job: Any  # a `JobRecord`

    def __init__(self, job: Any) -> None:
        super().__init__(job)
        self.index = job.index
        # If the latest request has met the server's trouble for good, or has been turned away:
        self._failures: Failures | None = None
        self._failed_key: Hashable = None
        self._history: Failures | None = None  # the same, for the request that may repeat it
        self._live: dict[Any, Failures | None] = {}  # the requests: see `request_failed`
        self.requests_made = 0
        self._latest: Any = None  # that has begun
        self._correct: Correction | None = None  # for its cost, once it has ended
        self._timeout_paused: ExitStack | None = None

    def is_current(self) -> bool:
        return bool(self.job.stands_for(self.index))

    # What a request tells it

    def add(self, request: Any) -> None:
        if self._history is not None:
            self._history.carry_over_to(request)
        self._live[request] = None
        self.requests_made += 1
        self._failures = self._history = None

    def request_failed(self, request: Any, trouble: Failures | None) -> None:
        """An attempt has. `trouble` is the request's failures, if this one was the server's."""
        self._live[request] = trouble

    def left_line(self, request: Any) -> None:
        if request.state == GRANTED:
            self._latest, limits = request, request.scheduler.limits
            self._correct = limits.correction_for(request) if limits.counts_units else None
        elif isinstance(request.error, Rejected) and request.error.reason == "unavailable":
            self._failures = Failures.of_one_turned_away()
        self.review()

    def review(self) -> None:
        """A request has changed state. Any thread may call."""
        for request in [each for each in list(self._live) if each.state in ENDED]:
            trouble = self._live.pop(request, None)
            if trouble is not None and request.state == FAILED:
                self._failures = self._history = trouble
                self._failed_key = request.key
        self._review_timeout()

    # What the job asks of it

    def is_only_waiting(self, made_before: int) -> bool:
        """Whether it has made requests since it had made that many, and all are still in line."""
        waiting = sum(each.state in PENDING for each in list(self._live))
        return 0 < waiting == self.requests_made - made_before

    def take_failed_request(self, error: Exception, reading: Reading) -> Failures | None:
        """The job has failed. If that is of its latest request, give that request's failures."""
        if not self.is_current():
            return None
        failures, self._failures = self._failures, None
        if failures is None or not (is_rejection(error) or is_overload(None, error, reading)):
            return None
        if not failures.was_given_up:
            self._give_job_the_key()
        return failures

    def _give_job_the_key(self) -> None:
        """Else the successes of other servers would count against a job whose own is down."""
        job, scheduler = self.job, self.job.scheduler
        # Limits by key would then apply to the job, which is right only where it can lend them.
        can_lend = job in scheduler.loans and not scheduler.limits.answers_later
        is_safe = can_lend or not scheduler.limits.key_rules.limits_keys
        if job.key is None and self._failed_key is not None and is_safe:
            scheduler.give_key(job, self._failed_key)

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

    # The timeout

    def _review_timeout(self) -> None:
        """Stop it while all of the job's requests are in line."""
        guard, loop = self.job.guard, self.job.scheduler.loop
        if self._timeout_paused is not None or (guard is not None and guard.timeout is not None):
            with suppress(RuntimeError):  # a request has outlived its job's loop
                self._set_timeout() if loop.is_current() else loop.post(self._set_timeout)

    def _set_timeout(self) -> None:
        job, live = self.job, list(self._live)
        all_wait = bool(live) and all(each.state in PENDING for each in live)
        if not all_wait and self._timeout_paused is not None:
            self._timeout_paused.close()
            self._timeout_paused = None
        elif all_wait and self._timeout_paused is None and self.is_current():
            self._timeout_paused = ExitStack()
            self._timeout_paused.enter_context(job.guard.timeout_paused())
