"""The keys in use, and when one is forgotten."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial

from .alarm import Timers
from .records import KeyState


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
            if state.listener_state is not None:
                idle_at = max(idle_at, state.keep_until)
            if idle_at <= now:
                self._forget(state)
            elif idle_at < math.inf:
                state.expiry = self.expiry.at(idle_at, partial(self._forget, state))

    def _forget(self, state: KeyState) -> None:
        del self.states[state.key]
        if self._most > 8 * len(self.states) + 64:  # a dict never shrinks by itself
            self.states = dict(self.states)
            self._most = len(self.states)
