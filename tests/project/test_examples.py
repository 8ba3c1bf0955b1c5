import csv
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import httpx
import pytest
from hard_server import completion, trial
from loopback import serve
from process_helpers import eventually, posix_only, started

import runpool

EXAMPLES = Path(__file__).parents[2] / "examples"
HTML, JSON = {"Content-Type": "text/html; charset=utf-8"}, {"Content-Type": "application/json"}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def output(name, *args):
    command = [sys.executable, "-W", "error", "-W", "ignore:Unclosed <Mem", EXAMPLES / name, *args]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


async def test_real_pages_come_back_in_order(real_clock, server):
    urls = [f"{server.url}/{n}" for n in range(50)]
    async with httpx.AsyncClient(trust_env=False) as client:
        pages = await runpool.map_concurrent(client.get, urls, concurrency=8)
    assert [page.text for page in pages] == [f"page /{n}" for n in range(50)]


def test_demo():
    text = output("demo.py")
    assert "297 fetched and 3 failed" in text
    assert "300/300" in text
    assert 8 < int(re.search(r"at most (\d+) at once", text)[1]) <= 16


def test_demo_with_urls(server):
    assert "1 fetched and 1 failed" in output("demo.py", server.url, "no-scheme")


def test_url_list():
    assert output("url_list.py").splitlines() == [f"page /{n}" for n in range(20)]


def test_shared_quota(redis):
    found = re.match(r"60 calls .* over (.*) s", output("shared_quota.py", redis.url))
    assert float(found[1]) >= 1.9


def test_prompts_refuses_another_models_answers(tmp_path):
    def run(model):
        settings = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": model, "MODEL": model}
        command = [sys.executable, EXAMPLES / "prompts.py", tmp_path / "prompts.txt"]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    (tmp_path / "prompts.txt").write_text("hello")
    with serve(lambda *_: (200, completion("hi"), JSON)) as server:
        small, big = run("small"), run("big")
    assert '"hi"' in small.stdout and not big.stdout
    assert "a change to the environment variable MODEL." in big.stderr


def test_prompts_survives_a_quota_an_outage_and_a_kill(tmp_path):
    found = trial(EXAMPLES / "prompts.py", tmp_path, prompts=200, quota=60, outage=2)
    assert found["unanswered"] == found["400s retried"] == 0
    assert found["paid twice"] <= found["most in flight"] and found["sent in the outage"] > 0


@posix_only
def test_prompts_finishes_its_calls_on_sigterm(tmp_path):
    def respond(_, body):
        asked.append(body)
        time.sleep(0.2)
        return 200, completion("hi"), JSON

    asked, command = [], [sys.executable, EXAMPLES / "prompts.py", tmp_path / "prompts.txt"]
    command[-1].write_text("\n".join(map(str, range(24))))
    with serve(respond) as api:
        env = os.environ | {"OPENAI_BASE_URL": api.url, "OPENAI_API_KEY": "unused", "MODEL": "m"}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as first:
            while not asked and first.poll() is None:
                time.sleep(0.01)
            first.terminate()
            assert first.communicate()[1].startswith("stopped")
        assert len(subprocess.check_output(command, env=env).splitlines()) == 24
    assert len(asked) == 24


def page(*links):
    return 200, "".join(f'<a href="{link}">link</a>' for link in links), HTML


def endless_site(path):
    time.sleep(0.02)  # so that requests overlap
    return page(*(f"{n}/" for n in range(5)))


def crawl(*args):
    """The status, or the name of the error, of each URL."""
    lines = output("crawler.py", "--rate=1000", *args).splitlines()
    return dict(line.split()[:2] for line in lines if line.startswith("http"))


