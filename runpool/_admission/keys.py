"""What is known about each key, and when a key is forgotten."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

from .._base.line import Entry, Line
from .._values.rates import RateList
from .alarm import Timers
from .meters import Meters
from .ticket import Submitter, Ticket

if TYPE_CHECKING:
    from .feedback import Feedback
    from .order import Lane


class KeyState:
    """One key's limits, and who holds it and waits for it."""

    __slots__ = (
        "cap",
        "closed_from",
        "counted_as_limited",
        "expiry",
        "feedback",
        "holders",
        "key",
        "lanes",
        "latest_served",
        "meters",
        "next_lanes",
        "paused_until",
        "rate_limited",
        "rates",
        "stopped_lines",
        "succeeded",
        "tickets",
        "timer",
        "users",
    )

    def __init__(self, key: Hashable, rates: RateList, meters: Meters | None) -> None:
        self.key = key

        # `Limits`'s
        self.rates, self.meters = rates, meters  # no meters if the rates are applied elsewhere
        self.paused_until = -math.inf

        self.cap = math.inf  # `Controls`'s

        # The scheduler's
        self.holders: dict[Ticket, None] = {}  # GRANTED or RUNNING
        self.tickets: dict[Ticket, None] = {}  # all that have not ended
        self.succeeded = 0

        # The `Learner`'s
        self.feedback: Feedback | None = None
        self.latest_served = 0  # the highest `sent` of its successes

        # `Keys`'s
        self.users = 0  # tickets that have not ended
        self.expiry: Entry | None = None  # while it has none, but a pause or a rate to remember

        # `Order`'s
        self.lanes: dict[Submitter, Lane] = {}
        self.next_lanes: Line[Lane] | None = None  # made when first needed: most keys never wait
        self.closed_from: tuple[float, int] | None = None  # the place of the ticket that it refused
        self.timer: Entry | None = None  # while it is closed until a known time
        self.stopped_lines: dict[Submitter, None] = {}  # by a ticket of this key that is too heavy
        self.rate_limited = self.counted_as_limited = False

    def opens_at(self, ticket: Ticket, now: float) -> float:
        """When the key lets `ticket` through: `now` or earlier, later, or inf if time won't do."""
        if len(self.holders) >= self.cap:
            return math.inf
        opens = self.paused_until
        if self.feedback is not None:
            opens = max(opens, self.feedback.opens_at())
        if self.meters is None:
            return opens
        return max(self.meters.ask(ticket.cost, now, ticket.since), opens)

    def rate_holds_back(self, ticket: Ticket, now: float) -> bool:
        if self.meters is None or len(self.holders) >= self.cap:
            return False
        return self.meters.opens_at(ticket.cost, now) > now


class Keys:
    """The keys in use. One is forgotten as soon as a new `KeyState` would do as well."""

    def __init__(self, open_key: Callable[[Hashable], KeyState]) -> None:
        self.states: dict[Hashable, KeyState] = {}
        self.expiry = Timers()  # fired when the limiter is next used: not worth waking anyone for
        self._open_key = open_key
        self._most = 0

    def join(self, key: Hashable) -> KeyState:
        """If the key is new this may call the user's functions, before anything has changed."""
        state = self.states.get(key)
        if state is None:
            state = self.states[key] = self._open_key(key)
            self._most = max(self._most, len(self.states))
        elif state.expiry is not None:
            self.expiry.cancel(state.expiry)
            state.expiry = None
        state.users += 1
        return state

    def leave(self, state: KeyState, now: float) -> None:
        state.users -= 1
        if not state.users:
            idle_at = max(state.paused_until, state.meters.idle_at() if state.meters else now)
            if state.feedback is not None:
                idle_at = max(idle_at, state.feedback.idle_at())
            if idle_at <= now:
                self._forget(state)
            elif idle_at < math.inf:
                state.expiry = self.expiry.at(idle_at, partial(self._forget, state))

    def _forget(self, state: KeyState) -> None:
        del self.states[state.key]
        if self._most > 8 * len(self.states) + 64:  # a dict never shrinks by itself
            self.states = dict(self.states)
            self._most = len(self.states)
