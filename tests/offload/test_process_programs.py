"""Whole programs: how they are started, what they print, and what is left when they end."""

import os
import random
import signal
import sys
import time
import zipapp

import psutil
import pytest
from process_helpers import (
    HEAD,
    alive,
    eventually,
    published,
    python,
    started,
    windows_lacks,
    write,
)

DOUBLE = """
def double(n): return 2 * n
work = in_process(double)
if __name__ == "__main__":
    print(sync.map_concurrent(work, [1, 2], concurrency=1))
"""


def test_a_prompts_function_is_refused_but_not_a_modules():
    assert "notebook or prompt" in python("-c", HEAD + DOUBLE)[1]
    typed = "import runpool\ndef f(_): ...\n\nrunpool.in_process(f)\n"
    assert "notebook or prompt" in "".join(python("-m", "asyncio", input=typed))
    piped = HEAD + "print(sync.map_concurrent(in_process(abs), [-1]))"
    assert python("-", input=piped) == ("[1]\n", "")


def test_a_script_without_a_guard_is_told_so(tmp_path):
    code = DOUBLE.replace('__name__ == "__main__"', "True").replace("concurrent", "settled")
    out, err = python(write(tmp_path / "script.py", code + "    sync.for_each(work, [1])"))
    assert out.count("\n") == 1 and "exited with code 1 as it started" in out
    assert "must be under 'if __name__ == \"__main__\":'" in err.splitlines()[-2]


def test_a_package_without_a_guard_is_imported_only_if_need_be(tmp_path):
    code = """
    def own(_): ...
    print(sync.map_concurrent(in_process(abs), [-1]))
    sync.for_each(in_process(own), [0])
    """
    write(tmp_path / "tool" / "__main__.py", code)
    out, err = python("-m", "tool", cwd=tmp_path)
    assert out == "[1]\n" and "RuntimeError" in err and "must be under 'if __name__" in err


def test_a_scripts_own_classes_and_arguments(tmp_path):
    code = """
    import dataclasses, multiprocessing
    WORD = sys.argv[1]
    @dataclasses.dataclass
    class Point:
        x: object
    class Refused(Exception): ...
    @in_process
    def work(point):
        if not point.x:
            raise Refused(WORD)
        return Point(WORD)
    if __name__ == "__main__":
        def hidden(_): ...
        good, bad = sync.map_settled(work, [Point(1), Point(0)], concurrency=1)
        print(good.value == Point("hi"), type(bad.error) is Refused)
        print("not under" in sync.map_settled(in_process(hidden), [0])[0].error.__notes__[0])
        multiprocessing.set_start_method("spawn")  # the choice is still the program's
    """
    assert python(write(tmp_path / "script.py", code), "hi") == ("True True\nTrue\n", "")


@pytest.mark.parametrize("command", ["-m tool.cli", "-m tool", "app.pyz"])
def test_a_main_module_in_a_package(tmp_path, command):
    write(tmp_path / "tool" / "__init__.py", "")
    for name in ("cli", "__main__"):
        write(tmp_path / "tool" / f"{name}.py", "from . import os" + DOUBLE)
    decorated = DOUBLE.replace("def ", "@in_process\ndef ").replace("in_process(double)", "double")
    write(tmp_path / "app" / "__main__.py", decorated)
    zipapp.create_archive(tmp_path / "app")
    assert python(*command.split(), cwd=tmp_path) == ("[2, 4]\n", "")


def test_output_arrives_in_order_wherever_it_is_sent(tmp_path):
    code = """
    @in_process
    def say(word):
        print(word, flush=False)
        subprocess.run("echo x", shell=True)
        print("no newline", end=" " if word != "last" else "\\n")
        print(word, file=sys.stderr)
        if word == "last":
            os._exit(1)
    if __name__ == "__main__":
        for word in "ab":
            print("before")
            sync.for_each(say, [word])
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
        sync.map_settled(say, ["last"])
    """
    out, err = python(write(tmp_path / "script.py", code), cwd=tmp_path)
    assert (out, err) == ("before\na\nx\nno newline before\nb\nx\nno newline ", "a\nb\nlast\n")
    assert (tmp_path / "log").read_text() == "last\nx\nno newline\n"


