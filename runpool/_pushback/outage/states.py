"""The states of a circuit. Users know it as a breaker, which is *open* in the last four."""

from __future__ import annotations

from enum import Enum, auto


class State(Enum):
    CLOSED = "No call has failed since the latest was served."
    FAILING = "Some have. Their jobs are set aside, but new jobs still go."
    DRAINING = "Too many have. Nothing starts for a moment, since a call in flight may be served."
    PROBING = "None was. Every job is held, and one at a time goes as a probe."
    GIVEN_UP = "The wait has run out. Jobs fail unsent, but for a probe now and then."
    BANNED = "The same, because the server has named a wait that is too long to sit out."


class Change(Enum):
    CALL_FAILS = auto()  # or a probe is needed, since an earlier one has
    ROW_IS_FULL = auto()  # the breaker's `failures` have come in a row
    GAP_PASSES = auto()
    WAIT_RUNS_OUT = auto()
    NEWS_IS_OLD = auto()  # nothing has been tried for so long that the server may well be back
    BAN = auto()
    RECOVERY = auto()  # a call is served, a ban ends, or the user calls `resume()`


CLOSED, FAILING, DRAINING = State.CLOSED, State.FAILING, State.DRAINING
PROBING, GIVEN_UP, BANNED = State.PROBING, State.GIVEN_UP, State.BANNED

OPEN = (DRAINING, PROBING, GIVEN_UP, BANNED)

# A change that is not listed for a state leaves it as it is.
TRANSITIONS: dict[Change, dict[State, State]] = {
    Change.CALL_FAILS: {CLOSED: FAILING},
    Change.ROW_IS_FULL: {FAILING: DRAINING},
    Change.GAP_PASSES: {DRAINING: PROBING},
    Change.WAIT_RUNS_OUT: {DRAINING: GIVEN_UP, PROBING: GIVEN_UP},
    Change.NEWS_IS_OLD: {GIVEN_UP: PROBING},
    Change.BAN: dict.fromkeys(OPEN, BANNED),
    Change.RECOVERY: dict.fromkeys(State, CLOSED),
}


def after(change: Change, state: State) -> State:
    return TRANSITIONS[change].get(state, state)
