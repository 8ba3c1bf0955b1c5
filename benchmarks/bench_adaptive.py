"""`Adaptive` beside other ways to choose a limit, on simulated servers, and the chart."""

import logging
from statistics import fmean

import anyio
import matplotlib.pyplot as plt
from harness import ROOT, table

# isort: split
from adaptive_peers import AIMD, Botocore, Fixed, Gradient2, play_peer
from simulated_clients import play
from simulated_servers import SCENARIOS, Cap, capacity_falls, draw_from, scenario

SEEDS = range(100, 110)  # the constants were chosen on seeds below 100
PEERS = {"fixed 32": Fixed, "AIMD": AIMD, "Gradient2": Gradient2, "botocore": Botocore}


def cell(scores, shared):
    parts = [
        f"{fmean(score.goodput for score in scores):.0f}%",
        f"{fmean(score.refused for score in scores):.1f}r",
        f"{fmean(score.latency for score in scores):.1f}x",
    ]
    if shared:
        parts.append(f"{fmean(score.fairness for score in scores):.2f}f")
    return ", ".join(parts)


def row(name, seeds=SEEDS, peers=PEERS):
    shared = len(scenario(name, 0).clients) > 1
    ours = [play(scenario(name, seed)) for seed in seeds]
    theirs = [[play_peer(scenario(name, seed), kind) for seed in seeds] for kind in peers.values()]
    worst = f"{min(score.goodput for score in ours):.0f}%"
    return [name, f"**{cell(ours, shared)}**", worst, *(cell(each, shared) for each in theirs)]


def plot(axis, title, case):
    limits = {}

    def listener(event):
        if event.kind == "limit_changed":
            limits[round(anyio.current_time(), 1)] = event.limit

    play(case, listener=listener)
    seconds = range(round(case.seconds) + 1)
    sizes = [case.server.size(now) for now in seconds]
    axis.step(seconds, sizes, where="post", color="#afb8c1", lw=4, label="the server's capacity")
    axis.step([*limits], [*limits.values()], where="post", color="#1f6feb", lw=1, label="the limit")
    axis.set_title(title, loc="left", size=11)
    axis.set_ylabel("calls at once")
    axis.set_ylim(0, 2.2 * sizes[0])
    axis.spines[["top", "right"]].set_visible(False)


def draw():
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "runpool"}
    figure, (upper, lower) = plt.subplots(2, figsize=(8, 4.6), sharex=True)
    plot(upper, "A server that queues", capacity_falls(draw_from("chart", SEEDS[0])))
    plot(lower, "A server that refuses", capacity_falls(draw_from("chart", SEEDS[0]), Cap))
    upper.legend(frameon=False, loc="upper center")
    lower.set_xlabel("seconds")
    figure.tight_layout()
    figure.savefig(ROOT / "docs" / "adaptive.svg", metadata={"Date": None})


def run():
    logging.disable(logging.WARNING)  # every outage is logged
    try:
        draw()
        rows = [row(name) for name in SCENARIOS]
    finally:
        logging.disable(logging.NOTSET)
    return table(["server", "`Adaptive`", "its worst goodput", *PEERS], rows)
