"""`Job`: what users see of a queue's job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable
from typing import Any, Generic, Literal, TypeAlias, TypeVar

R_co = TypeVar("R_co", covariant=True)

Status: TypeAlias = Literal["waiting", "running", "retrying", "succeeded", "failed", "cancelled"]


class Job(ABC, Generic[R_co]):
    """A job in a `Queue`. Await it, any number of times, for its result.

    Cancelling someone who awaits it leaves the job alone. A job that was cancelled, cleared
    or evicted raises `JobCancelled`.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def id(self) -> Hashable:
        """The id that it was given, else one like ``"job-7"``."""

    @property
    @abstractmethod
    def status(self) -> Status:
        """``waiting``, ``running``, ``retrying``, ``succeeded``, ``failed`` or ``cancelled``."""

    @property
    @abstractmethod
    def priority(self) -> float:
        """Higher starts first. It can be set while the job waits."""

    @priority.setter
    @abstractmethod
    def priority(self, value: float) -> None: ...

    @property
    @abstractmethod
    def started_at(self) -> float | None:
        """When its latest attempt started, on the clock of ``anyio.current_time()``."""

    @property
    @abstractmethod
    def time_left(self) -> float | None:
        """Seconds until its timeout, if it is running under one."""

    @abstractmethod
    def cancel(self) -> bool:
        """Cancel it, waiting or running. Returns False if it had already settled."""

    @abstractmethod
    def __await__(self) -> Generator[Any, Any, R_co]: ...
