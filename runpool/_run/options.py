"""The job options, checked once and applied to each job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from .._admission.ticket import Ticket
from .._base import checks
from .._base.checks import Seconds
from .._values.retry import Retry, check_retry

Priority: TypeAlias = float | Callable[..., float]
Key: TypeAlias = Hashable | Callable[..., Hashable]
Weight: TypeAlias = int | Callable[..., int]
Cost: TypeAlias = Mapping[str, float] | Callable[..., Mapping[str, float] | None] | None


class Options:
    """Checked job options. One instance serves all the jobs of a map or wrapper."""

    __slots__ = ("cost", "fixed", "key", "priority", "retry", "timeout", "weight")

    def __init__(
        self,
        priority: Priority = 0,
        key: Key = None,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> None:
        self.fixed = True
        self.priority = self._check("priority", priority, checks.priority)
        self.key = self._check("key", key, checks.key)
        self.weight = self._check("weight", weight, checks.weight)
        self.cost = self._check("cost", cost, checks.cost)
        self.timeout = checks.timeout(timeout)
        self.retry = check_retry(retry)

    def _check(self, name: str, value: Any, check: Callable[[Any], Any]) -> Any:
        if not callable(value):
            return check(value)
        checks.callback(name, value)
        self.fixed = False
        return lambda *args, **kwargs: check(checks.call(name, value, *args, **kwargs))

    def resolve(self, job: Ticket, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        priority, job.key, job.weight, job.cost = (
            each(*args, **kwargs) if callable(each) else each
            for each in (self.priority, self.key, self.weight, self.cost)
        )
        job.rank = -priority


PLAIN = Options()
_by_priority = functools.lru_cache(256)(Options)


def options_of(
    priority: Priority,
    key: Key,
    weight: Weight,
    cost: Cost,
    timeout: Seconds | None,
    retry: Retry | None,
) -> Options:
    """`Options`, for callers that are given them anew with every job."""
    unset = key is None and cost is None and timeout is None and retry is None
    if unset and type(priority) is type(weight) is int and weight == 1:
        return _by_priority(priority) if priority else PLAIN
    return Options(priority, key, weight, cost, timeout, retry)
