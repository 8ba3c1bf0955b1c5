"""`Adaptive()` and `Retry()`, with nothing named, against the limits of a real nginx."""

import asyncio
import contextlib
import itertools
import shutil
import socket
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
from bench_adaptive_http import server
from harness import ROOT, table

# isort: split
from redis_servers import free_port, wait_for

import runpool

SECONDS, WORK = 30, 0.1  # for each row, start-up included; and for a reply, on average
# Each with the replies a second that it allows.
LIMITS = {
    "`limit_req`, 20 a second, no burst": ("limit_req zone=twenty", 20),
    "`limit_req`, 100 a second, no burst": ("limit_req zone=hundred", 100),
    "`limit_conn`, 5": ("limit_conn connections 5", 5 / WORK),
    "`limit_conn`, 20": ("limit_conn connections 20", 20 / WORK),
}
CONFIGURATION = """
user {user}; daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    limit_req_zone $server_port zone=twenty:1m rate=20r/s;
    limit_req_zone $server_port zone=hundred:1m rate=100r/s;
    limit_conn_zone $server_port zone=connections:1m;
    server {{ listen 127.0.0.1:{port}; location / {{ {limit}; proxy_pass {behind}; }} }}
}}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx(limit, behind):
    program, port = (
        shutil.which("nginx") or ROOT / ".tools" / "nginx" / "bin" / "nginx",
        free_port(),
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "nginx.conf")
        user = f"{Path(folder).owner()} {Path(folder).group()}"  # for root, it would want "nobody"
        file.write_text(CONFIGURATION.format(user=user, port=port, limit=limit, behind=behind))
        with subprocess.Popen([program, "-p", folder, "-e", "stderr", "-c", file]) as process:
            try:
                wait_for(lambda: is_listening(port))
                yield f"http://127.0.0.1:{port}/"
            finally:
                process.terminate()


async def measure(url):
    statuses = Counter()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def fetch(item):
            async with session.get(url) as response:
                await response.read()
                statuses[response.status] += time.perf_counter() < stop
                runpool.check_response(response)

        stop = time.perf_counter() + SECONDS
        items = itertools.takewhile(lambda _: time.perf_counter() < stop, itertools.count())
        options = {"concurrency": runpool.Adaptive(), "retry": runpool.Retry()}
        outcomes = await runpool.map_settled(fetch, items, **options)
    return statuses, sum(hasattr(each, "error") for each in outcomes)


def run():
    rows = []
    with server(1000, WORK) as behind:
        for name, (limit, allowed) in LIMITS.items():
            with nginx(limit, behind) as url:
                statuses, lost = asyncio.run(measure(url))
            used, refused = statuses[200] / SECONDS / allowed, statuses[503] / statuses.total()
            rows.append([name, f"{used:.0%}", f"{refused:.1%}", lost])
    return table(["limit", "used", "refused", "items lost"], rows)
