"""Whether refusals are more than chance.

Some servers fail one call in ten however gently they are used, and slowing down for that would
never end. So the *background* rate of refusals is learnt, but only from calls made at a pace that
the server is known to accept: learnt from all calls, it would excuse overshoot and then grow on it.

Each refusal is then evidence that the rate is now well above the background, and each success is
evidence against. The sum is a log-likelihood ratio that never goes below 0: Page's CUSUM test.
"""

from __future__ import annotations

from math import log

# Until it has been measured, the background is taken to be as if these had been seen.
PRIOR_REFUSALS, PRIOR_CALLS = 0.5, 20
MEMORY = 2000  # calls
HIGHEST_BACKGROUND = 0.5  # a server that refuses more than this needs a rest, whatever the cause
# Overshoot can pass for background, so each proof of overshoot fades what has been learnt, and the
# refusals a little more than the calls.
REFUSALS_KEPT, CALLS_KEPT = 0.83, 0.85

# The rate to tell from the background: so many times as high, plus so much.
TIMES, PLUS = 1.2, 0.06
# The evidence that counts as proof. It grows with the logarithm of the calls in flight, because a
# busy client has more chances of a false alarm in the time that it takes to recover from one.
PROOF, PROOF_BY_LEVEL = 3.0, 0.7
MOST_FROM_ONE = 0.6  # of a proof, at a safe pace: one failure there may always be a bad item


class Chance:
    def __init__(self, safe_successes: float) -> None:
        self.safe_successes = safe_successes  # its owner counts these
        self._safe_refusals = self._evidence = 0.0
        self.dropped = 0  # and these, since the latest refusal: they are no evidence against
        self._latest = 0  # the number of the latest call to be refused

    def rules_out(self, call: int, level: float, safe: bool) -> bool:
        """Take in a refusal, and return whether chance can no longer explain them."""
        between = max(0, call - self._latest - 1 - self.dropped)
        self._latest, self.dropped = max(self._latest, call), 0
        if self.safe_successes > MEMORY:
            self._safe_refusals *= MEMORY / self.safe_successes
            self.safe_successes = MEMORY
        calls = self.safe_successes + self._safe_refusals + PRIOR_CALLS
        background = min((self._safe_refusals + PRIOR_REFUSALS) / calls, HIGHEST_BACKGROUND)
        raised = TIMES * background + PLUS
        proof = PROOF + PROOF_BY_LEVEL * log(max(1, level))
        against = between * log((1 - background) / (1 - raised))
        weight = log(raised / background)
        if safe:
            weight = min(weight, MOST_FROM_ONE * proof)
        self._evidence = max(0, self._evidence - against) + weight
        if safe and between:  # an unbroken run is an outage or overshoot, and counts once
            self._safe_refusals += 1
        if self._evidence < proof:
            return False
        self._evidence = 0
        return True

    def learn(self, served: int, refused: int) -> None:
        """These calls have turned out to be at a safe pace."""
        self.safe_successes += served
        self._safe_refusals += refused

    def fade(self) -> None:
        """The limit has been cut, so the evidence is spent."""
        self._evidence = 0
        self._safe_refusals *= REFUSALS_KEPT
        self.safe_successes *= CALLS_KEPT
