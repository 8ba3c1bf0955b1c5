"""Other ways to choose a limit, and a bare client that obeys them.

Netflix's two are small versions of `AIMDLimit` and `Gradient2Limit` in concurrency-limits, with its
defaults. botocore's is its own rate limiter, on the simulated clock.

The client has no event loop, since some of these draw millions of refusals. It behaves as a map
does: a failed attempt frees its place and backs off, a named time pauses everyone, a retry goes
before new items, and none is read while four times the limit are backing off.
"""

import collections
import heapq
import itertools
import math

from botocore.retries import adaptive, bucket, throttling
from simulated_clients import Trial

NETFLIX_LEAST, NETFLIX_MOST = 20, 200  # the first is also where they start


class Fixed:
    limit = 32

    def next_start(self, now):
        return now

    def started(self):
        pass

    def ended(self, now, took, in_flight, error):
        pass


class Netflix(Fixed):
    """Moves the limit after every call."""

    limit = estimate = NETFLIX_LEAST

    def ended(self, now, took, in_flight, error):
        self.estimate = min(max(self.update(took, in_flight, error), NETFLIX_LEAST), NETFLIX_MOST)
        self.limit = int(self.estimate)


class AIMD(Netflix):
    BACKOFF, TIMEOUT = 0.9, 5

    def update(self, took, in_flight, error):
        if error or took > self.TIMEOUT:
            return int(self.estimate * self.BACKOFF)
        return self.estimate + 1 if in_flight * 2 >= self.estimate else self.estimate


class Gradient2(Netflix):
    WARM_UP, WINDOW, TOLERANCE, QUEUE, SMOOTHING = 10, 600, 1.5, 4, 0.2
    samples = usual = 0

    def update(self, took, in_flight, error):
        self.samples += 1
        weight = 1 / self.samples if self.samples <= self.WARM_UP else 2 / (self.WINDOW + 1)
        self.usual += (took - self.usual) * weight
        ratio = self.usual / took
        if ratio > 2:  # the server has recovered, so forget its slow spell sooner
            self.usual *= 0.95
        if in_flight < self.estimate / 2:
            return self.estimate
        wanted = self.estimate * min(max(self.TOLERANCE * ratio, 0.5), 1) + self.QUEUE
        return self.estimate + (wanted - self.estimate) * self.SMOOTHING


class Botocore:
    """It limits only the rate, so it is given the most concurrency that Netflix's have.

    This object is also its clock, and what tells it that an error is throttling. Its own wait for
    a token would block the thread, so the bucket is read directly.
    """

    limit, now = NETFLIX_MOST, 0

    def __init__(self):
        self.tokens = bucket.TokenBucket(max_rate=1, clock=self)
        self.inner = adaptive.ClientRateLimiter(
            rate_adjustor=throttling.CubicCalculator(starting_max_rate=0, start_time=0),
            rate_clocker=adaptive.RateClocker(self),
            token_bucket=self.tokens,
            throttling_detector=self,
            clock=self,
        )

    def current_time(self):
        return self.now

    def is_throttling_error(self, error):
        return error is not None and not isinstance(error, TimeoutError)

    def next_start(self, now):
        self.now = now
        if not self.inner._enabled:
            return now
        self.tokens._refill()
        return now + self.tokens._sleep_amount(1)

    def started(self):
        if self.inner._enabled:
            self.tokens._current_capacity -= 1

    def ended(self, now, took, in_flight, error):
        self.now = now
        self.inner.on_receiving_response(error=error)


class Client:
    def __init__(self, number, peer, trial, at):
        self.number, self.peer, self.trial, self.at = number, peer, trial, at
        self.in_flight = self.backing_off = self.paused_until = 0
        self.due = collections.deque()  # the attempts so far of each retry that may start
        self.wakes_at = math.inf

    def wake(self, now):
        if now >= self.wakes_at:
            self.wakes_at = math.inf
        peer = self.peer
        while self.in_flight < peer.limit and (self.due or self.backing_off < 4 * peer.limit):
            when = max(self.paused_until, peer.next_start(now))
            if when > now + 1e-9:
                if when < self.wakes_at:
                    self.wakes_at = when
                    self.at(when, self.wake)
                return
            attempt = 1 + (self.due.popleft() if self.due else 0)
            self.in_flight += 1
            peer.started()
            took, error = self.trial.attempt(self.number, now)
            self.at(now + took, self.end, attempt, took, self.in_flight, error)

    def end(self, now, attempt, took, in_flight, error):
        self.in_flight -= 1
        self.peer.ended(now, took, in_flight, error)
        if error:
            pause = getattr(error, "seconds", 0)
            self.paused_until = max(self.paused_until, now + pause)
            self.backing_off += 1
            self.at(now + (pause or self.trial.backoff(attempt, error)), self.retry, attempt)
        self.wake(now)

    def retry(self, now, attempt):
        self.backing_off -= 1
        self.due.append(attempt)
        self.wake(now)


def play_peer(scenario, kind):
    trial, events, order = Trial(scenario), [], itertools.count()

    def at(when, action, *args):
        heapq.heappush(events, (when, next(order), action, args))

    for number, begins in enumerate(scenario.clients):
        at(begins, Client(number, kind(), trial, at).wake)
    while events and events[0][0] < scenario.seconds:
        now, _, action, args = heapq.heappop(events)
        action(now, *args)
    return trial.score()
