-- The operations on topics. sqlite/topics.py is their twin.
--
-- A topic's messages are numbered and stored once. Each subscription has its place among them, and
-- a message is deleted when every subscription has passed it.
--
-- Under a queue's prefix, each expiring with the leases:
--   subscription:TOKEN   hash: topic, and the number of its first message
--   readers:TOPIC        sorted set of tokens, scored by the number of the first message unread
--   log:TOPIC            list of messages, which starts at the lowest of those numbers

local function subscription_of(token) return prefix .. 'subscription:' .. token end
local function readers_of(topic) return prefix .. 'readers:' .. topic end
local function log_of(topic) return prefix .. 'log:' .. topic end

local function log_start(topic)
  return tonumber(call('ZRANGE', readers_of(topic), 0, 0, 'WITHSCORES')[2])
end

local function next_number(topic)
  return (log_start(topic) or 0) + call('LLEN', log_of(topic))
end

-- Move a reader on to the message `unread`, or remove the reader if that is nil.
local function move_reader(topic, token, unread)
  local before = log_start(topic)
  if call('ZREM', readers_of(topic), token) == 0 then return end
  if unread then call('ZADD', readers_of(topic), unread, token) end
  local after = log_start(topic)
  if after then call('LTRIM', log_of(topic), after - before, -1) else call('UNLINK', log_of(topic)) end
end

local function end_subscription(topic, token)
  call('UNLINK', subscription_of(token))
  move_reader(topic, token)
end

local function renew_subscription(token)
  local topic = call('HGET', subscription_of(token), 'topic')
  if not topic then return end
  for _, key in ipairs({subscription_of(token), readers_of(topic), log_of(topic)}) do
    call('EXPIRE', key, SUBSCRIPTION_LEASE)
  end
end

function operations.renew()
  for _, token in ipairs(request.tokens) do
    renew_job(token)
    renew_subscription(token)
  end
end

function operations.subscribe()
  local topic, token = request.topic, request.token
  if call('HSETNX', subscription_of(token), 'topic', topic) == 0 then return end
  -- A log with no reader holds rpc replies that came early.
  local first = log_start(topic) and next_number(topic) or 0
  call('HSET', subscription_of(token), 'first', first)
  call('ZADD', readers_of(topic), first, token)
  renew_subscription(token)
end

function operations.unsubscribe()
  local topic = call('HGET', subscription_of(request.token), 'topic')
  if topic then end_subscription(topic, request.token) end
end

function operations.publish()
  local topic, reached = request.topic, 0
  local readers, number = call('ZRANGE', readers_of(topic), 0, -1, 'WITHSCORES'), next_number(topic)
  for index = 1, #readers, 2 do
    local token, behind = readers[index], number - readers[index + 1]
    if behind < MAX_BACKLOG and call('EXISTS', subscription_of(token)) == 1 then
      reached = reached + 1
    else
      end_subscription(topic, token)
    end
  end
  -- zaku's rpc subscribes only after adding its job.
  if reached == 0 and string.sub(topic, 1, 4) ~= 'rpc-' then return 0 end
  if call('RPUSH', log_of(topic), request.payload) == 1 then
    local lifetime = reached > 0 and call('PTTL', readers_of(topic)) or SUBSCRIPTION_LEASE * 1000
    call('PEXPIRE', log_of(topic), lifetime)
  end
  announce('messages', topic)
  return reached
end

function operations.receive()
  local token = request.token
  local topic, first = unpack(call('HMGET', subscription_of(token), 'topic', 'first'))
  local acknowledged = first and tonumber(call('ZSCORE', readers_of(topic), token))
  if not acknowledged then return nil end
  local unread = math.max(first + request.received, acknowledged)
  if unread > acknowledged then move_reader(topic, token, unread) end
  -- An idle subscriber may poll often, and most polls should write nothing.
  if unread > acknowledged or call('TTL', subscription_of(token)) < SUBSCRIPTION_LEASE / 2 then
    renew_subscription(token)
  end
  local messages, size, offset = {}, 0, unread - log_start(topic)
  while size <= BATCH_BYTES and #messages < 1000 do
    local message = call('LINDEX', log_of(topic), offset + #messages)
    if not message then break end
    table.insert(messages, binary(message))
    size = size + #message
  end
  return messages
end
