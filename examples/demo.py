"""Fetch the URLs given on the command line, or 300 from a server started here."""

import sys
import time

import anyio
import httpx
from loopback import serve

import runpool

CONCURRENCY = 16


def respond(path):
    time.sleep(0.1)
    return (500, "broken", {}) if path.endswith("42") else (200, f"page {path}", {})


async def fetch_all(urls, **client_options):
    async with httpx.AsyncClient(follow_redirects=True, **client_options) as client:

        async def fetch(url):
            return (await client.get(url)).raise_for_status().text

        began = time.perf_counter()
        results = await runpool.map_settled(fetch, urls, concurrency=CONCURRENCY, progress="fetch")
        seconds = time.perf_counter() - began

    failed = len(results.errors())  # the progress bar has summed them up
    print(f"{len(urls) - failed} fetched and {failed} failed in {seconds:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        anyio.run(fetch_all, sys.argv[1:])
    else:
        print("fetching 300 pages from a loopback server, which fails three of them on purpose")
        with serve(respond) as server:
            urls = [f"{server.url}/{n}" for n in range(300)]
            anyio.run(lambda: fetch_all(urls, trust_env=False))
        print(f"the server saw at most {server.most_at_once} at once (the limit: {CONCURRENCY})")
