"""A chat API with a quota that it does not tell, errors and an outage, and a trial against it."""

import json
import math
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter

from loopback import serve

SECONDS_A_REPLY = 0.3


def completion(text):
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": text},
    }
    return json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]})


class Api:
    """A token bucket that holds a second's worth. The outage begins a fifth of the way in."""

    def __init__(self, prompts, quota, outage):
        self.prompts, self.quota, self.outage = prompts, quota, outage
        self.lock, self.random, self.halfway = threading.Lock(), random.Random(0), threading.Event()
        self.tokens, self.filled_at, self.down_from = quota, time.monotonic(), math.inf
        self.log = []  # (time, status, prompt)
        self.paid = Counter()

    def status_for(self, prompt, now):
        if self.down_from <= now < self.down_from + self.outage:
            return 503
        self.tokens = min(self.tokens + (now - self.filled_at) * self.quota, self.quota)
        self.filled_at = now
        if self.tokens < 1:
            return 429
        self.tokens -= 1
        if prompt.startswith("bad"):
            return 400
        if self.random.random() < 0.01:
            return 500
        self.paid[prompt] += 1
        if len(self.paid) >= self.prompts / 5:
            self.down_from = min(self.down_from, now)
        if len(self.paid) >= self.prompts / 2:
            self.halfway.set()
        return 200

    def __call__(self, path, body):
        prompt, headers = (
            json.loads(body)["messages"][0]["content"],
            {"Content-Type": "application/json"},
        )
        with self.lock:
            status = self.status_for(prompt, now := time.monotonic())
            self.log.append((now, status, prompt))
            seconds = SECONDS_A_REPLY * self.random.lognormvariate(0, 0.3)
        time.sleep(seconds if status == 200 else 0.005)
        if status == 429:
            headers["Retry-After"] = math.ceil(1 / self.quota)
        return status, completion(prompt.upper()) if status == 200 else "{}", headers


def trial(script, folder, *arguments, prompts=2000, quota=40, outage=20):
    """Run a program that prints JSON lines, kill it halfway, run it again, and give the figures."""
    texts = [f"{'bad' if n % (prompts // 5) == 7 else 'good'} {n}" for n in range(prompts)]
    (file := folder / "prompts.txt").write_text("\n".join(texts))
    command, api = [sys.executable, script, file, *map(str, arguments)], Api(prompts, quota, outage)
    with serve(api) as server:
        settings = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none", "MODEL": "echo"}
        settings = os.environ | settings | {"no_proxy": "*"}
        with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as first:
            while not api.halfway.wait(0.5):
                assert first.poll() is None
            first.kill()
        in_flight = server.most_at_once
        time.sleep(0.5)  # for what it had sent to arrive
        killed_at = len(api.log)
        printed = subprocess.check_output(command, env=settings)
    answers = {each["prompt"]: each.get("answer") for each in map(json.loads, printed.splitlines())}
    runs, statuses = [api.log[:killed_at], api.log[killed_at:]], Counter(s for _, s, _ in api.log)
    seconds = sum(run[-1][0] - run[0][0] for run in runs)
    bad = [Counter(prompt for _, status, prompt in run if status == 400) for run in runs]
    # The bucket is full as each run begins, and after the outage.
    on_offer = quota * (seconds - outage) + 3 * quota
    return {
        "unanswered": sum(answers.get(text) != text.upper() for text in texts if "good" in text),
        "paid twice": api.paid.total() - len(api.paid),
        "most in flight": in_flight,
        "400s retried": sum(each.total() - len(each) for each in bad),
        "refused": statuses[429] / len(api.log),
        "sent in the outage": statuses[503],
        "quota used": (len(api.log) - statuses[429] - statuses[503]) / on_offer,
        "seconds": seconds,
    }
