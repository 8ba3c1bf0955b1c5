"""A batch that stops gently on SIGTERM: `stopped_batch.py BACKEND WHOSE URL CHECKPOINT`.

WHOSE says whether the limiter is the map's, a wrapper's or a transport's.
"""

import signal
import sys

import anyio
import httpx

import runpool
from runpool import sync
from runpool.httpx import AsyncTransport, Transport

backend, whose, url, path, rate = sys.argv[1:]
stop, retry = runpool.Stop(), runpool.Retry()
signal.signal(signal.SIGTERM, lambda *_: stop.request())
limit = (sync if backend == "sync" else runpool).Limiter(
    4, breaker=runpool.Breaker(), rate=runpool.Rate(int(rate), per=600)
)
options = {"stop": stop, "checkpoint": runpool.Checkpoint(path, version=1), "concurrency": 12}
options |= {"limiter": limit, "retry": retry} if whose == "map" else {}


def limited(fn):
    return limit(fn, retry=retry) if whose == "wrapper" else fn


def blocking():
    def ask(item):
        return runpool.check_response(client.get(f"{url}/{item}")).status_code

    transport = Transport(limit, retry=retry) if whose == "transport" else None
    with httpx.Client(transport=transport) as client:
        return sync.map_concurrent(limited(ask), range(24), **options)


async def main():
    async def ask(item):
        return runpool.check_response(await client.get(f"{url}/{item}")).status_code

    transport = AsyncTransport(limit, retry=retry) if whose == "transport" else None
    async with httpx.AsyncClient(transport=transport) as client:
        return await runpool.map_concurrent(limited(ask), range(24), **options)


try:
    print(len(blocking() if backend == "sync" else anyio.run(main, backend=backend)))
except runpool.Aborted:
    print("stopped")
