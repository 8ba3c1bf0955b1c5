"""A Flask app whose threads, in all its processes, make at most three upstream requests at once.

REDIS_URL=redis://localhost UPSTREAM=https://example.com \
    gunicorn --preload --workers 2 --threads 8 flask_app:app
"""

import atexit
import os
from contextlib import ExitStack

import flask
import httpx

from runpool import sync

app = flask.Flask(__name__)

# Connected once, at import. Each worker that gunicorn forks then gets a connection of its own.
at_exit = ExitStack()
atexit.register(at_exit.close)
limit = at_exit.enter_context(
    sync.RedisLimiter.connect(os.environ["REDIS_URL"], name="upstream", concurrency=3)
)
client = at_exit.enter_context(httpx.Client(base_url=os.environ["UPSTREAM"]))


@app.get("/<page>")
def show(page):
    with limit:
        response = client.get(f"/{page}")
    return {"text": response.text, "worker": os.getpid()}
