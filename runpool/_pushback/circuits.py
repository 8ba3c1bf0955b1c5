"""Which circuits a call passes through, and what each is told when it is served or fails.

A call is in up to three scopes: its key, its map or queue, and its limiter. Each scope gets a
circuit when it first needs one. A failed job belongs to just one of them, its *own* circuit: that
of its key if it has one, and else the *wider* one, which is nearly always the limiter's.
"""

from __future__ import annotations

from itertools import count

from .._admission.records import Loan, Scope, Ticket
from .._admission.scheduler import Scheduler
from .._values.pushback import GIVE_UP
from .failures import Failures, failures_of, is_worth_waiting_for
from .outage.circuit import Circuit
from .outage.standing import Tools
from .outage.timing import began
from .pacing import PacedCircuit
from .trouble import Situation, Trouble

KEYS_REMEMBERED = 10_000  # of those that have been served


class Circuits:
    def __init__(self, scheduler: Scheduler, tools: Tools) -> None:
        self._total, self._loans, self._tools = scheduler.total, scheduler.loans, tools
        self.next_call_number = count(1).__next__  # calls are numbered in the order of sending
        self._served_keys: dict[int, None] = {}  # hashes, so that no key is kept alive

    def of_scope(self, scope: Scope) -> PacedCircuit:
        if not isinstance(scope.listener_state, PacedCircuit):
            scope.listener_state = PacedCircuit(scope, self._tools)
        return scope.listener_state

    def of(self, ticket: Ticket) -> list[PacedCircuit]:
        """Those that exist, the narrowest first."""
        key, source = ticket.key_state, ticket.submitter
        found = key and key.listener_state, source.listener_state, self._total.listener_state
        return [each for each in found if isinstance(each, PacedCircuit)]

    def own(self, ticket: Ticket) -> Circuit:
        return self._wider(ticket) if ticket.key_state is None else self.of_scope(ticket.key_state)

    def _wider(self, ticket: Ticket) -> Circuit:
        """What one map's `Adaptive` takes for an outage need not stop a limiter's other users."""
        is_limiters = self._tools.has_breaker or self._total.adaptive is not None
        is_maps = not is_limiters and ticket.submitter.adaptive is not None
        return self.of_scope(ticket.submitter if is_maps else self._total)

    # A call is served

    def note_served(self, ticket: Ticket, loan: Loan | None = None) -> None:
        """With a `loan`, the success may count for only some of the ticket's scopes."""
        for scope in (ticket.key_state, ticket.submitter, self._total):
            is_news = scope is not None and ticket.call_number > scope.served
            if scope is not None and is_news and (loan is None or loan.counts(ticket, scope)):
                scope.served = ticket.call_number
        if ticket.key is not None:
            if len(keys := self._served_keys) >= KEYS_REMEMBERED:
                self._served_keys = keys = dict.fromkeys(list(keys)[len(keys) // 2 :])
            keys[hash(ticket.key)] = None

    def bad_item_replied(self, ticket: Ticket, now: float) -> None:
        """An attempt has failed by the item's own fault, which shows that the server works."""
        self.note_served(ticket)
        for circuit in reversed(self.of(ticket)):
            circuit.served(ticket.call_number, now)

    # A call fails

    def failed(
        self,
        ticket: Ticket,
        trouble: Trouble,
        request: Failures | None,
        may_retry: bool,
        now: float,
    ) -> Situation:
        """`request` has the failures of the job's own request, if that is what has failed."""
        is_echo = self._number_failed_call(ticket, request)
        own, failures = self._own_with_parent(ticket), failures_of(ticket)
        circuits = self.of(ticket)
        was_open = any(each.is_open for each in circuits)
        is_probe = any(each.probe is ticket for each in circuits)
        failures.add_trouble(ticket.call_number, trouble.wait is not None, is_probe, request)
        own.failed(ticket, trouble.wait, now)

        is_first_pause = False
        if trouble.ban and trouble.pauses:
            own.ban(trouble.ban, now)
            return Situation(own.scope, was_open, True, False, False)
        if trouble.wait is None or not failures.is_alone:  # else it says nothing about the server
            is_first_pause = self._is_first_pause(ticket, trouble, own, now)
            for tuning in () if was_open else trouble.tunings:
                tuning.failed(ticket, trouble.wait, may_retry, now)
            if not (is_first_pause or is_echo):
                self._add_to_rows(ticket, own, now)
        if trouble.ban:
            self._ban_if_open(circuits, own, trouble.ban, was_open, now)
        is_open = any(each.is_open for each in circuits)
        has_given_up = any(each.has_given_up for each in circuits)
        return Situation(own.scope, was_open, is_open, has_given_up, is_first_pause)

    def _number_failed_call(self, ticket: Ticket, request: Failures | None) -> bool:
        """Return whether the failure only echoes that of a request on this same limiter."""
        if request is not None and ticket in self._loans:
            ticket.call_number = request.call_number  # it is the same call, and has been heard of
            return True
        # It has none if it started before there was any pushback.
        ticket.call_number = ticket.call_number or self.next_call_number()
        return False

    def _own_with_parent(self, ticket: Ticket) -> Circuit:
        wider, own = self._wider(ticket), self.own(ticket)
        if (key := ticket.key_state) is not None:
            own.parent = wider
            own.was_ever_served = key.succeeded > 0 or hash(key.key) in self._served_keys
        return own

    def _is_first_pause(self, ticket: Ticket, trouble: Trouble, own: Circuit, now: float) -> bool:
        """A healthy server that asks for a pause may refuse every call in flight. That is no
        outage, unless it refuses again once the pause is over."""
        if not (trouble.wait and trouble.pauses):
            return False
        return began(ticket, now) < own.first_pause_ends(now + trouble.wait)

    def _add_to_rows(self, ticket: Ticket, own: Circuit, now: float) -> None:
        number, wider = ticket.call_number, own.parent
        # A suspect's failure is no news, and nor is that of a call which has been overtaken.
        is_news = is_worth_waiting_for(ticket) and number > own.scope.served
        if is_news:
            own.add_to_row(number, number, now)
        own.remember(now + GIVE_UP)
        if wider is None:
            return
        # A key counts once for its limiter, and not at all if others have been served meanwhile.
        if wider.probe is ticket or (is_news and own.row_from > wider.scope.served):
            wider.failed(ticket, None, now)
            # One key alone must never open it. The tuple keeps a key from passing for a call.
            wider.add_to_row((hash(ticket.key),), number, now, at_least=2)

    def _ban_if_open(
        self, circuits: list[PacedCircuit], own: Circuit, ban: float, was_open: bool, now: float
    ) -> None:
        """One reply of no credit may be about one item. Enough to open a breaker are believed."""
        for each in circuits:
            if each.is_open and (each is own or not was_open):
                each.ban(ban, now)
