"""What one batch's call comes to: a result for each item, a later batch for some, or two halves.

`batch.py` sees to it that some task makes the call. This file is the call.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from ..._base.errors import RetryAfter
from ..._base.replies.reading import Reading
from ..._base.replies.services import PUSHBACK, Meaning
from ..._pushback import Failures, carry_on, failures_of, pause_for, pushback_of
from ..._values.retry import On, is_to_split, retry_afters
from ..attempt import reading_of
from ..calls.call import Call
from ..tasks.stepping import awaited
from .items import Caller, History, one_for_each


class Sending:
    """The attempts of one job. It is that job's `Shared` work."""

    def __init__(
        self,
        fn: Callable[[list[Any]], Awaitable[Any]],
        split: On | None,
        callers: dict[Caller, None],
        split_from: Failures | None,
    ) -> None:
        """`split_from` has the failure of the whole batch, if this is a part of one."""
        self._fn, self._split, self._callers, self.split_from = fn, split, callers, split_from
        self.sent: list[Caller] = []  # those whose items were in the latest attempt
        self.results: list[Any] | None = None  # of that attempt, once `fn` has given them
        self.is_to_split = False
        self._has_returned = False
        self._began = 0.0
        self._failures: Failures | None = None  # the job's, which its ticket forgets as it ends
        self._head_start = 0  # the attempts that some item had used up before this job

    def __len__(self) -> int:
        return len(self._callers)

    def forget(self) -> None:
        """The job has ended, and its items must not be kept alive."""
        self.sent, self.results, self._callers, self._failures = [], None, {}, None

    async def send(self, job: Call) -> None:
        self.sent, self.results, self._has_returned = list(self._callers), None, False
        if job.attempt == 1:
            self._begin(job)
        returned = await awaited(self._fn, self._fn([each.item for each in self.sent]))
        self._has_returned = True
        self.results = one_for_each(returned, len(self.sent), self._fn)
        if any(isinstance(each, Exception) for each in self.results):
            self._turned_away(job, self.results)

    def _begin(self, job: Call) -> None:
        """The job carries on from its items' history, so that none has more attempts than it may.

        It is a suspect if each item has met trouble while others were served. So is one that is
        alone after a split, once the server has served a call sent after its whole batch's.
        """
        self._began = job.scheduler.clock.now()
        counts = [each.attempts_used for each in self.sent]
        served = (job.key_state or job.scheduler.total).served
        is_overtaken = self.split_from is not None and 0 < self.split_from.call_number < served
        are_suspects = all(each.history and each.history.was_servers_trouble for each in self.sent)
        is_suspect = are_suspects or (is_overtaken and len(counts) == 1)
        if is_suspect or any(counts):
            self._head_start = max(counts)
            self._failures = carry_on(job, self._head_start, is_suspect=is_suspect)

    # Errors among the results

    def _turned_away(self, job: Call, results: list[Any]) -> None:
        errors = {id(each): each for each in results if isinstance(each, Exception)}
        readings = {number: reading_of(job, error) for number, error in errors.items()}
        is_none_served = all(id(each) in errors for each in results)
        if is_none_served and all(_is_servers(job, errors[n], readings[n]) for n in errors):
            self._has_returned = False  # it has had no effect
            raise errors[max(errors, key=lambda n: _wait_of(job, errors[n], readings[n]) or 0)]
        asked: list[RetryAfter] = []
        for caller, error in zip(self.sent, results, strict=True):
            if id(error) in errors:
                self._back_off(job, caller, error, readings[id(error)])
                # One that is refused again while others are served waits alone.
                if caller.history is None or caller.history.refusals <= 1:
                    asked += retry_afters(error)
        pause_for(job.scheduler, job, asked)

    def _back_off(self, job: Call, caller: Caller, error: Exception, reading: Reading) -> None:
        if (retry := job.retry) is not None:
            caller.history = history = caller.history or History(self._began)
            history.count(self._counted_here(job))
            wait, now = _wait_of(job, error, reading), job.scheduler.clock.now()
            history.was_servers_trouble = wait is None and _is_servers(job, error, reading)
            caller.delay = history.delay_after(retry, error, reading, wait, now)

    def _counted_here(self, job: Call) -> int:
        """How many attempts this job's own failures have used up."""
        if self._failures is None and job.failures is not None:
            self._failures = failures_of(job)
        return 0 if self._failures is None else self._failures.counted - self._head_start

    # The call has failed

    def ends_with(self, job: Call, error: Exception, reading: Reading) -> bool:
        """Whether the job must not be retried: it has had its effects, or its halves are next."""
        may_split = self.results is None and not self._has_returned and len(self.sent) > 1
        if may_split and self._split is not None:
            is_named_by_on = reading.meaning is Meaning.UNKNOWN and _is_servers(job, error, reading)
            self.is_to_split = is_to_split(self._split, error, reading, is_named_by_on)
        if self.is_to_split:
            self.split_from = self.split_from or failures_of(job)
        return self.is_to_split or self._has_returned

    def may_go_again(self, job: Call, caller: Caller) -> bool:
        """After the job has failed: whether that was for another item's sake, which had fewer
        attempts left. If so, this counts the attempts that the caller's item has had in it."""
        failures = self._failures
        if failures is None or not self._head_start or failures.was_given_up:
            return False
        if failures.counted < failures.attempts:
            return False
        caller.history = history = caller.history or History(self._began)
        history.count(self._counted_here(job))
        return history.used < failures.attempts and not self._has_returned


def _is_servers(job: Call, error: Exception, reading: Reading) -> bool:
    """Whether it is a refusal or the server's trouble, in itself or by the user's `on`."""
    if retry_afters(error) or reading.meaning in PUSHBACK:
        return True
    pushback = pushback_of(job.scheduler)
    return pushback is not None and pushback.judge(job, error, reading, False) is not None


def _wait_of(job: Call, error: Exception, reading: Reading) -> float | None:
    """None unless it is a refusal that uses up no attempt."""
    if asked := retry_afters(error):
        return max(each.seconds for each in asked)
    pushback = pushback_of(job.scheduler)
    is_heard = pushback is not None and pushback.understands_http(job)
    is_refusal = is_heard and reading.meaning is Meaning.REFUSAL
    return RetryAfter(reading.wait).seconds if is_refusal else None
