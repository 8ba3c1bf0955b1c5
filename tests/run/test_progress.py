import io
import re
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from helpers import Counted, Probe, boom, echo
from tqdm import tqdm

from runpool import Checkpoint, Retry, for_each, map_concurrent, map_settled, stream_concurrent


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_a_terminal_shows_done_of_total_and_the_counts(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    probe, retry = Probe(lambda n: n, fail={1}), Retry(2, backoff=1, jitter=False)
    threads = set(threading.enumerate())  # other bars may have left one of tqdm's
    await map_settled(probe, [1, 5, 5], retry=retry, progress="pages")
    frames = screen.getvalue().split("\r")
    assert any("0/3" in each and "running=2, retrying=1]" in each for each in frames)
    assert any("1/3" in each and "failed=1, running=2]" in each for each in frames)
    assert re.match(r"pages: 100%.*3/3 \[\d\d:\d\d<.*s.*, failed=1\] *\n", frames[-1])
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("ending", ["failure", "cancellation", "break"])
async def test_the_bar_is_closed_however_the_batch_ends(clock, monkeypatch, ending):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    probe, options = Probe(lambda n: n, fail={2}), {"progress": True}
    if ending == "failure":
        with pytest.raises(ValueError):
            await for_each(probe, iter([1, 2, 3]), **options)
    elif ending == "cancellation":
        with anyio.move_on_after(1.5):
            await for_each(probe, iter([1, 2, 3]), **options)
    else:
        async with stream_concurrent(probe, iter([1, 2, 3]), **options) as results:
            await anext(results)
    last = screen.getvalue().split("\r")[-1]
    assert re.match(rf"{1 + (ending == 'failure')}job \[.*\] *\n$", last)
    assert "running" not in last


async def test_a_log_file_gets_a_line_a_minute_and_one_at_the_end(clock, capsys):
    await for_each(Probe(), range(150), concurrency=1, progress=True)
    text = capsys.readouterr().err
    assert (len(text.splitlines()), "\r" in text, "150/150" in text) == (3, False, True)


async def test_an_input_whose_length_is_unknown_or_too_large(clock, capsys):
    with anyio.move_on_after(1.5):
        await for_each(Probe(), range(10**30), concurrency=1, progress=True)
    assert capsys.readouterr().err.startswith("1job [")


async def test_without_tqdm_it_says_what_to_install_before_any_job(clock, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="'progress' extra"):
        await for_each(echo, items := Counted([1]), progress=True)
    assert items.read == 0


class Breaking(Terminal):
    """A stream whose reader goes away after a number of writes."""

    def __init__(self, writes, terminal):
        super().__init__()
        self.writes, self.terminal = writes, terminal

    def isatty(self):
        return self.terminal

    def write(self, text):
        self.writes -= 1
        if self.writes < 0:
            raise BrokenPipeError
        return super().write(text)


def closed():
    (stream := io.StringIO()).close()
    return stream


@pytest.mark.parametrize(
    "stream",
    [
        lambda: None,
        closed,
        object,
        *[partial(Breaking, writes, terminal) for writes in (0, 1) for terminal in (False, True)],
    ],
)
async def test_the_display_never_costs_a_batch_its_results(clock, monkeypatch, capsys, stream):
    def take_tqdms_lock():
        with tqdm.get_lock():
            pass

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream())
        assert await map_concurrent(Probe(70), "ab", progress=True) == ["a", "b"]
        with pytest.raises(ValueError, match="the job's own"):
            await for_each(boom, ["the job's own"], progress=True)
    assert capsys.readouterr().out == ""
    (other := threading.Thread(target=take_tqdms_lock, daemon=True)).start()
    other.join(10)
    assert not other.is_alive()


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
async def test_tqdm_disable_silences_it(clock, monkeypatch, stream):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    monkeypatch.setattr(sys, "stderr", screen := stream())
    await for_each(Probe(70), [0], progress=True)
    assert screen.getvalue() == ""


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
async def test_a_slow_batch_shows_seconds_for_each_job(clock, monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", screen := stream())
    monkeypatch.setattr(
        "runpool._run.maps.progress.time", SimpleNamespace(monotonic=anyio.current_time)
    )
    monkeypatch.setattr("tqdm.std.time", anyio.current_time)
    await for_each(Probe(1.5), range(2), concurrency=1, progress=True)
    assert "1.50s/job" in screen.getvalue().split("\r")[-1]


DJANGO_SCRIPT = """
import asyncio, sys
import django, runpool
from django.conf import settings
from django.db import connection, models

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}}
)
django.setup()

class Page(models.Model):
    class Meta:
        app_label = "site"

with connection.schema_editor() as editor:
    editor.create_model(Page)
Page.objects.bulk_create(Page() for _ in range(3))

async def number(page):
    return page.pk

print(asyncio.run(runpool.map_concurrent(number, Page.objects.order_by("pk"), progress=True)))
print(runpool.sync.map_concurrent(number, Page.objects.order_by("pk"), progress=True))
"""


def test_a_django_queryset(tmp_path):
    command = [sys.executable, "-c", DJANGO_SCRIPT, tmp_path / "db.sqlite3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "[1, 2, 3]\n" * 2, result.stderr
    assert result.stderr.startswith("3job [")


@pytest.mark.parametrize("total", [None, 50])
async def test_a_bar_of_the_callers_is_advanced_and_left_open(clock, total, tmp_path):
    kept = Checkpoint(tmp_path / "db", version=1)
    with tqdm(total=total, initial=2, file=(shown := io.StringIO())) as bar:
        await for_each(Probe(), range(3), progress=bar, checkpoint=kept)
        assert (bar.n, bar.total, bar.disable) == (5, total or 3, False)
        await map_settled(Probe(fail=[4]), range(5), progress=bar, checkpoint=kept)
        assert (bar.n, bar.initial) == (10, 2 + 3)
    assert "resumed=3, failed=1" in shown.getvalue()
    await for_each(Probe(), range(3), progress=tqdm(disable=True))
