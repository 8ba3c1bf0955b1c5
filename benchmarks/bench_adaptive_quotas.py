"""How much of an advertised quota an `Adaptive` uses, and how often it is refused."""

import logging
from statistics import fmean

from harness import table

# isort: split
from vendor_server import WAYS, Anthropic, Azure, GitHub, HuggingFace, OpenAI, play, prompts

SEEDS = range(50_000, 50_003)  # the constants were chosen on seeds below 100
ITEMS = 600
QUOTAS = [
    (OpenAI, "requests", 180),
    (OpenAI, "tokens", 100_000),
    (Anthropic, "requests", 180),
    (Anthropic, "tokens", 100_000),
    (Azure, "requests", 180),
    (Azure, "tokens", 100_000),
    (GitHub, "requests", 160),
    (HuggingFace, "requests", 160),
]
TARGETS = {1: (0.96, 0.005), 2: (0.94, 0.01)}  # used and refused, by the number of clients


def trial(kind, unit, size, seed, clients=1, advertises=True, oversized=False):
    vendor, sizes = kind(**{unit: size}, seed=seed, advertises=advertises), prompts(seed, ITEMS)
    if oversized:
        sizes[50::100] = [2 * size] * (ITEMS // 100)
    seconds, failed = play(vendor, [sizes[n::clients] for n in range(clients)], WAYS[seed % 3])
    return vendor, max(seconds), failed - oversized * ITEMS // 100


def shares(trials, unit):
    vendors = [each[0] for each in trials]
    return fmean(each.used(unit) for each in vendors), fmean(each.refused() for each in vendors)


def tables():
    paced, spoilt = [], []
    for kind, unit, size in QUOTAS:
        for clients, (least, most) in TARGETS.items():
            read = [trial(kind, unit, size, seed, clients) for seed in SEEDS]
            blind = [trial(kind, unit, size, seed, clients, advertises=False) for seed in SEEDS]
            used, refused = figures = shares(read, unit)
            cells = [f"{each:.1%}" for each in (*figures, *shares(blind, unit))]
            verdict = "met" if used >= least and refused <= most else "**missed**"
            lost = sum(each[2] for each in read)
            paced.append([kind.__name__, f"{size:,} {unit}", clients, *cells, lost, verdict])
            if clients == 1 and unit == "tokens":
                bad = [trial(kind, unit, size, seed, oversized=True) for seed in SEEDS]
                ratio = fmean(each[1] / clean[1] for each, clean in zip(bad, read, strict=True))
                lost = sum(each[2] for each in bad)
                verdict = "met" if ratio <= 1.2 and not lost else "**missed**"
                spoilt.append([kind.__name__, f"{ratio:.2f}x", lost, verdict])
    heads = ["vendor", "quota", "clients", "used", "refused", "used, no headers"]
    yield table([*heads, "refused, no headers", "items lost", "target"], paced)
    yield table(["1% oversized", "time over a clean batch", "good items lost", "target"], spoilt)


def run():
    logging.disable(logging.WARNING)  # every long wait is logged
    try:
        return "\n\n".join(tables())
    finally:
        logging.disable(logging.NOTSET)
