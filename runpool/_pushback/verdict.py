"""`on_failure`: what follows a failed attempt.

    whose fault is it?
      |- not the server's     the job's `Retry` decides: BACKING_OFF or FAILED
      '- the server's trouble, or a refusal
           |- tell the circuits, which may open
           '- HELD until a later call is served; or BACKING_OFF; or FAILED

A HELD job is then *set aside* by its circuit, which decides the rest: see `outage/circuit.py`.

A refusal makes no suspect, since a large item may be refused until the small ones are done. A
direct caller's refusal counts if no other call is being served or in flight. An `ExceptionGroup` of
nothing but `RetryAfter`s is the longest of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .._admission.records import BACKING_OFF, FAILED, HELD, Ticket
from .._admission.scheduler import Scheduler
from .._base.errors import RetryAfter
from .._base.raising import chain, is_rejection
from .._base.replies.reading import Reading
from .._base.replies.services import Meaning
from .._values.retry import LONGEST_PAUSE, Retry, delay_after, is_overload, retry_afters
from .failures import Failures, failures_of, own_error
from .listening import pushback_of
from .trouble import Situation, Trouble, source_of

if TYPE_CHECKING:
    from .pushback import Pushback

NO_CREDIT_LASTS = 60.0  # seconds after which the server is asked again, in case someone has paid


class Failure(NamedTuple):
    error: Exception
    reading: Reading  # what the error means
    retry: Retry | None  # None if the job may not run again
    # A transport's reading holds whatever an `on` says, since the user has never seen its errors.
    is_from_transport: bool = False
    request: Failures | None = None  # if the job has failed of its own request: that request's
    is_split: bool = False  # for a batched call: an item may be to blame, so no limit is lowered


@dataclass(slots=True)
class Verdict:
    """What the job is to do next. All but the last field are for `Scheduler.finish`."""

    next_state: str
    error: BaseException
    pause: float | None = None  # seconds for which the job's key, or else its limiter, is to stop
    delay: float = 0  # seconds to back off
    keeps_place: bool = False  # in line
    is_trouble: bool = False  # whether the failure was taken for the server's


def is_final(scheduler: Scheduler, error: Exception, retry: Retry | None) -> bool:
    """Whether there is nothing to decide, so that the error need not even be read."""
    return retry is None and scheduler.listener is None and not retry_afters(error)


def on_failure(scheduler: Scheduler, ticket: Ticket, failure: Failure) -> Verdict:
    """For a RUNNING ticket. `Scheduler.finish` must follow."""
    case = _Case(scheduler, ticket, failure)
    try:
        case.decide()
    except Exception as fault:  # in the user's `on` or `backoff`
        case.verdict.next_state, case.verdict.error = FAILED, chain(fault, failure.error)
    return case.verdict


def pause_for(scheduler: Scheduler, ticket: Ticket, asked: list[RetryAfter]) -> None:
    """A batched call has succeeded, but the server has refused some of its items."""
    if asked and (wait := max(each.seconds for each in asked)) <= LONGEST_PAUSE:
        for each in asked:
            vars(each)["_paused_a_limiter"] = not scheduler.private
        scheduler.listen()
        if (pushback := pushback_of(scheduler)) is not None:
            pushback.paused(ticket, wait)
        scheduler.controls.pause(wait, ticket.key)


class _Case:
    """One failure, while it is being decided. The verdict is FAILED until a step says otherwise."""

    __slots__ = (
        "_asked", "_error", "_failure", "_now", "_reading", "_request", "_retry",
        "_scheduler", "_ticket", "verdict",
    )  # fmt: skip

    def __init__(self, scheduler: Scheduler, ticket: Ticket, failure: Failure) -> None:
        self._scheduler, self._ticket, self._now = scheduler, ticket, scheduler.clock.now()
        self._error, self._reading, self._retry = failure.error, failure.reading, failure.retry
        self._request, self._failure = failure.request, failure
        self._asked = retry_afters(failure.error)
        self.verdict = Verdict(FAILED, failure.error, keeps_place=bool(self._asked))

    def decide(self) -> None:
        wait = self._wait_asked_for()
        if self._request is not None and self._request.was_given_up:
            self._give_up_with_request()
        if wait is not None or self._request is not None:
            self._scheduler.listen()  # these are looked after even with no `Breaker`
        pushback = pushback_of(self._scheduler)
        if pushback is None and self._retry is None:
            return
        failures = failures_of(self._ticket)
        failures.add(self._ticket, self._error, self._retry)
        trouble = None if pushback is None else self._trouble(pushback, wait)
        if pushback is None or trouble is None:
            self._leave_to_retry(failures)
        else:
            self._apply_outage_rule(pushback, trouble, failures)
        if self.verdict.next_state != FAILED and failures.deadline < math.inf:
            self._keep_deadline(failures.deadline)
        if self.verdict.pause:
            self.verdict.delay = 0  # the pause holds it back already, in its place

    def _wait_asked_for(self) -> float | None:
        """The seconds that a `RetryAfter` has named. The innermost limiter pauses for them."""
        if not self._asked:
            return None
        wait, has_limiter = max(each.seconds for each in self._asked), not self._scheduler.private
        if not has_limiter and all(each._paused_a_limiter for each in self._asked):
            # A limiter inside the job has paused, so this map does not. It only waits to retry.
            has_use_for_it = self._retry is not None or self._scheduler.listener is not None
            return wait if has_use_for_it and wait <= LONGEST_PAUSE else None
        for each in self._asked:
            vars(each)["_paused_a_limiter"] = has_limiter  # a subclass may be frozen
        self.verdict.pause = wait if wait <= LONGEST_PAUSE else None
        return wait

    def _give_up_with_request(self) -> None:
        """The job's request has waited for as long as it may, so the job does not wait again."""
        self._retry = self._request = None
        if is_rejection(self._error) and self._ticket.attempt > 1:
            # A job that was tried fails with its own error.
            self.verdict.error = failures_of(self._ticket).error or self._error

    # Whose fault is it?

    def _trouble(self, pushback: Pushback, wait: float | None) -> Trouble | None:
        """None if the failure is not the server's."""
        ticket, reading, has_request = self._ticket, self._reading, self._request is not None
        pushback.heard(ticket, reading)
        pauses = wait is not None
        is_refusal = wait is None and reading.meaning is Meaning.REFUSAL
        if is_refusal and (has_request or pushback.understands_http(ticket)):
            # With no key, the next job may well be for another server.
            wait, pauses = RetryAfter(reading.wait).seconds, ticket.key is not None
        tunings = pushback.judge(ticket, self._error, reading, wait is not None or self._is_sure())
        if tunings is None and wait is None and not has_request:
            if reading.meaning is Meaning.BAD_ITEM and reading.is_reply:
                pushback.circuits.bad_item_replied(ticket, self._now)
            return None
        if wait is not None and wait > LONGEST_PAUSE:
            return Trouble([], None, pauses, ban=wait)
        ban = NO_CREDIT_LASTS if reading.meaning is Meaning.NO_CREDIT else 0
        return Trouble([] if self._failure.is_split else tunings or [], wait, pauses, ban)

    def _is_sure(self) -> bool:
        """Whether a transport has taken the failure for the server's."""
        was_read = self._failure.is_from_transport or self._request is not None
        return was_read and is_overload(None, self._error, self._reading)

    # Not the server's

    def _leave_to_retry(self, failures: Failures) -> None:
        was_last = failures.count_at_once()
        if not was_last and (delay := self._backoff(None)) is not None:
            self.verdict.next_state, self.verdict.delay = BACKING_OFF, delay

    def _backoff(self, wait: float | None) -> float | None:
        """Seconds until the next attempt, or None if the job's `Retry` allows none."""
        if self._retry is None:
            return None
        return delay_after(self._retry, self._ticket.attempt, self._error, self._reading, wait)

    # The server's

    def _apply_outage_rule(self, pushback: Pushback, trouble: Trouble, failures: Failures) -> None:
        verdict = self.verdict
        if trouble.pauses and not self._asked:
            verdict.pause, verdict.keeps_place = trouble.wait, True
        # A `RetryAfter` says that the call did nothing. Any other may have, and `Retry(1)` says
        # not to repeat that.
        may_repeat = failures.attempts > 1 or bool(self._asked)
        delay = self._backoff(trouble.wait) if may_repeat else None
        may_retry = delay is not None or failures.is_carried_over
        circuits = pushback.circuits
        situation = circuits.failed(self._ticket, trouble, self._request, may_retry, self._now)
        if situation.has_given_up:
            failures.give_up()
        elif delay is not None and not (trouble.ban and trouble.pauses):
            verdict.next_state = self._next_state(failures, trouble, situation, delay)
        verdict.is_trouble = True
        verdict.delay = failures.returns_at - self._now
        if failures.is_alone:
            verdict.pause = None
        pushback.paused(self._ticket, (verdict.pause if trouble.pauses else trouble.wait) or 0)

    def _next_state(
        self, failures: Failures, trouble: Trouble, situation: Situation, delay: float
    ) -> str:
        """For a job that may run again, unless this failure counts at once and is its last."""
        now, scope = self._now, situation.scope
        # A caller that is in no map or queue has only its `Retry`, until the breaker opens.
        is_direct = source_of(self._ticket).is_direct and not situation.is_open
        # While the breaker is open, the gap between probes takes the place of a back-off, but
        # not of a wait that the server has named. A wait of 0 names none.
        until = now + (delay if trouble.wait or not situation.was_open else 0)
        if trouble.wait is None:
            failures.wait_after_error(until, trouble.tunings[0] if trouble.tunings else None)
            if is_overtaken := failures.call_number < scope.served:
                failures.overtaken()
            counts_now = is_overtaken or is_direct
        else:
            failures.wait_after_refusal(until, now)
            counts_now = failures.does_refusal_count(trouble.wait, scope, is_direct, now)
        if counts_now and failures.count():
            return FAILED
        only_pauses = situation.is_first_pause and not situation.is_open
        return BACKING_OFF if is_direct or only_pauses else HELD

    def _keep_deadline(self, deadline: float) -> None:
        ticket, limits = self._ticket, self._scheduler.limits
        paused_until = max((ticket.key_state or limits).paused_until, limits.paused_until)
        if max(self._now + self.verdict.delay, paused_until) > deadline:
            self.verdict.next_state = FAILED
        else:
            self._scheduler.expire_at(deadline, ticket, partial(own_error, ticket))
