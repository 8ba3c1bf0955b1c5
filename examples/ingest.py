"""Fetch pages, parse them, embed them and store them. Kill it at any time, and run it again.

OPENAI_API_KEY=... python ingest.py urls.txt DATABASE_URL EMBEDDINGS_URL TOKENS_A_SECOND
"""

import asyncio
import os
import sys
from html.parser import HTMLParser
from urllib.parse import urlsplit

import aiohttp
import psycopg

import runpool
from runpool import Limiter, Rate, Retry, batched, check_response, in_process

IN_FLIGHT = 1000  # enough pages to fill the batches, and the most that a crash repeats
TABLE = "CREATE TABLE IF NOT EXISTS pages (url text PRIMARY KEY, body text, embedding real[])"
# A crash can come between an insert and its checkpoint, so a second insert must be harmless.
INSERT = "INSERT INTO pages VALUES (%s, %s, %s) ON CONFLICT (url) DO NOTHING"


def text_of(page):
    parser, pieces = HTMLParser(), []
    parser.handle_data = pieces.append
    parser.feed(page.decode())
    parser.close()
    return " ".join(" ".join(pieces).split())


def parse_many(pages):
    return [text_of(page) for page in pages]


async def main(file, database, endpoint, tokens_a_second):
    hosts = Limiter(64, per_key=4)
    quota = Limiter(8, rate=Rate(int(tokens_a_second), unit="tokens", from_finish=True))
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}

    @hosts(key=lambda url: urlsplit(url).netloc, timeout=30, retry=Retry())
    async def fetch(url):
        async with http.get(url) as response:
            return await check_response(response).read()

    async def embed_many(texts):
        asked = {"model": "text-embedding-3-small", "input": texts}
        async with http.post(endpoint, json=asked, headers=headers) as response:
            reply = await check_response(response).json()
        runpool.current_job().correct_cost(tokens=reply["usage"]["total_tokens"])
        return [each["embedding"] for each in sorted(reply["data"], key=lambda each: each["index"])]

    async def insert_many(rows):
        async with db.transaction(), db.cursor() as cursor:  # all or none, as `split` needs
            await cursor.executemany(INSERT, rows)

    # Pages trickle in, so each batch waits a little for more.
    # A call that fails with its `split` error is halved until the bad pages are alone.
    parse = batched(in_process(parse_many), 50, wait=0.1, split=UnicodeDecodeError)
    embed = batched(
        embed_many,
        100,
        wait=0.5,
        limiter=quota,
        cost=lambda text: {"tokens": len(text.encode()) // 3},  # a high guess, corrected above
        max_cost={"tokens": 20_000},
        timeout=60,
        retry=Retry(),
        split=aiohttp.ClientResponseError,
    )
    insert = batched(insert_many, 500, wait=1, concurrency=1, split=psycopg.DataError)

    async def ingest(url):
        text = await parse(await fetch(url))
        await insert((url, text, await embed(text)))

    async with (
        aiohttp.ClientSession() as http,
        await psycopg.AsyncConnection.connect(database, autocommit=True) as db,
    ):
        await db.execute(TABLE)
        with open(file, encoding="utf-8") as lines:
            urls = filter(None, map(str.strip, lines))  # read as needed, so memory stays flat
            async with runpool.stream_settled(
                ingest, urls, concurrency=IN_FLIGHT, ordered=False, checkpoint=f"{file}.db"
            ) as results:
                async for each in results:
                    if each.error:
                        print(each.item, type(each.error).__name__, each.error)


if __name__ == "__main__":  # each worker process imports this file
    asyncio.run(main(*sys.argv[1:]))
