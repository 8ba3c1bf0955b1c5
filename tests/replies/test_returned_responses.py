"""A job that returns a response, as `client.get` does, and has no function of the user's."""

import dataclasses
import threading
from collections import Counter
from functools import partial

import aiohttp
import anyio
import httpx
import pytest
import requests
from helpers import idle
from loopback import serve
from loops import now
from starlette.responses import Response as ServersResponse
from sweep import WAYS, cancel_after, sweep

from runpool import (
    Adaptive,
    Breaker,
    Checkpoint,
    Limiter,
    Queue,
    Retry,
    map_concurrent,
    map_settled,
    sync,
)
from runpool.httpx import AsyncTransport

QUICK = Retry(backoff=0)


class Site:
    """`status(item, how many times it has been asked for)` gives a reply's status."""

    def __init__(self, status):
        self.status, self.asked = status, Counter()
        self.client = httpx.AsyncClient(transport=httpx.MockTransport(self), base_url="http://a")

    async def __call__(self, request):
        self.asked[item := int(request.url.path[1:])] += 1
        status = self.status(item, self.asked[item])
        await anyio.sleep(0.1)
        return httpx.Response(status, headers={"Location": "/0"}, text=f"page {item}")


def paths(count):
    return [f"/{n}" for n in range(count)]


def statuses(responses):
    return [each.status_code for each in responses]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("way", ["adaptive", "breaker", "wrapper", "queue"])
async def test_an_outage_loses_nothing(clock, way, status):
    get, limit = (
        Site(lambda *_: status if 0.3 < now() < 40 else 200).client.get,
        Limiter(8, breaker=Breaker()),
    )
    if way == "queue":
        async with Queue(limiter=limit, retry=Retry()) as queue:
            jobs = [queue.add(get, path) for path in paths(100)]
        responses = [await job for job in jobs]
    elif way == "wrapper":
        responses = await map_concurrent(limit(get, retry=Retry()), paths(100))
    else:
        options = {"concurrency": Adaptive()} if way == "adaptive" else {"limiter": limit}
        responses = await map_concurrent(get, paths(100), retry=Retry(), **options)
    assert statuses(responses) == [200] * 100


@pytest.mark.parametrize("breaker", [None, Breaker()])
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_the_last_response_is_the_value(clock, breaker, is_wrapped):
    site, limit = (
        Site(lambda item, _: {1: 500, 2: 404, 9: 503}.get(item, 200)),
        Limiter(2, breaker=breaker),
    )
    if is_wrapped:
        responses = await map_concurrent(limit(site.client.get, retry=Retry()), paths(10))
    else:
        responses = await map_concurrent(site.client.get, paths(10), limiter=limit, retry=Retry())
    assert statuses(responses) == [200, 500, 404, *[200] * 6, 503] and responses[1].text == "page 1"
    assert site.asked[1] >= 3 and site.asked[2] == 1 and idle(limit)


@pytest.mark.parametrize(("status", "calls"), [(500, 1), (503, 1), (429, 3)])
async def test_a_post_is_repeated_only_after_a_refusal(clock, status, calls):
    site = Site(lambda *_: status)
    assert statuses(await map_concurrent(site.client.post, ["/1"], retry=Retry())) == [status]
    assert site.asked == {1: calls}


async def test_nor_is_one_that_was_redirected_to_a_get(clock):
    site = Site(lambda item, _: 303 if item else 500)
    await map_concurrent(partial(site.client.post, follow_redirects=True), ["/1"], retry=Retry())
    assert site.asked == {1: 1, 0: 1}


@pytest.mark.parametrize("options", [{}, {"retry": Retry(on=Exception)}], ids=["nothing", "on"])
async def test_it_is_not_read_unless_something_understands_http(clock, options):
    site = Site(lambda *_: 503)
    assert statuses(await map_concurrent(site.client.get, ["/1"], **options)) == [503]
    assert site.asked == {1: 1}


async def test_nor_if_a_transport_has_read_it(clock):
    site = Site(lambda *_: 503)
    transport = AsyncTransport(Limiter(), httpx.MockTransport(site), Retry(2))
    async with httpx.AsyncClient(transport=transport) as client:
        assert statuses(await map_concurrent(client.get, ["http://a/1"], retry=Retry())) == [503]
    assert site.asked == {1: 2}


