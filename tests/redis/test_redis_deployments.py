"""The docs' recipes, and those of 0.1.0, against nodes that die, freeze and change places."""

import inspect
import re
from contextlib import asynccontextmanager, contextmanager

import anyio
import coredis
import pytest
from coredis.connection import TCPConnection, TCPLocation
from coredis.pool import ClusterConnectionPool, ConnectionPool, SentinelConnectionPool
from helpers import Probe, echo
from redis_connections import (
    SENTINEL_RIGHTS,
    SERVER_RIGHTS,
    recipe,
    refusal,
    shares_its_limits,
)
from redis_helpers import connect, counts, until
from redis_servers import Server, wait_for
from redis_topologies import cluster, is_primary, order, sentinel_set

from runpool import for_each
from runpool.redis._client import Connector

pytestmark = pytest.mark.usefixtures("redis_installed")

LOGIN = {"username": "app", "password": "password"}


def first_cluster_recipe(seed, **options):
    return lambda: coredis.RedisCluster("127.0.0.1", seed.port, **options)


def first_sentinel_recipe(*servers):
    @asynccontextmanager
    async def sentinel():
        places = [TCPLocation("127.0.0.1", server.port) for server in servers]
        async with coredis.Sentinel(places) as sentinels:
            async with sentinels.primary_for("main") as primary:
                yield primary

    return sentinel


async def port_of(connection):
    return int(next(iter((await connection.send(b"CONFIG", "GET", "port")).values())))


async def reaches(connector):
    """Which port a new connection goes to, within the time that the shortest lease allows."""
    with anyio.fail_after(1):
        async with connector.connect("t") as connection:
            return await port_of(connection)


@asynccontextmanager
async def listening(*connectors):
    """Idle connections, and a list of the reasons for which their `listen` has raised."""
    ended = []

    async def listen(connector, task_status):
        async with connector.connect("t") as connection:
            connection.subscribe("{t}news")
            await connection.send(b"PING")
            task_status.started()
            try:
                await connection.listen(print)
            except Exception as error:
                ended.append(connector.describe(error))

    async with anyio.create_task_group() as group:
        for connector in connectors:
            await group.start(listen, connector)
        yield ended
        group.cancel_scope.cancel()


def calls(server, command):
    return server.command_stats().get(command, {}).get("calls", 0)


@contextmanager
def frozen(server):
    server.freeze()
    try:
        yield
    finally:
        server.thaw()


async def test_a_unix_socket_and_another_database(two_backends, redis):
    await shares_its_limits(f"unix://{redis.socket}")
    await shares_its_limits(f"{redis.url}/3")
    async with Connector(lambda: coredis.Redis("127.0.0.1", redis.port, db=4)).connect("t") as it:
        assert it.database == 4 and b" db=4 " in await it.send(b"CLIENT", "INFO")


async def test_a_client_with_its_own_ways(two_backends, redis):
    made = []

    class Counted(TCPConnection):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            made.append(self)

    def client():
        place, options = TCPLocation("127.0.0.1", redis.port), {"noreply": True}
        pool = ConnectionPool(connection_class=Counted, location=place, **options)
        return coredis.Redis(connection_pool=pool)

    await shares_its_limits(client)
    assert len(made) == 2


def test_what_is_read_from_a_client_is_a_documented_argument_of_its_constructor():
    for kind, names in {
        coredis.Redis: ["connection_pool"],
        coredis.RedisCluster: ["connection_pool"],
        coredis.Sentinel: ["sentinels"],
        ConnectionPool: ["location", "connection_class", "connection_kwargs"],
        ClusterConnectionPool: ["startup_nodes", "connection_class", "connection_kwargs"],
        SentinelConnectionPool: ["service_name", "sentinel_manager"],
    }.items():
        assert set(names) <= set(inspect.signature(kind.__init__).parameters)


async def test_an_acl_user_with_the_documented_rights(two_backends, redis):
    order(redis, *SERVER_RIGHTS)
    await shares_its_limits(f"redis://app:password@127.0.0.1:{redis.port}")


