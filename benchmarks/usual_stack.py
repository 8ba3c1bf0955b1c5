"""examples/prompts.py with a semaphore, aiolimiter, tenacity and a file of answers."""

import asyncio
import json
import os
import sys
from pathlib import Path

import openai
import tenacity
from aiolimiter import AsyncLimiter

PASSING = openai.RateLimitError, openai.InternalServerError, openai.APIConnectionError


async def main(file, at_once, a_second):
    slots, rate = asyncio.Semaphore(at_once), AsyncLimiter(a_second, 1)
    (journal := file.with_suffix(".jsonl")).touch()
    done = dict(map(json.loads, journal.read_text().splitlines()))

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(PASSING),
        wait=tenacity.wait_random_exponential(min=1, max=60),
        stop=tenacity.stop_after_attempt(6),
    )
    async def ask(prompt):
        async with slots, rate:
            said = [{"role": "user", "content": prompt}]
            reply = await client.chat.completions.create(model=os.environ["MODEL"], messages=said)
        done[prompt] = reply.choices[0].message.content
        print(json.dumps([prompt, done[prompt]]), file=answers, flush=True)

    missing = [prompt for prompt in file.read_text().splitlines() if prompt not in done]
    with journal.open("a") as answers:
        async with openai.AsyncOpenAI(max_retries=0) as client:  # or they would pass the limits
            await asyncio.gather(*map(ask, missing), return_exceptions=True)
    for prompt, answer in done.items():
        print(json.dumps({"prompt": prompt, "answer": answer}))


asyncio.run(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
