-- Writes a node's marker, and returns Redis's time in microseconds.
-- It is a write, so that a Redis that is full or has become a replica fails it.
-- A marker that is gone stands for lost data, so it must outlast any likely outage.

redis.call('SET', KEYS[1], ARGV[1], 'EX', 7 * 24 * 3600)
local time = redis.call('TIME')
return string.format('%.0f', time[1] * 1000000 + time[2])
