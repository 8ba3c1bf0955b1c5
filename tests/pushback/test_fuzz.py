"""Random batches, in which every loss of a good item must have a reason that the rule gives.

`SEEDS=2000 make test` plays that many of each kind, and `FIRST_SEED` chooses others.
"""

import os
from functools import partial

import pytest
import simulated_batches
import simulated_outages
from outage_oracle import breaches

from runpool import Breaker

FIRST, COUNT = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 20))
SEEDS = range(FIRST, FIRST + COUNT)

pytestmark = pytest.mark.timeout(0 if "SEEDS" in os.environ else 120)


@pytest.mark.parametrize("part", range(4))
def test_outages_and_bad_items_in_every_shape(part):
    for seed in range(FIRST + part, FIRST + max(COUNT, 100), 4):
        shape = simulated_outages.drawn(seed)
        assert [*breaches(simulated_outages.play(seed, shape))] == [], (seed, shape)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(10904, id="a probe gets past a key that opened while it had no job"),
        pytest.param(11222, id="so does a probe in another shape"),
        pytest.param(7311152, id="the last items fill a stream's buffer"),
        pytest.param(8421022, id="a job is sent again before a later call is served"),
        pytest.param(8421604, id="calls are sent in the same instant"),
        pytest.param(9530529, id="suspects are made in the same instant"),
        pytest.param(9531647, id="slow failures take a minute to open the breaker"),
    ],
)
def test_the_rarer_waits_are_as_the_page_says(seed):
    assert [*breaches(simulated_outages.play(seed, simulated_outages.drawn(seed)))] == []


@pytest.mark.parametrize("give_up", [100, 3000])
def test_the_oracle_objects_to_a_wait_that_is_too_short_or_too_long(give_up, monkeypatch):
    monkeypatch.setattr(simulated_outages, "Breaker", partial(Breaker, give_up=give_up))
    shape = {"limit": "breaker", "bad": "none", "has_retry": True, "outage": (0, 1e9), "items": 30}
    assert [*breaches(simulated_outages.play(0, simulated_outages.drawn(0) | shape))]


@pytest.mark.parametrize("share", [0, 0.1, 0.33])
def test_limited_servers_and_bad_items(share):
    for seed in SEEDS[::2]:
        ending = simulated_batches.play_batch(seed, **simulated_batches.drawn(seed, share))
        causes = {simulated_batches.cause_of_loss(ending, item) for item in ending.lost}
        assert "unexplained" not in causes, seed
