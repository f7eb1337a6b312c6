-- Sets or lifts one address ban, if given, and returns Redis's time and all bans.
-- KEYS[1] is a sorted set of networks, scored by when their bans end, in microseconds.
-- ARGV is empty, or a network and how long it is banned from now.

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

---@param number number
---@return string
local function whole(number)
  return string.format('%.0f', number)
end

-- A write, so that a Redis that is full or has become a replica fails this probe too.
redis.call('SET', '{' .. KEYS[1] .. '}:probe', '', 'PX', 1000)

if ARGV[1] then
  redis.call('ZADD', KEYS[1], whole(now + ARGV[2]), ARGV[1])
  redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, whole(now))
  local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]
  if last then redis.call('PEXPIREAT', KEYS[1], whole(last / 1000 + 1000)) end
end
return { whole(now), redis.call('ZRANGEBYSCORE', KEYS[1], whole(now), '+inf', 'WITHSCORES') }
