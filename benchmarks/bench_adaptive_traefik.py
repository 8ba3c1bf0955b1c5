"""`Adaptive()` and `Retry()` behind a real traefik's circuit breaker, with items that are bad."""

import asyncio
import contextlib
import json
import logging
import random
import shutil
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path

import aiohttp
from harness import ROOT, table

# isort: split
from loopback import serve
from redis_servers import free_port, wait_for

import runpool

ITEMS, BAD_SHARE, WORK, SEEDS = 600, 0.1, 0.1, range(3)
LONGEST = 600  # seconds, after which a run is cut short
TRIPS_AT = "ResponseCodeRatio(500, 600, 0, 600) > 0.25"  # the example in traefik's manual


def respond(path):
    time.sleep(WORK)
    return (500, "broken", {}) if path.startswith("/bad") else (200, "ok", {})


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


@contextlib.contextmanager
def traefik(behind):
    program, port = shutil.which("traefik") or ROOT / ".tools/traefik/bin/traefik", free_port()
    routes = {
        "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "app", "middlewares": ["fuse"]}},
        "middlewares": {"fuse": {"circuitBreaker": {"expression": TRIPS_AT}}},
        "services": {"app": {"loadBalancer": {"servers": [{"url": behind}]}}},
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "routes.yml")).write_text(json.dumps({"http": routes}))
        options = [f"--entrypoints.web.address=127.0.0.1:{port}", "--global.checknewversion=false"]
        command = [program, *options, f"--providers.file.filename={file}"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda: answers(f"http://127.0.0.1:{port}/"))
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()


async def measure(url, seed):
    async def fetch(item):
        async with session.get(f"{url}/{'bad' if item in bad else 'good'}/{item}") as response:
            statuses[response.status] += 1
            await runpool.check_response(response).read()

    def settled(each):
        if each.item not in bad:
            good[each.error is None] += 1

    bad = set(random.Random(seed).sample(range(ITEMS), round(ITEMS * BAD_SHARE)))
    statuses, good, began = Counter(), Counter(), time.perf_counter()
    options = {"concurrency": runpool.Adaptive(), "retry": runpool.Retry(), "on_settled": settled}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST):
                await runpool.map_settled(fetch, range(ITEMS), **options)
    seconds = time.perf_counter() - began
    took = f"{seconds:.0f} s" if seconds < LONGEST else f"over {LONGEST} s"
    return [seed, took, good[True], good[False], statuses[500], statuses[503]]


async def all_seeds(urls):
    return await asyncio.gather(*map(measure, urls, SEEDS))


def run():
    logging.disable(logging.WARNING)  # every outage is logged
    try:
        with serve(respond) as server, contextlib.ExitStack() as stack:
            rows = asyncio.run(all_seeds([stack.enter_context(traefik(server.url)) for _ in SEEDS]))
    finally:
        logging.disable(logging.NOTSET)
    return table(["seed", "time", "good items served", "lost", "500s", "traefik's 503s"], rows)
