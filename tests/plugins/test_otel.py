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

from runpool import Adaptive, Limiter, Queue, Rejected, Retry, for_each, sync
from runpool.otel import instrument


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
        ("job.ended", "api", "failed"): 1,
        ("job.retries", "api", "ValueError"): 1,
        ("job.refusals", "api", "full"): 1,
        ("job.wait.duration", "api"): (4, pytest.approx(2)),
        ("job.run.duration", "api"): (4, 4),
    }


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
