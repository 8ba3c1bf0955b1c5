"""The scheduler's listener. It carries each call to the circuits and tuners of its scopes."""

from __future__ import annotations

from itertools import count
from random import Random
from typing import NamedTuple

from .._admission.records import (
    BACKING_OFF,
    FAILED,
    HELD,
    RUNNING,
    SUCCEEDED,
    Scope,
    Ticket,
)
from .._admission.scheduler import Scheduler
from .._base.replies.reading import Reading, Reply
from .._base.replies.services import Meaning
from .._values.pushback import GIVE_UP, Adaptive, Breaker
from .._values.retry import is_overload
from .failures import Failures
from .holds import LONG, Holds
from .outage import Circuit, Tools, began
from .pacing import PacedCircuit
from .quota import is_usable
from .tuning import Tuning
from .waiting import source_of

KEYS_REMEMBERED = 10_000  # of those that have answered


class Trouble(NamedTuple):
    """A failure that is the server's."""

    tunings: list[Tuning]  # those that it means overload to
    wait: float | None  # for a refusal: the seconds that it has named
    pauses: bool  # whether it speaks for the job's whole key, limiter or map, and not just the job
    lasts: float  # for one that is not worth waiting out: seconds for which to fail jobs unsent
    below: Failures | None  # if it is that of the job's own request: the request's failures


