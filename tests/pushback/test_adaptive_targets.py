"""What an `Adaptive` finds, through a real map. The benchmark has more servers and more seeds."""

import random
from statistics import median

import anyio
import pytest
from loops import now
from simulated_batches import play_times, scattered
from simulated_clients import play
from simulated_servers import documents, scenario, short_then_long

from runpool import Adaptive, map_settled

# The least goodput, the most refusals and the most latency. They allow for the luck of one seed.
TARGETS = {
    "Queue, 4 workers": (94, 0, 1.9),
    "Refuses above 4": (88, 4, 1.1),
    "Token bucket, fast replies": (97, 5, 1.1),
    "Token bucket, 5 s replies": (88, 3, 1.1),
    "Fixed window, fast replies": (97, 8, 1.1),
    "Degrades when overloaded": (89, 1, 1.5),
    "30 s outage": (90, 2, 1.5),
    "Quota of 0.3 a second": (95, 15, 1.1),
    "Cap that sends Retry-After": (80, 1, 1.1),
}


@pytest.mark.turns("name")
@pytest.mark.parametrize("name", TARGETS)
def test_it_meets_its_targets(name):
    goodput, refused, latency = TARGETS[name]
    score = play(scenario(name, 0))
    assert score.goodput >= goodput and score.refused <= refused and score.latency <= latency


def test_it_does_as_well_on_trio():
    score = play(scenario("Quota of 0.3 a second", 0), backend="trio")
    assert score.goodput >= 95 and score.refused <= 15


def test_run_times_that_follow_the_items_are_not_taken_for_a_queue():
    def over_shuffled(seed):
        times = documents(rng := random.Random(seed))
        shuffled = rng.sample(times, len(times))
        return play_times(times, Adaptive())[0] / play_times(shuffled, Adaptive())[0]

    assert median(map(over_shuffled, range(8))) < 1.5


@pytest.mark.parametrize("most", [64, 200])
def test_long_prompts_after_short_ones_do_not_hold_the_limit_down(most):
    for seed in range(4):
        times = short_then_long(random.Random(seed))
        assert play_times(times, Adaptive(max=most))[0] < 1.5 * play_times(times, 64)[0]


@pytest.mark.parametrize("seed", range(3))
async def test_items_that_hang_whatever_the_load_do_not_lower_the_limit(clock, seed):
    bad = scattered(seed, 0.3, 1000)
    times = [999 if item in bad else 0.5 + item % 11 / 10 for item in range(1000)]
    await map_settled(anyio.sleep, times, concurrency=Adaptive(), timeout=30)
    assert now() < 317  # as with a fixed 32
