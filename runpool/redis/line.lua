-- Tickets and their line, as in scheduler.py and order.py.
-- A ticket's place is its rank, its arrival number and its id, so places sort as text.

local ID_AT = 31 -- where a place's id begins
-- A retry that keeps its place has been first in line once, so it goes before all of its rank that
-- have not. Its number is one that its client gives it, which is lower than this.
local FIRST_ARRIVAL = 1e13

local function id_of(ticket)
  return ticket.client .. ":" .. ticket.token
end

local function save(ticket)
  put("ticket:" .. id_of(ticket), ticket)
end

local function ticket_at(place)
  return place and get("ticket:" .. string.sub(place, ID_AT))
end

local function first_in(name)
  return ticket_at(list(name, 1)[1])
end

local function lane_of(key)
  return "lane|" .. key .. "|"
end

-- Move a ticket to the list `name`, or out of any.
local function move(ticket, name)
  if ticket.list then
    delist(ticket.list, ticket.place)
  end
  if name then
    enlist(name, ticket.place)
  end
  ticket.list = name
  save(ticket)
end

-- The key may have room: its best parked ticket goes back into line.
local function reopen(key)
  local state = key_state(key)
  cancel_timer("reopen|", state.timer, key)
  state.refused, state.timer = nil, nil
  local parked = state.holders < state.cap and first_in(lane_of(key))
  if parked then
    move(parked, "line|")
  end
end

-- Apply `act`, a function of meters.lua, to a holder's overall charges and to its key's.
local function on_charges(act, ticket, ...)
  act(limits.rate, "", core.held, ticket.marks, ...)
  if ticket.key then
    local state = key_state(ticket.key)
    act(state.rates, ticket.key, state.held, ticket.key_marks, ...)
    reopen(ticket.key)
  end
  save(ticket)
end

local function hold(ticket)
  move(ticket, nil)
  local client = client_of(ticket.client)
  core.pending, core.active, core.used = core.pending - 1, core.active + 1, core.used + ticket.weight
  client.pending, client.used = client.pending - 1, client.used + ticket.weight
  ticket.marks, ticket.key_marks = {}, {}
  if ticket.key then
    local state = key_state(ticket.key)
    state.holders, state.by[ticket.client] = state.holders + 1, (state.by[ticket.client] or 0) + 1
    enlist(holders_of(ticket.key), id_of(ticket))
    reopen(ticket.key)
  end
end

-- Under a rate, a grant is good only until `start_by`, and the client lets a later one go. So if it
-- says nothing, the charge can safely be given that time, and a dead client holds back no rate.
local function grant(ticket, time)
  hold(ticket)
  ticket.marks = charge(limits.rate, "", core.held, ticket.cost, time)
  if ticket.key then
    local state = key_state(ticket.key)
    ticket.key_marks = charge(state.rates, ticket.key, state.held, ticket.cost, time)
  end
  if next(ticket.marks) or next(ticket.key_marks) then
    ticket.start_by = time + get("client:" .. ticket.client).slack
    set_timer("start|", ticket.start_by, id_of(ticket))
    tell(ticket, "granted", time - now, ticket.start_by)
  else
    tell(ticket, "granted")
  end
end

local function start(ticket, time)
  if ticket.start_by then
    cancel_timer("start|", ticket.start_by, id_of(ticket))
    ticket.start_by = nil
    on_charges(record, ticket, time)
  end
end

local function add(ticket)
  core.arrivals, core.pending = core.arrivals + 1, core.pending + 1
  local client = client_of(me)
  ticket.client, client.pending = me, client.pending + 1
  local arrival = ticket.kept_place or FIRST_ARRIVAL + core.arrivals
  ticket.place = ticket.place or ticket.rank .. string.format("%014.0f", arrival) .. id_of(ticket)
  enlist("owned|", id_of(ticket))
  if ticket.key then
    local state = key_state(ticket.key)
    state.users, state.users_by[me] = state.users + 1, (state.users_by[me] or 0) + 1
    if state.users == 1 and not ticket.limits then
      update_key(ticket.key)
    end
  end
  move(ticket, "line|")
end

local function remove(ticket)
  local client, state = client_of(ticket.client), ticket.key and key_state(ticket.key)
  if ticket.marks then
    core.active, core.used, client.used = core.active - 1, core.used - ticket.weight, client.used - ticket.weight
    if state then
      local left = state.by[ticket.client] - 1
      state.holders, state.by[ticket.client] = state.holders - 1, left > 0 and left or nil
      delist(holders_of(ticket.key), id_of(ticket))
    end
    cancel_timer("start|", ticket.start_by, id_of(ticket))
    on_charges(record, ticket, now, "finished")
  else
    core.pending, client.pending = core.pending - 1, client.pending - 1
    move(ticket, nil)
    if state then
      reopen(ticket.key)
    end
  end
  delist("owned|", id_of(ticket))
  put("ticket:" .. id_of(ticket), false)
  if state then
    local left = state.users_by[ticket.client] - 1
    state.users, state.users_by[ticket.client] = state.users - 1, left > 0 and left or nil
    if state.users == 0 then
      remember_rates(ticket.key, state.rates)
      put("key:" .. ticket.key, false)
    elseif left == 0 and say(ticket.key, ticket.client, nil) then
      reopen(ticket.key)
    end
  end
end

local function tickets_of(id)
  local tickets = list("owned|" .. id .. ":", -1)
  for index, token in ipairs(tickets) do
    tickets[index] = get("ticket:" .. id .. ":" .. token)
  end
  return tickets
end

