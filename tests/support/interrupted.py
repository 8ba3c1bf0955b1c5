"""A batch for a test to interrupt. It prints what became of it."""

import _thread
import itertools
import json
import signal
import sys
import threading
import time

import anyio

import runpool

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
face, work = sys.argv[1:]
started, cleaned, returned, seen = [], [], [], []
limit = runpool.Limiter(4)


def begin(item):
    started.append(item)
    if len(started) == 10:
        print("ready", flush=True)


async def waits(item):
    try:
        begin(item)
        await anyio.sleep(0 if item < 6 else 60)
        returned.append(item)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.05)
        cleaned.append(item)


async def races(item):
    """Keeps the loop busy, so that the signal lands anywhere in runpool's own code."""
    begin(item)
    await anyio.lowlevel.checkpoint()


def blocks(item):
    begin(item)
    time.sleep(0 if item < 6 else 0.5)  # well short of the second after which a line is logged
    returned.append(item)
    cleaned.append(item)


async def main():
    fn = runpool.in_thread(blocks) if work == "blocks" else globals()[work]
    if face.endswith("stream"):
        async with runpool.stream_settled(fn, itertools.count(), **options) as results:
            async for _ in results:
                pass
    elif face.endswith("queue"):
        async with runpool.Queue(limiter=limit, max_pending=5) as queue:
            queue.subscribe(
                lambda event: event.kind == "succeeded" and seen.append(event.job.index)
            )
            for item in itertools.count():
                await queue.put(fn, item)
    else:
        await runpool.map_settled(fn, itertools.count(), **options)


def interrupt_when_input_ends():
    """Windows sends Ctrl-C only to a whole console. It arrives like this, in a new thread."""
    sys.stdin.read()
    signal.raise_signal(signal.SIGINT)


if sys.platform == "win32":
    _thread.start_new_thread(interrupt_when_input_ends, ())  # which `threading` does not list
options = {"limiter": limit, "on_settled": lambda each: seen.append(each.item)}
try:
    if face == "sync":
        runpool.sync.map_settled(globals()[work], itertools.count(), **options)
    else:
        anyio.run(main, backend=face.partition("-")[0])
except BaseException as error:
    # anyio and trio keep idle daemon threads for reuse, for ten seconds.
    pooled = ("AnyIO worker thread", "Trio thread")
    threads = [each.name for each in threading.enumerate() if not each.name.startswith(pooled)]
    report = {"error": repr(error), "threads": threads, "held": limit.active_count}
    lists = {"started": started, "cleaned": cleaned, "returned": returned, "seen": seen}
    print(json.dumps(report | {name: sorted(each) for name, each in lists.items()}))
