"""What an `Adaptive` finds, through a real map. The benchmark has more servers and more seeds."""

import pytest
from simulated_clients import play
from simulated_servers import scenario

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


@pytest.mark.parametrize("name", TARGETS)
def test_it_meets_its_targets(name):
    goodput, refused, latency = TARGETS[name]
    score = play(scenario(name, 0))
    assert score.goodput >= goodput and score.refused <= refused and score.latency <= latency


def test_it_does_as_well_on_trio():
    score = play(scenario("Quota of 0.3 a second", 0), backend="trio")
    assert score.goodput >= 95 and score.refused <= 15