-- Tickets that stand aside keep their places, for when their client calls again.
local function bring_back(id)
  for _, place in ipairs(list("aside|" .. id .. "|", -1)) do
    move(ticket_at(place), "line|")
  end
end

-- Deciding

local function rates_of(ticket)
  return { limits.rate, ticket.key and key_state(ticket.key).rates }
end

local function can_ever_fit(ticket)
  for _, rates in ipairs(rates_of(ticket)) do
    for _, rate in ipairs(rates) do
      local missing = rate.unit and not (ticket.cost and ticket.cost[rate.unit])
      if missing or amount_of(rate, ticket.cost) > (rate.limit or rate.capacity) then
        return false
      end
    end
  end
  return ticket.weight <= (limits.concurrency or NEVER)
end

-- The largest part that this ticket would take of what its client does not yet have of any limit.
local function share_of(ticket, client)
  local share = ticket.weight / math.max((limits.concurrency or NEVER) - client.used, 1)
  if ticket.key then
    local state = key_state(ticket.key)
    share = math.max(share, 1 / math.max(state.cap - (state.by[ticket.client] or 0), 1))
  end
  for _, rates in ipairs(rates_of(ticket)) do
    for _, rate in ipairs(rates) do
      local size = rate.limit or rate.capacity
      if rate.smooth then -- grants that pile up would start together
        size = size * math.min((0.1 + 4 * client.round_trip) / rate.per, 1)
      end
      share = math.max(share, amount_of(rate, ticket.cost) / size)
    end
  end
  return share
end

-- When the rates will allow a ticket, if that is at most `ahead` away. Else nil, and when to look.
local function rates_allow(rates, key, held, ticket, ahead)
  local opens, unsure = opens_at(rates, key, held, ticket.cost)
  if opens >= NEVER then -- a held charge is in the way, unless it is a spent budget
    return nil, (first_timer("start|"))
  elseif unsure then
    return nil, opens
  end
  return opens <= now + ahead and opens or nil, opens - ahead
end

-- When the ticket's key will allow it, or nil if the ticket is to be parked.
local function key_allows(ticket, ahead)
  local key, state = ticket.key, key_state(ticket.key)
  if state.refused and ticket.place > state.refused then
    return nil
  end
  local opens, look_at = nil, NEVER
  if state.holders < state.cap then
    opens, look_at = rates_allow(state.rates, key, state.held, ticket, ahead)
    if opens and paused_until(key) <= now then
      return opens
    end
    look_at = math.max(look_at, paused_until(key))
  end
  cancel_timer("reopen|", state.timer, key)
  state.refused, state.timer = ticket.place, look_at < NEVER and look_at or nil
  if state.timer then
    set_timer("reopen|", state.timer, key)
  end
  return nil
end

-- Decide about the first in line. If it must wait, return when to look again, and why.
local function decide(ticket)
  if ticket.key and not has_its_limits(ticket) then
    client_of(ticket.client).uninformed = true
    remind(ticket.client, now)
    move(ticket, "aside|" .. ticket.client .. "|")
    return reopen(ticket.key)
  elseif not can_ever_fit(ticket) then
    tell(ticket, "unfit")
    return remove(ticket)
  elseif not is_there(ticket.client) then
    move(ticket, "aside|" .. ticket.client .. "|")
    return ticket.key and reopen(ticket.key)
  end
  -- A rate's opening is granted in advance, with the time to wait. If the client had to come and
  -- ask at that moment, each start would lose a round trip.
  local client = get("client:" .. ticket.client)
  local ahead = ticket.impatient and 0 or math.min(1.5 * client.round_trip + 0.002, 0.5)
  local key_opens = not ticket.key and 0 or key_allows(ticket, ahead)
  if not key_opens then
    if not ticket.parked then
      ticket.parked = true
      tell(ticket, "parked")
    end
    return move(ticket, lane_of(ticket.key))
  end
  local opens, look_at = rates_allow(limits.rate, "", core.held, ticket, ahead)
  local held_back = math.max(core.hold, paused_until(""), core.awaited > 0 and NEVER or 0)
  if not opens or held_back > now then
    return math.max(opens and 0 or look_at, held_back), not opens and "rate"
  elseif core.used + ticket.weight > (limits.concurrency or NEVER) then
    return NEVER
  end
  if ticket.client ~= me then
    local share = share_of(ticket, client)
    if client.unheard + share > MOST_UNHEARD * ROUNDING then
      return now, "client"
    end
    client_of(ticket.client).unheard = client.unheard + share
    if client.unheard + share > MOST_UNHEARD then -- so that the next need not wait for it
      remind(ticket.client, now + 0.05)
    end
  end
  grant(ticket, math.max(opens, key_opens, now))
end

-- Grant in order until the first in line must wait, and see to it that someone calls when time
-- alone could change that. Returns whether a rate is the cause, and whether it has merely paused.
local function dispatch()
  if core.pending == 0 then
    return false, false
  end
  fire_timers("reopen|", reopen)
  local wake, why, ticket = now, nil, nil
  for _ = 1, MOST_STEPS do
    ticket = first_in("line|")
    local wait = not ticket and NEVER
    if ticket then
      wait, why = decide(ticket)
    end
    if wait then
      wake = wait
      break
    end
  end
  local limited, unfinished = why == "rate", why ~= "client" and wake < now + 1e-5
  local key_due, key = first_timer("reopen|")
  if key_due < wake then
    wake, ticket = key_due, first_in(lane_of(key))
    limited, unfinished = limited or #key_state(key).rates > 0, wake < now + 1e-5
  end
  if wake < NEVER then
    arrange_call(ticket and ticket.client, wake)
  end
  return limited, unfinished
end

