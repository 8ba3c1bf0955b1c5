"""The scheduler: the one place where a ticket changes state, or a count changes.

This file has the changes that can be asked for, and `moves.py` the steps that they are made of.

Every method but `wait` is synchronous, so no cancellation can land in the middle of a change. One
that could let a ticket start, or has something to tell, ends in a commit. That *dispatches*,
granting tickets in order until the next must wait, and then *delivers* the notices that have piled
up. It calls users' code only during delivery, when all is consistent, so that code may call the
scheduler again. The notices of such a call join the same pile, and are delivered when the callback
has returned.

Between calls, no waiting ticket could be granted, and if time alone can change that, the alarm
is set.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from functools import partial
from threading import Lock
from typing import Any

from .._base.errors import JobCancelled, Rejected
from .._base.line import Entry
from .._base.loops import NO_LOOP, Loop, Task, current_loop
from .._values.events import Event
from . import deadlock
from .alarm import Alarm, ClockWatcher
from .controls import Controls
from .keys import Keys
from .limits import ASKED, GRANT, KEY_BUSY, NO_SLOT, Answer, Correction, Limits
from .listener import Listener
from .moves import Moves
from .records import (
    ASKING,
    CANCELLED,
    FAILED,
    GRANTED,
    HELD,
    IN_LINE,
    NOT_BEGUN,
    PENDING,
    RUNNING,
    WAITING,
    Submitter,
    Ticket,
)

NEVER = math.inf

_changing_loops = Lock()
# Tasks of closed loops. The collector would unwind them, in the middle of another loop's change.
_abandoned: list[object] = []


def _forked() -> None:
    global _changing_loops
    _changing_loops = Lock()  # a thread that is gone may have held it


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forked)


class Scheduler(Moves):
    def __init__(
        self,
        limits: Limits,
        make_listener: Callable[[Scheduler], Listener],
        *,
        private: bool = False,
    ) -> None:
        super().__init__(limits, self.look_again)
        self.private = private  # whether it belongs to one map or queue that was given no limiter
        self.controls = Controls(self, self.look_again, self.listen)
        self.keys = Keys(self.controls.open_key)
        self._make_listener = make_listener
        self._alarm = Alarm(self.clock)
        self._delivering = False
        self._needs_upkeep = True  # whether `_dispatch` has work to do even if it grants nothing
        self._last_deadlock_check = -1.0  # the `seq` of the latest ticket to be checked

    def listen(self) -> Listener:
        """The listener, which is made when it is first needed."""
        self.listener = self.listener or self._make_listener(self)
        return self.listener

    # Which event loop it serves

    def claim(self) -> None:
        """Move to the running loop if need be, and keep other threads away until `unclaim`.

        That is their loops and, on a blocking limiter, their visits.
        """
        visits = self.visits
        if (self.total.active or self.claims) and visits is None and self.loop.is_current():
            self.claims += 1  # while we are using it, no other thread can be moving it
        else:
            with _changing_loops if visits is None else visits.lock:
                if not ((visits is not None and visits.is_on) or self.loop.is_current()):
                    self._move_to(current_loop())
                self.claims += 1

    def _move_to(self, loop: Loop) -> None:
        if self.in_use and (tasks := self.loop.abandoned_tasks()):
            _abandoned.extend(tasks)
            self._end_all_jobs()
        if self.in_use:
            raise RuntimeError(
                "this limiter is in use by another event loop or thread: threads can "
                "share a runpool.sync.Limiter, and event loops a RedisLimiter"
            )
        self.limits.move_to(loop)
        self.clock.move_to(loop)
        self.loop, self._needs_upkeep = loop, True

    def _end_all_jobs(self) -> None:
        """Their loop was closed under them, so nobody else ever will."""
        for submitter in self.submitters:
            if not submitter.is_direct:
                submitter.disown()
        for submitter in list(self.submitters):
            self.withdraw_all(submitter, "its event loop was closed")
        for ticket in list(self.holders):
            self.finish(ticket, CANCELLED)
        for submitter in [each for each in self.submitters if not each.is_direct]:
            self.detach(submitter)
        self.claims = 0

    def unclaim(self) -> None:
        self.claims -= 1

    def bind(self) -> None:
        """Move to the running loop, for a change that is made at once."""
        self.claim()
        self.unclaim()

    def post(self, step: Callable[[], object]) -> None:
        """Take a step now if the calling thread may, and else have the loop take it soon."""
        if self.visits is not None:
            self.visits.post(step)
        else:
            step() if self.loop.is_current() else self.loop.post(step)

    def call(self, step: Callable[[], object]) -> None:
        """The same, but wait for it."""
        (self.visits or self.loop).call(step)

    def attach(self, submitter: Submitter) -> None:
        self.submitters[submitter] = None
        self.controls.attached(submitter, now := self.clock.now())
        self._commit(now)

    def detach(self, submitter: Submitter) -> None:
        """Forget a submitter that has no tickets left."""
        self.submitters.pop(submitter, None)
        self.controls.end_pause(submitter, self.clock.now())
        if self.listener is not None:
            self.listener.resumed(submitter, self.clock.now())
        self.controls.close_until(submitter, -NEVER, self.clock.now())
        self.reporter.forget(submitter)
        self._commit(self.clock.now())

    # A ticket's life

    def submit(self, ticket: Ticket, front: bool = False) -> None:
        """Put a NEW ticket in line. One that could never be granted fails at once."""
        submitter, limits, now = ticket.submitter, self.limits, self.clock.now()
        if (loan := ticket.loan) is not None and self._may_lend(loan.job, ticket):
            self._lend(loan, ticket, now)
        else:
            ticket.seq = -next(self._seq) - 1 if front else next(self._seq)
        if ticket.key is not None or ticket.weight > 1 or ticket.cost or limits.counts_units:
            try:
                if ticket.key is not None:
                    ticket.key_state = self.keys.join(ticket.key)
                    ticket.key_state.tickets[ticket] = None
                limits.check(ticket)
            except Exception as error:
                self.reject(ticket, error)
                return
            if ticket.weight > self.heaviest:
                self.heaviest = ticket.weight
        verdict = self.listener is not None and self.listener.arriving(ticket, now)
        if isinstance(verdict, Exception):
            self.remove(ticket, verdict, now)
            self._commit(now)
            return
        ticket.since, ticket.state = now, WAITING
        self.total.pending += 1
        submitter.pending += 1
        if self.reporter.listening and ticket.may_wait:
            self.reporter.report(ticket, "queued", now)
        if verdict:
            self._hold(ticket)
        elif (  # With nobody to overtake, it need not go through the line to reach its front.
            not (submitter.line.size or limits.full or limits.answers_later)
            and self.timers.next_at > now
            and self.order.would_be_first(ticket, now)
            and self.total.opens_at <= now
            and limits.take(ticket, now) is GRANT
        ):
            self._grant(ticket)
            if self.listener is not None:
                self.listener.started(ticket, now)
        else:
            self.order.add(ticket)
            if submitter.asking:
                self._dispatch(now)
                self._make_room_for(ticket)
        self._commit(now)

    def _may_lend(self, job: Ticket, request: Ticket) -> bool:
        """Limits that are kept elsewhere cannot part a job's slot from that of its key."""
        keeps_key = self.limits.key_rules.limits_keys and job.key not in (None, request.key)
        return job in self.loans or not (keeps_key and self.limits.answers_later)

    def reject(self, ticket: Ticket, error: Exception) -> None:
        """Fail a NEW ticket whose options are at fault."""
        self._end(ticket, FAILED, error, now := self.clock.now())
        ticket.submitter.on_changed(ticket)
        self._commit(now)

    def wait(self, task: ClockWatcher) -> Awaitable[object]:
        """Park until `task` is woken, watching the clock meanwhile if it has been asked to."""
        return self._watch_clock(task) if task is self._alarm.watcher else task.waker.wait()

    async def _watch_clock(self, task: ClockWatcher) -> None:
        try:
            await self._alarm.watch(task)
        finally:
            self.look_again()

    def confirm(self, ticket: Ticket) -> bool:
        """Under `revocable` limits: recall a grant that has gone stale, and then return False."""
        now = self.clock.now()
        if ticket.state != GRANTED or self.limits.confirm(ticket, now):
            return True
        self.recall([ticket], now)
        self._commit(now)
        return False

    def begin(self, ticket: Ticket, task: Task) -> None:
        """Make a grant final. If the ticket has a `charge`, `record_start` must follow."""
        now = self.clock.now()
        if not ticket.may_wait:  # until now it could be refused, and so never be a job
            self.reporter.report(ticket, "queued", now)
        if ticket.stand_in is not None:
            ticket.drop_stand_in()
        del self.unstarted[ticket]
        self.total.starting -= 1
        ticket.submitter.starting -= 1
        ticket.state, ticket.task, ticket.started = RUNNING, task, now
        if self.reporter.listening:
            self.reporter.report(ticket, "started", now)
            self._commit(now)

    def record_start(self, ticket: Ticket) -> None:
        """Give a start its time, for the rates.

        For a job this comes after its first step, so that no pause of the interpreter can put the
        job's own reading of the clock later than ours.
        """
        now = self.clock.now()
        self.limits.start(ticket, now)
        if ticket.key_state is not None and ticket.key_state.meters is not None:
            self.order.reopen(ticket.key_state)
        self._commit(now)

    def finish(
        self,
        ticket: Ticket,
        state: str,
        error: BaseException | None = None,
        then: Callable[[Any], object] | None = None,
        pause: float | None = None,
        delay: float = 0,
        keeps_place: bool = False,
    ) -> None:
        """End an attempt. All end here, but for those that `reuse` counts.

        Args:
            state: SUCCEEDED, FAILED or CANCELLED; BACKING_OFF, to try again after `delay`; or HELD.
            then: Called with the ticket after its own notices, but before anyone is told that the
                limiter is empty or idle: a map uses it to submit its next item.
            pause: Seconds to pause the ticket's key for, or everything if it has none.
            keeps_place: Whether the next attempt goes back to this one's place in line.
        """
        now = self.clock.now()
        if pause is not None:
            self.controls.begin_pause(pause, ticket.key, now)
        if not (ticket.submitter.pending and self._hand_over_slot(ticket)):
            self._free_slot(ticket, now)
        if self.listener is not None:
            self.listener.ended(ticket, state, now)
        if self.loans:
            self.loans.pop(ticket, None)
        if state not in PENDING:
            self._end(ticket, state, error, now)
        else:
            self._wait_again(ticket, error, now)
            if state == HELD:
                self._hold(ticket)
            else:
                self._back_off(ticket, now + delay, keeps_place)
        if then is not None:
            self.notices.append((then, ticket))
        self._commit(now)

    def free_places(self, submitter: Submitter, count: int) -> None:
        submitter.kept -= count
        self._give_places(submitter, count)

    def _give_places(self, submitter: Submitter, count: int) -> None:
        submitter.used -= count
        self.let_back_in(submitter)
        self.order.offer(submitter)
        self._commit(self.clock.now())

    def withdraw(self, tickets: Mapping[Any, Exception | None]) -> None:
        """End tickets that have not begun, each with its error. They have spent nothing."""
        now = self.clock.now()
        for ticket, error in tickets.items():
            self.remove(ticket, error, now)
        self._commit(now)

    def withdraw_at(self, when: float, ticket: Ticket, error: Callable[[], Exception]) -> Entry:
        """Set a timer that withdraws the ticket if it is pending. `cancel_timer` must follow."""

        def time_is_up() -> None:
            if ticket.state in PENDING:
                self.remove(ticket, error(), self.clock.now())

        timer = self.timers.at(when, time_is_up)
        self._commit(self.clock.now())
        return timer

    def expire_at(self, when: float, ticket: Ticket, error: Callable[[], Exception]) -> None:
        """Let none of the ticket's attempts begin after `when`. A commit must follow."""

        def time_is_up() -> None:
            if ticket.state in NOT_BEGUN:
                self.remove(ticket, error(), self.clock.now())

        if ticket not in ticket.submitter.expiries:
            ticket.submitter.expiries[ticket] = self.timers.at(when, time_is_up)

    def cancel_timer(self, timer: Entry) -> None:
        self.timers.cancel(timer)

    def turn_away(self, submitter: Submitter, error: Rejected, jobs: int = 1) -> None:
        """Count jobs that were refused before they had tickets."""
        self.total.rejected += jobs
        submitter.rejected += jobs
        for _ in range(jobs if self.reporter.listening else 0):
            self.reporter.tell(Event("rejected", error=error), submitter, self.total)
        self._commit(self.clock.now())

    def withdraw_all(self, submitter: Submitter, reason: str) -> None:
        granted = [each for each in self.unstarted if each.submitter is submitter]
        self.withdraw({each: JobCancelled(reason) for each in granted + submitter.all_pending()})

    def clear(self) -> int:
        """Cancel every pending ticket, and return how many there were."""
        for submitter in list(self.submitters):
            if submitter.before_clear is not None:
                submitter.before_clear()
        tickets = [each for submitter in self.submitters for each in submitter.all_pending()]
        self.withdraw({each: JobCancelled("the limiter's queue was cleared") for each in tickets})
        return len(tickets)

    def reprioritize(self, ticket: Ticket, rank: float) -> None:
        now = self.clock.now()
        in_line = ticket.state in IN_LINE
        if in_line:
            self._leave_line(ticket, now)
        ticket.rank = rank
        if in_line:
            self._rejoin_line(ticket)
            self._dispatch(now)
            self._make_room_for(ticket)
        else:
            ticket.submitter.on_changed(ticket)
        self._commit(now)

    def give_key(self, ticket: Ticket, key: Hashable) -> None:
        """Give a key to a RUNNING ticket that has none, whose attempt is about to `finish`."""
        ticket.key, ticket.key_state = key, (key_state := self.keys.join(key))
        key_state.tickets[ticket] = None

    def reprice(self, ticket: Ticket, cost: Mapping[str, float] | None) -> bool:
        """Change what a ticket will cost. Return False if its present cost is being charged."""
        if cost != ticket.cost:
            if ticket.state in (ASKING, GRANTED, RUNNING):
                return False
            ticket.cost = cost
            if ticket.key_state is not None:
                self.order.reopen(ticket.key_state)
            self.look_again()
        return True

    def correct_cost(
        self, ticket: Ticket, amounts: Mapping[str, float], correct: Correction | None = None
    ) -> None:
        """`correct` is for a ticket whose attempt may have ended."""
        if correct is None and ticket.state != RUNNING:
            raise RuntimeError("correct_cost() must be called while its job runs")
        self.limits.check_units(amounts)
        (correct or self.limits.correction_for(ticket))(amounts, now := self.clock.now())
        if (key_state := self.keys.states.get(ticket.key)) is not None:
            self.order.reopen(key_state)
        self._commit(now)

    def may_reuse(self, ticket: Ticket) -> bool:
        """Whether a map may load its next item into this RUNNING ticket, and keep the slot.

        It may when finishing the ticket and submitting a like one would only lead straight back
        here, and nobody is listening. Skipping that round trip makes a map three times as fast.
        """
        total = self.total
        if total.pending or total.starting or self.reporter.listening or ticket.charge:
            return False
        if self.loans or (self.listener is not None and not self.listener.may_reuse(ticket)):
            return False
        return self.limits.cap_only and ticket.submitter.used <= ticket.submitter.cap

    def reuse(self, ticket: Ticket, index: int) -> None:
        """Count a success and let the ticket stand for the item at `index`."""
        self.total.succeeded += 1
        ticket.submitter.succeeded += 1
        ticket.index, ticket.attempt = index, 1
        if self.listener is None:
            ticket.started = None  # reading the clock would be a large part of the cost
            return
        changed = self.listener.reuse(ticket, now := self.clock.now())
        ticket.started = now
        if changed:
            self._commit(now)

    # A map's job that only waits for a call of its own, which another limiter holds

    def step_out(self, ticket: Ticket) -> None:
        """Let a RUNNING ticket give up its place in its map, so that the map reads on."""
        submitter = ticket.submitter
        submitter.away[ticket] = None
        submitter.on_changed(ticket)
        self._give_places(submitter, 1)

    def come_back(self, ticket: Ticket, then: Callable[[Any], object]) -> None:
        """Call `then` once it has a place again. It goes before any ticket in line."""
        submitter = ticket.submitter
        del submitter.away[ticket]
        submitter.returning[ticket] = then
        self._give_places(submitter, -1)

    def rejoin(self, ticket: Ticket) -> None:
        """Release a call whose job has come back."""
        if ticket.state == HELD:
            self.release(ticket, now := self.clock.now())
            self._commit(now)

    # The commit

    def look_again(self) -> None:
        """Commit, after something outside has changed: the time, or who can watch the clock."""
        self._needs_upkeep = True
        self._commit(self.clock.now())

    def _commit(self, now: float) -> None:
        # A dispatch is skipped only if it would do nothing: no ticket can be granted, no timer or
        # alarm is set, no tally is out of date, and the limiter has not just gone idle.
        if (
            (self.order.turns.size and not self.limits.full)
            or self._needs_upkeep
            or not self.total.active
            or self.timers.next_at < NEVER
            or self.order.keys_to_count
        ):
            self._dispatch(now)
        if self.keys.expiry.next_at <= now:
            self.keys.expiry.fire(now)
        if (self.notices or self.reporter.touched) and not self._delivering:
            self._deliver()

    def _dispatch(self, now: float) -> None:
        """Grant tickets in order, until the first in line must wait. Then set the alarm."""
        limits, order, timers = self.limits, self.order, self.timers
        if timers.next_at <= now:
            timers.fire(now)
        if limits.borrow is not None and limits.cap != self.controls.followed_cap:
            self.controls.follow_cap(self.submitters, now)  # its owner has resized it
        wake_at, self.blocked = NEVER, None
        while order.turns.size and not limits.full and (ticket := order.first(now)) is not None:
            if self.total.opens_at > now:
                wake_at = self.total.opens_at
                break
            answer = limits.take(ticket, now)
            if answer is GRANT:
                order.take(ticket)
                self._grant(ticket)
            elif answer is NO_SLOT:
                self.blocked = ticket
                break
            elif answer is ASKED:
                order.remove(ticket)
                self._start_asking(ticket)
            elif isinstance(answer, Exception):
                self.remove(ticket, answer, now)
                continue
            else:
                wake_at = float(answer)
                break
            if self.listener is not None:
                self.listener.started(ticket, now)
        if self.blocked is not None or order.too_heavy is not None:
            self._check_for_deadlock()
        if order.keys_to_count:
            order.count_rate_limited_keys()
        if not self.total.active or limits.borrow is not None:
            self._tidy_up(now)
        if follow_levels := self.reporter.listening and self.reporter.has_levels_to_follow():
            wake_at = min(wake_at, self.reporter.refresh(now))
        if timers.next_at < wake_at:
            wake_at = timers.next_at
        if wake_at < NEVER or self._alarm.watcher is not None or self.blocked is not None:
            borrow = None if self.blocked is None else limits.borrow
            self._alarm.set(wake_at, borrow, (s.clock_watcher() for s in reversed(self.submitters)))
        self._needs_upkeep = bool(
            self._alarm.watcher or self.blocked or limits.borrow or follow_levels
        )

    def _tidy_up(self, now: float) -> None:
        self.limits.return_spares()
        metered = (self.limits.rates or self.listener) and self.loop is not NO_LOOP
        if metered or self.keys.states or self.limits.paused_until > now:
            self.clock.carry_over(now)
        if not self.total.active and not self.total.pending:
            self.heaviest = 1

    def _check_for_deadlock(self) -> None:
        """A heavy ticket has stopped a line, and holders that wait behind it may never get past."""
        for ticket in (self.blocked, self.order.too_heavy):
            if ticket is not None and ticket.weight > 1 and ticket.seq != self._last_deadlock_check:
                self._last_deadlock_check = ticket.seq
                self.notices.append((partial(deadlock.review_behind, self), ticket))
        self.order.too_heavy = None

    def _deliver(self) -> None:
        if self.visits is not None and self.visits.is_on:
            return  # the loop will be asked to
        notices, reporter = self.notices, self.reporter
        self._delivering = True
        try:
            while notices or reporter.touched:
                if notices:
                    callback, argument = notices.popleft()
                    callback(argument)
                else:
                    reporter.announce()
        finally:
            self._delivering = False
            if notices:  # a subscriber has raised SystemExit or the like. The rest are still owed.
                self._deliver()

    # Limits that answer later

    def answer(self, answers: Iterable[tuple[Ticket, Answer]]) -> None:
        """Take in what the limits say about ASKING tickets: GRANT, KEY_BUSY or an error."""
        now = self.clock.now()
        for ticket, answer in answers:
            if ticket.state != ASKING:
                continue
            if answer is GRANT:
                self._accept(ticket, now)
            elif answer is KEY_BUSY:  # so that a busy key does not use up a map's or queue's room
                self._unreserve(ticket)
                if ticket.submitter.cap < math.inf:
                    self.order.hold_lane(ticket)
                ticket.submitter.on_changed(ticket)
            elif isinstance(answer, Exception):
                self.remove(ticket, answer, now)
        self._commit(now)

    def _accept(self, ticket: Ticket, now: float) -> None:
        submitter = ticket.submitter
        self._unreserve(ticket)
        # If it gave up its room to wait for its key, it has first claim to that room.
        while 0 < submitter.used > submitter.cap - submitter.size(ticket):
            if not self._recall_last_behind(ticket, now):
                self.recall([ticket], now)
                return
        self._stop_asking(ticket)
        self._grant(ticket)

    def _make_room_for(self, ticket: Ticket) -> None:
        """Take back the room of an ASKING ticket, for a WAITING one that comes before it."""
        if ticket.state == WAITING and ticket.submitter.asking:
            now = self.clock.now()
            # Redis knows only arrival, so to go in front, it needs all the others to ask anew.
            while self._recall_last_behind(ticket, now) and ticket.seq < 0:
                pass

    def _recall_last_behind(self, ticket: Ticket, now: float) -> bool:
        last = ticket.submitter.reserved.first()
        if last is None or last[2].place < ticket.place:
            return False
        self.recall([last[2]], now)
        return True
