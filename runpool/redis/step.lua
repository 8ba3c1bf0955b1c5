-- One call from one client: reap the dead, renew its lease, apply its ops, grant, and tell.
--
-- A client numbers its ops and resends them until they are acknowledged, so a repeated one is
-- recognised and skipped. Whenever it is unsure, it adds `sync`: all the tickets that it has.
-- That replaces what is recorded here, and begins a new `round`; earlier news is then stale.

local closed = old_layout_is_closed()
if not closed and old_processes_are_live() then
  return cjson.encode({ old_layout = true })
end
if not open_state() then
  return "{}"
end
take_over_old_keys()

local function stop_awaiting(client)
  core.awaited, client.awaited = core.awaited - (client.awaited and 1 or 0), nil
end

local function drop_client(id)
  for _, ticket in ipairs(tickets_of(id)) do
    remove(ticket)
  end
  stop_awaiting(client_of(id))
  cancel_timer("lease|", client_of(id).timer, id)
  put("client:" .. id, false)
  core.clients = core.clients - 1
end

-- A renewal does not move the lease's timer, so one that fires may only have to be set again.
local function check_lease(id)
  local client = client_of(id)
  if client.expires <= now then
    drop_client(id)
  else
    client.timer = client.expires
    set_timer("lease|", client.timer, id)
  end
end

local function tell_everyone()
  for _, id in ipairs(all_clients()) do
    news_for(id)
  end
end

local function set_limits(text, version)
  local old_rates, holders, keys = limits.rate, {}, {}
  for _, id in ipairs(list("owned|", -1)) do
    local ticket = get("ticket:" .. id)
    if ticket.marks then
      table.insert(holders, ticket)
    end
    if ticket.key then
      keys[ticket.key] = true
    end
  end
  core.limits, limits = text, cjson.decode(text)
  core.version = version or math.max(math.floor(now * 1000), core.version + 1)
  write_meters()
  inherit(limits.rate, "", core.held, old_rates, holders)
  for _, ticket in ipairs(holders) do
    if not ticket.start_by then
      recount(limits.rate, "", core.held, ticket.marks)
    end
    save(ticket)
  end
  for key in pairs(keys) do
    update_key(key)
    reopen(key)
  end
  tell_everyone()
end

-- The ops

local function mine(token)
  return get("ticket:" .. me .. ":" .. token)
end

local function my_holder(token)
  return mine(token) and mine(token).marks and mine(token)
end

local impatient = {}
local apply = {}

function apply.key_limits(key, text)
  local state = get("key:" .. key)
  if state and state.users_by[me] and say(key, me, text) then
    reopen(key)
  end
end

function apply.ask(ticket)
  if not mine(ticket.token) then
    add(ticket)
  end
  if ticket.limits then
    apply.key_limits(ticket.key, ticket.limits)
    ticket.limits = nil -- the key's record has them
  end
  if ticket.impatient then
    table.insert(impatient, ticket.token)
  end
end

function apply.start(token)
  if my_holder(token) then
    start(mine(token), now)
  end
end

function apply.release(token)
  if mine(token) then
    remove(mine(token))
  end
end

-- Without `cost`, refund it all. `job` has its key and its cost until now, in case its lease has run
-- out: a job that holds no capped slot runs on, and what it has used must still be paid for.
function apply.correct(token, cost, job)
  if my_holder(token) then
    on_charges(amend, mine(token), cost)
  elseif job then
    amend(limits.rate, "", {}, paid(limits.rate, job.cost), cost)
    if job.key then
      local own = limits.per_key_rate == BY_FUNCTION and (decode(job.limits).rates or {}) or limits.per_key_rate
      local rates = get("key:" .. job.key) and key_state(job.key).rates or own
      amend(rates, job.key, {}, paid(rates, job.cost), cost)
      remember_rates(job.key, rates)
    end
  end
end

function apply.withdraw(token)
  apply.correct(token, nil)
  apply.release(token)
end

function apply.pause(key, seconds)
  if now + seconds > math.max(paused_until(key), now) then
    set_pause(key, now + seconds)
    publish("pauses", { pauses = { [key] = seconds } })
  end
end

function apply.look() end

function apply.resume(key)
  set_pause(key, 0)
  publish("pauses", { pauses = { [key] = 0 } })
  if get("key:" .. key) then
    reopen(key)
  end
end

-- Not in the reply, which the client might take in out of turn with the news of later pauses.
local function send_all_pauses()
  local pauses = {}
  for _, key in ipairs(list("paused|", -1)) do
    pauses[key] = math.max(paused_until(key) - now, 0)
  end
  publish(me, { pauses = pauses, complete = true })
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
  for _, ticket in ipairs(call.sync) do
    declared[ticket.token] = ticket
  end
  for _, ticket in ipairs(tickets_of(me)) do
    local wanted = declared[ticket.token]
    if not wanted then
      remove(ticket)
    elseif ticket.marks and not wanted.running then -- it never heard of this grant
      wanted.place = ticket.place
      apply.withdraw(ticket.token)
    elseif ticket.parked and not wanted.running then
      tell(ticket, "parked")
    end
  end
  for _, ticket in ipairs(call.sync) do
    apply.ask(ticket)
    if ticket.running and not mine(ticket.token).marks then
      local held = mine(ticket.token) -- its start is past, and was charged then if it could be
      hold(held)
      held.marks, held.key_marks = paid(limits.rate, held.cost), held.key and paid(key_state(held.key).rates, held.cost) or {}
      on_charges(recount, held)
    end
  end
