-- The arithmetic of rates, as in _admission/meters.py.
--
-- A rate must hold by the jobs' own clocks, and a job may start long after its grant: the link may
-- be slow, or its loop may have stalled. So a charge is `held`, and does not age, until its process
-- says that the job has started. A held charge is tallied by rate in `core.held`, or its key's.
--
-- A meter is named by its rate's id and its key, so keys need not all have the same rates.

local CATCH_UP = 0.02
local ROUNDING = 1 + 1e-10
local LONGEST_WALK = 128 -- log entries read at a time, so that no rate or cost slows the script
local FINEST = 5000 -- starts that are closer together than this part of a window share an entry

local meters = {} -- those that this call has used, by name

local function amount_of(rate, cost)
  if not rate.unit then
    return 1
  end
  return cost and cost[rate.unit] or 0
end

local function new_meter()
  return { used = 0, swept = 0, head = 0, tail = 0, last = 0, next_at = 0, behind = 0, stepped = 0, drained = 0 }
end

-- As it was left, which may be long ago.
local function stored_meter(name)
  return meters[name] and meters[name].state or get("meter:" .. name) or new_meter()
end

local function meter_of(rate, key)
  local name = rate.id .. ":" .. key
  if not meters[name] or meters[name].rate ~= rate then
    local meter = stored_meter(name)
    if rate.per and meter.last + rate.per <= now then
      meter.used, meter.head = 0, meter.tail
    elseif rate.capacity then
      if meter.capacity ~= rate.capacity then -- a bucket that has shrunk is at worst empty
        local used = meter.used + (meter.beyond or 0)
        meter.capacity, meter.used = rate.capacity, math.min(used, rate.capacity)
        -- While clients disagree about a key, its bucket shrinks and grows over and over. If
        -- that forgot what was used beyond the smaller one, each time would refill the larger.
        meter.beyond = key ~= "" and limits.per_key_rate == BY_FUNCTION and used - meter.used or nil
      end
      if rate.refill and meter.used > 0 then
        local steps = math.max(math.floor((now - meter.stepped) / rate.every), 0)
        meter.stepped = meter.stepped + steps * rate.every
        meter.used = math.max(meter.used - steps * rate.refill, 0)
      end
    end
    meters[name] = { rate = rate, state = meter }
  end
  return meters[name].state, name
end

-- Buckets. `used` is how far one is from full.

local function bucket_reaches(rate, meter, level)
  local missing = level - (rate.capacity * ROUNDING - meter.used)
  if missing <= 0 then
    return 0
  elseif not rate.refill or level > rate.capacity * ROUNDING then
    return NEVER
  end
  return meter.stepped + math.ceil(missing / rate.refill) * rate.every
end

local function bucket_take(meter, amount)
  if meter.used == 0 then
    meter.stepped, meter.drained = now, now
  end
  meter.used, meter.last = math.max(meter.used + amount, 0), now
end

-- Windows. Entries `head` to `tail` - 1 are the log, oldest first, and `used` is their sum. Each is
-- a time and an amount. Those from `swept` to `head` - 1 have left the window, and await deletion.

local function entry_field(name, n)
  return "log:" .. name .. ":" .. n
end

local function window_opens(rate, meter, name, amount)
  local excess, leaves = meter.used + amount - rate.limit * ROUNDING, now + 1e-6
  for n = meter.head, meter.head + LONGEST_WALK do
    if n == meter.tail then
      return excess <= 0 and meter.next_at or NEVER
    end
    local time, size = unpack(get(entry_field(name, n)) or { 0, 0 })
    if n == meter.head and time + rate.per <= now then
      meter.head, meter.used, excess = n + 1, meter.used - size, excess - size
    elseif excess <= 0 then
      return meter.next_at
    else
      excess, leaves = excess - size, time + rate.per
      if excess <= 0 then
        return math.max(leaves, meter.next_at)
      end
    end
  end
  if excess <= 0 then
    return meter.next_at
  end
  return leaves, "no sooner than this, but perhaps later"
end

-- Returns the entry's number. Time is only ever rounded up, in favour of the limit.
local function window_log(rate, meter, name, amount, time)
  meter.last, meter.used = math.max(meter.last, time), meter.used + amount
  local recent = meter.head < meter.tail and meter.last - (meter.opened or 0) < rate.per / FINEST
  local entry = recent and get(entry_field(name, meter.tail - 1))
  if not entry then
    meter.opened, meter.tail = meter.last, meter.tail + 1
  end
  put(entry_field(name, meter.tail - 1), { meter.last, amount + (entry and entry[2] or 0) })
  return meter.tail - 1
end

-- Returns whether it has caught up.
local function sweep(meter, name)
  local last = math.min(meter.head, meter.swept + MOST_STEPS)
  for n = meter.swept, last - 1 do
    put(entry_field(name, n), false)
  end
  meter.swept = last
  return last == meter.head
end

-- Several rates together

