"""A server whose clock can be stepped, as far as scripts and expiring keys can tell.

libfaketime cannot do it: it clashes with the jemalloc in Debian's redis-server.
"""

import hashlib

from redis_relay import Relay

PRELUDE = b"""
local real, offset = redis, tonumber(redis.call("GET", "clock-offset") or 0)
local redis = setmetatable({}, { __index = real })
function redis.call(...)
  local words = { ... }
  if words[1] == "TIME" then
    local time = real.call("TIME")
    return { tostring(time[1] + offset), time[2] }
  end
  local at = words[1] == "PEXPIREAT" and 3 or words[1] == "SET" and words[4] == "PXAT" and 5
  if at then
    words[at] = string.format("%.0f", words[at] - offset * 1000)
  end
  return real.call(unpack(words))
end
"""
STEP = """
redis.call("INCRBY", "clock-offset", ARGV[1])
for _, key in ipairs(redis.call("KEYS", "*")) do
  local left = redis.call("PTTL", key)
  if left >= 0 then
    redis.call("PEXPIRE", key, left - ARGV[1] * 1000)
  end
end
"""


class SteppedClock(Relay):
    """Rewrites each script to add an offset, which the server keeps, to what TIME says."""

    def __init__(self, server):
        super().__init__(server)
        self._digests = {}

    def step(self, seconds):
        assert self._digests, "no script has come this way"
        assert self.server.cli("EVAL", STEP, 0, seconds) == ""

    def requests(self, client):
        with client.makefile("rb") as stream:
            while header := stream.readline():
                words = []
                for _ in range(int(header[1:])):
                    if not (size := stream.readline()):
                        return
                    words.append(stream.read(int(size[1:]) + 2)[:-2])
                if words[0] == b"EVAL":
                    self._digests[digest(words[1])] = digest(PRELUDE + words[1])
                    words[1] = PRELUDE + words[1]
                elif words[0] == b"EVALSHA":
                    words[1] = self._digests[words[1]]
                yield header + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)


def digest(script):
    return hashlib.sha1(script, usedforsecurity=False).hexdigest().encode()
