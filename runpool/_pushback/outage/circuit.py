"""One scope's circuit: it sets failed jobs aside, brings them back, probes, and gives up.

It is told of each call at once, by `started`, `failed`, `served` and `ended`. Whatever depends on
the time, it does in `_review`, for which it keeps one timer.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from weakref import WeakKeyDictionary

from ..._admission.records import IN_LINE, KeyState, Scope, Ticket
from ..._base.errors import Rejected
from ..._base.line import Entry, is_in_line
from ..._base.raising import in_one_line
from ..failures import calls_made, failures_of, is_worth_waiting_for, own_error
from ..holds import LONG
from ..trouble import READ_AHEAD, source_of
from .schedule import earliest_end, gives_up_at, probe_due
from .standing import Spell, Standing, Tools, Wait
from .states import BANNED, CLOSED, DRAINING, Change, after
from .timing import FIRST_GAP, HUNG, MOMENT, began
from .waiting import RetryBudget


class Arrival(Enum):
    """What an open circuit does with a job that comes, unless it turns that job away."""

    LINE = auto()  # it may wait in line, while the calls in flight end
    HOLD = auto()
    PROBE = auto()


class Circuit(Standing):
    parent: Circuit | None = None
    _timer: Entry | None = None
    _error: Exception | None = None  # the latest
    _words: str | None = None  # the same for a log, once that has been needed

    def __init__(self, scope: Scope, tools: Tools) -> None:
        super().__init__(scope, tools)
        self._moves, self._breaker = tools.moves, tools.breaker
        self._budget = RetryBudget(scope.succeeded, tools.breaker.failures)

    def _change(self, change: Change) -> None:
        self.state = after(change, self.state)

    # Calls

    def started(self, ticket: Ticket, now: float) -> None:
        if ticket is self.probe:
            self.spell.probed_at, self.wait.began = now, min(self.wait.began, now)

    def ended(self, ticket: Ticket, now: float) -> None:
        self.waiting.discard(ticket)
        if ticket is self.probe:
            self.wait.probe = None
        if self.waiting:
            self._review_by(now + MOMENT)
        self._let_go()

    def failed(self, ticket: Ticket, wait: float | None, now: float) -> None:
        """A call has met the server's trouble. `wait` is what it named, if it refused."""
        self._change(Change.CALL_FAILS)
        self._error, self._words, self.failed_at = failures_of(ticket).error, None, now
        self.first_failed = self.first_failed or ticket.call_number
        self.latest_failed = max(self.latest_failed, ticket.call_number)
        spell = self.spell
        spell.began, spell.was_refused = min(spell.began, now), wait is not None
        spell.newest_failed_at = max(spell.newest_failed_at, began(ticket, now))
        spell.named_until = max(spell.named_until, now + (wait or 0))
        if ticket is self.probe:
            self._announce()

    def first_pause_ends(self, this_one_ends: float) -> float:
        self.spell.first_pause_ends = min(self.spell.first_pause_ends, this_one_ends)
        return self.spell.first_pause_ends

    def add_to_row(self, what: object, call_number: int, now: float, at_least: int = 1) -> None:
        if not self.is_open:
            self.spell.row.add(what)
            self.spell.row_from = self.spell.row_from or call_number
            if len(self.spell.row) >= max(self._breaker.failures, at_least):
                self._open(now)

    def served(self, call_number: int, now: float) -> None:
        self.was_ever_served = True
        if self.silent_keys is not None:
            keys, self.silent_keys = list(self.silent_keys), None
            for key in keys:
                if isinstance(key, Circuit):
                    key._start_afresh(now)
        if self.state is not CLOSED and self._shows_recovery(call_number, now):
            self._close(now)
        if self.waiting and self.tuning is not None:
            longest = self._breaker.failures * self.tuning.tuner.gap
            self._budget.spread(min(now - self.served_at, longest), self.tools.random, now)
        self._budget.earn()
        self.served_at = now
        if self.waiting:
            while (entry := self.waiting.undecided.first()) and entry[0] < self.scope.served:
                failures_of(entry[2]).overtaken()
                self._count_failure(entry[2], now)
            self._bring_back(now, freely=False)

    def _shows_recovery(self, call_number: int, now: float) -> bool:
        """A server that is about to restart finishes its calls and takes no more, so only a call
        that was sent after the failures will do. But one that is full makes room with any call."""
        may_be_full = self.spell.was_refused or self.tuning is not None
        return call_number > self.row_from or (may_be_full and now >= self.spell.banned_until)

    # Opening and closing

    def _open(self, now: float) -> None:
        self._change(Change.ROW_IS_FULL)
        self.spell.opened_at = self.spell.probed_at = now
        self._budget.empty()
        for each in self.silent_keys or ():  # it takes over their wait, and begins no other
            self.wait.began = min(self.wait.began, max(each.wait.began, self.served_at))
        asking = self.scope.in_line() if self._moves.limits.answers_later else ()
        self._moves.recall([*self.scope.running(), *asking], now)
        self.update_gate(now)
        if self.tools.has_breaker:  # an `Adaptive`'s opens whenever it overshoots
            self._announce()
        if not self._breaker.give_up:
            self._give_up(now)
        elif not isinstance(key := self.scope, KeyState) or len(key.tickets) > key.load:
            self._review_by(now + FIRST_GAP)  # but a timer would keep an idle key alive

    def ban(self, seconds: float, now: float) -> None:
        """The server has named a wait that is too long to sit out, or none would help."""
        spell = self.spell
        spell.named_until, spell.banned_until = -math.inf, now + seconds
        spell.row_from = max(each.call_number for each in self.scope.running())
        why = f"its jobs fail unsent after {self._error_in_words()}"
        self.tools.holds.explain(self.scope, "ban", why, now + seconds, now)
        self.remember(now + seconds)
        self._open(now)
        self._give_up(now)
        self._change(Change.BAN)

    def _close(self, now: float) -> None:
        if self.tuning is not None and self.is_open and self.wait.probes:
            was_announced = self.spell.was_refused and self.wait.probes == 1
            self.tuning.tuner.outage_ended(now, now - self.spell.opened_at, was_announced)
        self._change(Change.RECOVERY)
        self.spell, self.wait = Spell(), Wait()
        self.tools.holds.end(self.scope, ("outage", "ban"), now)
        self.update_gate(now)
        self._announce()
        for ticket in self.waiting.only_held():
            self._release(ticket, now)
        self._let_go()

    def resume(self, now: float) -> None:
        self._close(now)
        for ticket in list(self.waiting):
            self._release(ticket, now)

    def _announce(self) -> None:
        self.tools.holds.tell_breaker(self.scope, self._error if self.is_open else None)

    def remember(self, until: float) -> None:
        """A key is otherwise forgotten as soon as it has no job."""
        if isinstance(self.scope, KeyState):
            self.scope.keep_until = max(self.scope.keep_until, until)

    def paced_until(self) -> float:
        """When the next job may start, while the circuit is closed. See `pacing.py`."""
        return -math.inf

    def update_gate(self, now: float) -> None:
        """Once an open circuit holds every job, only its probe is in line, and that may go."""
        if self.state is DRAINING:
            opens_at = math.inf
        else:
            opens_at = -math.inf if self.is_open else self.paced_until()
        self.tools.controls.close_until(self.scope, opens_at, now)

    # A job comes while it is open

    def keep_time(self) -> None:
        """A key that had no job when it opened has set no timer, and now it has one."""
        if self.state is DRAINING:
            self._review_by(self.spell.opened_at + FIRST_GAP)

    def arriving(self, ticket: Ticket, now: float) -> Exception | Arrival:
        is_idle = not (self.waiting or self.probe)
        if self.state is BANNED and now >= self.spell.banned_until:
            self._close(now)
        elif is_idle and self._is_old_news(now):
            self._change(Change.NEWS_IS_OLD)
            self.wait = Wait()
        if self.has_given_up:
            return self._arriving_too_late(ticket, now)
        return Arrival.LINE if self.state in (DRAINING, CLOSED) else Arrival.HOLD

    def _is_old_news(self, now: float) -> bool:
        """Whether nobody has asked for so long that the server may well be back."""
        may_wait_again = self._breaker.give_up > 0 and not self.is_suspect
        return may_wait_again and now > max(self.failed_at + HUNG, self.spell.banned_until)

    def _arriving_too_late(self, ticket: Ticket, now: float) -> Exception | Arrival:
        if self._is_owed_a_probe(ticket, now):
            return Arrival.HOLD
        if not self.waiting and probe_due(self, now) <= now:
            return Arrival.PROBE
        return self._last_error(ticket)

    def _is_owed_a_probe(self, ticket: Ticket, now: float) -> bool:
        """The jobs that were given up on may all have been bad. So a later map gets a probe, and so
        do the next jobs of one that could not read far ahead, for one more `give_up`."""
        source, wait, give_up = source_of(ticket), self.wait, self._breaker.give_up
        if source.is_direct or calls_made(ticket) or not give_up or now < self.spell.banned_until:
            return False
        lost = wait.lost.get(source, 0) if wait.lost else 0
        return not lost or (lost < READ_AHEAD and now < wait.ran_out_at + give_up)

    def hold(self, ticket: Ticket, now: float) -> None:
        if self.has_given_up and not self.waiting:  # the first of those that are owed a probe
            self.wait.probe, self.wait.probes = None, 0
        self.waiting.hold(ticket)
        # A map needs a moment to bring its other jobs, which that one probe is for as well.
        self._review_by(now + MOMENT if self.has_given_up else now)

    def _hold_the_line(self, now: float) -> None:
        self.update_gate(now)
        for ticket in sorted(self.scope.in_line(), key=lambda each: each.place):
            self._moves.hold(ticket, now)
            self.waiting.hold(ticket)

    # Setting jobs aside, and bringing them back

    def set_aside(self, ticket: Ticket, now: float) -> None:
        self.waiting.put(ticket, is_ready=ticket.call_number < self.scope.served)
        self._review_by(now + MOMENT)

    def _count_failure(self, ticket: Ticket, now: float) -> None:
        if failures_of(ticket).count():
            self._moves.remove(ticket, own_error(ticket), now)
        else:
            self.waiting.put(ticket, is_ready=True)

    def _bring_back(self, now: float, *, freely: bool) -> None:
        """Send ready jobs to the line as their back-offs end: `freely`, or within the budget."""
        ready, budget = self.waiting.ready, self._budget
        while not self.is_open and (freely or budget.retries_earned) and (entry := ready.first()):
            returns_at, _, ticket = entry
            if (due := returns_at if freely else max(returns_at, budget.not_before)) > now:
                self._review_by(due)
                return
            budget.spend()
            self._release(ticket, now)

    def _release(self, ticket: Ticket, now: float) -> None:
        self.waiting.discard(ticket)
        self._let_go()
        self._moves.release(ticket, now)

    def _let_go(self) -> None:
        """A timer would keep a key alive, and an error its item."""
        if not self.waiting and not self.is_open:
            if self._timer is not None:
                self._moves.timers.cancel(self._timer)
            if self.state is CLOSED:
                self._error = None

    # As time passes

    def _review_by(self, when: float) -> None:
        timer = self._timer
        if when < (timer[0] if timer is not None and is_in_line(timer) else math.inf):
            if timer is not None:
                self._moves.timers.cancel(timer)
            self._timer = self._moves.timers.at(when, self._review)

    def _review(self) -> None:
        now = self._moves.clock.now()
        if self.state is DRAINING:
            if now < self.spell.opened_at + FIRST_GAP:
                self._review_by(self.spell.opened_at + FIRST_GAP)
                return
            self._change(Change.GAP_PASSES)
            self._hold_the_line(now)
        if self.limiter_does_the_probing or self._is_probe_kept_waiting(now):
            self.wait.began = math.inf  # the wait starts afresh with the next probe
        if self.waiting and (self.is_open or not self._can_do_without_probes(now)):
            self._probe_or_give_up(now)

    def _is_probe_kept_waiting(self, now: float) -> bool:
        """By a pause. Or, as the wait runs out, by other keys' jobs that are being served."""
        if self.probe is None or self.probe.state not in IN_LINE:
            return False
        is_behind_others = self.parent is not None and self.parent.served_at > self.spell.probed_at
        if is_behind_others and now >= earliest_end(self, now):
            return True
        paused = self.scope if isinstance(self.scope, KeyState) else self._moves.limits
        until = max(paused.paused_until, self._moves.limits.paused_until)
        return self.probe.submitter.paused or until > now

    def _can_do_without_probes(self, now: float) -> bool:
        """Before it opens, that is so while calls are going anyway. This sends those that may."""
        self._review_by(now + HUNG)  # a queue that is paused, or a call that hangs, sends no word
        newest = next(self.scope.running(), None)
        # A map that has new jobs keeps none in line, but it does fill its places.
        is_full = newest is not None and newest.submitter.used >= newest.submitter.cap
        self._bring_back(now, freely=not (is_full or self.scope.has_line()))
        if self._will_bring_news(newest, now) or self.scope.has_line():
            return True
        if any(map(is_worth_waiting_for, self.waiting)) or self._is_patient(now):
            return False
        self._leave_suspects_to_their_retry(now)
        return True

    def _leave_suspects_to_their_retry(self, now: float) -> None:
        for ticket in list(self.waiting.undecided):
            self._count_failure(ticket, now)
        self._bring_back(now, freely=True)

    def _will_bring_news(self, running: Ticket | None, now: float) -> bool:
        if running is None or running.call_number <= self.latest_failed:
            return False
        return now < began(running, now) + HUNG

    def _is_patient(self, now: float) -> bool:
        """Whether an `Adaptive` has seen this server come back from a silence as long as this."""
        tuning = self.tuning
        if tuning is None or not self.waiting.undecided.size or now >= tuning.patient_until:
            return False
        self._review_by(tuning.patient_until)
        return True

    # Probing

    def _probe_or_give_up(self, now: float) -> None:
        if now >= gives_up_at(self, now):
            self._give_up(now)
            return
        if now >= probe_due(self, now):
            self._send_probe(now)
        self._explain_wait(now)
        if self.waiting:
            self._review_by(min(probe_due(self, now), gives_up_at(self, now)))

    def _send_probe(self, now: float) -> None:
        if self.probe is not None and self.probe.state in IN_LINE:  # the last could not get going
            self._moves.hold(self.probe, now)
            self.waiting.hold(self.probe)
        if self.has_given_up:
            ticket = next(reversed(self.waiting))  # the furthest from those that have failed
        else:
            due_by = math.inf if self.is_open else now
            # Alternate probes do, or a crowd of bad items would take all of them from the jobs that
            # the wait is for. Not the first, since each served call begins a new wait.
            avoids_suspects = self.wait.probes % 2 == 1
            ticket = self.waiting.choose_probe(
                self.tools.random, due_by, _is_blocked, avoids_suspects=avoids_suspects
            )
        self.take_as_probe(ticket, now)
        self._release(ticket, now)

    def take_as_probe(self, ticket: Ticket, now: float) -> None:
        self._change(Change.CALL_FAILS)
        self.wait.probe, self.wait.probes = ticket, self.wait.probes + 1
        self.spell.probed_at, self.spell.began = now, min(self.spell.began, now)
        if (parent := self.parent) is not None and parent.served_at < self.failed_at:
            parent.silent_keys = parent.silent_keys or WeakKeyDictionary()
            parent.silent_keys[self] = None

    def pass_probe_to(self, ticket: Ticket) -> None:
        self.wait.probe = ticket

    def _explain_wait(self, now: float) -> None:
        spell = self.spell
        if now < spell.began + LONG:
            self._review_by(spell.began + LONG)
        elif not self.has_given_up:
            jobs = len(self.waiting) + bool(self.probe)
            why = f"{jobs} job(s) are held after {self._error_in_words()}"
            until = earliest_end(self, now, if_it_begins=max(now, spell.named_until))
            self.tools.holds.explain(self.scope, "outage", why, max(until, now + LONG), now)

    def _start_afresh(self, now: float) -> None:
        """For a key: something is served again, so only now does its own wait mean anything. That
        is done once, or a limiter that serves a call now and then would wait for ever."""
        wait = self.wait
        if self.state is not CLOSED and not wait.has_restarted and wait.ran_out_at == math.inf:
            wait.began, wait.probes, wait.has_restarted = math.inf, 0, True
            self._review_by(now)

    # Giving up

    def _give_up(self, now: float) -> None:
        wait = self.wait
        self.tools.holds.end(self.scope, ("outage",), now)
        wait.probe, wait.probes, wait.began, wait.has_restarted = None, 0, math.inf, False
        if self.tuning is not None:
            self.tuning.ignore_silence(now)
        if self.is_open or self.is_suspect:  # else the next jobs to fail have their own shares
            wait.ran_out_at = min(wait.ran_out_at, now)
        self._change(Change.WAIT_RUNS_OUT)
        if self.is_open:
            self._announce()
            self._hold_the_line(now)
        wait.lost = lost = wait.lost or WeakKeyDictionary()
        for ticket in self._all_held():
            lost[source_of(ticket)] = lost.get(source_of(ticket), 0) + 1
            self._give_up_on(ticket, now)
        self._bring_back(now, freely=True)

    def _all_held(self) -> list[Ticket]:
        """An open limiter or map answers for the jobs that its keys hold as well."""
        if not self.is_open or self.scope.key is not None:
            return list(self.waiting)
        sources = [each for each in self._moves.submitters if self.scope in (each, each.total)]
        return [ticket for source in sources for ticket in source.held]

    def _give_up_on(self, ticket: Ticket, now: float) -> None:
        """Unless the breaker is open, no job gets fewer calls than its `Retry` allows."""
        if self.is_open or calls_made(ticket) >= failures_of(ticket).attempts:
            if ticket.failures is not None:  # if it is a request, its job must not wait again
                failures_of(ticket).give_up()
            self._moves.remove(ticket, self._last_error(ticket), now)
        else:
            failures_of(ticket).wait_ran_out(calls_made(ticket))
            self.waiting.put(ticket, is_ready=True)

    def _error_in_words(self) -> str:
        self._words = self._words or in_one_line(self._error)
        return self._words

    def _last_error(self, ticket: Ticket) -> Exception:
        if calls_made(ticket):
            return own_error(ticket)
        text = f"the breaker has given up waiting for the server, after {self._error_in_words()}"
        rejected = Rejected("unavailable", text)
        rejected.__cause__ = self._error
        return rejected


def _is_blocked(ticket: Ticket) -> bool:
    """Whether it could not start as a probe: its queue is paused, or its own key would hold it."""
    of_key = ticket.key_state and ticket.key_state.listener_state
    if isinstance(of_key, Circuit) and of_key.state is not CLOSED and ticket not in of_key.waiting:
        return True
    return ticket.submitter.paused
