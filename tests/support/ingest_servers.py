"""What examples/ingest.py talks to: web sites and an embeddings API, on loopback."""

import asyncio
import socket
import time
import zlib
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unittest import mock

from aiohttp import web
from anyio.from_thread import start_blocking_portal
from process_helpers import started

EXAMPLE = Path(__file__).parents[2] / "examples" / "ingest.py"
HOSTS = 5
QUOTA = 60_000  # tokens a second, which is about 600 pages
KEY = "not-a-real-key"

# Of each thousand pages, one fails at each step. These are their numbers and their errors.
MISSING, NOT_UTF8, EMPTY, HAS_NUL = 101, 302, 503, 704
ERRORS = {
    MISSING: "ClientResponseError",
    NOT_UTF8: "UnicodeDecodeError",
    EMPTY: "ClientResponseError",
    HAS_NUL: "DataError",
}


def text_of(number):
    """Its words are its tokens. Lengths vary, so some calls fill by count and some by cost."""
    words = ["page", str(number), *["word"] * (40 + number % 1000 // 8)]
    return {EMPTY: "", HAS_NUL: f"page {number} \0"}.get(number % 1000, " ".join(words))


def embedding_of(text):
    """Sixteenths, which PostgreSQL's `real` stores exactly."""
    return [int(digit, 16) / 16 for digit in f"{zlib.crc32(text.encode()):08x}"]


def openai_error(status, message, code=None):
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)


class StandIns:
    """They enforce no limit. They record what they are sent, so that a test can judge it."""

    def __init__(self):
        self.busy, self.most_at_once = Counter(), Counter()  # by host
        self.embedded = Counter()  # by text
        self.calls = []  # the time, texts and tokens of each that was served

    async def page(self, request):
        number, host = int(request.match_info["number"]), request.host
        self.busy[host] += 1
        self.most_at_once[host] = max(self.most_at_once[host], self.busy[host])
        await asyncio.sleep(0.005)
        self.busy[host] -= 1
        if number % 1000 == MISSING:
            raise web.HTTPNotFound
        body = f"<html><body><p>{text_of(number)}</p></body></html>".encode()
        return web.Response(
            body=body + b"\xff" * (number % 1000 == NOT_UTF8), content_type="text/html"
        )

    async def embeddings(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return openai_error(401, "Incorrect API key provided.", "invalid_api_key")
        asked = await request.json()
        texts = asked["input"]
        if not all(texts):
            return openai_error(400, "An input cannot be an empty string.")
        tokens = sum(len(text.split()) for text in texts)
        self.calls.append((time.monotonic(), len(texts), tokens))
        self.embedded.update(texts)
        await asyncio.sleep(0.02)
        data = [
            {"object": "embedding", "index": index, "embedding": embedding_of(text)}
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return web.json_response(
            {"object": "list", "data": data, "model": asked["model"], "usage": usage}
        )

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_get("/{number}", self.page)
        app.router.add_post("/v1/embeddings", self.embeddings)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            origins = []
            for _ in range(1 + HOSTS):
                listener = socket.create_server(("127.0.0.1", 0))
                await web.SockSite(runner, listener).start()
                origins.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
            self.api, *self.sites = origins
            yield self
        finally:
            await runner.cleanup()

    def write_urls(self, file, pages):
        urls = [f"{self.sites[number % HOSTS]}/{number}" for number in range(pages)]
        file.write_text("".join(f"{url}\n" for url in urls))
        return urls

    @contextmanager
    def example(self, file, database):
        """The running program, which is killed if it outlasts the block.

        It prints to `file` with the suffix .out, since a pipe that nobody reads would stall it.
        """
        arguments = file, database, f"{self.api}/v1/embeddings", QUOTA
        with (
            mock.patch.dict("os.environ", OPENAI_API_KEY=KEY),
            file.with_suffix(".out").open("w") as output,
            started(EXAMPLE, *arguments, stdout=output) as program,
        ):
            yield program


@contextmanager
def stand_ins():
    with start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(StandIns().serving()) as servers:
            yield servers


def most_tokens_in_a_second(calls):
    return max(
        sum(tokens for at, _, tokens in calls if start <= at < start + 1) for start, _, _ in calls
    )
