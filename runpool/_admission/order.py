"""Which waiting ticket is next.

The rule is priority, then arrival, passing over only those that their own submitter or their own
key holds back. One sorted list would be right, but each look would walk past all of those. So
they are kept out of the way, and come back when what held them has changed:

    turns            submitters that have room, by their first ticket
      submitter.line   its tickets, but for those in lanes
    key.next_lanes   a busy key's lanes, by their first ticket
      lane.line        the tickets of one submitter that this key has refused

A submitter that is full or paused loses its turn, until the scheduler offers it again. A ticket
that its key refuses moves to a lane. When the key may have opened, just one ticket goes back from
the best lane to its line, and when that one moves on, the next follows. So a blocked key or a full
map costs nothing while others run, however many tickets it has.

Say maps A and B both have tickets in lanes at one key, and A's are older. The key opens, and A's
first goes back to A's line, `ahead` of its lane. If A fills up before that ticket is granted, the
key would stand idle with B waiting. So A notes the key in `keys_to_reopen`, and when it loses its
turn, B's first ticket is sent for.

`FairOrder`, for `Limiter(fair=True)`, keeps all of that and chooses differently among the lines.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import count
from typing import Any

from .._base.line import Entry, Line
from .alarm import Timers
from .records import Counted, KeyState, Lane, Submitter, Ticket, Total


class Order:
    """Keeps the WAITING tickets. It reads the scheduler's counts, and changes none."""

    def __init__(self, total: Total, timers: Timers) -> None:
        # A turn is never behind its submitter's first ticket. It may be ahead, once that ticket
        # has gone, and is put right when it comes up.
        self.turns: Line[Submitter] = Line()
        self.too_heavy: Ticket | None = None  # the latest to be passed over with some room free
        self.keys_to_count: dict[KeyState, None] = {}  # their `rate_limited` has been changed
        self._passed_over: dict[Submitter, None] = {}  # those with a line but no turn
        self._total, self._timers = total, timers

    # Joining and leaving

    def add(self, ticket: Ticket) -> None:
        submitter = ticket.submitter
        if submitter.lanes and (lane := submitter.lanes.get(ticket.key_state)):  # type: ignore[arg-type]
            first = lane.line.first()
            if first is not None and (first[0], first[1]) < (ticket.rank, ticket.seq):
                ticket.lane, ticket.entry = lane, lane.line.push(ticket.rank, ticket.seq, ticket)
                return
        self._join_line(ticket)

    def _join_line(self, ticket: Ticket) -> None:
        submitter, rank = ticket.submitter, ticket.rank
        ticket.entry = submitter.line.push(rank, ticket.seq, ticket)
        turn = submitter.turn
        if turn is None:
            if submitter.used < submitter.cap or submitter.line.size == 1:
                self.offer(submitter)
        elif rank < turn[0] or (ticket.seq < turn[1] and rank == turn[0]):
            self.offer(submitter)

    def remove(self, ticket: Ticket) -> None:
        """Take a ticket out. If it has a key, `reopen` that once its holders are up to date."""
        submitter, lane = ticket.submitter, ticket.lane
        if lane is not None:
            lane.line.remove(ticket.entry)
            ticket.lane = None
            self._update(lane)
            return
        submitter.line.remove(ticket.entry)
        if submitter.lanes:
            self.release_lane(ticket)
        if not submitter.line.size:
            self._pass_over(submitter)
        elif submitter.turn is None:  # it may have been too heavy for those behind it
            self.offer(submitter)

    take = remove  # for the ticket that `first` gave, as it is granted

    def pop(self, submitter: Submitter) -> Ticket:
        """Take out the first in the line of a submitter whose tickets have no keys."""
        ticket = submitter.line.pop()
        if not submitter.line.size:
            self._pass_over(submitter)
        return ticket

    def offer(self, submitter: Submitter) -> None:
        """Give `submitter` its turn, after a change that may have made room in it."""
        entry = submitter.line.first()
        if entry is None or submitter.used >= submitter.cap or submitter.halted:
            self._pass_over(submitter)
            return
        if submitter.turn is not None:
            self.turns.remove(submitter.turn)
        elif self._passed_over:
            self._passed_over.pop(submitter, None)
        submitter.turn = self.turns.push(entry[0], entry[1], submitter)

    def _pass_over(self, submitter: Submitter) -> None:
        if submitter.turn is not None:
            self.turns.remove(submitter.turn)
            submitter.turn = None
        if submitter.line.size:
            self._passed_over[submitter] = None
        elif self._passed_over:
            self._passed_over.pop(submitter, None)
        while submitter.keys_to_reopen:
            self.reopen(submitter.keys_to_reopen.popitem()[0])

    # Choosing

    def would_be_first(self, ticket: Ticket, now: float) -> bool:
        """Whether `first` would surely give this ticket, once in its submitter's empty line."""
        submitter, key_state = ticket.submitter, ticket.key_state
        size = ticket.weight if submitter.weighted else 1
        if self.turns.size or submitter.halted or submitter.used + size > submitter.cap:
            return False
        return key_state is None or (
            not key_state.lanes and key_state.admits_at(ticket, now) <= now
        )

    def first(self, now: float) -> Ticket | None:
        """The best ticket that neither its submitter nor its key holds back."""
        turns = self.turns
        while (turn := turns.first()) is not None:
            submitter: Submitter = turn[2]
            entry = submitter.line.first()
            if entry is None or submitter.used >= submitter.cap or submitter.halted:
                self._pass_over(submitter)
            elif turns.size > 1 and (entry[1] != turn[1] or entry[0] != turn[0]):
                self.offer(submitter)
            else:
                ticket: Ticket = entry[2]
                key_state = ticket.key_state
                if key_state is not None and not self._key_admits(ticket, key_state, now):
                    self._move_to_lane(ticket, key_state)
                elif submitter.weighted and 0 < submitter.used > submitter.cap - ticket.weight:
                    # One that is heavier than an `Adaptive`'s whole limit goes when it is alone.
                    self._stop_line(ticket)
                else:
                    return ticket
        return None

    def _stop_line(self, ticket: Ticket) -> None:
        self.too_heavy = ticket  # lighter ones behind it must not overtake
        if ticket.key_state is not None:  # unless its key gets busy
            ticket.key_state.stopped_lines[ticket.submitter] = None
        self._pass_over(ticket.submitter)

    def _key_admits(self, ticket: Ticket, key_state: KeyState, now: float) -> bool:
        if key_state.closed_from is not None and ticket.place > key_state.closed_from:
            return False  # a cheap ticket must not overtake the costly one that was refused
        lane = key_state.lanes.get(ticket.submitter)
        ahead = () if lane is None or ticket in lane.ahead else lane.ahead
        if ahead and any(other.place < ticket.place for other in ahead):
            return False
        opens = key_state.admits_at(ticket, now)
        if opens <= now:
            return True
        self._clear_refusal(key_state)
        key_state.closed_from = ticket.place
        if opens < math.inf:
            key_state.timer = self._timers.at(opens, partial(self._reopen_on_time, key_state))
        if key_state.rate_holds_back(ticket, now):
            key_state.rate_limited, self.keys_to_count[key_state] = True, None
        return False

    # Lanes

    def reopen(self, key_state: KeyState) -> None:
        """Try the key again, after a change to its holders, its rates or who waits for it."""
        if key_state.closed_from is not None:
            self._clear_refusal(key_state)
        while key_state.stopped_lines:
            self.offer(key_state.stopped_lines.popitem()[0])
        next_lanes = key_state.next_lanes
        while next_lanes is not None and next_lanes.size and len(key_state.holders) < key_state.cap:
            lane = next_lanes.pop()
            ticket, submitter = lane.line.pop(), lane.submitter
            lane.ahead[ticket] = None
            lane.entry = ticket.lane = None
            self._join_line(ticket)
            if submitter.audience is not None:
                submitter.audience.touch()
            if submitter.turn is not None:
                if next_lanes.size:  # should it lose its turn first, they must not be left waiting
                    submitter.keys_to_reopen[key_state] = None
                return

    def _reopen_on_time(self, key_state: KeyState) -> None:
        key_state.timer = None
        self.reopen(key_state)

    def _clear_refusal(self, key_state: KeyState) -> None:
        key_state.closed_from = None
        if key_state.timer is not None:
            self._timers.cancel(key_state.timer)
            key_state.timer = None
        if key_state.rate_limited:
            key_state.rate_limited, self.keys_to_count[key_state] = False, None

    def hold_lane(self, ticket: Ticket) -> None:
        """Keep back the tickets behind this one, which is waiting for its key elsewhere."""
        assert ticket.key_state is not None
        lane = self._lane(ticket.submitter, ticket.key_state)
        lane.ahead[ticket] = None
        self._update(lane)

    def release_lane(self, ticket: Ticket) -> None:
        """If `ticket` was ahead of its lane, it is no longer."""
        lane = ticket.submitter.lanes.get(ticket.key_state)  # type: ignore[arg-type]
        if lane is not None and ticket in lane.ahead:
            del lane.ahead[ticket]
            ticket.submitter.keys_to_reopen.pop(lane.key_state, None)
            self._update(lane)

    def _move_to_lane(self, ticket: Ticket, key_state: KeyState) -> None:
        submitter = ticket.submitter
        submitter.line.remove(ticket.entry)
        lane = ticket.lane = self._lane(submitter, key_state)
        ticket.entry = lane.line.push(ticket.rank, ticket.seq, ticket)
        # Those behind it can speak for the lane no longer, or they would overtake it.
        lane.ahead = {other: None for other in lane.ahead if other.place < ticket.place}
        submitter.keys_to_reopen.pop(key_state, None)
        self._update(lane)
        if submitter.audience is not None:
            submitter.audience.touch()

    def _lane(self, submitter: Submitter, key_state: KeyState) -> Lane:
        lane = key_state.lanes.get(submitter)
        if lane is None:
            lane = Lane(submitter, key_state)
            key_state.lanes[submitter] = submitter.lanes[key_state] = lane
            submitter.rate_limited_keys += key_state.counted_as_limited
        return lane

    def _update(self, lane: Lane) -> None:
        """Put a lane that has changed in its place among its key's, or delete it."""
        key_state, submitter = lane.key_state, lane.submitter
        if key_state.next_lanes is None:
            key_state.next_lanes = Line()
        if lane.entry is not None:
            key_state.next_lanes.remove(lane.entry)
            lane.entry = None
        if lane.ahead:
            return
        if (first := lane.line.first()) is not None:
            lane.entry = key_state.next_lanes.push(first[0], first[1], lane)
        else:
            del key_state.lanes[submitter], submitter.lanes[key_state]
            submitter.rate_limited_keys -= key_state.counted_as_limited

    def count_rate_limited_keys(self) -> None:
        """Bring the tallies up to date. A key that opens and closes in between costs nothing."""
        while self.keys_to_count:
            key_state = self.keys_to_count.popitem()[0]
            if change := key_state.rate_limited - key_state.counted_as_limited:
                key_state.counted_as_limited = key_state.rate_limited
                self._total.rate_limited_keys += change
                for submitter in key_state.lanes:
                    submitter.rate_limited_keys += change
                    if submitter.audience is not None:
                        submitter.audience.touch()

    # Looking

    def place(self, ticket: Ticket) -> tuple[float, ...]:
        """Of two pending tickets that nothing holds back, the lower goes first."""
        return ticket.place

    def waits_for_room(self, submitter: Submitter) -> Ticket | None:
        """The ticket that the submitter must find room for, before any of its others."""
        return self.front(submitter)

    def front(self, scope: Counted) -> Ticket | None:
        """The first in a submitter's line. For the limiter, in that of whoever is likely next."""
        submitter: Any = scope
        if scope is self._total:
            turn = self.turns.first()
            submitter = next(reversed(self._passed_over), None) if turn is None else turn[2]
        entry = None if submitter is None else submitter.line.first()
        return None if entry is None else entry[2]


