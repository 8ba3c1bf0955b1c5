"""The event loops that the suite runs on, each with a real clock or one that jumps."""

import asyncio
import heapq
import itertools
import os
import sys

import anyio
import trio
import trio.testing

BACKENDS = ["trio", "asyncio"]
if sys.platform != "win32":
    import uvloop

    BACKENDS.append("uvloop")
if sys.version_info >= (3, 12):
    BACKENDS.append("eager")

NO_TRIO = bool(os.environ.get("NO_TRIO"))  # under Wine, trio can be imported but cannot run
OTHER_LOOP = "asyncio" if NO_TRIO else "trio"  # for a test of two loops, best of two kinds


class Timer:
    def __init__(self, callback, args, context):
        self.call = callback, args, context

    def cancel(self):
        self.call = None


class Jumping:
    """Makes an asyncio loop's clock start at 0 and jump to the next timer whenever it is idle."""

    def __init__(self):
        self.now, self.timers, self.order = 0.0, [], itertools.count()
        self.busy = self.watching = False
        self.idle_waiters = []
        super().__init__()

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        self.busy = True
        handle = super().call_soon(callback, *args, context=context)
        self.watch()
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = Timer(callback, args, context)
        if when < float("inf"):
            heapq.heappush(self.timers, (when, next(self.order), timer))
            self.watch()
        return timer

    def watch(self):
        if not self.watching:
            self.watching = True
            super().call_soon(self.look)

    def look(self):
        self.watching = False
        while self.timers and self.timers[0][2].call is None:
            heapq.heappop(self.timers)
        busy, self.busy = self.busy, False
        if not busy:
            if self.idle_waiters:
                if not (waiter := self.idle_waiters.pop(0)).done():
                    waiter.set_result(None)
            elif self.timers:
                self.now = max(self.now, self.timers[0][0])
            else:
                return
        while self.timers and self.timers[0][0] <= self.now:
            self.call_soon(self.fire, heapq.heappop(self.timers)[2])
        self.watch()

    def fire(self, timer):
        if timer.call is not None:
            callback, args, context = timer.call
            context.run(callback, *args) if context else callback(*args)


def new_loop(backend, jumping):
    kind = uvloop.Loop if backend == "uvloop" else asyncio.SelectorEventLoop
    if jumping:
        loop = type("JumpingLoop", (Jumping, kind), {})()
    else:
        loop = uvloop.new_event_loop() if backend == "uvloop" else asyncio.new_event_loop()
    if backend == "eager":
        loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def run(backend, main, *args, jumping=True):
    if backend == "trio":
        clock = trio.testing.MockClock(autojump_threshold=0) if jumping else None
        return trio.run(main, *args, clock=clock)

    async def guarded():
        if not jumping:
            return await main(*args)
        async with asyncio.timeout(1e9):  # a hang fails at once
            return await main(*args)

    unhandled = []
    with asyncio.Runner(loop_factory=lambda: new_loop(backend, jumping)) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        result = runner.run(guarded())
    assert not unhandled
    return result


def on_trio():
    return trio.lowlevel.in_trio_run()


def now():
    return round(anyio.current_time(), 6)


def stall(seconds):
    """Move a jumping clock on, as blocking code would."""
    if on_trio():
        trio.lowlevel.current_clock().jump(seconds)
    else:
        asyncio.get_running_loop().now += seconds


async def settle():
    """Wait until every other task is blocked, without moving a jumping clock."""
    if on_trio():
        await trio.testing.wait_all_tasks_blocked()
    else:
        loop = asyncio.get_running_loop()
        loop.idle_waiters.append(future := loop.create_future())
        loop.watch()
        await future


def task_count():
    return (
        trio.lowlevel.current_statistics().tasks_living if on_trio() else len(asyncio.all_tasks())
    )
