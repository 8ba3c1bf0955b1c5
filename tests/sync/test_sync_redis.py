import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anyio
import httpx
import pytest
from helpers import idle
from loopback import serve
from redis_servers import free_port, wait_for

from runpool import Breaker, Bucket, Deadlock, Limiter, Rate, Rejected, Retry, current_job, sync
from runpool.redis import StoreUnavailable

forks = pytest.mark.skipif(sys.platform == "win32", reason="it forks")


def connect(server, **options):
    return sync.RedisLimiter.connect(server.url, name="t", **options)


def test_two_connections_share_their_limits(redis):
    with connect(redis, concurrency=1) as a, connect(redis, concurrency=1) as b:
        with a:
            assert b.statistics().active == 1
            with pytest.raises(anyio.WouldBlock), b.slot(wait=False):
                pass
            with pytest.raises(Deadlock):
                a.run(int)
        a.set_concurrency(2)
        a.set_rate(Bucket(9, unit="tokens"))
        wait_for(lambda: (b.concurrency, b.rate) == (2, Bucket(9, unit="tokens")))
        b.run(lambda: current_job().correct_cost(tokens=8), cost={"tokens": 1})
        b.refill(5)
        assert sync.map_concurrent(int, iter("123"), limiter=a, cost={"tokens": 2}) == [1, 2, 3]
        with pytest.raises(anyio.WouldBlock), a.slot(cost={"tokens": 1}, wait=False):
            pass
        a.pause()
        assert b.statistics().paused
        b.resume()
        assert not a.statistics().paused and idle(a) and repr(a).startswith("<sync.RedisLimiter(")
    with pytest.raises(StoreUnavailable, match="block has ended"):
        a.run(int, cost={"tokens": 0})


def test_limits_and_pauses_by_key_and_shedding(redis):
    def is_free(limit, key):
        with suppress(Rejected), limit.slot(key=key):
            return True
        return False

    caps = {"one": 1}.get
    with connect(redis, per_key=caps) as a, connect(redis, per_key=caps, max_pending=0) as b:
        with a.slot(key="one"), a.slot(key="free"):
            assert [is_free(b, "one"), is_free(b, "free")] == [False, True]
        a.pause(key="free")
        assert not is_free(b, "free")
        a.resume(key="free")
        a.set_per_key(3)
        a.set_per_key_rate(Bucket(1))
        assert [is_free(b, "free"), is_free(b, "free")] == [True, False]
        assert (b.per_key, b.per_key_rate) == (3, Bucket(1))


def test_a_rate_holds_over_threads(redis):
    with connect(redis, rate=Rate(5, per=0.2)) as limit, ThreadPoolExecutor(16) as threads:
        began = time.monotonic()
        starts = sorted(threads.map(lambda _: limit.run(time.monotonic), range(16)))
    assert all(start - began >= n // 5 * 0.2 for n, start in enumerate(starts))


@pytest.mark.parametrize("kind", [sync.Limiter, Limiter])
def test_a_local_limiter_stands_in_during_an_outage(redis, kind):
    standby = kind(1)
    with connect(redis, concurrency=5, on_outage=standby) as limit:
        redis.kill()
        assert limit.run(lambda: standby.active_count) == 1


def test_what_cannot_connect_says_so(redis):
    with pytest.raises(ValueError, match="name must be"):
        sync.RedisLimiter.connect(redis.url, name="")
    with pytest.raises(TypeError, match=r"with sync\.RedisLimiter\.connect"):
        sync.RedisLimiter(redis.url)
    with connect(redis, concurrency=1), pytest.raises(ValueError, match="is in use with"):
        with connect(redis, concurrency=2):
            pass
    redis.kill()
    with pytest.raises(StoreUnavailable), connect(redis):
        pass


FORKS = """
import json, os, sys
import anyio
from runpool import sync

def is_free():
    try:
        with limit.slot(wait=False):
            return True
    except anyio.WouldBlock:
        return False

def in_child(look):
    if not (child := os.fork()):
        print(json.dumps(look()), flush=True)
        sys.exit()  # through both blocks, which are the parent's to end
    assert os.waitpid(child, 0)[1] == 0

standby = sync.Limiter(1)
with sync.RedisLimiter.connect(sys.argv[1], name="t", concurrency=5, on_outage=standby) as limit:
    limit.set_concurrency(1)
    with limit:
        in_child(lambda: [is_free(), limit.concurrency, limit.active_count])
        assert limit.statistics().active == 1
    in_child(lambda: limit.run(lambda: limit.statistics().active))
    input()
    in_child(lambda: limit.run(lambda: standby.active_count))
"""


@forks
def test_a_forked_child_joins_by_itself_even_during_an_outage(redis):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS, redis.url]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as parent:
        try:
            assert json.loads(parent.stdout.readline()) == [False, 1, 0]
            assert parent.stdout.readline() == "1\n"
            redis.kill()
            assert (parent.communicate("\n", timeout=30)[0], parent.returncode) == ("1\n", 0)
        finally:
            parent.kill()


