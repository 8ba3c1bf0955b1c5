"""What a transport adds to the CPU time of a request to a server in another process."""

import asyncio
import multiprocessing
import statistics
import time

import httpx
import httpx2
from bench_blocking import http_server
from harness import table

import runpool
import runpool.httpx
import runpool.httpx2

REQUESTS, ROUNDS = 200, 31


async def compare(clients, url):
    """Many short turns, since the difference is smaller than the machine's drift."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([])
        for client in clients:
            began = time.process_time()
            for _ in range(REQUESTS):
                if asyncio.iscoroutine(sent := client.get(url)):
                    await sent
            rounds[-1].append((time.process_time() - began) / REQUESTS * 1e6)
    for client in clients:
        await client.aclose() if hasattr(client, "aclose") else client.close()
    bare, limited = map(statistics.median, zip(*rounds, strict=True))
    return f"{bare:.0f}", f"{limited:.0f}", f"{statistics.median(b / a - 1 for a, b in rounds):.1%}"


def run():
    here, there = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=http_server, args=[there])
    server.start()
    url, rows = f"{here.recv()}/1", []
    for package, ours in [(httpx, runpool.httpx), (httpx2, runpool.httpx2)]:
        for kind, transport in [
            (package.AsyncClient, ours.AsyncTransport(runpool.Limiter(8))),
            (package.Client, ours.Transport(runpool.sync.Limiter(8))),
        ]:
            clients = kind(trust_env=False), kind(transport=transport)
            rows.append(
                [f"{package.__name__}.{kind.__name__}", *asyncio.run(compare(clients, url))]
            )
    here.send("stop")
    server.join()
    return table(["client", "CPU µs a request", "with the transport", "added"], rows)
