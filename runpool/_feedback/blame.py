"""Whether a job's failures are the server's doing or its item's. Both may raise the same error.

Only success settles it. A job that fails and then succeeds is *acquitted*, and the acquitted show
how often good items fail. An item is taken for bad once it has failed more often than that could
explain.

The limit must not be cut for bad items either. First attempts are safe to learn from, since bad
items fail a steady share of them, as chance would (see `chance.py`). Retries are not, as all of
them may be bad. So while more than a few jobs keep failing, the failure of a retry counts only
once its job is acquitted.
"""

from __future__ import annotations

from math import inf

FEW_JOBS = 2
JOB_MEMORY = 200  # successes, after which a job that was never acquitted is forgotten
# All failures count at once until so many successes, if this share of first attempts fail. That is
# how a slow quota begins, and it would otherwise be hammered for minutes.
SLOW_SUCCESSES, SLOW_SHARE = 12, 0.45

# After this many failed retries and no acquittal, even failed first attempts are *in doubt*.
FAILED_RETRIES = 8
ACQUITTALS = 3  # then so many must come between cuts. One may have failed by chance.

# A server is *swamped* if this share of first attempts fail, or so many attempts for each success.
SWAMPED_SHARE, SWAMPED_FAILURES = 0.7, 1

FIRSTS, SUCCESSES = 10, 30  # about how many of each the averages are over
FIRST_FAILURES = 0.5  # for each success: a guess, since a search begins by going too far
MOST_FAILURES = 5  # that one job counts for, since it may have been the probe of a long outage

# The *risk* is the chance that an attempt of a good item fails.
LEAST_RISK = 0.07  # refusals come in bursts, so a quiet spell proves little
MOST_RISK = 0.95  # so that every job ends
UNLIKELY = 1e-8  # the chance of taking a good item for bad
PROOF_TRIPS = 4  # how long it may take from the start of an overload to the first acquittal

# A *lull* lasts from a failure to the next success. A slow quota, or one for each minute, is sure
# to repeat it. So it is remembered, if an acquittal soon after shows that it was no bad item's.
SOON = 10  # successes
LONGEST_LULL, LULL_MEMORY = 60.0, 3600.0  # seconds
LULLS = 3  # a lull this many times as long as the longest cannot be the quota's


def is_too_soon(failed_at: list[float], trip: float) -> bool:
    """Whether a job's failures could all be from an overload that nothing else has yet shown."""
    return failed_at[-1] - failed_at[0] < PROOF_TRIPS * trip


class Lulls:
    """How long the server goes without serving anyone."""

    __slots__ = ("_ended_at", "_longest", "_recent", "_remember_until", "_served_since", "began_at")

    def __init__(self) -> None:
        self.began_at = inf  # of the present lull, if there is one
        self._recent, self._ended_at, self._served_since = 0.0, -inf, 0  # the longest of late
        self._longest, self._remember_until = 0.0, -inf

    def failed(self, now: float) -> None:
        self.began_at = min(self.began_at, now)

    def succeeded(self, now: float, *, acquitted: bool) -> None:
        lull, self.began_at = max(0, min(now - self.began_at, LONGEST_LULL)), inf
        self._served_since += 1
        if lull > self._recent or self._served_since > SOON:
            self._recent, self._ended_at, self._served_since = lull, now, 0
        if acquitted and (self._recent >= self._longest or now > self._remember_until):
            self._longest, self._remember_until = self._recent, now + LULL_MEMORY

    def longest(self, since: float, now: float) -> float:
        """To a job that has been failing `since` then."""
        lived_through = self._recent if since <= self._ended_at else 0
        return max(lived_through, self._longest if now <= self._remember_until else 0)


class Blame:
    """Jobs are known by any number that is theirs alone."""

    __slots__ = (
        "_failed_retries",
        "_failing",
        "_failures_per_success",
        "_first_failed_at",
        "_firsts_failed",
        "_lulls",
        "_served_from",
        "_successes",
        "has_acquitted",
    )

    def __init__(self, successes: int) -> None:
        """It is made at the first failure, after so many successes."""
        self.has_acquitted = False
        self._successes = successes
        self._firsts_failed = 0.0  # as a share of first attempts
        self._first_failed_at = -inf  # when one last did
        self._failed_retries = 0  # since the latest acquittal
        self._failing: dict[int, int] = {}  # the latest few to fail a retry, with `_successes` then
        self._failures_per_success = FIRST_FAILURES * (1 - 1 / SUCCESSES) ** successes
        self._lulls = Lulls()
        self._served_from = -inf  # when the newest of the calls that have succeeded began

    def succeeded(self, job: int, attempt: int, began: float, now: float) -> None:
        self._successes += 1
        self._served_from = max(self._served_from, began)
        self._lulls.succeeded(now, acquitted=attempt > 1)
        failures = min(attempt - 1, MOST_FAILURES)
        self._failures_per_success += (failures - self._failures_per_success) / SUCCESSES
        if attempt == 1:
            self._firsts_failed -= self._firsts_failed / FIRSTS
        else:
            self.has_acquitted, self._failed_retries = True, 0
            self._failing.pop(job, None)

    def failed(self, job: int, attempt: int, now: float) -> bool:
        """Return whether it counts at once."""
        self._lulls.failed(now)
        if attempt == 1:
            self._firsts_failed += (1 - self._firsts_failed) / FIRSTS
            self._first_failed_at = now
            return True
        self._failed_retries += 1
        oldest = self._successes - JOB_MEMORY
        others = [(each, at) for each, at in self._failing.items() if each != job and at > oldest]
        self._failing = {**dict(others[-4 * FEW_JOBS :]), job: self._successes}
        looks_slow = self._successes < SLOW_SUCCESSES and self._firsts_failed > SLOW_SHARE
        return len(others) < FEW_JOBS or looks_slow

    @property
    def in_doubt(self) -> bool:
        """Whether it may be that nothing fails but bad items."""
        return self._failed_retries >= FAILED_RETRIES

    @property
    def is_swamped(self) -> bool:
        return self._firsts_failed > SWAMPED_SHARE or self._failures_per_success > SWAMPED_FAILURES

    @property
    def acquittals_needed(self) -> int:
        """From one cut to the next. A swamped server may serve very little."""
        return 0 if not self.in_doubt else 1 if self.is_swamped else ACQUITTALS

    @property
    def _measured_risk(self) -> float:
        return self._failures_per_success / (1 + self._failures_per_success)

    @property
    def share_refused(self) -> float:
        """A generous guess at how often a good item fails."""
        return max(self._firsts_failed, self._measured_risk)

    def could_be_luck(self, failed_at: list[float], trip: float) -> bool:
        """Whether a good item might have failed at all these times, of which the last is now."""
        if len(failed_at) == 1 or is_too_soon(failed_at, trip):
            return True
        now, lulls = failed_at[-1], self._lulls
        since = -inf if self.is_swamped else failed_at[0]  # then every job must expect such lulls
        is_long = now - lulls.began_at > LULLS * lulls.longest(since, now) + PROOF_TRIPS * trip
        if is_long and self._first_failed_at <= failed_at[-2]:
            risk = LEAST_RISK  # whatever load there was has gone, as at the end of a batch
        elif lulls.began_at <= failed_at[-2] or self._served_from < failed_at[0]:
            return True  # nobody else has got through either, but for older calls
        else:
            surge = 2 * self._firsts_failed - 1  # most fail, so too few are acquitted to measure by
            risk = max(self._measured_risk, surge, LEAST_RISK if self.has_acquitted else 0)
        return min(risk, MOST_RISK) ** len(failed_at) > UNLIKELY
