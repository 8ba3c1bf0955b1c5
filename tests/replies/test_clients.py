"""What runpool makes of the errors that real clients raise against a server on loopback."""

import json
import socket
import ssl
import threading
import time

import httpx
import pytest
import requests
import trustme
from http_clients import CLIENTS
from loopback import Server, serve
from redis_servers import free_port

from runpool import Retry, check_response, sync
from runpool._base.replies.errors import read_error
from runpool._base.replies.services import Meaning

JSON = {"Content-Type": "application/json"}


def meaning_of(name, url, timeout=10, **options):
    with pytest.raises(Exception) as raised:
        CLIENTS[name](url, timeout, **options)
    return read_error(raised.value)[:2]


@pytest.mark.parametrize("name", CLIENTS)
def test_statuses(name):
    with serve(lambda *_: (status, "{}", JSON | headers)) as server:
        for status, headers, expected in [  # noqa: B007
            (429, {"Retry-After": 7}, (Meaning.REFUSAL, 7)),
            (529, {}, (Meaning.TROUBLE, None)),
            (404, {}, (Meaning.BAD_ITEM, None)),
        ]:
            assert meaning_of(name, server.url) == expected
        status = 200
        assert CLIENTS[name](server.url, 10) is not None


@pytest.mark.parametrize("name", ["httpx", "httpx2", "requests", "openai", "anthropic"])
def test_an_errors_body_is_read(name):
    body = json.dumps({"error": {"message": "No.", "code": "insufficient_quota"}})
    with serve(lambda *_: (429, body, JSON)) as server:
        assert meaning_of(name, server.url) == (Meaning.NO_CREDIT, None)


def test_aws_throttles_with_a_400():
    body = json.dumps({"__type": "com.amazonaws.dynamodb.v20120810#ThrottlingException"})
    with serve(lambda *_: (400, body, {"x-amz-retry-after": 1500})) as server:
        assert meaning_of("botocore", server.url) == (Meaning.REFUSAL, 1.5)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("anthropic", "overloaded_error", Meaning.TROUBLE),
        ("anthropic", "invalid_request_error", Meaning.UNKNOWN),
        ("openai", "server_error", Meaning.TROUBLE),
    ],
)
def test_an_error_in_mid_stream(name, kind, expected):
    event = json.dumps({"type": "error", "error": {"type": kind, "message": "Overloaded"}})
    text = "event: error\n" * (name == "anthropic") + f"data: {event}\n\n"
    with serve(lambda *_: (200, text, {"Content-Type": "text/event-stream"})) as server:
        assert meaning_of(name, server.url, stream=True) == (expected, None)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_connection_that_fails_drops_or_times_out(name):
    def answer(sent):
        with listener.accept()[0] as connection:
            connection.recv(9999)
            time.sleep(0.02)
            connection.sendall(sent)

    trouble = Meaning.TROUBLE, None
    assert meaning_of(name, f"http://127.0.0.1:{free_port()}") == trouble
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for sent in (b"", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nhalf"):
            threading.Thread(target=answer, args=[sent]).start()
            assert meaning_of(name, url) == trouble
        assert meaning_of(name, url, timeout=0.05) == trouble


@pytest.mark.parametrize("name", CLIENTS)
def test_a_bad_certificate(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with Server(None) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request).start()
        assert meaning_of(name, server.url.replace("http", "https")) == (Meaning.BAD_ITEM, None)


@pytest.mark.parametrize("library", [httpx, requests])
def test_a_proxy_that_wants_a_login(library):
    def refuse():
        with listener.accept()[0] as connection:
            connection.recv(9999)
            connection.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse).start()
        proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = {"proxy": proxy} if library is httpx else {"proxies": {"https": proxy}}
        with pytest.raises((httpx.ProxyError, requests.exceptions.ProxyError)) as raised:
            library.get(proxy.replace("http", "https"), **options)
    assert read_error(raised.value).meaning is Meaning.BAD_ITEM


def test_a_body_that_has_not_been_read_is_left_for_the_caller():
    with serve(lambda _: (429, "words", {})) as server, requests.Session() as session:
        session.trust_env = False
        with pytest.raises(requests.HTTPError) as raised:
            check_response(response := session.get(server.url, stream=True))
        assert read_error(raised.value).meaning is Meaning.REFUSAL
        assert response.raw.read() == b"words"


@pytest.mark.parametrize(("on", "calls"), [(None, 1), (Exception, 3)])
def test_a_404_is_retried_only_if_on_says_so(on, calls):
    with serve(lambda path: seen.append(path) or (404, "", {})) as server:
        seen, retry = [], Retry(on=on, backoff=0)
        with pytest.raises(httpx.HTTPStatusError):
            sync.map_concurrent(lambda url: CLIENTS["httpx"](url, 10), [server.url], retry=retry)
    assert len(seen) == calls


async def test_check_response_names_a_missing_await(clock):
    async def get(): ...

    with pytest.raises(TypeError, match="got coroutine: await the call first"):
        check_response(call := get())
    call.close()
    for other in ("text", {"a": 1}, None):
        with pytest.raises(TypeError, match="must be an HTTP client's response"):
            check_response(other)
