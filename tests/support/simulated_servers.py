"""Servers that push back, as arithmetic: each says how a call made at a given time would end.

`SCENARIOS` holds the cases that `Adaptive` is measured on. A seed draws each one's size, latency
and noise from a range, so that no constant can be fitted to one server.
"""

import heapq
import math
import random
from dataclasses import dataclass


@dataclass
class Refusal:
    retry_after: float | None = None


def lognormal(sigma):
    """Draws run times whose mean is 1."""
    return lambda rng: rng.lognormvariate(-sigma * sigma / 2, sigma)


class Server:
    """Takes every call, but for a random share of `errors` and for all during an `outage`.

    `size` is how many calls it can work on at once, and `latency` its mean run time when idle.
    Either may be a function of the time.
    """

    burst = 0

    def __init__(self, rng, size, latency, *, shape=None, errors=0, outage=(0, 0)):
        self.rng, self.errors, self.outage = rng, errors, outage
        self.size = size if callable(size) else lambda now: size
        self.latency = latency if callable(latency) else lambda now: latency
        self.shape = shape or lognormal(rng.uniform(0.05, 0.5))
        self.ends = []  # of the work it has accepted, which goes on even if the client has left

    def answer(self, now, tokens=1):
        """How long the call takes, and its `Refusal` if it gets one."""
        self.cost = tokens  # which only a bucket goes by
        if self.is_down(now) or self.rng.random() < self.errors:
            verdict = Refusal()
        else:
            while self.ends and self.ends[0] <= now:
                heapq.heappop(self.ends)
            verdict = self.admit(now, self.latency(now) * self.shape(self.rng))
        if isinstance(verdict, Refusal):
            return min(0.05, self.latency(now) / 10) * self.rng.uniform(0.8, 1.2), verdict
        heapq.heappush(self.ends, now + verdict)
        return verdict, None

    def admit(self, now, work):
        return work

    def is_down(self, now):
        return self.outage[0] <= now < self.outage[1]

    def best_rate(self, now):
        return 0 if self.is_down(now) else self.size(now) / self.latency(now)


class Queue(Server):
    """Workers behind a queue. Work is dearer by `thrash` for each `size` calls that are queued."""

    def __init__(self, *args, thrash=0, **options):
        super().__init__(*args, **options)
        self.thrash = thrash
        self.free_at = [(0, worker) for worker in range(self.size(0))]

    def admit(self, now, work):
        work *= 1 + self.thrash * max(0, len(self.ends) / self.size(now) - 1)
        while True:
            free_at, worker = self.free_at[0]
            start = max(now, free_at)
            if worker < self.size(start):
                heapq.heapreplace(self.free_at, (start + work, worker))
                return start + work - now
            heapq.heapreplace(self.free_at, (math.floor(start) + 1, worker))  # away for now


class Cap(Server):
    """Refuses whatever would be more than `size` at once."""

    def __init__(self, *args, retry_after=None, **options):
        super().__init__(*args, **options)
        self.retry_after = retry_after

    def admit(self, now, work):
        return work if len(self.ends) < self.size(now) else Refusal(self.retry_after)


class Quota(Server):
    """Its `size` is in calls a second. If it `tells` when to come back, it is in whole seconds."""

    def __init__(self, *args, tells=False, **options):
        super().__init__(*args, **options)
        self.tells = tells

    def refuse(self, wait):
        return Refusal(math.ceil(wait) if self.tells else None)

    def best_rate(self, now):
        return self.size(now)


class TokenBucket(Quota):
    def __init__(self, *args, burst, **options):
        super().__init__(*args, **options)
        self.burst = self.tokens = burst
        self.filled_at = 0

    def admit(self, now, work):
        self.tokens = min(self.burst, self.tokens + (now - self.filled_at) * self.size(now))
        self.filled_at = now
        if self.tokens < self.cost:
            return self.refuse((self.cost - self.tokens) / self.size(now))
        self.tokens -= self.cost
        return work


class FixedWindow(Quota):
    period, window, used = 60, 0, 0

    def admit(self, now, work):
        if now // self.period != self.window:
            self.window, self.used = now // self.period, 0
        if self.used >= self.size(now) * self.period:
            return self.refuse(self.period - now % self.period)
        self.used += 1
        return work


@dataclass
class Scenario:
    server: Server
    seconds: float
    timeout: float | None = None  # of each attempt
    most: int = 1000  # the most concurrency that the user allows
    clients: tuple = (0,)  # when each begins

    def best(self):
        """The most successes that the server allows in the whole run."""
        step = self.seconds / 3000
        rates = (self.server.best_rate((n + 0.5) * step) for n in range(3000))
        return sum(rates) * step + self.server.burst


