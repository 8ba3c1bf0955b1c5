import io
import re
import sys
import threading

import anyio
import pytest
from helpers import Counted, Probe, echo

from runpool import Retry, for_each, map_settled, stream_concurrent


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_a_terminal_shows_done_of_total_and_the_counts(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    probe, retry = Probe(lambda n: n, fail={1}), Retry(2, backoff=1, jitter=False)
    await map_settled(probe, [1, 5, 5], retry=retry, progress="pages")
    frames = screen.getvalue().split("\r")
    assert any("0/3" in each and "running=2, retrying=1]" in each for each in frames)
    assert any("1/3" in each and "failed=1, running=2]" in each for each in frames)
    assert re.match(r"pages: 100%.*3/3 \[\d\d:\d\d<.*s.*, failed=1\] *\n", frames[-1])
    assert not any("tqdm" in type(thread).__module__ for thread in threading.enumerate())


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
    assert re.match(rf"{1 + (ending == 'failure')} \[.*\] *\n$", last)
    assert "running" not in last


async def test_a_log_file_gets_a_line_a_minute_and_one_at_the_end(clock, capsys):
    await for_each(Probe(), range(150), concurrency=1, progress=True)
    text = capsys.readouterr().err
    assert (len(text.splitlines()), "\r" in text, "150/150" in text) == (3, False, True)


async def test_an_input_whose_length_is_unknown_or_too_large(clock, capsys):
    with anyio.move_on_after(1.5):
        await for_each(Probe(), range(10**30), concurrency=1, progress=True)
    assert capsys.readouterr().err.startswith("1 [")


async def test_without_tqdm_it_says_what_to_install_before_any_job(clock, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="'progress' extra"):
        await for_each(echo, items := Counted([1]), progress=True)
    assert items.read == 0
