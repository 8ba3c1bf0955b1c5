-- One call from one client: reap the dead, renew its lease, apply its ops, grant, and tell.
--
-- A client numbers its ops and resends them until they are acknowledged, so a repeated one is
-- recognised and skipped. Whenever it is unsure, it adds `sync`: all the tickets that it has.
-- That replaces what is recorded here, and begins a new `round`; earlier news is then stale.

local call = cjson.decode(ARGV[1])
local me, sync = call.client, call.sync

core = get("core") or {
  epoch = me .. ":" .. clock[1] .. "." .. clock[2],
  version = 0, arrivals = 0, pending = 0, active = 0, used = 0, hold = 0, held = {},
  keys = 0, -- tickets that have a key
  expiry = 0,
  limits = call.limits,
}
put("core", core)
limits = cjson.decode(core.limits)

local function drop_client(client)
  for _, ticket in ipairs(tickets_of(client)) do
    remove(ticket)
  end
  put("client:" .. client, false)
  redis.call("ZREM", LEASES, client)
end

-- A new overall rate takes over the account of the likest old one, running jobs' marks and all.
local function inherit(rate, old_rates)
  local old = forebear(rate, old_rates, limits.rate)
  if not old then
    return
  end
  copy_meter(old, rate)
  core.held[rate.id] = core.held[old.id]
  for _, id in ipairs(list("owned|", -1)) do
    local ticket = get("ticket:" .. id)
    local mark = ticket.marks and ticket.marks[old.id]
    if mark then
      ticket.marks[rate.id] = cmsgpack.unpack(cmsgpack.pack(mark))
      save(ticket)
    end
  end
end

local function set_limits(text)
  local old_rates = limits.rate
  core.limits, core.version, limits = text, core.version + 1, cjson.decode(text)
  write_meters()
  meters = {}
  for _, rate in ipairs(limits.rate) do
    inherit(rate, old_rates)
    meter_of(rate, "") -- so that it expires by the new limit
  end
  for _, key in ipairs(redis.call("ZRANGEBYSCORE", TIMERS, 0, NEVER)) do
    reopen(key)
  end
  for _, client in ipairs(redis.call("ZRANGE", LEASES, 0, -1)) do
    news_for(client)
  end
end

local function mine(token)
  return get("ticket:" .. me .. ":" .. token)
end

local impatient = {}
local apply = {}

function apply.ask(ticket)
  if not mine(ticket.token) then
    add(me, ticket)
  end
  if ticket.impatient then
    table.insert(impatient, ticket.token)
  end
end

function apply.release(token)
  if mine(token) then
    remove(mine(token))
  end
end

function apply.withdraw(token)
  if mine(token) and mine(token).marks then
    correct(mine(token), nil)
  end
  apply.release(token)
end

function apply.correct(token, cost)
  if mine(token) and mine(token).marks then
    correct(mine(token), cost)
  end
end

function apply.pause(key, seconds)
  set_pause(key, math.max(paused_until(key), math.min(now + seconds, NEVER)))
end

function apply.look() end

function apply.resume()
  set_pause("", 0)
end

function apply.refill(id, amount)
  for _, rate in ipairs(limits.rate) do
    if rate.id == id then
      bucket_take(meter_of(rate, ""), -amount)
    end
  end
end

-- Compare and set, since the limits are one text that only a client can write.
function apply.limits(before, after)
  if core.limits == before then
    set_limits(after)
  end
end

local function synchronise()
  local declared = {}
  for _, ticket in ipairs(sync) do
    declared[ticket.token] = ticket
  end
  for _, ticket in ipairs(tickets_of(me)) do
    local wanted = declared[ticket.token]
    if not wanted then
      remove(ticket)
    elseif ticket.marks and not wanted.running then
      -- It never heard of this grant, which may be old: the rates must count its real start.
      wanted.place = ticket.place
      apply.withdraw(ticket.token)
    elseif ticket.parked and not wanted.running then
      tell(ticket, "parked")
    end
  end
  for _, ticket in ipairs(sync) do
    apply.ask(ticket)
    if ticket.running and not mine(ticket.token).marks then
      hold(mine(ticket.token)) -- its start is past, and was charged then if it could be
    end
  end
