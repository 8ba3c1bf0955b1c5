"""The records that admission works on: a `Ticket` for each job, and the `Scope`s that it is in.

A ticket's states. Only the scheduler moves it along an arrow.

                         +------------- a failed attempt, with a retry -----------+
                         v                                                        |
               BACKING_OFF or HELD                                                |
                         | its delay has passed, or it is released                |
                         v                                                        |
    NEW --submit--> WAITING ---every limit allows it---> GRANTED --begin--> RUNNING
                      |  ^                                ^  |                    |
                      |  +----------- recalled -----------|--+                    | finish
                      v                                   |                       v
                    ASKING -------- Redis says yes -------+       SUCCEEDED, FAILED or CANCELLED

The listener may also make a ticket HELD as it is submitted, or while it is WAITING.

A grant is provisional. It is made in whichever task frees a slot, and some passes of the loop pass
before the job's own task runs and begins it. If a pause, a lower cap or a cancellation comes in
between, the grant is taken back in full, so "no job starts after that" holds without any await.

A ticket that has not begun can be withdrawn, and then ends as CANCELLED, FAILED or REJECTED. The
listener can also have it HELD, in no line, until the listener releases it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any, Final

from .._base.errors import ResponseError
from .._base.line import Entry, Line
from .._base.loops import Task
from .._values.events import RunningJob
from .._values.pushback import Adaptive
from .._values.rates import RateList
from .alarm import ClockWatcher
from .audience import Audience
from .meters import Charge, Meters

DEFAULT_CAP: Final = 32

NEW: Final = "new"
BACKING_OFF: Final = "backing off"
HELD: Final = "held"
WAITING: Final = "waiting"
ASKING: Final = "asking"  # it has room in its map or queue, and limits elsewhere have yet to answer
GRANTED: Final = "granted"
RUNNING: Final = "running"
SUCCEEDED: Final = "succeeded"
FAILED: Final = "failed"
CANCELLED: Final = "cancelled"
REJECTED: Final = "rejected"  # it would not wait, or was turned away with `Rejected`

IN_LINE: Final = frozenset({WAITING, ASKING})
PENDING: Final = IN_LINE | {BACKING_OFF, HELD}
NOT_BEGUN: Final = PENDING | {GRANTED}
ENDED: Final = frozenset({SUCCEEDED, FAILED, CANCELLED, REJECTED})


class Ticket:
    """What a job asks for, which its submitter fills in, and where it stands."""

    __slots__ = (
        "attempt",
        "call_number",
        "charge",
        "cost",
        "entry",
        "error",
        "failures",
        "index",
        "kept_place",
        "key",
        "key_state",
        "lane",
        "rank",
        "seq",
        "since",
        "stand_in",
        "started",
        "state",
        "submitter",
        "task",
        "was_suspect",
        "weight",
    )

    rank: float  # minus its priority, so that the lowest goes first
    key: Hashable
    weight: int
    cost: Mapping[str, float] | None
    shared: Sized | None = None  # for a batched call: the items that it stands for
    may_wait = True  # false for `slot(wait=False)`, and for a caller that may be shed
    outer: Ticket | None = None  # for a direct call: the job of a map or queue that it is part of
    lends_place = False  # whether that job can only wait while this call does
    loan: Loan | None = None  # for a request: that of the job that makes it, if on this limiter

    seq: (
        float  # breaks ties of rank, by arrival. A retry gets a new one, unless it keeps its place.
    )
    kept_place: bool  # from its second attempt: whether that has the `seq` of the one before
    since: float  # when this attempt began to wait
    entry: Entry  # while it is WAITING: its place in a line

    def __init__(self, submitter: Submitter, index: int | None) -> None:
        self.submitter = submitter
        self.index = index
        self.state: str = NEW
        self.attempt = 1
        self.was_suspect = False  # the listener's: whether it has failed while others were served
        self.call_number = 0  # the listener's, for its latest attempt
        self.failures: object = None  # pushback's record of them, from the first to the job's end
        self.error: BaseException | None = None  # once it has ended, why it did not succeed
        # The error that its latest attempt has failed with in place of returning a response. If the
        # ticket ends with this, it has succeeded. Else the response is passed over, and closed.
        self.stand_in: ResponseError | None = None
        self.started: float | None = None  # when this attempt began, if known
        self.task: Task = None  # while it is RUNNING: the task that must finish it, if known
        self.key_state: KeyState | None = None  # from submission to the end, if it has a key
        self.lane: Lane | None = None  # while it is WAITING at its key, not in its submitter's line
        self.charge: Charge | None = None  # while it is GRANTED or RUNNING under a local rate

    @property
    def place(self) -> tuple[float, float]:
        """Lower goes first."""
        return self.rank, self.seq

    def drop_stand_in(self, ending: BaseException | None = None) -> bool:
        """Return whether the ticket has ended with it."""
        stand_in, self.stand_in = self.stand_in, None
        if stand_in is not None and stand_in is not ending:
            stand_in.close_response()
        return stand_in is ending

    def view(self, index: int | None) -> RunningJob:
        raise NotImplementedError

    def on_held(self) -> None:
        """A notice for one that `lends_place`: its `outer` job may `step_out` now."""

    def on_released(self) -> None:
        """If that job is away, it must `come_back` before the ticket is released again."""

    def refusal(self) -> Exception | None:
        """It would have to wait: give its error, or None if it may, perhaps only from now on."""
        return None

    def interrupt(self, reason: Exception, within: float = math.inf) -> None:
        """If it is running, cancel the attempt, which then ends with `reason`."""
        raise NotImplementedError


class Loan:
    """A job's slot, which its requests to the same limiter have the use of.

    Were a job and its request each to need a slot, a full limiter would deadlock. So the job gives
    up its slot at its first request, for the rest of that attempt. See `Moves._lend`.
    """

    def __init__(self, job: Ticket) -> None:
        self.job = job
        # The scheduler's, for the present attempt
        self.borrowers: dict[Ticket, None] = {}  # the requests that have not ended

    def counts(self, ticket: Ticket, scope: Scope) -> bool:
        """Whether a success of the job, or of one of its requests, shows that `scope` is served.

        It is the requests that reach the server, so at first they count and the job does not. But a
        job that has failed before may get as far as its failing request each time, and would count
        as its own proof that the server works. So then only the job's success will do.
        """
        has_failed_before = self.job.failures is not None
        if scope is ticket.submitter:
            return True
        if ticket is self.job:
            return has_failed_before
        is_requests_own_key = scope is ticket.key_state and scope is not self.job.key_state
        return is_requests_own_key or not has_failed_before


class Scope:
    """What a ticket must get past: a whole limiter, one of its submitters, or one of its keys."""

    __slots__ = ("adaptive", "is_broken", "listener_state", "opens_at", "served", "succeeded")

    key: Hashable = None

    def __init__(self) -> None:
        self.succeeded = 0  # the scheduler's
        self.adaptive: Adaptive | None = None  # `Controls`'s: if that is what sets the cap
        self.opens_at = -math.inf  # `Controls`'s: the listener lets nothing start before this
        self.served = 0  # the listener's: the highest `call_number` that has been served
        self.is_broken = False  # the listener's: for `Statistics.breaker_open`
        self.listener_state: object = None  # pushback keeps the scope's `Circuit` here

    @property
    def load(self) -> int:
        """How much of the cap is taken."""
        raise NotImplementedError

    def size(self, ticket: Ticket) -> int:
        """How much of the cap the ticket takes."""
        return 1

    def running(self) -> Iterator[Ticket]:
        """Those that are GRANTED or RUNNING, the latest first."""
        raise NotImplementedError

    def in_line(self) -> Iterable[Ticket]:
        """Those that are WAITING or ASKING."""
        raise NotImplementedError

    def has_line(self) -> bool:
        """Whether one of those waits for this scope, and not for a paused queue or its own key."""
        raise NotImplementedError


class Counted(Scope):
    """A scope that users can watch. Only the scheduler changes its tallies."""

    __slots__ = (
        "active",
        "audience",
        "cancelled",
        "failed",
        "pending",
        "rate_limited_keys",
        "rejected",
        "starting",
        "used",
    )

    def __init__(self) -> None:
        super().__init__()
        self.pending = 0  # tickets in a PENDING state
        self.active = 0  # GRANTED or RUNNING
        self.starting = 0  # GRANTED
        self.used = self.failed = self.cancelled = self.rejected = 0
        self.rate_limited_keys = 0  # `Order`'s
        self.audience: Audience | None = None  # while anyone listens

    @property
    def load(self) -> int:
        return self.used

    @property
    def is_paused_or_full(self) -> tuple[bool, bool]:
        """By limits of its own, apart from the limiter's."""
        return False, False


