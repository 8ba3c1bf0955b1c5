"""Deploys, stalls, reshards and failovers, judged by the timestamps of jobs in real processes."""

import binascii
import itertools
import math
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from anyio.from_thread import start_blocking_portal
from helpers import echo
from redis_clock import SteppedClock
from redis_fleet import Fleet, longest_gap, peak, worst_window
from redis_fleet_worker import ADD_CALLERS, STALL
from redis_helpers import connect
from redis_relay import Relay
from redis_servers import redis_binary, wait_for
from redis_topologies import cluster, is_primary, sentinel_set

from runpool import Bucket, Rate, Retry, RetryAfter, for_each

pytestmark = pytest.mark.usefixtures("redis_installed")

HEARTBEAT = 5  # of the default lease


@contextmanager
def operator(server, rate=None, **limits):
    """Gives a function that awaits a method of a limiter which runs no jobs."""
    with start_blocking_portal() as portal:
        joining = connect(server, rate=rate and Rate(**rate), **limits)
        with portal.wrap_async_context_manager(joining) as limit:
            yield lambda method: portal.call(getattr(limit, method))


def most_at_once(jobs, key=None):
    return peak([job for job in jobs if key in (None, job.key)])[0]


def most_in(seconds, fleet):
    return worst_window(fleet.starts(), seconds)[0]


# Processes that die or freeze


def test_a_terminated_process_costs_only_the_slots_that_its_jobs_held(redis):
    with Fleet(redis, concurrency=10, tasks=8, holds=[0.4]) as fleet:
        victim, *others = fleet.add(3)
        fleet.goes_on(victim, *others)

        def holds_some_and_waits_for_more():
            running = [job for job in fleet.jobs if job.end == math.inf]
            settled = len(running) == 10 and running[-1].start < time.monotonic() - 0.05
            return settled and 1 <= sum(job.worker is victim for job in running) <= 5

        fleet.until(holds_some_and_waits_for_more, "a moment with no slot changing hands")
        looked = time.monotonic()
        died = victim.end(signal.SIGTERM)
        fleet.goes_on(*others, starts=8, seconds=HEARTBEAT - 1)
        later = time.monotonic()  # by now, its waiters' turns have all come
        fleet.goes_on(*others, starts=5, seconds=HEARTBEAT - 1)
    held = sum(job.end >= looked for job in victim.jobs)
    # None, unless this test was held up just before it sent the signal.
    changing_hands = sum(looked <= job.end <= died for each in others for job in each.jobs)
    in_use = most_at_once([job for job in fleet.jobs if job.end > later])
    assert in_use >= 10 - held - changing_hands
    assert most_at_once(fleet.jobs) == 10


@pytest.mark.parametrize(
    "limits",
    [
        {"concurrency": 1},
        {"concurrency": 2},
        {"concurrency": 10},
        {"per_key": 2},
        {"rate": {"limit": 10, "per": 60}},
    ],
    ids=["cap of 1", "cap of 2", "cap of 10", "per-key cap", "rate"],
)
def test_a_stopped_waiter_cannot_collect_every_slot(redis, limits):
    cap = limits.get("concurrency") or limits.get("per_key")
    work = {"tasks": 12, "holds": [0.02], "keys": ["k" if "per_key" in limits else None]}
    with operator(redis, **limits) as tell, Fleet(redis, **work, **limits) as fleet:
        tell("pause")
        frozen, live = fleet.prepare(), fleet.prepare()
        fleet.join(frozen)
        wait_for(lambda: tell("statistics").pending == 12)
        fleet.join(live)
        wait_for(lambda: tell("statistics").pending == 24)
        frozen.send(signal.SIGSTOP)
        tell("resume")
        wanted = 30 if cap else 3  # under a cap, enough to have gone round the line twice
        fleet.until(lambda: len(live.jobs) >= wanted, "the other process's jobs", 2 * HEARTBEAT)
        frozen.send(signal.SIGCONT)
        if cap:
            fleet.goes_on(frozen, live, starts=12)
        else:
            fleet.until(lambda: frozen.notes.keys() & {"woke idle", "woke busy"}, "it to wake")
            time.sleep(0.5)  # for it to act on whatever it was sent
    assert most_at_once(fleet.jobs) <= cap if cap else most_in(60, fleet) <= 10


