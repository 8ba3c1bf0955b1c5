-- The .lua files are joined into one script, in the order that _script.py gives.
-- This one is the storage. All of a limiter lives in two keys, so that the script can declare every
-- key that it touches: a hash of records, and a sorted set that holds many sorted lists.
--
-- This is layout 2. Both keys begin with `runpool:2:{name}:`, with the name percent-encoded.
--
--   state   a hash of MessagePack maps, and `begun`, the number of the latest call
--     core                   the limiter: its limits, counts and clock
--     client:<id>            each process
--     ticket:<client>:<n>    each job that waits or runs
--     key:<key>              each key in use: see keys.lua
--     rates:<key>            which rates a key had, while they are partly spent
--     meter:<rate>:<key>     each rate that is partly spent. The key is empty for an overall rate.
--     log:<rate>:<key>:<n>   each entry of its window
--     pause:<key>            each pause
--   order   the line, each busy key's lane, each key's holders, each client's tickets, the paused
--           keys, and the timers
--
-- Each client subscribes to the sharded channels `news:<database>:<id>` and `news:<database>:all`,
-- on the connection that it calls on. One with a local `Limiter` for outages adds `...:pauses`.

local STATE, ORDER = KEYS[1], KEYS[2]
local NEVER = 1e12 -- a time that does not come
local BY_FUNCTION = "by function" -- in place of a per-key limit: see keys.lua
local MOST_STEPS = 256 -- things done of each kind in one call; the caller comes back for the rest

local call = cjson.decode(ARGV[1])
local me = call.client
local now, core, limits -- set by step.lua. `now` is on the limiter's own clock: see recovery.lua.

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
    if gone[1] then
      redis.call("HDEL", STATE, unpack(gone))
    end
    if kept[1] then
      redis.call("HSET", STATE, unpack(kept))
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
  -- Last of all, since it says that the call has been carried out in full.
  kept[#kept + 1] = "core"
  kept[#kept + 1] = cmsgpack.pack(core)
  flush()
end

-- Lists are told apart by how their members in ORDER begin.

local function enlist(name, member)
  redis.call("ZADD", ORDER, 0, name .. member)
end

local function delist(name, member)
  redis.call("ZREM", ORDER, name .. member)
end

local function list(name, most)
  local members = redis.call("ZRANGEBYLEX", ORDER, "[" .. name, "(" .. name .. "\255", "LIMIT", 0, most)
  for index, member in ipairs(members) do
    members[index] = string.sub(member, #name + 1)
  end
  return members
end

-- Timers are lists whose members begin with a time. `core.due` has, for each such list, a time
-- before which nothing in it is due, which saves most calls from looking.

local TIME_DIGITS = 19

local function timer(time, what)
  return string.format("%019.0f", math.ceil(time * 1e6)) .. what
end

local function time_of(member)
  return member and tonumber(string.sub(member, 1, TIME_DIGITS)) / 1e6 or NEVER
end

local function set_timer(name, time, what)
  enlist(name, timer(time, what))
  core.due[name] = math.min(core.due[name] or NEVER, time)
end

local function cancel_timer(name, time, what)
  if time then
    delist(name, timer(time, what))
  end
end

-- When the list's first timer is due, and what it is for.
local function first_timer(name)
  local member = (core.due[name] or NEVER) < NEVER and list(name, 1)[1] or nil
  core.due[name] = time_of(member)
  return core.due[name], member and string.sub(member, TIME_DIGITS + 1)
end

local function fire_timers(name, act)
  for _ = 1, MOST_STEPS do
    if (core.due[name] or NEVER) > now then
      return
    end
    local member = list(name, 1)[1]
    if time_of(member) > now then
      core.due[name] = time_of(member)
      return
    end
    delist(name, member)
    act(string.sub(member, TIME_DIGITS + 1))
  end
end

-- Meters and pauses outlive the processes that use them. Each is kept until it is as good as new,
-- and the two keys expire with the last of these and of the leases.

local must_renew = false -- whether the keys' expiry has to be worked out again

local function keep_until(field, record, time)
  if not record.kept or time > record.kept or (record.kept >= NEVER and time < NEVER) then
    must_renew = must_renew or record.kept == NEVER
    cancel_timer("forget|", record.kept, field)
    record.kept = math.min(time + (time - now) / 8, NEVER) -- longer, so that it seldom has to move
    set_timer("forget|", record.kept, field)
    must_renew = must_renew or record.kept > core.expiry
  end
  put(field, record)
end

local function discard(field, record)
  must_renew = must_renew or record.kept == NEVER
  cancel_timer("forget|", record.kept, field)
  put(field, false)
end

local function last_kept()
  local member = redis.call("ZREVRANGEBYLEX", ORDER, "(forget|\255", "[forget|", "LIMIT", 0, 1)[1]
  return member and time_of(string.sub(member, #"forget|" + 1)) or 0
end

-- The key "" stands for the whole limiter. The list "paused|" has each key that has a pause.

local function paused_until(key)
  local pause = get("pause:" .. key)
  return pause and pause.ends or 0
end

local function set_pause(key, time)
  local pause = get("pause:" .. key) or {}
  pause.ends = math.min(time, NEVER)
  if time > now then
    enlist("paused|", key)
    keep_until("pause:" .. key, pause, pause.ends)
  else
    delist("paused|", key)
    discard("pause:" .. key, pause)
  end
end

