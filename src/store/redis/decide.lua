-- Rules on one request's charges at one instant, and applies all or none.
-- It is the twin of judge.rs and the meters, and layout.rs writes its argument.
--
-- A stored value is a row of big-endian doubles:
--   bucket: banned_until, time, level at that time, unit, step, gain
--   window: banned_until, when its newest entry was opened, then (last time, cost) pairs
-- A level is relative to its time, which keeps every number exact in a double.

local DECIDE, SETTLE, REFUND = 0, 1, 2
local TAKE, FIT, PREPAID = 0, 1, 2
local PASS, HELD, BLOCKED, EXHAUSTED, BANNED = 0, 1, 2, 3, 4
local MAX_ENTRIES, SLICES = 64, 60
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local operation, may_pass, may_hold, now, position = struct.unpack('>dddd', ARGV[1])
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000000 + time[2]
end

---@class Charge
---@field size number
---@field unit number zero for a window
---@field step number a window's period
---@field gain number
---@field ceiling number
---@field cost number
---@field mode number
---@field amount number the longest hold, or what is reserved
---@field ban_for number
---@field dry_run number
---@field banned_until number
---@field mark number a bucket's level, or when a window's newest entry was opened
---@field log number[] a window's live (last time, cost) pairs, flat
---@field changed boolean

---@param c Charge
---@param stored string
local function restore(c, stored)
  if c.unit > 0 then
    local banned_until, time, level, unit, step, gain = struct.unpack('>dddddd', stored)
    level = max(0, level - max(0, floor(now / step) - floor(time / step)) * gain)
    if unit ~= c.unit or step ~= c.step or gain ~= c.gain then
      level = min(c.ceiling, floor(level / unit) * c.unit + ceil(level % unit * c.unit / unit))
      c.changed = true
    end
    c.banned_until, c.mark = banned_until, level
  else
    c.banned_until, c.mark = struct.unpack('>dd', stored)
    for at = 17, #stored, 16 do
      local last, cost = struct.unpack('>dd', stored, at)
      if last + c.step > now then
        c.log[#c.log + 1] = last
        c.log[#c.log + 1] = cost
      end
    end
  end
end

---@param c Charge
---@param cost number
---@return number
local function wait_for(c, cost)
  if c.unit > 0 then
    local over = c.mark + cost * c.unit - c.size * c.unit
    return over > 0 and ceil(over / c.gain) * c.step - now % c.step or 0
  end
  local room = c.size - cost
  if room < 0 then return c.step end
  for at = #c.log, 2, -2 do
    room = room - c.log[at]
    if room < 0 then return c.log[at - 1] + c.step - now end
  end
  return 0
end

---@param c Charge
---@param cost number
local function take(c, cost)
  local log, length = c.log, #c.log
  if c.unit > 0 then
    c.mark = c.mark + cost * c.unit
  elseif cost > 0 then
    local last = max(now, log[length - 1] or 0)
    local recent = c.size > MAX_ENTRIES and now < c.mark + ceil(c.step / SLICES)
    if length > 0 and (recent or length >= 2 * MAX_ENTRIES) then
      log[length - 1], log[length] = last, log[length] + cost
    else
      c.mark, log[length + 1], log[length + 2] = last, last, cost
    end
  end
  c.changed = true
end

---@param c Charge
local function refund(c)
  if c.unit > 0 then c.mark = max(0, c.mark - c.cost * c.unit) end
  local log, owed = c.log, c.cost
  while owed > 0 and #log > 0 do
    local part = min(owed, log[#log])
    owed, log[#log] = owed - part, log[#log] - part
    if log[#log] == 0 then
      table.remove(log)
      table.remove(log)
    end
  end
  c.changed = true
end

---@param c Charge
---@return number standing
---@return number wait
local function judge(c)
  local wait = c.mode == PREPAID and 0 or wait_for(c, c.cost)
  if c.banned_until > now then return BANNED, max(wait, c.banned_until - now) end
  if wait == 0 then
    return c.mode == FIT and wait_for(c, c.cost + c.amount) > 0 and BLOCKED or PASS, 0
  end
  if c.mode == TAKE and wait <= c.amount then return HELD, wait end
  return EXHAUSTED, max(wait, c.ban_for)
end

---@param numbers number[]
---@return string
local function pack(numbers)
  return #numbers == 0 and '' or struct.pack('>' .. string.rep('d', #numbers), unpack(numbers))
end

---@param c Charge
---@param key string
local function save(c, key)
  local value = c.unit > 0 and struct.pack('>dddddd', c.banned_until, now, c.mark, c.unit, c.step, c.gain)
    or struct.pack('>dd', c.banned_until, c.mark) .. pack(c.log)
  local life = max(wait_for(c, c.size), c.banned_until - now)
  -- A key outlives its state by a second, because expiry runs on a coarser clock than this script.
  redis.call('SET', key, value, 'PX', string.format('%.0f', ceil(life / 1000) + 1000))
end

local charges, standings, waits, passes = {}, {}, {}, may_pass == 1
for index, key in ipairs(KEYS) do
  local c = { banned_until = 0, mark = 0, log = {}, changed = false }
  c.size, c.unit, c.step, c.gain, c.ceiling, c.cost, c.mode, c.amount, c.ban_for, c.dry_run, position =
    struct.unpack('>dddddddddd', ARGV[1], position)
  local stored = redis.call('GET', key)
  if stored then restore(c, stored) end
  local standing, wait = judge(c)
  passes = passes and (c.dry_run == 1 or standing == PASS or (standing == HELD and may_hold == 1))
  charges[index], standings[index], waits[index] = c, standing, wait
end

local reply = struct.pack('>d', now)
for index, c in ipairs(charges) do
  local standing, wait = standings[index], waits[index]
  if operation == DECIDE and standing == EXHAUSTED and c.ban_for > 0 then
    c.banned_until, c.changed = now + wait, true
  elseif operation == DECIDE and passes and c.mode == TAKE and standing <= HELD then
    take(c, c.cost)
  elseif operation == SETTLE and c.unit > 0 then
    c.mark, c.changed = max(c.mark, min(c.mark + c.cost * c.unit, c.ceiling)), true
  elseif operation == SETTLE then
    take(c, min(c.cost, c.size))
  elseif operation == REFUND then
    refund(c)
  end
  -- Only a request may restate a key in new numbers: a reader may not know the key's tier.
  if c.changed and operation <= REFUND then save(c, KEYS[index]) end
  reply = reply .. struct.pack('>ddddd', standing, wait, c.banned_until, c.mark, #c.log / 2) .. pack(c.log)
end
return reply
