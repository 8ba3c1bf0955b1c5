"""What a limiter, a key, or a map or queue learns from how its attempts end.

Each of those three *scopes* may have a `Feedback`, and a ticket must get past all that it belongs
to. A `Feedback` only keeps the arithmetic of `_feedback` informed. It moves no ticket: after each
lesson the `Learner` reads it, and brings the tickets into line.

A job that fails while a circuit is open is put *on the bench*: it backs off until that closes, so
the next probe is some other job. If that fails too, the trouble may be a run of bad items, and the
next in line no better. So then every job goes on the bench, maps read ever further ahead, and
probes are picked from all over the bench.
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
from .._values.retry import LONGEST_PAUSE, is_overload, retry_afters
from .keys import KeyState
from .onset import Onset
from .ticket import Counts, Submitter, Ticket

_HEAD_START = 0.05  # seconds that jobs in line have to be the first probe, before one on the bench
_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples spread evenly, however many are taken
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
        "_first_probe",
        "_key_failed",
        "_key_served",
        "_probes",
        "adaptive",
        "announced",
        "benched",
        "breaker",
        "circuit",
        "last_error",
        "limit",
        "onset",
        "paced",
        "scope",
        "sifted_after",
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
        self.onset = None if breaker is None else Onset(breaker)
        self.adaptive: Adaptive | None = None
        self.tuner: Tuner | None = None
        self._probes = 0  # taken from the bench
        self._first_probe = math.inf  # its `sent`, while the circuit is open
        self.paced = False  # whether the tuner's `next_start` may be still to come
        self.last_error: Exception | None = None  # while the circuit is open
        self._calls: dict[Ticket, int] = {}  # the tuner's number for each ticket that it has let in
        self._key_served: int | None = None  # hashes, so that no key is kept alive
        self._key_failed: int | None = None

        # The `Learner`'s, but for the scheduler's `benched` and the `Reporter`'s `announced`
        self.limit = 0  # the tuner's, as last applied
        self.was_open = False  # the circuit, when the tickets were last brought into line
        self.announced = False  # whether users have been told that it is open
        self.benched: dict[Ticket, Callable[[], None]] = {}  # each with what puts it back in line
        self.sifted_after = 0  # failed probes, when those in line were last put on the bench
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

    def refusal(self) -> Rejected:
        """The error of a job that is given up on."""
        refusal = Rejected(
            "unavailable", "the breaker is open, and has given up waiting for the server"
        )
        refusal.__cause__ = self.last_error
        return refusal

    def spares(self, ticket: Ticket, came_at: float, now: float) -> bool:
        """Whether a ticket may wait after the circuit has given up. `circuit.py` says why."""
        qualifies = ticket.nested and ticket.attempt == 1 and ticket.may_wait
        return qualifies and self.circuit.owes_a_look(came_at, now)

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
        due = self.circuit.allows_at + (0 if self.circuit.probes_failed else _HEAD_START)
        return max(due, self.took_from_bench_at + FIRST_GAP)

    def next_from_bench(self) -> Ticket:
        """Pick a probe, of one of two kinds. None goes twice until all have gone.

        The furthest that has never run gets past a run of bad items. One that has failed before can
        show that it is not bad, and under a slow quota only probes succeed. The kinds take turns by
        the Thue-Morse sequence, which never repeats, and so cannot fall into step with a quota.
        """
        self._probes += 1
        fresh = self._never_probed()
        tried = [ticket for ticket in fresh if ticket.attempt > 1]
        if len(tried) < len(fresh) and (self._probes.bit_count() % 2 or not tried):
            return _furthest([ticket for ticket in fresh if ticket.attempt == 1])
        if tried:  # from all over, since bad items may be side by side
            return tried[int(self._probes * _GOLDEN % 1 * len(tried))]
        return next(iter(self.benched))  # all have gone, and go again in that order

    def _never_probed(self) -> list[Ticket]:
        return [each for each in self.benched if each.sent < self._first_probe]

    def next_look(self, now: float) -> float:
        """When time alone will next give the scheduler something to do about this."""
        if isinstance(self.scope, KeyState) and not self.scope.users:
            return math.inf
        times = [self.bench_due_at()]
        times += [at for at in (self.circuit.gives_up_at, self.circuit.last_look_ends) if at > now]
        # The line and the keys set their own timers.
        if isinstance(self.scope, Submitter) and self.scope.halted and self.opens_at() > now:
            times.append(self.opens_at())
        return min(times)

    def idle_at(self) -> float:
        """When a key that nobody uses may forget this."""
        pace = -math.inf if self.tuner is None else self.tuner.next_start
        return max(pace, self.circuit.failed_at + _REMEMBERED)

    # Lessons

    def let_in(self, ticket: Ticket, now: float) -> None:
        if self.circuit.is_open:
            self._first_probe = min(self._first_probe, ticket.sent)
            self.circuit.started(ticket, now, sum(t.attempt > 1 for t in self._never_probed()))
        if self.tuner is not None:
            if isinstance(scope := self.scope, KeyState):
                in_flight = len(scope.holders)
            else:
                in_flight = scope.used
                self.tuner.weigh(
                    scope.size(ticket) if isinstance(scope, Submitter) else ticket.weight
                )
            self._calls[ticket] = self.tuner.started(now, in_flight)
            self.paced = self.tuner.next_start > now

    def let_go(self, ticket: Ticket) -> None:
        """The attempt is over, or will not be made. Any lesson has been given by now."""
        if self.tuner is not None and (call := self._calls.pop(ticket, None)) is not None:
            self.tuner.dropped(call)

    def succeeded(self, ticket: Ticket, now: float, ends_outage: bool = False) -> None:
        if self.circuit.failed_at > -math.inf:
            self.circuit.succeeded()
            self.last_error, self._first_probe = None, math.inf
        if (tuner := self.tuner) is not None:
            self._key_served = hash(ticket.key)
            if ends_outage:
                tuner.outage_ended(now, now - self.circuit.down_since)
            if (call := self._calls.pop(ticket, None)) is not None:
                job = getattr(ticket, "first_sent", 0)
                tuner.succeeded(call, ticket.started, now, job, ticket.attempt)  # type: ignore[arg-type]
            if ticket.attempt > 2 and (failed := getattr(ticket, "failed_retry", {}).get(tuner)):
                self.paced = True
                tuner.acquitted(failed[0], now, failed[1])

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

    def down(self, ticket: Ticket, failure: Failure, now: float, opens: bool) -> None:
        began = now if ticket.started is None else ticket.started
        self.circuit.failed(ticket, began, now, failure.pause, opens=opens)
        if self.circuit.is_open:
            self.last_error = failure.error

    def is_about(self, ticket: Ticket) -> bool:
        """Whether this ticket's failure says something about the whole scope, not just its key.

        It does if that key is the only one, or the latest to be served, which it is about as often
        as its share of the traffic. It does too if the failure before it was another key's.
        """
        key_state, scope, key = ticket.key_state, self.scope, hash(ticket.key)
        if key_state is None or isinstance(scope, KeyState):
            return True
        before, self._key_failed = self._key_failed, key
        alone = key_state.users >= scope.active + scope.pending
        return alone or key == self._key_served or before not in (None, key)

    def overloaded(self, ticket: Ticket, failure: Failure, now: float, may_retry: bool) -> None:
        if (tuner := self.tuner) is None or not self.is_about(ticket):
            return
        if (call := self._calls.pop(ticket, None)) is None:
            return
        self.paced, timed_out = True, isinstance(failure.error, TimeoutError)
        if failure.pause is not None or not may_retry:
            tuner.refused(call, now, failure.pause, timed_out)
        elif not tuner.failed(call, now, timed_out, ticket.first_sent, ticket.attempt):
            ticket.failed_retry = {**getattr(ticket, "failed_retry", {}), tuner: (call, timed_out)}


def _furthest(tickets: list[Ticket]) -> Ticket:
    """The latest to come, or one beyond it in the same input: jobs may come out of order."""
    latest = tickets[-1]
    if latest.index is None:
        return latest
    alike = (each for each in reversed(tickets) if each.submitter is latest.submitter)
    return max(alike, key=lambda each: each.index or 0)


def judge(error: Exception, feedbacks: list[Feedback], suspect: bool, overloaded: bool) -> Failure:
    """This calls users' `on` functions, so it may raise anything.

    `suspect` says that the job has failed while the server was serving others. Then the fault may
    well be the item's, unless the server has said that it is not.
    """
    pause = max((each.seconds for each in retry_afters(error)), default=None)
    if pause is not None and pause > LONGEST_PAUSE:  # that fails the job, and nothing more
        return Failure(error, False, [], None)
    overloads = [
        each
        for each in feedbacks
        if each.adaptive
        and (overloaded or pause is not None or is_overload(each.adaptive.on, error))
    ]
    breaker = next((each.breaker for each in feedbacks if each.breaker), None)
    down = bool(overloads) or (
        breaker is not None and (overloaded or is_overload(breaker.on, error))
    )
    if pause is None:
        down = down and (not suspect or any(each.circuit.is_open for each in feedbacks))
    return Failure(error, down, overloads, pause)
