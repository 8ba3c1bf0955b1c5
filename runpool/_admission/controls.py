"""Changing limits while jobs wait and run: pauses, caps, and the limits of keys.

Each change takes back the grants that it forbids and that have not begun, so it holds from the
moment that it is made. The methods that are not given the time end in a commit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import TYPE_CHECKING

from .._feedback.tuner import Tuner
from .._values.by_key import KeyRules
from .._values.pushback import Adaptive
from . import deadlock
from .keys import KeyState
from .order import pending
from .ticket import DEFAULT_CAP, Counts, Submitter

if TYPE_CHECKING:
    from .scheduler import Moves, Scheduler

# When a cap is lowered, the latest grants that have not begun are taken back. A few more are taken
# than need be and then granted again in order, so that a late ticket of high priority keeps its
# slot. To take back all of them would make every small change cost as much as a restart.
_EXTRA_RECALLS = 32


class Controls:
    def __init__(self, scheduler: Scheduler, moves: Moves) -> None:
        self._scheduler, self._moves = scheduler, moves
        self._limits, self._order, self._clock = scheduler.limits, scheduler.order, scheduler.clock
        self._total, self._submitters = scheduler.total, scheduler.submitters
        self.followed_cap = scheduler.limits.cap  # what submitters were last told

    def attached(self, submitter: Submitter, now: float) -> None:
        if submitter.follows_limiter:
            self.follow_cap([submitter], now)
        elif isinstance(submitter.first_cap, Adaptive):
            self._choose_cap(submitter, submitter.first_cap, now)

    # Pauses

    def pause(self, seconds: float, key: Hashable = None) -> None:
        """Pause everything, or just one key."""
        self.begin_pause(seconds, key, self._clock.now())
        self._scheduler.look_again()

    def begin_pause(self, seconds: float, key: Hashable, now: float) -> None:
        key_state = None if key is None else self._scheduler.keys.join(key)
        self._limits.pause(seconds, key_state, now)
        if self._scheduler.unstarted and seconds:
            self._moves.recall(
                self._scheduler.unstarted if key_state is None else key_state.holders, now
            )
        if key_state is not None:
            self._scheduler.keys.leave(key_state, now)

    def resume(self, key: Hashable = None) -> None:
        now = self._clock.now()
        key_state = None if key is None else self._scheduler.keys.join(key)
        self._limits.resume(key_state)
        if key_state is not None:
            self._order.reopen(key_state)
            self._scheduler.keys.leave(key_state, now)
        self._scheduler.look_again()

    def pause_submitter(self, submitter: Submitter, seconds: float) -> None:
        """Pause one queue. Of overlapping pauses, the one that ends last counts."""

        def time_is_up() -> None:
            submitter.pause_timer = None
            self.end_pause(submitter, self._clock.now())

        now, timer = self._clock.now(), submitter.pause_timer
        if not submitter.paused or (timer is not None and now + seconds > timer[0]):
            self.end_pause(submitter, self._clock.now())
            if seconds < math.inf:
                submitter.pause_timer = self._scheduler.timers.at(now + seconds, time_is_up)
        submitter.paused = submitter.halted = True
        granted = [each for each in self._scheduler.unstarted if each.submitter is submitter]
        self._moves.recall([*granted, *submitter.asking], now)
        self._scheduler.look_again()

    def resume_submitter(self, submitter: Submitter) -> None:
        self.end_pause(submitter, self._clock.now())
        self._scheduler.look_again()

    def end_pause(self, submitter: Submitter, now: float) -> None:
        if submitter.pause_timer is not None:
            self._scheduler.timers.cancel(submitter.pause_timer)
        submitter.paused, submitter.pause_timer = False, None
        self.update_halted(submitter, now)
        if submitter.audience is not None:
            submitter.audience.touch()

    def update_halted(self, submitter: Submitter, now: float) -> None:
        feedback = submitter.feedback
        submitter.halted = submitter.paused or (feedback is not None and feedback.opens_at() > now)
        self._order.offer(submitter)

    # Limits

    def change_limits(self, change: Callable[[float], None], *, afresh: bool = False) -> None:
        """Call `change` with the time, and bring the tickets into line with the new limits.

        `afresh` decides anew about every ticket that has not begun, as new rates need.
        """
        now = self._clock.now()
        if afresh:
            self._moves.recall(self._scheduler.unstarted, now)
            for audience in self._scheduler.reporter.listening:
                audience.touch()
        change(now)
        cap = self._limits.cap
        self._limits_changed(now)
        tightest = DEFAULT_CAP if cap == math.inf else cap  # which is what followers then have
        if afresh or self._scheduler.heaviest > tightest:
            self._withdraw_unfit(self._submitters, now)
        self._scheduler.look_again()

    def _limits_changed(self, now: float) -> None:
        cap, before = self._limits.cap, self.followed_cap
        if cap != before:
            self.follow_cap(self._submitters, now)
            self._recall_excess(self._total, cap, now)
        if cap < before:
            self._moves.notify((deadlock.review_holders, self._scheduler))

    def set_cap(self, scope: Counts, cap: float | Adaptive) -> None:
        """Set the cap of the whole limiter, which is `total`, or of one submitter."""
        if isinstance(scope, Submitter) and scope not in self._submitters:
            # It has no tickets, and may have been made in another thread: touch nothing else.
            scope.first_cap, scope.follows_limiter = cap, False
            scope.cap = Tuner(cap.min, cap.max).limit if isinstance(cap, Adaptive) else cap
            return
        self._choose_cap(scope, cap, now := self._clock.now())
        submitters = [each for each in self._submitters if scope in (each, self._total)]
        if isinstance(cap, Adaptive):  # their `most` is new, even if their cap is not
            self.follow_cap(self._submitters, now)
        if self._scheduler.heaviest > 1:
            self._withdraw_unfit(submitters, now)
        self._scheduler.look_again()

    def set_key_rules(self, rules: KeyRules) -> None:
        """If one of the user's functions raises for a key in use, nothing is changed."""

        def change(now: float) -> None:
            self._limits.describe(self._limits.rates, rules)
            for key, (cap, rates) in found.items():
                key_state = self._scheduler.keys.join(key)
                self._limits.set_key_rates(key_state, rates, now)
                self._choose_cap(key_state, cap, now)
                self._scheduler.keys.leave(key_state, now)

        self._scheduler.keys.expiry.fire(self._clock.now())
        found = {key: rules.of(key) for key in list(self._scheduler.keys.states)}
        self.change_limits(change, afresh=True)

    def open_key(self, key: Hashable) -> KeyState:
        """For `Keys`, in the middle of a change."""
        key_state, cap = self._limits.open_key(key)
        if isinstance(cap, Adaptive):
            self._choose_cap(key_state, cap, self._clock.now())
        else:
            key_state.cap = cap
        return key_state

    def _choose_cap(self, scope: Counts | KeyState, cap: float | Adaptive, now: float) -> None:
        if isinstance(cap, Adaptive):
            self._scheduler.start_learning().feedback_of(scope).adapt(cap)
        elif scope.feedback is not None:
            scope.feedback.adapt(None)
        if (feedback := scope.feedback) is not None and feedback.tuner is not None:
            cap = feedback.tuner.limit
        self.move_cap(scope, cap, now)  # type: ignore[arg-type]
        if feedback is not None:
            self._scheduler.start_learning().heed(feedback, now)

    def move_cap(self, scope: Counts | KeyState, cap: float, now: float) -> None:
        if scope is self._total:
            self._limits.set_cap(cap, None if scope.feedback is None else scope.feedback.adaptive)
            self._limits_changed(now)
            return
        assert isinstance(scope, Submitter | KeyState)
        if cap < scope.cap and self._scheduler.loop.waits:
            self._moves.notify((deadlock.review_holders, self._scheduler))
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
            self._scheduler.look_again()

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
        self._order.offer(submitter)
        if submitter.audience is not None:
            submitter.audience.touch()
        submitter.on_changed(None)

    def _recall_excess(self, counts: Counts, cap: float, now: float) -> None:
        if counts.starting and counts.used > cap:
            latest = (
                t
                for t in reversed(self._scheduler.unstarted)
                if counts in (self._total, t.submitter)
            )
            self._moves.recall(islice(latest, int(counts.used - cap) + _EXTRA_RECALLS), now)

    def _withdraw_unfit(self, submitters: Iterable[Submitter], now: float) -> None:
        for submitter in submitters:
            for ticket in pending(submitter):
                if (error := self._limits.unfit(ticket)) is not None:
                    self._moves.withdraw(ticket, error, now)
