"""The outage rule, for one limiter, map or key. docs/outages.md tells it in four points.

An error does not say whether the server or the item is at fault, and guessing from counts and
timings needs a special case for each way of being wrong. So a failed job is *set aside* until the
server has shown that it works, by serving a call that was sent after the failed one:

    unanswered --a later call is served--> answered --its back-off ends, and its turn comes--> line
        |                       (the failure counts)
        +--nothing else is going--> sent as a probe --the wait runs out--> fails with its own error

The circuit *opens* after enough failures in a row. For one gap it starts nothing, since the calls
in flight may yet close it. Then it holds every job of its scope, and lets one go at a time.
"""

from __future__ import annotations

import math
from random import Random
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .._admission.controls import Controls
from .._admission.moves import Moves
from .._admission.records import IN_LINE, Counted, KeyState, Scope, Submitter, Ticket
from .._base.errors import Rejected
from .._base.line import Entry, is_in_line
from .._base.raising import in_one_line, note
from .._values.pushback import Breaker
from .holds import LONG, Holds
from .tuning import Tuning
from .waiting import Waiting, source_of

FIRST_GAP, LONGEST_GAP = 1.0, 10.0  # seconds between probes
GAP_SHARE = 0.1  # of the outage so far, so that noticing its end costs at most a tenth as much
HUNG = 60.0  # seconds after which a call is no longer waited for, and a failure is old news
QUOTA_WAIT = 70.0  # the least for refused jobs, so that a quota for each minute can come round
BAN_GAP = 600.0  # seconds between probes of a server that has asked for over an hour
READ_AHEAD = 1000  # jobs that a map may have set aside, so a probe can get past that many bad ones
MOMENT = 0.01  # seconds that a map has to replace a job, before we see whether it has any left


class Tools(NamedTuple):
    """What all the circuits of one limiter share."""

    moves: Moves
    controls: Controls
    holds: Holds
    breaker: Breaker  # for its numbers
    has_breaker: bool  # whether that is the user's
    random: Random