@dataclasses.dataclass
class OwnResponse:
    status_code: int
    headers: dict = dataclasses.field(default_factory=dict)

    def raise_for_status(self): ...


@pytest.mark.parametrize("kind", [OwnResponse, ServersResponse])
async def test_nor_if_it_is_the_programs_own_or_a_servers(clock, kind):
    async def job(item):
        calls.append(item)
        return kind(status_code=429)

    calls = []
    await map_concurrent(job, [1], retry=Retry())
    assert calls == [1]


@pytest.mark.parametrize("options", [{}, {"retry": QUICK}], ids=["nothing", "retry"])
async def test_a_checkpoint_records_it_as_a_failure(two_backends, options, tmp_path):
    site = Site(lambda item, _: [200, 404, 429][item] if is_busy else 200)
    run = partial(map_concurrent, site.client.get, paths(3), **options)
    kept, is_busy = Checkpoint(tmp_path / "db", version=1), True
    assert statuses(await run(checkpoint=kept)) == [200, 404, 429]
    assert [(each.id, each.message) for each in kept.failures()] == [
        (2, "the server answered 429 page 2")
    ]
    is_busy = False
    assert statuses(await run(checkpoint=kept)) == [200, 404, 200]


@pytest.mark.parametrize(("backend", "way"), WAYS[::2])
def test_cancelled_at_any_step(backend, way):
    async def trial(steps):
        site, limit = Site(lambda _, times: 503 if times < 3 else 200), Limiter(1)
        get = limit(site.client.get, retry=QUICK)
        finished = await cancel_after(steps, way, lambda: map_settled(get, paths(2)))
        assert idle(limit)
        return finished

    sweep(backend, trial)


# Real connections


@pytest.fixture
def flaky(monkeypatch):
    """Each page fails twice, with a body that is too large to come with its headers."""

    def respond(path, *_):
        with lock:
            asked[path] += 1
        return (200, "ok", {}) if asked[path] > 2 and path != "/0" else (503, "x" * 2**20, {})

    monkeypatch.setenv("no_proxy", "*")
    asked, lock = Counter(), threading.Lock()
    with serve(respond) as server:
        yield [server.url + path for path in paths(6)]


@pytest.mark.parametrize("way", ["map", "wrapper"])
def test_requests_leaks_no_connection(way, flaky):
    with requests.Session() as session:
        # A leak would block the next request for ever.
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=6, pool_block=True))
        get = partial(session.get, stream=True)
        if way == "map":
            responses = sync.map_concurrent(get, flaky, retry=QUICK)
        else:
            responses = [*map(sync.Limiter()(get, retry=QUICK), flaky)]
        assert [len(each.content) for each in responses] == [2**20] + [2] * 5


async def test_httpx_leaks_no_connection(two_backends, flaky):
    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=6)) as client:
        sent = [client.build_request("GET", url) for url in flaky]
        responses = await map_concurrent(partial(client.send, stream=True), sent, retry=QUICK)
        assert [len(await each.aread()) for each in responses] == [2**20] + [2] * 5


def test_aiohttp_leaks_no_connection(flaky):
    async def main():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=6)) as session:
            responses = await map_concurrent(session.get, flaky, retry=QUICK, timeout=10)
            return [len(await each.read()) for each in responses]

    assert anyio.run(main) == [2**20] + [2] * 5


@pytest.mark.parametrize("is_async", [False, True])
def test_the_readmes_options_against_a_limit(is_async, tmp_path, monkeypatch):
    def respond(path):
        if not free.acquire(blocking=False):
            return 429, "", {"Retry-After": 0.05}
        threading.Event().wait(0.02)
        free.release()
        return 200, path, {}

    async def main():
        async with httpx.AsyncClient() as client:
            return await map_concurrent(client.get, urls, **options)

    monkeypatch.setenv("no_proxy", "*")
    free, kept = threading.Semaphore(2), Checkpoint(tmp_path / "db")
    options = {"concurrency": Adaptive(), "retry": Retry(), "checkpoint": kept}
    with serve(respond) as server, requests.Session() as session:
        urls = [server.url + path for path in paths(40)]
        responses = (
            anyio.run(main) if is_async else sync.map_concurrent(session.get, urls, **options)
        )
    assert statuses(responses) == statuses(dict(kept.results()).values()) == [200] * 40
