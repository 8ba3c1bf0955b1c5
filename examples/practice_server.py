"""The tutorial's server, which misbehaves as real ones do: python practice_server.py"""

import sys
import time

from loopback import Server

MOST_AT_ONCE = 10
last_asked = {}


def respond(path):
    if server.busy > MOST_AT_ONCE:
        return 429, "too many requests", {}
    time.sleep(0.15)
    is_cold = time.time() - last_asked.get(path, 0) > 10
    last_asked[path] = time.time()
    if path == "/57" and is_cold:
        return 500, "try again", {}
    return (404, "no such page", {}) if path == "/73" else (200, f"page {path[1:]}", {})


with Server(respond, int(sys.argv[1]) if sys.argv[1:] else 8000) as server:
    print(server.url, flush=True)
    server.serve_forever()
