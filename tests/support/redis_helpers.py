import json
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute

from runpool.redis import RedisLimiter, StoreUnavailable


def connect(server, **options):
    return RedisLimiter.connect(getattr(server, "url", server), **{"name": "t"} | options)


async def until(condition, seconds=20):
    with anyio.fail_after(seconds):
        while not await condition():
            await anyio.sleep(0.01)


async def counts(limit, active, pending):
    async def reached():
        with suppress(StoreUnavailable):
            stats = await limit.statistics()
            return (stats.active, stats.pending) == (active, pending)

    await until(reached)


async def is_free(limit, **options):
    with suppress(anyio.WouldBlock, StoreUnavailable):
        async with limit.slot(wait=False, **options):
            return True
    return False


class Worker:
    def __init__(self, server, backend="asyncio", **options):
        script = Path(__file__).with_name("redis_worker.py")
        command = [sys.executable, script, backend, json.dumps({"url": server.url} | options)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    async def says(self, word):
        """Wait for a line that begins with `word`."""
        read = self.process.stdout.readline
        while line := await anyio.to_thread.run_sync(read, abandon_on_cancel=True):
            if line.startswith(word):
                return line.split()
        raise AssertionError(f"the worker never said {word!r}")

    def timeline(self):
        lines = [line.split() for line in self.process.stdout]
        assert self.process.wait() == 0
        return [(float(line[1]), line[0]) for line in lines if len(line) == 2]


class Proxy:
    """Stands between clients and a server, and loses what it is told to."""

    def __init__(self, port):
        self.port, self.links = port, set()
        self.cut_after = None  # the next command with these bytes arrives, but its reply does not
        self.sent = b""
        self.blocked = False
        self.muted = False  # whether all that the server says is lost, with the connection left up

    def drop(self):
        for scope in self.links:
            scope.cancel()

    async def serve(self, client):
        doomed = False

        async def up():
            nonlocal doomed
            async for data in client:
                if self.cut_after and self.cut_after in data:
                    self.cut_after, doomed = None, True
                self.sent = self.sent[-100_000:] + data
                await server.send(data)

        async def down():
            async for data in server:
                if doomed:
                    return
                if not self.muted:
                    await client.send(data)

        async def pump(direction):
            with suppress(anyio.BrokenResourceError):
                await direction()
            group.cancel_scope.cancel()

        async with client, await anyio.connect_tcp("127.0.0.1", self.port) as server:
            async with anyio.create_task_group() as group:
                self.links.add(group.cancel_scope)
                for direction in () if self.blocked else (up, down):
                    group.start_soon(pump, direction)
            self.links.remove(group.cancel_scope)


@asynccontextmanager
async def proxy_to(server):
    proxy = Proxy(server.port)
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    proxy.url = f"redis://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, proxy.serve)
        yield proxy
        await anyio.sleep(0.05)
        group.cancel_scope.cancel()
