import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import complaints

FACES = [backend + way for backend in ("trio", "asyncio") for way in ("", "-stream", "-queue")]


@pytest.mark.turns("work")
@pytest.mark.parametrize("face", [*FACES, "sync"])
@pytest.mark.parametrize("work", ["waits", "blocks", "races"])
def test_ctrl_c(face, work):
    script = Path(__file__).parents[1] / "support" / "interrupted.py"
    with subprocess.Popen(
        [sys.executable, "-X", "dev", "-W", "error", script, face, work],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        assert child.stdout.readline() == "ready\n"
        if sys.platform != "win32":  # there the script interrupts itself when its input is closed
            child.send_signal(signal.SIGINT)
        out, errors = child.communicate(timeout=30)
    report = json.loads(out)
    assert (report["error"], report["threads"], report["held"]) == (
        "KeyboardInterrupt()",
        ["MainThread"],
        0,
    )
    assert complaints(errors) == ""
    if work != "races":
        assert report["seen"] == report["returned"]
        assert report["started"] == report["cleaned"] == list(range(10))


@pytest.mark.skipif(sys.platform == "win32", reason="it uses a POSIX timer")
@pytest.mark.parametrize(
    "scenario",
    ["a_map", "a_shared_map", "an_executor", "a_stream", "calls", "a_waiter", "blocks", "requests"],
)
def test_ctrl_c_at_any_moment_in_blocking_code(scenario):
    script = Path(__file__).parents[1] / "support" / "interrupted_threads.py"
    command = [sys.executable, "-W", "error", script, scenario, os.environ.get("EXAMPLES", "100")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.stderr, done.stdout) == ("", "done\n")


@pytest.mark.skipif(sys.platform == "win32", reason="it uses a POSIX timer")
@pytest.mark.parametrize("cap", ["fixed", "adaptive"])
def test_a_thousand_signals_damage_no_limiter_that_threads_share(cap):
    script = Path(__file__).parents[1] / "support" / "signalled_beside_threads.py"
    command = [sys.executable, "-W", "error", script, "1000", cap]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.stderr, done.stdout) == ("", "done\n")
