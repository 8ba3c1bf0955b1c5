"""Prompts through the OpenAI SDK, with no limit named. Kill it at any time, and run it again.

On SIGTERM it first finishes the calls that are in flight.

OPENAI_API_KEY=... MODEL=... python prompts.py prompts.txt > answers.jsonl
"""

import json
import os
import signal
import sys
from pathlib import Path

import anyio
import openai

import runpool
from runpool.httpx2 import AsyncTransport


async def main(file):
    limit = runpool.Limiter(runpool.Adaptive())  # sees every request, and its quota headers
    http = openai.DefaultAsyncHttpxClient(transport=AsyncTransport(limit))
    async with openai.AsyncOpenAI(http_client=http) as client:

        async def ask(prompt):
            said = [{"role": "user", "content": prompt}]
            reply = await client.chat.completions.create(model=os.environ["MODEL"], messages=said)
            return reply.choices[0].message.content

        async with runpool.stream_settled(
            ask,
            file.read_text("utf-8").splitlines(),
            limiter=limit,
            buffer=1000,
            retry=runpool.Retry(),
            stop=stop,
            checkpoint=file.with_suffix(".db"),
        ) as results:
            async for each in results:
                answer = {"error": str(each.error)} if each.error else {"answer": each.value}
                print(json.dumps({"prompt": each.item} | answer))


stop = runpool.Stop()
signal.signal(signal.SIGTERM, lambda *_: stop.request(grace=25))
try:
    anyio.run(main, Path(sys.argv[1]))
except runpool.Aborted:
    sys.exit("stopped: run it again to carry on")
