"""Jobs written as each library's manual would have them, with no shields.

Every job takes something that it must give back, then hangs. A `Library` is the client's side: it
has the job. A `Witness` is the server's side: it sees how many jobs hang, and what they leave.

A library is imported when it is opened, so that a child process pays for only the one it uses.
"""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from batches import PATIENCE, eventually

JOBS = 3

# The query hangs for as long as the witness holds advisory lock 1.
SLOW_INSERT = "INSERT INTO written SELECT 0 FROM pg_advisory_xact_lock_shared(1)"
INSERT = "INSERT INTO written VALUES (0)"


class Library:
    def __init__(self, address, size=JOBS):
        self.address, self.size = address, size

    def open(self):
        """An async context manager. Inside it, the client has a pool of `size` connections."""
        raise NotImplementedError

    async def job(self, item):
        raise NotImplementedError

    def borrow(self):
        """An async context manager that holds one of the pool's connections."""
        raise NotImplementedError

    async def lost_connections(self):
        """How many of its connections the pool can no longer lend."""
        lost = self.size
        async with AsyncExitStack() as borrowed:
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while lost:
                        await borrowed.enter_async_context(self.borrow())
                        lost -= 1
        return lost


async def bounded(closing):
    """A pool that has lost a connection waits for it for ever, which would hide the result."""
    with suppress(TimeoutError):
        await asyncio.wait_for(closing, PATIENCE)


class Asyncpg(Library):
    @asynccontextmanager
    async def open(self):
        import asyncpg

        self.pool = await asyncpg.create_pool(self.address, min_size=0, max_size=self.size)
        try:
            yield
        finally:
            await bounded(self.pool.close())

    def borrow(self):
        return self.pool.acquire()

    async def job(self, item):
        async with self.pool.acquire() as connection, connection.transaction():
            await connection.execute(INSERT)
            await connection.execute(SLOW_INSERT)


class Psycopg(Library):
    @asynccontextmanager
    async def open(self):
        from psycopg_pool import AsyncConnectionPool

        options = {"min_size": self.size, "kwargs": {"autocommit": True}, "open": False}
        async with AsyncConnectionPool(self.address, **options) as self.pool:
            yield

    def borrow(self):
        return self.pool.connection()

    async def job(self, item):
        async with self.pool.connection() as connection:
            await connection.execute(SLOW_INSERT)


class SQLAlchemy(Library):
    @asynccontextmanager
    async def open(self):
        from sqlalchemy.ext.asyncio import create_async_engine

        url = self.address.replace("postgresql:", "postgresql+asyncpg:")
        self.engine = create_async_engine(url, pool_size=self.size, max_overflow=0)
        try:
            yield
        finally:
            await self.engine.dispose()

    def borrow(self):
        return self.engine.connect()

    async def job(self, item):
        from sqlalchemy import text
        from sqlalchemy.ext.asyncio import AsyncSession

        async with AsyncSession(self.engine) as session, session.begin():
            await session.execute(text(INSERT))
            await session.execute(text(SLOW_INSERT))


class Databases(Library):
    @asynccontextmanager
    async def open(self):
        from databases import Database

        self.database = Database(self.address, min_size=0, max_size=self.size)
        await self.database.connect()
        try:
            yield
        finally:
            await bounded(self.database.disconnect())

    @asynccontextmanager
    async def borrow(self):
        # A task has only one connection, so each is held by a task of its own.
        held = asyncio.Event()

        async def hold():
            async with self.database.connection():
                held.set()
                await asyncio.Event().wait()

        holder = asyncio.create_task(hold())
        try:
            await held.wait()
            yield
        finally:
            holder.cancel()
            await asyncio.wait([holder])

    async def job(self, item):
        async with self.database.transaction():
            await self.database.execute(INSERT)
            await self.database.execute(SLOW_INSERT)


class RedisLock(Library):
    @asynccontextmanager
    async def open(self):
        from redis.asyncio import BlockingConnectionPool, Redis

        self.pool = BlockingConnectionPool.from_url(self.address, max_connections=self.size)
        async with Redis.from_pool(self.pool) as self.client:
            yield

    @asynccontextmanager
    async def borrow(self):
        connection = await self.pool.get_connection()
        yield
        await self.pool.release(connection)

    async def job(self, item):
        async with self.client.lock(f"lock-{item}"):
            await self.client.blpop(["empty"])


class Aiohttp(Library):
    @asynccontextmanager
    async def open(self):
        from aiohttp import ClientSession, TCPConnector

        connector = TCPConnector(limit=self.size)
        async with ClientSession(self.address, connector=connector) as self.session:
            yield

    async def get(self, path):
        async with self.session.get(path) as response:
            return await response.text()

    async def lost_connections(self):
        return await lost_http_connections(self.get, self.size)

    async def job(self, item):
        await self.get(f"/reserve/{item}")
        try:
            await self.get(f"/hang/{item}")
        finally:
            await self.get(f"/release/{item}")


