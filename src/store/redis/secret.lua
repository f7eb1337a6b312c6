-- Returns the secret in KEYS[1]. If there is none, ARGV[1] becomes it.

local secret = redis.call('GET', KEYS[1])
if secret then return secret end
redis.call('SET', KEYS[1], ARGV[1])
return ARGV[1]
