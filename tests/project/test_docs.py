"""The docs' code runs, their links lead somewhere, and they keep up with the package."""

import ast
import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest

import runpool
from runpool.redis import RedisLimiter

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def urls(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return [f"{server.url}/{n}" for n in range(5)]


@pytest.fixture
def redis_url(page, request):
    return request.getfixturevalue("redis").url if page.stem == "redis" else None


def test_the_readmes_program(urls):
    (program,) = blocks(PAGES[0])
    printed = subprocess.check_output([sys.executable, "-c", program, *urls], text=True)
    assert printed.splitlines() == [f"200 {url}" for url in urls]


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page)], ids=lambda p: p.stem)
def test_every_snippet_runs(backend, page, urls, redis_url, tmp_path, monkeypatch):
    async def main():
        async with httpx.AsyncClient() as client:
            names = {"anyio": anyio, "httpx": httpx, "runpool": runpool}
            names |= {"client": client, "urls": urls, "redis_url": redis_url}
            for block in blocks(page):
                code = compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if (running := eval(code, names)) is not None:
                    await running

    monkeypatch.chdir(tmp_path)
    anyio.run(main, backend=backend)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        found = page.parent / target if target else page
        assert found.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", found.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def public_callables():
    for value in [*(getattr(runpool, name) for name in runpool.__all__), RedisLimiter.connect]:
        if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
            yield value
    for kind in (runpool.Limiter, runpool.Queue, runpool.Job, runpool.Group, RedisLimiter):
        yield from (getattr(kind, name) for name in dir(kind) if not name.startswith("_"))


def test_the_reference_and_help_show_every_name_and_option():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    assert set(runpool.__all__) <= words
    for value in public_callables():
        assert value.__doc__, value
        assert getattr(value, "fget", value).__name__ in words
        if callable(value) and value not in (runpool.Group, runpool.RunningJob):
            options = set(inspect.signature(value).parameters) - {"self"}
            assert options <= words & set(re.findall(r"\w+", pydoc.plain(pydoc.render_doc(value))))
