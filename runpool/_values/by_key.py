"""`per_key` and `per_key_rate`, each of which is a value or a function of the key."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from .._base import checks
from .pushback import Adaptive, cap_or_adaptive
from .rates import RateList, Rates, rate_list

PerKey: TypeAlias = float | Adaptive | Callable[[Any], float | Adaptive | None] | None
SharedPerKey: TypeAlias = float | Callable[[Any], float | None] | None  # on Redis
PerKeyRate: TypeAlias = Rates | Callable[[Any], Rates]


class KeyRules:
    """Both options, checked. The functions are the user's, so `of` may raise anything."""

    def __init__(self, per_key: PerKey = None, per_key_rate: PerKeyRate = None) -> None:
        self.per_key, self.per_key_rate = per_key, per_key_rate  # as they were given
        self._cap_of = _function("per_key", per_key)
        self._rates_of = _function("per_key_rate", per_key_rate)
        self.cap = math.inf if self._cap_of else _cap("per_key", per_key)
        self.rates = () if self._rates_of else rate_list("per_key_rate", per_key_rate)  # type: ignore[arg-type]
        self.rates_vary = self._rates_of is not None
        self.vary = self.rates_vary or self._cap_of is not None
        self.limits_keys = self.vary or bool(self.rates) or self.cap != math.inf

    def of(self, key: Hashable) -> tuple[float | Adaptive, RateList]:
        cap, rates = self.cap, self.rates
        if self._cap_of is not None:
            cap = _cap("what per_key returns", checks.call("per_key", self._cap_of, key))
        if self._rates_of is not None:
            given = checks.call("per_key_rate", self._rates_of, key)
            rates = rate_list("what per_key_rate returns", given)
        return cap, rates


def _function(name: str, value: object) -> Callable[[Any], Any] | None:
    if not callable(value) or value is Adaptive:
        return None
    checks.callback(name, value)
    return value


def _cap(name: str, value: object) -> float | Adaptive:
    return math.inf if value is None else cap_or_adaptive(name, value)
