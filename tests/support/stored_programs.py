"""More jobs whose files are in `stored`. To change one makes its file another job's.

Run as a script with a release of runpool, it writes that release's file for the job that is named.
"""

import asyncio
import contextlib
import json
import os
import pathlib
import random
import sys
import typing
from functools import partial

import httpx
import pydantic

import runpool

ran, cache = [], {}
STATE = {"calls": 0, "model": "small", "log": []}
CONFIG = {"client": httpx.Client(base_url="http://localhost"), "tone": "plain"}
DATABASE = "postgresql://me:hunter@localhost/answers"
rng = random.Random(1)


class Answer(pydantic.BaseModel):
    text: str = pydantic.Field(description="What it said", max_length=9)


class Verdict(pydantic.BaseModel):
    label: typing.Literal["yes", "no"] | None
    scores: typing.Annotated[list[int | float], pydantic.Field(min_length=1)]


def judge(item):
    ran.append(item)
    with contextlib.suppress(asyncio.CancelledError):
        return json.dumps(Verdict.model_json_schema()) and os.path.normpath(pathlib.Path(item))


class Service:
    def __init__(self):
        self.style, self.fallback, self.calls = "short", None, 0

    def ask(self, item):
        ran.append(item)
        self.calls += 1
        STATE["calls"] += 1
        STATE["log"].append(item)
        if self.fallback is None:
            self.fallback = "other"
        if item not in cache:
            cache[item] = dict(STATE), dict(CONFIG), self.style, DATABASE, rng.random()
        return Answer(text=item + os.environ.get("STORED_SUFFIX", "")).text


async def shout(item):
    ran.append(item)
    return item.upper()


service = Service()
JOBS = {"typed": judge, "service": service.ask, "limited": partial(runpool.Limiter().run, shout)}

if __name__ == "__main__":
    runpool.sync.map_concurrent(JOBS[sys.argv[1]], "ab", checkpoint=sys.argv[2])