class Circuit:
    """It is told of each call at once. What depends on the time, it does in `_review`."""

    tuning: Tuning | None = None
    parent: Circuit | None = None  # for a key: the circuit of its limiter or map
    is_unknown = False  # for a key: whether it has never answered, while others have
    _timer: Entry | None = None
    _error: Exception | None = None  # the latest
    _latest_failed = 0  # a call's number
    _failed_at = _served_at = _next_turn = _opened_at = -math.inf

    def __init__(self, scope: Scope, tools: Tools) -> None:
        self.scope, self._tools, self._moves = scope, tools, tools.moves
        self._failures, self._give_up = tools.breaker.failures, tools.breaker.give_up
        self.waiting = Waiting()
        self._turns = min(scope.succeeded, self._failures)  # served calls that owe a job its return
        self._forget_trouble()

    def _forget_trouble(self) -> None:
        self.is_troubled = self.is_open = self._holds_all = self._was_refused = False
        self._row: set[object] = set()  # the calls, or keys, that have failed in a row
        self.row_from = 0  # the number of its first call
        self.first_wait_ends = self._began = math.inf
        self._named_until = self._banned_until = self._probed_at = self._newest_failed = -math.inf
        self._restart_wait()

    def _restart_wait(self) -> None:
        self.probe: Ticket | None = None
        self._probes, self._waiting_since, self._gave_up_at = 0, math.inf, math.inf
        self._given_up_on: WeakKeyDictionary[Submitter, int] | None = None  # how many jobs of each

    @property
    def has_given_up(self) -> bool:
        return self.is_open and self._gave_up_at < math.inf

    # Calls

    def started(self, ticket: Ticket, now: float) -> None:
        if ticket is self.probe:
            self._probed_at, self._waiting_since = now, min(self._waiting_since, now)

    def ended(self, ticket: Ticket, now: float) -> None:
        self.waiting.discard(ticket)
        if ticket is self.probe:
            self.probe = None
        if self.waiting:
            self._review_by(now + MOMENT)
        self._let_go()

    def failed(self, ticket: Ticket, error: Exception, wait: float | None, now: float) -> None:
        """A call has met the server's trouble. `wait` is what it named, if it refused."""
        self.is_troubled, self._error, self._failed_at = True, error, now
        self._began, self._was_refused = min(self._began, now), wait is not None
        self._latest_failed = max(self._latest_failed, ticket.call_number)
        self._newest_failed = max(self._newest_failed, began(ticket, now))
        self._named_until = max(self._named_until, now + (wait or 0))
        if ticket is self.probe:
            self._announce()

    def add_to_row(self, what: object, call_number: int, now: float, at_least: int = 1) -> None:
        if not self.is_open:
            self._row.add(what)
            self.row_from = self.row_from or call_number
            if len(self._row) >= max(self._failures, at_least):
                self._open(now)

    def served(self, call_number: int, now: float) -> None:
        # A server that is about to restart finishes its calls, and takes no more. But one that
        # is only full makes room with each call that it finishes.
        is_full = (self._was_refused or self.tuning is not None) and now >= self._banned_until
        self.is_unknown = False
        if self.is_troubled and (call_number > self.row_from or is_full):
            self._close(now)
        if self.waiting and self.tuning is not None and self._next_turn <= now:
            # Just after a success is the worst time to try a quota, so the turn comes at any time.
            spread = min(now - self._served_at, self._failures * self.tuning.tuner.gap)
            self._next_turn = now + spread * self._tools.random.random()
        self._turns, self._served_at = self._turns + (self._turns < self._failures), now
        if self.waiting:
            while (entry := self.waiting.unanswered.first()) and entry[0] < self.scope.served:
                self._answer(entry[2], now)
            self._bring_back(now, freely=False)

    # Opening and closing

    def _open(self, now: float) -> None:
        self.is_open, self._opened_at, self._probed_at, self._turns = True, now, now, 0
        asking = self.scope.in_line() if self._moves.limits.answers_later else ()
        self._moves.recall([*self.scope.running(), *asking], now)
        self.update_gate(now)
        if self._tools.has_breaker:  # an `Adaptive`'s opens whenever it overshoots
            self._announce()
        if not self._give_up:
            self._stop_waiting(now)
        elif not isinstance(key := self.scope, KeyState) or len(key.tickets) > key.load:
            self._review_by(now + FIRST_GAP)  # but a timer would keep an idle key alive

    def ban(self, seconds: float, now: float) -> None:
        """The server has named a wait that is too long to sit out, or none would help."""
        self._named_until, self._banned_until = -math.inf, now + seconds
        self.row_from = max(each.call_number for each in self.scope.running())
        why = f"its jobs fail unsent after {in_one_line(self._error)}"
        self._tools.holds.explain(self.scope, "ban", why, now + seconds, now)
        self.remember(now + seconds)
        self._open(now)
        self._stop_waiting(now)

    def _close(self, now: float) -> None:
        if self.tuning is not None and self.is_open and self._probes:
            self.tuning.tuner.outage_ended(now, now - self._opened_at)
        self._forget_trouble()
        self._tools.holds.end(self.scope, ("outage", "ban"), now)
        self.update_gate(now)
        self._announce()
        if len(self.waiting) > self.waiting.answered.size + self.waiting.unanswered.size:
            for ticket in [each for each, place in self.waiting.items() if place is None]:
                self._release(ticket, now)
        self._let_go()

    def resume(self, now: float) -> None:
        self._close(now)
        for ticket in list(self.waiting):
            self._release(ticket, now)

    def _announce(self) -> None:
        self._tools.holds.tell_breaker(self.scope, self._error if self.is_open else None)

    def remember(self, until: float) -> None:
        """A key is otherwise forgotten as soon as it has no job."""
        if isinstance(self.scope, KeyState):
            self.scope.keep_until = max(self.scope.keep_until, until)

    def paced_until(self) -> float:
        """When the next job may start, while the circuit is closed. See `pacing.py`."""
        return -math.inf

    def update_gate(self, now: float) -> None:
        pace = -math.inf if self.is_open else self.paced_until()
        is_shut = self.is_open and not self._holds_all
        self._tools.controls.close_until(self.scope, math.inf if is_shut else pace, now)

    # Holding

    def verdict(self, ticket: Ticket, now: float) -> Exception | bool | None:
        """For a ticket that comes while it is open: its error, True to hold it, False to let it
        wait in line while the calls in flight end, or None if it may go as the probe."""
        is_idle = not (self.waiting or self.probe)
        if now >= self._banned_until > -math.inf:
            self._close(now)
        elif (
            is_idle
            and now > max(self._failed_at + HUNG, self._banned_until)
            and self._give_up
            and not self.is_unknown
        ):
            self._restart_wait()  # nobody has asked for so long that the server may well be back
        if not self.has_given_up:
            self._review_by(self._opened_at + FIRST_GAP if not self._holds_all else math.inf)
            return self._holds_all
        if self._is_owed_a_probe(ticket, now):
            return True
        return None if is_idle and self._probe_due(now) <= now else self._last_error(ticket)

    def _is_owed_a_probe(self, ticket: Ticket, now: float) -> bool:
        """The jobs that were given up on may all have been bad. So a later map gets a probe, and so
        do the next jobs of one that could not read far ahead, for one more `give_up`."""
        source = source_of(ticket)
        if source.is_direct or ticket.attempt > 1 or not self._give_up or now < self._banned_until:
            return False
        lost = self._given_up_on.get(source, 0) if self._given_up_on else 0
        return not lost or (lost < READ_AHEAD and now < self._gave_up_at + self._give_up)

    def hold(self, ticket: Ticket, now: float) -> None:
        if self.has_given_up and not self.waiting:
            self.probe, self._probes = None, 0
        self.waiting[ticket] = None
        self._review_by(now + MOMENT * self.has_given_up)

    def _hold_all(self, now: float) -> None:
        self._holds_all = True
        self.update_gate(now)
        for ticket in sorted(self.scope.in_line(), key=lambda each: each.place):
            self._moves.hold(ticket, now)
            self.waiting[ticket] = None

    def set_aside(self, ticket: Ticket, now: float) -> None:
        self.waiting.put(ticket, is_answered=ticket.call_number < self.scope.served)
        self._review_by(now + MOMENT)

    def _answer(self, ticket: Ticket, now: float) -> None:
        ticket.failures.overtaken()
        if ticket.failures.count():
            self._moves.remove(ticket, own_error(ticket), now)
        else:
            self.waiting.put(ticket, is_answered=True)

    def _bring_back(self, now: float, *, freely: bool) -> None:
        """Each served call brings back one job, unless they may go `freely`."""
        answered = self.waiting.answered
        while not self.is_open and (freely or self._turns) and (entry := answered.first()):
            if (due := entry[0] if freely else max(entry[0], self._next_turn)) > now:
                self._review_by(due)
                return
            self._turns = max(self._turns - 1, 0)
            self._release(entry[2], now)

    def _release(self, ticket: Ticket, now: float) -> None:
        self.waiting.discard(ticket)
        self._let_go()
        self._moves.release(ticket, now)

    def _let_go(self) -> None:
        """A timer would keep a key alive, and an error its item."""
        if not self.waiting and not self.is_open:
            if self._timer is not None:
                self._moves.timers.cancel(self._timer)
            if not self.is_troubled:
                self._error = None

    # Time

    def _review_by(self, when: float) -> None:
        timer = self._timer
        if when < (timer[0] if timer is not None and is_in_line(timer) else math.inf):
            if timer is not None:
                self._moves.timers.cancel(timer)
            self._timer = self._moves.timers.at(when, self._review)

    def _review(self) -> None:
        now = self._moves.clock.now()
        if self.is_open and not self._holds_all:
            if now < self._opened_at + FIRST_GAP:
                self._review_by(self._opened_at + FIRST_GAP)
                return
            self._hold_all(now)
        if self._cannot_probe(now):
            self._waiting_since = math.inf  # the wait starts afresh with the next probe
        if self.waiting and (self.is_open or self._review_closed(now)):
            self._probe_or_give_up(now)

    def _cannot_probe(self, now: float) -> bool:
        """Whether it is a key whose limiter does the probing, or the user has paused its probe."""
        if self.parent is not None and self.parent.is_open and not self.parent.has_given_up:
            return True
        if self.probe is None or self.probe.state not in IN_LINE:
            return False
        paused = self.scope if isinstance(self.scope, KeyState) else self._moves.limits
        until = max(paused.paused_until, self._moves.limits.paused_until)
        return self.probe.submitter.paused or until > now

    def _review_closed(self, now: float) -> bool:
        """Let go what may go. Return whether the rest need a probe, since no other news is due."""
        self._review_by(now + HUNG)  # a queue that is paused, or a call that hangs, sends no word
        newest = next(self.scope.running(), None)
        # A map that has new jobs keeps none in line, but it does fill its places.
        is_full = newest is not None and newest.submitter.used >= newest.submitter.cap
        self._bring_back(now, freely=not (is_full or self.scope.has_line()))
        is_news_due = (
            newest is not None
            and newest.call_number > self._latest_failed
            and now < began(newest, now) + HUNG
        )
        if is_news_due or self.scope.has_line():
            return False
        if not all(each.failures.is_suspect for each in self.waiting):
            return True
        if (
            self.tuning is not None
            and self.waiting.unanswered.size
            and now < self.tuning.patient_until
        ):
            self._review_by(self.tuning.patient_until)
            return True
        for ticket in list(self.waiting.unanswered):
            self._answer(ticket, now)
        self._bring_back(now, freely=True)
        return False

    def _probe_or_give_up(self, now: float) -> None:
        if now >= self._gives_up_at(now):
            self._stop_waiting(now)
            return
        if now >= self._probe_due(now):
            if self.probe is not None and self.probe.state in IN_LINE:  # it cannot get going
                self._moves.hold(self.probe, now)
                self.waiting[self.probe] = None
            if self.has_given_up:
                ticket = next(reversed(self.waiting))  # the furthest from those that have failed
            else:
                ticket = self.waiting.choose(self._tools.random, math.inf if self.is_open else now)
            self.take_as_probe(ticket, now)
            self._release(ticket, now)
        if now < self._began + LONG:
            self._review_by(self._began + LONG)
        elif not self.has_given_up:
            jobs = len(self.waiting) + bool(self.probe)
            why = f"{jobs} job(s) are held after {in_one_line(self._error)}"
            until = min(self._waiting_since, max(now, self._named_until)) + self._wait()
            self._tools.holds.explain(self.scope, "outage", why, max(until, now + LONG), now)
        if self.waiting:
            self._review_by(min(self._probe_due(now), self._gives_up_at(now)))

    def take_as_probe(self, ticket: Ticket, now: float) -> None:
        self.probe, self._probed_at, self._probes = ticket, now, self._probes + 1
        self.is_troubled, self._began = True, min(self._began, now)

    def _wait(self) -> float:
        """How long what is at stake is worth waiting for."""
        wider, shares = self.parent or self, max(len(self.waiting) + bool(self.probe), 1.0)
        shares += self.waiting.behind() if self.is_open else 0  # those would be rejected too
        if self.is_unknown:
            shares = 1
        elif wider.is_open or (self.parent and wider.is_troubled):  # no key is being served
            assert isinstance(wider.scope, Counted)
            shares = max(shares, wider.scope.pending + wider.scope.active)
        least = max(QUOTA_WAIT * self._was_refused, self.tuning.patience if self.tuning else 0)
        return min(self._give_up, max(least, self._give_up * min(shares / self._failures, 1)))

    def _probe_due(self, now: float) -> float:
        if self.probe is not None:
            return max(self._probed_at, self._named_until) + HUNG
        if now < self._banned_until:
            return self._probed_at + BAN_GAP
        last, earliest = self._probed_at, self._named_until
        gap = min((last - self._began) * GAP_SHARE, LONGEST_GAP)
        if not self.is_open:
            last = last if self._probes else self._failed_at
            gap = FIRST_GAP * 2 ** min(self._probes, self._failures)
            earliest = max(earliest, min(each.failures.due for each in self.waiting))
        if not self.has_given_up:  # some jobs may be bad, so it ends with a quick round of several
            last_round = FIRST_GAP * (min(len(self.waiting), self._failures) - 1)
            gap = min(gap, self._waiting_since + self._wait() - last_round - last)
        elif self.waiting:
            gap = FIRST_GAP
        return max(last + max(gap, FIRST_GAP), earliest)

    def _gives_up_at(self, now: float) -> float:
        if self.has_given_up:  # those that it holds are owed one probe
            return self._probed_at + HUNG * bool(self.probe) if self._probes else math.inf
        if not self._give_up or self._gave_up_at < math.inf:
            return now
        ends = self._waiting_since + (wait := self._wait())
        is_asking = self.probe is not None or (self.tuning is not None and self.scope.load > 0)
        has_answer = self._newest_failed >= ends - wait / 2 and self._probe_due(now) > ends
        return ends if has_answer and not is_asking else ends + self._give_up

    def _stop_waiting(self, now: float) -> None:
        self._tools.holds.end(self.scope, ("outage",), now)
        self.probe, self._probes, self._waiting_since = None, 0, math.inf
        if self.tuning is not None:
            self.tuning.served_at = now  # this silence was no quota's
        if self.is_open or self.is_unknown:  # else the next jobs to fail have their own shares
            self._gave_up_at = min(self._gave_up_at, now)
        if self.is_open:
            self._announce()
            self._hold_all(now)
        doomed = list(self.waiting)
        if self.is_open and self.scope.key is None:  # and those that its keys hold
            sources = [each for each in self._moves.submitters if self.scope in (each, each.total)]
            doomed = [ticket for source in sources for ticket in source.held]
        self._given_up_on = given_up_on = self._given_up_on or WeakKeyDictionary()
        for ticket in doomed:
            given_up_on[source_of(ticket)] = given_up_on.get(source_of(ticket), 0) + 1
            if self.is_open or ticket.attempt > (failures := ticket.failures).attempts:
                self._moves.remove(ticket, self._last_error(ticket), now)
            else:  # it has yet to have all the calls that its `Retry` allows
                failures.is_suspect, failures.owes, failures.counted = (
                    True,
                    False,
                    ticket.attempt - 1,
                )
                failures.returns_at = failures.due
                self.waiting.put(ticket, is_answered=True)
        self._bring_back(now, freely=True)

    def _last_error(self, ticket: Ticket) -> Exception:
        if ticket.attempt > 1:
            return own_error(ticket)
        text = f"the breaker has given up waiting for the server, after {in_one_line(self._error)}"
        rejected = Rejected("unavailable", text)
        rejected.__cause__ = self._error
        return rejected


def began(ticket: Ticket, now: float) -> float:
    return now if ticket.started is None else ticket.started


def own_error(ticket: Ticket) -> Exception:
    """For a job that ends between two attempts."""
    error: Exception = ticket.failures.error
    if ticket.attempt > 2:
        note(error, f"this was attempt {ticket.attempt - 1}")
    return error
