import logging
import subprocess
import traceback
from contextlib import ExitStack, asynccontextmanager
from urllib.parse import quote

import anyio
import coredis
import pytest
import trustme
from coredis.connection import TCPLocation
from helpers import Probe, echo
from redis_helpers import connect, counts, until
from redis_servers import Server, free_port, redis_binary, wait_for

from runpool import Rate, for_each
from runpool.redis import StoreUnavailable

pytestmark = pytest.mark.usefixtures("redis_installed")

PASSWORD = "s3cr/t@#: é"


async def shares_its_limits(url, name="t"):
    probe = Probe(0.01)
    limits = {"name": name, "concurrency": 2, "per_key": 1, "per_key_rate": Rate(50)}
    async with connect(url, **limits) as a, connect(url, **limits) as b:
        with anyio.fail_after(4):  # less than a heartbeat, so the news must get through
            async with anyio.create_task_group() as group:
                for limit in (a, b):
                    group.start_soon(lambda it=limit: for_each(probe, "abcab", limiter=it, key=str))
    assert (len(probe.starts), probe.peak) == (10, 2)


async def test_a_unix_socket_and_another_database(two_backends, redis):
    await shares_its_limits(f"unix://{redis.socket}")
    await shares_its_limits(f"{redis.url}/3")


async def test_a_password_is_used_and_never_shown(two_backends, caplog):
    caplog.set_level(logging.DEBUG)
    with Server("--requirepass", PASSWORD) as server:
        url = f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}"
        await shares_its_limits(url)
        async with connect(url, lease=2) as limit:
            shown = repr(limit)
            server.kill()
            with pytest.raises(StoreUnavailable) as lost:
                await limit.statistics()
        server.start()
        for wrong in (url.replace("@", "x@"), server.url):
            with pytest.raises(StoreUnavailable, match=r"(?i)password|auth") as refused:
                async with connect(wrong):
                    pass
            shown += "".join(traceback.format_exception(refused.value))
    assert "s3cr" not in shown + str(lost.value) + caplog.text


async def test_an_acl_user_with_the_documented_rights(two_backends, redis):
    rights = "~runpool:* &runpool:* +@all -@dangerous"
    assert redis.cli("ACL", "SETUSER", "app", "on", ">pw", *rights.split()) == "OK"
    await shares_its_limits(f"redis://app:pw@127.0.0.1:{redis.port}")
    redis.cli("ACL", "SETUSER", "app", "resetchannels")
    with pytest.raises(StoreUnavailable):
        await shares_its_limits(f"redis://app:pw@127.0.0.1:{redis.port}")


@pytest.mark.parametrize("host", ["localhost", "elsewhere.example"])
async def test_tls_verifies_the_host_name(two_backends, tmp_path, host):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "s.pem"
    )
    tls = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem]
    with Server(*tls, "--tls-auth-clients", "no"):
        url = f"rediss://localhost:{port}"
        if host == "localhost":
            await shares_its_limits(f"{url}?ssl_ca_certs={ca}")
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            await shares_its_limits(url if host == "localhost" else f"{url}?ssl_ca_certs={ca}")


async def test_a_cluster_of_three(two_backends):
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Server("--cluster-enabled", "yes", "--cluster-port", free_port()))
            for _ in range(3)
        ]
        places = [f"127.0.0.1:{node.port}" for node in nodes]
        create = [redis_binary("redis-cli"), "--cluster", "create", *places, "--cluster-yes"]
        subprocess.run(create, check=True, capture_output=True)
        wait_for(lambda: all("cluster_state:ok" in node.cli("CLUSTER", "INFO") for node in nodes))
        for name in ("a", "b", "c", "{x} y:é"):
            await shares_its_limits(lambda: coredis.RedisCluster("127.0.0.1", nodes[0].port), name)
        assert all(node.command_stats().get("evalsha") for node in nodes)


async def test_a_sentinel_failover(two_backends):
    with ExitStack() as stack:
        primary = stack.enter_context(Server("--repl-diskless-sync-delay", 0))
        replica = stack.enter_context(Server("--replicaof", "127.0.0.1", primary.port))
        wait_for(lambda: "master_link_status:up" in replica.cli("INFO", "replication"))
        config = f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        config += "sentinel down-after-milliseconds main 500\n"
        watcher = stack.enter_context(Server(config=config, sentinel=True))
        wait_for(lambda: "master-link-status\nok" in watcher.cli("SENTINEL", "REPLICAS", "main"))

        @asynccontextmanager
        async def client():
            async with coredis.Sentinel([TCPLocation("127.0.0.1", watcher.port)]) as sentinel:
                async with sentinel.primary_for("main") as redis:
                    yield redis

        probe = Probe(0.01)
        options = {"concurrency": 2, "lease": 15}
        async with connect(client, **options) as a, connect(client, **options) as b:
            async with a, anyio.create_task_group() as group:
                group.start_soon(lambda: for_each(probe, range(30), limiter=b))
                await until(lambda: echo(len(probe.starts) > 5))
                primary.kill()
            await counts(b, 0, 0)
        assert (len(probe.starts), probe.peak) == (30, 1)
        assert "role:master" in replica.cli("INFO", "replication")
