"""Stand-ins for five vendors' quotas, written from their documentation, and a batch to try them.

`Vendor.answer` is a function of the time and the request, with no I/O. Use it on a virtual clock as
`httpx.MockTransport(vendor.handle)`, or on the real one as `loopback.serve(vendor.respond)`.

A request is charged as it arrives, and its headers give the figures of that moment. Its body is
JSON with `messages` and `max_tokens`, or is empty.
"""

import json
import math
import random
import threading
import time
from datetime import UTC, datetime
from email.utils import formatdate
from typing import NamedTuple

import anyio
import httpx
from loops import run

from runpool import Adaptive, Limiter, Retry, check_response, map_settled
from runpool.httpx import AsyncTransport

EPOCH = 1_800_000_000  # the Unix time at which a virtual clock starts
WAYS = ["map", "transport", "per key"]


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict
    seconds: float  # until it is sent


class Bucket:
    def __init__(self, limit, period, phase):
        self.limit = self.left = limit
        self.rate, self.at = limit / period, None

    def advance(self, now):
        if self.at is not None:
            self.left = min(self.limit, self.left + self.rate * (now - self.at))
        self.at = now

    def reset(self):
        return (self.limit - self.left) / self.rate

    def wait(self, cost):
        return (cost - self.left) / self.rate

    def offered(self, start, end):
        return self.limit + self.rate * (end - start)


class Window:
    def __init__(self, limit, period, phase):
        self.limit, self.period, self.phase = limit, period, int(phase * period)
        self.ends = -math.inf

    def _number(self, now):
        return (now + self.phase) // self.period

    def end_after(self, now):
        return (self._number(now) + 1) * self.period - self.phase

    def advance(self, now):
        self.at = now
        if now >= self.ends:
            self.left, self.ends = self.limit, self.end_after(now)

    def reset(self):
        return self.ends - self.at

    def wait(self, cost):
        return self.reset()

    def offered(self, start, end):
        return self.limit * (self._number(end) - self._number(start) + 1)


class Vendor:
    """`requests` and `tokens` are for each `period`. Without `advertises`, only a refusal has the
    quota's headers. `log` has each request's time, status and tokens."""

    kind, period, has_tokens = Bucket, 60, True

    def __init__(self, requests=10_000, tokens=10_000_000, *, seed=0, advertises=True, speed=1):
        self.random, self.advertises, self.speed = random.Random(seed), advertises, speed
        self.log, self._lock, phase = [], threading.Lock(), self.random.random()
        self.quotas = {"requests": self.kind(requests, self.period, phase)}
        if self.has_tokens:
            self.quotas["tokens"] = self.kind(tokens, self.period, phase)

    def answer(self, now, body=b""):
        """`now` is a Unix time."""
        asked = json.loads(body or "{}")
        prompt = sum(len(each["content"]) for each in asked.get("messages", [])) // 4
        costs = {"requests": 1, "tokens": self.charge(prompt, asked.get("max_tokens", 0))}
        for quota in self.quotas.values():
            quota.advance(now)
        short = [unit for unit, quota in self.quotas.items() if quota.left < costs[unit]]
        status, reply, extra, seconds = 200, self.success(prompt), {}, 0.05
        if "tokens" in short and costs["tokens"] > self.quotas["tokens"].limit:
            status, reply, extra = self.too_large(costs["tokens"])
        elif short:
            wait = max(self.quotas[unit].wait(costs[unit]) for unit in short)
            status, reply, extra = self.refusal(short[0], wait)
        else:
            for unit, quota in self.quotas.items():
                quota.left -= costs[unit]
            seconds = (0.5 + prompt / 1000 if self.has_tokens else 0.25) / self.speed
            seconds *= self.random.lognormvariate(0, 0.3)
        self.log.append((now, status, costs["tokens"]))
        headers = self.headers(now) if self.advertises or status != 200 else {}
        headers |= {"date": formatdate(now + seconds, usegmt=True), **extra}
        headers = {"content-type": "application/json"} | {k: str(v) for k, v in headers.items()}
        return Answer(status, json.dumps(reply), headers, seconds)

    async def handle(self, request):
        answer = self.answer(EPOCH + anyio.current_time(), request.content)
        await anyio.sleep(answer.seconds)
        return httpx.Response(answer.status, headers=answer.headers, text=answer.text)

    def respond(self, path, body=b""):
        with self._lock:
            answer = self.answer(time.time(), body)
        time.sleep(answer.seconds)
        del answer.headers["date"]  # the server adds its own
        return answer[:3]

    def charge(self, prompt, max_tokens):
        return max(prompt, max_tokens)

    def success(self, prompt):
        return {}

    def used(self, unit):
        """The share of what the quota offered from the first request to the last. Of windows,
        only whole ones count: a batch begins and ends in the middle of one."""
        quota, start, end = self.quotas[unit], self.log[0][0], self.log[-1][0]
        if isinstance(quota, Window):
            start, end = quota.end_after(start), quota.end_after(end) - quota.period - 1e-3
        served = [n for when, status, n in self.log if status == 200 and start <= when <= end]
        return (len(served) if unit == "requests" else sum(served)) / quota.offered(start, end)

    def refused(self):
        return sum(status != 200 for _, status, _ in self.log) / len(self.log)


