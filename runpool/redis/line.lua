-- Tickets and their line: the twin of scheduler.py and order.py.
-- A ticket's place is its rank, its arrival number and its id, so places sort as text.

local MOST_STEPS = 256 -- tickets decided in one call; the caller comes back for the rest
local ID_AT = 31 -- where a place's id begins

local core, limits -- set by step.lua
local news = {} -- by client: what it is to be told

local function news_for(client)
  news[client] = news[client] or { events = {} }
  return news[client]
end

local function tell(ticket, what)
  table.insert(news_for(ticket.client).events, { what, ticket.token })
end

local function id_of(ticket)
  return ticket.client .. ":" .. ticket.token
end

local function save(ticket)
  put("ticket:" .. id_of(ticket), ticket)
end

local function first_in(name)
  local place = list(name, 1)[1]
  return place and get("ticket:" .. string.sub(place, ID_AT))
end

local function lane_of(key)
  return "lane|" .. key .. "|"
end

local function gate_of(key)
  return put("key:" .. key, get("key:" .. key) or { users = 0, holders = 0, held = {} })
end

-- Move a ticket to the list `name`, or out of any.
local function move(ticket, name)
  if ticket.list then
    redis.call("ZREM", ORDER, ticket.list .. ticket.place)
  end
  if name then
    redis.call("ZADD", ORDER, 0, name .. ticket.place)
  end
  ticket.list = name
  save(ticket)
end

-- The key may have room: its best parked ticket goes back into line.
local function reopen(key)
  local gate = gate_of(key)
  gate.blocker = nil
  redis.call("ZREM", TIMERS, key)
  local parked = gate.holders < (limits.per_key or NEVER) and first_in(lane_of(key))
  if parked then
    move(parked, "line|")
  end
end

local function key_admits(ticket)
  local key, gate = ticket.key, gate_of(ticket.key)
  if gate.blocker and ticket.place > gate.blocker then
    return false
  end
  local opens = NEVER
  if gate.holders < (limits.per_key or NEVER) then
    opens = math.max(opens_at(limits.per_key_rate, key, gate.held, ticket.cost), paused_until(key))
  end
  if opens <= now then
    return true
  end
  gate.blocker = ticket.place
  redis.call("ZADD", TIMERS, opens, key) -- even at NEVER, so that new limits can find it
  return false
end

local function can_ever_fit(ticket)
  for _, rates in ipairs({ limits.rate, ticket.key and limits.per_key_rate }) do
    for _, rate in ipairs(rates) do
      local missing = rate.unit and not (ticket.cost and ticket.cost[rate.unit])
      if missing or amount_of(rate, ticket.cost) > (rate.limit or rate.capacity) then
        return false
      end
    end
  end
  return ticket.weight <= (limits.concurrency or NEVER)
end

local function hold(ticket)
  move(ticket, nil)
  core.pending, core.active = core.pending - 1, core.active + 1
  core.used = core.used + ticket.weight
  ticket.marks, ticket.key_marks = {}, {}
  if ticket.key then
    local gate = gate_of(ticket.key)
    gate.holders = gate.holders + 1
    reopen(ticket.key)
  end
end

local function grant(ticket)
  tell(ticket, "granted")
  hold(ticket)
  ticket.marks = charge(limits.rate, "", core.held, ticket.cost)
  if ticket.key then
    ticket.key_marks = charge(limits.per_key_rate, ticket.key, gate_of(ticket.key).held, ticket.cost)
  end
end

local function add(client, ticket)
  core.arrivals, core.pending = core.arrivals + 1, core.pending + 1
  ticket.client = client
  ticket.place = ticket.place or ticket.rank .. string.format("%014.0f", core.arrivals) .. id_of(ticket)
  redis.call("ZADD", ORDER, 0, "owned|" .. id_of(ticket))
  if ticket.key then
    local gate = gate_of(ticket.key)
    gate.users, core.keys = gate.users + 1, core.keys + 1
  end
  move(ticket, "line|")
end

-- Without `cost`, refund it all.
local function correct(ticket, cost)
  amend(limits.rate, "", core.held, ticket.marks, cost)
  if ticket.key then
    amend(limits.per_key_rate, ticket.key, gate_of(ticket.key).held, ticket.key_marks, cost)
    reopen(ticket.key)
  end
  save(ticket)
end

local function remove(ticket)
  local gate = ticket.key and gate_of(ticket.key)
  if ticket.marks then
    core.active, core.used = core.active - 1, core.used - ticket.weight
    finish(limits.rate, "", core.held, ticket.marks)
    if gate then
      gate.holders = gate.holders - 1
      finish(limits.per_key_rate, ticket.key, gate.held, ticket.key_marks)
    end
  else
    core.pending = core.pending - 1
    move(ticket, nil)
  end
  redis.call("ZREM", ORDER, "owned|" .. id_of(ticket))
  put("ticket:" .. id_of(ticket), false)
  if gate then
    gate.users, core.keys = gate.users - 1, core.keys - 1
    reopen(ticket.key)
    if gate.users == 0 then
      put("key:" .. ticket.key, false)
    end
  end
end

local function tickets_of(client)
  local tickets = list("owned|" .. client .. ":", -1)
  for index, token in ipairs(tickets) do
    tickets[index] = get("ticket:" .. client .. ":" .. token)
  end
  return tickets
end

-- Grant in order until the first in line must wait.
-- Returns when to look again, the ticket that waits for then, and whether a rate is the cause.
local function dispatch()
  if core.pending == 0 then
    return NEVER, nil, false
  end
  if core.keys > 0 then
    for _, key in ipairs(redis.call("ZRANGEBYSCORE", TIMERS, 0, now, "LIMIT", 0, MOST_STEPS)) do
      reopen(key)
    end
  end
  local wake, ticket, limited = NEVER, nil, false
  for step = 0, MOST_STEPS do
    ticket = first_in("line|")
    if not ticket then
      break
    elseif step == MOST_STEPS then
      wake = now
    elseif not can_ever_fit(ticket) then
      tell(ticket, "unfit")
      remove(ticket)
    elseif ticket.key and not key_admits(ticket) then
      if not ticket.parked then
        ticket.parked = true
        tell(ticket, "parked")
      end
      move(ticket, lane_of(ticket.key))
    else
      local opens = opens_at(limits.rate, "", core.held, ticket.cost)
      limited = opens > now
      opens = math.max(opens, core.hold, paused_until(""))
      if opens > now then
        wake = opens
        break
      elseif core.used + ticket.weight > (limits.concurrency or NEVER) then
        break
      end
      grant(ticket)
    end
  end
  local timer = core.keys > 0 and redis.call("ZRANGE", TIMERS, 0, 0, "WITHSCORES") or {}
  if timer[1] and tonumber(timer[2]) < wake then
    return tonumber(timer[2]), first_in(lane_of(timer[1])), limited or #limits.per_key_rate > 0
  end
  return wake, ticket, limited
end
