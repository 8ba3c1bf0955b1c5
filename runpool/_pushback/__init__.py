"""What runpool does when a server pushes back: retries, pauses, the outage rule and `Adaptive`.

The floors above use only the names here. `on_failure` is the one door for a failed attempt, and the
place to start reading. Starts and successes come in through `Pushback`, the scheduler's listener.
"""

from .failures import Failures, carry_on, failures_of, is_suspect, start_as_suspect
from .listening import new_pushback, pushback_of
from .trouble import READ_AHEAD
from .verdict import Failure, Verdict, is_final, on_failure, pause_for

__all__ = [
    "READ_AHEAD",
    "Failure",
    "Failures",
    "Verdict",
    "carry_on",
    "failures_of",
    "is_final",
    "is_suspect",
    "new_pushback",
    "on_failure",
    "pause_for",
    "pushback_of",
    "start_as_suspect",
]