class OpenAI(Vendor):
    def headers(self, now):
        return {
            f"x-ratelimit-{part}-{unit}": value
            for unit, quota in self.quotas.items()
            for part, value in self.figures(unit, quota).items()
        }

    def figures(self, unit, quota):
        minutes, seconds = divmod(round(quota.reset(), 3), 60)
        reset = f"{minutes:.0f}m" * bool(minutes) + f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"
        if quota.reset() < 1:
            reset = f"{seconds * 1000:.0f}ms"
        return {"limit": quota.limit, "remaining": max(0, int(quota.left)), "reset": reset}

    def success(self, prompt):
        message = {"role": "assistant", "content": "ok"}
        return {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": prompt, "completion_tokens": 1, "total_tokens": prompt + 1},
        }

    def refusal(self, unit, wait):
        requests = self.quotas["requests"]
        requests.left = max(0, requests.left - 1)  # a refused request counts
        text = f"Rate limit reached on {unit} per min. Please try again in {wait:.3f}s."
        error = {"message": text, "type": unit, "code": "rate_limit_exceeded"}
        return 429, {"error": error}, {"retry-after": math.ceil(wait)}

    def too_large(self, tokens):
        text = f"Request too large on tokens per min (TPM): Requested {tokens}."
        error = {"message": text, "type": "tokens", "code": "rate_limit_exceeded"}
        return 429, {"error": error}, {}


class Azure(OpenAI):
    """Its limits are for a minute, but it counts requests over ten seconds."""

    kind = Window

    def __init__(self, requests=60_000, *args, **options):
        super().__init__(requests, *args, **options)
        self.quotas["requests"] = Window(requests // 6, 10, self.random.random())

    def figures(self, unit, quota):
        limit = quota.limit * 60 // quota.period
        return {"limit": limit, "remaining": quota.left, "reset": math.ceil(quota.reset())}

    def refusal(self, unit, wait):
        text = f"Requests have exceeded the rate limit. Retry after {math.ceil(wait)} seconds."
        headers = {"retry-after": math.ceil(wait), "retry-after-ms": math.ceil(wait * 1000)}
        return 429, {"error": {"code": "429", "message": text}}, headers

    def too_large(self, tokens):
        status, reply, headers = self.refusal("tokens", 86400)
        reply["error"]["message"] = (
            "Requests to the ChatCompletions_Create Operation have exceeded token rate limit of "
            "your current OpenAI S0 pricing tier. Please retry after 86400 seconds."
        )
        return status, reply, headers


class Anthropic(Vendor):
    def charge(self, prompt, max_tokens):
        return prompt

    def headers(self, now):
        headers = {}
        for name in ("requests", "tokens", "input-tokens"):
            quota = self.quotas[name.removeprefix("input-")]
            full = datetime.fromtimestamp(math.ceil(now + quota.reset()), UTC)
            left = int(quota.left if name == "requests" else round(quota.left, -3))
            figures = {
                "limit": quota.limit,
                "remaining": left,
                "reset": f"{full:%Y-%m-%dT%H:%M:%S}Z",
            }
            headers |= {f"anthropic-ratelimit-{name}-{part}": n for part, n in figures.items()}
        return headers

    def success(self, prompt):
        return {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": "ok"}],
            "usage": {"input_tokens": prompt, "output_tokens": 1},
        }

    def refusal(self, unit, wait):
        error = {"type": "rate_limit_error", "message": f"This would exceed your limit of {unit}."}
        return 429, {"type": "error", "error": error}, {"retry-after": math.ceil(wait)}

    def too_large(self, tokens):
        error = {"type": "invalid_request_error", "message": f"prompt is too long: {tokens} tokens"}
        return 400, {"type": "error", "error": error}, {}


class GitHub(Vendor):
    kind, period, has_tokens = Window, 3600, False

    def headers(self, now):
        quota = self.quotas["requests"]
        figures = {"limit": quota.limit, "remaining": quota.left, "used": quota.limit - quota.left}
        figures |= {"reset": int(quota.ends), "resource": "core"}
        return {f"x-ratelimit-{part}": value for part, value in figures.items()}

    def refusal(self, unit, wait):
        return 403, {"message": "API rate limit exceeded for user ID 1."}, {}


class HuggingFace(Vendor):
    kind, period, has_tokens = Window, 300, False

    def headers(self, now):
        quota = self.quotas["requests"]
        return {
            "ratelimit": f'"api";r={quota.left};t={math.ceil(quota.reset())}',
            "ratelimit-policy": f'"fixed window";"api";q={quota.limit};w={quota.period}',
        }

    def refusal(self, unit, wait):
        return 429, {"error": "Too Many Requests"}, {}


def prompts(seed, count):
    """Sizes in tokens, of about 600 on average."""
    rng = random.Random(seed)
    return [int(rng.lognormvariate(math.log(500), 0.6)) + 1 for _ in range(count)]


async def send_all(handle, sizes, way="map"):
    """Send a prompt of each size as one client, and return the positions of those that failed."""

    async def job(size):
        body = {"messages": [{"role": "user", "content": "word" * size}], "max_tokens": 100}
        request = httpx.Request("POST", "https://api.invalid/", json=body)
        response = await transport.handle_async_request(request)
        response.request = request
        await response.aread()
        check_response(response)

    transport = httpx.MockTransport(handle)
    options = {"concurrency": Adaptive(), "retry": Retry()}
    if way != "map":
        limiter = Limiter(Adaptive()) if way == "transport" else Limiter(200, per_key=Adaptive())
        transport, options = AsyncTransport(limiter, transport, Retry()), {"concurrency": 300}
    outcomes = await map_settled(job, sizes, **options)
    return [n for n, each in enumerate(outcomes) if hasattr(each, "error")]


def play(vendor, batches, way="map"):
    """Each batch is a client's. Return the seconds that each took, and how many items failed."""

    async def client(sizes):
        failed.extend(await send_all(vendor.handle, sizes, way))
        seconds.append(anyio.current_time() - began[0])

    async def main():
        began.append(anyio.current_time())
        async with anyio.create_task_group() as tasks:
            for sizes in batches:
                tasks.start_soon(client, sizes)

    began, seconds, failed = [], [], []
    run("asyncio", main)
    return seconds, len(failed)