def test_the_death_of_the_next_in_line_for_a_rate_hardly_delays_the_others(redis):
    with Fleet(redis, rate={"limit": 1, "per": 1.5}, tasks=1) as fleet:
        first, second = fleet.prepare(), fleet.prepare()
        fleet.loaded()
        fleet.join(first)
        fleet.until(lambda: first.jobs, "the first start")
        fleet.join(second)
        time.sleep(0.2)  # for it to get in line, behind the first's next job
        first.end()
        fleet.goes_on(second)
    late = second.jobs[0].start - (first.jobs[-1].start + 1.5)
    assert 0 <= late < 1.75  # at its next heartbeat, it would be 3.5 s late


# Rates, by the jobs' own clocks


def test_a_rate_holds_after_a_loop_has_stalled(redis):
    with Fleet(redis, rate={"limit": 10}, tasks=20, lease=7) as fleet:
        stalled, other = fleet.add(2)
        fleet.until(lambda: stalled.jobs and other.jobs, "both to have had a turn")
        stalled.send(STALL)
        fleet.until(lambda: "recovered" in stalled.notes, "the end of the stall")
        (recovered,) = stalled.notes["recovered"]
        fleet.until(lambda: len(fleet.starts(recovered)) > 20, "two more windows")
        fleet.until(lambda: stalled.jobs and stalled.jobs[-1].start > recovered, "its next job")
    assert most_in(1, fleet) == 10
    assert any(recovered - 3.5 < job.start < recovered for job in other.jobs)


def test_a_rate_holds_over_a_slow_link(redis):
    with Relay(redis, round_trip=0.02) as relay, Fleet(relay, rate={"limit": 60}) as fleet:
        fleet.add(3)
        fleet.until(lambda: len(fleet.starts()) >= 4 * 60, "four windows")
    assert most_in(1, fleet) == 60


# Servers that change


def test_a_cluster_keeps_its_cap_while_the_slot_moves():
    # A reshard takes a node's lowest slots first, so this name's is the one that moves.
    names = (f"n{n}" for n in itertools.count())
    name = next(each for each in names if binascii.crc_hqx(each.encode(), 0) % 16384 == 0)
    limits = {"name": name, "concurrency": 4, "per_key": 2, "rate": {"limit": 200, "per": 0.5}}
    work = {"keys": "abc", "tasks": 6, "holds": [0.005, 0.01, 0.02] * 3 + [0.2], "lease": 12}
    with cluster() as nodes, Fleet({"cluster": nodes.nodes[2].port}, **limits, **work) as fleet:
        newcomers = [fleet.prepare(), fleet.prepare()]
        # Other keys in the slot make the move last long enough for calls to land in the middle.
        fill = "for n = 1, 3000 do redis.call('SET', KEYS[1] .. n, '') end"
        assert nodes.owner(name).cli("EVAL", fill, 1, f"{{{name}}}") == ""
        workers = [*fleet.add(2)]
        for target, newcomer in zip(nodes.nodes[1::-1], newcomers, strict=True):
            fleet.goes_on(*workers, starts=3)
            source = nodes.owner(name)
            command = [redis_binary("redis-cli"), "--cluster", "reshard"]
            command += [f"127.0.0.1:{source.port}", "--cluster-slots", "1", "--cluster-yes"]
            command += ["--cluster-from", source.cli("CLUSTER", "MYID")]
            command += ["--cluster-to", target.cli("CLUSTER", "MYID"), "--cluster-pipeline", "1"]
            # It refuses to begin until the nodes agree about the last move.
            wait_for(lambda it=command: not subprocess.run(it, capture_output=True).returncode)
            wait_for(lambda it=target: nodes.owner(name) is it)
            workers += fleet.join(newcomer)
            fleet.goes_on(*workers, starts=5, seconds=10)  # less than the lease
    assert most_at_once(fleet.jobs) == 4
    assert max(most_at_once(fleet.jobs, key) for key in "abc") == 2
    assert not any("lost" in each.notes for each in workers)


