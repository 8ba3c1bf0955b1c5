-- Layout 1, which runpool 0.1.0 wrote. Its processes cannot share a limit with ours, so whichever
-- kind comes second is refused, and what they have spent is taken over.

local OLD_STATE, OLD_LEASES = KEYS[3], KEYS[4] -- any further keys are old meters and pauses
local OLD_PREFIX = string.sub(OLD_STATE, 1, -#"state" - 1)

local function old_layout_is_closed()
  return redis.call("HEXISTS", OLD_STATE, "closed") == 1
end

local function old_processes_are_live()
  return redis.call("ZCOUNT", OLD_LEASES, redis.call("TIME")[1], "(" .. NEVER) > 0
end

-- Leave what looks to 0.1.0 like a live limiter with other limits, which its error then quotes.
-- It grants nothing, and `overwrite=True` fails on a version that is no number.
local function close_old_layout()
  local notice = "a newer runpool, which this one cannot share a limit with: upgrade this process"
  local rate = { id = "closed", limit = 1, per = 1, unit = notice }
  redis.call("UNLINK", OLD_STATE, OLD_LEASES)
  redis.call("ZADD", OLD_LEASES, NEVER, "closed")
  redis.call("HSET", OLD_STATE, "closed", 1, "core", cmsgpack.pack({
    epoch = "closed", version = true, arrivals = 0, pending = 0, active = 0, used = 0, keys = 0,
    hold = NEVER, held = {}, expiry = math.min(core.expiry - core.offset, NEVER),
    limits = '{"per_key_rate": [], "rate": [' .. cjson.encode(rate) .. "]}",
  }))
end

local function take_over_meter(key, name)
  local meter = cmsgpack.unpack(redis.call("HGET", key, "meter"))
  local first, last = meter.head, meter.tail - 1
  for _, field in ipairs({ "last", "next_at", "stepped", "drained" }) do
    meter[field] = meter[field] + core.offset
  end
  meter.swept, meter.head, meter.tail, meter.due = 0, 0, 0, nil
  local per = tonumber(string.match(name, "^rate,[^,]*,([^,]*),"))
  if per then
    meter.used, meter.last = 0, 0
    for n = first, last do
      local time, amount = cmsgpack.unpack(redis.call("HGET", key, n))
      window_log({ per = per }, meter, name, amount, time + core.offset)
    end
  end
  local life = redis.call("PTTL", key)
  keep_until("meter:" .. name, meter, life < 0 and NEVER or now + life / 1000)
end

-- The caller names the old keys that its ops could depend on.
local function take_over_old_keys()
  for index = 5, #KEYS do
    local key, field = KEYS[index], string.sub(KEYS[index], #OLD_PREFIX + 1)
    if redis.call("EXISTS", key) == 1 then
      local kind, name = string.match(field, "^(%a+):(.*)$")
      if kind == "pause" then
        set_pause(name, math.max(paused_until(name), redis.call("GET", key) + core.offset))
      elseif not get(field) then
        take_over_meter(key, name)
      end
      redis.call("UNLINK", key)
    end
  end
end