end

-- Returns the caller's record, or nil if it must sync first or may not join.
local function serve()
  local client = get("client:" .. me)
  local lost = call.epoch and (call.epoch ~= core.epoch or client and client.applied < call.acknowledged)
  if lost and core.hold + call.heartbeat < now then
    core.hold = now + call.heartbeat * 1.1 -- time for the others to say what they hold
  end
  if not sync and (lost or not client) then
    return nil
  end
  if not call.epoch and not client and core.limits ~= call.limits then
    if not call.overwrite and redis.call("ZCARD", LEASES) > 0 then
      return nil
    end
    set_limits(call.limits)
  end
  client = put("client:" .. me, client or { applied = 0, round = 0 })
  client.deaf = nil
  redis.call("ZADD", LEASES, now + call.lease, me)
  for n = math.max(client.applied - call.acknowledged, 0) + 1, #call.ops do
    local op = call.ops[n]
    apply[op[1]](op[2], op[3])
  end
  client.applied = math.max(client.applied, call.acknowledged + #call.ops)
  if call.round > client.round then
    client.round, client.version = call.round, nil
    synchronise()
  end
  return client
end

for _, dead in ipairs(redis.call("ZRANGEBYSCORE", LEASES, "-inf", now)) do
  drop_client(dead)
end

local caller = serve()
if caller and call.leave then
  drop_client(me)
end

local wake, waiter, limited = dispatch()
local undecided, refused = wake < now + 1e-5, false
for _, token in ipairs(impatient) do
  local ticket = mine(token)
  if ticket and not ticket.marks then
    tell(ticket, undecided and "ask again" or "refused")
    if not undecided then
      remove(ticket)
      refused = true
    end
  end
end
if refused then
  wake, waiter, limited = dispatch()
end

-- Nobody polls: the one client whose ticket is due next is told when to call. If it sleeps
-- through that, whoever calls takes over its alarms until it is heard from again.
local alarm, missed = nil, core.alarm and core.alarm.at < now - 0.25 and core.alarm.client
if missed and missed ~= me and get("client:" .. missed) then
  put("client:" .. missed, get("client:" .. missed)).deaf = true
end
if waiter and wake < NEVER then
  alarm = { at = wake, client = get("client:" .. waiter.client).deaf and me or waiter.client }
  local told = core.alarm and core.alarm.at == wake and core.alarm.client == alarm.client
  if alarm.client == me or not told then
    news_for(alarm.client).wake = math.max(wake - now, 0)
  end
end
core.alarm = alarm

local reply = news_for(me)
for id, message in pairs(news) do
  local client = get("client:" .. id)
  if client then
    message.round, message.limited = client.round, limited
    if client.version ~= core.version then
      client.version, message.version, message.limits = core.version, core.version, core.limits
      put("client:" .. id, client)
    end
    if id ~= me then
      redis.call("SPUBLISH", PREFIX .. "news:" .. id, cjson.encode(message))
    end
  end
end

if caller then
  reply.epoch = core.epoch
  reply.active, reply.pending, reply.used = core.active, core.pending, core.used
  reply.paused = paused_until("") > now
else
  reply.limits = core.limits
end

write_meters()
if (caller and not call.leave) or core.hold > now or redis.call("ZCARD", LEASES) > 0 then
  -- The four keys outlive every lease. Two would vanish when empty, so each has a placeholder.
  local renew = core.expiry < now + call.lease
  core.expiry = renew and now + call.lease + call.heartbeat or core.expiry
  write_records()
  if renew then
    redis.call("ZADD", ORDER, 0, "~")
    redis.call("ZADD", TIMERS, 2 * NEVER, "")
  end
  if renew or sync then
    for _, key in ipairs(KEYS) do
      redis.call("PEXPIREAT", key, millis(core.expiry))
    end
  end
else
  redis.call("UNLINK", unpack(KEYS))
end
return cjson.encode(reply)
