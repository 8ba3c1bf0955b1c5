"""Real Redis servers on loopback, for the tests and the benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

INSTALL_HINT = (
    "The Redis tests were skipped: there is no redis-server. Install one with "
    "'apt-get install redis-server' or 'brew install redis', and run them again."
)
TOOLS = Path(__file__).parents[2] / ".tools" / "redis" / "bin"


def redis_binary(name="redis-server"):
    return shutil.which(name) or shutil.which(name, path=TOOLS)


def free_port():
    """One outside the range that outgoing connections draw from, so it stays free in a restart."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 20_000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Server:
    def __init__(self, *options, config="", sentinel=False):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        self.socket = self.folder / "sock"
        (self.folder / "conf").write_text(config)
        self.options = ["--sentinel"] if sentinel else ["--save", "", *map(str, options)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        command = [redis_binary(), "conf", "--port", str(self.port), "--bind", "127.0.0.1"]
        command += ["--unixsocket", str(self.socket), *self.options]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(lambda: self.cli("PING").startswith(("PONG", "NOAUTH")))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def cli(self, *words):
        command = [redis_binary("redis-cli"), "-s", str(self.socket), *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()

    def command_stats(self):
        """{command: {"calls": ..., "usec": ...}}, the commands inside scripts included."""
        lines = [line for line in self.cli("INFO", "commandstats").split() if ":" in line]
        return {
            name.removeprefix("cmdstat_"): {
                field: float(value) for field, value in (f.split("=") for f in fields.split(","))
            }
            for name, fields in (line.split(":") for line in lines)
        }