def test_the_cap_holds_through_a_planned_sentinel_failover():
    with sentinel_set(down_after=5) as nodes:
        where = {"sentinel": nodes.sentinels[0].port}
        with Fleet(where, concurrency=3, tasks=1, holds=[0.05, 0.1, 0.3]) as fleet:
            # A slot is free when the two servers part, and is then wanted on both.
            newcomer, workers = fleet.prepare(tasks=4), fleet.add(2)
            fleet.goes_on(*workers, starts=3)
            nodes.fail_over()
            wait_for(lambda: nodes.named_port() == nodes.replica.port)
            workers[0].send(ADD_CALLERS)
            fleet.join(newcomer)
            assert is_primary(nodes.primary), "there were to be two primaries for a while"
            wait_for(lambda: not is_primary(nodes.primary), 40)
            fleet.goes_on(*workers, newcomer, starts=3)
    assert most_at_once(fleet.jobs) == 3
    assert not any("lost" in each.notes for each in workers)


# Lost keys


def test_a_flush_does_not_let_a_newcomer_past_the_cap(redis):
    with Fleet(redis, concurrency=3, lease=12) as fleet:
        old, newcomer = fleet.prepare(tasks=3, holds=[3]), fleet.prepare(holds=[0.05])
        fleet.loaded()
        fleet.join(old)
        fleet.until(lambda: len(old.jobs) == 3, "every slot to be taken")
        redis.cli("FLUSHALL")
        fleet.join(newcomer)
        fleet.until(lambda: newcomer.jobs, "the newcomer's turn")
    assert most_at_once(fleet.jobs) == 3
    assert "lost" not in old.notes


def test_the_loss_of_any_one_key_is_no_worse_than_a_flush(redis):
    # The window is shorter than the wait after a loss of state, and some jobs are longer.
    limits = {"concurrency": 4, "per_key": 2, "rate": {"limit": 10, "per": 0.4}, "lease": 3}
    with Fleet(redis, keys="abc", tasks=4, holds=[0.02] * 6 + [0.8], **limits) as fleet:
        workers = [*fleet.add(2)]
        fleet.goes_on(*workers, starts=3)
        keys = sorted(redis.cli("KEYS", "*").split())
        for key, newcomer in [(key, fleet.prepare(tasks=2)) for key in keys]:
            fleet.loaded()
            fleet.until(lambda it=key: redis.cli("DEL", it) == "1", f"{key} to exist")
            workers += fleet.join(newcomer)
            fleet.goes_on(*workers, starts=2, seconds=10)
    assert len(keys) >= 2
    assert redis.command_stats()["evalsha"]["failed_calls"] == 0
    assert most_at_once(fleet.jobs) == 4
    assert max(most_at_once(fleet.jobs, key) for key in "abc") == 2
    assert most_in(0.4, fleet) <= 10


