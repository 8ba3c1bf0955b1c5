"""An async test takes `clock` (jumping) or `real_clock`, and can run on each event loop.

Most cases take the same path on every loop. So the cases of a test take turns at the loops, and at
the ways of cancelling. `TURN=1` or 2 moves each case on to the next, and `TURN=all` runs them all.

`NO_TRIO=1` leaves out the cases that have trio for a parameter, and skips what is marked
`needs_trio`.
"""

import functools
import gc
import inspect
import os
import signal
import sys
import zlib
from collections import defaultdict

import hypothesis
import pytest
from loopback import serve
from loops import BACKENDS, NO_TRIO, run
from postgres_servers import INSTALL_HINT as NO_POSTGRES
from postgres_servers import PostgresServer, postgres_folder
from redis_servers import INSTALL_HINT, Server, redis_binary

hypothesis.settings.register_profile(
    "suite",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 100)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("suite")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN

EACH = [pytest.param(name, marks=[pytest.mark.trio] if name == "trio" else []) for name in BACKENDS]


@pytest.fixture(params=EACH)
def clock(request, autojump_clock):
    return autojump_clock if request.param == "trio" else request.param


@pytest.fixture(params=BACKENDS[1:])
def asyncio_clock(request):
    return request.param


@pytest.fixture(params=EACH)
def real_clock(request):
    return request.param


@pytest.fixture(params=EACH[:2])
def two_backends(request):
    """A real clock on trio and asyncio alone, for tests that take a while."""
    return request.param


LOOPS = {"clock", "asyncio_clock", "real_clock", "two_backends", "backend"}
TURNS = 3  # as many as CI has runs. Cases that come by the dozen take more.


def is_case_for_trio(item):
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(each, str) and each.partition("-")[0] == "trio" for each in params)


def pytest_runtest_setup(item):
    if NO_TRIO and item.get_closest_marker("needs_trio"):
        pytest.skip("trio cannot run here")
    if item.get_closest_marker("trio") and inspect.iscoroutinefunction(item.obj):
        item.obj = failing_if_cancelled(item.obj)


def failing_if_cancelled(test):
    """pytest-trio passes a test that a stray `Cancelled` has cut short."""
    import trio

    @functools.wraps(test)
    async def checked(**arguments):
        try:
            await test(**arguments)
        except* trio.Cancelled as stray:
            raise AssertionError("a cancellation came out of the test") from stray

    return checked


def pytest_collection_modifyitems(items):
    if NO_TRIO:  # before the turns are dealt, so that trio's go to another loop
        items[:] = [item for item in items if not is_case_for_trio(item)]
    gc.collect()
    gc.freeze()  # or each test that collects garbage would go through every imported library
    if (turn := os.environ.get("TURN", "0")) == "all":
        return
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        given = item.callspec.indices if hasattr(item, "callspec") else {}
        varied = LOOPS | ({"way"} if "backend" in given else set())
        varied |= {name for mark in item.iter_markers("turns") for name in mark.args}
        params = [item.callspec.params[name] for name in given if name not in varied]
        tests[item.nodeid.partition("[")[0]][tuple(map(id, params))].append(item)
    kept = set()
    for name, cases in tests.items():
        for number, alike in enumerate(cases.values(), zlib.crc32(name.encode()) + int(turn)):
            is_cheap = (
                len(cases) == 1 and len(alike) <= len(BACKENDS) and "clock" in alike[0].fixturenames
            )
            turns = 1 if is_cheap else min(len(alike), max(TURNS, len(alike) // TURNS))
            kept.update(alike[number % turns :: turns])
    items[:] = [item for item in items if item in kept]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):  # pytest-trio has wrapped its own by now
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    jumping = arguments.get("clock") or arguments.get("asyncio_clock")
    backend = jumping or arguments.get("real_clock") or arguments["two_backends"]
    run(backend, lambda: test(**arguments), jumping=bool(jumping))
    return True


@pytest.fixture
def server():
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def redis_installed():
    if redis_binary() is None:
        (pytest.fail if os.environ.get("REQUIRE_REDIS") else pytest.skip)("no redis-server")


@pytest.fixture
def redis(redis_installed):
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_installed():
    if sys.platform == "win32":
        pytest.skip("the tests start PostgreSQL with POSIX's users")
    if postgres_folder() is None:
        (pytest.fail if os.environ.get("REQUIRE_POSTGRES") else pytest.skip)(NO_POSTGRES)


@pytest.fixture(scope="session")
def postgres_server(postgres_installed):
    with PostgresServer() as server:
        yield server


def pytest_terminal_summary(terminalreporter):
    if redis_binary() is None:
        terminalreporter.write_line(INSTALL_HINT, yellow=True, bold=True)
    if postgres_folder() is None:
        message = f"The PostgreSQL tests cannot run, because {NO_POSTGRES}."
        terminalreporter.write_line(message, yellow=True, bold=True)
