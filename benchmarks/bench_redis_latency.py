"""How much of a cap or a rate is used, and whether the rate holds, when Redis is far away."""

import statistics
import time

from harness import table
from redis_fleet import Fleet, peak, worst_window
from redis_relay import Relay
from redis_servers import INSTALL_HINT, Server, redis_binary

ROUNDS, WARM_UP, SECONDS = 3, 0.5, 2.5
CAP, HOLD = 10, 0.05
UNEVEN = [HOLD * n / 50 for n in range(25, 76)]  # equal jobs end together, and so share their calls
WORK = [  # what it is called, the round trip, how many processes, and the fleet's options
    ("Cap of 10, 50 ms jobs", 0.02, (1, 3), {"concurrency": CAP, "holds": [HOLD]}),
    ("Cap of 10, jobs of 25 to 75 ms", 0.02, (1, 3), {"concurrency": CAP, "holds": UNEVEN}),
    ("`Rate(100, smooth=True)`", 0.1, (1,), {"rate": {"limit": 100, "smooth": True}}),
    ("`Rate(60)`", 0.02, (3,), {"rate": {"limit": 60}}),
]


def measure(round_trip, processes, options):
    """Starts a second, and the most that the limit had to count at any time."""
    with Server() as server, Relay(server, round_trip) as relay:
        with Fleet(relay, backend="asyncio", **options) as fleet:
            fleet.add(processes)
            began = time.monotonic() + WARM_UP
            time.sleep(WARM_UP + SECONDS)
    rate = options.get("rate")
    most, _ = worst_window(fleet.starts(), 1) if rate else peak(fleet.jobs)
    if rate and not rate.get("smooth"):
        # These come in bursts, so a count would depend on where the run was cut off.
        starts, size = fleet.starts(), rate["limit"]
        turns = [after - before for before, after in zip(starts, starts[size:], strict=False)]
        return size / statistics.mean(turns), most
    return len(fleet.starts(began, began + SECONDS)) / SECONDS, most


def run():
    if redis_binary() is None:
        raise SystemExit(INSTALL_HINT)
    rows = []
    for name, round_trip, sizes, options in WORK:
        rate = options.get("rate", {}).get("limit")
        for processes in sizes:
            runs = [measure(round_trip, processes, options) for _ in range(ROUNDS)]
            speed, most = statistics.median(r[0] for r in runs), max(r[1] for r in runs)
            used = speed / (rate or CAP / HOLD)
            worst = f"{most} in a second, {most / rate:.2f}x" if rate else f"{most} at once"
            trip = f"{round_trip * 1000:.0f} ms"
            rows.append([name, trip, processes, f"{speed:.0f}", f"{used:.0%}", worst])
    return table(["work", "round trip", "processes", "starts a second", "used", "worst"], rows)
