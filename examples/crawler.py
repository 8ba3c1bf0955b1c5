"""Crawl the given sites politely, and print each page's status or error.

python crawler.py --pages 500 https://example.com/ https://example.org/

It does not read robots.txt, so give it sites that you may crawl.
"""

import argparse
from contextlib import suppress
from html.parser import HTMLParser

import anyio
import httpx

from runpool import Breaker, Limiter, Queue, Rate, Retry, check_response

HEADERS = {"User-Agent": "runpool-example-crawler"}


class Links(HTMLParser):
    """Collects the absolute URL of each link in a page."""

    def __init__(self, url):
        super().__init__()
        self.base, self.urls = url, []

    def handle_starttag(self, tag, attributes):
        href = dict(attributes).get("href")
        with suppress(httpx.InvalidURL, ValueError):  # one broken link must not cost the page
            if href and tag == "base":
                self.base = self.base.join(href.strip())
            elif href and tag == "a":
                self.urls.append(self.base.join(href.strip()))


async def crawl(starts, max_pages, rate, patience):
    hosts, seen = {url.netloc for url in starts}, set()
    pace = Rate(rate, smooth=True)
    limit = Limiter(per_key=2, per_key_rate=pace, breaker=Breaker(give_up=patience))

    def add(url):
        url = url.copy_with(raw_path=url.raw_path, fragment=None)  # an empty path becomes "/"
        if url.netloc in hosts and url not in seen and len(seen) < max_pages:
            seen.add(url)
            queue.add(visit, url, id=str(url), key=url.netloc.decode())

    async def visit(url):
        links = Links(url)
        async with client.stream("GET", url) as response:
            if response.next_request:  # a redirect is a link, and obeys the same rules
                links.urls.append(response.next_request.url)
            elif "html" in check_response(response).headers.get("Content-Type", ""):
                await response.aread()
                links.feed(response.text)
        print(url, response.status_code)
        for link in links.urls:
            add(link)

    def report(job, error):
        print(job.id, type(error).__name__, str(error).partition("\n")[0])

    async with (
        httpx.AsyncClient(headers=HEADERS, timeout=None) as client,
        Queue(32, limiter=limit, timeout=30, retry=Retry(), on_error=report) as queue,
    ):
        for url in starts:
            add(url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("urls", nargs="+", type=httpx.URL)
    parser.add_argument("--pages", type=int, default=1000, help="the most URLs to visit")
    parser.add_argument("--rate", type=float, default=2, help="requests a second, for each host")
    # A host that has one page left gets a tenth of this. So does one that has never answered,
    # while others do.
    parser.add_argument(
        "--patience", type=float, default=300, help="the most seconds to wait for a host"
    )
    args = parser.parse_args()
    anyio.run(crawl, args.urls, args.pages, args.rate, args.patience)
