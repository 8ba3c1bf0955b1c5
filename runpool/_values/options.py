"""The job options: checked once, and passed around as one object."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from .._base import checks
from .._base.checks import Seconds
from .retry import Retry, check_retry

Priority: TypeAlias = float | Callable[..., float]
Key: TypeAlias = Hashable | Callable[..., Hashable]
Weight: TypeAlias = int | Callable[..., int]
Cost: TypeAlias = Mapping[str, float] | Callable[..., Mapping[str, float] | None] | None


class _NoKey:
    def __repr__(self) -> str:
        return "<no key>"


# The default of `key`. It is not None, so that a forgotten argument cannot turn limits off.
NO_KEY: Hashable = _NoKey()
KEY_OF_WRAPPER = "_runpool_key"  # the attribute in which a checkpoint finds a wrapper's `key=`


def _rank(priority: Any) -> float:
    return -(priority if type(priority) is int else checks.priority(priority))


class JobOptions:
    """One instance serves all the jobs of a map or wrapper.

    `rank`, `key`, `weight` and `cost` go by the same names on a ticket. Where one was given as a
    function of the job's arguments, it has its default here, and an entry in `computed`.
    """

    __slots__ = ("computed", "cost", "gives_key", "key", "rank", "retry", "timeout", "weight")

    def __init__(
        self,
        priority: Priority = 0,
        key: Key = NO_KEY,
        weight: Weight = 1,
        cost: Cost = None,
        timeout: Seconds | None = None,
        retry: Retry | None = None,
    ) -> None:
        self.rank: float = 0
        self.key: Hashable = None
        self.weight = 1
        self.cost: Mapping[str, float] | None = None
        # The option's name, the field's, the user's function, and the check for its result.
        self.computed: tuple[tuple[str, str, Callable[..., Any], Callable[[Any], Any]], ...] = ()
        self._set("priority", "rank", priority, _rank)
        self.gives_key = key is not NO_KEY
        if self.gives_key and key is not None:
            self._set("key", "key", key, checks.key)
        if type(weight) is not int or weight != 1:
            self._set("weight", "weight", weight, checks.weight)
        if cost is not None:
            self._set("cost", "cost", cost, checks.cost)
        self.timeout = None if timeout is None else checks.timeout(timeout)
        self.retry = None if retry is None else check_retry(retry)

    def _set(self, name: str, field: str, value: Any, check: Callable[[Any], Any]) -> None:
        if callable(value):
            checks.callback(name, value)
            self.computed += ((name, field, value, check),)
        else:
            setattr(self, field, check(value))

    def with_computed(self, computed: Any) -> JobOptions:
        """A copy. `copy.copy` would take as long as a job does."""
        new = object.__new__(JobOptions)
        for name in self.__slots__:
            setattr(new, name, getattr(self, name))
        new.computed = computed
        return new

    @property
    def given_key(self) -> object:
        """The key, or the user's function that gives it."""
        return next((each[2] for each in self.computed if each[0] == "key"), self.key)

    def computes(self, name: str) -> bool:
        return bool(self.computed) and any(each[0] == name for each in self.computed)


DEFAULT_OPTIONS = JobOptions()


def options_of(
    priority: Priority,
    key: Key,
    weight: Weight,
    cost: Cost,
    timeout: Seconds | None,
    retry: Retry | None,
) -> JobOptions:
    """`JobOptions`, for callers that are given them anew with every job, and mostly none."""
    unset = key is NO_KEY and cost is None and timeout is None and retry is None
    if unset and type(priority) is type(weight) is int and weight == 1 and not priority:
        return DEFAULT_OPTIONS
    return JobOptions(priority, key, weight, cost, timeout, retry)
