"""What a scheduler knows, for the parts that only read it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._base.loops import Clock, Loop
from .alarm import Timers
from .keys import Keys
from .limits import Limits
from .listener import Listener
from .order import FairOrder, Order
from .records import Loan, Ticket, Total


class Visits(Protocol):
    """What lets threads take steps in a blocking limiter's scheduler. See `sync/_visits.py`."""

    is_on: bool

    @property
    def lock(self) -> AbstractContextManager[object]: ...

    def post(self, step: Callable[[], object]) -> None: ...

    def call(self, step: Callable[[], object]) -> None: ...


class Books:
    keys: Keys

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.total = total = Total()
        self.submitters, self.holders = total.submitters, total.holders
        self.unstarted: dict[Ticket, None] = {}  # GRANTED, oldest first
        self.loans: dict[Ticket, Loan] = {}  # by each RUNNING job that has lent its slot
        self.blocked: Ticket | None = None  # the first in line, if some slots are free but too few
        self.heaviest = 1  # the largest weight since the limiter was last idle
        self.claims = 0  # see `Scheduler.claim`
        self.visits: Visits | None = None
        self.clock = Clock()
        self.loop: Loop = self.clock.loop
        self.timers = Timers()
        self.order = (FairOrder if limits.fair else Order)(total, self.timers)
        self.listener: Listener | None = None
        # Calls to make once the change is over, each with its argument
        self.notices: deque[tuple[Callable[[Any], object], Any]] = deque()

    def loan_of(self, ticket: Ticket) -> Loan | None:
        """The loan that the ticket has made or is using, if that is still in force."""
        return self.loans.get(ticket if ticket.loan is None else ticket.loan.job)

    def charged(self) -> Iterator[Ticket]:
        """The holders, but for those whose requests are charged to the rates in their stead."""
        yield from (each for each in self.holders if each not in self.loans)

    @property
    def in_use(self) -> bool:
        return bool(self.claims or self.total.active or self.total.pending or self.loans)
