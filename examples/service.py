"""A service that shares one upstream among tenants, and answers 503 rather than ever more slowly.

UPSTREAM=http://localhost:9000 uvicorn service:app
curl -H "X-Tenant: acme" localhost:8000/items/7
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
from fastapi import FastAPI, Header
from fastapi.responses import JSONResponse

from runpool import Breaker, Limiter, Rejected, check_response

MAX_WAIT = float(os.environ.get("MAX_WAIT", 2))  # seconds in line
TIMEOUT = float(os.environ.get("TIMEOUT", 5))  # seconds at the upstream

limit = Limiter(8, fair=True, max_pending=32, max_wait=MAX_WAIT, breaker=Breaker(give_up=0))
upstream = httpx.AsyncClient(base_url=os.environ["UPSTREAM"], timeout=None)


@asynccontextmanager
async def lifespan(app):
    async with upstream:
        yield


app = FastAPI(lifespan=lifespan)


async def fetch(number):
    return check_response(await upstream.get(f"/items/{number}")).json()


@app.get("/items/{number}")
async def item(number: int, x_tenant: Annotated[str, Header()]):
    try:
        return await limit.run(fetch, number, key=x_tenant, timeout=TIMEOUT)
    except Rejected as refusal:  # the upstream was not asked
        return JSONResponse({"error": refusal.reason}, 503, {"Retry-After": "1"})
    except TimeoutError:
        return JSONResponse({"error": "timeout"}, 504)
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 404:
            return JSONResponse({"error": "not found"}, 404)
        return JSONResponse({"error": "upstream"}, 502)
