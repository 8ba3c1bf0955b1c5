"""The exceptions that runpool raises."""

from __future__ import annotations

import inspect
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from outcome import Outcome

from .delays import seconds_from
from .replies.headers import Headers, longest_reset


class RunpoolError(Exception):
    """The base of runpool's own exceptions."""


class Aborted(RunpoolError):
    """A batch has ended early, by its ``cancel_scope``, its ``stop`` or ``max_failures``.

    ``finished`` holds, by input index, the outcome of each item that had finished and
    had not yet been handed over.
    """

    _why = ""  # for one that an earlier release has pickled

    def __init__(self, finished: dict[int, Outcome[Any]] | None = None, why: str = "") -> None:
        super().__init__()
        self.finished, self._why = finished or {}, why

    def __str__(self) -> str:
        why = self._why or "the batch was cancelled"
        return f"{why}; .finished holds {len(self.finished)} outcome(s)"


class JobCancelled(RunpoolError):
    """A job was cancelled, but its caller was not. ``reason`` says why."""

    def __init__(self, reason: str = "cancelled") -> None:
        super().__init__(reason)
        self.reason = reason


class Deadlock(RunpoolError):
    """Only outside action could end this wait."""


class Rejected(RunpoolError):
    """The job was turned away as it waited for an attempt, on which it spent nothing.

    ``reason`` is ``"full"`` (``max_pending``), ``"waited"`` (``max_wait``) or ``"unavailable"``
    (a breaker has given up).
    """

    def __init__(
        self, reason: Literal["full", "waited", "unavailable"] = "unavailable", message: str = ""
    ) -> None:
        super().__init__(message or reason)
        self.reason = reason


class QueueFull(Rejected):
    """The queue already holds ``max_pending`` waiting jobs."""

    def __init__(self, message: str = "") -> None:
        super().__init__("full", message)


class QueueClosed(RunpoolError):
    """The queue's ``async with`` block has ended, or has not begun."""


class RetryAfter(RunpoolError):
    """Raise this in a job to pause its limiter, or just its key if it has one.

    ``value`` is a number of seconds, a duration such as ``"6m0s"``, a date or a Unix time, or a
    header's text for any of those. A missing or unreadable value means one second. Above an hour,
    the job fails, and so do the others that it would have paused::

        if response.status_code == 429:
            raise RetryAfter.from_headers(response.headers)
    """

    # The server's, if a transport has raised this
    _words = ""
    _status: int | None = None

    def __init__(self, value: float | str | bytes | timedelta | datetime | None = None) -> None:
        super().__init__(value)
        self.value = value
        seconds = seconds_from(value, time.time())
        self.seconds = 1.0 if seconds is None else seconds
        self._paused_a_limiter = False

    @classmethod
    def from_headers(cls, headers: Mapping[Any, Any]) -> Self:
        """Read ``Retry-After`` or a relative, or else the reset of a quota that is spent.

        Names are in any letter case, and a date counts from the reply's ``Date``.
        """
        if not hasattr(headers, "items"):
            raise TypeError(
                f"headers must be a mapping, got {type(headers).__name__}: pass response.headers"
            )
        found = Headers(headers)
        wait = found.wait()
        return cls(longest_reset(found.spent(was_refused=True)) if wait is None else wait)

    def __str__(self) -> str:
        return self._words or f"asked to wait {self.seconds:g} s"


class ResponseError(RunpoolError):
    """An error status, from a client that has no error of its own for it, or did not raise it."""

    response: Any = None
    may_repeat = True  # whether it is safe to run again the job that has returned the response

    def close_response(self) -> None:
        with suppress(Exception):
            if not inspect.iscoroutinefunction(self.response.close):
                self.response.close()


class Misuse(Exception):
    """Every job would raise this alike. It is never retried or stored, and ends the call."""


class WrongResult(Misuse, TypeError):
    """A job function was async where it should have been blocking, or the other way round."""


class ExecutorClosed(Misuse, RuntimeError):
    """The executor of `in_executor` has shut down."""


def is_outcome(error: BaseException) -> bool:
    """Whether it can be an item's outcome. Exit requests, deadlock and misuse end the call."""
    return isinstance(error, Exception) and not isinstance(error, Deadlock | Misuse)
