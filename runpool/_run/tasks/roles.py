"""What a pool and its workers need of each other, and of the map or queue that they serve."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any, Protocol

from ..._admission.records import Submitter
from ..._admission.scheduler import Scheduler
from ..._base.loops import Loop
from .children import Work
from .guard import Guard


class JobSource(Protocol):
    """What a pool runs the jobs of: a map or a queue."""

    needs_feeding: bool  # whether `feed` is owed a call. Each call clears it, and may set it again.

    def opened(self) -> None:
        """The pool can start tasks. No job has started."""

    def feed(self, _: object = None) -> None:
        """Submit more jobs, if there is call for them. A worker calls this between jobs."""

    def expects_more(self) -> bool:
        """Whether an idle worker is worth keeping."""

    def job_changed(self, job: Any) -> None:
        """See `Submitter`'s `on_changed`."""

    def job_ended(self, job: Any) -> None:
        """See `Submitter`'s `on_ended`."""

    def stopping(self, error: BaseException | None) -> None:
        """`Pool.stop` has been called, and has yet to record `error`."""


class Employer(Protocol):
    """A `Pool`, as its workers see it."""

    loop: Loop
    scheduler: Scheduler
    submitter: Submitter
    open: bool
    allows_retries: bool
    errors: list[BaseException]

    def start_member(self, work: Work, name: str, context: Context | None = None) -> None: ...

    def is_overdue(self) -> bool: ...

    def membership(self) -> AbstractAsyncContextManager[Guard]: ...

    def review_waiters(self) -> None: ...
