"""When a circuit's next probe is due, and when it gives up. Nothing here changes anything.

Say that a key has three jobs waiting, which failed at 0 s, with the default `Breaker`. Its first
probe goes at 1 s, and its three shares last until 91 s. That is its `earliest_end` while other keys
are served. If nothing is, and they have four jobs waiting too, all seven shares count: 211 s. It
gives up then, once it has asked enough. If it has not, it goes on, but by one `give_up` at most.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import chain

from ..._admission.records import KeyState, Ticket
from ..failures import failures_of
from . import stake, timing
from .standing import Standing
from .timing import BAN_GAP, FIRST_GAP, HUNG, QUOTA_WAIT


def probe_due(circuit: Standing, now: float) -> float:
    spell, wait, breaker = circuit.spell, circuit.wait, circuit.tools.breaker
    if wait.probe is not None:  # it is left to run, but is not waited for for ever
        return max(spell.probed_at, spell.named_until) + HUNG
    if now < spell.banned_until:
        return spell.probed_at + BAN_GAP
    latest, earliest = spell.probed_at, spell.named_until
    if circuit.is_open or circuit.limiter_does_the_probing:
        gap = timing.gap_while_open(latest - spell.began)
    else:
        latest = latest if wait.probes else circuit.failed_at
        gap = timing.gap_while_closed(wait.probes, breaker)
        earliest = max(earliest, min(failures_of(each).backoff_ends for each in circuit.waiting))
    if circuit.has_given_up:  # any jobs that it holds are owed a probe soon
        return max(latest + (FIRST_GAP if circuit.waiting else max(gap, FIRST_GAP)), earliest)
    last_round = min(len(circuit.waiting), breaker.failures)
    return max(timing.next_probe_at(latest, gap, earliest_end(circuit, now), last_round), earliest)


def earliest_end(circuit: Standing, now: float, if_it_begins: float = math.inf) -> float:
    """While nothing at all is served, a key waits for as long as its limiter would, since the fault
    may not be its own. A key that is a suspect has failed when that was not so."""
    began, parent = min(circuit.wait.began, if_it_begins), circuit.parent
    ends = began + _length_of_wait(circuit, circuit, now)
    if parent is None or circuit not in (parent.silent_keys or ()) or circuit.is_suspect:
        return ends
    return max(ends, max(began, parent.served_at) + _length_of_wait(circuit, parent, now))


def gives_up_at(circuit: Standing, now: float) -> float:
    wait, give_up = circuit.wait, circuit.tools.breaker.give_up
    if circuit.has_given_up:  # the jobs that it holds are owed one probe
        if not wait.probes:
            return math.inf
        return circuit.spell.probed_at + (HUNG if wait.probe else 0)
    if not give_up or wait.ran_out_at < math.inf:  # a key that is a suspect has one wait in all
        return now
    ends = earliest_end(circuit, now)
    # Probes that all hang will never have asked enough, so there is a hard stop.
    return ends if _has_asked_enough(circuit, ends, now) else ends + give_up


def _has_asked_enough(circuit: Standing, ends: float, now: float) -> bool:
    """Nobody is given up unasked. So a wait goes on past its end until all of these hold."""
    spell, served_at = circuit.spell, (circuit.parent or circuit).served_at
    # No probe is on its way. An `Adaptive` learns from any call in flight.
    is_asking = circuit.probe is not None or (circuit.tuning is not None and circuit.scope.load > 0)
    # One from the second half of the wait has failed, however slow they are.
    has_late_failure = spell.newest_failed_at >= (circuit.wait.began + ends) / 2
    # If something has been served since the latest, then that was sent once the wait was over.
    is_up_to_date = served_at <= spell.probed_at or spell.probed_at >= ends
    return not is_asking and has_late_failure and is_up_to_date and probe_due(circuit, now) > ends


def _length_of_wait(circuit: Standing, whose: Standing, now: float) -> float:
    """By the shares of the jobs in `whose` scope, which is the circuit's own or its parent's."""
    breaker, submitters = circuit.tools.breaker, circuit.tools.moves.submitters
    loans = circuit.tools.moves.loans
    tickets = stake.waiting_in(whose.scope, submitters, partial(_is_trying, whose), now)
    tickets = chain(tickets, stake.between_requests(whose.scope, loans.values()))
    shares: float = stake.shares_of(tickets, _is_suspect_key, breaker.failures)
    if circuit.is_open and circuit.waiting and not circuit.is_suspect:
        shares += stake.kept_back_by(next(iter(circuit.waiting)))  # those would be rejected too
    for_quota = QUOTA_WAIT if circuit.spell.was_refused else 0
    at_least = max(for_quota, circuit.tuning.patience if circuit.tuning else 0)
    return timing.length_of_wait(shares, breaker, at_least)


def _is_trying(circuit: Standing, running: Ticket) -> bool:
    """Whether a running job is a probe or a retry. If it has a request, that stands for it."""
    of_key = running.key_state and running.key_state.listener_state
    if running is circuit.probe or (isinstance(of_key, Standing) and running is of_key.probe):
        return True
    return running.failures is not None and running not in circuit.tools.moves.loans


def _is_suspect_key(key: KeyState) -> bool:
    return isinstance(key.listener_state, Standing) and key.listener_state.is_suspect
