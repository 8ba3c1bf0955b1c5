"""The record of a job that a limiter's caller runs, and how it is tied to the job around it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from .._admission.records import HELD, PENDING, RUNNING
from .._base.loops import Waker
from .job import JobRecord, running
from .requests import Requests

if TYPE_CHECKING:
    from .callers import Callers


class Call(JobRecord):
    """A job whose caller waits for the grant itself."""

    __slots__ = (
        "belongs_to", "exchange", "holder", "lender", "lends_place", "may_wait", "outer", "shed_by",
        "waker",
    )  # fmt: skip

    holder: object  # while an attempt runs: the task that began it, or what it began it for
    may_wait: bool
    outer: JobRecord | None
    lends_place: bool
    shed_by: Callers | None  # who decides whether it may wait after all. None for `wait=False`.
    waker: Waker

    @property
    def still_waiting(self) -> bool:
        return self.state in PENDING

    def on_held(self) -> None:
        outer: Any = self.outer
        loan = self.scheduler.loans.get(outer)
        all_held = all(each.state == HELD for each in [self, *(loan.requests if loan else ())])
        if all_held and outer.state == RUNNING and outer not in outer.submitter.away:
            outer.scheduler.step_aside(outer)

    def on_released(self) -> None:
        outer: Any = self.outer
        rejoin = partial(self.scheduler.rejoin, self)
        if self.state == HELD and outer in outer.submitter.away:
            outer.scheduler.come_back(outer, lambda _: self.scheduler.post(rejoin))
        else:
            rejoin()

    def belong_to(self, maker: JobRecord, index: int | None) -> None:
        """For a request, which `maker` makes while it stands for the item at `index`."""
        if _is_making(maker, index):
            if maker.requests is None or maker.requests.index != index:
                maker.requests = Requests(maker)
            self.belongs_to = maker.requests
            maker.requests.add(self)
        # The nearest job on this limiter lends, even if the request is that of a job inside it.
        found: tuple[JobRecord, int | None] | None = maker, index
        while found is not None and found[0].scheduler is not self.scheduler:
            found = None if found[0].context is None else found[0].context.get(running)
        if found is not None and _is_making(*found):
            self.lender, self.lends_place = found[0], found[0] is maker is self.outer

    def bring_job_back(self) -> anyio.Event | None:
        """It has ended while its job was away. Give an event for when that has a place again."""
        outer: Any = self.outer
        if not (self.lender and self.lends_place and outer in outer.submitter.away):
            return None
        is_back = anyio.Event()
        outer.scheduler.come_back(outer, lambda _: is_back.set())
        return is_back

    def refusal(self) -> Exception | None:
        if self.may_wait:
            return None
        return anyio.WouldBlock() if self.shed_by is None else self.shed_by.shed_or_let_wait(self)

    def withdraw(self, error: Exception) -> None:
        self.scheduler.withdraw({self: error})

    def take_error(self) -> BaseException | None:
        """Its error, which it then forgets: the traceback will lead back to this record."""
        error, self.error = self.error, None
        return error


def _is_making(job: JobRecord, index: int | None) -> bool:
    return job.stands_for(index) and job.exchange is None
