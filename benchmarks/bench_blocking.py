"""Blocking calls, and real HTTP: work in which the scheduler is a small part."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import httpx
from bench_core import with_aiometer, with_gather, with_runpool, with_streamable
from harness import AT_ONCE, HAS_PYARALLEL, race, table, worker_loop
from loopback import serve

import runpool

THREADS = 64


def blocks(item):
    time.sleep(0.01)
    return item


async def executor(job, items):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(job, items))


async def anyio_workers(job, items):
    call = partial(anyio.to_thread.run_sync, job, limiter=anyio.CapacityLimiter(THREADS))
    return await worker_loop(call, items, at_once=THREADS)


async def in_thread(job, items):
    return await runpool.map_concurrent(runpool.in_thread(job), items, concurrency=THREADS)


async def sync_face(job, items):
    return runpool.sync.map_concurrent(job, items, concurrency=THREADS)


async def sync_from_generator(job, items):
    return runpool.sync.map_concurrent(job, iter(items), concurrency=THREADS)


async def with_pyarallel(job, items):
    import pyarallel

    return pyarallel.parallel_map(job, items, workers=THREADS).values()


def http_server(pipe):
    with serve(lambda path: (200, path[1:], {})) as server:
        pipe.send(server.url)
        pipe.recv()


async def over_http(contender, url, _, items):
    # A client for each slot: httpx's shared pool costs more than all the rest with 100 in use.
    transport = partial(httpx.AsyncHTTPTransport, verify=False)
    clients = [httpx.AsyncClient(transport=transport(), trust_env=False) for _ in range(AT_ONCE)]

    async def fetch(item):
        client = clients.pop()
        try:
            return int((await client.get(f"{url}/{item}")).text)
        finally:
            clients.append(client)

    results = await contender(fetch, items)
    for client in clients:
        await client.aclose()
    return results


def rows(work, backend, times, base):
    return [
        [work, backend, name, f"{time:.0f}", f"{time / times[base]:.2f}x"]
        for name, time in times.items()
    ]


def run():
    found = []
    threads = {
        "ThreadPoolExecutor": executor,
        "anyio worker loop": anyio_workers,
        "runpool, in_thread": in_thread,
    }
    blocking = {"runpool.sync": sync_face, "runpool.sync, from an iterator": sync_from_generator}
    if HAS_PYARALLEL:
        blocking["pyarallel"] = with_pyarallel
    for backend, more in [("asyncio", blocking), ("trio", {})]:
        times = race(backend, threads | more, 2000, clock=time.perf_counter, job=blocks)
        found += rows("10 ms blocking calls", backend, times, "ThreadPoolExecutor")

    at_once = {"ThreadPoolExecutor": executor} | blocking
    times = race("asyncio", at_once, 10_000, clock=time.perf_counter, job=abs)
    found += rows("calls that return at once", "asyncio", times, "ThreadPoolExecutor")

    here, there = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=http_server, args=[there])
    server.start()
    url = here.recv()
    for backend, peers in [
        ("asyncio", {"streamable": with_streamable, "gather + Semaphore": with_gather}),
        ("trio", {"aiometer": with_aiometer}),
    ]:
        contenders = {"runpool": with_runpool} | peers
        contenders = {name: partial(over_http, each, url) for name, each in contenders.items()}
        times = race(backend, contenders, 2000, clock=time.perf_counter)
        found += rows("HTTP on loopback", backend, times, "runpool")
    here.send("stop")
    server.join()
    return table(["work", "backend", "contender", "wall µs an item", "relative"], found)
