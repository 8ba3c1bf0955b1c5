"""Crawl two small sites: pages add pages, shallow ones first, two at a time for each host."""

import re
import time

import anyio
import httpx
from loopback import serve

from runpool import Limiter, Queue, Retry


async def crawl(start):
    seen, pages = {start}, {}
    retry = Retry(on=httpx.HTTPError)
    async with (
        httpx.AsyncClient(trust_env=False) as client,
        Queue(8, limiter=Limiter(per_key=2), timeout=10, retry=retry) as queue,
    ):

        def add(url, depth):
            queue.add(visit, url, depth, key=httpx.URL(url).netloc, priority=-depth)

        async def visit(url, depth):
            pages[url] = (await client.get(url)).raise_for_status().text
            for link in re.findall(r'href="(.*?)"', pages[url]):
                if link not in seen:
                    seen.add(link)
                    add(link, depth + 1)

        add(start, 0)
    return pages


def respond(path):
    """Page n links to the first page and to three more. Some fail the first time."""
    time.sleep(0.03)
    page = int(path.removeprefix("/"))
    if page % 10 == 5 and page not in stumbled:
        stumbled.add(page)
        return 503, "try again", {}
    links = [n for n in (0, 3 * page + 1, 3 * page + 2, 3 * page + 3) if n < 40]
    return 200, "".join(f'<a href="{sites[n % 2].url}/{n}">' for n in links), {}


if __name__ == "__main__":
    with serve(respond) as first, serve(respond) as second:
        sites, stumbled = [first, second], set()
        pages = anyio.run(crawl, f"{first.url}/0")
    print(f"{len(pages)} pages, {len(stumbled)} of them retried")
    print(f"most at once on each host: {[site.most_at_once for site in sites]}")