-- When `cost` fits, and whether that is only a time at which to look again.
local function opens_at(rates, key, held, cost)
  local latest, unsure = 0, false
  for _, rate in ipairs(rates) do
    local meter, name = meter_of(rate, key)
    local amount, opens, perhaps = amount_of(rate, cost) + (held[rate.id] or 0), nil, nil
    if rate.capacity then
      opens = bucket_reaches(rate, meter, amount)
    else
      opens, perhaps = window_opens(rate, meter, name, amount)
      meter.due = opens > now and opens or meter.due
    end
    latest, unsure = math.max(latest, opens), unsure or perhaps ~= nil
  end
  return latest, unsure
end

-- For a job that is to start at `time`. Returns its marks: by rate, what it has been charged.
local function charge(rates, key, held, cost, time)
  local marks = {}
  for _, rate in ipairs(rates) do
    local meter, amount = meter_of(rate, key), amount_of(rate, cost)
    held[rate.id] = (held[rate.id] or 0) + amount
    if rate.smooth then
      local late = math.min(math.max(time - (meter.due or time), meter.behind), CATCH_UP)
      local refunded = math.max((meter.refund_until or 0) - time, 0)
      meter.next_at = math.max(meter.next_at, time - late - refunded) + amount * rate.per / rate.limit
      meter.behind = math.max(time - meter.next_at, 0)
    end
    meter.due, marks[rate.id] = nil, { amount = amount }
  end
  return marks
end

local function let_go(held, id, amount)
  local left = (held[id] or 0) - amount
  held[id] = left > 1e-9 and left or nil
end

-- Give held charges their time: those that count from a job's start or, if it has `finished`, all.
local function record(rates, key, held, marks, time, finished)
  for _, rate in ipairs(rates) do
    local mark = marks[rate.id]
    if mark and not mark.time and (finished or not rate.from_finish) then
      local meter, name = meter_of(rate, key)
      let_go(held, rate.id, mark.amount)
      if rate.capacity then
        bucket_take(meter, mark.amount)
        mark.time = now
      else
        mark.entry, mark.time = window_log(rate, meter, name, mark.amount, time), time
      end
    end
  end
  for id, mark in pairs(finished and marks or {}) do
    if not mark.time then -- its rate has since been removed
      let_go(held, id, mark.amount)
    end
  end
end

-- Make a job's charges `cost`, or nothing at all if there is no `cost`.
local function amend(rates, key, held, marks, cost)
  for _, rate in ipairs(rates) do
    local mark = marks[rate.id]
    local amount = mark and (not cost and 0 or rate.unit and cost[rate.unit])
    if amount then
      local meter, name = meter_of(rate, key)
      local change = amount - mark.amount
      local in_log = mark.entry and mark.time + rate.per > now and mark.entry >= meter.head
      local entry = in_log and get(entry_field(name, mark.entry))
      if not mark.time then
        let_go(held, rate.id, -change)
      elseif rate.capacity then
        if change > 0 or meter.drained <= mark.time then
          bucket_take(meter, change)
        end
      elseif entry then
        put(entry_field(name, mark.entry), { entry[1], entry[2] + change })
        meter.used = meter.used + change
      elseif change > 0 then
        window_log(rate, meter, name, change, now)
      end
      if rate.smooth then
        meter.next_at = meter.next_at + change * rate.per / rate.limit
        if cost then -- the pace may reach back for time that was waited out in vain
          meter.refund_until = math.max(meter.refund_until or 0, now - change * rate.per / rate.limit)
        end
      end
      mark.amount = amount
      if not cost and not mark.time then
        marks[rate.id] = nil
      end
    end
  end
end

-- Changing rates

-- The marks of a job whose charges were made long ago.
local function paid(rates, cost)
  local marks = {}
  for _, rate in ipairs(rates) do
    marks[rate.id] = { amount = amount_of(rate, cost), time = 0 }
  end
  return marks
end

-- See to it that a job which has started is held by just the rates that count from its finish.
local function recount(rates, key, held, marks)
  record(rates, key, held, marks, now)
  for _, rate in ipairs(rates) do
    local mark = marks[rate.id]
    if mark and mark.time and rate.from_finish then
      held[rate.id], mark.time, mark.entry = (held[rate.id] or 0) + mark.amount, nil, nil
    end
  end
end

-- Of `old_rates`, the one whose past a new `rate` should count: the longest window of its unit,
-- or a bucket of its unit that is no longer among `rates`. Failing that, for a key, any of its unit
-- that is no longer there. Nil if `rate` is not new.
local function forebear(rate, key, old_rates, rates)
  local best, other_kind, kept = nil, nil, {}
  for _, each in ipairs(rates) do
    kept[each.id] = true
  end
  for _, old in ipairs(old_rates) do
    if old.id == rate.id then
      return nil
    elseif old.unit == rate.unit and old.per and rate.per then
      best = best and best.per > old.per and best or old
    elseif old.unit == rate.unit and old.capacity and rate.capacity and not kept[old.id] then
      best = old
    elseif old.unit == rate.unit and key ~= "" and not kept[old.id] then
      other_kind = old
    end
  end
  return best or other_kind
