"""A checkpoint beside the caches that people use instead, and as it grows to a million items."""

import asyncio
import dataclasses
import functools
import gc
import os
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import botocore.session
import diskcache
import joblib
import numpy
import openai
import pandas
import pydantic
from harness import AT_ONCE, HAS_PYARALLEL, table

import runpool
from runpool._checkpoint.job.fingerprint import fingerprint

ITEMS, MILLION, ROUNDS = 10_000, 1_000_000, 5


def answer(item):
    return f"{item:<1000}"


async def job(item):
    await asyncio.sleep(0)
    return answer(item)


async def with_checkpoint(folder, items):
    return await runpool.map_concurrent(job, items, concurrency=AT_ONCE, checkpoint=folder / "db")


async def with_diskcache(folder, items):
    async def cached(item):
        if (value := cache.get(item)) is None:
            cache.set(item, value := await job(item))
        return value

    with diskcache.Cache(folder) as cache:
        return await runpool.map_concurrent(cached, items, concurrency=AT_ONCE)


async def with_joblib(folder, items):
    cached = joblib.Memory(folder, verbose=0).cache(job)
    return await runpool.map_concurrent(cached, items, concurrency=AT_ONCE)


async def with_pyarallel(folder, items):
    import pyarallel

    options = {"concurrency": AT_ONCE, "checkpoint": folder / "db"}
    return (await pyarallel.async_parallel_map(job, items, **options)).values()


def both_runs(contender):
    """Microseconds an item for a first run, and for a second that finds everything stored."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            gc.collect()
            began = time.perf_counter()
            results = asyncio.run(contender(Path(folder), range(ITEMS)))
            yield (time.perf_counter() - began) / ITEMS * 1e6
            assert results == list(map(answer, range(ITEMS)))


def against_peers():
    contenders = {"runpool": with_checkpoint, "diskcache": with_diskcache, "joblib": with_joblib}
    if HAS_PYARALLEL:
        contenders["pyarallel"] = with_pyarallel
    rounds = [{name: [*both_runs(way)] for name, way in contenders.items()} for _ in range(ROUNDS)]
    rows = []
    for run, work in enumerate(["first run", "full resume"]):
        times = {name: statistics.median(each[name][run] for each in rounds) for name in contenders}
        rows += [
            [work, name, f"{t:.1f}", f"{times['runpool'] / t:.2f}x"] for name, t in times.items()
        ]
    return table(["work", "contender", "wall µs an item", "runpool / it"], rows)


async def stream(path, count):
    """Return the microseconds an item, and the longest time that the loop was held."""

    async def watch():
        nonlocal longest
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - before)

    longest, watcher, began = 0, asyncio.create_task(watch()), time.perf_counter()
    await asyncio.sleep(0)
    options = {"concurrency": AT_ONCE, "checkpoint": path}
    async with runpool.stream_concurrent(job, range(count), **options) as results:
        async for _ in results:
            pass
    spent = time.perf_counter() - began
    await asyncio.sleep(0.002)
    watcher.cancel()
    return spent / count * 1e6, longest * 1e3


def peak_of(path, count):
    tracemalloc.start()
    asyncio.run(stream(path, count))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def twice(measure, count):
    with tempfile.TemporaryDirectory() as folder:
        return [measure(Path(folder, "db"), count) for _ in range(2)]


def as_it_grows():
    sizes = MILLION // 10, MILLION
    few, many = (twice(lambda *given: asyncio.run(stream(*given)), count) for count in sizes)
    low, high = (twice(peak_of, count) for count in sizes)
    rows = [
        [
            work,
            f"{few[run][0]:.1f}",
            f"{many[run][0]:.1f}",
            f"{many[run][0] / few[run][0]:.2f}x",
            f"{(high[run] - low[run]) / (sizes[1] - sizes[0]):.2f}",
            f"{max(few[run][1], many[run][1]):.0f} ms",
        ]
        for run, work in enumerate(["first run", "full resume"])
    ]
    header = ["stream", "µs an item, of 100,000", "of 1,000,000", "growth"]
    return table([*header, "more bytes an item", "longest hold of the loop"], rows)


async def failing(item):
    await asyncio.sleep(0)
    raise ConnectionError(f"Server error '503 Service Unavailable' for url 'http://a/{item}?b=c'")


def with_failures():
    def seconds(job):
        with tempfile.TemporaryDirectory() as folder:
            options = {"concurrency": AT_ONCE, "checkpoint": Path(folder, "db")}
            gc.collect()
            began = time.perf_counter()
            asyncio.run(runpool.map_settled(job, range(ITEMS), **options))
            return time.perf_counter() - began

    rounds = [(seconds(job), seconds(failing)) for _ in range(ROUNDS)]
    good, bad = (statistics.median(each) / ITEMS * 1e6 for each in zip(*rounds, strict=True))
    header = ["wall µs an item, if none fails", "if all do", "ratio"]
    return table(header, [[f"{good:.1f}", f"{bad:.1f}", f"{bad / good:.2f}x"]])


class Verdict(pydantic.BaseModel):
    reason: str = pydantic.Field(description="Why")
    score: int


@dataclasses.dataclass
class Row:
    id: int
    text: str


PROMPT, SETTINGS = "Judge this: {}", {"model": "small", "temperature": 0}


def typical_job():
    def messages(text):
        return [{"role": "user", "content": PROMPT.format(text)}]

    async def ask(text):
        options = {"response_format": Verdict, "user": os.getenv("TEAM"), **SETTINGS}
        return await client.chat.completions.parse(messages=messages(text), **options)

    client = openai.AsyncOpenAI(api_key="none")
    return ask


def with_botocore():
    login = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    client = botocore.session.Session().create_client("s3", "us-east-1", **login)
    return lambda key: client.get_object(Bucket=SETTINGS["model"], Key=key)


def reading(make):
    return lambda: functools.partial(lambda table, item: table[item], make())


def texts(count, length):
    return [f"{n:<{length}}" for n in range(count)]


# Each table takes about 100 MB of memory.
JOBS = {
    "a job with OpenAI's client and a schema": typical_job,
    "a job with botocore's client": with_botocore,
    "an array": reading(lambda: numpy.random.default_rng(0).random((12_500, 1000))),
    "a DataFrame of numbers and text": reading(
        lambda: pandas.DataFrame({"n": range(600_000), "x": 0.5, "text": texts(600_000, 100)})
    ),
    "a list of dicts": reading(
        lambda: [{"id": n, "text": text} for n, text in enumerate(texts(270_000, 100))]
    ),
    "a dict of texts": reading(
        lambda: dict(zip(texts(400_000, 20), texts(400_000, 100), strict=True))
    ),
    "a list of dataclasses": reading(lambda: [*map(Row, range(360_000), texts(360_000, 100))]),
}


def fingerprints():
    def milliseconds(job):
        began = time.perf_counter()
        fingerprint(job)
        return (time.perf_counter() - began) * 1e3

    rows = [
        [name, f"{statistics.median(map(milliseconds, [make()] * 3)):.0f}"]
        for name, make in JOBS.items()
    ]
    return table(["fingerprint of", "ms"], rows)


def run():
    return "\n\n".join([against_peers(), fingerprints()])


def more():
    """How it grows to a million items, and what failures cost."""
    return "\n\n".join([as_it_grows(), with_failures()])
