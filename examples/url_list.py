"""Fetch a list of URLs, eight at a time, and get the pages back in order."""

import anyio
import httpx
from loopback import serve

import runpool


async def main(urls):
    async with httpx.AsyncClient(trust_env=False) as client:
        pages = await runpool.map_concurrent(client.get, urls, concurrency=8)
    for page in pages:
        print(page.text)


if __name__ == "__main__":
    with serve() as server:
        anyio.run(main, [f"{server.url}/{n}" for n in range(20)])
