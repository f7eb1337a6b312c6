-- Checks one request's charges at one instant, and applies all or none.
-- It is the twin of record.rs and the meters, and layout.rs writes its arguments: the
-- numbers, and then two for each key, which are empty or absent unless the node has a change to it.
--
-- A stored value is a row of big-endian doubles: banned_until, time, mark, unit, step, gain, and
-- for a window its (last time, cost) pairs. A bucket's mark is its level at that time, which keeps
-- every number exact in a double. The numbers are stored too, so that a change of them is seen.

local DECIDE, SETTLE, REFUND, READ = 0, 1, 2, 4
local TAKE, FIT, PREPAID, TAKE_ALL = 0, 1, 2, 3
local PASS, HELD, BLOCKED, EXHAUSTED, BANNED = 0, 1, 2, 3, 4
local MAX_ENTRIES, SLICES, MAX_LEVEL = 64, 60, 2 ^ 52
-- A refund knows when its charge was made only to within a trip here. Taking an older entry is safe.
local TRIP = 1000000
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local operation, may_pass, may_hold, age, position = struct.unpack('>dddd', ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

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
  local banned_until, time, mark, unit, step, gain, pairs_from = struct.unpack('>dddddd', stored)
  local log, total = {}, 0
  for at = pairs_from, #stored, 16 do
    local last, cost = struct.unpack('>dd', stored, at)
    if last + step > now and (c.unit > 0 or last + c.step > now) then
      log[#log + 1] = last
      log[#log + 1] = cost
      total = total + cost
    end
  end
  if unit > 0 then mark = max(0, mark - max(0, floor(now / step) - floor(time / step)) * gain) end
  c.banned_until, c.changed = banned_until, unit ~= c.unit or step ~= c.step or gain ~= c.gain
  if unit == c.unit then
    c.mark, c.log = mark, log
  elseif unit == 0 then
    c.mark = min(MAX_LEVEL, total * c.unit)
  elseif c.unit > 0 then
    c.mark = min(MAX_LEVEL, floor(mark / unit) * c.unit + ceil(mark % unit * c.unit / unit))
  elseif mark > 0 then
    c.mark, c.log = now, { now, ceil(mark / unit) }
  end
end

---@param c Charge
---@return number
local function spent(c)
  local sum = c.unit > 0 and c.mark or 0
  for at = 2, #c.log, 2 do sum = sum + c.log[at] end
  return sum
end

-- Two logs as one, in order. Where there are too many entries, the two that are closest in time become one.
---@param one number[]
---@param other number[]
---@return number[]
local function join(one, other)
  local log, i, j = {}, 1, 1
  while i < #one or j < #other do
    local length = #log
    if j > #other or (i < #one and one[i] <= other[j]) then
      log[length + 1], log[length + 2], i = one[i], one[i + 1], i + 2
    else
      log[length + 1], log[length + 2], j = other[j], other[j + 1], j + 2
    end
  end
  while #log > 2 * MAX_ENTRIES do
    local best = 1
    for at = 3, #log - 3, 2 do
      if log[at + 2] - log[at] < log[best + 2] - log[best] then best = at end
    end
    log[best + 3] = log[best + 3] + log[best + 1]
    table.remove(log, best)
    table.remove(log, best)
  end
  return log
end

-- Takes in a node's copy. Its older part may be known here already, so it counts only where it is more.
---@param c Charge
---@param older_value string
---@param newer_value string
local function merge(c, older_value, newer_value)
  local older = { unit = c.unit, step = c.step, gain = c.gain }
  local newer = { unit = c.unit, step = c.step, gain = c.gain }
  restore(older, older_value)
  restore(newer, newer_value)
  if spent(older) > spent(c) then c.mark, c.log = older.mark, older.log end
  if c.unit > 0 then
    c.mark = max(c.mark, min(c.mark + newer.mark, c.ceiling))
  else
    c.mark, c.log = max(c.mark, newer.mark), join(c.log, newer.log)
  end
  c.banned_until, c.changed = max(c.banned_until, older.banned_until), true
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
  local log = c.log
  if c.unit > 0 then
    local drained = (floor(now / c.step) - floor((now - age) / c.step)) * c.gain
    if c.mark <= c.size * c.unit then c.mark = max(0, c.mark - max(0, c.cost * c.unit - drained)) end
  elseif age < c.step then
    for at = 2, #log, 2 do
      if log[at - 1] >= now - age - TRIP then
        log[at] = log[at] - c.cost
        if log[at] <= 0 then
          table.remove(log, at)
          table.remove(log, at - 1)
        end
        break
      end
    end
  end
  c.changed = true
end

---@param c Charge
---@return number status
---@return number wait
local function check(c)
  local wait = wait_for(c, c.cost)
  if c.banned_until > now then return BANNED, max(wait, c.banned_until - now) end
  if wait == 0 then
    return c.mode == FIT and wait_for(c, c.cost + c.amount) > 0 and BLOCKED or PASS, 0
  end
  if c.mode == PREPAID then return PASS, wait end
  if (c.mode == TAKE or c.mode == TAKE_ALL) and wait <= c.amount then return HELD, wait end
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
  local value = struct.pack('>dddddd', c.banned_until, now, c.mark, c.unit, c.step, c.gain) .. pack(c.log)
  local life = min(MAX_LEVEL, max(wait_for(c, c.size), c.banned_until - now))
  -- A key outlives its state by a second, because expiry runs on a coarser clock than this script.
  redis.call('SET', key, value, 'PX', string.format('%.0f', ceil(life / 1000) + 1000))
end

local charges, statuses, waits, passes = {}, {}, {}, may_pass == 1
for index, key in ipairs(KEYS) do
  local c = { banned_until = 0, mark = 0, log = {}, changed = false }
  c.size, c.unit, c.step, c.gain, c.ceiling, c.cost, c.mode, c.amount, c.ban_for, c.dry_run, position =
    struct.unpack('>dddddddddd', ARGV[1], position)
  local stored = redis.call('GET', key)
  if stored then restore(c, stored) end
  local older = ARGV[2 * index]
  if older and older ~= '' then merge(c, older, ARGV[2 * index + 1]) end
  local status, wait = check(c)
  passes = passes and (c.dry_run == 1 or status == PASS or (status == HELD and may_hold == 1))
  charges[index], statuses[index], waits[index] = c, status, wait
end

local reply = struct.pack('>d', now)
for index, c in ipairs(charges) do
  local status, wait = statuses[index], waits[index]
  if operation == DECIDE and status == EXHAUSTED and c.ban_for > 0 then
    c.banned_until, c.changed = now + wait, true
  elseif operation == DECIDE and passes and (c.mode == TAKE or c.mode == TAKE_ALL) and status <= HELD then
    take(c, c.cost)
    if c.mode == TAKE_ALL then c.mark = max(c.mark, c.size * c.unit) end
  elseif operation == SETTLE and c.unit > 0 then
    c.mark, c.changed = max(c.mark, min(c.mark + c.cost * c.unit, c.ceiling)), true
  elseif operation == SETTLE then
    take(c, min(c.cost, c.size))
  elseif operation == REFUND then
    refund(c)
  end
  -- Only a request may restate a key in new numbers: a reader may not know the key's tier.
  if c.changed and operation ~= READ then save(c, KEYS[index]) end
  reply = reply .. struct.pack('>ddddd', status, wait, c.banned_until, c.mark, #c.log / 2) .. pack(c.log)
end
return reply
