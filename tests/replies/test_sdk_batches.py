"""The README's batches, through the real SDKs, against each trouble in turn on a virtual clock."""

from collections import Counter

import httpx2
import pytest
from hard_server import Api, answer_to, prompts_with, trial
from loops import now, run
from sdk_batches import RECIPES, run_batch

from runpool import Rejected

pytestmark = pytest.mark.turns("name")

each_sdk = pytest.mark.parametrize("name", ["openai", "anthropic"])
WORDS = {"bad": "not allowed", "huge": "too l", "stuck": "took too long"}
TROUBLES = {
    "a quota": ({"quota": 3}, {}),
    "an outage": ({"outage": 40, "down_after": 20}, {}),
    "bad prompts": ({}, {"bad": 30, "huge": 40}),
    "prompts that time out": ({"stuck_for": 60}, {"stuck": 50}),
    "all": (
        {"quota": 5, "outage": 40, "down_after": 20, "stuck_for": 60, "flaky": 0.01},
        {"bad": 30, "huge": 40, "stuck": 50},
    ),
}


def play(name, recipe, api, prompts):
    async def main():
        start, inner = now(), httpx2.MockTransport(api.handle)
        return await run_batch(name, recipe, prompts, inner), now() - start

    return run("asyncio", main)


@each_sdk
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_no_good_prompt_is_lost_and_each_bad_one_has_the_servers_words(name, recipe, trouble):
    options, every = TROUBLES[trouble]
    api, prompts = Api(name, **{"quota": 40} | options), prompts_with(80, **every)
    outcomes, seconds = play(name, recipe, api, prompts)
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        if (kind := prompt.partition("-")[0]) == "good":
            assert outcome.unwrap() == answer_to(prompt)
        else:
            assert WORDS[kind] in str(outcome.error)
    sent = Counter(word for _, status, word, _ in api.log if status == 400)
    assert set(sent.values()) <= {1} and seconds < (2500 if "stuck" in every else 80)


@each_sdk
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_credit_ends_the_batch_at_once_in_the_servers_words(name, recipe):
    (api := Api(name, 40)).has_credit = False
    outcomes, seconds = play(name, recipe, api, prompts_with(100))
    for error in (each.error for each in outcomes):
        assert "no credit left" in str(
            error if isinstance(error, Rejected) else (error.__cause__, error)
        )
    # Anthropic's SDK takes a `Rejected` for a failed connection, and sleeps between its retries.
    assert seconds < (40 if (name, recipe) == ("anthropic", "transport") else 10)
    assert len(api.log) < 50


def test_all_at_once_with_a_kill_through_anthropics_sdk(tmp_path):
    script, options = run_batch.__code__.co_filename, {"prompts": 200, "quota": 60, "outage": 2}
    found = trial(script, tmp_path, "anthropic", "adaptive", name="anthropic", **options)
    assert found["unanswered"] == found["400s retried"] == 0
    assert found["paid twice"] <= found["most in flight"] and found["sent in the outage"] > 0
