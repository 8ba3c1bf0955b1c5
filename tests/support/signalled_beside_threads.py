"""Signals land in the main thread at seeded moments, while it shares a limiter with three more."""

import random
import signal
import sys
import threading
import traceback

import httpx

from runpool import Adaptive, Rate, sync
from runpool.httpx import Transport

CAP = 4
limit = sync.Limiter(Adaptive(max=CAP) if sys.argv[2] == "adaptive" else CAP, rate=Rate(10**6))
server = httpx.MockTransport(lambda _: httpx.Response(200, content=iter([b"reply"])))
transport, request = Transport(limit, server), httpx.Request("GET", "http://example.invalid")
over, laps = threading.Event(), []


class SoftTimeLimit(Exception):
    """As a task queue's worker raises from its handler."""


def lap():
    with limit:
        pass
    limit.run(int)
    with limit.slot(key="a"):
        pass
    transport.handle_request(request).close()


def neighbour():
    count = 0
    while not over.wait(0.0005):
        lap()
        count += 1
    laps.append(count)


def interrupt(signum, frame):
    """The interpreter can raise before the first line of an `__exit__`, and so skip it."""
    while frame.f_code is interrupt.__code__:
        frame = frame.f_back
    if frame.f_code.co_name == "__exit__" and frame.f_lineno == frame.f_code.co_firstlineno:
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
    elif moments.random() < 0.5:
        signal.raise_signal(signal.SIGINT)
    else:
        raise SoftTimeLimit


def lost(unraisable):
    """It also drops an error that lands in a finalizer. Send another."""
    if unraisable.exc_type in (KeyboardInterrupt, SoftTimeLimit):
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
    else:
        sys.__unraisablehook__(unraisable)


sys.unraisablehook, moments = lost, random.Random(0)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
signal.signal(signal.SIGALRM, interrupt)
lap()
neighbours = [threading.Thread(target=neighbour) for _ in range(3)]
for thread in neighbours:
    thread.start()
for _ in range(int(sys.argv[1])):
    try:
        signal.setitimer(signal.ITIMER_REAL, 2e-5 * 200 ** moments.random())
        while True:
            lap()
    except (KeyboardInterrupt, SoftTimeLimit) as error:
        traceback.clear_frames(error.__traceback__)  # a response that it had in hand is dropped
over.set()
for thread in neighbours:
    thread.join()
assert len(laps) == 3 and all(laps), laps
assert (limit.active_count, limit.pending_count) == (0, 0), limit
limit.concurrency = CAP
with limit.slot(weight=CAP, wait=False):
    print("done")
