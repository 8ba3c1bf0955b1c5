"""What bad items cost a batch under `Adaptive`, and whether good ones are lost."""

import logging
from statistics import fmean, median, quantiles

from harness import table

# isort: split
from simulated_batches import drawn, play_batch

SEEDS = range(40_000, 40_400)  # the constants were chosen on seeds below these
SHARES = [0, 0.02, 0.1, 0.33]


def row(share, clean):
    good = lost = losers = 0
    times, tries = [], []
    for seed in SEEDS:
        options = drawn(seed, share)
        ending, bad = play_batch(seed, **options) if share else clean[seed], options["bad"]
        good += options["items"] - len(bad)
        lost, losers = lost + len(ending.lost), losers + bool(ending.lost)
        if options["items"] >= 300:
            times.append(ending.seconds / clean[seed].seconds)
        if bad:
            tries.append(sum(item in bad for item in ending.calls) / len(bad))
    return [
        f"{share:.0%}",
        f"{lost} of {good:,}",
        f"{losers} of {len(SEEDS)}",
        f"{fmean(tries):.1f}" if tries else "",
        *(f"{x:.1f}x" for x in (median(times), quantiles(times, n=10)[-1], max(times))),
    ]


def run():
    logging.disable(logging.WARNING)  # every outage is logged
    try:
        clean = {seed: play_batch(seed, **drawn(seed)) for seed in SEEDS}
        rows = [row(share, clean) for share in SHARES]
    finally:
        logging.disable(logging.NOTSET)
    heads = ["bad items", "good items lost", "batches that lost any", "calls for each bad item"]
    return table([*heads, "median time", "90th percentile", "worst"], rows)
