"""A blocking batch with a checkpoint, for a test to kill: it sends each line of a JSONL file.

python resumable_prompts.py prompts.jsonl URL > answers.jsonl
"""

import json
import sys
from pathlib import Path

import httpx

import runpool

prompts, client = Path(sys.argv[1]), httpx.Client(base_url=sys.argv[2])


def ask(request):
    return client.get("/", params={"prompt": request["prompt"]}).raise_for_status().text


options = {"concurrency": 8, "retry": runpool.Retry(3), "checkpoint": prompts.with_suffix(".db")}
with client, prompts.open(encoding="utf-8-sig") as lines:
    requests = (json.loads(line) for line in lines if line.strip())
    with runpool.sync.stream_settled(ask, requests, progress=True, **options) as results:
        for _, request, outcome in results:
            print(json.dumps(request | {"answer": outcome.unwrap()}))
