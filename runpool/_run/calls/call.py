"""The record of a job that a limiter's caller runs, and how it is tied to the job around it."""

from __future__ import annotations

from functools import partial
from typing import Any, Protocol

import anyio

from ..._admission.records import ENDED, HELD, NOT_BEGUN, PENDING, RUNNING, SUCCEEDED
from ..._base.loops import Waker
from ..job import JobRecord, running
from .link import Link


class Shedder(Protocol):
    def shed_or_let_wait(self, job: Call) -> Exception | None:
        """For a caller that would have to wait: its error, or None if it may after all."""


class Call(JobRecord):
    """A job whose caller waits for the grant itself."""

    __slots__ = (
        "exchange", "holder", "lends_place", "loan", "may_wait", "outer", "shared", "shed_by",
        "waker",
    )  # fmt: skip

    holder: object  # while an attempt runs: the task that began it, or what it began it for
    may_wait: bool
    outer: JobRecord | None
    lends_place: bool
    shed_by: Shedder | None  # None for `wait=False`
    waker: Waker

    @property
    def still_waiting(self) -> bool:
        return self.state in PENDING

    @property
    def is_waiting(self) -> bool:
        return self.state in NOT_BEGUN

    @property
    def was_served(self) -> bool:
        return self.state == SUCCEEDED

    @property
    def is_over(self) -> bool:
        return self.state in ENDED

    def on_held(self) -> None:
        outer: Any = self.outer
        loan = self.scheduler.loans.get(outer)
        all_held = all(each.state == HELD for each in [self, *(loan.borrowers if loan else ())])
        if all_held and outer.state == RUNNING and outer not in outer.submitter.away:
            outer.scheduler.step_out(outer)

    def on_released(self) -> None:
        outer: Any = self.outer
        rejoin = partial(self.scheduler.rejoin, self)
        if self.state == HELD and outer in outer.submitter.away:
            outer.scheduler.come_back(outer, lambda _: self.scheduler.post(rejoin))
        else:
            rejoin()

    def link_to(self, maker: JobRecord, index: int | None) -> None:
        """For a request, which `maker` makes while it stands for the item at `index`."""
        self.link = _link_of(maker, index)
        if self.link is not None:
            self.link.add(self)
        # The nearest job on this limiter lends, even if the request is that of a job inside it.
        found: tuple[JobRecord, int | None] | None = maker, index
        while found is not None and found[0].scheduler is not self.scheduler:
            found = None if found[0].context is None else found[0].context.get(running)
        self.loan = None if found is None else _link_of(*found)
        if self.loan is not None:
            self.lends_place = self.loan.job is maker and maker is self.outer

    def left_line(self) -> None:
        if self.exchange is not None and self.link is not None:
            self.link.left_line(self)

    def review_link(self) -> None:
        if self.exchange is not None and self.link is not None:
            self.link.review()

    def bring_job_back(self) -> anyio.Event | None:
        """It has ended while its job was away. Give an event for when that has a place again."""
        outer: Any = self.outer
        if not (self.loan and self.lends_place and outer in outer.submitter.away):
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


def _link_of(job: JobRecord, index: int | None) -> Link | None:
    """None if the job has ended, or is itself a request."""
    if not job.stands_for(index) or job.exchange is not None:
        return None
    if job.link is None or job.link.index != index:
        job.link = Link(job)
    return job.link
