"""What a transport adds to the CPU time of a request to a server in another process."""

import asyncio
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2
from bench_blocking import http_server
from harness import table

import runpool
import runpool.httpx
import runpool.httpx2

REQUESTS, ROUNDS = 50, 301


async def compare(clients, url):
    """Many short turns in a shuffled order, since the machine drifts by more than they differ."""
    turns, rng = {client: [] for client in clients}, random.Random(0)
    for _ in range(ROUNDS):
        for client in rng.sample(clients, len(clients)):
            began = time.process_time()
            for _ in range(REQUESTS):
                if asyncio.iscoroutine(sent := client.get(url)):
                    await sent
            turns[client].append((time.process_time() - began) / REQUESTS * 1e6)
    for client in clients:
        await client.aclose() if hasattr(client, "aclose") else client.close()
    bare, *limited = turns.values()
    added = [
        statistics.median(b / a - 1 for a, b in zip(bare, each, strict=True)) for each in limited
    ]
    return f"{statistics.median(bare):.0f}", *(f"{each:.1%}" for each in added)


def run():
    here, there = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=http_server, args=[there])
    server.start()
    url, rows = f"{here.recv()}/1", []
    for package, ours in [(httpx, runpool.httpx), (httpx2, runpool.httpx2)]:
        for kind, transport, limiter in [
            (package.AsyncClient, ours.AsyncTransport, runpool.Limiter),
            (package.Client, ours.Transport, runpool.sync.Limiter),
        ]:
            limits = limiter(8), limiter(8, rate=runpool.Rate(10**6)), limiter(runpool.Adaptive())
            clients = [kind(trust_env=False), *(kind(transport=transport(each)) for each in limits)]
            with ThreadPoolExecutor(1) as thread:  # as a pool's or a web server's would
                figures = thread.submit(asyncio.run, compare(clients, url)).result()
            rows.append([f"{package.__name__}.{kind.__name__}", *figures])
    here.send("stop")
    server.join()
    return table(["client", "CPU µs a request", "a cap adds", "with a rate", "an `Adaptive`"], rows)
