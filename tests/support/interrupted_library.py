"""Runs a library's jobs until a test sends Ctrl-C, and prints how the program ended."""

import asyncio
import signal
import sys

from batches import all_at_once
from libraries import JOBS, LIBRARIES, with_its_own_client

import runpool

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
name, address, entry = sys.argv[1:]
library = LIBRARIES[name][0](address)


async def main():
    async with library.open():
        await all_at_once(entry, library.job, range(JOBS))


try:
    if entry == "sync":
        runpool.sync.map_concurrent(with_its_own_client(library), range(JOBS), concurrency=JOBS)
    else:
        asyncio.run(main())
except BaseException as error:
    print(repr(error))
