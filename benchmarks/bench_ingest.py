"""The ingestion example: whether its memory grows with its input, and how full its batches are."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
from harness import table

# isort: split
from ingest_servers import QUOTA, stand_ins
from postgres_servers import PostgresServer

# Rows have the same xmin if one transaction inserted them.
STORED = "SELECT count(*), count(DISTINCT xmin::text) FROM pages"


def peak_memory(program):
    """Wait for its end. Return its most resident bytes, and those of its workers together."""
    process, own, workers = psutil.Process(program.pid), 0, 0
    while program.poll() is None:
        with suppress(psutil.NoSuchProcess):
            own = max(own, process.memory_info().rss)
            children = process.children(recursive=True)
            workers = max(workers, sum(each.memory_info().rss for each in children))
        time.sleep(0.1)
    return own, workers


def row(pages):
    with (
        tempfile.TemporaryDirectory() as folder,
        PostgresServer() as postgres,
        stand_ins() as servers,
    ):
        file = Path(folder) / "urls.txt"
        servers.write_urls(file, pages)
        began = time.monotonic()
        with servers.example(file, postgres.url) as program:
            memory = peak_memory(program)
            assert program.returncode == 0, program.stderr.read()
        seconds = time.monotonic() - began
        with psycopg.connect(postgres.url) as db:
            stored, transactions = db.execute(STORED).fetchone()
    return [
        f"{pages:,}",
        f"{stored:,}",
        f"{seconds:.0f}",
        *(f"{each / 1e6:.0f}" for each in memory),
        f"{sum(tokens for _, _, tokens in servers.calls) / seconds / QUOTA:.0%}",
        f"{servers.embedded.total() / len(servers.calls):.0f}",
        f"{stored / transactions:.0f}",
    ]


def run():
    header = ["pages", "rows stored", "seconds", "peak MB, program", "peak MB, workers"]
    header += ["quota used", "texts in a call", "rows in an insert"]
    return table(header, [row(5_000), row(50_000)])
