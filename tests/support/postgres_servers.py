"""A real PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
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
        programs, log = postgres_folder(), self.folder / "log"
        (self.folder / "password").write_text(password)
        with log.open("w") as output:
            options = {"cwd": self.folder, "stdout": output, "stderr": output}
            if os.geteuid() == 0:  # PostgreSQL refuses to run as root
                options["user"] = "nobody"
                for path in self.folder, self.folder / "password":
                    shutil.chown(path, "nobody")

            command = [programs / "initdb", "data", "--username=tests", "--pwfile=password"]
            command += ["--auth=password", "--no-sync", "--no-locale", "--encoding=UTF8"]
            assert subprocess.run(command, **options).returncode == 0, log.read_text()

            command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", f"-p{self.port}"]
            command += ["--unix_socket_directories=", "--fsync=off", "--autovacuum=off"]
            self.process = subprocess.Popen(command, **options)

        def ready():
            assert self.process.poll() is None, log.read_text()
            return "ready to accept connections" in log.read_text()

        wait_for(ready)
