"""`Breaker` and `Adaptive`: what to do about a server that is down, or overloaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._base import checks
from .._base.checks import Seconds
from .retry import On, check_on

FAILURES, GIVE_UP = 10, 300
FIRST_LIMIT = 4  # few servers mind this many, and it is only six doublings from 256


@dataclass(frozen=True, init=False)
class Breaker:
    """Stop calling a server that is down, and keep the jobs until it is back.

    A failure that it counts uses up an attempt only once a later call is served. After enough in a
    row it opens, for the job's key or for the limiter. Jobs then wait, and one at a time goes as a
    probe, until one is served.

    Args:
        on: What shows that the server is down, as for `Retry`. `RetryAfter` and
            ``TimeoutError`` always do. By default, so do a 429, a 5xx and a failed connection.
        failures: How many of those, with no success between them, open it.
        give_up: The most seconds to wait. Each waiting item is worth ``give_up / failures`` of
            them. 0 suits a server, whose callers should not wait.
    """

    on: On | None
    failures: int
    give_up: float

    def __init__(
        self, on: On | None = None, *, failures: int = FAILURES, give_up: Seconds = GIVE_UP
    ) -> None:
        vars(self).update(
            on=check_on(on),
            failures=checks.count("failures", failures),
            give_up=checks.seconds("give_up", give_up, zero=True, endless=True),
        )


@dataclass(frozen=True, init=False)
class Adaptive:
    """A ``concurrency`` or ``per_key`` that finds the server's limit by itself.

    It looks for the most throughput that neither builds a queue at the server nor draws refusals,
    and paces starts when even one at a time is too fast. It rides out an outage as a `Breaker`
    does.

    Args:
        min: The lowest that the limit goes.
        max: The highest.
        on: What shows that the server is overloaded, as for `Retry`. `RetryAfter` and
            ``TimeoutError`` always do. By default, so do a 429, a 5xx and a failed connection.
            Other errors teach it nothing.
    """

    min: int
    max: int
    on: On | None

    def __init__(self, min: int = 1, max: int = 200, *, on: On | None = None) -> None:
        low, high = checks.count("min", min), checks.count("max", max)
        if low > high:
            raise ValueError(f"min must be no more than max, got min={low} and max={high}")
        vars(self).update(min=low, max=high, on=check_on(on))


def first_limit(adaptive: Adaptive) -> int:
    return min(max(adaptive.min, FIRST_LIMIT), adaptive.max)


def check_breaker(value: object) -> Breaker | None:
    if value is None or isinstance(value, Breaker):
        return value
    raise TypeError(
        f"breaker must be a Breaker, such as Breaker(on=ConnectionError), got {checks.show(value)}"
    )


def cap_or_adaptive(name: str, value: Any) -> float | Adaptive:
    if value is Adaptive:
        raise TypeError(f"{name} must be an Adaptive, got the class itself: write Adaptive()")
    return value if isinstance(value, Adaptive) else checks.cap(name, value)
