-- What a call must check before it trusts anything: the server's clock, and the stored state.

local function a_known_client_listens()
  for _, id in ipairs(all_clients()) do
    if listeners(id) > 0 then
      return true
    end
  end
end

-- The limiter's clock is the server's plus `offset`, which takes up any step of that. A step back
-- shows by itself. A step forward would end leases early, and shows against the caller's own clock,
-- which says how long ago its last call was. A call that was merely delayed looks the same, so the
-- first time it is turned away, and this returns nil. If its next round agrees, it was a step.
-- The clock then goes on from the earliest that it can be: one that ran ahead would open a rate.
local function read_clock(stored)
  local time = redis.call("TIME")
  local wall = time[1] + time[2] / 1e6
  if not stored then
    return wall, 0
  end
  local reading, client = wall + stored.offset, get("client:" .. me)
  local expected = client and call.clock > client.clock and client.called_at + call.clock - client.clock
  local earliest = math.max(stored.time, call.epoch == stored.epoch and call.earliest or 0)
  if client and call.round <= (client.doubted or -1) then
    return nil
  elseif reading < stored.time then
    reading = earliest
  elseif expected and reading > expected + patience(client) then
    if not client.doubted then
      client.doubted = call.round
      redis.call("HSET", STATE, "client:" .. me, cmsgpack.pack(client))
      return nil
    end
    reading = earliest
  elseif not client and reading > stored.time + 1.2 * stored.heartbeat and a_known_client_listens() then
    reading = stored.time + 1.2 * stored.heartbeat -- or that one would have called since
  end
  return reading, reading - wall
end

-- Begin a new epoch, with no clients and no tickets. Meters and pauses stay, if there are any.
local function start_afresh(stored)
  stored = stored or { limits = call.limits, first_limits = call.first_limits, version = call.version }
  core = {
    epoch = me .. ":" .. string.format("%.0f", now * 1e6),
    limits = stored.limits, -- as JSON, which only clients write
    first_limits = stored.first_limits, -- those that the name was created with
    version = stored.version, -- when `limits` were set, in milliseconds. 0 while any will do.
    calls = 0, clients = 0, arrivals = 0, pending = 0, active = 0, used = 0,
    held = {}, due = {}, expiry = 0, leased_until = 0, heartbeat = 0,
    hold = 0, -- nothing is granted before this, so that clients can say what they hold
    awaited = 0, -- nor while any client has yet to call after a failover
  }
  redis.call("UNLINK", ORDER)
  enlist("~", "") -- or the key would vanish whenever it is empty
  for _, field in ipairs(redis.call("HKEYS", STATE)) do
    local kind = string.match(field, "^%a+")
    if kind == "pause" then
      enlist("paused|", string.sub(field, #"pause:" + 1))
    end
    if kind == "meter" or kind == "rates" or kind == "pause" then
      set_timer("forget|", get(field).kept or now, field)
    elseif kind ~= "log" and kind ~= "begun" and kind ~= "core" then
      put(field, false)
    end
  end
  -- Subscriptions survive a flush, so they tell a newcomer that it is not the first.
  if listeners("all") > 1 then
    publish("all", { wake = 0 })
    core.roll_call_until = now + 1.1 * call.heartbeat
  end
end

-- This server was a replica. The old primary may go on granting to clients that have not moved.
local function take_over()
  core.awaited = 0
  for _, id in ipairs(all_clients()) do
    local client = client_of(id)
    client.awaited = not client.silent or nil
    core.awaited = core.awaited + (client.awaited and 1 or 0)
  end
end

-- Each call writes its number in `begun` first, on this server only, and in `core` last, on its
-- replicas too. So `begun` is ahead after a script was aborted, and behind on a promoted replica.
-- Returns false if the caller is to try again.
local function open_state()
  local packed, begun = unpack(redis.call("HMGET", STATE, "core", "begun"))
  local stored, offset = packed and cmsgpack.unpack(packed), nil
  now, offset = read_clock(stored)
  if not now then
    return false
  end
  begun = tonumber(begun) or 0
  local intact = stored and begun <= stored.calls and redis.call("EXISTS", ORDER) == 1
  local number = (stored and stored.calls or 0) + 1
  redis.set_repl(redis.REPL_NONE)
  redis.call("HSET", STATE, "begun", number)
  redis.set_repl(redis.REPL_ALL)
  if intact then
    core = stored
    if begun < stored.calls then
      take_over()
    end
  else
    start_afresh(stored)
  end
  core.calls, core.time, core.offset = number, now, offset
  limits = cjson.decode(core.limits)
  return true
end

