"""Read by mypy and pyright, never run. Each `type: ignore` marks an error that both must find."""

import json
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from datetime import timedelta
from typing import assert_type

import anyio
import httpx
import httpx2
import trio
from outcome import Error, Value
from tqdm import tqdm

import runpool
import runpool.httpx
import runpool.httpx2
import runpool.otel
from runpool import Bucket, Group, Job, Limiter, Queue, Rate, Retry, RunningJob, Settled
from runpool.redis import RedisLimiter

limit = Limiter(5, rate=[Rate(100, per=timedelta(minutes=1)), Bucket(9, unit="tokens")])
Limiter(anyio.CapacityLimiter(1))
Limiter(trio.CapacityLimiter(1))
urls = ["a", "b"]


async def size(url: str, *, head: bool = False) -> int:
    return len(url) + head


def blocking_size(url: str, *, head: bool = False) -> int:
    return len(url) + head


async def more_urls() -> AsyncIterator[str]:
    yield "c"


def record(settled: Settled[str, int]) -> None:
    assert_type(settled.index, int)
    assert_type(settled.item, str)
    assert_type(settled.outcome, Value[int] | Error)


async def endings() -> None:
    stop = runpool.Stop()
    outcomes = await runpool.map_settled(size, urls, stop=stop)
    as_before: list[Value[int] | Error] = outcomes
    as_before += runpool.sync.map_settled(size, urls, stop=stop)
    assert_type(outcomes[0], Value[int] | Error)
    assert_type(outcomes.values(), list[int | None])
    assert_type(outcomes.values(default=""), list[int | str])
    assert_type(outcomes.errors(), dict[int, BaseException])
    assert_type(outcomes.summary(), str)
    outcomes.raise_errors()
    stop.request(grace=25)
    assert_type(stop.requested, bool)


async def maps() -> None:
    assert_type(await runpool.map_concurrent(size, urls, on_settled=record), list[int])
    assert_type(await runpool.map_concurrent(lambda url: size(url), more_urls()), list[int])
    assert_type(await runpool.map_settled(size, urls, key=str.lower), runpool.Outcomes[int])
    assert_type(await runpool.for_each(size, urls, cancel_scope=trio.CancelScope()), None)
    await runpool.for_each(size, urls, cost=lambda url: {"tokens": len(url)}, weight=len)
    async with runpool.stream_concurrent(size, urls, buffer=3) as sizes:
        async for each in sizes:
            assert_type(each, int)
    async with runpool.stream_settled(size, more_urls(), ordered=False) as results:
        assert_type(await anext(results), Settled[str, int])

    await runpool.map_concurrent(size, [1, 2])  # type: ignore[arg-type]
    await runpool.for_each(urls, size)  # type: ignore[arg-type]
    await runpool.for_each(blocking_size, urls)  # type: ignore[arg-type]
    await runpool.for_each(size, urls, concurency=3)  # type: ignore[call-arg]
    await runpool.for_each(size, urls, concurrency="3")  # type: ignore[arg-type]
    await runpool.for_each(size, urls, retry=3)  # type: ignore[arg-type]
    await runpool.for_each(size, urls, ordered=False)  # type: ignore[call-arg]


class Client:
    @limit
    async def get(self, url: str) -> bytes:
        return url.encode()

    @limit(priority=1, retry=Retry(on=OSError, deadline=60))
    async def post(self, url: str, *, body: bytes) -> bool:
        return url.encode() == body


async def limiter() -> None:
    assert_type(await limit(size)("a", head=True), int)
    assert_type(await limit(size, timeout=3)("a"), int)
    assert_type(await limit.run(size, "a", priority=2), int)
    assert_type(await Client().get("a"), bytes)
    assert_type(await Client().post("a", body=b""), bool)
    async with limit.slot(key="host") as job:
        assert_type(job, RunningJob)
    async with limit:
        assert_type(runpool.current_job().attempt, int)
    limit.subscribe(lambda event: assert_type(event.run_time, float | None))

    await limit(size)(1)  # type: ignore[arg-type]
    await limit.run(size, 1)  # type: ignore[arg-type]
    await limit.run(size, "a", priorty=2)  # type: ignore[call-arg]
    await Client().post("a")  # type: ignore[call-arg]
    limit(size, timout=3)  # type: ignore[call-overload]
    limit.concurrency = "3"  # type: ignore[assignment]


async def queue() -> None:
    async with Queue(3, on_error=lambda job, error: print(job.id, error)) as queue:
        job = assert_type(queue.add(size, "a", id=1), Job[int])
        job.priority = 2
        assert_type(await job, int)
        assert_type(await (await queue.put(size, "a")), int)
        group: Group[int] = queue.group()
        assert_type(group.add(size, "a"), Job[int])
        assert_type(await group.add_all([lambda: size("a")]), list[int])
        assert_type(await group.settled(), list[Value[int] | Error])
        assert_type((await queue.wait_until(lambda stats: stats.paused)).mean_wait, float)

        queue.add(size, 1)  # type: ignore[arg-type]
        queue.add(size, "a", frnt=True)  # type: ignore[call-arg]
        group.add(Client().get, "a")  # type: ignore[arg-type]
    Queue(overflow="drop")  # type: ignore[arg-type]


