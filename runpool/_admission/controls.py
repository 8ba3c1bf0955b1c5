"""Changing limits while jobs wait and run: pauses, caps, and the limits of keys.

Each change takes back the grants that it forbids and that have not begun, so it holds from the
moment that it is made. The methods that are not given the time end in a commit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import islice

from .._values.by_key import KeyRules
from .._values.pushback import Adaptive, first_limit
from . import deadlock
from .listener import Listener
from .moves import Moves
from .records import DEFAULT_CAP, Counted, KeyState, Scope, Submitter

# When a cap is lowered, the latest grants that have not begun are taken back. A few more are taken
# than need be and then granted again in order, so that a late ticket of high priority keeps its
# slot. To take back all of them would make every small change cost as much as a restart.
_EXTRA_RECALLS = 32


class Controls:
    def __init__(
        self, moves: Moves, commit: Callable[[], None], listen: Callable[[], Listener]
    ) -> None:
        self._moves, self._commit, self._listen = moves, commit, listen
        self._limits, self._order, self._clock = moves.limits, moves.order, moves.clock
        self._total, self._submitters = moves.total, moves.submitters
        self.followed_cap = moves.limits.cap  # what submitters were last told

    def attached(self, submitter: Submitter, now: float) -> None:
        if submitter.follows_limiter:
            self.follow_cap([submitter], now)
        elif submitter.adaptive is not None:
            self._listen().adapt(submitter, now)

    # Pauses

    def pause(self, seconds: float, key: Hashable = None) -> None:
        """Pause everything, or just one key."""
        self.begin_pause(seconds, key, self._clock.now())
        self._commit()

    def begin_pause(self, seconds: float, key: Hashable, now: float) -> None:
        key_state = None if key is None else self._moves.keys.join(key)
        self._limits.pause(seconds, key_state, now)
        if self._moves.unstarted and seconds:
            self._moves.recall(
                self._moves.unstarted if key_state is None else key_state.holders, now
            )
        if key_state is not None:
            self._moves.keys.leave(key_state, now)

    def resume(self, key: Hashable = None) -> None:
        now = self._clock.now()
        key_state = None if key is None else self._moves.keys.join(key)
        if not self._limits.answers_later:  # else its pauses are kept there
            self._limits.resume(key_state)
        if self._moves.listener is not None:
            self._moves.listener.resumed(key_state or self._total, now)
        if key_state is not None:
            self._order.reopen(key_state)
            self._moves.keys.leave(key_state, now)
        self._commit()

    def pause_submitter(self, submitter: Submitter, seconds: float) -> None:
        """Pause one queue. Of overlapping pauses, the one that ends last counts."""

        def time_is_up() -> None:
            submitter.pause_timer = None
            self.end_pause(submitter, self._clock.now())

        now, timer = self._clock.now(), submitter.pause_timer
        if not submitter.paused or (timer is not None and now + seconds > timer[0]):
            self.end_pause(submitter, self._clock.now())
            if seconds < math.inf:
                submitter.pause_timer = self._moves.timers.at(now + seconds, time_is_up)
        submitter.paused = submitter.halted = True
        granted = [each for each in self._moves.unstarted if each.submitter is submitter]
        self._moves.recall([*granted, *submitter.asking], now)
        self._commit()

    def resume_submitter(self, submitter: Submitter) -> None:
        self.end_pause(submitter, now := self._clock.now())
        if self._moves.listener is not None:
            self._moves.listener.resumed(submitter, now)
        self._commit()

    def end_pause(self, submitter: Submitter, now: float) -> None:
        if submitter.pause_timer is not None:
            self._moves.timers.cancel(submitter.pause_timer)
        submitter.paused, submitter.pause_timer = False, None
        self._update_halted(submitter, now)
        if submitter.audience is not None:
            submitter.audience.touch()

    def _update_halted(self, submitter: Submitter, now: float) -> None:
        submitter.halted = submitter.paused or submitter.opens_at > now
        self._order.offer(submitter)

    def close_until(self, scope: Scope, when: float, now: float) -> None:
        """For the listener: start nothing in the scope before `when`, in place of what it said."""
        is_sooner, scope.opens_at = when < scope.opens_at, when
        if isinstance(scope, KeyState):
            if is_sooner:
                self._order.reopen(scope)
        elif isinstance(scope, Submitter) and (when > now or scope.halted):
            if scope.open_timer is not None:
                self._moves.timers.cancel(scope.open_timer)
            if now < when < math.inf:
                scope.open_timer = self._moves.timers.at(
                    when, partial(self._update_halted, scope, when)
                )
            self._update_halted(scope, now)

    # Limits

    def change_limits(self, change: Callable[[float], None], *, afresh: bool = False) -> None:
        """Call `change` with the time, and bring the tickets into line with the new limits.

        `afresh` decides anew about every ticket that has not begun, as new rates need.
        """
        now = self._clock.now()
        if afresh:
            self._moves.recall(self._moves.unstarted, now)
            for audience in self._moves.reporter.listening:
                audience.touch()
        change(now)
        cap = self._limits.cap
        self._limits_changed(now)
        tightest = DEFAULT_CAP if cap == math.inf else cap  # which is what followers then have
        if afresh or self._moves.heaviest > tightest:
            self._withdraw_unfit(self._submitters, now)
        self._commit()

    def _limits_changed(self, now: float) -> None:
        cap, before = self._limits.cap, self.followed_cap
        if cap != before:
            self.follow_cap(self._submitters, now)
            self._recall_excess(self._total, cap, now)
        if cap < before:
            self._moves.notices.append((deadlock.review_holders, self._moves))

    def set_cap(self, scope: Counted, cap: float | Adaptive) -> None:
        """Set the cap of the whole limiter, which is `total`, or of one submitter."""
        if isinstance(scope, Submitter) and scope not in self._submitters:
            # It has no tickets, and may have been made in another thread: touch nothing else.
            scope.adaptive, scope.follows_limiter = (
                cap if isinstance(cap, Adaptive) else None,
                False,
            )
            scope.cap = first_limit(cap) if isinstance(cap, Adaptive) else cap
            return
        self._choose_cap(scope, cap, now := self._clock.now())
        submitters = [each for each in self._submitters if scope in (each, self._total)]
        if isinstance(cap, Adaptive):  # their `most` is new, even if their cap is not
            self.follow_cap(self._submitters, now)
        if self._moves.heaviest > 1:
            self._withdraw_unfit(submitters, now)
        self._commit()

    def set_key_rules(self, rules: KeyRules) -> None:
        """If one of the user's functions raises for a key in use, nothing is changed."""

        def change(now: float) -> None:
            self._limits.describe(self._limits.rates, rules)
            for key, (cap, rates) in found.items():
                key_state = self._moves.keys.join(key)
                self._limits.set_key_rates(key_state, rates, now)
                self._choose_cap(key_state, cap, now)
                self._moves.keys.leave(key_state, now)

        self._moves.keys.expiry.fire(self._clock.now())
        found = {key: rules.of(key) for key in list(self._moves.keys.states)}
        self.change_limits(change, afresh=True)

    def open_key(self, key: Hashable) -> KeyState:
        """For `Keys`, in the middle of a change."""
        key_state, cap = self._limits.open_key(key)
        if isinstance(cap, Adaptive):
            self._choose_cap(key_state, cap, self._clock.now())
        else:
            key_state.cap = cap
        return key_state

    def _choose_cap(self, scope: Scope, cap: float | Adaptive, now: float) -> None:
        before, scope.adaptive = scope.adaptive, cap if isinstance(cap, Adaptive) else None
        if scope.adaptive != before:
            self._listen().adapt(scope, now)
        if not isinstance(cap, Adaptive):
            self.move_cap(scope, cap, now)

    def move_cap(self, scope: Scope, cap: float, now: float) -> None:
        if not isinstance(scope, Submitter | KeyState):
            self._limits.set_cap(cap)
            self._limits_changed(now)
            return
        if cap < scope.cap and self._moves.loop.waits:
            self._moves.notices.append((deadlock.review_holders, self._moves))
        scope.cap = cap
        if isinstance(scope, KeyState):
            if len(scope.holders) > cap:
                self._moves.recall(scope.holders, now)
            self._order.reopen(scope)
        else:
            scope.follows_limiter = False
            self._apply_cap(scope, now)

    def set_ceiling(self, submitter: Submitter, ceiling: float | None) -> None:
        submitter.ceiling = ceiling
        if submitter in self._submitters:
            self.follow_cap([submitter], self._clock.now())
            self._commit()

    def follow_cap(self, submitters: Iterable[Submitter], now: float) -> None:
        self.followed_cap = cap = self._limits.cap
        for submitter in submitters:
            if submitter.follows_limiter:
                submitter.cap = submitter.cap_under(cap)
                self._apply_cap(submitter, now)

    def _apply_cap(self, submitter: Submitter, now: float) -> None:
        if submitter.used > submitter.cap:
            self._moves.recall(submitter.asking, now)
        self._recall_excess(submitter, submitter.cap, now)
        self._moves.let_back_in(submitter)
        self._order.offer(submitter)
        if submitter.audience is not None:
            submitter.audience.touch()
        submitter.on_changed(None)

    def _recall_excess(self, counts: Counted, cap: float, now: float) -> None:
        if counts.starting and counts.used > cap:
            latest = (
                t for t in reversed(self._moves.unstarted) if counts in (self._total, t.submitter)
            )
            self._moves.recall(islice(latest, int(counts.used - cap) + _EXTRA_RECALLS), now)

    def _withdraw_unfit(self, submitters: Iterable[Submitter], now: float) -> None:
        for submitter in submitters:
            for ticket in submitter.all_pending():
                if (error := self._limits.unfit(ticket)) is not None:
                    self._moves.remove(ticket, error, now)
