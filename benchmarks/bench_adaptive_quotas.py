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


def trial(kind, unit, size, seed, clients, advertises=True):
    vendor, sizes = kind(**{unit: size}, seed=seed, advertises=advertises), prompts(seed, ITEMS)
    _, failed = play(vendor, [sizes[n::clients] for n in range(clients)], WAYS[seed % 3])
    return vendor, failed


def cell(trials, unit):
    used = fmean(vendor.used(unit) for vendor, _ in trials)
    return f"{used:.1%}, {fmean(vendor.refused() for vendor, _ in trials):.1%}"


def row(kind, unit, size):
    ways = [(1, True), (2, True), (1, False)]  # clients, and whether replies name the quota
    runs = [[trial(kind, unit, size, seed, *way) for seed in SEEDS] for way in ways]
    lost = sum(failed for trials in runs for _, failed in trials)
    return [f"{kind.__name__}, {size:,} {unit}", *(cell(each, unit) for each in runs), lost]


def run():
    logging.disable(logging.WARNING)  # every long wait is logged
    try:
        heads = ["quota", "one client", "two clients", "one, with no headers", "items lost"]
        return table(heads, [row(*each) for each in QUOTAS])
    finally:
        logging.disable(logging.NOTSET)
