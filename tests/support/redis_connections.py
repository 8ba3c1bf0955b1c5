"""For tests of how a limiter connects."""

import re
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest
from anyio.abc import SocketAttribute
from helpers import Probe
from redis_helpers import connect

from runpool import Rate, for_each
from runpool.redis import StoreUnavailable

PAGE = (Path(__file__).parents[2] / "docs" / "redis-connecting.md").read_text("utf-8")
SERVER_RIGHTS, SENTINEL_RIGHTS = (
    line.split() for line in re.findall(r"^ACL SETUSER .*", PAGE, re.MULTILINE)
)


def recipe(name, *servers):
    """The docs' function of this name, with these servers in place of its hosts."""
    (code,) = re.findall(rf"```python\n([^`]*def {name}\(\)[^`]*)```", PAGE)
    ports = iter(server.port for server in servers)
    code = re.sub(r'"[\w-]+\.internal", \d+', lambda _: f'"127.0.0.1", {next(ports)}', code)
    assert "internal" not in code
    exec(code, names := {})
    return names[name]


async def shares_its_limits(url, name="t"):
    probe = Probe(0.01)
    limits = {"name": name, "concurrency": 2, "per_key": 1, "per_key_rate": Rate(50)}
    async with connect(url, **limits) as a, connect(url, **limits) as b:
        with anyio.fail_after(4):  # less than a heartbeat, so the news must get through
            async with anyio.create_task_group() as group:
                for limit in (a, b):
                    group.start_soon(lambda it=limit: for_each(probe, "abcab", limiter=it, key=str))
    assert (len(probe.starts), probe.peak) == (10, 2)


async def refusal(url, **options):
    with pytest.raises(StoreUnavailable) as caught:
        async with connect(url, **options):
            pass
    return caught.value


def chain(error):
    """The text of an error and of all that it holds, even what a traceback would not print."""
    if error is None:
        return ""
    held = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
    return f"{error!r} {error} {' '.join(map(chain, held))}"


def greeting(version="7.0.0"):
    facts = f"+proto\r\n:3\r\n+id\r\n:1\r\n+version\r\n+{version}\r\n+role\r\n+master\r\n"
    return b"%4\r\n" + facts.encode()


@asynccontextmanager
async def pretend_server(answer):
    """Gives the port of a server that replies to whatever it receives with `answer(data)`."""

    async def serve(client):
        with suppress(anyio.BrokenResourceError):
            async with client:
                async for data in client:
                    await client.send(answer(data))

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, serve)
        yield listener.extra(SocketAttribute.local_port)
        group.cancel_scope.cancel()
