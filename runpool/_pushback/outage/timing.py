"""When to probe, and how long to wait. Times are in seconds."""

from __future__ import annotations

from ..._admission.records import Ticket
from ..._values.pushback import Breaker

FIRST_GAP, LONGEST_GAP = 1.0, 10.0  # between probes
GAP_SHARE = 0.1  # of the outage so far, so that noticing its end costs at most a tenth as much
HUNG = 60.0  # after which a call is no longer waited for, and a failure is old news
QUOTA_WAIT = 70.0  # the least for refused jobs, so that a quota for each minute can come round
BAN_GAP = 600.0  # between probes of a server that has asked for over an hour
MOMENT = 0.01  # that a map has to replace a job, before we see whether it has any left


def length_of_wait(shares: float, breaker: Breaker, at_least: float = 0) -> float:
    """Each share is worth `give_up / failures`, and there is always one."""
    earned = breaker.give_up * min(max(shares, 1) / breaker.failures, 1)
    return min(breaker.give_up, max(at_least, earned))


def gap_while_open(failing_for: float) -> float:
    return min(failing_for * GAP_SHARE, LONGEST_GAP)


def gap_while_closed(probes: int, breaker: Breaker) -> float:
    """It doubles. So few jobs have failed that they may be bad items, which are not worth many."""
    return FIRST_GAP * 2.0 ** min(probes, breaker.failures)


def next_probe_at(latest: float, gap: float, wait_ends: float, last_round: int) -> float:
    """Some of the jobs may be bad, so a wait ends with a `last_round` of probes a second apart."""
    last_round_begins = wait_ends - FIRST_GAP * (last_round - 1)
    return latest + max(min(gap, last_round_begins - latest), FIRST_GAP)


def began(ticket: Ticket, now: float) -> float:
    return now if ticket.started is None else ticket.started
