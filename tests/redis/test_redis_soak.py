"""Four processes under a cap, a per-key cap and a rate, while things fail at random.

    SOAK_SECONDS=600 SOAK_SEED=7 python -m pytest -s tests/redis/test_redis_soak.py

The seed fixes the faults and the jobs' lengths, but not how the processes interleave.
"""

import dataclasses
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest
from redis_fleet import Fleet, longest_gap, peak, worst_window
from redis_relay import Relay

SECONDS = float(os.environ.get("SOAK_SECONDS", 12))
SEED = int(os.environ.get("SOAK_SEED", 1))

LEASE = 3
HEARTBEAT = LEASE / 6
CAP, PER_KEY, KEYS = 6, 2, "abcde"
STARTS, WINDOW = 16, 0.4  # shorter than the wait after a loss of state, which erases its history
HOLDS = [0, 0.01, 0.02, 0.04, 0.08] * 3 + [0.3, 1.2]  # some outlast that wait
ROUND_TRIPS = [0, 0, 0.004, 0.02]
PATIENCE = LEASE + HEARTBEAT + 2  # a dead process may have held every slot
FAULTS = ["kill", "short stop", "long stop", "drop", "restart", "flush", "eviction"]


class Soak:
    def __init__(self, server, relays, fleet):
        self.server, self.relays, self.fleet = server, relays, fleet
        self.chance = random.Random(SEED)
        self.faults = []  # (when, kind, detail)
        self.stops = []  # (worker, from, until)
        self.asleep = {}  # worker: (since, until)
        self.spares = [self.spare(place) for place in range(len(relays))]
        self.workers = list(fleet.join(*self.spares))
        self.spares = [self.spare(place) for place in range(len(relays))]
        fleet.loaded()

    def spare(self, place):
        return self.fleet.prepare(
            where=self.relays[place],
            backend=("asyncio", "trio")[place % 2],
            tasks=(None, 5, 5, None)[place],
            seed=self.chance.getrandbits(32),
        )

    def run(self):
        began, deck = time.monotonic(), []
        # Dealt from a shuffled deck, so that even the shortest run has every kind.
        while time.monotonic() < began + SECONDS or len(self.faults) < len(FAULTS):
            deck = deck or self.chance.sample(FAULTS, len(FAULTS))
            self.rest(self.chance.uniform(0.1, 0.7))
            self.kind, place = deck.pop(), self.chance.randrange(len(self.workers))
            getattr(self, self.kind.replace(" ", "_"))(place, self.chance.random())
        self.wake_all()
        self.fleet.goes_on(*self.workers, starts=3, seconds=2 * PATIENCE)

    def record(self, detail=""):
        self.faults.append((time.monotonic(), self.kind, detail))

    def rest(self, seconds):
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            for worker, (since, until) in list(self.asleep.items()):
                if until <= now:
                    self.stops.append((worker, since, time.monotonic()))
                    worker.send(signal.SIGCONT)
                    del self.asleep[worker]
            time.sleep(0.005)

    def wake_all(self):
        while self.asleep:
            self.rest(0.02)

    def replace(self, place):
        self.workers[place].end()
        if sleep := self.asleep.pop(self.workers[place], None):
            self.stops.append((self.workers[place], sleep[0], time.monotonic()))
        (self.workers[place],) = self.fleet.join(self.spares[place])
        self.spares[place] = self.spare(place)

    def kill(self, place, _):
        self.record(self.workers[place])
        self.replace(place)

    def short_stop(self, place, share):
        self.stop(place, 0.1 + share * LEASE / 2)

    def long_stop(self, place, share):
        self.stop(place, LEASE + HEARTBEAT * (0.2 + 2 * share))

    def stop(self, place, seconds):
        worker = self.workers[place]
        while worker in self.asleep:
            self.rest(0.02)
        self.record(f"{worker} for {seconds:.2f} s")
        worker.send(signal.SIGSTOP)
        self.asleep[worker] = time.monotonic(), time.monotonic() + seconds

    def drop(self, place, share):
        self.record("all" if share < 0.3 else self.workers[place])
        for relay in self.relays if share < 0.3 else [self.relays[place]]:
            relay.drop()

    def restart(self, _, share):
        # Nobody joins until this is over: a new process that reaches an empty server before any
        # old one has reconnected cannot know of them.
        self.before_loss()
        self.record(f"down for {share / 2:.2f} s")
        self.server.kill()
        time.sleep(share / 2)
        self.server.start()
        self.after_loss()

    def flush(self, place, share):
        self.before_loss()
        self.lose(["FLUSHALL"], place, newcomer=share < 0.5)

    def eviction(self, place, share):
        self.before_loss()
        self.fleet.until(lambda: self.server.cli("KEYS", "*"), "a key to exist")
        keys = sorted(self.server.cli("KEYS", "*").split())
        self.lose(["DEL", keys[int(share * 1000) % len(keys)]], place, newcomer=share < 0.5)

    def lose(self, command, place, newcomer):
        self.record(" ".join(command) + (", and a newcomer" if newcomer else ""))
        self.server.cli(*command)
        if newcomer:
            self.replace(place)
        self.after_loss()

    def before_loss(self):
        # Once the server has forgotten a job, only its process knows of it, and a stopped one
        # cannot say so. So stops overlap kills, drops and each other, but no loss of state.
        self.wake_all()

    def after_loss(self):
        since = time.monotonic() + HEARTBEAT  # by when everyone has noticed

        def started():
            return any(each.jobs and each.jobs[-1].start > since for each in self.workers)

        self.fleet.until(started, f"a start after the {self.kind}", PATIENCE)

    def accountable(self):
        """The jobs, less what no design could answer for. A killed one ends at the kill."""
        jobs = []
        for job in self.fleet.jobs:
            # A process that is stopped in mid-turn may be between the library's last look at the
            # clock and the job's first line, so that the job starts whenever it is woken.
            if any(0 <= job.start - t < 0.005 for t in job.worker.notes.get("woke busy", ())):
                continue
            for worker, since, until in self.stops:
                # The slots of a process that sleeps through its lease go to others, and it cannot
                # cancel their jobs until it wakes. Its last renewal may be a heartbeat old.
                lapse = since + LEASE - HEARTBEAT
                if worker is job.worker and job.start < lapse < min(until, job.end):
                    job = dataclasses.replace(job, end=lapse)
            jobs.append(job)
        return jobs

    def before(self, when):
        recent = [fault for fault in self.faults if fault[0] <= when + WINDOW][-3:]
        return "; ".join(f"{kind} at {t - when:+.3f} s ({what})" for t, kind, what in recent)


