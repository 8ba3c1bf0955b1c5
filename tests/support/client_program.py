"""Two batches with a real client, in one process. The second begins with a client that is used.

The first run in a folder kills itself in the second batch.

python client_program.py CLIENT ADDRESS MODEL KEY
"""

import json
import os
import random
import sys

import runpool

name, address, model, key = sys.argv[1:]
calls = 0

if name == "httpx":
    import httpx

    client = httpx.Client(base_url=address, params={"model": model}, headers={"x-api-key": key})

    def ask(p):
        return client.get(p).status_code
elif name == "requests":
    import requests

    client = requests.Session()
    client.params, client.auth = {"model": model}, ("me", key)
    client.headers["Authorization"] = f"Bearer {key}"

    def ask(p):
        return client.get(f"{address}/{p}").status_code
elif name == "openai":
    import openai

    client = openai.OpenAI(base_url=address, api_key=key, default_headers={"x-api-key": key})

    def ask(p):
        return client.chat.completions.create(model=model, messages=[]).id
elif name == "genai":
    from google import genai

    client = genai.Client(api_key=key, http_options={"base_url": address})

    def ask(p):
        return client.models.count_tokens(model=model, contents=p).total_tokens
elif name == "huggingface":
    from huggingface_hub import InferenceClient

    client = InferenceClient(model=f"{address}/{model}", token=key)

    def ask(p):
        return client.chat_completion([{"role": "user", "content": p}]).id
elif name == "botocore":
    import botocore.session

    login = {"aws_access_key_id": key, "aws_secret_access_key": key, "endpoint_url": address}
    client = botocore.session.Session().create_client("s3", "us-east-1", **login)

    def ask(p):
        return client.get_object(Bucket=model, Key=p)["Body"].read()
elif name == "redis":
    import redis

    client = redis.Redis.from_url(address, username="me", password=key)

    def ask(p):
        return client.get(model + p)
elif name == "sqlalchemy":
    import sqlalchemy

    client = sqlalchemy.create_engine(address.replace("KEY", key))

    def ask(p):
        with client.connect() as connection:
            return connection.scalar(sqlalchemy.text("SELECT :m"), {"m": model})


def job(p):
    global calls
    if p == "d" and not os.path.exists("killed"):
        os.mkdir("killed")
        os._exit(9)  # with no clean-up, as if it were killed
    calls += 1
    ask(p), random.uniform(0, 1)
    return p


try:
    for items in ("ab", "cde"):
        runpool.sync.map_concurrent(job, items, concurrency=1, checkpoint=f"{items}.db")
    print(json.dumps(calls))
except ValueError as error:
    print(json.dumps(str(error)))
