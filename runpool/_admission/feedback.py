"""What a limiter, a key, or a map or queue learns from how its attempts end.

Each of those three *scopes* may have a `Feedback`, and a ticket must get past all that it belongs
to. A `Feedback` only keeps the arithmetic of `_feedback` informed. It moves no ticket: after each
lesson the `Learner` reads it, and brings the tickets into line.

A job that fails while a circuit is open is put *on the bench*: it backs off until that closes. So
the next probe is some other job, and a map reads on to find one. Only if nobody else comes is one
taken off the bench to be the probe.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .._base.errors import Rejected
from .._base.line import Entry
from .._feedback.circuit import FIRST_GAP, Circuit
from .._feedback.tuner import Tuner
from .._values.pushback import FAILURES, GIVE_UP, Adaptive, Breaker
from .._values.retry import is_overload, retry_afters
from .keys import KeyState
from .ticket import Counts, Submitter, Ticket

_HEAD_START = 0.05  # seconds that other jobs have to become the probe, before one from the bench
_REMEMBERED = 300  # seconds for which a key that nobody uses remembers its latest failure


class Failure(NamedTuple):
    """What an error says about the server."""

    error: Exception
    down: bool  # whether it counts towards opening a circuit
    overloads: list[Feedback]  # those whose `Adaptive` it is a sign of overload to
    pause: float | None  # the time that the server named


class Feedback:
    __slots__ = (
        "_calls",
        "adaptive",
        "announced",
        "benched",
        "breaker",
        "circuit",
        "last_error",
        "limit",
        "paced",
        "scope",
        "timer",
        "took_from_bench_at",
        "tuner",
        "was_open",
    )

    def __init__(self, scope: Counts | KeyState, breaker: Breaker | None) -> None:
        self.scope, self.breaker = scope, breaker
        self.circuit = Circuit(
            *(breaker.failures, breaker.give_up) if breaker else (FAILURES, GIVE_UP)
        )
        self.adaptive: Adaptive | None = None
        self.tuner: Tuner | None = None
        self.paced = False  # whether the tuner's `next_start` may be still to come
        self.last_error: Exception | None = None  # while the circuit is open
        self._calls: dict[Ticket, int] = {}  # the tuner's number for each ticket that it has let in

        # The `Learner`'s, but for the scheduler's `benched` and the `Reporter`'s `announced`
        self.limit = 0  # the tuner's, as last applied
        self.was_open = False  # the circuit, when the tickets were last brought into line
        self.announced = False  # whether users have been told that it is open
        self.benched: dict[Ticket, Callable[[], None]] = {}  # each with what puts it back in line
        self.took_from_bench_at = -math.inf
        self.timer: Entry | None = None

    def adapt(self, adaptive: Adaptive | None) -> None:
        """Begin a search or, with None, end it."""
        if adaptive != self.adaptive:
            self.adaptive, self._calls, self.paced = adaptive, {}, False
            self.tuner = None if adaptive is None else Tuner(adaptive.min, adaptive.max)
            self.limit = 0 if self.tuner is None else self.tuner.limit
            if adaptive is None and self.breaker is None:
                self.circuit.succeeded()

    def covers(self, ticket: Ticket) -> bool:
        return self.scope in (ticket.key_state, ticket.submitter, ticket.submitter.scheduler.total)

    def refusal(self) -> Rejected:
        """The error of a job that is given up on."""
        refusal = Rejected("unavailable", "the job was not run, since the breaker is open")
        refusal.__cause__ = self.last_error
        return refusal

    # When

    def opens_at(self) -> float:
        """When it lets the next ticket through, but for the tuner's limit, which is a cap."""
        if self.circuit.is_open:
            return self.circuit.allows_at
        return -math.inf if self.tuner is None else self.tuner.next_start

    def bench_due_at(self) -> float:
        """When a ticket is to come off the bench, as the probe."""
        if not self.benched:
            return math.inf
        return max(self.circuit.allows_at + _HEAD_START, self.took_from_bench_at + FIRST_GAP)

    def next_look(self, now: float) -> float:
        """When time alone will next give the scheduler something to do about this."""
        times = [self.bench_due_at()]
        if self.circuit.gives_up_at > now:
            times.append(self.circuit.gives_up_at)
        # The line and the keys set their own timers.
        if isinstance(self.scope, Submitter) and self.scope.halted and self.opens_at() > now:
            times.append(self.opens_at())
        return min(times)

    def idle_at(self) -> float:
        """When a key that nobody uses may forget this."""
        pace = -math.inf if self.tuner is None else self.tuner.next_start
        return max(pace, self.circuit.failed_at + _REMEMBERED)

    # Lessons

    def let_in(self, ticket: Ticket, now: float, in_flight: int) -> None:
        if self.circuit.is_open:
            self.circuit.started(ticket, now)
        if self.tuner is not None:
            self._calls[ticket] = self.tuner.started(now, in_flight)
            self.paced = self.tuner.next_start > now

    def let_go(self, ticket: Ticket, *, ran: bool) -> None:
        """The attempt is over, or will not be made. Any lesson has been given by now."""
        (self.circuit.ended if ran else self.circuit.undo)(ticket)
        if self.tuner is not None and (call := self._calls.pop(ticket, None)) is not None:
            self.tuner.dropped(call)

    def succeeded(self, ticket: Ticket, now: float, ends_outage: bool = False) -> None:
        if self.circuit.failed_at > -math.inf:
            self.circuit.succeeded()
            self.last_error = None
        if (tuner := self.tuner) is not None:
            if ends_outage:
                tuner.outage_ended(now)
            if (call := self._calls.pop(ticket, None)) is not None:
                tuner.succeeded(call, ticket.started, now)  # type: ignore[arg-type]

    def renew(self, ticket: Ticket, now: float, in_flight: int) -> bool:
        """`succeeded` and `let_in`, with the circuit closed. Return whether it must be heeded."""
        if self.circuit.failed_at > -math.inf:
            self.circuit.succeeded()
        if (tuner := self.tuner) is None:
            return False
        if (call := self._calls.get(ticket)) is not None:
            tuner.succeeded(call, ticket.started, now)  # type: ignore[arg-type]
        self._calls[ticket] = tuner.started(now, in_flight)
        self.paced = tuner.next_start > now
        return self.paced or tuner.limit != self.limit

    def down(self, ticket: Ticket, failure: Failure, now: float) -> None:
        began = now if ticket.started is None else ticket.started
        self.circuit.failed(ticket, began, now, failure.pause)
        if self.circuit.is_open:
            self.last_error = failure.error

    def overloaded(self, ticket: Ticket, failure: Failure, now: float) -> bool:
        """Return whether the tuner takes the blame."""
        if self.tuner is None or (call := self._calls.pop(ticket, None)) is None:
            return False
        self.paced = True
        return self.tuner.refused(call, now, failure.pause, isinstance(failure.error, TimeoutError))


def judge(error: Exception, feedbacks: list[Feedback]) -> Failure:
    """This calls users' `on` functions, so it may raise anything."""
    asked = retry_afters(error)
    overloads = [
        each
        for each in feedbacks
        if each.adaptive and (asked or is_overload(each.adaptive.on, error))
    ]
    breaker = next((each.breaker for each in feedbacks if each.breaker), None)
    down = bool(overloads) or (breaker is not None and is_overload(breaker.on, error))
    return Failure(error, down, overloads, max((each.seconds for each in asked), default=None))
