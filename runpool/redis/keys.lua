-- Each key's limits.
--
-- A function of the key cannot be stored. Where the limiter's limits say BY_FUNCTION, each client
-- says what its own function gave for a key, and that stands while it has a ticket of the key.
-- Clients may disagree, as in a deploy. Then all that they say applies, to everyone's jobs.
--
-- A key's record lasts while it has tickets:
--   users, users_by   its tickets, in all and for each client
--   holders, by       those of them that have been granted
--   said              for each client, JSON with a `cap`, `rates` or both
--   cap, rates        what applies, which `update_key` works out
--   held              see meters.lua

local function key_state(key)
  local field = "key:" .. key
  return put(field, get(field) or {
    users = 0, users_by = {}, holders = 0, by = {}, said = {}, cap = NEVER, rates = {}, held = {},
  })
end

local function holders_of(key)
  return "holders|" .. key .. "|"
end

local decoded = { [""] = {} }

local function decode(text)
  text = text or ""
  decoded[text] = decoded[text] or cjson.decode(text)
  return decoded[text]
end

-- False when a limit has just become a function, until the ticket's client has heard of that.
local function has_its_limits(ticket)
  local said = decode(key_state(ticket.key).said[ticket.client])
  return (limits.per_key ~= BY_FUNCTION or said.cap) and (limits.per_key_rate ~= BY_FUNCTION or said.rates)
end

-- Rates with one id share a meter, so they are made into one that is as strict as each.
local function strictest(a, b)
  local rate = {}
  for _, each in ipairs({ a, b or a }) do
    for field, value in pairs(each) do
      rate[field] = type(value) == "number" and math.min(value, rate[field] or value) or value
    end
  end
  return rate
end

-- Nil if no client has said yet.
local function rates_said(state)
  local by_id, rates = {}, nil
  for _, text in pairs(state.said) do
    rates = rates or decode(text).rates and {}
    for _, rate in ipairs(decode(text).rates or {}) do
      by_id[rate.id] = strictest(rate, by_id[rate.id])
    end
  end
  for _, rate in pairs(by_id) do
    table.insert(rates, rate)
  end
  return rates
end

local function cap_said(state)
  local cap = NEVER
  for _, text in pairs(state.said) do
    cap = math.min(cap, decode(text).cap or NEVER)
  end
  return cap
end

-- A key's meters outlive its record, and only their rates can name them. So those are kept for as
-- long, in case the key has other rates when it is next used.
local function remember_rates(key, rates)
  local idle = 0
  for _, rate in ipairs(rates) do
    idle = math.max(idle, idle_at(rate, (meter_of(rate, key))))
  end
  if idle > now then
    local memory = get("rates:" .. key) or {}
    memory.rates = rates
    keep_until("rates:" .. key, memory, idle)
  end
end

-- Work out what applies, after a change to the limiter's limits or to what clients say.
local function update_key(key)
  local state = key_state(key)
  local before = state.rates
  state.cap = limits.per_key == BY_FUNCTION and cap_said(state) or limits.per_key or NEVER
  if limits.per_key_rate == BY_FUNCTION then
    state.rates = rates_said(state) or before
  else
    state.rates = limits.per_key_rate
  end
  if not state.rates[1] then
    return remember_rates(key, before)
  end
  local holders = state.holders > 0 and list(holders_of(key), -1) or {}
  for index, id in ipairs(holders) do
    holders[index] = put("ticket:" .. id, get("ticket:" .. id))
  end
  before = before[1] and before or (get("rates:" .. key) or {}).rates or {}
  inherit(state.rates, key, state.held, before, holders)
  for _, ticket in ipairs(holders) do
    if not ticket.start_by then
      recount(state.rates, key, state.held, ticket.key_marks)
    end
  end
end

local function anyone_says(state, text)
  for _, each in pairs(state.said) do
    if each == text then
      return true
    end
  end
  return false
end

-- Note what a client says of a key, or with nil forget it. Returns whether the key was updated,
-- which it need not be while clients that agree come and go.
local function say(key, id, text)
  local state = key_state(key)
  local before, is_new = state.said[id], text and not anyone_says(state, text)
  state.said[id] = text
  if is_new or before and not anyone_says(state, before) then
    update_key(key)
    return true
  end
  return false
end

