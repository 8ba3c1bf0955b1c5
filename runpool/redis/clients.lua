-- Clients: what each is told, and whether it is there to hear it.
--
-- A grant can never be taken back before the lease ends, since its job may have started. So one
-- that goes to a dead or frozen process wastes a slot for that long. A dead process is easy: nobody
-- listens on its channel. A frozen one still seems to, so a client that has not called since its
-- last grants is sent only so many. Then it is asked to call, and if it does not, it is `silent`
-- and its tickets stand aside until it does.

local MOST_UNHEARD = 0.5 -- the part of any limit that may be sent to a client between its calls

local news = {} -- by client: what it is to be told
local listens = { [me] = true } -- those that this call has checked

local function client_of(id)
  return put("client:" .. id, get("client:" .. id))
end

local function all_clients()
  local ids = list("lease|", -1)
  for index, member in ipairs(ids) do
    ids[index] = string.sub(member, TIME_DIGITS + 1)
  end
  return ids
end

local function news_for(id)
  news[id] = news[id] or { events = {} }
  return news[id]
end

local function tell(ticket, what, ...)
  table.insert(news_for(ticket.client).events, { what, ticket.token, ... })
end

-- Every client subscribes to a channel of its own, and to "all". One that has a local limiter to
-- stand in during an outage also subscribes to "pauses".
local function listeners(id)
  return redis.call("PUBSUB", "SHARDNUMSUB", call.channels .. id)[2]
end

local function publish(id, message)
  redis.pcall("SPUBLISH", call.channels .. id, cjson.encode(message))
end

-- How long after it was due to call a client is taken to be frozen.
local function patience(client)
  return 0.25 + 2 * client.round_trip
end

local function is_there(id)
  local client = get("client:" .. id)
  if not listens[id] and not client.silent then
    listens[id] = (client.alarm or NEVER) + patience(client) > now and listeners(id) > 0
    if not listens[id] then
      client_of(id).silent = true
    end
  end
  return not client.silent
end

-- Have a client call by `time`. Any call that it makes clears its alarm, at both ends.
local function remind(id, time)
  if time < (get("client:" .. id).alarm or NEVER) then
    client_of(id).alarm, news_for(id).wake = time, math.max(time - now, 0)
  end
end

local function can_stand_in(id, other)
  local client = id and id ~= other and get("client:" .. id)
  return client and client.pending > 0 and is_there(id)
end

-- Some client other than `other` that has a ticket waiting.
local function stand_in_for(other)
  if not can_stand_in(core.stand_in, other) then
    core.stand_in = can_stand_in(me, other) and me or nil
    for _, id in ipairs(core.stand_in and {} or all_clients()) do
      if can_stand_in(id, other) then
        core.stand_in = id
        break
      end
    end
  end
  return core.stand_in
end

-- Nobody polls. The client whose ticket is due next is told when to call, and in case it dies or
-- freezes before then, one other is told to call a little later. In case a deploy takes them both,
-- each client with a waiting ticket has left its last call with a still later time.
local function arrange_call(id, time)
  id = id and is_there(id) and id or stand_in_for(nil)
  if id then
    remind(id, time)
    local client = get("client:" .. id)
    local other = client.pending < core.pending and stand_in_for(id)
    if other then
      remind(other, math.max(client.alarm, now) + patience(client) + 0.01)
    end
  end
  if can_stand_in(me, nil) then
    remind(me, time + 1)
  end
end