end

-- Each of the next three has `meter` count what `from` does. A key's rates may change back and
-- forth, so `meter` may have a past of its own, and then only what has happened since is added.

-- Returns the number of the first entry that was copied, and what to add to find it in the new log.
local function copy_window(meter, name, from, from_name)
  local first = from.tail
  while first > from.head and (get(entry_field(from_name, first - 1)) or { 0 })[1] > meter.last do
    first = first - 1
  end
  local shift = meter.tail - first
  for n = first, from.tail - 1 do
    meter.used = meter.used + put(entry_field(name, n + shift), get(entry_field(from_name, n)))[2]
  end
  meter.tail, meter.last = from.tail + shift, math.max(meter.last, from.last)
  if first < from.tail then
    meter.opened = from.opened
  end
  if from.next_at > meter.next_at then
    meter.next_at, meter.behind, meter.refund_until = from.next_at, from.behind, from.refund_until
  end
  return first, shift
end

local function copy_into_bucket(meter, from, from_name, old)
  local used = old.capacity and from.used or 0
  for n = from.head, from.tail - 1 do
    local time, size = unpack(get(entry_field(from_name, n)) or { 0, 0 })
    used = used + (time + old.per > now and size or 0)
  end
  if used > meter.used then
    -- A budget or a window that gains a refill earns it from now on.
    meter.stepped = old.refill and from.stepped or now
    meter.used, meter.last, meter.drained = used, from.last, from.drained
    meter.capacity, meter.beyond = nil, from.beyond
  end
end

-- A bucket does not know when it was used, so all of that counts from its latest use.
local function copy_bucket_into_window(meter, name, from, rate)
  if from.used > 0 and from.last > meter.last then
    window_log(rate, meter, name, math.min(from.used, rate.limit), from.last)
  end
end

-- Each new one of `rates` takes over the account of the likest old one, and the holders' marks.
local function inherit(rates, key, held, old_rates, holders)
  for _, rate in ipairs(rates) do
    local old, first, shift = forebear(rate, key, old_rates, rates), math.huge, 0
    local meter, name = meter_of(rate, key) -- which also keeps it for as long as the new rate needs
    if old then
      local from_name = old.id .. ":" .. key
      if key == "" then -- all that the limiter did went through the old one
        meter.used, meter.last, meter.next_at, meter.head = 0, 0, 0, meter.tail
      end
      if rate.capacity then
        copy_into_bucket(meter, stored_meter(from_name), from_name, old)
      elseif old.capacity then
        copy_bucket_into_window(meter, name, meter_of(old, key), rate)
      else
        first, shift = copy_window(meter, name, stored_meter(from_name), from_name)
      end
      meters[name].rate = nil -- to bring it up to date again
      meter_of(rate, key)
    end
    for _, ticket in ipairs(old and holders or {}) do
      local marks = key == "" and ticket.marks or ticket.key_marks
      local mark, former = marks[old.id], marks[rate.id]
      if mark then
        if former and not former.time then
          let_go(held, rate.id, former.amount)
        end
        if not mark.time then
          let_go(held, rate.id, -mark.amount)
        end
        -- Once it has left the old window, its number may be another's.
        local copied = mark.entry and mark.entry >= first and mark.time + old.per > now
        marks[rate.id] = { amount = mark.amount, time = mark.time, entry = copied and mark.entry + shift or nil }
      end
    end
  end
end

-- Storing

local function forget_meter(name, meter)
  meter.used, meter.head = 0, meter.tail
  if sweep(meter, name) then
    discard("meter:" .. name, meter)
  else
    cancel_timer("forget|", meter.kept, "meter:" .. name)
    meter.kept = nil
    keep_until("meter:" .. name, meter, now + 1e-3)
  end
end

-- When the meter is as good as new.
local function idle_at(rate, meter)
  return rate.capacity and bucket_reaches(rate, meter, rate.capacity)
    or math.max(meter.last + rate.per, meter.next_at, meter.refund_until or 0)
end

local function write_meters()
  for name, each in pairs(meters) do
    local rate, meter = each.rate, each.state
    local idle = idle_at(rate, meter)
    if idle > now then
      sweep(meter, name)
      keep_until("meter:" .. name, meter, idle)
    elseif meter.kept or meter.swept < meter.tail then
      forget_meter(name, meter)
    else
      put("meter:" .. name, false)
    end
  end
  meters = {}
end

local function forget(field)
  local kept = get(field)
  if kept and kept.tail then
    forget_meter(string.sub(field, #"meter:" + 1), kept)
  elseif kept and kept.ends then
    set_pause(string.sub(field, #"pause:" + 1), 0)
  else
    put(field, false)
  end
end

