"""The ingestion example: whether its memory grows with its input."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
from harness import table

# isort: split
from ingest_servers import stand_ins
from postgres_servers import PostgresServer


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
            (stored,) = db.execute("SELECT count(*) FROM pages").fetchone()
    return [
        f"{pages:,}",
        f"{stored:,}",
        f"{seconds:.0f}",
        *(f"{each / 1e6:.0f}" for each in memory),
    ]


def run():
    header = ["pages", "rows stored", "seconds", "peak MB, program", "peak MB, workers"]
    return table(header, [row(5_000), row(50_000)])
