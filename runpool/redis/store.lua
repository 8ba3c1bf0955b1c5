-- The four .lua files are joined into one script: store, meters, line, step.
-- This one names the keys and caches records. docs/redis.md describes the layout.

local STATE, ORDER, LEASES, TIMERS = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local PREFIX = string.sub(STATE, 1, -#"state" - 1)
local NEVER = 1e12 -- a time that does not come

local clock = redis.call("TIME")
local now = clock[1] + clock[2] / 1e6

local function millis(time)
  return string.format("%.0f", math.ceil(time * 1000))
end

-- Records are fields of STATE. Each is read at most once, and written back by `write_records`.
local records, touched = {}, {}

local function get(field)
  if records[field] == nil then
    local packed = redis.call("HGET", STATE, field)
    records[field] = packed and cmsgpack.unpack(packed)
  end
  return records[field]
end

-- `false` deletes the record.
local function put(field, record)
  records[field], touched[field] = record, true
  return record
end

local function write_records()
  local kept, gone = {}, {}
  local function flush()
    if kept[1] then
      redis.call("HSET", STATE, unpack(kept))
    end
    if gone[1] then
      redis.call("HDEL", STATE, unpack(gone))
    end
    kept, gone = {}, {}
  end
  for field in pairs(touched) do
    if records[field] then
      kept[#kept + 1] = field
      kept[#kept + 1] = cmsgpack.pack(records[field])
    else
      gone[#gone + 1] = field
    end
    if #kept + #gone > 1000 then -- unpack has a limit
      flush()
    end
  end
  flush()
end

-- ORDER holds many sorted lists, told apart by how their members begin.
local function list(name, most)
  local members = redis.call("ZRANGEBYLEX", ORDER, "[" .. name, "(" .. name .. "\255", "LIMIT", 0, most)
  for index, member in ipairs(members) do
    members[index] = string.sub(member, #name + 1)
  end
  return members
end

-- Pauses outlive the processes that asked for them. The key "" stands for the whole limiter.
local pauses = {}

local function paused_until(key)
  pauses[key] = pauses[key] or tonumber(redis.call("GET", PREFIX .. "pause:" .. key)) or 0
  return pauses[key]
end

local function set_pause(key, time)
  local name = PREFIX .. "pause:" .. key
  pauses[key] = time
  if time <= now then
    redis.call("DEL", name)
  elseif time >= NEVER then
    redis.call("SET", name, NEVER)
  else
    redis.call("SET", name, time, "PXAT", millis(time))
  end
end
