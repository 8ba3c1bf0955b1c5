from contextlib import nullcontext

import pytest
from batches import stoppable_clock
from libraries import FolderWitness, http_witness, postgres_witness, redis_witness
from redis_servers import Server


@pytest.fixture(scope="session")
def redis_server(redis_installed):
    with Server() as server:
        yield server


@pytest.fixture
def new_witness(request, tmp_path_factory):
    """`with new_witness(kind) as witness` gives a clean server of that kind, and a view of it."""
    kinds = {
        "postgres": lambda: postgres_witness(request.getfixturevalue("postgres_server")),
        "redis": lambda: redis_witness(request.getfixturevalue("redis_server")),
        "http": http_witness,
        "folder": lambda: nullcontext(FolderWitness(tmp_path_factory.mktemp("pids"))),
    }
    return lambda kind: kinds[kind]()


@pytest.fixture
def postgres(new_witness):
    with new_witness("postgres") as witness:
        yield witness


@pytest.fixture
def loop_clock():
    with stoppable_clock() as clock:
        yield clock
