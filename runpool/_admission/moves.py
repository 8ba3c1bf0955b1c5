"""The moves that a change is made of. Each takes a ticket along one arrow, and keeps the counts.

None of them commits, or calls a user. The public ones are for `Controls` and the listener too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import count

import anyio

from .._base.errors import JobCancelled, Rejected
from .books import Books
from .limits import Limits
from .records import (
    ASKING,
    BACKING_OFF,
    CANCELLED,
    FAILED,
    GRANTED,
    HELD,
    NEW,
    REJECTED,
    SUCCEEDED,
    WAITING,
    Loan,
    Submitter,
    Ticket,
)
from .reporting import Reporter

_FRACTIONS = 2**20  # places in line between one job's and the next's, for its requests


class Moves(Books):
    def __init__(self, limits: Limits, look_again: Callable[[], None]) -> None:
        super().__init__(limits)
        self.reporter = Reporter(self, look_again)
        self._seq = count()

    def _grant(self, ticket: Ticket) -> None:
        submitter, total = ticket.submitter, self.total
        total.active += 1
        total.used += ticket.weight
        submitter.active += 1
        submitter.used += ticket.weight if submitter.weighted else 1
        if (key_state := ticket.key_state) is not None:
            key_state.holders[ticket] = None
            if key_state.lanes or key_state.stopped_lines:
                self.order.reopen(key_state)
        self._mark_granted(ticket)

    def _mark_granted(self, ticket: Ticket) -> None:
        submitter, total = ticket.submitter, self.total
        ticket.state = GRANTED
        self.holders[ticket] = self.unstarted[ticket] = None
        total.pending -= 1
        total.starting += 1
        submitter.pending -= 1
        submitter.starting += 1
        if submitter.audience is not None:
            submitter.audience.touch()
        submitter.on_granted(ticket)

    def _hand_over_slot(self, ticket: Ticket) -> bool:
        """Pass the slot straight to the next in line, where a dispatch could only do the same."""
        submitter = ticket.submitter
        if not (
            self.limits.cap_only
            and ticket.charge is None
            and submitter.line.size == self.total.pending
            and self.heaviest == 1
            and not self.keys.states
            and submitter.used <= submitter.cap
            and not (submitter.paused or submitter.keeps_places or submitter.away)
            and self.listener is None
            and not self.loans
        ):
            return False
        del self.holders[ticket]
        self._mark_granted(self.order.pop(submitter))
        return True

    def _free_slot(self, ticket: Ticket, now: float) -> None:
        """Undo `_grant`, and the `Limits.take` before it."""
        submitter, total = ticket.submitter, self.total
        if not (self.loans and ticket in self.loans):
            self.limits.release(ticket, now)
            total.active -= 1
            total.used -= ticket.weight
        if ticket.state == GRANTED:
            if self.listener is not None:
                self.listener.taken_back(ticket, now)
            del self.unstarted[ticket]
            total.starting -= 1
            submitter.starting -= 1
        del self.holders[ticket]
        submitter.active -= 1
        submitter.used -= ticket.weight if submitter.weighted else 1
        if submitter.away or submitter.returning:
            if ticket in submitter.away:
                del submitter.away[ticket]
                submitter.used += 1  # it had no place to give up
            submitter.returning.pop(ticket, None)
            self.let_back_in(submitter)
        if submitter.turn is None and submitter.line.size:
            self.order.offer(submitter)
        if (key_state := ticket.key_state) is not None:
            key_state.holders.pop(ticket, None)
            if key_state.lanes or key_state.stopped_lines:
                self.order.reopen(key_state)

    def _lend(self, loan: Loan, request: Ticket, now: float) -> None:
        """The job gives up its slot, and its key's too if the request has the same key.

        Its requests wait at its place in line, ahead of the jobs that have yet to start. The first
        is charged to the rates in its stead.
        """
        job = loan.job
        request.rank, request.weight = request.rank or job.rank, max(request.weight, job.weight)
        request.seq = job.seq + (next(self._seq) % _FRACTIONS + 1) / (_FRACTIONS + 1)
        shared_key = job.key_state if job.key == request.key else None
        if job not in self.loans:
            self.loans[job] = loan
            loan.borrowers.clear()  # of any that have outlived an earlier attempt
            request.cost = {**(job.cost or {}), **(request.cost or {})}
            if self.listener is not None:
                self.listener.taken_back(job, now)
            self.limits.lend(job, now, with_key=shared_key is not None)
            self.total.active -= 1
            self.total.used -= job.weight
        loan.borrowers[request] = None
        if shared_key is not None:
            shared_key.holders.pop(job, None)
            self.order.reopen(shared_key)

    def let_back_in(self, submitter: Submitter) -> None:
        """Those that have stepped out get their places back in the order in which they asked."""
        returning = submitter.returning
        while returning and submitter.used - len(returning) < submitter.cap:
            ticket = next(iter(returning))
            self.notices.append((returning.pop(ticket), ticket))

    def _wait_again(self, ticket: Ticket, error: BaseException | None, now: float) -> None:
        """An attempt has failed, and another may follow. `_back_off` or `_hold` must."""
        if self.reporter.listening:
            self.reporter.report(ticket, "retrying", now, error)
        ticket.started, ticket.task, ticket.since = None, None, now
        ticket.attempt += 1
        self.total.pending += 1
        ticket.submitter.pending += 1

    def _back_off(self, ticket: Ticket, until: float, in_place: bool) -> None:
        def arrive() -> None:
            if not in_place:
                ticket.seq = next(self._seq)
            self.release(ticket, self.clock.now())

        ticket.state, ticket.since, ticket.kept_place = BACKING_OFF, until, in_place
        ticket.submitter.backing_off[ticket] = self.timers.at(until, arrive)
        ticket.submitter.on_changed(ticket)

    def _hold(self, ticket: Ticket) -> None:
        submitter = ticket.submitter
        ticket.state, ticket.kept_place, submitter.held[ticket] = HELD, True, None
        if submitter.audience is not None:  # no rate holds it back now
            submitter.audience.touch()
        submitter.on_changed(ticket)
        if ticket.lends_place:
            self.notices.append((type(ticket).on_held, ticket))

    def hold(self, ticket: Ticket, now: float) -> None:
        """Take a pending ticket out of whatever it waits in, until it is released."""
        self._leave_line(ticket, now)
        if ticket.key_state is not None:
            self.order.reopen(ticket.key_state)
        self._hold(ticket)

    def release(self, ticket: Ticket, now: float) -> None:
        """Send a ticket that is HELD or BACKING_OFF to the line, if the listener lets it go."""
        if ticket.lends_place and ticket.outer and ticket.outer in ticket.outer.submitter.away:
            self.notices.append((type(ticket).on_released, ticket))
            return
        verdict = self.listener is not None and self.listener.arriving(ticket, now)
        if isinstance(verdict, Exception):
            self.remove(ticket, verdict, now)
        elif verdict:
            self.hold(ticket, now)
        else:
            self._leave_line(ticket, now)
            self._rejoin_line(ticket)

    def _leave_key(self, ticket: Ticket, now: float) -> None:
        if (key_state := ticket.key_state) is not None:
            del key_state.tickets[ticket]
            self.keys.leave(key_state, now)
            ticket.key_state = None

    def _end(self, ticket: Ticket, state: str, error: BaseException | None, now: float) -> None:
        submitter, total = ticket.submitter, self.total
        if ticket.stand_in is not None and ticket.drop_stand_in(error):
            state, error = SUCCEEDED, None
        ticket.error, ticket.task, ticket.failures = error, None, None
        ticket.state = state  # last, since the job's own thread may be looking
        if submitter.expiries and ticket in submitter.expiries:
            self.timers.cancel(submitter.expiries.pop(ticket))
        if ticket.key_state is not None:
            ticket.key_state.succeeded += state == SUCCEEDED
            self._leave_key(ticket, now)
        if ticket.loan is not None:
            ticket.loan.borrowers.pop(ticket, None)
        if submitter.keeps_places and state in (SUCCEEDED, FAILED):
            submitter.kept += 1
            submitter.used += 1
        if state == SUCCEEDED:
            total.succeeded += 1
            submitter.succeeded += 1
        elif state == FAILED:
            total.failed += 1
            submitter.failed += 1
        elif state == CANCELLED:
            total.cancelled += 1
            submitter.cancelled += 1
        else:
            total.rejected += 1
            submitter.rejected += 1
        if self.reporter.listening:
            self.reporter.report(ticket, state, now, None if state == CANCELLED else error)
        if submitter.on_ended is not None:
            self.notices.append((submitter.on_ended, ticket))

    def remove(self, ticket: Ticket, error: Exception | None, now: float) -> None:
        """End a ticket that has not begun. Its attempt has spent nothing."""
        if ticket.state == GRANTED:
            self._free_slot(ticket, now)
        elif ticket.state != NEW:
            self._leave_line(ticket, now)
            self.total.pending -= 1
            ticket.submitter.pending -= 1
            if ticket.key_state is not None:
                self.order.reopen(ticket.key_state)
        state: str
        if isinstance(error, Rejected | anyio.WouldBlock):
            state = REJECTED
        else:
            if not ticket.may_wait:
                self.reporter.report(ticket, "queued", now)
            state = CANCELLED if error is None or isinstance(error, JobCancelled) else FAILED
        if self.listener is not None:
            self.listener.ended(ticket, state, now)
        self._end(ticket, state, error, now)
        ticket.submitter.on_changed(ticket)

    def _leave_line(self, ticket: Ticket, now: float) -> None:
        """Take a pending ticket out of whatever it waits in."""
        if ticket.state == WAITING:
            self.order.remove(ticket)
        elif ticket.state == ASKING:
            self._stop_asking(ticket)
            self.limits.release(ticket, now)
            if self.listener is not None:
                self.listener.taken_back(ticket, now)
        elif ticket.state == HELD:
            del ticket.submitter.held[ticket]
        else:
            self.timers.cancel(ticket.submitter.backing_off.pop(ticket))

    def _rejoin_line(self, ticket: Ticket) -> None:
        ticket.state = WAITING
        self.order.add(ticket)
        if ticket.key_state is not None:
            self.order.reopen(ticket.key_state)
        if ticket.submitter.audience is not None:
            ticket.submitter.audience.touch()
        ticket.submitter.on_changed(ticket)

    def recall(self, tickets: Iterable[Ticket], now: float) -> None:
        """Put those of `tickets` that are GRANTED or ASKING back in their places."""
        for ticket in [each for each in tickets if each.state in (GRANTED, ASKING)]:
            if ticket.state == GRANTED:
                self._free_slot(ticket, now)
                self.total.pending += 1
                ticket.submitter.pending += 1
            else:
                self._leave_line(ticket, now)
            self._rejoin_line(ticket)

    def _start_asking(self, ticket: Ticket) -> None:
        submitter = ticket.submitter
        ticket.state = ASKING
        submitter.used += submitter.size(ticket)
        submitter.asking[ticket] = submitter.reserved.push(-ticket.rank, -ticket.seq, ticket)
        if ticket.key_state is not None:
            self.order.reopen(ticket.key_state)

    def _unreserve(self, ticket: Ticket) -> None:
        submitter = ticket.submitter
        if (entry := submitter.asking[ticket]) is not None:
            submitter.reserved.remove(entry)
            submitter.asking[ticket] = None
            submitter.used -= submitter.size(ticket)
            self.order.offer(submitter)

    def _stop_asking(self, ticket: Ticket) -> None:
        self._unreserve(ticket)
        del ticket.submitter.asking[ticket]
        self.order.release_lane(ticket)
