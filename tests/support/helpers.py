import re
from contextlib import asynccontextmanager, contextmanager

import anyio
from loops import now, on_trio, settle


class Probe:
    """A job function that records when each item started, and how many ran at once."""

    def __init__(self, seconds=1, fail=()):
        self.seconds, self.fail = seconds, fail
        self.starts, self.cancelled = [], []
        self.running = self.peak = 0

    async def __call__(self, item=None):
        self.starts.append((item, now()))
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await anyio.sleep(self.seconds(item) if callable(self.seconds) else self.seconds)
        except anyio.get_cancelled_exc_class():
            self.cancelled.append(item)
            raise
        finally:
            self.running -= 1
        if item in self.fail:
            raise ValueError(item)
        return item

    @property
    def items(self):
        return [item for item, _ in self.starts]

    @property
    def times(self):
        return [time for _, time in self.starts]


class Counted:
    """An input that counts how much of it has been read."""

    def __init__(self, items):
        self.items, self.read = items, 0

    def __iter__(self):
        for item in self.items:
            self.read += 1
            yield item


async def echo(item=None):
    return item


async def boom(item=None):
    raise ValueError(item)


class Tasks:
    def __init__(self, group):
        self.group, self.errors, self.scopes = group, {}, {}

    async def start(self, name, fn, *args, **options):
        """Start a task, keep its error by name, and let it run until it blocks."""

        async def run():
            with self.scopes[name]:
                try:
                    await fn(*args, **options)
                except Exception as error:
                    self.errors[name] = error

        self.scopes[name] = anyio.CancelScope()
        self.group.start_soon(run)
        await settle()


@asynccontextmanager
async def background():
    async with anyio.create_task_group() as group:
        yield Tasks(group)


@contextmanager
def checkpoints():
    if on_trio():
        import trio.testing

        with trio.testing.assert_checkpoints():
            yield
    else:
        import asyncio

        turns = []
        asyncio.get_running_loop().call_soon(turns.append, True)
        yield
        assert turns


def idle(limit):
    return (limit.active_count, limit.pending_count) == (0, 0)


def notes(error):
    return "\n".join(getattr(error, "__notes__", []))


def complaints(stderr):
    """All but asyncio's remarks on a slow step, which a busy machine draws under `-X dev`."""
    return re.sub(r"Executing <.* took [\d.]+ seconds\n", "", stderr)