async def blocking() -> None:
    assert_type(await runpool.in_thread(blocking_size)("a", head=True), int)
    assert_type(await runpool.map_concurrent(runpool.in_process(blocking_size), urls), list[int])
    assert_type(runpool.sync.map_concurrent(size, urls), list[int])
    assert_type(runpool.sync.map_concurrent(blocking_size, urls), list[int])
    assert_type(runpool.sync.map_settled(size, urls), runpool.Outcomes[int])
    assert_type(runpool.sync.map_settled(blocking_size, urls), runpool.Outcomes[int])

    await runpool.in_thread(blocking_size)(1)  # type: ignore[arg-type]
    runpool.sync.for_each(size, urls, cancel_scope=anyio.CancelScope())  # type: ignore[call-overload]


async def pushback(caps: dict[str, int]) -> None:
    adaptive = runpool.Adaptive(max=50, on=OSError)
    tuned = runpool.Limiter(
        adaptive, per_key=caps.get, breaker=runpool.Breaker(on=OSError), max_pending=9, max_wait=1
    )
    tuned.per_key, tuned.concurrency = adaptive, adaptive
    tuned.pause(1, key="a")
    assert_type(await runpool.Limiter(4, fair=True).run(size, urls[0], key="a"), int)
    assert_type(tuned.concurrency, float)
    assert_type(await runpool.map_concurrent(size, urls, concurrency=adaptive), list[int])
    assert_type(runpool.RetryAfter.from_headers({"Retry-After": "1"}).seconds, float)

    runpool.Breaker(503)  # type: ignore[arg-type]
    tuned.max_concurrency = 3  # type: ignore[attr-defined]


async def checkpoints() -> None:
    kept = runpool.Checkpoint("run.db", id=len, ignore=["cache"], on_change="keep", codec=json)
    assert_type(await runpool.map_concurrent(size, urls, checkpoint=kept), list[int])
    assert_type(runpool.sync.map_concurrent(size, urls, checkpoint="run.db"), list[int])

    assert_type(runpool.Checkpoint("run.db", version=("v", 2)).forget(urls), int)
    assert_type([(each.error, each.attempts) for each in kept.failures()], list[tuple[str, int]])

    runpool.Checkpoint("run.db", on_change="ignore")  # type: ignore[arg-type]


async def plug_ins(bar: "tqdm[None]") -> None:
    for_threads = runpool.sync.Limiter(3)
    httpx.AsyncClient(transport=runpool.httpx.AsyncTransport(limit, retry=runpool.Retry()))
    assert_type(runpool.check_response(httpx.Response(200)), httpx.Response)
    httpx.Client(transport=runpool.httpx.Transport(for_threads, key=None))
    httpx2.AsyncClient(transport=runpool.httpx2.AsyncTransport(limit))
    httpx2.Client(transport=runpool.httpx2.Transport(for_threads))
    assert_type(runpool.otel.instrument(limit, name="upstream")(), None)
    async with runpool.stream_settled(size, urls, progress=bar) as results:
        async for each in results:
            assert_type(each.value, int)
            assert_type(each.error, BaseException | None)
            if isinstance(each.error, runpool.Rejected):
                print(each.error.reason)

    runpool.httpx.Transport(limit)  # type: ignore[arg-type]


def threads(executor: Executor) -> None:
    shared = runpool.sync.Limiter(3)
    assert_type(shared(blocking_size)("a", head=True), int)
    assert_type(shared(priority=1)(blocking_size)("a"), int)
    assert_type(shared.run(blocking_size, "a"), int)
    with shared, shared.slot() as job:
        assert_type(job.attempt, int)
    remote = runpool.in_executor(executor, blocking_size)
    assert_type(anyio.run(remote, "a"), int)
    with runpool.sync.stream_concurrent(size, urls, limiter=shared, buffer=9) as sizes:
        assert_type(next(sizes), int)
    with runpool.sync.RedisLimiter.connect("redis://", name="api", on_outage=shared) as fleet:
        assert_type(fleet.statistics().active, int)
        with runpool.sync.stream_settled(blocking_size, urls, limiter=fleet) as results:
            assert_type(next(results).item, str)

    shared.run(blocking_size, "a", timeout=3)  # type: ignore[call-arg]


async def batches() -> None:
    async def sizes(texts: list[str]) -> list[int]:
        return []

    async def some_fail(texts: list[str]) -> list[int | Exception]:
        return []

    async def insert(rows: list[str]) -> None: ...

    one = runpool.batched(sizes, 100, cost=lambda text: {"bytes": len(text)}, max_cost={"bytes": 9})
    assert_type(await one("a"), int)
    assert_type(await runpool.map_concurrent(one, urls), list[int])
    assert_type(runpool.sync.map_concurrent(one, urls), list[int])
    assert_type(await runpool.batched(some_fail, 9, wait=1, limiter=limit, split=True)("a"), int)
    assert_type(await runpool.batched(insert, 9, split=(KeyError, OSError))("a"), None)

    await one(1)  # type: ignore[arg-type]


async def redis() -> None:
    async with RedisLimiter.connect("redis://", name="api", on_outage=limit) as shared:
        assert_type(await shared(size)("a"), int)
        assert_type(await runpool.map_concurrent(size, urls, limiter=shared), list[int])
        assert_type((await shared.statistics()).active, int)
    RedisLimiter.connect("redis://", name="api", on_outage="ignore")  # type: ignore[arg-type]
