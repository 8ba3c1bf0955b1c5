"""Lets a thread call a limiter's scheduler itself, while the loop's thread is not using it.

To have the loop's thread take a step, and wait for it, costs ten times what the step does. But the
scheduler cannot simply be locked. A step may wake a task or call a subscriber, which only the
loop's thread may do. And a signal's handler may raise between any two lines of the main thread,
which would leave a step half taken.

So the rule is this. Whatever the loop does with a limiter, it does under a `Scheduler.claim`: for
a waiter, a map, or one step. While there is no claim and no subscriber, a step can concern nobody
but its own job, and any thread but the main one may *visit* and take it. Otherwise the loop takes
the very same step.

The lock covers a visit and the start of a claim, and no user's code runs under it.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from threading import RLock, get_ident
from time import sleep
from typing import TypeVar

from .._admission.scheduler import Scheduler
from .._base.loops import NO_LOOP
from ._loop import LoopThread, this_process

R = TypeVar("R")

_MOMENT = 50e-6  # seconds, in which a visit that was interrupted can end


def _is_stack_nearly_full() -> bool:
    """A `RecursionError` would leave a step half taken, as a signal would."""
    try:
        sys._getframe(sys.getrecursionlimit() - 100)
    except ValueError:
        return False
    return True


class Visits:
    def __init__(self, scheduler: Scheduler) -> None:
        self.lock = RLock()  # a visitor's step makes a claim of its own
        self.is_on = False  # whether the lock is held for a visit
        self._scheduler, self._process = scheduler, this_process()
        self._posted: deque[Callable[[], object]] = deque()  # steps that no visit may overtake

    @property
    def loop(self) -> LoopThread:
        return self._process.loop

    def take(self, step: Callable[..., object], *args: object) -> bool:
        """Take a step in this thread. Return False, having done nothing, if the loop must."""
        scheduler, process, thread = self._scheduler, self._process, get_ident()
        if (
            thread in process.never_visit
            or thread in process.visitors  # the collector has run a finalizer during a step
            or self._posted
            or process is not this_process()
            or _is_stack_nearly_full()
        ):
            return False
        # To wait in line for the lock would make it pass from one sleeping thread to the next,
        # each of which must then be woken: eight busy threads would take four times as long.
        process.visitors.add(thread)
        while not self.lock.acquire(blocking=False):
            sleep(_MOMENT)
        try:
            if (
                scheduler.claims
                or scheduler.reporter.listening
                or scheduler.loop is NO_LOOP
                or scheduler.limits.answers_later  # Redis's tasks use it without a claim
            ):
                return False
            self.is_on = True
            step(*args)
        finally:
            self.is_on = False
            self.lock.release()
            process.visitors.discard(thread)
        if scheduler.notices:  # such as a warning to log
            self.leave_to_loop(scheduler.look_again)
        return True

    def post(self, step: Callable[[], object]) -> None:
        """Take a step now if this thread may, and else have the loop take it soon."""
        if self._scheduler.loop.is_current():
            self.claimed(step)
        elif not self.take(step):
            self.leave_to_loop(step)

    def call(self, step: Callable[[], object]) -> None:
        """The same, but wait for it."""
        if not self.take(step):
            self.on_loop(step)

    def leave_to_loop(self, step: Callable[[], object]) -> None:
        if self._process is this_process():  # else it is a forked child, and the loop is gone
            self._posted.append(step)
            self.loop.post(self._take_posted)

    def on_loop(self, step: Callable[[], R]) -> R:
        return self.loop.call(lambda: self.claimed(step))

    def catch_up(self) -> None:
        """Wait until the loop has taken the steps that were left to it."""
        if self._posted:
            self.loop.catch_up()

    # On the loop

    def claimed(self, step: Callable[..., R], *args: object) -> R:
        self._scheduler.claim()
        try:
            return step(*args)
        finally:
            self._scheduler.unclaim()

    def _take_posted(self) -> None:
        while self._posted:
            try:
                self.claimed(self._posted[0])
            finally:
                self._posted.popleft()