class Pushback:
    def __init__(self, scheduler: Scheduler, breaker: Breaker | None = None) -> None:
        self._scheduler, self._total, self._breaker = scheduler, scheduler.total, breaker
        self.holds = holds = Holds(scheduler)
        numbers = breaker or Breaker(())
        self._tools = Tools(scheduler, scheduler.controls, holds, numbers, bool(breaker), Random(0))
        self._next_number = count(1).__next__
        self._answered_keys: dict[int, None] = {}  # hashes, so that no key is kept alive

    def _circuit(self, scope: Scope) -> PacedCircuit:
        scope.notes = circuit = scope.notes or PacedCircuit(scope, self._tools)
        return circuit

    def _circuits(self, ticket: Ticket) -> list[PacedCircuit]:
        """The narrowest first."""
        scopes = ticket.key_state, ticket.submitter, self._total
        return [each.notes for each in scopes if each is not None and each.notes is not None]

    def _wider_circuit(self, ticket: Ticket) -> Circuit:
        """What one map's `Adaptive` takes for an outage need not stop a limiter's other users."""
        is_limiters = self._breaker or self._total.adaptive or ticket.submitter.adaptive is None
        return self._circuit(self._total if is_limiters else ticket.submitter)

    # A failed attempt

    def understands_http(self, ticket: Ticket) -> bool:
        """Whether the ticket is under a `Breaker` or an `Adaptive` that was given no `on`."""
        settings = [each.tuning.adaptive for each in self._circuits(ticket) if each.tuning]
        return any(each is not None and each.on is None for each in [self._breaker, *settings])

    def judge(
        self, ticket: Ticket, error: Exception, reading: Reading, is_certain: bool
    ) -> list[Tuning] | None:
        """None if the error is not the server's trouble. Else the tuners that it means overload to.

        With `is_certain`, it is so whatever an `on` says. This calls users' `on` functions, so it
        may raise anything.
        """

        def counts(settings: Adaptive | Breaker) -> bool:
            return is_certain or is_overload(settings.on, error, reading)

        tunings = [each.tuning for each in self._circuits(ticket) if each.tuning is not None]
        tunings = [each for each in tunings if counts(each.adaptive)]
        if tunings or (self._breaker and counts(self._breaker)):
            return [] if reading.meaning is Meaning.NO_CREDIT else tunings
        return None

    def heard(self, ticket: Ticket, reading: Reading) -> None:
        """A running attempt has had a reply. A commit must follow."""
        circuits, (meaning, _, reply) = self._circuits(ticket), reading
        is_explained = reply is not None and self._read_quotas(ticket, reply, meaning, circuits)
        # A quick 404 says nothing about run times, nor a spent quota about any other limit.
        if is_explained or meaning is Meaning.BAD_ITEM:
            for circuit in circuits:
                if circuit.tuning is not None:
                    circuit.tuning.drop(ticket)

    def _read_quotas(
        self, ticket: Ticket, reply: Reply, meaning: Meaning, circuits: list[PacedCircuit]
    ) -> bool:
        """They pace the ticket's key, or if it has none, the widest scope with an `Adaptive`.

        Return whether the reply is a refusal that they explain.
        """
        now, tuning = self._scheduler.clock.now(), None
        for circuit in circuits:
            circuit.note_origin(reply.origin, now)
            if circuit.tuning is not None and circuit.tuning.adaptive.on is None:
                tuning = circuit.tuning
        if tuning is None or ticket not in tuning.calls:
            return False
        if not (named := [each for each in reply.headers.quotas() if is_usable(each)]):
            return False
        circuit = self._circuit(ticket.key_state or tuning.scope)
        circuit.note_origin(reply.origin, now)
        is_refusal = meaning is Meaning.REFUSAL  # a quota that only refusals name can't be followed
        if circuit.has_many_origins or (is_refusal and not circuit.quotas):
            return False
        return circuit.heard(ticket, named, tuning, now).explains(named) and is_refusal

    def answered(self, ticket: Ticket) -> None:
        """An attempt has failed by the item's own fault, which shows that the server works."""
        self._note_served(ticket)
        for circuit in reversed(self._circuits(ticket)):
            circuit.served(ticket.call_number, self._scheduler.clock.now())

    def failed(self, ticket: Ticket, trouble: Trouble, delay: float | None) -> str:
        """Give the ticket's next state. `Scheduler.finish` must follow.

        `delay` is the back-off, or None if there is no retry.
        """
        tunings, wait, pauses, lasts, below = trouble
        now, failures = self._scheduler.clock.now(), ticket.failures
        # If its request was on this limiter too, it is the same call, and has been heard of.
        is_echo = below is not None and ticket in self._scheduler.loans
        if below is not None:
            failures.is_suspect |= below.is_suspect
            ticket.call_number = below.call_number if is_echo else ticket.call_number
        failures.call_number = ticket.call_number = ticket.call_number or self._next_number()
        own = self._own_circuit(ticket)
        circuits = self._circuits(ticket)
        was_open = any(each.is_open for each in circuits)
        is_probe = any(each.probe is ticket for each in circuits)
        failures.was_probe = is_probe = is_probe or (below is not None and below.was_probe)
        own.failed(ticket, failures.error, wait, now)
        if lasts and pauses:
            own.ban(lasts, now)
            return FAILED
        is_first_wait = False  # then every call in flight may be refused, by a healthy server
        if wait is None or not failures.is_alone:
            may_retry = delay is not None or failures.is_carried_over
            if wait and pauses:
                own.first_wait_ends = min(own.first_wait_ends, now + wait)
                is_first_wait = began(ticket, now) < own.first_wait_ends
            for tuning in () if was_open else tunings:
                tuning.failed(ticket, failures.error, wait, may_retry, now)
            if not (is_first_wait or is_echo):
                self._add_to_rows(ticket, own, now)
        for each in circuits if lasts else ():
            if each.is_open and (each is own or not was_open):
                each.ban(lasts, now)
        failures.was_given_up = any(each.has_given_up for each in circuits)
        if delay is None or failures.was_given_up:
            return FAILED

        is_open = any(each.is_open for each in circuits)
        is_direct = source_of(ticket).is_direct and not is_open
        is_overtaken = ticket.call_number < own.scope.served
        failures.was_refused = wait is not None
        failures.tuning = tunings[0] if tunings and wait is None else None
        failures.due = failures.returns_at = now + (delay if wait or not was_open else 0)
        if wait is None:
            failures.owes |= not is_probe
            counts_now = is_overtaken or is_direct
        else:
            counts_now = failures.refused(wait, own.scope, is_direct, now)
            failures.owes |= counts_now
        if is_overtaken and wait is None:
            failures.overtaken()
        if counts_now and failures.count():
            return FAILED
        return BACKING_OFF if is_direct or (is_first_wait and not is_open) else HELD

    def _own_circuit(self, ticket: Ticket) -> Circuit:
        wider = self._wider_circuit(ticket)
        if (key := ticket.key_state) is None:
            return wider
        own = self._circuit(key)
        has_answered = key.succeeded or hash(key.key) in self._answered_keys
        own.parent, own.is_unknown = wider, not has_answered and self._total.succeeded > 0
        return own

    def _add_to_rows(self, ticket: Ticket, own: Circuit, now: float) -> None:
        number, wider = ticket.call_number, own.parent
        if is_news := not ticket.failures.is_suspect and number > own.scope.served:
            own.add_to_row(number, number, now)
        own.remember(now + GIVE_UP)
        # A key counts once for its limiter, and not at all if others have been served meanwhile.
        if wider and (wider.probe is ticket or (is_news and own.row_from > wider.scope.served)):
            wider.failed(ticket, ticket.failures.error, None, now)
            wider.add_to_row((hash(ticket.key),), number, now, at_least=2)

    def paused(self, ticket: Ticket, seconds: float) -> None:
        if seconds >= LONG:
            scope, now = ticket.key_state or self._total, self._scheduler.clock.now()
            self.holds.explain(scope, "pause", "it has asked for a pause", now + seconds, now)

    # `Listener`

    def arriving(self, ticket: Ticket, now: float) -> Exception | bool:
        circuits = self._circuits(ticket)
        for circuit in circuits if ticket.key is not None else ():
            if circuit.quotas and circuit.scope.key is None:
                circuit.note_origin(ticket.key, now)  # a spent quota would keep us from finding out
        opened = [each for each in circuits if each.is_open]
        for circuit in opened:
            if circuit.probe and (
                circuit.probe is ticket.lender or self._is_called_by(circuit.probe)
            ):
                circuit.probe = ticket  # that one cannot reach the server until this one has
        if not opened or opened[-1].probe is ticket:
            return False
        verdicts = {each: each.verdict(ticket, now) for each in opened if each.probe is not ticket}
        for verdict in verdicts.values():
            if isinstance(verdict, Exception):
                return verdict
        if holder := next((each for each in verdicts if verdicts[each]), None):
            holder.hold(ticket, now)
            return True
        for circuit in [each for each in verdicts if verdicts[each] is None]:
            circuit.take_as_probe(ticket, now)
        return False

    def _is_called_by(self, ticket: Ticket) -> bool:
        loop = self._scheduler.loop
        task = loop.task()
        while task is not None and task is not ticket.task:
            task = loop.parents.get(task)
        return task is not None

    def started(self, ticket: Ticket, now: float) -> None:
        ticket.call_number, failures = self._next_number(), ticket.failures
        if failures and 0 < failures.call_number < (ticket.key_state or self._total).served:
            failures.overtaken()  # while it backed off, and was not set aside
        for circuit in self._circuits(ticket):
            circuit.started(ticket, now)
            if quotas := circuit.quotas:
                quotas.started(ticket.call_number, now)
                circuit.follow_quotas(quotas, now)
            if (tuning := circuit.tuning) is not None:
                tuning.started(ticket, now)
                circuit.follow_tuner(tuning, now)

    def taken_back(self, ticket: Ticket, now: float) -> None:
        """The ticket's start has sent nothing, so it is given back. A commit must follow."""
        for circuit in self._circuits(ticket):
            if ticket.state == RUNNING and circuit.scope is ticket.submitter:
                continue  # it has lent its slot, but its map still has it for a call
            if (tuning := circuit.tuning) is not None:
                tuning.taken_back(ticket)
                tuning.is_paced = tuning.tuner.next_start > now
            if quotas := circuit.quotas:
                quotas.taken_back(ticket.call_number, now)
                circuit.follow_quotas(quotas, now)
            elif tuning is not None and not circuit.is_open:
                circuit.update_gate(now)

    def ended(self, ticket: Ticket, state: str, now: float) -> None:
        loans, has_succeeded = self._scheduler.loans, state == SUCCEEDED
        has_lent = ticket in loans  # then its requests speak for it
        # But a job that has failed before may get as far as its failing request each time. So the
        # limiter, and the job's key, wait for the job itself to succeed.
        job = ticket if has_lent else ticket.lender if ticket.lender in loans else None
        is_repeat = job is not None and job.failures is not None
        speaks_for_all = has_lent == is_repeat
        speaks_for_key = speaks_for_all or job is None or job.key_state is not ticket.key_state
        if has_succeeded:
            self._note_served(ticket, speaks_for_all, speaks_for_key)
        for circuit in reversed(self._circuits(ticket)):
            is_own = circuit.scope is (ticket.submitter if has_lent else ticket.key_state)
            if (tuning := circuit.tuning) is not None:
                is_timed = has_succeeded and (is_own or not has_lent)
                tuning.served(ticket, now) if is_timed else tuning.drop(ticket)
            speaks = speaks_for_all or (is_own and (has_lent or speaks_for_key))
            if has_succeeded and (speaks or circuit.probe is ticket):
                circuit.served(ticket.call_number, now)
            if circuit.waiting or circuit.is_troubled:
                circuit.ended(ticket, now)
            if tuning is not None:
                circuit.follow_tuner(tuning, now)
        if state == HELD:
            own = (
                self._wider_circuit(ticket) if ticket.key_state is None else ticket.key_state.notes
            )
            own.set_aside(ticket, now)

    def _note_served(self, ticket: Ticket, for_all: bool = True, for_key: bool = True) -> None:
        key, total = ticket.key_state if for_key else None, self._total if for_all else None
        for scope in (key, ticket.submitter, total):
            if scope is not None and ticket.call_number > scope.served:
                scope.served = ticket.call_number
        if ticket.key is not None:
            if len(keys := self._answered_keys) >= KEYS_REMEMBERED:
                self._answered_keys = keys = dict.fromkeys(list(keys)[len(keys) // 2 :])
            keys[hash(ticket.key)] = None

    def may_reuse(self, ticket: Ticket) -> bool:
        for circuit in (ticket.submitter.notes, self._total.notes):
            if circuit and (
                circuit.is_troubled
                or circuit.quotas  # each start must be charged, and may have to wait
                or (circuit.tuning and circuit.tuning.is_paced)
            ):
                return False
        return ticket.failures is None

    def reuse(self, ticket: Ticket, now: float) -> bool:
        changed, number, ticket.call_number = False, ticket.call_number, self._next_number()
        for scope in (ticket.submitter, self._total):
            if number > scope.served:
                scope.served = number
            if scope.notes is not None and (tuning := scope.notes.tuning) is not None:
                tuner, tuning.served_at = tuning.tuner, now
                if (call := tuning.calls.get(ticket)) is not None:
                    tuner.succeeded(call, ticket.started, now)
                tuning.calls[ticket] = tuner.started(now, scope.used)
                if tuner.limit != tuning.limit or tuner.next_start > now:
                    scope.notes.follow_tuner(tuning, now)
                    changed = True
        return changed

    def adapt(self, scope: Scope, now: float) -> None:
        circuit = self._circuit(scope)
        if circuit.tuning is not None and circuit.tuning.adaptive is scope.adaptive:
            return  # a batched function is back after being idle
        circuit.tuning = None
        circuit.forget_quotas(now)
        for key in list(self._scheduler.keys.states.values()) if scope is self._total else ():
            if key.notes is not None and key.notes.tuning is None:
                key.notes.forget_quotas(now)
        if scope.adaptive is not None:
            circuit.tuning = Tuning(scope, scope.adaptive, self._tools.breaker.give_up, now)
            self._scheduler.controls.move_cap(scope, circuit.tuning.limit, now)
        circuit.update_gate(now)

    def resumed(self, scope: Scope, now: float) -> None:
        self.holds.end(scope, ("pause",), now)
        for each in [scope, *self._total.submitters] if scope is self._total else [scope]:
            if each.notes is not None:
                each.notes.resume(now)