end

-- Returns whether a process that has never been here may join.
local function admit_newcomer()
  local asked = call.first_limits
  if call.overwrite or core.clients == 0 then
    core.first_limits = asked
    if asked ~= core.limits then
      set_limits(asked)
    end
  end
  return asked == core.limits or asked == core.first_limits
end

-- Returns the caller's record, or nil if it must sync first or may not join.
local function serve()
  local client = get("client:" .. me)
  local lost = call.epoch and (call.epoch ~= core.epoch or client and client.applied < call.acknowledged)
  if lost and core.hold + call.heartbeat < now then
    core.hold = now + call.heartbeat * 1.1
  end
  if not call.sync and (lost or not client) then
    return nil
  elseif not call.epoch and not client and not admit_newcomer() then
    return nil
  elseif lost and call.version > core.version then -- it remembers later limits than we do
    set_limits(call.limits, call.version)
    core.first_limits = call.first_limits
  end
  if not client then
    client = { applied = 0, round = 0, pending = 0, used = 0, clock = -NEVER, timer = now + call.lease }
    core.clients = core.clients + 1
    set_timer("lease|", client.timer, me)
  end
  put("client:" .. me, client)
  if call.clock > client.clock then
    client.clock, client.called_at = call.clock, now
  end
  client.expires, client.round_trip, client.slack = now + call.lease, call.round_trip, call.slack
  core.leased_until = math.max(core.leased_until, client.expires)
  core.heartbeat = math.max(core.heartbeat, call.heartbeat)
  if client.silent or client.uninformed then
    bring_back(me)
  end
  client.silent, client.uninformed, client.alarm, client.doubted, client.unheard = nil, nil, nil, nil, 0
  for n = math.max(client.applied - call.sent_before, 0) + 1, #call.ops do
    local op = call.ops[n]
    apply[op[1]](op[2], op[3], op[4])
  end
  client.applied = math.max(client.applied, call.sent_before + #call.ops)
  if call.round > client.round and call.sync then
    client.round, client.version = call.round, nil
    synchronise()
    stop_awaiting(client)
    if call.follows_pauses then
      send_all_pauses()
    end
  end
  return client
end

fire_timers("lease|", check_lease)
fire_timers("forget|", forget)
local caller = serve()
if caller and call.leave then
  drop_client(me)
  must_renew = true
end
fire_timers("start|", function(id)
  start(get("ticket:" .. id), get("ticket:" .. id).start_by)
end)

-- After a flush, nothing is granted until all who listen have called, or have had time to.
if core.roll_call_until and (core.roll_call_until <= now or listeners("all") <= core.clients) then
  core.roll_call_until = nil
end
if core.version == 0 and not core.roll_call_until then -- nobody has claimed to know better
  core.version = math.floor(now * 1000)
  tell_everyone()
end

local limited, unfinished, refused = false, false, false
if not core.roll_call_until then
  limited, unfinished = dispatch()
elseif caller and not call.leave then
  remind(me, now + 0.05)
end
for _, token in ipairs(impatient) do
  local ticket = mine(token)
  if ticket and not ticket.marks then
    if unfinished or ticket.key and not has_its_limits(ticket) then
      tell(ticket, "ask again")
    elseif ticket.undecided then -- it keeps its place, while its client decides whether to shed it
      tell(ticket, "must wait")
      ticket.impatient = nil
      save(ticket)
    else
      tell(ticket, "must wait")
      remove(ticket)
      refused = true
    end
  end
end
if refused and not core.roll_call_until then
  limited = dispatch()
end

-- Telling

local reply = news_for(me)
for id, message in pairs(news) do
  local client = get("client:" .. id)
  if client then
    message.round, message.limited, message.paused = client.round, limited, paused_until("") > now
    if client.version ~= core.version then
      client_of(id).version, message.version = core.version, core.version
      message.limits, message.first_limits = core.limits, core.first_limits
    end
    if id ~= me then
      publish(id, message)
    end
  end
end

if caller then
  reply.epoch, reply.now, reply.roll_call = core.epoch, now, core.roll_call_until ~= nil
  reply.active, reply.pending, reply.used = core.active, core.pending, core.used
else
  reply.limits = core.limits
end

-- Storing

write_meters()
local keys = { STATE, ORDER, OLD_STATE, OLD_LEASES }
if must_renew or not closed or core.expiry < math.max(core.leased_until, core.hold, now) then
  core.leased_until = core.clients > 0 and core.leased_until or 0
  local leases = core.clients > 0 and core.leased_until + core.heartbeat or 0
  core.expiry = math.max(last_kept(), leases, core.hold)
  if core.expiry <= now then
    redis.call("UNLINK", unpack(keys))
    return cjson.encode(reply)
  end
  close_old_layout()
  for _, key in ipairs(keys) do
    if core.expiry >= NEVER then
      redis.call("PERSIST", key)
    else
      redis.call("PEXPIRE", key, string.format("%.0f", math.ceil((core.expiry - now) * 1000)))
    end
  end
end
write_records()
return cjson.encode(reply)
