"""A batch for a test to kill. Each job notes its start in a log that survives that."""

import json
import os
import sys
from functools import partial

import anyio

import runpool

folder, face, count = sys.argv[1:]
log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def job(item):
    os.write(log, b"%d\n" % item)
    await anyio.sleep(item % 3 / 1000)
    return f"{item:<4000}"  # large enough for the file's own log to be moved into it often


items = [n - n % 2 * (n % 10 == 1) for n in range(int(count))]  # some come twice
options = {"concurrency": 8, "checkpoint": f"{folder}/run.db"}
print("ready", flush=True)
if face == "sync":
    results = runpool.sync.map_concurrent(job, iter(items), **options)
else:
    keyed = {"limiter": runpool.Limiter(per_key=5), "key": lambda item: item % 2}
    results = anyio.run(
        partial(runpool.map_concurrent, job, items, **options, **keyed), backend=face
    )
print(json.dumps([int(each) for each in results] == items))
