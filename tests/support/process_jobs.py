"""Jobs for worker processes that start, hang, crash and look about them."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import runpool

SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(100)"]
limit = runpool.Limiter(2)


def pid(_=None):
    return os.getpid()


def echo(value):
    return value


def look(_=None):
    return os.getcwd(), os.environ.get("COLOUR"), sys.path[-1], sys.argv[1:]


def wander(folder):
    before = os.getpid(), os.getcwd(), os.environ.get("COLOUR")
    os.chdir(folder)
    os.environ["COLOUR"] = "the job's"
    return before


def die(how):
    if how is None:
        return "well"
    if how >= 0:
        os._exit(how)
    os.kill(os.getpid(), -how)


def sleep_holding_the_gil(seconds):
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(1000 * seconds)
    else:
        ctypes.PyDLL(None).sleep(seconds)


def start_programs(folder, then="hang"):
    """Start a child, one in a session of its own and an orphan. Publish all the pids."""
    children = [subprocess.Popen(SLEEPER), subprocess.Popen(SLEEPER, start_new_session=True)]
    pids = [os.getpid(), *(child.pid for child in children)]
    if sys.platform == "linux":
        pids.append(int(subprocess.check_output("sleep 100 >/dev/null & echo $!", shell=True)))
    Path(folder, "part").write_text(" ".join(map(str, pids)))
    Path(folder, "part").rename(Path(folder, "pids"))
    if then == "crash":
        os._exit(3)
    if then == "hang":
        sleep_holding_the_gil(100)
    for child in children:
        child.returncode = 0  # or Popen would warn that it is left running


def own_pools(n):
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    with ProcessPoolExecutor(1) as executor, context.Pool(1) as pool:
        return executor.submit(abs, -n).result(), pool.apply(abs, [-n])


def interrupt_a_child(_):
    with subprocess.Popen(["sleep", "100"]) as child:
        child.send_signal(signal.SIGINT)
    return child.returncode


def nested(n):
    return runpool.sync.map_concurrent(runpool.in_process(abs), [-n])


def write_to(connection, padding=None):
    with connection:
        connection.send("hello")
    ours, theirs = multiprocessing.Pipe()
    ours.send("back")
    return theirs


@runpool.in_process
def decorated(n):
    return n + 1, os.getpid()


@limit
@runpool.in_process
def stacked(n):
    return n + 2, os.getpid()


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def scale(self, n):
        return self.factor * n

    __call__ = scale

    @runpool.in_process
    def remotely(self, n):
        return self.factor * n


class Gate:
    """Calls `Gate.hook` while it is pickled or unpickled in the program."""

    hook = None

    def __reduce__(self):
        return _through_gate(), ()


def _through_gate():
    if Gate.hook:
        Gate.hook()
    return _out_of_gate


def _out_of_gate():
    _through_gate()
    return Gate()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def unloadable(_):
    return Unloadable()


def nap(seconds):
    time.sleep(seconds)
    return os.getpid()