FORKS_WITH_FUNCTIONS = """
import os, sys
from runpool import Bucket, Rejected, sync

def is_free(key):
    try:
        return limit.run(lambda: True, key=key)
    except Rejected:
        return False

with sync.RedisLimiter.connect(sys.argv[1], name="t", per_key={"a": 1}.get, max_pending=0) as limit:
    limit.set_per_key_rate({"b": Bucket(1)}.get)
    with limit.slot(key="a"):
        if not (child := os.fork()):
            print(*map(is_free, "abbc"), flush=True)
            sys.exit()
        os.waitpid(child, 0)
"""


@forks
def test_a_forked_child_keeps_the_functions(redis):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS_WITH_FUNCTIONS]
    done = subprocess.run([*command, redis.url], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("False True False True\n", "")


@forks
def test_gunicorns_preloaded_workers_hold_one_cap(redis, tmp_path):
    def upstream(path):
        time.sleep(0.02)
        return 200, path, {}

    def get(page):
        return client.get(f"/{page}").raise_for_status().json()

    def workers_that_answer():
        answers = list(threads.map(get, range(48)))
        assert [each["text"] for each in answers] == [f"/{n}" for n in range(48)]
        return {each["worker"] for each in answers}

    port, log = free_port(), tmp_path / "log"
    command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--threads=8"]
    command += [f"--bind=127.0.0.1:{port}", f"--error-logfile={log}", "flask_app:app"]
    fresh = {"headers": {"Connection": "close"}, "trust_env": False, "timeout": 30}
    with (
        serve(upstream) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **fresh) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        settings = {"REDIS_URL": redis.url, "UPSTREAM": server.url, "no_proxy": "*"}
        settings |= {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        examples = Path(__file__).parents[2] / "examples"
        with subprocess.Popen(command, cwd=examples, env=os.environ | settings) as gunicorn:
            try:
                wait_for(lambda: log.exists() and log.read_text().count("Booting worker") == 2)
                wait_for(lambda: len(workers_that_answer()) == 2)
                os.kill(replaced := get(0)["worker"], signal.SIGKILL)
                wait_for(lambda: log.read_text().count("Booting worker") == 3)
                wait_for(lambda: len(workers_that_answer() - {replaced}) == 2)
            finally:
                gunicorn.terminate()
    assert (server.most_at_once, gunicorn.returncode) == (3, 0)
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("way", ["a generator's items", "jobs that a probe lets go"])
def test_the_standby_takes_jobs_that_no_task_has_asked_for(redis, way):
    def call(item):
        if time.monotonic() < up_at:
            raise OSError
        served.append(item)

    standby, breaker, up_at, served = sync.Limiter(1), Breaker(OSError, failures=2), 0, []
    with connect(redis, concurrency=4, on_outage=standby, breaker=breaker) as limit:
        redis.kill()
        limit.run(int)
        with ThreadPoolExecutor(4) as threads:
            try:
                if way == "a generator's items":
                    threads.submit(sync.for_each, call, iter(range(4)), limiter=limit).result(20)
                else:
                    up_at, call = time.monotonic() + 0.5, limit(call, retry=Retry(5, backoff=0.01))
                    list(threads.map(call, range(4), timeout=20))
            finally:
                limit.clear_queue()
        assert sorted(served) == [0, 1, 2, 3]
        wait_for(lambda: idle(standby))