def test_the_crawler_follows_links_and_redirects_within_its_hosts():
    def respond(path):
        asked.append(path)
        return pages.get(path, (404, "Not Found", {}))

    asked = []
    with serve(respond) as site, serve() as other:
        broken = "http://127.0.0.1:port/", "http://[", "mailto:a@b.invalid", "javascript:go(0)"
        pages = {
            "/": page(*broken, "#top", "docs", "gone", "away", "loop", "notes.txt", other.url),
            "/docs": (301, "", {"Location": "/docs/"}),
            "/docs/": page("a#one", "a#two", "..", "?x=1&amp;y=2"),
            "/docs/?x=1&y=2": page(),
            "/docs/a": (200, "<base href=/v2/><A HREF=' b '><a name=c><!-- <a href=d> -->", HTML),
            "/v2/b": page(site.url),
            "/away": (302, "", {"Location": other.url}),
            "/loop": (302, "", {"Location": "/loop"}),
            "/notes.txt": (200, '<a href="/unseen">', {"Content-Type": "text/plain"}),
        }
        found = crawl(site.url)
    expected = {site.url + path: str(status) for path, (status, _, _) in pages.items()}
    assert found == expected | {f"{site.url}/gone": "HTTPStatusError"}
    assert sorted(asked) == sorted([*pages, "/gone"])
    assert other.most_at_once == 0


def test_the_crawler_bounds_its_pages_and_its_requests_to_a_host():
    with serve(endless_site) as site:
        assert [*crawl("--pages=30", site.url).values()] == ["200"] * 30
    assert site.most_at_once <= 2


def test_the_crawler_waits_out_429s_and_gives_up_on_a_dead_host():
    refusals = [(429, "Too Many Requests", {"Retry-After": 1})] * 3  # all of a plain Retry()
    with (
        serve(lambda _: refusals.pop() if refusals else page("a")) as busy,
        socket.socket() as dead,
    ):
        dead.bind(("127.0.0.1", 0))
        dead_url = f"http://127.0.0.1:{dead.getsockname()[1]}/"
        found = crawl("--patience=20", dead_url, busy.url)
    assert found == {dead_url: "ConnectError", f"{busy.url}/": "200", f"{busy.url}/a": "200"}


@posix_only
def test_the_crawler_goes_on_while_one_host_is_paused_and_another_is_down():
    def refuse(path):
        refused.append(path)
        return 429, "Too Many Requests", {"Retry-After": 600}

    def break_down(path):
        if path == "/":
            return page(*range(40))
        failed.append(path)
        return 502, "Bad Gateway", {}

    def respond(path):
        eventually(lambda: refused and len(failed) >= 10)
        return page(*range(20))

    refused, failed = [], []
    with serve(refuse) as busy, serve(break_down) as down, serve(respond) as good:
        starts = busy.url, down.url, good.url
        with started("-u", EXAMPLES / "crawler.py", "--rate=1000", *starts) as crawler:
            lines = set(islice((line for line in crawler.stdout if f"{good.url}/" in line), 21))
    assert lines == {f"{good.url}/{path} 200\n" for path in ["", *range(20)]}
    assert refused == ["/"]
    assert len(failed) < 40


@contextmanager
def service(respond, *, max_wait=60, timeout=60):
    """A function that asks the service, under uvicorn, for an item; and the upstream."""

    def get(number, tenant="acme"):
        return client.get(f"/items/{number}", headers={"X-Tenant": tenant})

    with serve(respond) as upstream, socket.create_server(("127.0.0.1", 0), backlog=99) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        settings = {"UPSTREAM": upstream.url, "MAX_WAIT": str(max_wait), "TIMEOUT": str(timeout)}
        command = [sys.executable, "-m", "uvicorn", f"--fd={fd}", "service:app"]
        with (
            subprocess.Popen(
                command, cwd=EXAMPLES, env=os.environ | settings, pass_fds=[fd]
            ) as uvicorn,
            httpx.Client(base_url=url, timeout=60) as client,
        ):
            try:
                yield get, upstream
            finally:
                uvicorn.kill()


class Held:
    """An upstream that answers only once it is released, or its block has ended."""

    def __init__(self):
        self.asked, self.released = [], threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.released.set()

    def __call__(self, path):
        self.asked.append(path)
        self.released.wait(30)
        return 200, json.dumps({"path": path}), JSON


def answer(response):
    return response.status_code, *response.json().values()


