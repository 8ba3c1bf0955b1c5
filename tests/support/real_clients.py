"""A job for each real client, which sends one item to a server and raises as that client does."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import aiohttp
import aiohttp.web
import anthropic
import botocore.config
import botocore.session
import grpc
import httpx
import openai
import requests
import urllib3
from google import genai
from huggingface_hub import InferenceClient
from redis_servers import free_port

from runpool import Adaptive, Retry, check_response, in_thread, map_settled


def said(item):
    return [{"role": "user", "content": f"item {item}."}]


@asynccontextmanager
async def with_httpx(url):
    async def job(item):
        (await client.post(url, json=said(item))).raise_for_status()

    async with httpx.AsyncClient() as client:
        yield job


@asynccontextmanager
async def with_requests(url):
    yield in_thread(lambda item: requests.post(url, json=said(item)).raise_for_status())


@asynccontextmanager
async def with_aiohttp(url):
    async def job(item):
        async with session.post(url, json=said(item), raise_for_status=True) as response:
            await response.read()

    async with aiohttp.ClientSession() as session:
        yield job


@asynccontextmanager
async def with_urllib3(url):
    with urllib3.PoolManager(retries=urllib3.Retry(0), maxsize=200) as pool:
        yield in_thread(lambda item: check_response(pool.request("POST", url, json=said(item))))


@asynccontextmanager
async def with_botocore(url):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, max_pool_connections=200)
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "config": config}
    client = botocore.session.Session().create_client("sqs", "us-east-1", endpoint_url=url, **keys)
    yield in_thread(lambda item: client.send_message(QueueUrl=url, MessageBody=f"item {item}."))
    client.close()


@asynccontextmanager
async def with_openai(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield lambda item: client.chat.completions.create(model="echo", messages=said(item))


@asynccontextmanager
async def with_anthropic(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield lambda item: client.messages.create(model="echo", max_tokens=9, messages=said(item))


@asynccontextmanager
async def with_genai(url):
    with genai.Client(api_key="none", http_options={"base_url": url}) as client:
        yield in_thread(
            lambda item: client.models.count_tokens(model="m", contents=f"item {item}.")
        )


@asynccontextmanager
async def with_huggingface(url):
    def job(item):
        with InferenceClient(base_url=url, token="none") as client:
            client.chat_completion(said(item), model="echo")

    yield in_thread(job)


@asynccontextmanager
async def with_grpcio(url):
    # By default it waits ever longer before it connects again, for up to two minutes.
    options = [("grpc.max_reconnect_backoff_ms", 500), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(url.removeprefix("http://"), options) as channel:
        call = channel.unary_unary("/test.Echo/Say")
        yield lambda item: call(f"item {item}.".encode())


CLIENTS = {name[5:]: make for name, make in globals().items() if name.startswith("with_")}


class Service:
    """It takes `AT_ONCE` calls at a time, and stops listening for a while in mid-batch."""

    AT_ONCE, DOWN_FOR, BAD = 3, 1.5, 7

    def __init__(self, port, items):
        self.url, self.port, self.items = f"http://127.0.0.1:{port}", port, items
        self.asked, self.served, self.busy, self.refused = [], set(), 0, 0
        self.halfway = asyncio.Event()

    async def status_for(self, body):
        self.asked.append(item := int(body.partition(b"item ")[2].partition(b".")[0]))
        if item == self.BAD:
            return 400
        if self.busy >= self.AT_ONCE:
            self.refused += 1
            return 429
        self.busy += 1
        try:
            await asyncio.sleep(0.06)
        finally:
            self.busy -= 1
        self.served.add(item)
        if len(self.served) >= self.items // 2:
            self.halfway.set()
        return 200

    async def serve(self, listen):
        """Until it is cancelled."""
        async with listen(self):
            await self.halfway.wait()
        await asyncio.sleep(self.DOWN_FOR)
        async with listen(self):
            await asyncio.Event().wait()


@asynccontextmanager
async def over_http(service):
    async def handle(request):
        status = await service.status_for(await request.read())
        error = {"error": {"code": status, "message": "No."}}
        body = json.dumps({"id": "1", "choices": []} if status == 200 else error)
        return aiohttp.web.Response(status=status, text=body, content_type="application/json")

    runner = aiohttp.web.ServerRunner(aiohttp.web.Server(handle), shutdown_timeout=0.01)
    await runner.setup()
    await aiohttp.web.TCPSite(runner, "127.0.0.1", service.port).start()
    try:
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def over_grpc(service):
    async def say(request, context):
        codes = {400: grpc.StatusCode.INVALID_ARGUMENT, 429: grpc.StatusCode.RESOURCE_EXHAUSTED}
        if (status := await service.status_for(request)) in codes:
            await context.abort(codes[status], "No.")
        return b"ok"

    methods = {"Say": grpc.unary_unary_rpc_method_handler(say)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test.Echo", methods)])
    server.add_insecure_port(f"127.0.0.1:{service.port}")
    await server.start()
    try:
        yield
    finally:
        await server.stop(0.2)


async def main(name):
    service = Service(free_port(), items=24)
    serving = asyncio.create_task(service.serve(over_grpc if name == "grpcio" else over_http))
    await asyncio.sleep(0.1)
    async with CLIENTS[name](service.url) as job:
        outcomes = await map_settled(job, range(24), concurrency=Adaptive(), retry=Retry())
    serving.cancel()
    await asyncio.wait([serving])
    failed = [n for n, each in enumerate(outcomes) if hasattr(each, "error")]
    sent = service.asked.count(service.BAD)
    print(f"failed: {failed}, sent {sent} time(s); was refused: {service.refused > 0}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