class Share:
    """The WAITING tickets of one key at one priority. It exists while there are any."""

    __slots__ = ("entry", "number", "parts", "rank", "ready", "waiting")

    def __init__(self, rank: float, number: int) -> None:
        self.rank, self.number = rank, number  # its place in the round
        self.waiting = 0  # those in lanes too, so that a busy key keeps its number
        self.parts: dict[Submitter, Part] = {}
        self.ready: Line[Part] = Line()  # those that are not parked, by their first ticket
        self.entry: Entry | None = None  # in the round, while any part is ready


class Part:
    """The tickets of a share that are in one submitter's line. It exists while there are any."""

    __slots__ = ("entry", "is_parked", "line", "share", "submitter")

    def __init__(self, share: Share, submitter: Submitter) -> None:
        self.share, self.submitter = share, submitter
        self.line: Line[Ticket] = Line()
        self.is_parked = False
        self.entry: Entry | None = None  # in its share's `ready`, or among its submitter's parked


_REQUESTS = object()  # in place of a key: see `FairOrder._draw`


class FairOrder(Order):
    """Priority, then keys in turn, then arrival.

    A key draws a number when it begins to wait, and a new one each time that one of its tickets is
    granted. The lowest number goes next. So a key is never more than one round from its turn,
    whatever it did before, and there is nothing to remember about a key that does not wait.

    It would be less work to give each ticket its round as it arrives, and leave the lines to sort
    them. But a key would then pay for rounds whose tickets had timed out, and save up those that
    went by while it was paused. So the numbers belong to keys, and `first` reads a second index:

        round            shares that have a part ready, by priority and number
          share.ready      its parts, by their first ticket
            part.line        its tickets in one submitter's line

    A part that comes up while its submitter is full is *parked* with that submitter, out of the
    way. Once the submitter has room, its parts return one by one, each just before its number is
    due. To bring all back at once would cost a step for each key, whenever a job of a map ended.
    """

    def __init__(self, total: Total, timers: Timers) -> None:
        super().__init__(total, timers)
        self._numbers = count()
        self._shares: dict[tuple[float, object], Share] = {}
        self._round: Line[Share] = Line()
        self._listed: dict[Ticket, tuple[Part, Entry]] = {}  # all that are in a submitter's line
        self._parked: dict[Submitter, Line[Part]] = {}  # by the numbers that they had then
        self._due: Line[Submitter] = Line()  # those with a turn, by their first parked part
        self._due_entries: dict[Submitter, Entry] = {}

    # Numbers

    def _name(self, ticket: Ticket) -> tuple[float, object]:
        return ticket.rank, ticket.key_state if ticket.loan is None else _REQUESTS

    def _draw(self, ticket: Ticket) -> int:
        """A request on its job's slot goes before every key, since that job has had its turn.

        Otherwise each job would give up its slot to the next, and all would start at once.
        """
        return next(self._numbers) if ticket.loan is None else -1

    def add(self, ticket: Ticket) -> None:
        if (share := self._shares.get(name := self._name(ticket))) is None:
            share = self._shares[name] = Share(ticket.rank, self._draw(ticket))
        share.waiting += 1
        super().add(ticket)

    def remove(self, ticket: Ticket) -> None:
        share = self._shares[name := self._name(ticket)]
        share.waiting -= 1
        if not share.waiting:
            del self._shares[name]
        if ticket.lane is None:
            self._unlist(ticket)
        super().remove(ticket)

    def take(self, ticket: Ticket) -> None:
        share = self._listed[ticket][0].share
        share.number = self._draw(ticket)
        self._place_share(share)
        self.remove(ticket)

    def pop(self, submitter: Submitter) -> Ticket:
        ticket = self.front(submitter)  # with only one key, the line is in order as it is
        assert ticket is not None
        self.take(ticket)
        return ticket

    # Choosing

    def would_be_first(self, ticket: Ticket, now: float) -> bool:
        """A key that has a number must go through the line, to draw its next."""
        return self._name(ticket) not in self._shares and super().would_be_first(ticket, now)

    def first(self, now: float) -> Ticket | None:
        while True:
            due, best = self._due.first(), self._round.first()
            if due is not None and (best is None or (due[0], due[1][0]) <= (best[0], best[1])):
                self._unpark(due[2])
            elif best is None:
                return None
            else:
                ticket = _first_in(best[2].ready)
                submitter, key_state = ticket.submitter, ticket.key_state
                if submitter.turn is None or submitter.used >= submitter.cap or submitter.halted:
                    self._place_part(self._listed[ticket][0], parked=True)
                    self._pass_over(submitter)
                elif key_state is not None and not self._key_admits(ticket, key_state, now):
                    self._move_to_lane(ticket, key_state)
                elif submitter.weighted and 0 < submitter.used > submitter.cap - ticket.weight:
                    self._place_part(self._listed[ticket][0], parked=True)
                    self._stop_line(ticket)
                else:
                    return ticket

    def place(self, ticket: Ticket) -> tuple[float, ...]:
        share = self._shares.get(self._name(ticket))
        return ticket.rank, math.inf if share is None else share.number, ticket.seq

    def waits_for_room(self, submitter: Submitter) -> Ticket | None:
        """That is not known until one of its parts has come up."""
        return _first_in(self._parked[submitter]) if submitter in self._parked else None

    def front(self, scope: Counted) -> Ticket | None:
        best = self._round.first() if scope is self._total else None
        return super().front(scope) if best is None else _first_in(best[2].ready)

    # Keeping the index in step with the submitters' lines and turns

    def _join_line(self, ticket: Ticket) -> None:
        share, submitter = self._shares[self._name(ticket)], ticket.submitter
        if (part := share.parts.get(submitter)) is None:
            part = share.parts[submitter] = Part(share, submitter)
        entry = part.line.push(ticket.rank, ticket.seq, ticket)
        self._listed[ticket] = part, entry
        if part.line.first() is entry and not part.is_parked:
            self._place_part(part, parked=False)
        super()._join_line(ticket)

    def _move_to_lane(self, ticket: Ticket, key_state: KeyState) -> None:
        self._unlist(ticket)
        super()._move_to_lane(ticket, key_state)
        if not ticket.submitter.line.size:
            self._pass_over(ticket.submitter)

    def _unlist(self, ticket: Ticket) -> None:
        part, entry = self._listed.pop(ticket)
        part.line.remove(entry)
        if not (part.is_parked and part.line.size):
            self._place_part(part, parked=False)

    def offer(self, submitter: Submitter) -> None:
        super().offer(submitter)
        self._place_submitter(submitter)

    def _pass_over(self, submitter: Submitter) -> None:
        super()._pass_over(submitter)
        self._place_submitter(submitter)

    def _unpark(self, submitter: Submitter) -> None:
        if submitter.used >= submitter.cap or submitter.halted:
            self._pass_over(submitter)
            return
        if submitter in self._parked and (first := self._parked[submitter].first()) is not None:
            self._place_part(first[2], parked=False)
        self._place_submitter(submitter)

    def _place_part(self, part: Part, *, parked: bool) -> None:
        """Put a part that has changed with its share or its submitter, or delete it."""
        share, submitter = part.share, part.submitter
        if part.entry is not None:
            (self._parked[submitter] if part.is_parked else share.ready).remove(part.entry)
            if part.is_parked and not self._parked[submitter].size:
                del self._parked[submitter]
        part.is_parked = parked
        if (first := part.line.first()) is None:
            del share.parts[submitter]
        elif parked:
            if submitter not in self._parked:
                self._parked[submitter] = Line()
            part.entry = self._parked[submitter].push(share.rank, share.number, part)
        else:
            part.entry = share.ready.push(first[0], first[1], part)
        self._place_share(share)

    def _place_share(self, share: Share) -> None:
        if share.entry is not None and (not share.ready.size or share.entry[1] != share.number):
            self._round.remove(share.entry)
            share.entry = None
        if share.entry is None and share.ready.size:
            share.entry = self._round.push(share.rank, share.number, share)

    def _place_submitter(self, submitter: Submitter) -> None:
        if (entry := self._due_entries.pop(submitter, None)) is not None:
            self._due.remove(entry)
        parked = None if submitter.turn is None else self._parked.get(submitter)
        if parked is not None and (first := parked.first()) is not None:
            unique: Any = first[1], id(submitter)  # others may have parts of the same share
            self._due_entries[submitter] = self._due.push(first[0], unique, submitter)


def _first_in(parts: Line[Part]) -> Ticket:
    """The first ticket of the first part, which must exist."""
    entry: Any = parts.first()
    return entry[2].line.first()[2]  # type: ignore[no-any-return]
