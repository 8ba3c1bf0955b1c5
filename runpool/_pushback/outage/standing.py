"""What a circuit knows. `schedule` only reads it, and `circuit` changes it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..._admission.controls import Controls
from ..._admission.moves import Moves
from ..._admission.records import Scope, Submitter, Ticket
from ..._values.pushback import Breaker
from ..adaptive.tuning import Tuning
from ..holds import Holds
from .states import BANNED, CLOSED, GIVEN_UP, OPEN
from .waiting import Waiting


class Tools(NamedTuple):
    """What all the circuits of one limiter share."""

    moves: Moves
    controls: Controls
    holds: Holds
    breaker: Breaker  # for its numbers
    has_breaker: bool  # whether that is the user's
    random: Random


@dataclass(slots=True)
class Spell:
    """What is known of the present trouble. It is forgotten when the circuit closes."""

    began: float = math.inf
    row: set[object] = field(default_factory=set)  # the calls, or keys, that have failed in a row
    row_from: int = 0  # the number of the first of those calls
    opened_at: float = -math.inf
    was_refused: bool = False  # whether the latest failure was a refusal
    first_pause_ends: float = math.inf
    named_until: float = -math.inf  # the end of the latest wait that the server has named
    banned_until: float = -math.inf
    probed_at: float = -math.inf  # when the latest probe was sent, or else the breaker opened
    newest_failed_at: float = -math.inf  # when the newest call that has failed was sent


@dataclass(slots=True)
class Wait:
    """One wait for the server, from its first probe until it runs out."""

    began: float = math.inf
    probe: Ticket | None = None  # from when it is chosen until its call ends
    probes: int = 0
    has_restarted: bool = False  # for a key: see `Circuit._start_afresh`
    ran_out_at: float = math.inf
    lost: WeakKeyDictionary[Submitter, int] | None = None  # how many jobs of each map it has cost


class Standing:
    tuning: Tuning | None = None  # if the scope has an `Adaptive`
    first_failed = latest_failed = 0  # calls' numbers
    failed_at = served_at = -math.inf  # the latest of each

    # For a key
    parent: Standing | None = None  # the circuit of its limiter or map
    was_ever_served = False

    # For a parent: the keys that have probed with nothing at all served since they last failed
    silent_keys: WeakKeyDictionary[Standing, None] | None = None

    def __init__(self, scope: Scope, tools: Tools) -> None:
        self.scope, self.tools = scope, tools
        self.state, self.spell, self.wait = CLOSED, Spell(), Wait()
        self.waiting = Waiting()

    @property
    def is_open(self) -> bool:
        return self.state in OPEN

    @property
    def has_given_up(self) -> bool:
        return self.state in (GIVEN_UP, BANNED)

    @property
    def is_suspect(self) -> bool:
        """Whether it is a key that has failed while others were served, and never been served."""
        if self.parent is None or self.was_ever_served or self.spell.was_refused:
            return False
        return 0 < self.first_failed < self.parent.scope.served

    @property
    def limiter_does_the_probing(self) -> bool:
        """Then a key's probe only brings its job to the limiter, which decides when it goes."""
        return self.parent is not None and self.parent.is_open and not self.parent.has_given_up

    @property
    def probe(self) -> Ticket | None:
        return self.wait.probe

    @property
    def row_from(self) -> int:
        return self.spell.row_from
