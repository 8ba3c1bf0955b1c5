"""The exceptions that runpool raises, and the reading of a Retry-After value."""

from __future__ import annotations

import time
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from outcome import Outcome


class RunpoolError(Exception):
    """The base of runpool's own exceptions."""


class Aborted(RunpoolError):
    """The call's ``cancel_scope`` fired before the batch was done.

    ``finished`` holds, by input index, the outcome of each item that had finished and
    had not yet been handed over.
    """

    def __init__(self, finished: dict[int, Outcome[Any]] | None = None) -> None:
        super().__init__()
        self.finished = finished or {}

    def __str__(self) -> str:
        return f"the batch was cancelled; .finished holds {len(self.finished)} outcome(s)"


class JobCancelled(RunpoolError):
    """A job was cancelled, but its caller was not. ``reason`` says why."""

    def __init__(self, reason: str = "cancelled") -> None:
        super().__init__(reason)
        self.reason = reason


class Deadlock(RunpoolError):
    """Only outside action could end this wait."""


class QueueFull(RunpoolError):
    """The queue already holds ``max_pending`` waiting jobs."""


class QueueClosed(RunpoolError):
    """The queue's ``async with`` block has ended, or has not begun."""


class RetryAfter(RunpoolError):
    """Raise this in a job to pause its limiter, or just its key if it has one.

    ``value`` is a number of seconds or the text of a ``Retry-After`` header. A missing
    or unreadable value means one second. Above an hour, the job fails and nothing is
    paused::

        if response.status_code == 429:
            raise RetryAfter(response.headers.get("Retry-After"))
    """

    def __init__(self, value: float | str | bytes | timedelta | None = None) -> None:
        super().__init__(value)
        self.value = value
        self.seconds = _seconds_from(value)
        self._paused_a_limiter = False

    def __str__(self) -> str:
        return f"asked to wait {self.seconds:g} s"


class Misuse(Exception):
    """Every job would raise this alike. It is never retried or stored, and ends the call."""


class WrongResult(Misuse, TypeError):
    """A job function was async where it should have been blocking, or the other way round."""


class ExecutorClosed(Misuse, RuntimeError):
    """The executor of `in_executor` has shut down."""


def _seconds_from(value: float | str | bytes | timedelta | None) -> float:
    if isinstance(value, timedelta):
        return max(value.total_seconds(), 0.0)
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    try:
        if isinstance(value, str) and (date := parsedate_tz(value)):
            return max(mktime_tz(date) - time.time(), 0.0)
        seconds = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return 1.0
    return seconds if seconds >= 0 else 1.0
