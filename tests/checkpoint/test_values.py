"""What real clients return can be stored, and takes no credential into the file."""

import json
import sqlite3

import httpx
import httpx2
import openai
import pydantic
import pytest
import requests
from hard_server import completion
from loopback import serve

from runpool import Checkpoint, sync


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize("make", [httpx.Client, httpx2.Client, requests.Session])
def test_a_response_keeps_no_credential(make, tmp_path):
    def respond(path):
        sent = {"Set-Cookie": "session=hunter2", "X-Next-Page-Token": "2", "Location": "/page"}
        return 200 if path == "/page" else 302, "text", sent

    path = tmp_path / "db"
    with serve(respond) as server, make() as client:
        client.headers.update({"Authorization": "hunter2", "X-Functions-Key": "hunter2"})
        client.follow_redirects = True
        urls = [server.url.replace("//", "//me:hunter2@") + "/old?n=1&api_key=hunter2"]
        (live,) = sync.map_concurrent(client.get, urls, checkpoint=path)
        client.headers["Authorization"] = "replaced"
        (stored,) = sync.map_concurrent(client.get, urls, checkpoint=path)
    assert live.cookies["session"] == live.request.headers["X-Functions-Key"] == "hunter2"
    assert b"hunter2" not in path.read_bytes() and b"Basic" not in path.read_bytes()
    assert (stored.text, stored.headers["X-Next-Page-Token"], dict(stored.cookies)) == (
        "text",
        "2",
        {},
    )
    assert str(stored.history[0].url) == f"{server.url}/old?n=1"


class Answer(pydantic.BaseModel):
    n: int


def test_the_parsed_reply_of_an_sdk(tmp_path):
    def respond(path, body):
        return 200, completion('{"n": 7}'), {"Content-Type": "application/json"}

    def ask(prompt):
        said = [{"role": "user", "content": prompt}]
        return client.chat.completions.parse(model="m", messages=said, response_format=Answer)

    with serve(respond) as server, openai.OpenAI(base_url=server.url, api_key="none") as client:
        (live,) = sync.map_concurrent(ask, ["a"], checkpoint=tmp_path / "db")
    (stored,) = sync.map_concurrent(ask, ["a"], checkpoint=tmp_path / "db")
    assert stored == live and stored.choices[0].message.parsed == Answer(n=7)


@pytest.mark.parametrize("options", [{}, {"codec": json}])
def test_a_result_that_is_too_large_for_sqlite_takes_no_other_with_it(
    options, tmp_path, monkeypatch
):
    def connect(*args, connect=sqlite3.connect, **kwargs):
        connection = connect(*args, **kwargs)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10**5)  # in place of a billion
        return connection

    async def job(size):
        return "x" * size

    monkeypatch.setattr(sqlite3, "connect", connect)
    kept = Checkpoint(tmp_path / "db", **options)
    with pytest.raises(TypeError, match=r"index 4 cannot be stored .* SQLite allows"):
        sync.map_settled(job, [1, 2, 3, 4, 10**5], checkpoint=kept)
    assert len(list(kept.results())) == 4
