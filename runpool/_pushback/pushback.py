"""The scheduler's listener. It carries each start and end of a call to circuits and tuners."""

from __future__ import annotations

from random import Random

from .._admission.records import FAILED, HELD, RUNNING, SUCCEEDED, Loan, Scope, Ticket
from .._admission.scheduler import Scheduler
from .._base.replies.reading import Reading, Reply
from .._base.replies.services import Meaning
from .._values.pushback import Adaptive, Breaker
from .._values.retry import is_overload
from .adaptive.quota import is_usable
from .adaptive.tuning import Tuning
from .circuits import Circuits
from .failures import failures_of, is_suspect
from .holds import LONG, Holds
from .outage.circuit import Arrival
from .outage.standing import Tools
from .outage.states import CLOSED
from .pacing import PacedCircuit
from .stalls import Stalls


class Pushback:
    def __init__(self, scheduler: Scheduler, breaker: Breaker | None = None) -> None:
        self._scheduler, self._total, self._breaker = scheduler, scheduler.total, breaker
        self.holds = holds = Holds(scheduler)
        numbers = breaker or Breaker(())
        self._tools = Tools(scheduler, scheduler.controls, holds, numbers, bool(breaker), Random(0))
        self._stalls = Stalls(scheduler)
        self.circuits = Circuits(scheduler, self._tools)
        self._next_call_number = self.circuits.next_call_number

    # What a reply or an error means here

    def _tunings(self, ticket: Ticket) -> list[Tuning]:
        return [each.tuning for each in self.circuits.of(ticket) if each.tuning is not None]

    def looks_after(self, ticket: Ticket) -> bool:
        """Whether the ticket is under a `Breaker` or an `Adaptive`."""
        return bool(self._breaker or self._total.adaptive or ticket.submitter.adaptive)

    def understands_http(self, ticket: Ticket) -> bool:
        """Whether the ticket is under a `Breaker` or an `Adaptive` that was given no `on`."""
        settings = [self._breaker, *(each.adaptive for each in self._tunings(ticket))]
        return any(each is not None and each.on is None for each in settings)

    def judge(
        self, ticket: Ticket, error: Exception, reading: Reading, is_certain: bool
    ) -> list[Tuning] | None:
        """None if the error is not the server's trouble. Else the tuners that it means overload to.

        With `is_certain`, it is so whatever an `on` says. This calls users' `on` functions, so it
        may raise anything.
        """

        def counts(settings: Adaptive | Breaker) -> bool:
            return is_certain or is_overload(settings.on, error, reading)

        tunings = [each for each in self._tunings(ticket) if counts(each.adaptive)]
        if tunings or (self._breaker and counts(self._breaker)):
            return [] if reading.meaning is Meaning.NO_CREDIT else tunings
        return None

    def heard(self, ticket: Ticket, reading: Reading) -> None:
        """A running attempt has had a reply. A commit must follow."""
        reply, meaning = reading.reply, reading.meaning
        is_explained = reply is not None and self._read_quotas(ticket, reply, meaning)
        # A quick 404 says nothing about run times, nor a spent quota about any other limit.
        if is_explained or meaning is Meaning.BAD_ITEM:
            for tuning in self._tunings(ticket):
                tuning.drop(ticket)

    def _read_quotas(self, ticket: Ticket, reply: Reply, meaning: Meaning) -> bool:
        """They pace the ticket's key, or if it has none, the widest scope with an `Adaptive`.

        Return whether the reply is a refusal that they explain.
        """
        now, tuning = self._scheduler.clock.now(), None
        for circuit in self.circuits.of(ticket):
            circuit.note_origin(reply.origin, now)
            if circuit.tuning is not None and circuit.tuning.adaptive.on is None:
                tuning = circuit.tuning
        if tuning is None or ticket not in tuning.calls:
            return False
        if not (named := [each for each in reply.headers.quotas() if is_usable(each)]):
            return False
        circuit = self.circuits.of_scope(ticket.key_state or tuning.scope)
        circuit.note_origin(reply.origin, now)
        is_refusal = meaning is Meaning.REFUSAL  # a quota that only refusals name can't be followed
        if circuit.has_many_origins or (is_refusal and not circuit.quotas):
            return False
        return circuit.heard(ticket, named, tuning, now).explains(named) and is_refusal

    def paused(self, ticket: Ticket, seconds: float) -> None:
        if seconds >= LONG:
            scope, now = ticket.key_state or self._total, self._scheduler.clock.now()
            self.holds.explain(scope, "pause", "it has asked for a pause", now + seconds, now)

    # `Listener`: a job comes

    def arriving(self, ticket: Ticket, now: float) -> Exception | bool:
        opened = []
        for circuit in self.circuits.of(ticket):
            if ticket.key is not None and circuit.quotas and circuit.scope.key is None:
                circuit.note_origin(ticket.key, now)  # a spent quota would keep us from finding out
            if circuit.is_open:
                opened.append(circuit)
        for circuit in opened:
            circuit.keep_time()
            if circuit.probe is not None and self._is_part_of(ticket, circuit.probe):
                circuit.pass_probe_to(ticket)  # that job cannot reach the server until this one has
        if not opened or opened[-1].probe is ticket:  # the limiter's probe passes its key's breaker
            return False
        return self._arriving_at([each for each in opened if each.probe is not ticket], ticket, now)

    def _arriving_at(
        self, opened: list[PacedCircuit], ticket: Ticket, now: float
    ) -> Exception | bool:
        """Of the circuits' answers, an error goes before holding, and that before probing."""
        answers = {each: each.arriving(ticket, now) for each in opened}
        for answer in answers.values():
            if isinstance(answer, Exception):
                return answer
        for circuit, answer in answers.items():
            if answer is Arrival.HOLD:
                circuit.hold(ticket, now)
                return True
        for circuit, answer in answers.items():
            if answer is Arrival.PROBE:
                circuit.take_as_probe(ticket, now)
        return False

    def _is_part_of(self, ticket: Ticket, job: Ticket) -> bool:
        """Whether the ticket is a request of that job's, or is being submitted from its task."""
        if ticket.loan is not None and ticket.loan.job is job:
            return True
        loop = self._scheduler.loop
        task = loop.task()
        while task is not None and task is not job.task:
            task = loop.parents.get(task)
        return task is not None

    # `Listener`: a call starts and ends

    def started(self, ticket: Ticket, now: float) -> None:
        ticket.call_number = self._next_call_number()
        if self._stalls.is_idle and self.looks_after(ticket):
            self._stalls.watch(now)
        if ticket.failures is not None:
            failures = failures_of(ticket)
            if 0 < failures.call_number < (ticket.key_state or self._total).served:
                failures.overtaken()  # while it backed off, and was not set aside
        for circuit in self.circuits.of(ticket):
            if circuit.state is not CLOSED:
                circuit.started(ticket, now)
            if quotas := circuit.quotas:
                quotas.started(ticket.call_number, now)
                circuit.follow_quotas(quotas, now)
            if (tuning := circuit.tuning) is not None:
                tuning.started(ticket, now)
                circuit.follow_tuner(tuning, now)

    def taken_back(self, ticket: Ticket, now: float) -> None:
        """The ticket's start has sent nothing, so it is given back. A commit must follow."""
        for circuit in self.circuits.of(ticket):
            if ticket.state == RUNNING and circuit.scope is ticket.submitter:
                continue  # it has lent its slot, but its map still has it for a call
            if (tuning := circuit.tuning) is not None:
                tuning.taken_back(ticket, now)
            if quotas := circuit.quotas:
                quotas.taken_back(ticket.call_number, now)
                circuit.follow_quotas(quotas, now)
            elif tuning is not None and not circuit.is_open:
                circuit.update_gate(now)

    def ended(self, ticket: Ticket, state: str, now: float) -> None:
        self._stalls.ended(ticket, now)
        loan = self._scheduler.loan_of(ticket) if self._scheduler.loans else None
        if has_succeeded := state == SUCCEEDED:
            self.circuits.note_served(ticket, loan)
        for circuit in reversed(self.circuits.of(ticket)):
            if has_succeeded:
                self._served(circuit, ticket, loan, now)
            elif circuit.tuning is not None:
                circuit.tuning.drop(ticket)
            if circuit.waiting or circuit.state is not CLOSED:
                circuit.ended(ticket, now)
            if circuit.tuning is not None:
                circuit.follow_tuner(circuit.tuning, now)
        if state == FAILED and is_suspect(ticket):  # for its checkpoint
            ticket.was_suspect = (ticket.outer or ticket).was_suspect = True
        elif state == HELD:
            self.circuits.own(ticket).set_aside(ticket, now)

    def _served(self, circuit: PacedCircuit, ticket: Ticket, loan: Loan | None, now: float) -> None:
        if (tuning := circuit.tuning) is not None:
            # Where a job has lent its slot, it is its requests that are timed.
            if loan is not None and loan.job is ticket and circuit.scope is not ticket.submitter:
                tuning.drop(ticket)
            else:
                tuning.served(ticket, now)
        if loan is None or loan.counts(ticket, circuit.scope) or circuit.probe is ticket:
            circuit.served(ticket.call_number, now)

    def may_reuse(self, ticket: Ticket) -> bool:
        for circuit in (ticket.submitter.listener_state, self._total.listener_state):
            if isinstance(circuit, PacedCircuit) and (
                circuit.state is not CLOSED
                or circuit.quotas  # each start must be charged, and may have to wait
                or (circuit.tuning and circuit.tuning.is_paced)
            ):
                return False
        return ticket.failures is None

    def reuse(self, ticket: Ticket, now: float) -> bool:
        self._stalls.ended(ticket, now)
        changed, number, ticket.call_number = False, ticket.call_number, self._next_call_number()
        for scope in (ticket.submitter, self._total):
            if number > scope.served:
                scope.served = number
            circuit = scope.listener_state
            if isinstance(circuit, PacedCircuit) and (tuning := circuit.tuning) is not None:
                tuner, tuning.served_at = tuning.tuner, now
                if (call := tuning.calls.get(ticket)) is not None:
                    tuner.succeeded(call, ticket.started, now)  # type: ignore[arg-type]
                tuning.calls[ticket] = tuner.started(now, scope.used)
                if tuner.limit != tuning.limit or tuner.next_start > now:
                    circuit.follow_tuner(tuning, now)
                    changed = True
        return changed

    # `Listener`: a user changes something

    def adapt(self, scope: Scope, now: float) -> None:
        circuit = self.circuits.of_scope(scope)
        if circuit.tuning is not None and circuit.tuning.adaptive is scope.adaptive:
            return  # a batched function is back after being idle
        circuit.tuning = None
        circuit.forget_quotas(now)
        for key in list(self._scheduler.keys.states.values()) if scope is self._total else ():
            if isinstance(of_key := key.listener_state, PacedCircuit) and of_key.tuning is None:
                of_key.forget_quotas(now)
        if scope.adaptive is not None:
            circuit.tuning = Tuning(scope, scope.adaptive, self._tools.breaker.give_up, now)
            self._scheduler.controls.move_cap(scope, circuit.tuning.limit, now)
        circuit.update_gate(now)

    def resumed(self, scope: Scope, now: float) -> None:
        self.holds.end(scope, ("pause",), now)
        for each in [scope, *self._total.submitters] if scope is self._total else [scope]:
            if isinstance(each.listener_state, PacedCircuit):
                each.listener_state.resume(now)
