-- The arithmetic of rates, as in _admission/meters.py, except that a grant counts as the start.
-- Each meter is a hash of its own, which expires once it is as good as new.

local CATCH_UP = 0.02
local ROUNDING = 1 + 1e-10
local LONGEST_WALK = 128 -- log entries read at a time, so that no rate or cost slows the script

local meters = {}

local function amount_of(rate, cost)
  if not rate.unit then
    return 1
  end
  return cost and cost[rate.unit] or 0
end

local function name_of(rate, key)
  return PREFIX .. "meter:" .. rate.id .. ":" .. key
end

local function meter_of(rate, key)
  local name = name_of(rate, key)
  if not meters[name] then
    local packed = redis.call("HGET", name, "meter")
    local meter = packed and cmsgpack.unpack(packed)
      or { used = 0, head = 0, tail = 0, last = 0, next_at = 0, behind = 0, stepped = 0, drained = 0 }
    if rate.per and meter.head < meter.tail and meter.last + rate.per <= now then
      redis.call("UNLINK", name)
      meter.used, meter.head = 0, meter.tail
    elseif rate.capacity then
      if meter.capacity ~= rate.capacity then -- a bucket that has shrunk is at worst empty
        meter.capacity, meter.used = rate.capacity, math.min(meter.used, rate.capacity)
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

-- Of `old_rates`, the one whose past a new `rate` should count: the longest window of its unit,
-- or a bucket of its unit that is no longer among `rates`. Nil if `rate` is not new.
local function forebear(rate, old_rates, rates)
  local best, kept = nil, {}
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
    end
  end
  return best
end

local function copy_meter(old, rate)
  local from, to = name_of(old, ""), name_of(rate, "")
  redis.call("UNLINK", to)
  if redis.call("COPY", from, to) == 1 and old.capacity and not old.refill then
    local meter = cmsgpack.unpack(redis.call("HGET", to, "meter"))
    meter.stepped = now -- a budget that gains a refill earns it from now on
    redis.call("HSET", to, "meter", cmsgpack.pack(meter))
  end
end

-- Buckets. `used` is how far one is from full.

local function bucket_reaches(rate, meter, level)
  local missing = level - (rate.capacity * ROUNDING - meter.used)
  if missing <= 0 then
    return 0
  end
  return rate.refill and meter.stepped + math.ceil(missing / rate.refill) * rate.every or NEVER
end

local function bucket_take(meter, amount)
  if meter.used == 0 then
    meter.stepped, meter.drained = now, now
  end
  meter.used = math.max(meter.used + amount, 0)
end

-- Windows. Fields `head` to `tail` - 1 are the log, oldest first, and `used` is their sum.

local function window_opens(rate, meter, name, amount)
  local excess, leaves = meter.used + amount - rate.limit * ROUNDING, now + 1e-6
  for n = meter.head, meter.head + LONGEST_WALK do
    if n == meter.tail then
      return excess <= 0 and meter.next_at or NEVER
    end
    local time, size = cmsgpack.unpack(redis.call("HGET", name, n))
    if n == meter.head and time + rate.per <= now then
      redis.call("HDEL", name, n)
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
  return excess <= 0 and meter.next_at or leaves -- no sooner than this: look again then
end

local function window_log(meter, name, amount)
  redis.call("HSET", name, meter.tail, cmsgpack.pack(now, amount))
  meter.tail, meter.used, meter.last = meter.tail + 1, meter.used + amount, now
  return meter.tail - 1
end

-- Several rates together. `held` has, by rate, what running jobs count under from_finish.

local function opens_at(rates, key, held, cost)
  local latest = 0
  for _, rate in ipairs(rates) do
    local meter, name = meter_of(rate, key)
    local amount = amount_of(rate, cost)
    local opens
    if rate.capacity then
      opens = bucket_reaches(rate, meter, amount)
    else
      opens = window_opens(rate, meter, name, amount + (held[rate.id] or 0))
      meter.due = opens > now and opens or meter.due
    end
    latest = math.max(latest, opens)
  end
  return latest
end

-- Returns the marks that `amend` and `finish` need.
local function charge(rates, key, held, cost)
  local marks = {}
  for _, rate in ipairs(rates) do
    local meter, name = meter_of(rate, key)
    local mark = { amount = amount_of(rate, cost), time = now }
    if rate.capacity then
      bucket_take(meter, mark.amount)
    elseif rate.from_finish then
      mark.held, held[rate.id] = true, (held[rate.id] or 0) + mark.amount
    else
      mark.entry = window_log(meter, name, mark.amount)
    end
    if rate.smooth then
      local late = math.min(math.max(now - (meter.due or now), meter.behind), CATCH_UP)
      local refunded = math.max((meter.refund_until or 0) - now, 0)
      meter.next_at = math.max(meter.next_at, now - late - refunded) + mark.amount * rate.per / rate.limit
      meter.behind = math.max(now - meter.next_at, 0)
    end
    meter.due, marks[rate.id] = nil, mark
  end
  return marks
end

-- Make a running job's charges `cost`, or nothing at all if there is no `cost`.
local function amend(rates, key, held, marks, cost)
  for _, rate in ipairs(rates) do
    local mark = marks[rate.id]
    local amount = mark and (not cost and 0 or rate.unit and cost[rate.unit])
    if amount then
      local meter, name = meter_of(rate, key)
      local change = amount - mark.amount
      if rate.capacity then
        if change > 0 or meter.drained <= mark.time then
          bucket_take(meter, change)
        end
      elseif mark.held then
        held[rate.id] = (held[rate.id] or 0) + change
      elseif mark.time + rate.per > now and redis.call("HEXISTS", name, mark.entry) == 1 then
        redis.call("HSET", name, mark.entry, cmsgpack.pack(mark.time, amount))
        meter.used = meter.used + change
      elseif change > 0 then
        window_log(meter, name, change)
      end
      if rate.smooth then
        meter.next_at = meter.next_at + change * rate.per / rate.limit
        if cost then -- the pace may reach back for time that was waited out in vain
          meter.refund_until = math.max(meter.refund_until or 0, now - change * rate.per / rate.limit)
        end
      end
      mark.amount = amount
    end
  end
end

local function finish(rates, key, held, marks)
  for _, rate in ipairs(rates) do
    local mark = marks[rate.id]
    if mark and mark.held and mark.amount > 0 then
      local meter, name = meter_of(rate, key)
      window_log(meter, name, mark.amount)
    end
  end
  for id, mark in pairs(marks) do -- those of rates since removed, too
    if mark.held then
      held[id] = math.max((held[id] or 0) - mark.amount, 0)
    end
  end
end

local function write_meters()
  for name, each in pairs(meters) do
    local rate, meter = each.rate, each.state
    local idle = rate.capacity and bucket_reaches(rate, meter, rate.capacity)
      or math.max(meter.last + rate.per, meter.next_at)
    if idle <= now then
      redis.call("UNLINK", name)
    else
      redis.call("HSET", name, "meter", cmsgpack.pack(meter))
      if idle >= NEVER then
        redis.call("PERSIST", name)
      else
        redis.call("PEXPIREAT", name, millis(idle))
      end
    end
  end
end