async def lost_http_connections(get, size):
    """Send the server `size` requests that it answers only together, and count the missing."""
    requests = [asyncio.create_task(get(f"/meet/{size}")) for _ in range(size)]
    answered, unsent = await asyncio.wait(requests, timeout=2 * PATIENCE)
    for request in unsent:
        request.cancel()
    return size - min((int(request.result()) for request in answered), default=0)


class Subprocess(Library):
    @asynccontextmanager
    async def open(self):
        yield

    async def lost_connections(self):
        return 0  # it has no pool

    async def job(self, item):
        process = await asyncio.create_subprocess_exec("sleep", "120")
        pid_file = Path(self.address, f"{item}.pid")
        try:
            pid_file.write_text(str(process.pid))
            await process.wait()
        finally:
            process.terminate()
            await process.wait()
            pid_file.unlink()


def with_its_own_client(library):
    """The library's job for `runpool.sync`, whose loop does not exist before its jobs do."""

    async def job(item):
        own = type(library)(library.address, size=1)
        async with own.open():
            await own.job(item)

    return job


def lasting(count):
    """Zero if `count()` comes down to that, else what it stays at."""
    return 0 if eventually(lambda: count() == 0) else count()


class Witness:
    """Its methods block. Each test has a witness of its own, which begins with a clean server."""

    address: str  # for the library

    def hanging(self):
        """How many jobs have reached the point where they hang."""
        raise NotImplementedError

    def left_behind(self):
        """{what: how many}, once the jobs have ended."""
        raise NotImplementedError


class PostgresWitness(Witness):
    def __init__(self, address, connection):
        self.address, self.connection = address, connection

    def count(self, rows):
        return self.connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

    def rows(self):
        return [item for (item,) in self.connection.execute("SELECT item FROM written ORDER BY 1")]

    def hanging(self):
        return self.count("pg_locks WHERE locktype = 'advisory' AND NOT granted")

    def open_transactions(self):
        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        return self.count(f"pg_stat_activity WHERE {others} AND xact_start IS NOT NULL")

    def left_behind(self):
        # A driver may return as soon as it has asked the server to stop a query.
        queries = lasting(self.hanging)
        self.connection.execute("SELECT pg_advisory_unlock(1)")  # let those do their worst
        return {
            "running queries": queries,
            "open transactions": lasting(self.open_transactions),
            "rows": len(self.rows()),
        }


@contextmanager
def postgres_witness(server):
    import psycopg

    with psycopg.connect(server.url, autocommit=True) as connection:
        # A test that failed may have left a connection that holds the table.
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        connection.execute("DROP TABLE IF EXISTS written; CREATE TABLE written (item integer)")
        connection.execute("SELECT pg_advisory_lock(1)")
        yield PostgresWitness(server.url, connection)


class RedisWitness(Witness):
    def __init__(self, address, client):
        self.address, self.client = address, client

    def hanging(self):
        return self.client.info("clients")["blocked_clients"]

    def left_behind(self):
        blocked = lasting(self.hanging)
        return {"blocked commands": blocked, "locks": len(self.client.keys("lock-*"))}


@contextmanager
def redis_witness(server):
    from redis import Redis

    with Redis.from_url(server.url) as client:
        client.client_kill_filter(_type="normal", skipme=True)
        client.flushall()
        yield RedisWitness(server.url, client)


class HttpWitness(Witness):
    def __init__(self):
        self.reserved, self.hung, self.met = set(), set(), []
        self.closing = threading.Event()

    def respond(self, path):
        _, action, argument = path.split("/")
        if action == "reserve":
            self.reserved.add(argument)
        elif action == "release":
            self.reserved.remove(argument)
        elif action == "hang":
            self.hung.add(argument)
            self.closing.wait()
        elif action == "meet":
            self.met.append(path)
            eventually(lambda: len(self.met) >= int(argument))
        return 200, str(len(self.met)), {}

    def hanging(self):
        return len(self.hung)

    def left_behind(self):
        return {"reservations": len(self.reserved)}


@contextmanager
def http_witness():
    from loopback import serve

    witness = HttpWitness()
    with serve(witness.respond) as server:
        witness.address = server.url
        try:
            yield witness
        finally:
            witness.closing.set()


class FolderWitness(Witness):
    def __init__(self, folder):
        self.address = str(folder)

    def hanging(self):
        return len(list(Path(self.address).glob("*.pid")))

    def left_behind(self):
        return {"pid files": self.hanging()}


# name: (the library, the kind of server that it needs)
LIBRARIES = {
    "asyncpg": (Asyncpg, "postgres"),
    "psycopg": (Psycopg, "postgres"),
    "sqlalchemy": (SQLAlchemy, "postgres"),
    "databases": (Databases, "postgres"),
    "redis": (RedisLock, "redis"),
    "aiohttp": (Aiohttp, "http"),
    "subprocess": (Subprocess, "folder"),
}
