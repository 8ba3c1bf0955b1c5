import pytest


@pytest.fixture
def clock():
    """Pushback knows no event loop, so one will do. The fuzzers use both."""
    return "asyncio"
