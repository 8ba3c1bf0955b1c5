"""Call an API that has a request quota and a token quota, and answers 429 beyond them."""

import threading
import time

import anyio
import httpx
from loopback import serve

from runpool import Limiter, Rate, Retry, RetryAfter, map_concurrent

REQUESTS, TOKENS, PERIOD = 10, 400, 0.25


class Quota:
    """The server's side: a sliding window over the requests that it has accepted."""

    def __init__(self):
        self.lock, self.accepted, self.refused = threading.Lock(), [], 0

    def __call__(self, path):
        tokens = int(path.removeprefix("/"))
        with self.lock:
            now = time.monotonic()
            self.accepted = [each for each in self.accepted if each[0] > now - PERIOD]
            if len(self.accepted) >= REQUESTS or sum(n for _, n in self.accepted) + tokens > TOKENS:
                self.refused += 1
                return 429, "slow down", {"Retry-After": PERIOD}
            self.accepted.append((now, tokens))
        return 200, f"{tokens} tokens", {}


async def call_api(url, generosity):
    # With from_finish, the server sees the limits kept however long a request takes to arrive.
    limit = Limiter(
        8,
        rate=[
            Rate(REQUESTS * generosity, per=PERIOD, from_finish=True),
            Rate(TOKENS * generosity, per=PERIOD, from_finish=True, unit="tokens"),
        ],
    )
    async with httpx.AsyncClient(base_url=url, trust_env=False) as client:

        async def complete(tokens):
            response = await client.get(f"/{tokens}")
            if response.status_code == 429:
                raise RetryAfter.from_headers(response.headers)
            return response.raise_for_status().text

        return await map_concurrent(
            complete,
            [10] * 25 + [90] * 15,
            limiter=limit,
            cost=lambda tokens: {"tokens": tokens},
            retry=Retry(20, on=httpx.TransportError),
        )


if __name__ == "__main__":
    for name, generosity in [("matching limits", 1), ("limits too high", 5)]:
        with serve(quota := Quota()) as server:
            results = anyio.run(call_api, server.url, generosity)
        print(f"{name}: {len(results)} completed, {quota.refused} answered 429")