def about(rng, middle, factor=2.5):
    return middle * factor ** rng.uniform(-1, 1)


def some(rng, middle):
    return max(2, round(about(rng, middle, 2)))


def steady(kind, size, latency=0.2, trips=600, clients=1, **options):
    """A server that never changes, for as long as `trips` calls in a row would take."""

    def make(rng):
        trip = about(rng, latency)
        server = kind(rng, some(rng, size), trip, **options)
        return Scenario(server, trips * trip, clients=tuple(50 * trip * n for n in range(clients)))

    return make


def bucket(latency, **options):
    def make(rng):
        rate, trip = some(rng, 10), about(rng, latency, 2)
        burst = rate * about(rng, 2, 2)
        return Scenario(TokenBucket(rng, rate, trip, burst=burst, **options), 900)

    return make


def window(latency, **options):
    def make(rng):
        return Scenario(FixedWindow(rng, some(rng, 10), about(rng, latency, 2), **options), 900)

    return make


def heavy_tailed(rng):
    trip, shape = about(rng, 2), lognormal(about(rng, 1, 1.25))
    return Scenario(Server(rng, 200, trip, shape=shape), 200 * trip, most=200)


def capacity_falls(rng, kind=Queue):
    size, trip = some(rng, 40), about(rng, 0.2)
    falls, returns = round(300 * trip), round(600 * trip)
    server = kind(rng, lambda now: size // 10 if falls <= now < returns else size, trip)
    return Scenario(server, 900 * trip)


def degrades(rng):
    trip = about(rng, 0.2)
    server = Queue(rng, some(rng, 40), trip, thrash=about(rng, 0.5, 2))
    return Scenario(server, 600 * trip, timeout=about(rng, 10, 2) * trip)


def few_errors(rng):
    return steady(Queue, 40, errors=about(rng, 0.02, 1.5))(rng)


def slows_down(rng, by=3):
    trip, factor = about(rng, 0.2), by ** rng.uniform(0.63, 1.37)
    server = Queue(rng, some(rng, 40), lambda now: trip * (factor if now >= 300 * trip else 1))
    return Scenario(server, 1200 * trip)


def outage(rng):
    server = Queue(rng, some(rng, 40), about(rng, 0.2, 2), outage=(60, 90))
    return Scenario(server, 150, timeout=about(rng, 5, 1.5))


def slow_quota(rng):
    return Scenario(TokenBucket(rng, about(rng, 0.3, 2), about(rng, 1), burst=3), 3600)


def no_burst(rng):
    return Scenario(TokenBucket(rng, some(rng, 20), about(rng, 0.2), burst=1), 600)


SCENARIOS = {
    "Queue, 4 workers": steady(Queue, 4, latency=0.1, trips=1200),
    "Queue, 40 workers": steady(Queue, 40),
    "Queue, 400 workers": steady(Queue, 400, latency=1, trips=200),
    "Refuses above 4": steady(Cap, 4, latency=0.1, trips=1200),
    "Refuses above 40": steady(Cap, 40),
    "Token bucket, fast replies": bucket(0.05),
    "Token bucket, 5 s replies": bucket(5),
    "Fixed window, fast replies": window(0.05),
    "No limit, heavy-tailed replies": heavy_tailed,
    "Capacity falls 10x and returns": capacity_falls,
    "Degrades when overloaded": degrades,
    "2% random 503s": few_errors,
    "Latency triples for good": slows_down,
    "30 s outage": outage,
    "Quota of 0.3 a second": slow_quota,
    "Bucket with a burst of 1": no_burst,
    "10% random 503s": steady(Queue, 40, errors=0.1),
    "Cap that sends Retry-After": steady(Cap, 40, retry_after=1),
    "Four clients, a cap": steady(Cap, 40, trips=900, clients=4),
    "Four clients, a queue, a long run": steady(Queue, 40, trips=4000, clients=4),
}


def draw_from(name, seed):
    return random.Random(f"{name} {seed}")


def scenario(name, seed):
    return SCENARIOS[name](draw_from(name, seed))


def documents(rng):
    """The run times of 100 documents of 50 chunks. A document's chunks take about as long."""
    sizes = [lognormal(about(rng, 0.7, 1.4))(rng) for _ in range(100)]
    return [size * lognormal(0.15)(rng) for size in sizes for _ in range(50)]


def short_then_long(rng):
    """The run times of 500 short prompts, and then of 500 essays."""
    noise, essay = lognormal(rng.uniform(0.1, 1)), about(rng, 8, 2)
    return [seconds * noise(rng) for seconds in [0.5] * 500 + [essay] * 500]
