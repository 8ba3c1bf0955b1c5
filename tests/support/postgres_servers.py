"""A real PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from redis_servers import free_port, wait_for

INSTALL_HINT = (
    "there is no PostgreSQL server: install one with 'apt-get install postgresql' or "
    "'brew install postgresql'"
)
TOOLS = Path(__file__).parents[2] / ".tools" / "postgres" / "bin"


def postgres_folder():
    """Where the server's programs are, or None. Debian keeps them off PATH."""
    on_path = [Path(found).resolve().parent] if (found := shutil.which("postgres")) else []
    folders = [*on_path, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), TOOLS]
    return next((folder for folder in folders if (folder / "postgres").exists()), None)


class PostgresServer:
    def __init__(self, max_connections=100):
        self.max_connections = max_connections

    def __enter__(self):
        self.port, password = free_port(), secrets.token_hex()
        self.url = f"postgresql://tests:{password}@127.0.0.1:{self.port}/postgres"
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self.process = None
        try:
            self.start(password)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process is not None:
            # Unlike SIGKILL, this also ends its children and frees its shared memory.
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
        shutil.rmtree(self.folder)

    def start(self, password):
        (self.folder / "password").write_text(password)
        if os.geteuid() == 0:
            for path in self.folder, self.folder / "password":
                shutil.chown(path, "nobody")
        arguments = ["data", "--username=tests", "--pwfile=password", "--auth=password"]
        initdb = self.run("initdb", *arguments, "--no-sync", "--no-locale", "--encoding=UTF8")
        assert initdb.wait() == 0, self.log()
        self.listen()

    def listen(self):
        def ready():
            assert self.process.poll() is None, self.log()
            return "ready to accept connections" in self.log()

        arguments = ["-D", "data", "-h", "127.0.0.1", f"-p{self.port}", f"-N{self.max_connections}"]
        options = ["--unix_socket_directories=", "--fsync=off", "--autovacuum=off"]
        self.process = self.run("postgres", *arguments, *options)
        wait_for(ready)

    def restart(self, after):
        self.process.send_signal(signal.SIGINT)  # which ends every session, and then the server
        self.process.wait()
        time.sleep(after)
        self.listen()

    def run(self, program, *arguments):
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        with (self.folder / "log").open("w") as log:
            command = [postgres_folder() / program, *arguments]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, user=user)

    def log(self):
        return (self.folder / "log").read_text()