def test_every_key_that_the_script_touches_is_declared(redis, tmp_path):
    refused = set()

    async def refused_once(key):
        if key not in refused:
            refused.add(key)
            raise RetryAfter(0.01)

    async def use_everything():
        limits = {"concurrency": 2, "per_key": 1, "per_key_rate": Rate(2, per=0.05), "lease": 1.5}
        async with connect(redis, rate=[Rate(100), Bucket(100)], **limits) as limit:
            await for_each(refused_once, "abab", limiter=limit, key=str, retry=Retry(3))
            await limit.pause(5)
            await limit.resume()
            await limit.refill(1)
            await limit.set_rate(Rate(50, per=2))
            await limit.set_concurrency(3)
            await limit.set_per_key_rate(lambda key: Rate(2, per=0.1))
            await limit.pause(key="e")
            await limit.resume(key="e")
            await for_each(echo, "abab", limiter=limit, key=str)
            redis.cli("FLUSHALL")
            await for_each(echo, "cdcd", limiter=limit, key=str)

    log = tmp_path / "monitor"
    command = [redis_binary("redis-cli"), "-s", redis.socket, "MONITOR"]
    with log.open("w") as out, subprocess.Popen(command, stdout=out) as monitor:
        try:
            wait_for(lambda: log.read_text().startswith("OK"))
            with start_blocking_portal() as portal:
                portal.call(use_everything)
            redis.cli("ECHO", "that is all")
            wait_for(lambda: "that is all" in log.read_text())
        finally:
            monitor.kill()

    declared, touched, undeclared, places = [], set(), set(), {}
    for line in log.read_text().splitlines()[1:]:
        name, *words = re.findall(r'"((?:[^"\\]|\\.)*)"', line)
        if name.upper() in ("EVAL", "EVALSHA"):
            declared = words[2 : 2 + int(words[1])]
        elif line.split()[2] == "lua]" and name.upper() != "SPUBLISH":  # a channel is no key
            if (shape := (name, len(words))) not in places:
                found = redis.cli("COMMAND", "GETKEYS", name, *words).splitlines()
                places[shape] = [n for n, word in enumerate(words) if word in found]
            keys = {words[n] for n in places[shape]}
            touched |= keys
            undeclared |= keys.difference(declared)
    assert len(touched) >= 2
    assert not undeclared


# A server's clock that steps


@pytest.mark.parametrize("first_to_call", ["a member", "a newcomer"])
def test_a_step_forward_of_the_servers_clock_ends_no_lease(redis, first_to_call):
    with SteppedClock(redis) as clock, operator(clock, concurrency=1) as tell:
        with Fleet(clock, concurrency=1, tasks=1) as fleet:
            holder, waiter = fleet.prepare(holds=[3.5]), fleet.prepare(holds=[0.05])
            fleet.loaded()
            fleet.join(holder)
            fleet.until(lambda: holder.jobs, "the slot to be taken")
            time.sleep(2.2)  # which leaves less than 28 s of its lease
            if first_to_call == "a member":
                fleet.join(waiter)
                wait_for(lambda: tell("statistics").pending == 1)
            clock.step(+28)
            if first_to_call == "a member":
                tell("statistics")
            else:
                fleet.join(waiter)
            fleet.until(lambda: waiter.jobs, "the waiter's turn")
    assert most_at_once(fleet.jobs) == 1
    assert "lost" not in holder.notes


@pytest.mark.parametrize("seconds", [+28, -12])
def test_a_step_of_the_servers_clock_neither_opens_nor_stalls_a_rate(redis, seconds):
    with SteppedClock(redis) as clock, operator(clock, rate={"limit": 10}) as tell:
        with Fleet(clock, rate={"limit": 10}) as fleet:
            (worker,) = fleet.add()
            fleet.until(lambda: len(worker.jobs) >= 10, "the rate to be spent")
            clock.step(seconds)
            tell("statistics")
            fleet.goes_on(worker, starts=20)
    assert most_in(1, fleet) == 10
    # The step may expire the keys, and a loss of state holds grants back for 1.1 heartbeats.
    assert longest_gap(fleet.starts())[0] < (HEARTBEAT + 3 if seconds > 0 else 4)


@pytest.mark.parametrize("seconds", [+5, -12])
def test_a_step_after_a_slow_call_does_not_put_the_limiters_clock_ahead(redis, seconds):
    with SteppedClock(redis) as clock, operator(clock, rate={"limit": 10}) as tell:
        with Fleet(clock, rate={"limit": 10}) as fleet:
            (worker,) = fleet.add()
            clock.delay = 0.15
            tell("statistics")
            clock.delay = 0
            fleet.goes_on(worker, starts=10)
            time.sleep(0.2)  # the worker now waits for the rate, and makes no call
            clock.step(seconds)
            for _ in range(40):  # any call grants what is due
                tell("statistics")
                time.sleep(0.03)
            fleet.goes_on(worker, starts=10)
    assert most_in(1, fleet) == 10
