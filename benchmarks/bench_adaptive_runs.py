"""`Adaptive` on batches whose run times depend on the item, and come in runs."""

import random
from statistics import fmean, median

from harness import table

# isort: split
from simulated_batches import play_times
from simulated_servers import documents, short_then_long

import runpool

SEEDS = range(100, 120)  # the constants were chosen on seeds below 100
WORKERS = 20


def row(name, draw, workers, fixed):
    ratios, latencies = [], []
    for seed in SEEDS:
        times = draw(rng := random.Random(seed))
        seconds, latency = play_times(times, runpool.Adaptive(), workers)
        others = times if fixed else rng.sample(times, len(times))
        ratios.append(seconds / play_times(others, fixed or runpool.Adaptive(), workers)[0])
        latencies.append(latency)
    server = f"a queue, {workers} workers" if workers else "no limit"
    figures = [f"{each:.1f}x" for each in (median(ratios), max(ratios), fmean(latencies))]
    return [name, server, f"a fixed {fixed}" if fixed else "shuffled", *figures]


def run():
    rows = [
        row("Documents in chunks", documents, None, None),
        row("Documents in chunks", documents, WORKERS, WORKERS),
        row("Short prompts, then long", short_then_long, None, 64),
        row("Short prompts, then long", short_then_long, WORKERS, WORKERS),
    ]
    return table(["items", "server", "beside", "median time", "worst", "latency"], rows)
