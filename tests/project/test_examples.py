import re
import subprocess
import sys
from pathlib import Path

import httpx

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
