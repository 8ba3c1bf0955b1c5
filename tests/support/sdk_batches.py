"""The README's two batches, through either SDK. As a program: sdk_batches.py FILE SDK RECIPE."""

import importlib
import json
import math
import sys
from pathlib import Path

import anyio
import httpx2

import runpool
from runpool.httpx2 import AsyncTransport

RECIPES = ["adaptive", "adaptive, SDK retries", "transport", "three layers"]


async def run_batch(name, recipe, prompts, inner=None, **options):
    """ "three layers" is the recipe of 0.2.0. `inner` is a transport in place of the network."""

    async def ask(prompt):
        said = {"model": "echo", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
        if name == "openai":
            return (await client.chat.completions.create(**said)).choices[0].message.content
        return (await client.messages.create(**said)).content[0].text

    sdk, limit = importlib.import_module(name), runpool.Limiter(runpool.Adaptive())
    settings, options = {"api_key": "none"}, {"retry": runpool.Retry()} | options
    if recipe == "transport":
        inner, options["limiter"] = AsyncTransport(limit, inner), limit
    elif recipe == "three layers":
        inner, options["concurrency"] = AsyncTransport(limit, inner, runpool.Retry()), math.inf
        options["retry"] = runpool.Retry(on=(sdk.InternalServerError, sdk.APIConnectionError))
    else:
        settings["max_retries"] = 2 if "SDK" in recipe else 0
        options["concurrency"] = runpool.Adaptive()
    if inner is not None:
        settings["http_client"] = httpx2.AsyncClient(transport=inner)
    async with (sdk.AsyncOpenAI if name == "openai" else sdk.AsyncAnthropic)(**settings) as client:
        client._platform = "Linux"  # or it asks a thread, for which a virtual clock does not wait
        return await runpool.map_settled(ask, prompts, **options)


async def main(file, name, recipe):
    prompts = file.read_text("utf-8").splitlines()
    outcomes = await run_batch(name, recipe, prompts, checkpoint=file.with_suffix(".db"))
    for prompt, each in zip(prompts, outcomes, strict=True):
        answer = {"error": str(each.error)} if hasattr(each, "error") else {"answer": each.value}
        print(json.dumps({"prompt": prompt} | answer))


if __name__ == "__main__":
    anyio.run(main, Path(sys.argv[1]), *sys.argv[2:])
