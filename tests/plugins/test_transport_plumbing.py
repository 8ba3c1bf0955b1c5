"""The default inner transport's proxies and connections, and the collection of responses."""

import gc
import importlib
import os
import socket
import sys
import threading
import time
import weakref
from contextlib import ExitStack, suppress

import anyio
import pytest
from loopback import serve
from redis_servers import wait_for

from runpool import Limiter, for_each, sync
from runpool._http import dropped

pytestmark = pytest.mark.turns("httpx")


@pytest.fixture(params=["httpx", "httpx2"])
def httpx(request, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return importlib.import_module(request.param)


def limited(httpx, limit, **options):
    ours = importlib.import_module(f"runpool.{httpx.__name__}")
    if isinstance(limit, Limiter):
        return httpx.AsyncClient(transport=ours.AsyncTransport(limit, **options), timeout=60)
    return httpx.Client(transport=ours.Transport(limit, **options), timeout=60)


@pytest.fixture
def looked_up(monkeypatch, server):
    """Sends every blocking connection to `server`, and lists the hosts that were asked for."""

    def resolve(host, *_, **__):
        hosts.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", server.server_address)]

    hosts = []
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return hosts


URLS = [
    *("http://a.test", "http://www.a.test", "http://aa.test", "http://a.test:81", "https://a.test"),
    *("http://localhost", "http://a.localhost", "http://127.0.0.2:81", "http://[::1]:81"),
]
EXEMPT = [
    *("a.test", "b.test, *", ".a.test,localhost", "*.a.test,127.0.0.0/8,::1"),
    *("A.test:81, 127.0.0.2,", "http://a.test"),
]


@pytest.mark.parametrize(
    "environment",
    [
        {"http_proxy": "http://plain.proxy"},
        {"HTTPS_PROXY": "secure.proxy:3128", "all_proxy": "http://any.proxy"},
        *({"all_proxy": "http://any.proxy", "no_proxy": hosts} for hosts in EXEMPT),
    ],
    ids=lambda environment: " ".join(environment.values()),
)
def test_a_request_goes_where_a_plain_clients_does(httpx, environment, looked_up, monkeypatch):
    def first_hops(client):
        looked_up.clear()
        with client:
            for url in URLS:
                with suppress(httpx.TransportError):  # the server speaks neither TLS nor CONNECT
                    client.get(url, timeout=0.1 if url.startswith("https") else 60)
        return dict(zip(URLS, looked_up, strict=True))

    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert first_hops(limited(httpx, sync.Limiter())) == first_hops(httpx.Client(verify=False))


@pytest.mark.parametrize("trust_env", [True, False])
async def test_trust_env_says_whether_to_use_the_proxy(
    two_backends, httpx, server, monkeypatch, trust_env
):
    with serve(lambda path: (200, "proxied", {})) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        async with limited(httpx, Limiter(), trust_env=trust_env) as client:
            assert (await client.get(server.url)).text == ("proxied" if trust_env else "page /")


def test_a_proxy_that_cannot_be_used_is_refused_at_once(httpx, monkeypatch):
    monkeypatch.setenv("https_proxy", "gopher://127.0.0.1")
    with pytest.raises(ValueError, match="proxy"):
        limited(httpx, sync.Limiter())


def watch_connections(server):
    """Return a list that gains the server's end of each connection."""

    def accept(connection, address):
        connections.append(connection)
        return True

    connections, server.verify_request = [], accept
    return connections


def count_open(connections):
    return sum(connection.fileno() != -1 for connection in connections)


def test_idle_origins_are_closed_but_not_one_that_is_being_read(httpx, server, looked_up):
    connections = watch_connections(server)
    with limited(httpx, sync.Limiter()) as client, client.stream("GET", "http://a.test") as held:
        for number in range(50):
            client.get(f"http://{number}.test")
            client.get("http://often.test")
        wait_for(lambda: count_open(connections) == 20 + 1)
        assert held.read() == b"page /" and looked_up.count("often.test") == 1
    wait_for(lambda: not count_open(connections))


async def test_the_async_transport_closes_idle_origins(two_backends, httpx, server, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    connections = watch_connections(server)
    async with limited(httpx, Limiter()) as client:
        await for_each(client.get, [f"http://{n}.test:{server.server_port}" for n in range(50)])
        await anyio.to_thread.run_sync(wait_for, lambda: count_open(connections) == 20)
    await anyio.to_thread.run_sync(wait_for, lambda: not count_open(connections))


def test_many_requests_at_once_to_one_origin_reuse_their_connections(httpx, server):
    connections = watch_connections(server)
    with limited(httpx, sync.Limiter()) as client:
        for _ in range(2):
            with ExitStack() as stack:
                streams = [client.stream("GET", server.url) for _ in range(50)]
                for response in [stack.enter_context(stream) for stream in streams]:
                    response.read()
    assert len(connections) == 50


def streaming(httpx):
    return httpx.MockTransport(lambda _: httpx.Response(200, content=iter([b"a", b"b"])))


def test_a_reader_that_pauses_causes_no_collection(httpx, monkeypatch):
    collections, limit = [], sync.Limiter(1)
    monkeypatch.setattr(dropped.gc, "collect", lambda: collections.append(None))
    with limited(httpx, limit, transport=streaming(httpx)) as client:
        waiter = threading.Thread(target=client.get, args=["http://a.test"])
        with client.stream("GET", "http://a.test") as response:
            waiter.start()
            for _ in response.iter_raw():
                time.sleep(0.3)
        waiter.join()
    assert not collections


def python_calls_while_collecting(responses):
    """Let go of the only response in the list, and name the functions which that runs."""
    calls, stream = [], weakref.ref(responses[0].stream)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        responses.clear()
        gc.collect()
    finally:
        sys.setprofile(None)
    assert stream() is None
    return [code.co_qualname for code in calls if "hypothesis" not in code.co_filename]


def test_collecting_a_closed_response_runs_no_code_that_could_swallow_ctrl_c(httpx, server):
    with limited(httpx, sync.Limiter()) as client:
        gc.collect()
        assert python_calls_while_collecting([client.get(server.url)]) == []


async def test_nor_does_collecting_a_closed_async_response(two_backends, httpx, server):
    async with limited(httpx, Limiter()) as client:
        responses = [await client.get(server.url)]
        gc.collect()
        assert python_calls_while_collecting(responses) == []


def test_the_default_inner_transport_keeps_connections_alive(httpx, server):
    ours = importlib.import_module(f"runpool.{httpx.__name__}")
    transport = ours.Transport(sync.Limiter(), trust_env=False)
    with httpx.Client(transport=transport) as client, client.stream("GET", server.url) as response:
        connection = response.extensions["network_stream"].get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
