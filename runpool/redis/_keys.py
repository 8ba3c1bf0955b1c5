"""This process's side of the limits by key. `keys.lua` is the other.

The shared settings hold a value, or say only that a limit is by function. Then each process calls
the last function that it was given, and tells Redis the result with each ticket.

When one process sets a value, or None, that applies in every process, and their functions rest
until the limit is by function again. To connect with a function where a value is in use, or the
reverse, is to ask for other limits. When a key's rates change, the new ones count what the old ones
of their unit still remember when the key is next used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .._admission.records import KeyState
from .._base import checks
from .._values.by_key import KeyRules
from .._values.pushback import Adaptive
from .._values.rates import RateList
from . import _wire as wire

Functions: TypeAlias = Mapping[str, Callable[[Any], Any]]  # by the name of their option


class KeyLimits(NamedTuple):
    cap: float
    rates: RateList
    text: str  # for Redis: those of the two that are by function. Empty if neither is.


class SharedKey(KeyState):
    """Its own `cap` and `meters` hold nothing back, since Redis applies its limits."""

    __slots__ = ("limits",)

    def __init__(self, key: Hashable) -> None:
        super().__init__(key, (), None)
        # None until a job needs them: a process can pause a key without knowing its limits.
        # An error if they changed while it was in use, and the new function failed for it.
        self.limits: KeyLimits | Exception | None = None

    def set_limits(self, limits: KeyLimits | Exception | None) -> None:
        self.limits = limits
        self.rates = limits.rates if isinstance(limits, KeyLimits) else ()


def shared_cap(name: str, value: object) -> float:
    if value is Adaptive or isinstance(value, Adaptive):
        raise TypeError(
            f"{name} cannot be an Adaptive on a RedisLimiter, since each process learns alone: "
            "put it on the map, as in map_concurrent(..., concurrency=Adaptive(), limiter=limit), "
            "where it works beside the shared limits"
        )
    return checks.cap(name, value)


def split(name: str, given: Any) -> tuple[Any, Functions]:
    """Check `per_key` or `per_key_rate`. Give its shared setting, and any function to keep here."""
    if callable(given) and given is not Adaptive:
        checks.callback(name, given)
        return wire.BY_FUNCTION, {name: given}
    if name == "per_key_rate":
        return KeyRules(per_key_rate=given).rates, {}
    return math.inf if given is None else shared_cap(name, given), {}


def rules_for(settings: wire.Settings, functions: Functions) -> KeyRules:
    def rule(name: str) -> Any:
        if (value := getattr(settings, name)) != wire.BY_FUNCTION:
            return value
        return functions.get(name, _NO_FUNCTION[name])

    return KeyRules(rule("per_key"), rule("per_key_rate"))


def _no_function(name: str, key: Hashable) -> NoReturn:
    raise ValueError(
        f"another process has made {name} a function of the key, and this one has none: "
        f"give it the function too, with connect({name}=...) or set_{name}(...)"
    )


_NO_FUNCTION = {name: partial(_no_function, name) for name in ("per_key", "per_key_rate")}


def limits_of(key: Hashable, rules: KeyRules) -> KeyLimits:
    """This calls the user's functions, so it may raise anything."""
    cap, rates = rules.of(key)
    if isinstance(cap, Adaptive):
        cap = shared_cap("what per_key returns", cap)
    text = wire.key_limits(
        cap if callable(rules.per_key) else None, rates if rules.rates_vary else None
    )
    return KeyLimits(cap, rates, text)
