-- The start of the one script that runs every operation. connection.py puts the constants of
-- rules.py before it.
--
-- ARGV: '1' if Redis did not have this script, the operation's name, its fields in msgpack, when it
-- was asked for by the leases' clock, and perhaps a receipt. It returns that clock, and the reply
-- in msgpack.
--
-- Redis does not roll a script back, and at its memory limit it judges a script by the first
-- write alone. So operations that add data begin with a write that needs memory, and those that
-- help to drain a full queue begin with a removal.

local operations = {}
local request = cmsgpack.unpack(ARGV[3])

-- Redis does not say which of a script's commands an ACL has refused.
local function call(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) == 'table' and reply.err then
    error({err = reply.err .. ' [command ' .. command .. ']'})
  end
  return reply
end

local function set_meta(field, value)
  call('HDEL', 'callq:meta', field)
  call('HSET', 'callq:meta', field, value)
end

local format, skew, seen = unpack(call('HMGET', 'callq:meta', 'format', 'skew', 'seen'))
format = tonumber(format)
if format and (format < OLDEST_FORMAT or format > FORMAT) then
  return redis.error_reply('CALLQFORMAT ' .. format)
end
-- An earlier format's data is read as it is. Its programs could not read what is written from now on.
if format and format < FORMAT then set_meta('format', FORMAT) end

local time = call('TIME')
local now = time[1] + time[2] / 1e6

-- Scripts have no monotonic clock, so leases use the wall clock plus a skew that undoes every step
-- back. A step shows against the time when a lease was last set, or against the client's estimate.
local lease_clock = now + (tonumber(skew) or 0)
local client_estimate = tonumber(ARGV[4])
local at_least = math.max(tonumber(seen) or 0, (client_estimate or 0) - 0.1)
if lease_clock < at_least then
  lease_clock = at_least
  set_meta('skew', lease_clock - now)
end
local asked_at = math.min(client_estimate or lease_clock, lease_clock)

-- The length keeps the keys of a queue "a" apart from those of a queue "a:b".
local function prefix_of(queue)
  return 'callq:' .. #queue .. ':' .. queue .. ':'
end

local queue = request.queue or ''
local prefix = prefix_of(queue)

-- Notices are sent last, each to the stream of its subject.
local notices = {}
local function announce(subject, name)
  table.insert(notices, {subject, name or ''})
end

-- In a reply, a bare string is text.
local function binary(data)
  return {binary = data or ''}
end

local function milliseconds(seconds)
  return string.format('%.0f', math.ceil(seconds * 1000))
end
