"""The jobs and items of the files in `stored`. To change one makes those files another job's.

Run as a script with a release of runpool, it writes that release's file.
"""

import dataclasses
import sys
from collections import namedtuple
from functools import partial

from plain_values import VALUES

import runpool

User, Order = namedtuple("User", "id"), namedtuple("Order", "id")

ITEMS = [*VALUES, User(7), Order(7), "twice", "twice", {"in": [User(8)]}]
FAILING = (len(VALUES), len(VALUES) + 2)  # the User, and the first of the equal two
STYLE = {"tone": "plain", "stop": {".", "!"}}
ran = []


@dataclasses.dataclass
class Speaker:
    name: str = "stored"

    def say(self, words):
        return f"{self.name}{words!s:>0}" if STYLE["tone"] else None


def job(item, speaker, first, then):
    ran.append(index := runpool.current_job().index)
    if "WRITING" in ran and index in FAILING:
        raise ConnectionError(f"no answer for {index}")
    return speaker.say(""), index


JOB = partial(job, speaker=Speaker(), first=User(1), then=lambda: [STYLE, ...])

if __name__ == "__main__":
    ran.append("WRITING")
    runpool.sync.map_settled(JOB, ITEMS, concurrency=1, checkpoint=sys.argv[1])
