"""`Adaptive` beside a sweep of fixed limits, over real HTTP to a server in another process."""

import asyncio
import contextlib
import itertools
import random
import socket
import subprocess
import sys
import time
from statistics import fmean

import aiohttp
from aiohttp import web
from harness import table

import runpool

SECONDS = 15  # for each contender, start-up included
# Workers, and the mean seconds of work: long enough that neither process is short of CPU.
SERVERS = [(8, 0.02), (100, 0.1)]
SWEEP = [0.5, 1, 1.25, 2, 4]  # fixed limits, as multiples of the workers
JITTER = 0.3  # the standard deviation of the logarithm of the work


async def serve(workers, work):
    free = asyncio.Semaphore(workers)

    async def handle(request):
        async with free:
            await asyncio.sleep(work * random.lognormvariate(-(JITTER**2) / 2, JITTER))
        return web.Response(text="ok")

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=1024).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the benchmark is done, or dead


@contextlib.contextmanager
def server(workers, work):
    command = [sys.executable, __file__, str(workers), str(work)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/"


async def measure(url, concurrency):
    """Replies a second, their mean latency, and the mean number in flight."""
    ended = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def fetch(item):
            began = time.perf_counter()
            async with session.get(url, raise_for_status=True) as response:
                await response.read()
            ended.append((now := time.perf_counter(), now - began))

        stop = time.perf_counter() + SECONDS
        items = itertools.takewhile(lambda _: time.perf_counter() < stop, itertools.count())
        await runpool.for_each(fetch, items, concurrency=concurrency)
    latencies = [latency for when, latency in ended if when < stop]
    return len(latencies) / SECONDS, fmean(latencies), sum(latencies) / SECONDS


def rows(workers, work):
    limits = [round(workers * multiple) for multiple in SWEEP]
    with server(workers, work) as url:
        results = {f"fixed {n}": asyncio.run(measure(url, n)) for n in limits}
        best, unloaded = max(each[0] for each in results.values()), results[f"fixed {limits[0]}"][1]
        adaptive = runpool.Adaptive(max=1000, on=aiohttp.ClientError)
        results["**`Adaptive`**"] = asyncio.run(measure(url, adaptive))
    for name, (rate, latency, in_flight) in results.items():
        yield [
            workers,
            name,
            f"{rate:.0f}",
            f"{rate / best:.0%}",
            f"{latency * 1000:.0f}",
            f"{latency / unloaded:.2f}x",
            f"{in_flight:.0f}",
        ]


def run():
    header = ["workers", "concurrency", "replies a second", "of the best fixed", "latency, ms"]
    header += ["over unloaded", "mean in flight"]
    return table(header, [row for each in SERVERS for row in rows(*each)])


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
