"""Admission's records: a `Ticket` for each job, and a `Share` for each source of jobs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Final, Protocol

from .._base.line import Entry, Line
from .._base.loops import Task, Waker
from .._values.events import Board, RunningJob
from .meters import Charge, Meters

DEFAULT_CAP: Final = 32

# A ticket's state. Those below GRANTED count as pending.
DELAYED: Final = 0  # backing off
PARKED: Final = 1  # in its key's lane
WAITING: Final = 2  # in its share's line
ASKING: Final = 3  # past the local limits, and waiting for a remote store
GRANTED: Final = 4  # holds all that it needs, which can be taken back until it starts
RUNNING: Final = 5
OUT: Final = 6  # admission knows nothing of it
SUCCEEDED: Final = 7
FAILED: Final = 8
CANCELLED: Final = 9


class Sleeper(Protocol):
    """A parked task that admission can ask to watch the clock."""

    waker: Waker

    @property
    def asleep(self) -> bool: ...


class Ticket:
    __slots__ = (
        "attempt",
        "cost",
        "entry",
        "gate",
        "index",
        "key",
        "rank",
        "seq",
        "share",
        "since",
        "started",
        "state",
        "task",
        "use",
        "weight",
    )

    share: Share
    state: int
    index: int | None
    attempt: int
    rank: float  # minus its priority
    key: Hashable
    weight: int
    cost: Mapping[str, float] | None
    gate: Gate | None  # its key's, from submission until it is out
    use: Charge | None  # while it is granted or running under a rate
    task: Task  # while it runs
    started: float | None  # when this attempt did
    # Admission sets the rest:
    seq: int
    entry: Entry  # its place in a line, while it is delayed, parked or waiting
    since: float  # when this attempt began to wait

    patient = True  # False if it is to be refused rather than wait

    @property
    def id(self) -> Hashable:
        return None

    @property
    def place(self) -> tuple[float, int]:
        """Lower goes first."""
        return self.rank, self.seq

    def view(self, index: int | None) -> RunningJob:
        correct = partial(self.share.correct, self)
        return RunningJob(index, self.id, self.attempt, self.key, -self.rank, correct)

    def interrupt(self, reason: Exception, within: float = math.inf) -> None:
        """Cancel the running attempt, which then fails with `reason`."""
        raise NotImplementedError


class Gate:
    """One key's limits. It lives while it has tickets, or a pause or rate to remember."""

    __slots__ = ("blocker", "holders", "key", "lanes", "meters", "paused_until", "timer", "users")

    def __init__(self, key: Hashable, meters: Meters | None) -> None:
        self.key = key
        self.meters = meters
        self.paused_until = -math.inf
        self.users = 0
        self.holders: dict[Ticket, None] = {}
        self.lanes: dict[Share, Line[Ticket]] = {}  # never an empty one
        self.blocker: tuple[float, int] | None = None  # the place of the best ticket refused
        self.timer: Entry | None = None  # to reopen it or, without users, to forget it


class Share(Board, ABC):
    """One source of tickets: a map, a queue, or a limiter's direct callers.

    It has a cap and a pause of its own, which admission takes in the same step as the rest.
    """

    __slots__ = ("cap", "delayed", "follows", "gates", "line", "paused", "turn", "used")

    weighted = False  # whether `cap` counts weights, or jobs

    def __init__(self, cap: float = math.inf, *, follows: bool = False) -> None:
        super().__init__()
        self.cap = cap
        self.follows = follows  # whether `cap` tracks the limiter's
        self.used = 0
        self.paused = False
        self.line: Line[Ticket] = Line()
        self.turn: Entry | None = None  # its place among the shares; no worse than its line's
        self.gates: dict[Gate, None] = {}  # those where it has a lane
        self.delayed: dict[Ticket, None] = {}

    @abstractmethod
    def granted(self, ticket: Any) -> None:
        """Get someone to start `ticket`. Must not call admission."""

    @abstractmethod
    def dropped(self, ticket: Any, error: Exception) -> None:
        """`ticket` has left admission without starting."""

    @abstractmethod
    def sleeper(self) -> Sleeper | None:
        """A task of this share that can watch the clock."""

    @abstractmethod
    def correct(self, ticket: Any, amounts: Mapping[str, float]) -> None: ...

    def follow(self, cap: float) -> None:
        """Take the limiter's cap, if it has one."""
        self.cap = max(cap, 1) if cap < math.inf else DEFAULT_CAP

    def size(self, ticket: Ticket) -> int:
        """How much of `cap` the ticket takes."""
        return ticket.weight if self.weighted else 1

    def nudge(self) -> None:
        """It may have room for more tickets, or have new reason to be stuck."""

    def requeued(self, ticket: Any) -> None:
        """`ticket` is pending again, after a recall or a failed attempt."""

    def clearing(self) -> None:
        """The limiter is about to drop all that waits."""
