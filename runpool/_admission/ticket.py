"""The records that admission works on: a `Ticket` for each job, a `Submitter` for each source.

A ticket's states. Only the scheduler moves it along an arrow.

                         +------------- a failed attempt, with a retry -----------+
                         v                                                        |
                    BACKING_OFF                                                   |
                         | its delay has passed                                   |
                         v                                                        |
    NEW --submit--> WAITING ---every limit allows it---> GRANTED --begin--> RUNNING
                      |  ^                                ^  |                    |
                      |  +----------- recalled -----------|--+                    | finish
                      v                                   |                       v
                    ASKING -------- Redis says yes -------+       SUCCEEDED, FAILED or CANCELLED

A grant is provisional. It is made in whichever task frees a slot, and some turns of the loop pass
before the job's own task runs and begins it. If a pause, a lower cap or a cancellation comes in
between, the grant is taken back in full, so "no job starts after that" holds without any await.

A ticket that has not begun can be withdrawn, and then ends as CANCELLED, FAILED or REJECTED.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Final

from .._base.line import Entry, Line
from .._base.loops import Task
from .._values.events import RunningJob, new_running_job

if TYPE_CHECKING:
    from .._feedback.tuner import Tuner
    from .._values.pushback import Adaptive
    from .alarm import ClockWatcher
    from .feedback import Feedback
    from .keys import KeyState
    from .meters import Charge
    from .order import Lane
    from .reporting import Audience
    from .scheduler import Scheduler

DEFAULT_CAP: Final = 32

NEW: Final = "new"
BACKING_OFF: Final = "backing off"
WAITING: Final = "waiting"
ASKING: Final = "asking"  # it has room in its map or queue, and limits elsewhere have yet to answer
GRANTED: Final = "granted"
RUNNING: Final = "running"
SUCCEEDED: Final = "succeeded"
FAILED: Final = "failed"
CANCELLED: Final = "cancelled"
REJECTED: Final = "rejected"  # it would not wait, or was turned away with `Rejected`

PENDING: Final = frozenset({BACKING_OFF, WAITING, ASKING})
NOT_BEGUN: Final = PENDING | {GRANTED}
ENDED: Final = frozenset({SUCCEEDED, FAILED, CANCELLED, REJECTED})


class Ticket:
    """What a job asks for, which its submitter fills in, and where it stands."""

    __slots__ = (
        "attempt",
        "charge",
        "cost",
        "entry",
        "error",
        "failed_retry",
        "first_sent",
        "index",
        "kept_place",
        "key",
        "key_state",
        "lane",
        "may_keep_back",
        "rank",
        "sent",
        "seq",
        "since",
        "started",
        "state",
        "submitter",
        "task",
        "weight",
    )

    rank: float  # minus its priority, so that the lowest goes first
    key: Hashable
    weight: int
    cost: Mapping[str, float] | None
    may_wait = True  # false for `slot(wait=False)`, and for a caller that may be shed
    nested = False  # whether it is a direct call from inside some other job

    seq: int  # breaks ties of rank, by arrival. A retry gets a new one, unless it keeps its place.
    first_sent: int  # the `sent` of its first failure, by which a tuner or an `Onset` knows it
    # For each tuner that has yet to count a failed retry: the latest, and whether it timed out
    failed_retry: dict[Tuner, tuple[int, bool]]
    kept_place: bool  # from its second attempt: whether that has the `seq` of the one before
    may_keep_back: bool  # once it has failed: whether its next attempt is as `onset.py` describes
    since: float  # when this attempt began to wait
    entry: Entry  # while it is WAITING: its place in a line

    def __init__(self, submitter: Submitter, index: int | None) -> None:
        self.submitter = submitter
        self.index = index
        self.state: str = NEW
        self.attempt = 1
        self.sent = 0  # the `Learner`'s number for its latest attempt, if there was one by then
        self.error: BaseException | None = None  # once it has ended, why it did not succeed
        self.started: float | None = None  # when this attempt began, if known
        self.task: Task = None  # while it is RUNNING: the task that must finish it, if known
        self.key_state: KeyState | None = None  # from submission to the end, if it has a key
        self.lane: Lane | None = None  # while it is WAITING at its key, not in its submitter's line
        self.charge: Charge | None = None  # while it is GRANTED or RUNNING under a local rate

    @property
    def in_flight(self) -> dict[Ticket, None]:
        """Those that hold a slot of its key, or else of its limiter, the oldest first."""
        return (self.key_state or self.submitter.scheduler).holders

    @property
    def has_max_wait(self) -> bool:
        return False

    @property
    def id(self) -> Hashable:
        return None

    @property
    def place(self) -> tuple[float, int]:
        """Lower goes first."""
        return self.rank, self.seq

    def view(self, index: int | None) -> RunningJob:
        return new_running_job(
            index, self.id, self.attempt, self.key, -self.rank, self._correct_cost
        )

    def _correct_cost(self, amounts: Mapping[str, float]) -> None:
        scheduler = self.submitter.scheduler
        if scheduler.loop.is_current() or self.state != RUNNING:
            scheduler.correct_cost(self, amounts)
        else:  # the job runs in a thread
            scheduler.loop.call(lambda: scheduler.correct_cost(self, amounts))

    def refusal(self) -> Exception | None:
        """It would have to wait: give its error, or None if it may, perhaps only from now on."""
        return None

    def interrupt(self, reason: Exception, within: float = math.inf) -> None:
        """If it is running, cancel the attempt, which then ends with `reason`."""
        raise NotImplementedError


class Counts:
    """The tallies of a whole limiter, or of one submitter. Only the scheduler changes them."""

    __slots__ = (
        "active",
        "audience",
        "cancelled",
        "failed",
        "feedback",
        "pending",
        "rejected",
        "starting",
        "succeeded",
        "used",
    )

    def __init__(self) -> None:
        self.pending = 0  # tickets in a PENDING state
        self.active = 0  # GRANTED or RUNNING
        self.starting = 0  # GRANTED
        self.used = 0  # how much of the cap is taken
        self.succeeded = self.failed = self.cancelled = self.rejected = 0
        self.feedback: Feedback | None = None  # once it has had a `Breaker` or an `Adaptive`
        self.audience: Audience | None = None  # while anyone listens


class Submitter(Counts):
    """One source of tickets: a map, a queue, or all of a limiter's direct callers.

    It has a cap and a pause of its own, which the scheduler applies in the same step as the
    limiter's. The scheduler talks back through the callbacks. The first three are called in the
    middle of a change, so they may wake or start a task, but not call the scheduler or a user.

    Args:
        on_granted: Get some task to begin this ticket.
        on_changed: This ticket is pending anew or was withdrawn. With None, the cap has changed.
        clock_watcher: Offer a parked task that could watch the clock. See `alarm`.
        on_ended: This ticket's state and error are final. It may call anything.
        before_clear: The limiter is about to withdraw all that waits. It may call anything.
    """

    def __init__(
        self,
        scheduler: Scheduler,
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
        self.scheduler = scheduler
        self.on_granted, self.on_changed, self.on_ended = on_granted, on_changed, on_ended
        self.clock_watcher, self.before_clear = clock_watcher, before_clear
        self.weighted = weighted  # whether a ticket takes its weight out of `cap`, or just 1
        self.keeps_places = False  # whether a job that succeeds or fails waits for `free_places`

        # `Controls`'s
        self.cap = DEFAULT_CAP if cap is None else cap
        self.follows_limiter = cap is None  # whether `cap` is the limiter's, where that has one
        self.first_cap: float | Adaptive | None = None  # one that was set before it was attached
        self.ceiling: float | None = None  # if set, a cap that follows goes no higher
        self.paused = False
        self.halted = False  # whether it is paused, or its `feedback` lets nothing through
        self.pause_timer: Entry | None = None  # while it is paused for a limited time

        # The scheduler's
        self.kept = 0  # places that are being kept. They count in `used`.
        self.backing_off: dict[Ticket, Entry] = {}  # each with its timer
        self.benched: dict[Ticket, Feedback] = {}  # those of them that wait for a circuit to close
        # An ASKING ticket has room set aside in `used` until its key turns out to be busy. Those
        # that have room are in `reserved`, last in order first, and `asking` gives the entry.
        self.asking: dict[Ticket, Entry | None] = {}
        self.reserved: Line[Ticket] = Line()

        # `Order`'s
        self.line: Line[Ticket] = Line()
        self.turn: Entry | None = None
        self.lanes: dict[KeyState, Lane] = {}
        self.keys_to_reopen: dict[KeyState, None] = {}
        self.rate_limited_keys = 0

    @property
    def settled(self) -> int:
        """How many of its jobs have an outcome."""
        return self.succeeded + self.failed + self.rejected

    @property
    def most(self) -> float:
        """What stands for `cap` where a fixed figure is needed."""
        if self.feedback is not None and self.feedback.adaptive is not None:
            return self.feedback.adaptive.max
        return self.cap_under(self.scheduler.limits.most) if self.follows_limiter else self.cap

    def cap_under(self, limiters_cap: float) -> float:
        """What `cap` is while it follows the limiter's."""
        if self.ceiling is not None:
            return min(max(limiters_cap, 1), self.ceiling)
        return max(limiters_cap, 1) if limiters_cap < math.inf else DEFAULT_CAP

    def size(self, ticket: Ticket) -> int:
        """How much of `cap` the ticket takes."""
        return ticket.weight if self.weighted else 1
