"""The waits and quotas that a reply's headers name."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ..delays import seconds_from, text_of, unix_time
from .services import QUOTA_HEADERS, WAIT_HEADERS

MOST_HEADERS, LONGEST_HEADER = 200, 1000  # beyond these, nothing is read

_QUOTA_NAMES = [
    (row, [row.name.format(part) for part in ("limit", "remaining", "reset")])
    for row in QUOTA_HEADERS
]
_PARAMETER = re.compile(r';\s*(\w+)="?([^";\s]*)')


class Quota(NamedTuple):
    name: str  # tells it from the server's other quotas
    unit: str  # "requests" or "tokens"
    is_bucket: bool
    limit: float | None
    remaining: float | None
    reset: float | None  # seconds until a bucket is full, or a window ends


class Headers(dict[str, str]):
    """By lower-case name. A repeated header's values are joined by commas."""

    def __init__(self, headers: Any) -> None:
        for name, value in islice(headers.items(), MOST_HEADERS):
            name, value = text_of(name).lower(), text_of(value)
            self[name] = (f"{self[name]},{value}" if name in self else value)[:LONGEST_HEADER]

    def wait(self) -> float | None:
        """The wait that is named outright."""
        for name, unit in WAIT_HEADERS.items():
            text = re.sub(r"(?<=\d)(?=,|$)", unit, self.get(name, ""))
            if (seconds := self.seconds(text)) is not None:
                return seconds
        return None

    def spent(self, *, was_refused: bool) -> list[Quota]:
        """The quotas with nothing left. A refusal also speaks for one that gives no figure."""
        return [
            each
            for each in self.quotas()
            if each.remaining == 0
            or (was_refused and each.remaining is None and not each.is_bucket)
        ]

    def quotas(self) -> Iterator[Quota]:
        for row, (limit, remaining, reset) in _QUOTA_NAMES:
            if remaining in self or reset in self:
                left = _amount(self.get(remaining))
                # Azure sends OpenAI's names for its windows, but with a bare number for the reset.
                is_window = left is not None and self.get(reset, "").isdigit()
                yield Quota(
                    self.get("x-ratelimit-resource", "") + remaining,  # GitHub has several
                    row.unit,
                    row.is_bucket and not is_window,
                    _amount(self.get(limit)),
                    left,
                    self.seconds(self.get(f"{reset}-after") or self.get(reset)),  # Discord has both
                )
                if not row.is_bucket:  # a server may send its one window under both names
                    break
        if "ratelimit" in self:  # the IETF's field, such as "api";r=0;t=55
            policies = dict(_items(self.get("ratelimit-policy", "")))
            for name, given in _items(self["ratelimit"]):
                policy = policies.get(name, {})
                if "r" in given and policy.get("qu", "requests") == "requests":
                    amounts = _amount(policy.get("q")), _amount(given["r"])
                    yield Quota(name, "requests", False, *amounts, self.seconds(given.get("t")))

    def seconds(self, text: str | None) -> float | None:
        if not text:
            return None
        # The server's clock may differ from ours, so its times are counted from its own.
        seconds = seconds_from(text, unix_time(self.get("date", "")) or time.time())
        return None if seconds == math.inf else seconds


def longest_reset(quotas: list[Quota]) -> float | None:
    return max((each.reset for each in quotas if each.reset is not None), default=None)


def _items(field: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Hugging Face puts a description before a policy's name, so the last name counts."""
    for item in field.split(","):
        names = [part.strip(' "') for part in item.split(";") if "=" not in part]
        yield names[-1] if names else "", dict(_PARAMETER.findall(item))


def _amount(text: str | None) -> float | None:
    """Azure sends -1 for a figure that it does not have."""
    with suppress(ValueError):
        if text and 0 <= (amount := float(text.partition(",")[0])) < math.inf:
            return amount
    return None
