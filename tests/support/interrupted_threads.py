"""Interrupts blocking code with a real SIGINT at seeded moments, and checks what is left."""

import itertools
import random
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import httpx

import runpool
from runpool import sync
from runpool.httpx import Transport

limit = sync.Limiter(3)
started, returned, seen = [], [], []
server = httpx.MockTransport(lambda _: httpx.Response(200, content=iter([b"reply"])))
quiet, other = Transport(limit, server), Transport(limit, server)
request = httpx.Request("GET", "http://example.invalid")


def job(item):
    started.append(item)
    time.sleep(item % 3 / 1000)
    returned.append(item)


def record(settled):
    seen.append(settled.item)


def a_map():
    sync.for_each(job, itertools.count(), concurrency=3, on_settled=record)


def a_shared_map():
    sync.for_each(job, itertools.count(), limiter=limit, on_settled=record)


def an_executor():
    sync.for_each(runpool.in_executor(executor, job), range(10**9), on_settled=record)


def a_stream():
    with sync.stream_settled(job, itertools.count(), limiter=limit, on_settled=record) as results:
        for _ in results:
            pass


def calls():
    while True:
        limit.run(int, weight=2)


def a_waiter():
    limit.pause()
    try:
        with limit:
            raise AssertionError("it was let in")
    finally:
        limit.resume()


def blocks():
    while True:
        with limit:
            pass


def requests():
    while True:
        for transport in (quiet, quiet, quiet, other):
            transport.handle_request(request).close()


def interrupt(signum, frame):
    """The interpreter can raise before the first line of an `__exit__`, and so skip it."""
    while frame.f_code is interrupt.__code__:  # the timer below has fired before this returned
        frame = frame.f_back
    if frame.f_code.co_name == "__exit__" and frame.f_lineno == frame.f_code.co_firstlineno:
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
    else:
        signal.raise_signal(signal.SIGINT)


def lost(unraisable):
    """It also drops a Ctrl-C that lands in a finalizer. Press it again."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
    else:
        sys.__unraisablehook__(unraisable)


sys.unraisablehook = lost
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
signal.signal(signal.SIGALRM, interrupt)
scenario, rounds = globals()[sys.argv[1]], int(sys.argv[2])
moments = random.Random(sys.argv[1])
limit.run(int)
with ThreadPoolExecutor(2) as executor:
    for _ in range(rounds):
        del started[:], returned[:], seen[:]
        try:
            signal.setitimer(signal.ITIMER_REAL, 2e-5 * 1000 ** moments.random())
            scenario()
        except KeyboardInterrupt as error:
            assert not hasattr(error, "__notes__"), error.__notes__
            if scenario is requests:  # a response that it had in hand is dropped
                traceback.clear_frames(error.__traceback__)
            assert (limit.active_count, limit.pending_count) == (0, 0)
            assert sorted(started) == sorted(returned) == sorted(seen)
        else:
            raise AssertionError("Ctrl-C was swallowed")
        limit.resume()
deadline = time.monotonic() + 20
while "runpool" in [thread.name for thread in threading.enumerate()]:
    assert time.monotonic() < deadline, "a loop lives on"
    time.sleep(0.01)
print("done")
