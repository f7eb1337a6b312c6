-- Stores a node's changes to an expiring set, and returns the next changes that the node has not seen.
--
-- KEYS[1] is a sorted set of the members, scored by when they leave, in microseconds. KEYS[2] has the same
-- members, scored by the number of their last change. That is its time, made unique.
-- ARGV is the number of the last change that the node has seen, the most changes to return, the most members
-- to keep, and then pairs of a member and how long it stays from now.
--
-- The reply is whether the set was there, the number of the last change returned, and the changes: each
-- member and how much longer it stays, which is 0 if it has left.

-- A member that has left is kept for so long, so that every node hears of its removal.
local KEPT = 60 * 1000000

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local seen, page, capacity = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])

---@param number number
---@return string
local function whole(number)
  return string.format('%.0f', number)
end

---@param key string
---@return number?
local function highest_score(key)
  return tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2])
end

local latest = highest_score(KEYS[2])
-- A replica that has taken over may lack the newest changes, and have a slower clock.
if seen > (latest or 0) then seen = 0 end

if ARGV[4] then
  local number = math.max(now, latest or 0)
  for at = 4, #ARGV, 2 do
    number = number + 1
    redis.call('ZADD', KEYS[1], whole(now + ARGV[at + 1]), ARGV[at])
    redis.call('ZADD', KEYS[2], whole(number), ARGV[at])
  end
  local gone = redis.call('ZCOUNT', KEYS[1], 0, whole(now - KEPT))
  local surplus = math.min(page, math.max(gone, redis.call('ZCARD', KEYS[1]) - capacity))
  if surplus > 0 then
    local members = redis.call('ZRANGE', KEYS[1], 0, surplus - 1)
    redis.call('ZREM', KEYS[1], unpack(members))
    redis.call('ZREM', KEYS[2], unpack(members))
  end
  local expiry = whole((highest_score(KEYS[1]) + KEPT) / 1000)
  redis.call('PEXPIREAT', KEYS[1], expiry)
  redis.call('PEXPIREAT', KEYS[2], expiry)
end

local found = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. whole(seen), '+inf', 'WITHSCORES', 'LIMIT', 0, page)
local changes = {}
for at = 1, #found, 2 do
  changes[at] = found[at]
  changes[at + 1] = whole(math.max(0, (redis.call('ZSCORE', KEYS[1], found[at]) or 0) - now))
  seen = tonumber(found[at + 1])
end
return { latest and 1 or 0, whole(seen), changes }
