-- Sets or lifts address bans, if any are given, and returns those that have changed since a time.
--
-- KEYS[1] is a sorted set of networks, scored by when their bans end. KEYS[2] is one of the networks
-- that have changed lately, scored by when. All times are in microseconds.
-- ARGV is the time that the caller knows the bans up to, then pairs of a network and how long it is banned from now.
--
-- The reply is Redis's time, the number of bans in force, whether the list is of them all, and the
-- list: each network and the end of its ban, which is 0 if it has none.

local CHANGES_KEPT = 60 * 1000000

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local since = tonumber(ARGV[1])

---@param number number
---@return string
local function whole(number)
  return string.format('%.0f', number)
end

if ARGV[2] then
  for at = 2, #ARGV, 2 do
    redis.call('ZADD', KEYS[1], whole(now + ARGV[at + 1]), ARGV[at])
    redis.call('ZADD', KEYS[2], whole(now), ARGV[at])
  end
  redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, whole(now))
  local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]
  if last then redis.call('PEXPIREAT', KEYS[1], whole(last / 1000 + 1000)) end
  redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, '(' .. whole(now - CHANGES_KEPT))
  redis.call('PEXPIREAT', KEYS[2], whole((now + CHANGES_KEPT) / 1000 + 1000))
end

local from = '(' .. whole(now)
local count = redis.call('ZCOUNT', KEYS[1], from, '+inf')
if since < now - CHANGES_KEPT or since > now then
  return { whole(now), count, 1, redis.call('ZRANGEBYSCORE', KEYS[1], from, '+inf', 'WITHSCORES') }
end
local changes = {}
for _, network in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], whole(since), '+inf')) do
  changes[#changes + 1] = network
  changes[#changes + 1] = redis.call('ZSCORE', KEYS[1], network) or '0'
end
return { whole(now), count, 0, changes }
