import os
import subprocess
import sys
import threading
from functools import partial

import blocking
import pytest
from helpers import notes

from runpool import (
    RunpoolError,
    for_each,
    in_process,
    map_concurrent,
    map_settled,
)


async def test_as_many_processes_as_were_asked_for(two_backends, tmp_path):
    count = (os.cpu_count() or 1) % 6 + 1
    meet = in_process(partial(blocking.meet, tmp_path))
    assert len(set(await map_concurrent(meet, [count] * count, concurrency=count))) == count
    assert await in_process(blocking.power)(2, exponent=5) == 32


async def test_a_process_is_killed_on_timeout(two_backends, tmp_path):
    meet = in_process(partial(blocking.meet, tmp_path))
    pid = await meet(1)
    with pytest.raises(TimeoutError):
        await for_each(meet, [99], timeout=0.3)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_what_goes_wrong_in_a_process_is_explained(two_backends):
    plain, awkward = await map_settled(in_process(blocking.raises), ["x", "awkward"], concurrency=1)
    assert (type(plain.error), type(awkward.error)) == (KeyError, RunpoolError)
    assert "blocking.py" in notes(plain.error) and "in raises" in notes(plain.error)
    assert "Awkward: 1 and 2" in notes(awkward.error)
    with pytest.raises(TypeError, match="the result cannot be sent"):
        await in_process(blocking.returns_a_lambda)(0)
    with pytest.raises(TypeError, match="an argument cannot be sent"):
        await in_process(blocking.power)(threading.Lock())


def test_a_scripts_own_function_is_sent_but_not_a_prompts(tmp_path):
    code = (
        "import runpool\n"
        "def double(n): return 2 * n\n"
        "work = runpool.in_process(double)\n"
        "if __name__ == '__main__':\n"
        "    print(runpool.sync.map_concurrent(work, [1, 2]))"
    )
    (script := tmp_path / "script.py").write_text(code)
    python = partial(subprocess.run, capture_output=True, text=True)
    result = python([sys.executable, "-W", "error", script])
    assert (result.stdout, result.stderr) == ("[2, 4]\n", "")
    script.write_text(code.replace("if __name__ == '__main__'", "if True"))
    assert 'must be under \'if __name__ == "__main__"' in python([sys.executable, script]).stderr
    assert "notebook or prompt" in python([sys.executable, "-c", code]).stderr
