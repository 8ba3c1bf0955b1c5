"""runpool for code that is not async: scripts, notebooks, Flask, Django, Celery and thread pools.

The engine is the same. It runs on an asyncio loop in a thread of its own, so all of this also works
where a loop is already running.
"""

from ._limiter import Limiter
from ._maps import for_each, map_concurrent, map_settled, stream_concurrent, stream_settled
from ._redis import RedisLimiter

__all__ = [
    "Limiter",
    "RedisLimiter",
    "for_each",
    "map_concurrent",
    "map_settled",
    "stream_concurrent",
    "stream_settled",
]
