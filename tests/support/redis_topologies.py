"""Real Redis Clusters and Sentinel sets on loopback. Every node is a `Server`."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from redis_servers import Server, free_port, wait_for

SLOTS = 16384
QUICK_SYNC = ("--repl-diskless-sync-delay", 0, "--repl-ping-replica-period", 1)


def is_primary(node):
    return node.cli("ROLE").startswith("master")


def is_in_sync(replica):
    return "master_link_status:up" in replica.cli("INFO", "replication")


def order(node, *words):
    reply = node.cli(*words)
    assert reply.startswith("OK"), reply


@dataclass
class Cluster:
    nodes: list[Server]  # the first primaries, and then the first replicas

    def running(self):
        return [node for node in self.nodes if node.process.poll() is None]

    def slot(self, name):
        """The slot of the limiter called `name`, if that needs no percent-encoding."""
        return int(self.running()[0].cli("CLUSTER", "KEYSLOT", name))

    def owner(self, name):
        """The primary that serves the limiter called `name`. No node may be frozen."""
        reply = (asked := self.running()[0]).cli("EXISTS", name)
        if "MOVED" not in reply:
            return asked
        return next(node for node in self.nodes if reply.endswith(f":{node.port}"))

    def replica_of(self, primary):
        following = f"slave\n127.0.0.1\n{primary.port}\n"
        return next(node for node in self.running() if node.cli("ROLE").startswith(following))

    def move(self, name, target):
        """Move a limiter's slot and keys to another primary, by the steps of a reshard."""
        slot, source = self.slot(name), self.owner(name)
        source_id, target_id = (node.cli("CLUSTER", "MYID") for node in (source, target))
        order(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        order(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.cli("CLUSTER", "GETKEYSINSLOT", slot, 10).splitlines():
            source.cli("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "REPLACE", "KEYS", *keys)
        for node in dict.fromkeys([target, source, *filter(is_primary, self.running())]):
            order(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)


@contextmanager
def cluster(primaries=3, *, replicas=False, node_timeout=15.0, options=()):
    """A Cluster, with a replica for each primary if `replicas`.

    A node that is silent for `node_timeout` seconds is taken to have failed.
    """
    options = [*options, *QUICK_SYNC, "--cluster-enabled", "yes"]
    options += ["--cluster-node-timeout", int(node_timeout * 1000)]
    with ExitStack() as stack:
        buses = [free_port() for _ in range(primaries * (2 if replicas else 1))]
        nodes = [stack.enter_context(Server(*options, "--cluster-port", bus)) for bus in buses]
        for n, node in enumerate(nodes):
            order(node, "CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            if n < primaries:
                first, end = SLOTS * n // primaries, SLOTS * (n + 1) // primaries
                order(node, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for other, bus in zip(nodes[:n], buses, strict=False):
                order(node, "CLUSTER", "MEET", "127.0.0.1", other.port, bus)

        def all_list(word, times):
            return all(node.cli("CLUSTER", "NODES").count(word) == times for node in nodes)

        wait_for(lambda: all_list("master", len(nodes)))
        for primary, replica in zip(nodes, nodes[primaries:], strict=False):
            order(replica, "CLUSTER", "REPLICATE", primary.cli("CLUSTER", "MYID"))
        wait_for(lambda: all(map(is_in_sync, nodes[primaries:])))
        wait_for(lambda: all_list("slave", len(nodes) - primaries))
        wait_for(lambda: all("cluster_state:ok" in node.cli("CLUSTER", "INFO") for node in nodes))
        yield Cluster(nodes)


@dataclass
class SentinelSet:
    """The Sentinels know the service as "main"."""

    primary: Server  # at the start
    replica: Server
    sentinels: list[Server]

    def fail_over(self, sentinel=None):
        """Begin a planned failover. Sentinel refuses one until it has heard from the replica."""
        sentinel = sentinel or self.sentinels[0]
        wait_for(lambda: sentinel.cli("SENTINEL", "FAILOVER", "main") == "OK")

    def named_port(self, sentinel=None):
        """The port of the primary, according to one Sentinel."""
        asked = sentinel or self.sentinels[0]
        return int(asked.cli("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main").split()[1])


@contextmanager
def sentinel_set(sentinels=1, *, down_after=1.0, options=(), config=""):
    """A primary and a replica, started with `options`, and Sentinels that also read `config`.

    A node that is silent for `down_after` seconds is taken to have failed.
    """
    with ExitStack() as stack:
        primary = stack.enter_context(Server(*QUICK_SYNC, *options))
        following = "--replicaof", "127.0.0.1", primary.port
        replica = stack.enter_context(Server(*QUICK_SYNC, *options, *following))
        wait_for(lambda: is_in_sync(replica))
        config = (
            f"sentinel monitor main 127.0.0.1 {primary.port} {sentinels // 2 + 1}\n"
            f"sentinel down-after-milliseconds main {int(down_after * 1000)}\n"
            f"sentinel failover-timeout main 5000\n{config}\n"
        )
        watchers = [
            stack.enter_context(Server(config=config, sentinel=True)) for _ in range(sentinels)
        ]

        def is_ready(watcher):
            knows_replica = "master-link-status\nok" in watcher.cli("SENTINEL", "REPLICAS", "main")
            peers = f"num-other-sentinels\n{sentinels - 1}\n"
            return knows_replica and peers in watcher.cli("SENTINEL", "MASTER", "main")

        wait_for(lambda: all(map(is_ready, watchers)))
        yield SentinelSet(primary, replica, watchers)
