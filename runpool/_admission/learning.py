"""Carries the lessons of each attempt to its `Feedback`s, and their verdicts back to the tickets.

The scheduler calls this in the middle of a change, and only once some scope has had a `Breaker` or
an `Adaptive`. It decides what is to happen to tickets, and has the scheduler's `Moves` do it.
"""

from __future__ import annotations

import math
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING

from .._base.line import is_in_line
from .._values.pushback import Breaker
from .feedback import Failure, Feedback
from .keys import KeyState
from .onset import Onset
from .order import pending
from .ticket import BACKING_OFF, CANCELLED, NOT_BEGUN, SUCCEEDED, WAITING, Counts, Submitter, Ticket

if TYPE_CHECKING:
    from .scheduler import Moves, Scheduler


class Learner:
    def __init__(self, scheduler: Scheduler, moves: Moves, breaker: Breaker | None) -> None:
        self._scheduler, self._total = scheduler, scheduler.total
        self._timers, self._moves, self._breaker = scheduler.timers, moves, breaker
        self._sent = count(1)
        self._latest_served = 0  # the highest `sent` of any success
        self._outage_ended_at = self._retry_served_at = -math.inf

    def feedback_of(self, scope: Counts | KeyState) -> Feedback:
        if scope.feedback is None:
            scope.feedback = Feedback(scope, self._breaker)
        return scope.feedback

    def feedbacks(self, ticket: Ticket) -> list[Feedback]:
        """Those that apply to a ticket, the narrowest first."""
        scopes = ticket.key_state, ticket.submitter, self._total
        return [each.feedback for each in scopes if each is not None and each.feedback is not None]

    def open_circuit(self, ticket: Ticket) -> Feedback | None:
        return next((each for each in self.feedbacks(ticket) if each.circuit.is_open), None)

    # Before an attempt

    def arriving(self, ticket: Ticket, now: float) -> Exception | Feedback | None:
        """What a new ticket is refused with, or whose bench it goes on, if either."""
        for feedback in self.feedbacks(ticket):
            if (circuit := feedback.circuit).is_open:
                circuit.freshen(now)
                if isinstance(probe := circuit.probe, Ticket) and self._is_called_by(probe):
                    circuit.undo(probe)  # it cannot reach the server until this ticket has
                    self._look_by(now, feedback)
                given_up = now >= circuit.gives_up_at and not feedback.spares(ticket, now, now)
                if given_up and circuit.allows_at > now:
                    return feedback.refusal()
                self._look_by(min(feedback.next_look(now), max(circuit.allows_at, now)), feedback)
                if circuit.probes_failed and ticket.may_wait and not given_up:
                    return feedback
        return None

    def _is_called_by(self, ticket: Ticket) -> bool:
        loop = self._scheduler.loop
        task = loop.task()
        while task is not None and task is not ticket.task:
            task = loop.parents.get(task)
        return task is not None

    def let_in(self, ticket: Ticket, now: float) -> None:
        """The ticket has just been granted, or has begun asking."""
        ticket.sent = next(self._sent)
        for feedback in self.feedbacks(ticket):
            feedback.let_in(ticket, now)
            if feedback.opens_at() > now:
                if isinstance(feedback.scope, Submitter):
                    self._scheduler.controls.update_halted(feedback.scope, now)
                # With a probe under way, any others that had hoped to be it may have to go.
                probing = feedback.circuit.probe is not None
                self._look_by(now if probing else feedback.next_look(now), feedback)

    def take_back(self, ticket: Ticket, now: float) -> None:
        """Undo `let_in`, for a ticket that has not begun."""
        for feedback in self.feedbacks(ticket):
            feedback.let_go(ticket)
            feedback.circuit.undo(ticket)
            if feedback.circuit.is_open:
                self._look_by(now, feedback)

    # After it

    def latest_served(self, ticket: Ticket) -> int:
        """The highest `sent` of any success of the ticket's key, or else of the limiter."""
        return self._latest_served if ticket.key_state is None else ticket.key_state.latest_served

    def had_outage_since(self, time: float) -> bool:
        """Whether an outage has ended. Until a retry is served, it may have been bad items."""
        return min(self._outage_ended_at, self._retry_served_at) >= time

    def failed(self, ticket: Ticket, failure: Failure, may_retry: bool) -> None:
        """`ended` must follow."""
        now, in_outage = self._scheduler.clock.now(), self.open_circuit(ticket) is not None
        if ticket.attempt == 1 or not hasattr(ticket, "first_sent"):  # we may be newer than it
            ticket.first_sent = ticket.sent
        if failure.down:
            self._note_down(ticket, failure, now)
        if not in_outage:  # else it says nothing about the limit
            for feedback in failure.overloads:
                feedback.overloaded(ticket, failure, now, may_retry)

    def _note_down(self, ticket: Ticket, failure: Failure, now: float) -> None:
        if (key_state := ticket.key_state) is not None:
            told = [self.feedback_of(key_state)]
        else:
            told = [
                each
                for each in self.feedbacks(ticket)
                if each.breaker or each.circuit.is_open or each in failure.overloads
            ]
        opens = False
        if failure.pause is None and (onset := self._onset(ticket)):
            opens = onset.completes_run(ticket, self.latest_served(ticket), now)
        for feedback in told:
            feedback.down(ticket, failure, now, opens)

    def _onset(self, ticket: Ticket) -> Onset | None:
        """An `Adaptive` needs none, since it excuses the failures that may be the server's."""
        feedback = (ticket.key_state or self._total).feedback
        if feedback is None or any(each.tuner for each in self.feedbacks(ticket)):
            return None
        return feedback.onset

    def may_keep_back(self, ticket: Ticket) -> bool:
        """Asked as it fails. It must not wait for a slot that its own caller holds."""
        if ticket.has_max_wait or self._onset(ticket) is None:
            return False
        return not any(each is not ticket and self._is_called_by(each) for each in ticket.in_flight)

    def kept_back_until(self, ticket: Ticket, now: float) -> float:
        """For a ticket whose back-off is over: see `onset.py`. `now` lets it go."""
        onset = self._onset(ticket) if ticket.may_keep_back else None
        if onset is None or self.open_circuit(ticket):
            return now
        return onset.next_look(ticket, self.latest_served(ticket), now)

    def ended(self, ticket: Ticket, state: str, now: float) -> list[Feedback]:
        """Return those that are to be heeded, once the ticket has let go of its slot."""
        feedbacks = self.feedbacks(ticket)
        if state == SUCCEEDED:
            sent = ticket.sent
            self._latest_served = max(self._latest_served, sent)
            if (key_state := ticket.key_state) is not None:
                key_state.latest_served = max(key_state.latest_served, sent)
            if ends_outage := any(each.circuit.probes_failed for each in feedbacks):
                self._outage_ended_at = now
            if ticket.attempt > 1:
                self._retry_served_at = now
            # A server that drains before a restart finishes its calls, and takes no more. But under
            # an `Adaptive` the circuit also opens on overshoot, which any success relieves.
            searching = any(each.tuner for each in feedbacks)
            for feedback in feedbacks:
                if searching or not feedback.circuit.is_old_news(ticket, ticket.started):
                    feedback.succeeded(ticket, now, ends_outage)
        else:
            began = now if ticket.started is None else ticket.started
            if state == CANCELLED and len(ticket.in_flight) > 1:
                began = -math.inf  # no news: the others may yet show that the server is only slow
            for feedback in feedbacks:
                feedback.let_go(ticket)
                feedback.circuit.ended(ticket, began, now)
        return feedbacks

    # A map's short cut, for jobs without keys: see `Scheduler.may_reuse`

    def may_reuse(self, ticket: Ticket) -> bool:
        if ticket.attempt > 1:
            return False
        for feedback in (ticket.submitter.feedback, self._total.feedback):
            if feedback is not None and (feedback.circuit.is_open or feedback.paced):
                return False
        return True

    def reuse(self, ticket: Ticket, now: float) -> bool:
        """A success and the next start in one. Return whether there is anything to commit."""
        changed = False
        if (sent := ticket.sent) > self._latest_served:
            self._latest_served = sent
        ticket.sent = next(self._sent)
        for scope in (ticket.submitter, self._total):
            if (feedback := scope.feedback) is not None and feedback.renew(ticket, now, scope.used):
                self.heed(feedback, now)
                changed = True
        return changed

    # Verdicts

    def heed(self, feedback: Feedback, now: float) -> None:
        """Bring the tickets into line with what has been learnt, and with the time."""
        scope, tuner = feedback.scope, feedback.tuner
        if tuner is not None and tuner.limit != feedback.limit:
            feedback.limit = tuner.limit
            self._scheduler.controls.move_cap(scope, tuner.limit, now)
            self._scheduler.reporter.tell_limit(feedback)
        if feedback.circuit.is_open or feedback.was_open:
            self._heed_circuit(feedback, now)
        if isinstance(scope, Submitter):
            self._scheduler.controls.update_halted(scope, now)
        elif isinstance(scope, KeyState):
            self._scheduler.order.reopen(scope)
        self.stop_looking(feedback)
        self._look_by(feedback.next_look(now), feedback)

    def _heed_circuit(self, feedback: Feedback, now: float) -> None:
        circuit = feedback.circuit
        may_be_let_in = self._total.starting or self._scheduler.limits.answers_later
        if circuit.is_open and not feedback.was_open and may_be_let_in:
            self._moves.recall(self._not_begun(feedback), now)
        feedback.was_open = circuit.is_open
        self._scheduler.reporter.tell_circuit(feedback)
        if given_up := now >= circuit.gives_up_at:
            self._give_up_on_waiting(feedback, now)
        if not circuit.is_open:
            for rejoin in list(feedback.benched.values()):
                rejoin()
        elif not given_up or circuit.allows_at <= now:
            if circuit.probes_failed > feedback.sifted_after:
                for ticket in sorted(self._not_begun(feedback), key=attrgetter("place")):
                    if ticket.state == WAITING:
                        self._moves.bench(ticket, feedback)
            if feedback.bench_due_at() <= now:
                feedback.took_from_bench_at = now
                feedback.benched[feedback.next_from_bench()]()
        feedback.sifted_after = circuit.probes_failed

    def _give_up_on_waiting(self, feedback: Feedback, now: float) -> None:
        """If a probe is due, one ticket stays to be it, and keeps its place in line for a slot."""
        waiting = sorted(self._not_begun(feedback), key=attrgetter("place"))
        if waiting and feedback.circuit.allows_at <= now:
            ready = (t for t in waiting if t.state != BACKING_OFF and not t.submitter.paused)
            waiting.remove(next(ready, waiting[-1]))
        for ticket in waiting:
            if not feedback.spares(ticket, ticket.since, now):
                self._moves.withdraw(ticket, feedback.refusal(), now)

    def _not_begun(self, feedback: Feedback) -> list[Ticket]:
        """All such tickets of its scope, but for its probe."""
        scheduler, scope = self._scheduler, feedback.scope
        if isinstance(scope, KeyState):
            tickets = [each for each in scope.tickets if each.state in NOT_BEGUN]
        else:
            tickets = [t for t in scheduler.unstarted if scope in (self._total, t.submitter)]
            for submitter in [scope] if isinstance(scope, Submitter) else scheduler.submitters:
                tickets += pending(submitter)
        return [each for each in tickets if each is not feedback.circuit.probe]

    def _look_by(self, when: float, feedback: Feedback) -> None:
        def look() -> None:
            self.heed(feedback, self._scheduler.clock.now())

        timer = feedback.timer
        if when < (timer[0] if timer is not None and is_in_line(timer) else math.inf):
            self.stop_looking(feedback)
            feedback.timer = self._timers.at(when, look)

    def stop_looking(self, feedback: Feedback) -> None:
        if feedback.timer is not None:
            self._timers.cancel(feedback.timer)
            feedback.timer = None
