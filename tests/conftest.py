"""An async test takes `clock` (jumping) or `real_clock`, and runs once on each backend."""

import inspect
import os
import signal

import hypothesis
import pytest
from loopback import serve
from loops import BACKENDS, run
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


def pytest_terminal_summary(terminalreporter):
    if redis_binary() is None:
        terminalreporter.write_line(INSTALL_HINT, yellow=True, bold=True)
