"""A transport's short cut: one request leaves its slot for the next.

If nobody waits or listens, and only caps apply, ending a job and submitting a like one would lead
straight back to the same slot. So a job that has succeeded is *shelved* as it is, still RUNNING,
and the next request with the same options and key takes its record. A thread can do both without
waking the limiter's loop, which would cost a third as much as a request on loopback.

A shelved job is in nobody's way. Whatever needs a slot or changes a limit begins with `claim`,
which has `clear_shelf` free the slots and count the successes. The counts that users read allow for
them.

Threads share nothing here but single operations on `Scheduler.shelved` and `shelved_successes`.
Ctrl-C lands only at a call or a loop, so there is neither where a job changes hands.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import inf
from typing import Any

from .._admission.scheduler import Scheduler
from .._values.options import JobOptions
from .callers import Call

_NOT_PAUSED = -inf
_MOST_UNCOUNTED = 1000  # then a request goes the ordinary way, and has them counted


def put(job: Call) -> bool:
    """End a job that has succeeded, unless this returns False."""
    scheduler, key_state = job.submitter.scheduler, job.key_state
    # An idle key is forgotten, and functions of the key are then asked anew.
    if job.attempt > 1 or scheduler.limits.key_rules.vary or not _is_allowed(scheduler, job):
        return False
    if key_state is not None and len(key_state.holders) == 1:
        key_state = None  # its successes would be forgotten with it
    job.holder, job.args, job.index, job.started = None, (), None, None
    scheduler.shelved[job] = None
    try:
        scheduler.shelved_successes.append(key_state)
    finally:
        # Someone may have come since the check above, and missed it. A claim outlasts the moment
        # at which its ticket begins to count as pending, so these are read in this order.
        if scheduler.claims or scheduler.total.pending:
            scheduler.loop.post(scheduler.clear_shelf_and_look_again)
    return True


def take(scheduler: Scheduler, options: JobOptions, key: Hashable, holder: object) -> Call | None:
    """A shelved job, which is now the first attempt of `holder`."""
    # A task that is about to be cancelled must start nothing.
    if scheduler.loop.doomed or len(scheduler.shelved_successes) >= _MOST_UNCOUNTED:
        return None
    job: Any
    for job in scheduler.shelved.copy():
        if job.options is options and job.key == key and _is_allowed(scheduler, job):
            try:
                del scheduler.shelved[job]
            except KeyError:  # another thread was quicker
                continue
            job.holder = holder
            return job  # type: ignore[no-any-return]
    return None


def _is_allowed(scheduler: Scheduler, job: Call) -> bool:
    if scheduler.claims or scheduler.total.pending or scheduler.reporter.listening:
        return False
    if scheduler.learner or job.charge or not scheduler.limits.cap_only:
        return False
    key = job.key_state
    return key is None or (key.paused_until == _NOT_PAUSED and len(key.holders) <= key.cap)
