"""What a library keeps for the current task is as private to a job as under the control."""

import asyncio
from contextlib import AsyncExitStack

import pytest
import sentry_sdk
from batches import ENTRIES
from libraries import Databases
from sentry_sdk.integrations.asyncio import enable_asyncio_integration
from sentry_sdk.transport import Transport
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import runpool


class Base(DeclarativeBase):
    pass


class Written(Base):
    __tablename__ = "written"
    item: Mapped[int] = mapped_column(primary_key=True)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("ending", ["fails", "returns"])
def test_no_job_commits_rows_that_another_flushed(entry, ending, postgres):
    """Even items flush a row and never commit. Odd items commit a row of their own."""
    url = postgres.address.replace("postgresql:", "postgresql+asyncpg:")
    engine = create_async_engine(url, poolclass=NullPool)
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    sessions = []

    async def job(item):
        if item == "close":  # a job, because under `runpool.sync` nothing else is on their loop
            for session in sessions:
                await session.close()
            return
        sessions.append(session := scoped())
        session.add(Written(item=item))
        await session.flush()
        if item % 2:
            await session.commit()
        elif ending == "fails":
            raise LookupError

    results = asyncio.run(ENTRIES[entry](job, [*range(10), "close"], 1))
    even = LookupError if ending == "fails" else type(None)
    assert [type(each) for each in results] == [even, type(None)] * 5 + [type(None)]
    assert postgres.rows() == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry != "sync"])
def test_no_job_joins_a_transaction_that_another_left_open(entry, postgres):
    """`databases` finds a task's connection through a weak reference to the task."""
    library = Databases(postgres.address, size=6)
    left_open = AsyncExitStack()

    async def job(item):
        if item % 2 == 0:
            connection = await left_open.enter_async_context(library.database.connection())
            await connection.execute("BEGIN")
            left_open.push_async_callback(connection.execute, "ROLLBACK")
        await library.database.execute(f"INSERT INTO written VALUES ({item})")

    async def main():
        async with library.open(), left_open:
            assert await ENTRIES[entry](job, range(10), 1) == [None] * 10
            return postgres.rows()

    assert asyncio.run(main()) == [1, 3, 5, 7, 9]


@pytest.fixture
def sentry_events():
    events = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                events.append(event)

    with sentry_sdk.isolation_scope():
        sentry_sdk.init(
            dsn="",
            transport=InMemory(),
            default_integrations=False,
            # A stack's local variables include `events`, so each event would hold all those
            # before it, and memory would run out.
            attach_stacktrace=False,
        )
        yield events
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)


async def report_as_user(item):
    sentry_sdk.set_user({"id": str(item)})
    await asyncio.sleep(0)  # the other jobs set theirs
    sentry_sdk.capture_message(str(item))


def users_and_tags(events):
    """{message: (its user, its tags)}"""
    return {each["message"]: (each.get("user", {}).get("id"), each.get("tags")) for each in events}


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry != "sync"])
def test_each_sentry_event_names_its_own_user(entry, sentry_events):
    """Sentry's task factory gives each task a copy of its parent's scope."""

    async def anonymous_or_user(item):
        if item % 10 == 9:  # it sets no user, so it would show one that an earlier job had left
            sentry_sdk.capture_message(str(item))
        else:
            await report_as_user(item)

    async def main():
        enable_asyncio_integration()
        sentry_sdk.set_tag("batch", "nightly")
        await ENTRIES[entry](anonymous_or_user, range(100), 8)
        sentry_sdk.capture_message("caller")

    asyncio.run(main())
    tags = {"batch": "nightly"}
    expected = {str(item): (None if item % 10 == 9 else str(item), tags) for item in range(100)}
    assert users_and_tags(sentry_events) == expected | {"caller": (None, tags)}


@pytest.mark.parametrize("entry", ["control", "queue"])
def test_a_sentry_event_has_the_tags_of_whoever_added_its_job(entry, sentry_events):
    """Two requests of a server, each with a scope of its own, add jobs to one queue."""

    async def request(name, items, add):
        sentry_sdk.set_tag("request", name)
        for job in [add(item) for item in items]:
            await job
        sentry_sdk.capture_message(name)

    async def requests(add):
        await asyncio.gather(request("a", range(20), add), request("b", range(20, 40), add))

    async def main():
        enable_asyncio_integration()
        if entry == "control":
            async with asyncio.TaskGroup() as group:
                await requests(lambda item: group.create_task(report_as_user(item)))
        else:
            async with runpool.Queue(4) as queue:
                await requests(lambda item: queue.add(report_as_user, item))

    asyncio.run(main())
    expected = {str(item): (str(item), {"request": "ab"[item // 20]}) for item in range(40)}
    expected |= {name: (None, {"request": name}) for name in "ab"}
    assert users_and_tags(sentry_events) == expected
