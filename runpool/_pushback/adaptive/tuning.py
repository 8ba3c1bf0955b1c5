"""Tells a scope's `Tuner` about its tickets, and which of their failures it may learn from.

A bad item can fail just as an overloaded server makes a good one fail, and must not lower the limit
for long. Only a retry that succeeds shows that the server was at fault. So of retries that fail in
a row only the first is heard of, and after a few of them the limit is cut at most once more.
"""

from __future__ import annotations

from ..._admission.records import Counted, Scope, Ticket
from ..._values.pushback import Adaptive
from ..failures import failures_of
from .tuner import Tuner

MARGIN = 2  # a job may fail this many times as often, and as long, as any that then succeeded
DOUBT = 3  # retries that fail in a row


def _is_retry(ticket: Ticket) -> bool:
    return ticket.failures is not None and (
        ticket.attempt > 1 or failures_of(ticket).is_carried_over
    )


class Tuning:
    def __init__(self, scope: Scope, adaptive: Adaptive, give_up: float, now: float) -> None:
        self.scope, self.adaptive, self.tuner = scope, adaptive, Tuner(adaptive.min, adaptive.max)
        self.limit, self.is_paced = self.tuner.limit, False  # as last applied
        self.calls: dict[Ticket, int] = {}  # the tuner's number for each ticket in flight
        self._most_failures = 0  # of any job that then succeeded
        self._give_up, self.served_at = give_up, now
        self.patience = 0.0  # seconds for which a server that serves nobody may be renewing a quota
        self._has_failed = False  # since then
        self._failed_retries = 0  # since one succeeded
        self._key_served: int | None = None  # hashes, so that no key is kept alive
        self._key_failed: int | None = None

    @property
    def extra_attempts(self) -> int:
        """The search draws refusals on purpose. A cut shows that it has, before any retry does."""
        return MARGIN * max(self._most_failures, self.tuner.has_cut)

    @property
    def patient_until(self) -> float:
        return self.served_at + self.patience

    def started(self, ticket: Ticket, now: float) -> None:
        self.tuner.weigh(self.scope.size(ticket))
        self.calls[ticket] = self.tuner.started(now, self.scope.load)

    def served(self, ticket: Ticket, now: float) -> None:
        if is_retry := _is_retry(ticket):
            self._failed_retries = 0
            self._most_failures = max(self._most_failures, failures_of(ticket).counted + 1)
        if self._has_failed:
            self._has_failed, silence = False, now - self.served_at
            self.patience = min(max(self.patience, MARGIN * silence), self._give_up)
        self._key_served, self.served_at = hash(ticket.key), now
        if (call := self.calls.pop(ticket, None)) is not None:
            self.tuner.succeeded(call, ticket.started, now, is_retry)  # type: ignore[arg-type]

    def failed(self, ticket: Ticket, wait: float | None, may_retry: bool, now: float) -> None:
        self._has_failed = True
        if ticket not in self.calls or ticket.started is None or not self._is_about(ticket):
            return
        timed_out, is_retry = isinstance(failures_of(ticket).error, TimeoutError), _is_retry(ticket)
        self._failed_retries += is_retry
        if wait is None and is_retry and self._failed_retries > 1:
            return
        # With no retry to tell, an item that hangs is known by the others' being served quickly.
        if timed_out and not may_retry and self.tuner.is_a_hang(now - ticket.started):
            return
        needs_proof = wait is None and may_retry and self._failed_retries >= DOUBT
        self.tuner.refused(self.calls.pop(ticket), now, wait, timed_out, needs_proof)

    def drop(self, ticket: Ticket) -> None:
        if (call := self.calls.pop(ticket, None)) is not None:
            self.tuner.dropped(call)

    def taken_back(self, ticket: Ticket, now: float) -> None:
        if (call := self.calls.pop(ticket, None)) is not None:
            self.tuner.taken_back(call)
        self.is_paced = self.tuner.next_start > now

    def ignore_silence(self, now: float) -> None:
        """It has been given up on, so it was no quota's, and must not add to our patience."""
        self.served_at = now

    def _is_about(self, ticket: Ticket) -> bool:
        """Whether this ticket's failure says something about the whole scope, not just its key.

        It does if that key is the only one, or the latest to be served, which it is about as often
        as its share of the traffic. It does too if the failure before it was another key's.
        """
        if ticket.key_state is None or not isinstance(scope := self.scope, Counted):
            return True
        before, self._key_failed = self._key_failed, (key := hash(ticket.key))
        is_only = ticket.key_state.users >= scope.active + scope.pending
        return is_only or key == self._key_served or before not in (None, key)