# Cluster


@pytest.mark.filterwarnings("error::UserWarning")
async def test_a_cluster_by_any_node_with_the_documented_rights(two_backends):
    with cluster() as it:
        for node in it.nodes:
            order(node, *SERVER_RIGHTS)
        url = f"redis://app:password@127.0.0.1:{it.nodes[0].port}"
        for name in ("a", "b", "c", "{x} y:é"):
            await shares_its_limits(first_cluster_recipe(it.nodes[0], **LOGIN), name)
        assert all(calls(node, "evalsha") for node in it.nodes)
        for name in ("d", "e", "f"):
            await shares_its_limits(url, name)

        # A user who may not ask for the layout can still use the right node.
        owner = it.owner("t")
        other = next(node for node in it.nodes if node is not owner)
        for node in it.nodes:
            order(node, *SERVER_RIGHTS, "-cluster")
        await shares_its_limits(f"redis://app:password@127.0.0.1:{owner.port}")
        told = str(await refusal(f"redis://app:password@127.0.0.1:{other.port}"))
        assert f"another Cluster node has the limiter's keys (127.0.0.1:{owner.port})" in told


async def test_a_cluster_with_other_nodes_frozen_or_dead(two_backends):
    with cluster(node_timeout=60) as it:
        owner = it.owner("t")
        first, second = (node for node in it.nodes if node is not owner)
        with_one_seed = [Connector(first_cluster_recipe(first)), Connector(first.url)]
        with frozen(second):
            for connector in with_one_seed:
                assert await reaches(connector) == owner.port
        for fail in (Server.freeze, Server.kill):
            fail(first)
            for connector in [*with_one_seed, Connector(recipe("cluster", first, second))]:
                assert await reaches(connector) == owner.port
            await shares_its_limits(recipe("cluster", first, second))
        owner.kill()
        told = str(await refusal(second.url))
        assert f"Cluster node is 127.0.0.1:{owner.port}: Connection refused" in told


async def survives(client, fail):
    probe = Probe(0.01)
    options = {"concurrency": 2, "lease": 15}
    async with connect(client, **options) as a, connect(client, **options) as b:
        with anyio.fail_after(40):
            async with a, anyio.create_task_group() as group:
                group.start_soon(lambda: for_each(probe, range(30), limiter=b))
                await until(lambda: echo(len(probe.starts) > 5))
                fail()
        await counts(b, 0, 0)
    assert (len(probe.starts), probe.peak) == (30, 1)


async def test_the_limiters_own_cluster_primary_is_killed(two_backends):
    with cluster(replicas=True, node_timeout=1) as it:
        replica = it.replica_of(owner := it.owner("t"))
        # One backend has the docs' recipe, and the other a single seed, which is the one to die.
        documented = recipe("cluster", owner, it.nodes[0])
        client = documented if two_backends == "trio" else first_cluster_recipe(owner)
        await survives(client, owner.kill)
        assert is_primary(replica)


async def test_idle_connections_follow_a_cluster_failover_and_a_moved_slot(two_backends):
    with cluster(replicas=True) as it:
        replica = it.replica_of(owner := it.owner("t"))
        other = next(node for node in it.nodes[:3] if node is not owner)
        # The primary's socket is another address for it, and must not be polled as another node.
        connectors = Connector(recipe("cluster", other, owner)), Connector(f"unix://{owner.socket}")
        async with listening(*connectors) as ended:
            before = owner.command_stats()

            def all_polls():
                return sum(calls(node, "cluster|slots") for node in it.nodes)

            polls = all_polls()
            await until(lambda: echo(all_polls() >= polls + 8))
            for command in ("hello", "cluster|slots", "cluster|myid"):
                assert calls(owner, command) == before[command]["calls"]
            assert ended == []
            order(replica, "CLUSTER", "FAILOVER")
            await until(lambda: echo(is_primary(replica)))
            await until(lambda: echo(len(ended) == 2), 2)
        wait_for(lambda: not is_primary(owner))
        assert [await reaches(each) for each in connectors] == [replica.port] * 2
        wait_for(lambda: all(node.cli("EXISTS", "t") != "0" for node in (owner, other)))
        wait_for(lambda: it.owner("t") is replica)
        async with listening(*connectors) as ended:
            it.move("t", other)
            await until(lambda: echo(len(ended) == 2), 2)
        assert [await reaches(each) for each in connectors] == [other.port] * 2


