"""What it takes to remember ten million starts.

This drives the package's private meters with made-up times, since a day cannot be waited for.
"""

import gc
import sys
import time
from types import FunctionType, ModuleType

from harness import table

from runpool import Bucket, Rate
from runpool._admission.meters import Charge, Meters

STARTS, DAY = 10_000_000, 86_400
GAP = 0.99 * DAY / STARTS  # so that the first start still counts when the last is made
MOST_BYTES = 10_000_000


def size_of(root):
    """The bytes of every object that `root` leads to. tracemalloc would take minutes."""
    seen, stack, total = set(), [root], 0
    while stack:
        each = stack.pop()
        if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen.add(id(each))
            total += sys.getsizeof(each)
            stack += gc.get_referents(each)
    return total


def fill(meters, starts):
    for number in starts:
        now = number * GAP
        assert meters.opens_at(None, now) <= now, "a start within the limit was refused"
        charge = Charge(None)
        meters.reserve(charge, now)
        charge.start = charge.end = now
        meters.start(charge, now)
        meters.finish(charge, now)


def row(name, rate):
    meters, most, step = Meters((rate,)), 0, STARTS // 100
    for done in range(step, STARTS + 1, step):
        fill(meters, range(done - step, done))
        most = max(most, size_of(meters))
        if most > MOST_BYTES:  # going on could take gigabytes
            return [name, f"**{most / 1e6:.1f} MB after {done:,} starts**", "", ""]
    now = STARTS * GAP
    late = meters.opens_at(None, now) - DAY
    assert late >= 0, "the limit would be exceeded"
    began = time.process_time()
    Meters((rate,)).inherit(meters, [], now)
    spent = time.process_time() - began
    return [name, f"{most / 1e6:.2f} MB", f"{late:.3f} s", f"{spent * 1000:.1f} ms"]


def run():
    rows = [
        row("`Rate(10_000_000, per=86400)`", Rate(STARTS, per=DAY)),
        row("`Bucket(10_000_000, 10_000_000, every=86400)`", Bucket(STARTS, STARTS, every=DAY)),
    ]
    return table(["limit", "most memory", "next start is late by", "CPU to set `rate`"], rows)
