"""Real clients, with nothing but `Adaptive()` and `Retry()`, against real servers on loopback."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import asyncpg
import openai
import psycopg
import pytest
from postgres_servers import PostgresServer
from real_clients import CLIENTS
from redis_servers import wait_for

from runpool import Adaptive, Retry, map_settled


def unattended(job, items):
    return map_settled(job, items, concurrency=Adaptive(), retry=Retry())


def failed(outcomes):
    return {n: each.error for n, each in enumerate(outcomes) if hasattr(each, "error")}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_limit_and_then_a_server_that_stops_listening(client):
    """In a process of its own, since some clients leave threads and sockets behind."""
    command = [sys.executable, "real_clients.py", client]
    folder, env = Path(__file__).parents[1] / "support", os.environ | {"no_proxy": "*"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.stdout == "failed: [7], sent 1 time(s); was refused: True\n", done.stderr


@pytest.fixture
def database(postgres_installed):
    with PostgresServer(max_connections=10) as server:
        with psycopg.connect(server.url) as connection:
            connection.execute("CREATE TABLE rows (n int CHECK (n <> 7))")
        yield server


async def by_asyncpg(url, item):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(f"INSERT INTO rows VALUES ({item}); SELECT pg_sleep(0.05)")
    finally:
        connection.terminate()


async def by_psycopg(url, item):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute(f"INSERT INTO rows VALUES ({item}); SELECT pg_sleep(0.05)")


@pytest.mark.parametrize("insert", [by_asyncpg, by_psycopg])
def test_ten_connections_and_a_restart(insert, database):
    async def job(item):
        asked.append(item)
        try:
            await insert(database.url, item)
        except Exception as error:
            errors.append(str(error))
            raise

    def restart():
        wait_for(lambda: any("too many" in each for each in errors) or len(asked) > 250)
        database.restart(after=1.5)

    async def main():
        outcomes, _ = await asyncio.gather(unattended(job, range(300)), asyncio.to_thread(restart))
        return failed(outcomes)

    asked, errors = [], []
    assert list(asyncio.run(main())) == [7]
    with psycopg.connect(database.url) as connection:
        assert connection.execute("SELECT count(DISTINCT n) FROM rows").fetchone() == (299,)


@pytest.mark.parametrize("insert", [by_asyncpg, by_psycopg])
@pytest.mark.parametrize("fault", ["a constraint", "a wrong password"])
def test_mistakes_with_a_database_are_not_waited_for(insert, fault, database):
    url = database.url.replace("@", "wrong@") if fault == "a wrong password" else database.url
    began = time.monotonic()
    outcomes = asyncio.run(unattended(lambda item: insert(url, item), range(8)))
    assert list(failed(outcomes)) == ([7] if fault == "a constraint" else [*range(8)])
    assert time.monotonic() < began + 25  # one share would be 30 s


async def with_no_key(item):
    openai.AsyncOpenAI(base_url="http://127.0.0.1:1")


async def with_a_typo(item):
    try:
        raise ConnectionError
    except ConnectionError:
        return item < 5 or item.lenght


async def with_corrupt_files(item):
    return item if not 50 <= item < 1250 else b"\xff".decode()


@pytest.mark.parametrize(
    ("job", "bad"),
    [
        (with_no_key, range(1300)),
        (with_a_typo, range(5, 1300)),
        (with_corrupt_files, range(50, 1250)),
    ],
)
async def test_other_mistakes_are_not_waited_for(asyncio_clock, job, bad, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert list(failed(await unattended(job, range(1300)))) == list(bad)
    assert asyncio.get_running_loop().time() < 30
