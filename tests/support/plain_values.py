"""One value of each kind that a checkpoint recognises. The stored format-1 file has these items."""

import dataclasses
import datetime
import enum
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID


class Colour(enum.IntEnum):
    RED = 1


class Right(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object = None


MAY_DAY = datetime.date(2030, 5, 1)
VALUES = [
    *[None, True, False, 1, -(7**99), 1.0, -0.0, 0.0, float("nan"), 1j, Decimal("1E+3")],
    *[Fraction(1, 3), "1", "", "é\ud800", b"1", PurePosixPath("1"), UUID(int=1), MAY_DAY],
    *[datetime.datetime(2030, 5, 1), datetime.datetime(2030, 5, 1, tzinfo=datetime.UTC)],
    *[datetime.time(1), datetime.timedelta(1), Colour.RED, Right.READ | Right.WRITE, Right(0)],
    *[(), [], set(), {}, (1,), [1], {1}, {"a", "b", "c", 2.5}, {"b": 1, "a": [None]}],
    *[("ab", "c"), ("a", "bc"), Pair(1), Pair(None, 1), {"left": 1, "right": None}],
]
