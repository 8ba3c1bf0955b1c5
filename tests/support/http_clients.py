"""One request through each HTTP client that runpool understands, raising as that client does."""

import urllib.request

import aiohttp
import anthropic
import anyio
import botocore.config
import botocore.session
import httpx
import httpx2
import openai
import requests

from runpool import check_response

SAID = {"model": "echo", "max_tokens": 9, "messages": [{"role": "user", "content": "hello"}]}
BOTO = botocore.session.get_session()


def with_httpx(url, timeout):
    return check_response(httpx.get(url, timeout=timeout, trust_env=False))


def with_httpx2(url, timeout):
    return check_response(httpx2.get(url, timeout=timeout, trust_env=False))


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        return check_response(session.get(url, timeout=timeout))


def with_aiohttp(url, timeout):
    async def get():
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(timeout)) as response:
            await response.read()
            return check_response(response)

    return anyio.run(get)


def with_urllib(url, timeout):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=timeout) as response:
            response.read()
            return check_response(response)
    except urllib.error.HTTPError as error:
        error.close()
        raise


def with_botocore(url, timeout):
    config = botocore.config.Config(
        retries={"total_max_attempts": 1}, read_timeout=timeout, proxies={}, signature_version=None
    )
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    client = BOTO.create_client("dynamodb", "us-east-1", endpoint_url=url, config=config, **keys)
    try:
        return check_response(client.list_tables())
    finally:
        client.close()


def sdk_options(url, timeout):
    options = {"api_key": "none", "base_url": url, "max_retries": 0, "timeout": timeout}
    return options | {"http_client": httpx2.Client(trust_env=False)}


def with_openai(url, timeout, stream=False):
    with openai.OpenAI(**sdk_options(url, timeout)) as client:
        if stream:
            return list(client.chat.completions.create(**SAID, stream=True))
        return check_response(client.chat.completions.with_raw_response.create(**SAID))


def with_anthropic(url, timeout, stream=False):
    with anthropic.Anthropic(**sdk_options(url, timeout)) as client:
        if stream:
            return list(client.messages.create(**SAID, stream=True))
        return check_response(client.messages.with_raw_response.create(**SAID))


CLIENTS = {name[5:]: send for name, send in globals().items() if name.startswith("with_")}
