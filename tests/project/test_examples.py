import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
from hard_server import completion, trial
from loopback import serve

import runpool

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def test_wrapper():
    counts = re.findall(r"(\d) running", output("wrapper.py"))
    assert (len(counts), max(counts)) == (5, "2")


def test_cancelled_batch():
    assert output("cancelled_batch.py") == "item 0: slept 0.01 s\nitem 2: slept 0.02 s\n"


def test_api_quota():
    matching, too_high = output("api_quota.py").splitlines()
    assert matching == "matching limits: 40 completed, 0 answered 429"
    assert re.fullmatch(r"limits too high: 40 completed, [1-9]\d* answered 429", too_high)


def test_crawler():
    assert (
        output("crawler.py") == "40 pages, 4 of them retried\nmost at once on each host: [2, 2]\n"
    )


def test_shared_quota(redis):
    found = re.match(r"60 calls .* over (.*) s", output("shared_quota.py", redis.url))
    assert float(found[1]) >= 1.9


def test_fastapi_sheds_load_while_its_slots_are_busy():
    async def get(seconds):
        response = await client.get("/work", params={"seconds": seconds})
        answers.append((response.status_code, *response.json().values()))

    async def main():
        async with client:
            await runpool.for_each(get, [3] * 40, concurrency=40)
            await get(0)

    answers = []
    with socket.create_server(("127.0.0.1", 0), backlog=99) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        client = httpx.AsyncClient(base_url=url, trust_env=False, timeout=60)
        command = [sys.executable, "-m", "uvicorn", f"--fd={fd}", "fastapi_app:app"]
        with subprocess.Popen(command, cwd=EXAMPLES, pass_fds=[fd]) as uvicorn:
            try:
                anyio.run(main)
            finally:
                uvicorn.terminate()
    # Every refusal came before any of the four requests that got a slot was answered.
    assert set(answers[:36]) == {(503, "full"), (503, "waited")}
    assert [status for status, _ in answers[36:]] == [200] * 5
    assert max(running for _, running in answers[36:]) == 4


def test_the_hard_batch_refuses_another_models_answers(tmp_path):
    def run(model):
        settings = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": model, "MODEL": model}
        command = [sys.executable, EXAMPLES / "hard_batch.py", tmp_path / "prompts.txt"]
        settings = os.environ | settings | {"no_proxy": "*"}
        return subprocess.run(command, env=settings, capture_output=True, text=True)

    (tmp_path / "prompts.txt").write_text("hello")
    with serve(lambda *_: (200, completion("hi"), {"Content-Type": "application/json"})) as server:
        small, big = run("small"), run("big")
    assert '"hi"' in small.stdout and not big.stdout
    assert "a change to the environment variable MODEL." in big.stderr


def test_the_hard_batch_in_a_short_form(tmp_path):
    found = trial(EXAMPLES / "hard_batch.py", tmp_path, prompts=200, quota=60, outage=2)
    assert found["unanswered"] == found["400s retried"] == 0
    assert found["paid twice"] <= found["most in flight"] and found["sent in the outage"] > 0
