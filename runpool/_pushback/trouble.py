"""What `on_failure` and the circuits tell each other about a failure that is the server's."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .._admission.records import Scope, Submitter, Ticket

if TYPE_CHECKING:
    from .adaptive.tuning import Tuning

READ_AHEAD = 1000  # jobs that a map may have set aside, so a probe can get past that many bad ones


class Trouble(NamedTuple):
    """A failure that is the server's."""

    tunings: list[Tuning]  # those that it means overload to
    wait: float | None  # for a refusal: the seconds that it has named
    pauses: bool  # whether it speaks for the job's whole key, limiter or map, and not just the job
    ban: float  # for one that is not worth waiting out: seconds for which to fail jobs unsent


class Situation(NamedTuple):
    """How a job's circuits stand, once they have been told of its failure."""

    scope: Scope  # that of its own circuit
    was_open: bool  # whether any of them was, before this failure
    is_open: bool
    has_given_up: bool
    is_first_pause: bool


def source_of(ticket: Ticket) -> Submitter:
    """The map or queue that the job is part of, if any, even through another limiter."""
    return (ticket.outer or ticket).submitter
