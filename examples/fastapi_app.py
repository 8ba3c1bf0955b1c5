"""A server that answers 503 at once when it is overloaded, rather than ever more slowly.

uvicorn fastapi_app:app
"""

import anyio
from fastapi import FastAPI
from fastapi.responses import JSONResponse

import runpool

app = FastAPI()
limit = runpool.Limiter(4, max_pending=20, max_wait=0.5)


@app.exception_handler(runpool.Rejected)
async def overloaded(request, error):
    return JSONResponse({"reason": error.reason}, 503, {"Retry-After": "1"})


@app.get("/work")
@limit
async def work(seconds: float = 0.1):
    await anyio.sleep(seconds)
    return {"running": limit.active_count}
