"""`Retry`: which failures get another attempt, and when."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._base import checks
from .._base.checks import Seconds
from .._base.errors import Aborted, Deadlock, JobCancelled, Misuse, Rejected, RetryAfter
from .._base.raising import leaves
from .._base.replies.reading import Reading
from .._base.replies.services import PUSHBACK, Meaning

LONGEST_PAUSE = 3600.0
LONGEST_PLAIN_WAIT = 60.0  # that a reply may name, for a job that nothing but a `Retry` looks after

_NOT_AN_ITEMS = (200, 408, 502, 503, 504, 522, 524, 529)  # 200 is that of an overloaded stream

On: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]
Backoff: TypeAlias = Callable[[int, Exception], Seconds]

# Not the module's generator: jitter must neither follow nor disturb the program's seed.
_random = random.SystemRandom()


@dataclass(frozen=True, init=False)
class Retry:
    """Run a failed job again. It gives up its slot meanwhile and passes the limits anew.

    Args:
        attempts: The most attempts, the first included. A ``RetryAfter`` uses up none. Nor does a
            failure that a ``Breaker`` or ``Adaptive`` counts, until a later call is served.
        on: What to retry: an exception type, a tuple of them or a predicate. By default, any
            error but a client's for a request that would fail again, such as a 404.
            ``RetryAfter`` is always retried; ``JobCancelled``, ``Aborted`` and
            ``Deadlock`` never are. An ``ExceptionGroup``, as from a job's own task
            group, also matches if all the errors in it do.
        backoff: The first delay in seconds, doubled each time, or a function
            ``(attempt, error) -> seconds``, whose answer is used as it is.
        max_backoff: Where the doubling stops, in seconds.
        jitter: Wait a random 50% to 100% of each doubled delay.
        deadline: Seconds from the job's first start after which no attempt starts, pauses and
            outages included. It then fails with its latest error. For one attempt, see ``timeout``.
    """

    attempts: int
    on: On | None
    backoff: float | Backoff
    max_backoff: float
    jitter: bool
    deadline: float | None = None

    def __init__(
        self,
        attempts: int = 3,
        *,
        on: On | None = None,
        backoff: Seconds | Backoff = 0.1,
        max_backoff: Seconds = 30,
        jitter: bool = True,
        deadline: Seconds | None = None,
    ) -> None:
        if callable(backoff):
            checks.callback("backoff", backoff)
        else:
            backoff = checks.seconds("backoff", backoff, zero=True)
        vars(self).update(
            attempts=checks.count("attempts", attempts),
            on=check_on(on),
            backoff=backoff,
            max_backoff=checks.seconds("max_backoff", max_backoff, zero=True, endless=True),
            jitter=checks.flag("jitter", jitter),
            deadline=None
            if deadline is None
            else checks.seconds("deadline", deadline, endless=True),
        )


def check_on(on: Any, name: str = "on") -> Any:
    if on is None:
        return None
    if callable(on) and not isinstance(on, type):
        checks.callback(name, on)
        return on
    kinds = tuple(on) if isinstance(on, tuple | list | set) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(
            f"{name} must be an exception type, a tuple of them or a predicate, "
            f"got {checks.show(on)}"
        )
    return on if isinstance(on, type) else kinds


def check_retry(retry: object) -> Retry | None:
    if retry is None or isinstance(retry, Retry):
        return retry
    raise TypeError(f"retry must be a Retry, such as Retry(attempts=3), got {checks.show(retry)}")


def retry_afters(error: BaseException | None) -> list[RetryAfter]:
    """The requests to pause that `error` consists of. Empty if it holds anything else."""
    if not isinstance(error, (RetryAfter, BaseExceptionGroup)):
        return []
    inside = leaves(error)
    asked = [leaf for leaf in inside if isinstance(leaf, RetryAfter)]
    return asked if len(asked) == len(inside) else []


def _matches(on: On, error: Exception, always: type[Exception] | tuple[()]) -> bool:
    if isinstance(error, always):
        return True
    if isinstance(error, on) if isinstance(on, type | tuple) else checks.call("on", on, error):
        return True
    inside = error.exceptions if isinstance(error, ExceptionGroup) else ()
    return bool(inside) and all(_matches(on, each, always) for each in inside)


def _is_ours(error: Exception) -> bool:
    """Whether it comes of how runpool was used, and so says nothing about item or server."""
    return any(
        isinstance(each, JobCancelled | Aborted | Deadlock | Misuse) for each in leaves(error)
    )


def is_overload(on: On | None, error: Exception, reading: Reading) -> bool:
    """Whether the `on` of a `Breaker` or an `Adaptive` takes `error` for the server's trouble."""
    if on is None:
        return reading.meaning in PUSHBACK
    return not _is_ours(error) and _matches(on, error, TimeoutError)


def is_to_split(split: On, error: Exception, reading: Reading, is_named_by_on: bool) -> bool:
    """A predicate is obeyed. For a type, the error must be one that an item could have caused."""
    if _is_ours(error):
        return False
    if isinstance(split, type | tuple):
        is_turned_away = any(isinstance(each, RetryAfter | Rejected) for each in leaves(error))
        may_be_items = all(map(_may_be_items, reading.members or [reading]))
        if is_turned_away or is_named_by_on or not may_be_items:
            return False
    return _matches(split, error, ())


def _may_be_items(reading: Reading) -> bool:
    """A server may well answer 500 to one bad item. A gateway's errors say that it saw none."""
    status = None if reading.reply is None else reading.reply.status
    if reading.meaning is Meaning.TROUBLE:
        return reading.is_reply and status not in _NOT_AN_ITEMS
    return reading.meaning not in PUSHBACK and status != 401


def delay_after(
    retry: Retry, attempt: int, error: Exception, reading: Reading, wait: float | None
) -> float | None:
    """Seconds until the next attempt, or None if this error is not one to retry.

    `wait` is that of a refusal, if pushback is dealing with it.
    """
    inside, readings = leaves(error), reading.members or (reading,)
    if not _is_to_retry(retry, error, readings):
        return None
    if wait is None and retry.on is None:  # nothing but this `Retry` looks after the job
        wait = max(each.wait or 0 for each in readings)
        if wait > LONGEST_PLAIN_WAIT:
            return None
    named = max([wait or 0, *(leaf.seconds for leaf in inside if isinstance(leaf, RetryAfter))])
    if named > LONGEST_PAUSE:
        return None
    is_only_refused = len(inside) == 1 or retry_afters(error)
    return named if named and is_only_refused else max(named, _backoff(retry, attempt, error))


def _is_to_retry(retry: Retry, error: Exception, readings: tuple[Reading, ...]) -> bool:
    if _is_ours(error):
        return False
    if retry.on is not None:
        return _matches(retry.on, error, RetryAfter)
    return not any(each.meaning in (Meaning.BAD_ITEM, Meaning.NO_CREDIT) for each in readings)


def _backoff(retry: Retry, attempt: int, error: Exception) -> float:
    if callable(retry.backoff):
        return checks.seconds("backoff's result", retry.backoff(attempt, error), zero=True)
    delay = min(retry.backoff * 2.0 ** min(attempt - 1, 64), retry.max_backoff)
    return delay * _random.uniform(0.5, 1) if retry.jitter else delay