class Total(Counted):
    """The whole limiter."""

    __slots__ = ("holders", "submitters")

    def __init__(self) -> None:
        super().__init__()
        self.submitters: dict[Submitter, None] = {}
        self.holders: dict[Ticket, None] = {}  # GRANTED or RUNNING, oldest first

    def size(self, ticket: Ticket) -> int:
        return ticket.weight

    def running(self) -> Iterator[Ticket]:
        return reversed(self.holders)

    def in_line(self) -> Iterable[Ticket]:
        return chain.from_iterable(each.in_line() for each in self.submitters)

    def has_line(self) -> bool:
        return any(each.has_line() for each in self.submitters)


class Submitter(Counted):
    """One source of tickets: a map, a queue, or all of a limiter's direct callers.

    It has a cap and a pause of its own, which the scheduler applies in the same step as the
    limiter's. The scheduler talks back through the callbacks. The first three are called in the
    middle of a change, so they may wake or start a task, but not call the scheduler or a user.

    Args:
        on_granted: Get some task to begin this ticket.
        on_changed: This ticket is pending anew or was withdrawn. With None, its room has changed.
        clock_watcher: Offer a parked task that could watch the clock. See `alarm`.
        on_ended: This ticket's state and error are final. It may call anything.
        before_clear: The limiter is about to withdraw all that waits. It may call anything.
    """

    has_input = False  # whether it is a map with items that it has yet to read
    # For a map: see `MapRun.has_items_ready`
    has_items_ready: Callable[[bool], bool] | None = None
    inner_calls: Any = None  # for a map that may wind down: an `InnerCalls`
    maps_a_wrapper = False  # whether each of its jobs is just a call of another limiter
    is_direct = False  # whether its tickets are those of callers, in no map or queue of its own

    def __init__(
        self,
        total: Total,
        cap: float | None = math.inf,
        *,
        weighted: bool = False,
        on_granted: Callable[[Any], None],
        on_changed: Callable[[Any], None],
        clock_watcher: Callable[[], ClockWatcher | None],
        on_ended: Callable[[Any], None] | None = None,
        before_clear: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.total = total
        self.on_granted, self.on_changed, self.on_ended = on_granted, on_changed, on_ended
        self.clock_watcher, self.before_clear = clock_watcher, before_clear
        self.weighted = weighted  # whether a ticket takes its weight out of `cap`, or just 1
        self.keeps_places = False  # whether a job that succeeds or fails waits for `free_places`

        # `Controls`'s
        self.cap = DEFAULT_CAP if cap is None else cap
        self.follows_limiter = cap is None  # whether `cap` is the limiter's, where that has one
        self.ceiling: float | None = None  # if set, a cap that follows goes no higher
        self.paused = False
        self.halted = False  # whether it is paused, or its `opens_at` is still to come
        self.pause_timer: Entry | None = None  # while it is paused for a limited time
        self.open_timer: Entry | None = None  # for `opens_at`

        # The scheduler's
        self.kept = 0  # places that are being kept. They count in `used`.
        self.backing_off: dict[Ticket, Entry] = {}  # each with its timer
        self.held: dict[Ticket, None] = {}
        self.expiries: dict[Ticket, Entry] = {}  # see `Scheduler.expire_at`
        self.away: dict[Ticket, None] = {}  # RUNNING without a place: see `Scheduler.step_out`
        self.returning: dict[Ticket, Callable[[Any], object]] = {}  # they count in `used`
        # An ASKING ticket has room reserved in `used` until its key turns out to be busy. Those
        # that have room are in `reserved`, last in order first, and `asking` gives the entry.
        self.asking: dict[Ticket, Entry | None] = {}
        self.reserved: Line[Ticket] = Line()

        # `Order`'s
        self.line: Line[Ticket] = Line()
        self.turn: Entry | None = None
        self.lanes: dict[KeyState, Lane] = {}
        self.keys_to_reopen: dict[KeyState, None] = {}

    def disown(self) -> None:
        """Its map or queue can never run again, so it is to be told nothing."""
        self.on_granted = self.on_changed = lambda _: None
        self.clock_watcher, self.on_ended, self.before_clear = lambda: None, None, None

    @property
    def settled(self) -> int:
        """How many of its jobs have an outcome."""
        return self.succeeded + self.failed + self.rejected

    @property
    def is_paused_or_full(self) -> tuple[bool, bool]:
        return self.paused, self.used >= self.cap

    @property
    def most(self) -> float:
        """What stands for `cap` where a fixed figure is needed."""
        if self.adaptive is not None:
            return self.adaptive.max
        searching = self.total.adaptive if self.follows_limiter else None
        return self.cap if searching is None else self.cap_under(searching.max)

    def cap_under(self, limiters_cap: float) -> float:
        """What `cap` is while it follows the limiter's."""
        if self.ceiling is not None:
            return min(max(limiters_cap, 1), self.ceiling)
        return max(limiters_cap, 1) if limiters_cap < math.inf else DEFAULT_CAP

    def size(self, ticket: Ticket) -> int:
        return ticket.weight if self.weighted else 1

    def running(self) -> Iterator[Ticket]:
        return (each for each in self.total.running() if each.submitter is self)

    def has_line(self) -> bool:
        return bool(self.line.size or self.asking) and not self.paused

    def in_line(self) -> Iterable[Ticket]:
        in_lanes = chain.from_iterable(lane.line for lane in self.lanes.values())
        return chain(self.asking, self.line, in_lanes)

    def all_pending(self) -> list[Ticket]:
        """In no particular order."""
        return [*self.in_line(), *self.backing_off, *self.held]

    def fronts(self) -> Iterator[Ticket]:
        """Its tickets in line that have none of its others in front of them."""
        yield from self.asking
        for line in chain([self.line], (lane.line for lane in self.lanes.values())):
            if (entry := line.first()) is not None:
                yield entry[2]


class KeyState(Scope):
    """One key's limits, and who holds it and waits for it."""

    __slots__ = (
        "cap",
        "closed_from",
        "counted_as_limited",
        "expiry",
        "holders",
        "keep_until",
        "key",
        "lanes",
        "meters",
        "next_lanes",
        "paused_until",
        "rate_limited",
        "rates",
        "stopped_lines",
        "tickets",
        "timer",
        "users",
    )

    def __init__(self, key: Hashable, rates: RateList, meters: Meters | None) -> None:
        Scope.__init__(self)
        self.key = key

        # `Limits`'s
        self.rates, self.meters = rates, meters  # no meters if the rates are applied elsewhere
        self.paused_until = -math.inf

        self.cap = math.inf  # `Controls`'s
        self.keep_until = -math.inf  # the listener's: its state matters until then

        # The scheduler's
        self.holders: dict[Ticket, None] = {}  # GRANTED or RUNNING
        self.tickets: dict[Ticket, None] = {}  # all that have not ended

        # `Keys`'s
        self.users = 0  # tickets that have not ended
        self.expiry: Entry | None = None  # while it has none, but a pause or a rate to remember

        # `Order`'s
        self.lanes: dict[Submitter, Lane] = {}
        self.next_lanes: Line[Lane] | None = None  # made when first needed: most keys never wait
        self.closed_from: tuple[float, float] | None = (
            None  # the place of the ticket that it refused
        )
        self.timer: Entry | None = None  # while it is closed until a known time
        self.stopped_lines: dict[Submitter, None] = {}  # by a ticket of this key that is too heavy
        self.rate_limited = self.counted_as_limited = False

    @property
    def load(self) -> int:
        return len(self.holders)

    def running(self) -> Iterator[Ticket]:
        return reversed(self.holders)

    def in_line(self) -> Iterable[Ticket]:
        return (each for each in reversed(self.tickets) if each.state in IN_LINE)

    def has_line(self) -> bool:
        return any(not each.submitter.paused for each in self.in_line())

    def admits_at(self, ticket: Ticket, now: float) -> float:
        """When the key lets `ticket` through: `now` or earlier, later, or inf if time won't do."""
        if len(self.holders) >= self.cap:
            return math.inf
        opens = self.paused_until if self.paused_until > self.opens_at else self.opens_at
        if self.meters is None:
            return opens
        return max(self.meters.ask(ticket.cost, now, ticket.since), opens)

    def rate_holds_back(self, ticket: Ticket, now: float) -> bool:
        if self.meters is None or len(self.holders) >= self.cap:
            return False
        return self.meters.opens_at(ticket.cost, now) > now


class Lane:
    """The tickets of one submitter that wait for one key. It exists while it has any."""

    __slots__ = ("ahead", "entry", "key_state", "line", "submitter")

    def __init__(self, submitter: Submitter, key_state: KeyState) -> None:
        self.submitter, self.key_state = submitter, key_state
        self.line: Line[Ticket] = Line()
        # Tickets that are trying the key on the lane's behalf: back in their submitter's line, or
        # waiting for the key in Redis. The rest of the lane stays put until they have moved on.
        self.ahead: dict[Ticket, None] = {}
        self.entry: Entry | None = None  # in `next_lanes`, if it has tickets and none is ahead
