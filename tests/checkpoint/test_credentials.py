"""Credentials that a failure or a response carries in a less obvious place."""

import os

import httpx
import pytest
import requests
from loopback import serve

from runpool import Checkpoint, sync
from runpool._base.credentials import without_credentials

SERVICE_API_KEY = "hunter-one"


@pytest.mark.parametrize("version", [None, 1])
def test_a_key_that_the_job_does_not_read_itself(version, tmp_path):
    def ask(said):
        raise ValueError(f"{said} is revoked")

    kept = Checkpoint(tmp_path / "db", version=version)
    sync.map_settled(ask, [SERVICE_API_KEY], checkpoint=kept)
    assert next(kept.failures()).message == "*** is revoked"


def test_a_token_that_may_be_a_setting_is_still_kept_out_of_a_message(tmp_path):
    def ask(_, acme_token="hunter-two"):
        raise ValueError(f"{acme_token} is revoked")

    sync.map_settled(ask, [1], checkpoint=(kept := Checkpoint(tmp_path / "db")))
    assert next(kept.failures()).message == "*** is revoked"


def test_the_password_of_a_url_that_the_job_reads(tmp_path):
    def ask(said, database="postgresql://me:hunter-three@localhost/db"):
        raise ValueError(f"{said} is wrong for {len(database)}")

    sync.map_settled(ask, ["hunter-three"], checkpoint=(kept := Checkpoint(tmp_path / "db")))
    assert next(kept.failures()).message.startswith("*** is wrong")


@pytest.mark.parametrize(
    "text", ["x-api-key: hunter2", "Authorization: Token hunter2", "[(b'x-api-key', b'hunter2')]"]
)
def test_a_header_in_a_message(text):
    assert without_credentials(text) == text.replace("hunter2", "***")


@pytest.mark.parametrize("text", ["Invalid token: expired", "missing ['password', 'email']"])
def test_ordinary_words_stay_in_a_message(text):
    assert without_credentials(text) == text


@pytest.mark.parametrize("query", ["key", "sig", "X-Amz-Signature", "api_key"])
def test_a_key_in_a_url_that_is_redirected_to(query, tmp_path):
    def serve(request):
        location = {"location": f"/new?page=2&{query}=hunter2"}
        return httpx.Response(200) if request.url.query else httpx.Response(302, headers=location)

    kept = Checkpoint(tmp_path / "db")
    with httpx.Client(transport=httpx.MockTransport(serve), follow_redirects=True) as client:
        sync.map_concurrent(client.get, ["http://localhost/old"], checkpoint=kept)
    assert b"hunter2" not in kept.path.read_bytes()
    assert next(kept.results())[1].url == "http://localhost/new?page=2"


@pytest.mark.parametrize("library", [httpx, requests], ids=lambda each: each.__name__)
def test_a_known_key_anywhere_in_the_request_of_a_response(library, tmp_path, monkeypatch):
    def job(how):
        key = os.environ["WEATHER_API_KEY"]
        options = {how: {"appid": key, "city": "Oslo"}}
        return library.post(f"{server.url}/bot{key}/send", **options)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("WEATHER_API_KEY", "hunter/two+2=")
    kept, ways = Checkpoint(tmp_path / "db"), ["params", "json", "data", "headers"]
    with serve(lambda *_: (200, "sunny", {})) as server:
        live = sync.map_concurrent(job, ways, concurrency=1, checkpoint=kept)
    assert b"hunter" not in kept.path.read_bytes() and "hunter" in str(live[0].url)
    stored = [response for _, response in kept.results()]
    assert [each.text for each in stored] == ["sunny"] * 4 and "city=Oslo" in str(stored[0].url)
