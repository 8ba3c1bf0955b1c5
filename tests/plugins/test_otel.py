import json
import threading
from contextlib import suppress

import anyio
import httpx
import prometheus_client
import pytest
from helpers import Probe, background, boom, echo
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client.parser import text_string_to_metric_families

from runpool import (
    Adaptive,
    Limiter,
    Queue,
    Rejected,
    Retry,
    RetryAfter,
    check_response,
    for_each,
    map_settled,
    sync,
)
from runpool.httpx import AsyncTransport, Transport
from runpool.otel import instrument
from runpool.redis import StoreUnavailable

TWICE = Retry(2, on=Exception, backoff=0)


@pytest.fixture
def sdk():
    def read():
        data = reader.get_metrics_data()
        return {
            (metric.name.removeprefix("runpool."), *point.attributes.values()): (
                (point.count, point.sum) if metric.unit == "s" else point.value
            )
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            for point in metric.data.data_points
        }

    provider = MeterProvider([reader := InMemoryMetricReader()])
    yield provider, read
    provider.shutdown()


async def test_every_figure_and_no_key(clock, sdk):
    (provider, read), limit = sdk, Limiter(1, max_pending=2)
    undo = instrument(limit, name="api", meter_provider=provider)
    async with background() as tasks:
        for n in range(4):
            await tasks.start(n, limit.run, anyio.sleep, 2, key=f"secret {n}")
        levels = [read()[name, "api"] for name in ("job.active", "job.pending", "slot.limit")]
        tasks.scopes[2].cancel()
    with suppress(ValueError):
        await limit.run(boom, retry=Retry(2))
    assert levels == [1, 2, 1] and isinstance(tasks.errors[3], Rejected)
    undo()
    await limit.run(echo)
    assert read() == {
        ("job.ended", "api", "succeeded"): 2,
        ("job.ended", "api", "cancelled"): 1,
        ("job.ended", "api", "failed", "ValueError"): 1,
        ("job.retries", "api", "ValueError"): 1,
        ("job.refusals", "api", "full"): 1,
        ("job.wait.duration", "api"): (4, pytest.approx(2)),
        ("job.run.duration", "api"): (2, 4),
        ("job.run.duration", "api", "ValueError"): (2, 0),
    }


@pytest.fixture
def watch(sdk):
    """Instruments a source, and gives it back."""

    def watch(source):
        undo.append(instrument(source, "api", sdk[0]))
        return source

    undo = []
    yield watch
    for each in undo:
        each()


def counts(sdk):
    """Those of jobs and attempts that have ended, by metric and attributes."""
    return {
        (metric, *rest): value[0] if isinstance(value, tuple) else value
        for (metric, _, *rest), value in sdk[1]().items()
        if metric in ("job.ended", "job.retries", "job.run.duration")
    }


def one_failure(error_type, attempts):
    retries = {("job.retries", error_type): attempts - 1} if attempts > 1 else {}
    return {
        ("job.ended", "failed", error_type): 1,
        ("job.run.duration", error_type): attempts,
        **retries,
    }


def status_error(status):
    request = httpx.Request("GET", "http://example.invalid/secret")
    with pytest.raises(httpx.HTTPStatusError) as caught:
        check_response(httpx.Response(status, request=request))
    return caught.value


@pytest.mark.parametrize("way", ["run", "wrapper", "map", "queue"])
@pytest.mark.parametrize(
    ("error", "error_type"),
    [
        (ValueError("secret"), "ValueError"),
        (json.JSONDecodeError("secret", "", 0), "json.decoder.JSONDecodeError"),
        (httpx.ConnectError("secret"), "httpx.ConnectError"),
        (Rejected("full"), "runpool.Rejected"),
        (StoreUnavailable("secret"), "runpool.redis.StoreUnavailable"),
        (status_error(404), "404"),
        (status_error(429), "429"),
        (httpx.HTTPStatusError("no reply", request=None, response=None), "httpx.HTTPStatusError"),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [KeyError()])]), "KeyError"),
        (ExceptionGroup("", [status_error(500), status_error(502)]), "ExceptionGroup"),
    ],
)
async def test_a_failure_has_its_error_type(clock, sdk, watch, way, error, error_type):
    async def job(item):
        raise error

    if way == "queue":
        async with Queue(1, retry=TWICE, on_error=lambda *_: None) as queue:
            watch(queue).add(job, 0)
    elif way == "map":
        await map_settled(job, [0], limiter=watch(Limiter(1)), retry=TWICE)
    else:
        limit = watch(Limiter(1))
        with pytest.raises(type(error)):
            await (limit.run(job, 0, retry=TWICE) if way == "run" else limit(job, retry=TWICE)(0))
    assert counts(sdk) == one_failure(error_type, 2)


