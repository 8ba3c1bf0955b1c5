"""Processes that keep one limiter busy, and what their jobs' own timestamps show.

Every time is `time.monotonic()`, which the processes of one machine share.
"""

import bisect
import itertools
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("redis_fleet_worker.py")


@dataclass
class Job:
    worker: "Member"
    key: str | None
    start: float
    end: float = math.inf


class Member:
    def __init__(self, log, backend, options):
        self.name = f"{log.name} ({backend})"
        self.jobs, self.notes, self.ended = [], {}, False
        self._errors, self._rest = log.with_suffix(".errors"), ""
        with log.open("w") as out, self._errors.open("w") as errors:
            command = [sys.executable, SCRIPT, backend, json.dumps(options)]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=out, stderr=errors, bufsize=0
            )
        self._log = log.open()

    def __repr__(self):
        return self.name

    def read(self):
        if self.ended:
            return
        *lines, self._rest = (self._rest + self._log.read()).split("\n")
        for word, when, *details in map(json.loads, lines):
            if word == "start":
                self.jobs.append(Job(self, details[1], when))
            elif word == "end":
                self.jobs[details[0]].end = when
            else:
                self.notes.setdefault(word, []).append(when)

    def check(self):
        assert self.ended or self.process.poll() is None, f"{self}: {self._errors.read_text()}"

    def join(self):
        self.process.stdin.write(b"\n")

    def send(self, number):
        self.process.send_signal(number)

    def end(self, number=signal.SIGKILL):
        """Kill it, and return when that was. Its jobs end with it."""
        self.send(number)
        when = time.monotonic()
        self.process.wait()
        self.read()
        self.ended = True
        self.process.stdin.close()
        self._log.close()
        for job in self.jobs:
            if job.end == math.inf:
                job.end = max(when, job.start)
        return when


class Fleet:
    """`options` are those of `main` in redis_fleet_worker.py. Backends alternate."""

    def __init__(self, where, **options):
        self.options, self.members = {"where": where} | options, []
        self._backends = itertools.cycle(["asyncio", "trio"])

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="fleet-")
        return self

    def __exit__(self, kind, *_):
        with self._folder:
            try:
                for member in self.members if kind is None else ():
                    member.check()
            finally:
                for member in self.members:
                    if not member.ended:
                        member.end()

    def prepare(self, **options):
        """Start a process that does not connect until it is told to."""
        number = len(self.members)
        options = {"seed": number} | self.options | options
        if not isinstance(where := options["where"], dict):
            options["where"] = {"url": where.url}
        log = Path(self._folder.name, f"worker-{number}")
        self.members.append(Member(log, options.pop("backend", next(self._backends)), options))
        return self.members[-1]

    def loaded(self):
        self.until(lambda: all("loaded" in each.notes for each in self.members), "start-up")

    def join(self, *members):
        self.until(lambda: all("loaded" in each.notes for each in members), "start-up")
        for member in members:
            member.join()
        self.until(lambda: all("joined" in each.notes for each in members), "connecting")
        return members

    def add(self, count=1, **options):
        return self.join(*[self.prepare(**options) for _ in range(count)])

    def until(self, condition, what, seconds=20):
        deadline = time.monotonic() + seconds
        while True:
            for member in self.members:
                member.read()
                member.check()
            if condition():
                return
            assert time.monotonic() < deadline, f"waited {seconds:g} s for {what}"
            time.sleep(0.01)

    def goes_on(self, *members, starts=1, seconds=20):
        """Wait until each of `members` has started that many more jobs."""
        since = time.monotonic()

        def done(member):
            return len(member.jobs) >= starts and member.jobs[-starts].start > since

        self.until(lambda: all(map(done, members)), f"{starts} starts in {members}", seconds)

    @property
    def jobs(self):
        for member in self.members:
            member.read()
        jobs = (job for member in self.members for job in member.jobs)
        return sorted(jobs, key=lambda job: job.start)

    def starts(self, since=0, until=math.inf):
        return [job.start for job in self.jobs if since <= job.start < until]


def peak(jobs):
    """The most jobs that ran at once, and when they first did."""
    steps = sorted(step for job in jobs for step in ((job.start, 1), (job.end, -1)))
    running = itertools.accumulate(change for _, change in steps)
    counts = zip(running, (when for when, _ in steps), strict=True)
    return max(counts, key=lambda pair: pair[0], default=(0, 0))


def worst_window(starts, seconds):
    """The most of these sorted times in any window of that length, and when it began."""
    counts = ((bisect.bisect_left(starts, t + seconds) - n, t) for n, t in enumerate(starts))
    return max(counts, key=lambda pair: pair[0], default=(0, 0))


def longest_gap(times):
    """The longest wait between these sorted times, and when it began."""
    return max((after - before, before) for before, after in itertools.pairwise(times))