# Sentinel


async def test_sentinels_that_are_frozen_or_dead(two_backends):
    with sentinel_set(3, down_after=30) as it:
        first, second, _ = it.sentinels
        with_one_seed = Connector(first_sentinel_recipe(first))
        assert await reaches(with_one_seed) == it.primary.port
        for fail in (Server.freeze, Server.kill):
            fail(first)
            new = recipe("sentinel", first, second), first_sentinel_recipe(first, second)
            for connector in (with_one_seed, *map(Connector, new)):
                assert await reaches(connector) == it.primary.port
            await shares_its_limits(new[0], fail.__name__)
        told = str(await refusal(first_sentinel_recipe(first)))
        assert f"no Sentinel names a primary: 127.0.0.1:{first.port}: Connection refused" in told


async def test_sentinel_with_the_documented_rights(two_backends):
    with sentinel_set() as it:
        order(it.primary, *SERVER_RIGHTS)
        order(sentinel := it.sentinels[0], *SENTINEL_RIGHTS)

        def client():
            places = [TCPLocation("127.0.0.1", sentinel.port)]
            return coredis.Sentinel(places, sentinel_kwargs={**LOGIN}).primary_for("main", **LOGIN)

        await shares_its_limits(client)
        for server in (it.primary, sentinel):
            denied = re.findall(r"^object\n(.*)", server.cli("ACL", "LOG"), re.MULTILINE)
            assert set(denied) <= {"client|setinfo"}  # coredis offers its name, from Redis 7.2
        order(sentinel, *SENTINEL_RIGHTS, "-sentinel|master", "-sentinel|sentinels")
        await shares_its_limits(client, "with the one right that coredis needs")


async def test_the_primary_behind_sentinel_is_killed(two_backends):
    with sentinel_set(down_after=0.5) as it:
        await survives(recipe("sentinel", *it.sentinels * 2), it.primary.kill)
        assert is_primary(it.replica)


async def test_idle_connections_leave_at_a_planned_failover(two_backends):
    with sentinel_set(3, down_after=30) as it:
        first, second, _ = it.sentinels
        clients = recipe("sentinel", first, second), first_sentinel_recipe(first)
        connectors = [Connector(client) for client in clients]
        async with listening(*connectors) as ended:
            first.freeze()
            greetings = calls(it.primary, "hello")
            it.fail_over(second)
            await until(lambda: echo(it.named_port(second) == it.replica.port))
            await until(lambda: echo(len(ended) == 2), 2)
        assert ended == [f"the limiter's primary is now 127.0.0.1:{it.replica.port}"] * 2
        assert is_primary(it.primary) and calls(it.primary, "hello") == greetings
        assert [await reaches(each) for each in connectors] == [it.replica.port] * 2


async def test_a_sentinel_that_missed_the_failover_is_not_believed(two_backends, redis):
    config = f"sentinel monitor main 127.0.0.1 {redis.port} 2\n"
    with Server() as newer, Server(config=config, sentinel=True) as behind:
        config = f"sentinel monitor main 127.0.0.1 {newer.port} 2\nsentinel config-epoch main 1\n"
        with Server(config=config, sentinel=True) as ahead:
            connector = Connector(recipe("sentinel", behind, ahead))
            ahead.freeze()
            async with listening(connector) as ended:
                ahead.thaw()
                await until(lambda: echo(ended))
        assert ended == [f"the limiter's primary is now 127.0.0.1:{newer.port}"]
        assert await reaches(connector) == newer.port  # though only `behind` is left to ask
