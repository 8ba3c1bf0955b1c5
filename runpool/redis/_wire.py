"""How names, keys, limits and tickets are written for the script."""

from __future__ import annotations

import enum
import json
import math
import numbers
import struct
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, Final, Literal
from urllib.parse import quote, unquote
from uuid import UUID

from .._admission.records import GRANTED, RUNNING, Ticket
from .._run.calls.call import Call
from .._values.rates import Bucket, Rate, RateList

LAYOUT = 2  # the version in every key's name
BY_FUNCTION: Final = "by function"  # in place of a per-key limit that each process works out
ENDLESS = 1e12  # the script's infinity


def text(value: str) -> str:
    """Plain ASCII without braces, colons or bars, and different for each `value`."""
    return quote(value, safe="", errors="surrogatepass")


def prefix(name: str, layout: int = LAYOUT) -> str:
    return f"runpool:{layout}:{{{text(name)}}}:"


def key(value: Hashable) -> str:
    """The same in every process for keys that are equal. Empty for no key."""
    if value is None:
        return ""
    if isinstance(value, str):
        return "s." + text(str.__str__(value))
    if isinstance(value, bytes):
        return "b." + value.hex()
    if isinstance(value, numbers.Number) and (written := _number(value)) is not None:
        return f"n.{written}"
    if isinstance(value, tuple):
        return f"({''.join(key(each) + ',' for each in value)})"
    if isinstance(value, UUID):
        return f"u.{value}"
    if isinstance(value, enum.Enum):
        # A combination of flags may have no name.
        return f"e.{text(type(value).__name__)}.{text(value.name or f'#{value.value}')}"
    raise TypeError(
        "a key that is shared through Redis must be a string, bytes, a number, a UUID, an enum "
        f"member or a tuple of those, got {type(value).__name__}: pass str(...) of it"
    )


def _number(value: Any) -> str | None:
    """One spelling for numbers that are equal, whatever their types."""
    if value.imag:
        return None
    value = value.real
    if isinstance(value, numbers.Integral):
        return str(int(value))
    try:
        exact = Fraction(*value.as_integer_ratio())
    except (OverflowError, ValueError):  # an infinity or a NaN
        return str(float(value))
    return str(float(exact) if exact.denominator > 1 and float(exact) == exact else exact)


def old_keys(name: str, of: str, rates: Iterable[str]) -> list[str]:
    """Where layout 1 kept the pause and the meters of a key, or with "" of the whole limiter."""
    start = prefix(name, layout=1)
    return [f"{start}pause:{of}", *(f"{start}meter:{rate}:{of}" for rate in rates)]


def cost(amounts: Mapping[str, float]) -> dict[str, float]:
    return {text(unit): amount for unit, amount in amounts.items()}


def ticket(
    token: int, job: Ticket, amounts: Mapping[str, float] | None, limits: str
) -> dict[str, Any]:
    """`limits` is what `key_limits` gave for its key."""
    # A double's bits, flipped so that their hex digits sort as the numbers do.
    (bits,) = struct.unpack(">Q", struct.pack(">d", job.rank + 0.0))
    rank = bits ^ (2**64 - 1 if bits >> 63 else 2**63)
    fields = {
        "token": str(token),
        "rank": f"{rank:016x}",
        "weight": job.weight,
        "key": key(job.key),
        "cost": amounts and cost(amounts),
        "running": job.state in (GRANTED, RUNNING),
        "limits": limits,
        "impatient": not job.may_wait,
        "undecided": not job.may_wait and isinstance(job, Call) and job.shed_by is not None,
        "kept_place": job.attempt > 1 and job.kept_place and max(int(job.seq), 0) + 1,
    }
    return {name: value for name, value in fields.items() if value}


def described(rates: RateList) -> list[dict[str, Any]]:
    """Each rate's fields, with the id of its account, which its size has no part in."""
    fields: list[dict[str, Any]] = []
    for rate in rates:
        values = {name: value for name, value in vars(rate).items() if value}
        floats = {name: float(value) for name, value in values.items() if type(value) is int}
        fields.append(values | floats | ({"unit": text(rate.unit)} if rate.unit else {}))
    seen: Counter[str] = Counter()
    for each in sorted(fields, key=lambda f: str(sorted(f.items()))):
        kind = "rate" if "per" in each else "bucket" if "refill" in each else "budget"
        sort = f"{kind},{each.get('unit', '')},{each.get('per') or each['every']}"
        each["id"] = f"{sort},{seen[sort]}"
        seen[sort] += 1
    return fields


def _in_order(rates: RateList) -> list[dict[str, Any]]:
    return sorted(described(rates), key=itemgetter("id"))


@lru_cache(maxsize=256)  # keys may be many, but most have the same few limits
def key_limits(cap: float | None, rates: RateList | None) -> str:
    """What functions gave for a key. None stands for a limit that is not by function."""
    fields: dict[str, object] = {}
    if cap is not None:
        fields["cap"] = min(cap, ENDLESS)
    if rates is not None:
        fields["rates"] = _in_order(rates)
    return json.dumps(fields, sort_keys=True) if fields else ""


@lru_cache(maxsize=256)
def rate_ids_in(limits: str) -> list[str]:
    """Those in a text from `key_limits`."""
    return [rate["id"] for rate in json.loads(limits or "{}").get("rates", ())]


@dataclass(frozen=True)
class Settings:
    concurrency: float
    rate: RateList
    per_key: float | Literal["by function"]
    per_key_rate: RateList | Literal["by function"]

    def __str__(self) -> str:
        given = {name: getattr(self, name) for name in self.__match_args__}
        return ", ".join(
            f"{name}={list(value) if isinstance(value, tuple) else value}"
            for name, value in given.items()
            if name == "concurrency" or value not in ((), math.inf)
        )

    @cached_property
    def text(self) -> str:
        """One text for limits that mean the same, however they were spelt."""
        caps = {"concurrency": self.concurrency, "per_key": self.per_key}
        keyed = self.per_key_rate
        return json.dumps(
            {name: cap for name, cap in caps.items() if cap != math.inf}
            | {"rate": _in_order(self.rate)}
            | {"per_key_rate": keyed if isinstance(keyed, str) else _in_order(keyed)},
            sort_keys=True,
        )

    @cached_property
    def rate_ids(self) -> tuple[list[str], list[str]]:
        """Those of the overall rates, and those that every key has."""
        every_keys = () if isinstance(self.per_key_rate, str) else self.per_key_rate
        overall, keyed = ([f["id"] for f in described(r)] for r in (self.rate, every_keys))
        return overall, keyed

    @classmethod
    def loads(cls, stored: str) -> Settings:
        found = json.loads(stored)
        keyed = found["per_key_rate"]
        return cls(
            found.get("concurrency", math.inf),
            tuple(map(_rate, found["rate"])),
            found.get("per_key", math.inf),
            BY_FUNCTION if keyed == BY_FUNCTION else tuple(map(_rate, keyed)),
        )


def _rate(fields: dict[str, Any]) -> Rate | Bucket:
    del fields["id"]
    if "unit" in fields:
        fields["unit"] = unquote(fields["unit"], errors="surrogatepass")
    return Rate(**fields) if "per" in fields else Bucket(**fields)
