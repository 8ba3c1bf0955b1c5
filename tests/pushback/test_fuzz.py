"""Random batches, in which every loss of a good item must have a reason that the rule gives.

`SEEDS=2000 make test` plays that many of each kind, and `FIRST_SEED` chooses others.
"""

import os

import pytest
import simulated_batches
import simulated_outages

FIRST, COUNT = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 20))
SEEDS = range(FIRST, FIRST + COUNT)

pytestmark = pytest.mark.timeout(0 if "SEEDS" in os.environ else 120)


@pytest.mark.parametrize("way", simulated_outages.WAYS)
def test_outages_and_bad_items(way):
    for seed in SEEDS[simulated_outages.WAYS.index(way) % 2 :: 2]:
        ending = simulated_outages.play(seed, **simulated_outages.drawn(seed) | {"way": way})
        causes = {simulated_outages.cause_of_loss(ending, item, way) for item in ending.lost}
        assert "unexplained" not in causes, seed


@pytest.mark.parametrize("share", [0, 0.1, 0.33])
def test_limited_servers_and_bad_items(share):
    for seed in SEEDS[::2]:
        ending = simulated_batches.play_batch(seed, **simulated_batches.drawn(seed, share))
        causes = {simulated_batches.cause_of_loss(ending, item) for item in ending.lost}
        assert "unexplained" not in causes, seed
