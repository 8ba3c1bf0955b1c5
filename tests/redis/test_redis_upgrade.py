"""Layout 2 beside layout 1, with the code of the release that wrote it."""

import io
import os
import subprocess
import sys
import tarfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest
from redis_helpers import connect, is_free, until

from runpool import Bucket, Rate
from runpool.redis import StoreUnavailable

RELEASE = "711e360"  # 0.1.0
PROGRAM = """
import sys, anyio, runpool
from runpool import *
from runpool.redis import RedisLimiter

assert hasattr(runpool, "_ledger"), "this is not the release"

async def main():
    async with RedisLimiter.connect(sys.argv[1], name="t", {options}) as limit:
{body}

anyio.run(main)
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    command = ["git", "archive", RELEASE, "runpool"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("REQUIRE_REDIS") else pytest.skip)("no git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


@pytest.fixture
def old(release, redis):
    @contextmanager
    def start(options, body):
        program = PROGRAM.format(options=options, body=textwrap.indent(body, " " * 8))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-u", "-c", program, redis.url]
        with subprocess.Popen(command, cwd=release, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


HOLD = "async with limit:\n    print('holding')\n    await anyio.sleep(99)"


async def test_what_the_release_spent_carries_over(two_backends, redis, old):
    overall = "[Rate(7, per=600), Bucket(10, unit='t'), Bucket(50, refill=1, every=600)]"
    limits = f"rate={overall}, per_key_rate=Rate(2, per=600)"
    body = """
for key, cost in [("full", 1), ("full", 1), ("half", 1)]:
    await limit.run(anyio.sleep, 0, key=key, cost={"t": cost})
try:
    async with limit.slot(key="paused", cost={"t": 1}):
        raise RetryAfter(600)
except RetryAfter:
    await limit.pause()
"""
    with old(limits, body) as process:
        assert (process.stdout.read(), process.wait()) == ("", 0)
    rates = [Rate(7, per=600), Bucket(10, unit="t"), Bucket(50, refill=1, every=600)]
    for _ in range(2):  # the second time it is read from the new layout
        async with connect(redis, rate=rates, per_key_rate=Rate(2, per=600)) as limit:
            assert (await limit.statistics()).paused
    async with connect(redis, rate=rates, per_key_rate=Rate(2, per=600)) as limit:
        await limit.resume()
        tries = [("full", 0), ("paused", 0), ("half", 0), ("half", 0), (None, 7), (None, 6)]
        tries += [(None, 0), (None, 0)]
        free = [await is_free(limit, key=key, cost={"t": cost}) for key, cost in tries]
    assert free == [False, False, True, False, False, True, True, False]
    assert set(redis.cli("KEYS", "runpool:1:*").split()) == {
        "runpool:1:{t}:state",
        "runpool:1:{t}:leases",
    }


async def test_it_carries_over_to_limits_by_function(two_backends, redis, old):
    body = """
await limit.run(anyio.sleep, 0, key="half")
try:
    async with limit.slot(key="resumed"):
        raise RetryAfter(600)
except RetryAfter:
    pass
"""
    with old("per_key_rate=Rate(2, per=600)", body) as process:
        assert (process.stdout.read(), process.wait()) == ("", 0)
    async with connect(redis, per_key_rate=lambda key: Rate(2, per=600)) as limit:
        await limit.resume(key="resumed")
        assert [await is_free(limit, key=key) for key in ["half", "resumed"] * 2] == [1, 1, 0, 0]


async def test_a_new_process_is_refused_while_an_old_one_lives(two_backends, redis, old):
    async def joins():
        try:
            async with connect(redis, concurrency=1) as limit:
                return await is_free(limit)
        except StoreUnavailable:
            await anyio.sleep(0.1)

    with old("concurrency=1, lease=1", HOLD) as process:
        assert process.stdout.readline() == "holding\n"
        with pytest.raises(StoreUnavailable, match=r"0\.1\.0 .* stop them all"):
            async with connect(redis, concurrency=1, overwrite=True):
                pass
    await until(joins)


@pytest.mark.parametrize("overwrite", [False, True])
async def test_an_old_process_is_refused_while_a_new_one_lives(two_backends, redis, old, overwrite):
    async with connect(redis, concurrency=1) as limit:
        with old(f"concurrency=1, overwrite={overwrite}", HOLD) as process:
            said = process.stdout.read()
        assert "holding\n" not in said
        assert ("StoreUnavailable" if overwrite else "upgrade this process") in said
        assert await is_free(limit)
    assert redis.cli("DBSIZE") == "0"


async def test_an_old_process_that_wakes_after_the_upgrade_starts_nothing(two_backends, redis, old):
    body = "print('ready')\nimport time; time.sleep(2.5)\n" + HOLD
    with old("concurrency=1, lease=0.5", body) as process:
        assert process.stdout.readline() == "ready\n"
        await anyio.sleep(1.6)
        async with connect(redis, concurrency=1):
            said = await anyio.to_thread.run_sync(process.stdout.read)
    assert "holding\n" not in said
    assert "upgrade this process" in said