@windows_lacks("/dev/tty")
def test_a_job_can_read_the_terminal(tmp_path):
    code = """
    import fcntl, termios
    def ask(_):
        with open("/dev/tty") as terminal:
            return terminal.readline()
    if __name__ == "__main__":
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        print(sync.map_concurrent(in_process(ask), [0], timeout=20))
    """
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb", 0) as stdin:
        keys.write(b"yes\n")
        assert python(write(tmp_path / "script.py", code), stdin=stdin) == ("['yes\\n']\n", "")


ENDINGS = """
import threading, process_jobs
ending = sys.argv[1]
if __name__ != "__main__" and ending == "importing":
    process_jobs.start_programs(".")
if __name__ == "__main__":
    work = in_process(process_jobs.start_programs)
    if ending == "idle":
        anyio.run(work, ".", "return")
    else:
        threading.Thread(target=sync.for_each, args=[work, ["."]], daemon=True).start()
    input()
"""


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "group", "importing", "exit", "idle"])
def test_nothing_outlives_the_program(tmp_path, ending):
    with started(write(tmp_path / "script.py", ENDINGS), ending, cwd=tmp_path) as program:
        pids = published(tmp_path)
        family = [psutil.Process(pid) for pid in pids]
        family += psutil.Process(program.pid).children(recursive=True)
        try:
            if ending in ("exit", "idle"):
                program.stdin.write("\n")
                program.stdin.flush()
                assert program.wait(20) == 0
            elif ending == "group" and sys.platform == "linux":
                os.killpg(program.pid, signal.SIGKILL)
            elif ending == "SIGTERM":
                program.terminate()
            else:
                program.kill()
            eventually(lambda: not alive(each.pid for each in family))
        finally:
            for each in family:
                if each.is_running() and alive([each.pid]):
                    each.kill()
        assert "Traceback" not in program.communicate(timeout=20)[1]


def test_an_idle_worker_exits_in_good_order_with_the_program(tmp_path):
    code = """
    import runpool._offload.processes.pool as workers
    workers.IDLE_SECONDS = workers.EXIT_SECONDS = 1000
    class Log:
        def __del__(self, write=os.write): write(1, b"closed")
    def work(_):
        sys.log = Log()
    if __name__ == "__main__":
        sync.for_each(in_process(work), [0])
    """
    assert python(write(tmp_path / "script.py", code)) == ("closed", "")


@windows_lacks("fork")
def test_a_forked_child_has_workers_of_its_own(tmp_path):
    code = """
    import multiprocessing, warnings
    warnings.filterwarnings("ignore", ".*fork")
    def worker():
        return anyio.run(in_process(os.getpid))
    def check():
        print(worker() != first, flush=True)
    if __name__ == "__main__":
        first = worker()
        if not os.fork():
            sys.exit(check())
        os.wait()
        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        child.start()
        child.join()
        workers = multiprocessing.active_children()
        print(len(workers), worker() == first)
    """
    code = code.replace(
        "    def worker", "    runpool._offload.processes.pool.IDLE_SECONDS = 99\n    def worker"
    )
    assert python(write(tmp_path / "script.py", code)) == ("True\nTrue\n1 True\n", "")


INTERRUPTED = """
def work(item):
    time.sleep(len(item) % 3 / 100)
    return item
def items():
    print("ready", flush=True)
    while True:
        yield from [b"", b"a", bytes(300_000), b"ab"]
async def main():
    await runpool.for_each(in_process(work), items(), concurrency=2)
if __name__ == "__main__":
    try:
        if sys.argv[1] == "sync":
            sync.for_each(in_process(work), items(), concurrency=2)
        else:
            anyio.run(main, backend=sys.argv[1])
    except BaseException as error:
        print(repr(error), getattr(error, "__notes__", []))
"""


@windows_lacks("SIGINT for a process group")
@pytest.mark.parametrize("face", ["asyncio", "trio", "sync"])
def test_ctrl_c_at_any_moment(tmp_path, face):
    script, moments = write(tmp_path / "script.py", INTERRUPTED), random.Random(face)
    # As the interpreter starts, as the script is imported, and among the jobs.
    for latest in [0.02, 0.15, 0.6, *[0.6] * (int(os.environ.get("EXAMPLES", 0)) // 100)]:
        with started(script, face) as program:
            assert program.stdout.readline() == "ready\n"
            time.sleep(moments.uniform(latest / 4, latest))
            os.killpg(program.pid, signal.SIGINT)
            # Every worker holds these pipes, so they end only when all have gone.
            assert program.communicate(timeout=30) == ("KeyboardInterrupt() []\n", "")