@pytest.mark.timeout(SECONDS + 120)
def test_the_limits_hold_and_work_goes_on_through_random_faults(redis):
    limits = {"concurrency": CAP, "per_key": PER_KEY, "rate": {"limit": STARTS, "per": WINDOW}}
    with ExitStack() as stack:
        relays = [stack.enter_context(Relay(redis, each)) for each in ROUND_TRIPS]
        fleet = stack.enter_context(Fleet(redis, holds=HOLDS, keys=KEYS, lease=LEASE, **limits))
        soak = Soak(redis, relays, fleet)
        try:
            soak.run()
        except AssertionError as error:
            error.add_note(f"Seed {SEED}, after {soak.before(time.monotonic())}")
            raise

    jobs, everything = soak.accountable(), fleet.starts()
    seconds = everything[-1] - everything[0]
    found = {
        "peak": (*peak(jobs), CAP),
        "peak of a key": (*max(peak([j for j in jobs if j.key == k]) for k in KEYS), PER_KEY),
        "worst window": (*worst_window([job.start for job in jobs], WINDOW), STARTS),
        "longest gap": (*longest_gap(everything), PATIENCE),
    }
    kinds = Counter(kind for _, kind, _ in soak.faults)
    print(f"\nSeed {SEED}: {len(everything)} starts in {seconds:.0f} s", end="")
    print(f", {len(everything) - len(jobs)} of them excused")
    print("faults:", ", ".join(f"{kind} {kinds[kind]}" for kind in FAULTS))
    for name, (value, _, most) in found.items():
        print(f"{name}: {value:.3g} (at most {most:g})")
    broken = [
        f"{name} {value:.3g}, after {soak.before(when)}"
        for name, (value, when, most) in found.items()
        if value > most
    ]
    assert not broken, "\n".join(broken)
    assert len(everything) > 0.15 * seconds * STARTS / WINDOW
    # A limit that was never reached was not tested.
    assert (found["peak"][0], found["peak of a key"][0]) == (CAP, PER_KEY)
    assert found["worst window"][0] >= 0.75 * STARTS
