-- The start of the one script that runs every operation. redis.py puts the constants of
-- operations.py before it. ARGV: the operation, its arguments in msgpack, when it was sent by
-- Redis's clock, and perhaps a receipt. It returns that clock, and the reply in msgpack.
--
-- Redis does not roll a script back, and at its memory limit it judges a script by the first
-- write alone. So operations that add data begin with a write that needs memory, and those that
-- help to drain a full queue begin with a removal.

local call = redis.call
local operations = {}
local arguments = cmsgpack.unpack(ARGV[2])

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local sent_at = tonumber(ARGV[3]) or now

-- The length keeps the keys of a queue "a" apart from those of a queue "a:b".
local function prefix_of(queue)
  return 'callq:' .. #queue .. ':' .. queue .. ':'
end

local queue = arguments[1] or ''
local prefix = prefix_of(queue)

-- In a reply, a bare string is text.
local function binary(data)
  return {binary = data}
end

local function milliseconds(seconds)
  return string.format('%.0f', math.ceil(seconds * 1000))
end
