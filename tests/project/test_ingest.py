import os

import psutil
import psycopg
import pytest
from ingest import IN_FLIGHT
from ingest_servers import (
    ERRORS,
    HOSTS,
    QUOTA,
    embedding_of,
    most_tokens_in_a_second,
    stand_ins,
    text_of,
)
from postgres_servers import INSTALL_HINT, PostgresServer, postgres_folder
from process_helpers import alive, eventually, posix_only

import runpool

PAGES = 5000


@pytest.fixture
def database():
    if postgres_folder() is None:
        (pytest.fail if os.environ.get("REQUIRE_POSTGRES") else pytest.skip)(INSTALL_HINT)
    with PostgresServer() as server:
        yield server.url


def query(database, sql):
    with psycopg.connect(database) as db:
        return db.execute(sql).fetchall()


def kill_halfway(servers, file, database):
    with servers.example(file, database) as program:
        while len(servers.embedded) < PAGES // 2:
            calls = len(servers.calls)
            eventually(lambda n=calls: len(servers.calls) > n or program.poll() is not None)
            assert program.poll() is None, program.stderr.read()
        workers = [each.pid for each in psutil.Process(program.pid).children(recursive=True)]
        program.kill()
    assert workers
    eventually(lambda: not alive(workers))


def finish(servers, file, database):
    """The name of the error of each URL that failed."""
    with servers.example(file, database) as program:
        _, errors = program.communicate()
    assert (program.returncode, errors) == (0, "")
    return dict(line.split()[:2] for line in file.with_suffix(".out").read_text().splitlines())


@posix_only
def test_a_pipeline_that_is_killed_halfway_stores_each_good_page_once(database, tmp_path):
    file, checkpoint = tmp_path / "urls.txt", runpool.Checkpoint(tmp_path / "urls.txt.db")
    with stand_ins() as servers:
        urls = servers.write_urls(file, PAGES)
        bad = {url: ERRORS[n % 1000] for n, url in enumerate(urls) if n % 1000 in ERRORS}
        good = {url: text_of(n) for n, url in enumerate(urls) if url not in bad}
        rows = sorted((url, text, embedding_of(text)) for url, text in good.items())

        kill_halfway(servers, file, database)
        done = [urls[index] for index, _ in checkpoint.results()]
        failed = {text_of(failure.id) for failure in checkpoint.failures()}
        assert 0 < len(done) < len(good)
        before = len(servers.calls)

        assert finish(servers, file, database) == bad
        assert sorted(query(database, "SELECT * FROM pages")) == rows

        # Besides what was in flight, a resumed run tries again what had failed.
        again = {text for text, times in servers.embedded.items() if times > 1} - failed
        assert len(again) <= IN_FLIGHT
        assert not again & {good[url] for url in done}
        assert max(servers.embedded.values()) <= 2

        assert list(servers.most_at_once.values()) == [4] * HOSTS
        for calls in servers.calls[:before], servers.calls[before:]:  # a Limiter dies with its run
            assert most_tokens_in_a_second(calls) <= QUOTA

        # Both went in batches. Rows have the same xmin if one transaction inserted them.
        [(transactions,)] = query(database, "SELECT count(DISTINCT xmin::text) FROM pages")
        assert transactions < PAGES / 10
        assert len(servers.calls) < PAGES / 10

        # A kill seldom lands between an insert and its checkpoint. This leaves the same state.
        assert checkpoint.forget(done[:10]) == 10
        assert finish(servers, file, database) == bad
        assert sorted(query(database, "SELECT * FROM pages")) == rows
