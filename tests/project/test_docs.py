"""The docs' code runs, their links lead somewhere, and they keep up with the package."""

import ast
import inspect
import os
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest
from hard_server import completion
from loopback import serve

import runpool
from runpool.redis import RedisLimiter

ROOT = Path(__file__).parents[2]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
TESTING = ROOT / "docs" / "testing.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"]
PAGES += [*sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each snippet, and the output that is shown straight after it, if any."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```(?:text|console)\n(.*?)^```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def printed_by(program, folder, *args, **settings):
    (folder / "program.py").write_text(program, "utf-8")
    command, env = [sys.executable, "program.py", *args], os.environ | {"no_proxy": "*"} | settings
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def urls(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return [f"{server.url}/{n}" for n in range(5)]


@pytest.fixture
def redis_url(page, request):
    return request.getfixturevalue("redis").url if page.stem == "redis" else None


def test_the_readmes_first_program(server, tmp_path):
    program, shown = blocks(README)[0]
    command, _, output = shown.replace("https://", f"{server.url}/").partition("\n")
    assert printed_by(program, tmp_path, *command.split()[3:]) == output


def test_the_readmes_unattended_batch(tmp_path):
    def respond(_, body):
        asked.append(body)
        return 200, completion("hi"), {"Content-Type": "application/json"}

    program, asked = blocks(README)[1][0], []
    (tmp_path / "prompts.txt").write_text("one\ntwo")
    with serve(respond) as api:
        settings = {"OPENAI_BASE_URL": api.url, "OPENAI_API_KEY": "unused"}
        for _ in range(2):
            assert printed_by(program, tmp_path, "prompts.txt", **settings) == "hi\n" * 2
    assert len(asked) == 2


def tutorial_steps():
    """A step's program is all the blocks so far that run nothing, and then its own."""
    text, first_lines, steps = TUTORIAL.read_text("utf-8"), "", []
    for kind, block in re.findall(r"^```(python|text)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if kind == "text":
            steps[-1][1].append(block)
        elif "anyio.run" in block:
            steps.append((first_lines + block, []))
        else:
            first_lines += block
    return steps


@pytest.mark.parametrize("step", range(len(tutorial_steps())))
def test_the_tutorial_prints_what_it_shows(step, tmp_path):
    program, outputs = tutorial_steps()[step]
    command = [sys.executable, ROOT / "examples" / "practice_server.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            program = program.replace("http://127.0.0.1:8000", server.stdout.readline().strip())
            assert outputs and [printed_by(program, tmp_path) for _ in outputs] == outputs
        finally:
            server.kill()


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", TESTING.read_text("utf-8")))
def test_the_tests_on_the_page_about_testing_pass(name):
    exec("".join(block for block, _ in blocks(TESTING)), names := {})
    names[name]()


OWN_TESTS = README, TUTORIAL, TESTING
WITH_SNIPPETS = [page for page in PAGES if blocks(page) and page not in OWN_TESTS]


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.stem)
def test_every_snippet_runs_and_prints_what_it_shows(
    backend, page, urls, redis_url, tmp_path, monkeypatch, capsys
):
    async def main():
        async with httpx.AsyncClient() as client:
            names = {"anyio": anyio, "httpx": httpx, "runpool": runpool}
            names |= {"client": client, "urls": urls, "redis_url": redis_url}
            for block, shown in blocks(page):
                code = compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if (running := eval(code, names)) is not None:
                    await running
                printed = capsys.readouterr().out
                assert not shown or printed.strip() == shown.strip()

    monkeypatch.chdir(tmp_path)
    anyio.run(main, backend=backend)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        found = page.parent / target if target else page
        assert found.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", found.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_index_leads_to_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs" / "index.md").read_text("utf-8")))
    assert linked | {"index.md"} == {page.name for page in (ROOT / "docs").glob("*.md")}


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
