"""A program with a real client is killed in its second batch, and run again.

That batch began with a client that had been used. On the resume it begins with a fresh one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import redis as redis_py
from hard_server import completion
from loopback import serve

PROGRAM = Path(__file__).parents[1] / "support" / "client_program.py"
OVER_HTTP = ["httpx", "requests", "openai", "genai", "huggingface", "botocore"]


def check(folder, client, address, other_address, set_password=str):
    def run(*args):
        command, env = [sys.executable, PROGRAM, client, *args], os.environ | {"no_proxy": "*"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode in (0, 9), done.stderr
        return json.loads(done.stdout) if done.stdout else done.returncode

    set_password("hunter-one")
    assert run(address, "small", "hunter-one") == 9
    set_password("hunter-two")
    assert run(address, "small", "hunter-two") == 2  # calls, which are those that were left
    assert "a change to " in run(address, "large", "hunter-two")
    assert "a change to " in run(other_address, "small", "hunter-two")
    assert not any(b"hunter" in each.read_bytes() for each in folder.glob("*.db"))


@pytest.mark.parametrize("client", OVER_HTTP)
def test_an_http_client(client, tmp_path):
    headers = {"Content-Type": "application/json", "Set-Cookie": f"visit={os.getpid()}"}
    with serve(lambda *_: (200, completion("hi"), headers)) as server:
        check(tmp_path, client, server.url, f"{server.url}/other")


def test_redis_py(redis, tmp_path):
    with redis_py.Redis.from_url(redis.url) as admin:
        admin.execute_command("ACL SETUSER me on >hunter-one >hunter-two ~* +@all")
    address = f"redis://127.0.0.1:{redis.port}"
    check(tmp_path, "redis", f"{address}/0", f"{address}/1")


def test_a_sqlalchemy_engine(postgres_server, tmp_path):
    def set_password(password):
        with psycopg.connect(postgres_server.url, autocommit=True) as admin:
            admin.execute(f"DROP ROLE IF EXISTS me; CREATE ROLE me LOGIN PASSWORD '{password}'")

    address = f"postgresql+psycopg://me:KEY@127.0.0.1:{postgres_server.port}"
    check(tmp_path, "sqlalchemy", f"{address}/postgres", f"{address}/template1", set_password)
