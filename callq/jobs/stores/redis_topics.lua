-- The operations on topics. sqlite_topics.py is their twin.
--
-- Under a queue's prefix, each expiring with its lease:
--   topic:TOPIC          set of the subscribers' tokens
--   subscription:TOKEN   hash: topic, received
--   mail:TOKEN           list of messages not yet acknowledged
--   early:TOPIC          list of rpc replies for a caller who is yet to subscribe

local function subscription_of(token) return prefix .. 'subscription:' .. token end
local function mail_of(token) return prefix .. 'mail:' .. token end

local function renew_subscription(token)
  local topic = call('HGET', subscription_of(token), 'topic')
  if not topic then return end
  for _, key in ipairs({subscription_of(token), mail_of(token), prefix .. 'topic:' .. topic}) do
    call('EXPIRE', key, SUBSCRIPTION_LEASE)
  end
end

function operations.renew(tokens)
  for _, token in ipairs(tokens) do
    renew_job(token)
    renew_subscription(token)
  end
end

function operations.subscribe(topic, token)
  if call('HSETNX', subscription_of(token), 'topic', topic) == 0 then return end
  call('HSET', subscription_of(token), 'received', 0)
  call('SADD', prefix .. 'topic:' .. topic, token)
  if call('EXISTS', prefix .. 'early:' .. topic) == 1 then
    call('RENAME', prefix .. 'early:' .. topic, mail_of(token))
  end
  renew_subscription(token)
end

function operations.unsubscribe(token)
  local topic = call('HGET', subscription_of(token), 'topic')
  if not topic then return end
  call('UNLINK', subscription_of(token), mail_of(token))
  call('SREM', prefix .. 'topic:' .. topic, token)
end

function operations.publish(topic, payload)
  local subscribers, reached = prefix .. 'topic:' .. topic, 0
  for _, token in ipairs(call('SMEMBERS', subscribers)) do
    local remaining = call('PTTL', subscription_of(token))
    if remaining <= 0 then
      call('SREM', subscribers, token)
    elseif call('RPUSH', mail_of(token), payload) > MAX_BACKLOG then
      operations.unsubscribe(token)
    else
      call('PEXPIRE', mail_of(token), remaining)
      reached = reached + 1
    end
  end
  -- zaku's rpc subscribes only after adding its job.
  if reached == 0 and string.sub(topic, 1, 4) == 'rpc-' then
    local early = prefix .. 'early:' .. topic
    if call('RPUSH', early, payload) == 1 then call('EXPIRE', early, SUBSCRIPTION_LEASE) end
  end
  return reached
end

function operations.receive(token, received)
  local acknowledged = tonumber(call('HGET', subscription_of(token), 'received'))
  if not acknowledged then return nil end
  if received > acknowledged then
    call('LTRIM', mail_of(token), received - acknowledged, -1)
    call('HSET', subscription_of(token), 'received', received)
  end
  -- An idle subscriber looks often, and most looks should write nothing.
  if call('TTL', subscription_of(token)) < SUBSCRIPTION_LEASE / 2 then renew_subscription(token) end
  local messages, size = {}, 0
  while size <= BATCH_BYTES and #messages < 1000 do
    local message = call('LINDEX', mail_of(token), #messages)
    if not message then break end
    table.insert(messages, binary(message))
    size = size + #message
  end
  return messages
end
