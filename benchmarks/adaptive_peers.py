"""Other ways to choose a limit, each enforced by a plain `runpool.Limiter`.

Netflix's two are small versions of `AIMDLimit` and `Gradient2Limit` in concurrency-limits, with its
defaults. botocore's is its own rate limiter, on the loop's clock.
"""

import anyio
from botocore.retries import adaptive, bucket, throttling

import runpool

NETFLIX_FIRST = NETFLIX_LEAST = 20
NETFLIX_MOST = 200


class Netflix:
    """Moves the limit after every call."""

    def __init__(self):
        self.estimate, self.in_flight = NETFLIX_FIRST, 0
        self.limiter = runpool.Limiter(NETFLIX_FIRST)

    async def call(self, send):
        self.in_flight += 1
        in_flight, began = self.in_flight, anyio.current_time()
        try:
            await send()
        except Exception:
            self.learn(anyio.current_time() - began, in_flight, dropped=True)
            raise
        else:
            self.learn(anyio.current_time() - began, in_flight, dropped=False)
        finally:
            self.in_flight -= 1

    def learn(self, took, in_flight, dropped):
        self.estimate = min(max(self.update(took, in_flight, dropped), NETFLIX_LEAST), NETFLIX_MOST)
        if int(self.estimate) != self.limiter.concurrency:
            self.limiter.concurrency = int(self.estimate)


class AIMD(Netflix):
    BACKOFF, TIMEOUT = 0.9, 5

    def update(self, took, in_flight, dropped):
        if dropped or took > self.TIMEOUT:
            return int(self.estimate * self.BACKOFF)
        return self.estimate + 1 if in_flight * 2 >= self.estimate else self.estimate


class Gradient2(Netflix):
    WARM_UP, WINDOW, TOLERANCE, QUEUE, SMOOTHING = 10, 600, 1.5, 4, 0.2
    samples = usual = 0

    def update(self, took, in_flight, dropped):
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
    """It limits only the rate, so it is given the most concurrency that Netflix's have."""

    def __init__(self):
        self.limiter, self.turn = runpool.Limiter(NETFLIX_MOST), anyio.Lock(fast_acquire=True)
        self.tokens = bucket.TokenBucket(max_rate=1, clock=self)
        self.inner = adaptive.ClientRateLimiter(
            rate_adjustor=throttling.CubicCalculator(0, self.current_time()),
            rate_clocker=adaptive.RateClocker(self),
            token_bucket=self.tokens,
            throttling_detector=self,
            clock=self,
        )

    def current_time(self):
        return anyio.current_time()

    def is_throttling_error(self, refused):
        return refused

    async def call(self, send):
        if self.inner._enabled:
            async with self.turn:  # botocore's own wait would block the thread
                self.tokens._refill()
                while (wait := self.tokens._sleep_amount(1)) > 1e-9:
                    await anyio.sleep(wait)
                    self.tokens._refill()
                self.tokens._current_capacity -= 1
        try:
            await send()
        except Exception as error:
            self.inner.on_receiving_response(refused=not isinstance(error, TimeoutError))
            raise
        self.inner.on_receiving_response(refused=False)
