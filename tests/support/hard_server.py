"""A vendor's chat API with every trouble at once, and a trial against it with a kill."""

import json
import math
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter

import anyio
import httpx2
from loopback import serve
from vendor_server import EPOCH, Answer, Anthropic, Bucket, OpenAI

TOKENS = 20_000  # a second
BAD = ("bad", "huge", "stuck")  # the first words of prompts that can never be answered


def completion(text):
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": text},
    }
    return json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]})


def prompts_with(count, **every):
    """`bad=400` makes one in 400 draw a 400. A huge one is above the quota, and a stuck one gets a
    504. Each has up to 200 tokens, and takes the longer for more."""
    rng, texts = random.Random(count), []
    for n in range(count):
        kind = next((kind for kind in every if n % every[kind] == BAD.index(kind) + 7), "good")
        texts.append(f"{kind}-{n}" + " abc" * (TOKENS if kind == "huge" else rng.randrange(200)))
    return texts


def answer_to(prompt):
    return prompt.split()[0].upper()


class Api:
    """Its buckets hold a second's worth. The outage begins after `down_after` answers."""

    def __init__(self, name, quota, *, outage=0, down_after=0, flaky=0, stuck_for=0.1, **options):
        self.vendor = {"openai": OpenAI, "anthropic": Anthropic}[name](speed=2, **options)
        self.vendor.quotas = {"requests": Bucket(quota, 1, 0), "tokens": Bucket(TOKENS, 1, 0)}
        self.outage, self.down_after, self.down_from = outage, down_after, math.inf
        self.down_with = 503 if name == "openai" else 529
        self.flaky, self.stuck_for, self.has_credit = flaky, stuck_for, True
        self.lock, self.random = threading.Lock(), random.Random(0)
        self.log = []  # (time, status, the prompt's first word, whether it used the quota)
        self.paid = Counter()

    def answer(self, now, body):
        def error(status, kind, message, seconds=0.005):
            text = json.dumps({"type": "error", "error": {"type": kind, "message": message}})
            return Answer(status, text, {"content-type": "application/json"}, seconds)

        word, is_charged = json.loads(body)["messages"][0]["content"].split()[0], False
        if not self.has_credit:
            answer = error(429, "insufficient_quota", "You have no credit left.")
        elif self.down_from <= now < self.down_from + self.outage:
            answer = error(self.down_with, "overloaded_error", "Overloaded")
        elif is_charged := (answer := self.vendor.answer(now, body)).status == 200:
            if word.startswith("bad"):
                answer = error(400, "invalid_request_error", "This prompt is not allowed.")
            elif word.startswith("stuck"):
                answer = error(504, "timeout_error", "This took too long.", self.stuck_for)
            elif self.random.random() < self.flaky:
                answer = error(500, "api_error", "Something went wrong.")
            else:
                answer = answer._replace(text=answer.text.replace('"ok"', f'"{answer_to(word)}"'))
                self.paid[word] += 1
                if len(self.paid) >= self.down_after:
                    self.down_from = min(self.down_from, now)
        self.log.append((now, answer.status, word, is_charged))
        return answer

    async def handle(self, request):
        """For `httpx2.MockTransport`, on a virtual clock."""
        answer = self.answer(EPOCH + anyio.current_time(), request.content)
        await anyio.sleep(answer.seconds)
        return httpx2.Response(answer.status, headers=answer.headers, text=answer.text)

    def __call__(self, path, body):
        with self.lock:
            answer = self.answer(time.time(), body)
        time.sleep(answer.seconds)
        answer.headers.pop("date", None)  # the server adds its own
        return answer[:3]


def trial(script, folder, *arguments, name="openai", prompts=2000, quota=40, outage=20, **options):
    """Run a program that prints JSON lines, kill it halfway, run it again, and give the figures."""
    texts = prompts_with(prompts, bad=prompts // 5, huge=prompts // 5, stuck=prompts // 2)
    (file := folder / "prompts.txt").write_text("\n".join(texts))
    command = [sys.executable, script, file, *map(str, arguments)]
    api = Api(name, quota, outage=outage, down_after=prompts // 5, flaky=0.01, **options)
    with serve(api) as server:
        settings = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": server.url}
        settings |= {"OPENAI_API_KEY": "none", "MODEL": "echo", "no_proxy": "*"}
        with subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL
        ) as first:
            while len(api.paid) < prompts / 2 and first.poll() is None:
                time.sleep(0.02)
            first.kill()
        in_flight = server.most_at_once
        time.sleep(0.5)  # for what it had sent to arrive
        killed_at = len(api.log)
        printed = subprocess.check_output(command, env=os.environ | settings)
    answers = {each["prompt"]: each.get("answer") for each in map(json.loads, printed.splitlines())}
    last_answer = max(n for n, (_, status, _, _) in enumerate(api.log) if status == 200)
    runs = [api.log[:killed_at], api.log[killed_at : last_answer + 1]]
    seconds = sum(run[-1][0] - run[0][0] for run in runs)
    bad = [Counter(word for _, status, word, _ in run if status == 400) for run in runs]
    refused = sum(status == 429 and "huge" not in word for _, status, word, _ in api.log)
    # The bucket is full as each run begins, and after the outage.
    on_offer = quota * (seconds - outage) + 3 * quota
    return {
        "unanswered": sum(answers.get(each) != answer_to(each) for each in texts if "good" in each),
        "paid twice": api.paid.total() - len(api.paid),
        "most in flight": in_flight,
        "400s retried": sum(each.total() - len(each) for each in bad),
        "refused": refused / len(api.log),
        "sent in the outage": sum(each[1] == api.down_with for each in api.log),
        "quota used": sum(each[3] for run in runs for each in run) / on_offer,
        "seconds": seconds,
    }