@posix_only
def test_the_service_sheds_the_busiest_tenants_requests():
    held = Held()
    with service(held) as (get, upstream), ThreadPoolExecutor(42) as threads, held:
        flood = [threads.submit(get, 1, "busy") for _ in range(8 + 32 + 1)]
        finished = as_completed(flood, 30)
        refusal = next(finished).result()
        assert (answer(refusal), refusal.headers["Retry-After"]) == ((503, "full"), "1")
        quiet = threads.submit(get, 2, "quiet")
        assert answer(next(finished).result()) == (503, "full")
        eventually(lambda: len(held.asked) >= 8)
        held.released.set()
        assert answer(quiet.result()) == (200, "/items/2")
        assert [answer(each.result()) for each in finished] == [(200, "/items/1")] * 39
    assert upstream.most_at_once == 8


@posix_only
def test_the_service_refuses_a_request_that_has_waited_too_long():
    held = Held()
    with service(held, max_wait=0.1) as (get, _), ThreadPoolExecutor(8) as threads, held:
        threads.map(get, range(8))
        eventually(lambda: len(held.asked) == 8)
        response = get(8)
    assert answer(response) == (503, "waited")


@posix_only
def test_the_service_gives_up_on_an_upstream_that_hangs():
    held = Held()
    with service(held, timeout=0.1) as (get, _), held:
        response = get(1)
    assert answer(response) == (504, "timeout")


@posix_only
def test_the_service_fails_fast_while_its_upstream_is_down_and_then_recovers():
    def respond(path):
        asked.append(path)
        return status, "{}", JSON

    asked, status = [], 404
    with service(respond) as (get, _):
        assert {answer(get(1)) for _ in range(15)} == {(404, "not found")}
        asked, status = [], 500
        answers = [answer(get(1)) for _ in range(30)]
        assert answers[:10] == [(502, "upstream")] * 10
        assert answers.count((503, "unavailable")) == 30 - len(asked) > 0
        status = 200
        eventually(lambda: get(1).status_code == 200)


@posix_only
def test_the_pandas_script_is_killed_and_then_finishes_its_file(tmp_path):
    def respond(path, body):
        row = json.loads(body)
        with lock:
            asked[row["id"]] += 1
            first, late = asked[row["id"]] == 1, len(asked) > 60
        if late:
            halfway.set()
            killed.wait(30)
        if row["id"] == "003":
            return 400, json.dumps({"error": "bad row"}), JSON
        if row["id"] == "005" and first:
            return 429, json.dumps({"error": "slow down"}), JSON | {"Retry-After": 1}
        if row["id"] == "099" and first:
            return 500, json.dumps({"error": "try again"}), JSON
        return 200, json.dumps({"result": int(row["id"]) * 2}), JSON

    asked, lock, halfway, killed = Counter(), threading.Lock(), threading.Event(), threading.Event()
    source, target = tmp_path / "rows.csv", tmp_path / "results.csv"
    source.write_text("id,country\n" + "".join(f"{n:03},NA\n" for n in range(120)))
    with serve(respond) as api:
        with started(EXAMPLES / "dataframe.py", source, target, api.url):
            assert halfway.wait(60)
        killed.set()
        done = [index for index, _ in runpool.Checkpoint(f"{target}.db").results() if index != 5]
        assert "120/120" in output("dataframe.py", source, target, api.url)
    rows = [*csv.DictReader(target.read_text().splitlines())]
    assert [(row["id"], row["country"]) for row in rows] == [(f"{n:03}", "NA") for n in range(120)]
    assert [row["result"] for row in rows] == ["" if n == 3 else str(n * 2) for n in range(120)]
    assert {row["id"]: row["error"][:3] for row in rows if row["error"]} == {"003": "400"}
    assert {asked[f"{index:03}"] for index in done} == {1}
    assert asked["003"] <= 2  # once in each run


@pytest.mark.parametrize("name", ["prompts", "crawler", "ingest", "service", "dataframe"])
def test_a_recipe_quotes_its_program(name):
    sections = (EXAMPLES.parent / "docs" / "recipes.md").read_text("utf-8").split("\n## ")
    [section] = [each for each in sections if f"(../examples/{name}.py)" in each]
    blocks = re.findall(r"^```py\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    quoted = {line.strip() for line in "".join(blocks).splitlines()} - {""}
    program = {line.strip() for line in (EXAMPLES / f"{name}.py").read_text("utf-8").splitlines()}
    assert quoted and quoted <= program