async def test_a_block_that_raises_and_a_job_that_times_out(clock, sdk, watch):
    limit = watch(Limiter(1))
    with suppress(RetryAfter):
        async with limit:
            raise RetryAfter("the server answered 429")
    with suppress(TimeoutError):
        await limit.run(anyio.sleep_forever, timeout=1)
    assert counts(sdk) == one_failure("runpool.RetryAfter", 1) | one_failure("TimeoutError", 1)


async def test_a_job_that_recovers_or_is_cancelled_has_no_error_type(clock, sdk, watch):
    async def job():
        if errors:
            raise errors.pop()

    limit, errors = watch(Limiter(1)), [KeyError()]
    await limit.run(job, retry=TWICE)
    with anyio.move_on_after(1):
        await limit.run(anyio.sleep_forever)
    assert counts(sdk) == {
        ("job.ended", "succeeded"): 1,
        ("job.ended", "cancelled"): 1,
        ("job.retries", "KeyError"): 1,
        ("job.run.duration", "KeyError"): 1,
        ("job.run.duration",): 2,
    }


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("attempts", [1, 2])
@pytest.mark.parametrize(
    ("status", "headers"),
    [(429, {"Retry-After": "0"}), (503, {"Retry-After": "0"}), (502, {})],
)
async def test_a_transport_gives_the_status(clock, sdk, watch, blocking, attempts, status, headers):
    inner = httpx.MockTransport(lambda _: httpx.Response(status, headers=headers, text="404"))
    retry, url = TWICE if attempts > 1 else None, "http://example.invalid"
    if blocking:
        httpx.Client(transport=Transport(watch(sync.Limiter(1)), inner, retry)).get(url)
    else:
        await httpx.AsyncClient(transport=AsyncTransport(watch(Limiter(1)), inner, retry)).get(url)
    assert counts(sdk) == one_failure(str(status), attempts)


async def test_several_sources_on_one_provider_and_none_on_another(clock, sdk):
    (provider, read), other = sdk, MeterProvider()
    async with Queue(3) as queue:
        named = [
            (queue, "queue"),
            (sync.Limiter(4), "two"),
            (Limiter(5), "two"),
            (Limiter(), "free"),
        ]
        undo = [instrument(source, name, provider) for source, name in named]
        undo.append(instrument(Limiter(9), "elsewhere", other))
        limits = {name: value for (metric, name), value in read().items() if metric == "slot.limit"}
    for each in undo:
        each()
    assert limits == {"queue": 3, "two": 9}


async def test_prometheus_scrapes_from_another_thread_while_a_batch_runs(two_backends):
    def scrape():
        text = httpx.get(f"http://127.0.0.1:{server.server_port}", trust_env=False).text
        families = text_string_to_metric_families(text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def keep_scraping():
        while len(scrapes) < 5:
            if (found := scrape()).get("runpool_job_active"):
                scrapes.append(found)

    def items():
        while scraper.is_alive():
            yield 0

    provider, limit, scrapes = (
        MeterProvider([PrometheusMetricReader()]),
        Limiter(Adaptive(max=9)),
        [],
    )
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    undo = instrument(limit, "upstream", provider)
    try:
        (scraper := threading.Thread(target=keep_scraping)).start()
        await for_each(probe := Probe(0.002), items(), limiter=limit)
        last = scrape()
    finally:
        undo()
        server.shutdown()
        server.server_close()
        provider.shutdown()
    assert len(scrapes) == 5 and all(1 <= each["runpool_slot_limit"] <= 9 for each in scrapes)
    assert last["runpool_job_ended_total"] == len(probe.starts)
    assert last["runpool_job_run_duration_seconds_count"] == len(probe.starts)


def test_bad_input():
    with pytest.raises(TypeError, match="must be a limiter or a Queue"):
        instrument("upstream")
    with pytest.raises(TypeError, match="name must be some text"):
        instrument(Limiter(), MeterProvider())
