"""Makes and finds a scheduler's `Pushback`. Most programs need none, and so never import it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._admission.scheduler import Scheduler
from .._values.pushback import Breaker

if TYPE_CHECKING:
    from .pushback import Pushback


def new_pushback(scheduler: Scheduler, breaker: Breaker | None) -> Pushback:
    from .pushback import Pushback

    return Pushback(scheduler, breaker)


def pushback_of(scheduler: Scheduler) -> Pushback | None:
    """A scheduler has none until a `Breaker`, an `Adaptive` or a refusal needs one."""
    listener: Any = scheduler.listener  # there is no other kind
    return listener  # type: ignore[no-any-return]
