-- The operations on jobs and results. sqlite_jobs.py is their twin, and describes the replies.
--
-- Under a queue's prefix:
--   jobs, payloads   hashes by id: the job's record in msgpack, and its payload
--   tokens           hash from a held job's token to its id
--   waiting, delayed, held, dead
--                    sorted sets of places, scored by -priority, due time, lease's end, -time of death
--   counters         hash: seq, done
--   result:ID        a result, until it expires

local JOBS, PAYLOADS, TOKENS = prefix .. 'jobs', prefix .. 'payloads', prefix .. 'tokens'
local COUNTERS, NEVER = prefix .. 'counters', 1e18

-- Equal scores sort by member, so a place begins with the job's number.
local function place_of(job)
  return string.format('%016.0f', job.seq) .. job.id
end

local function load(id)
  local record = call('HGET', JOBS, id)
  return record and cmsgpack.unpack(record)
end

local function load_place(place)
  return load(string.sub(place, 17))
end

local function load_held(id, token)
  local job = load(id)
  return job and job.token == token and job
end

local function load_by_token(token)
  local id = call('HGET', TOKENS, token)
  return id and load(id)
end

local function first_due(state, by)
  return call('ZRANGEBYSCORE', prefix .. state, '-inf', by, 'LIMIT', 0, BATCH_ITEMS)
end

local function enter(job, state, turn)
  job.state = state
  call('ZADD', prefix .. state, turn or -job.priority, place_of(job))
  call('HSET', JOBS, job.id, cmsgpack.pack(job))
end

local function leave(job)
  call('ZREM', prefix .. job.state, place_of(job))
  if job.token then call('HDEL', TOKENS, job.token) end
  job.token = nil
end

local function remove(job)
  leave(job)
  call('HDEL', JOBS, job.id)
  call('HDEL', PAYLOADS, job.id)
  -- An earlier job with this key may have left a result, which is not this job's.
  call('DEL', prefix .. 'result:' .. job.id)
end

local function hold_until(job, time)
  call('ZREM', prefix .. 'held', place_of(job))
  call('ZADD', prefix .. 'held', time, place_of(job))
end

local function fail(job, reason, back_off)
  leave(job)
  table.insert(job.errors, reason)
  if #job.errors > ERRORS_KEPT then table.remove(job.errors, 1) end
  if job.attempts >= job.allowed then
    enter(job, 'dead', -now)
  elseif job.attempts > 1 and back_off then
    enter(job, 'delayed', now + math.min(FIRST_BACKOFF * 2 ^ (job.attempts - 2), LONGEST_BACKOFF))
  else
    enter(job, 'waiting')
  end
end

function operations.grant_leases()
  call('HDEL', 'callq:meta', 'granted')
  call('HSET', 'callq:meta', 'granted', now)
end

-- Nobody could renew a lease while Redis was down. A new run id shows that it was.
local function notice_restart()
  local run = string.match(call('INFO', 'server'), 'run_id:(%x+)')
  if call('HGET', 'callq:meta', 'run') ~= run then
    operations.grant_leases()
    call('HSET', 'callq:meta', 'run', run)
  end
end

-- Apply the passing of time: no process is there to do it in the background.
local function catch_up()
  notice_restart()
  for _, place in ipairs(first_due('delayed', now)) do
    local job = load_place(place)
    leave(job)
    enter(job, 'waiting')
  end
  -- If this request waited for a stalled Redis, renewals may be waiting behind it.
  for _, place in ipairs(first_due('held', math.min(now, sent_at))) do
    local job = load_place(place)
    local granted_until = call('HGET', 'callq:meta', 'granted') + job.lease
    if granted_until > now then hold_until(job, granted_until) else fail(job, LAPSED) end
  end
end

local function describe(job)
  return {job.id, job.state, job.priority, job.attempts, job.added, job.errors}
end

-- The oldest job is the first of some priority, so only those are read.
local function oldest_wait()
  local oldest, after = now, '-inf'
  while true do
    local first = call('ZRANGEBYSCORE', prefix .. 'waiting', after, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if #first == 0 then return now - oldest end
    oldest, after = math.min(oldest, load_place(first[1]).added), '(' .. first[2]
  end
end

local function renew_job(token)
  local job = load_by_token(token)
  if job then hold_until(job, now + job.lease) end
end

function operations.create()
  if call('SISMEMBER', 'callq:queues', queue) == 0 then
    call('SADD', 'callq:queues', queue)
    call('HSET', 'callq:meta', 'format', FORMAT)
  end
end

function operations.queues()
  return call('SMEMBERS', 'callq:queues')
end

function operations.add(ids, payloads, priority, delay, max_attempts, awaited)
  local last = call('HINCRBY', COUNTERS, 'seq', #ids) - #ids
  operations.create()
  local duplicates = {}
  for index, id in ipairs(ids) do
    local earlier = load(id)
    if earlier and earlier.state ~= 'dead' then
      table.insert(duplicates, id)
    else
      if earlier then remove(earlier) end
      local job = {
        id = id, seq = last + index, priority = priority, added = now, attempts = 0, errors = {},
        max_attempts = max_attempts, awaited = awaited,
      }
      call('HSET', PAYLOADS, id, payloads[index])
      if delay > 0 then enter(job, 'delayed', now + delay) else enter(job, 'waiting') end
    end
  end
  return duplicates
end

function operations.take(token, lease, max_attempts)
  catch_up()
  local id = call('HGET', TOKENS, token)
  if not id then
    local place = call('ZRANGE', prefix .. 'waiting', 0, 0)[1]
    if not place then return nil end
    local job = load_place(place)
    leave(job)
    job.token, job.lease, job.taken, job.attempts = token, lease, now, job.attempts + 1
    job.allowed = max_attempts or job.max_attempts or DEFAULT_ATTEMPTS
    enter(job, 'held', lease and now + lease or NEVER)
    if lease then call('HSET', TOKENS, token, job.id) end
    id = job.id
  end
  return {id, binary(call('HGET', PAYLOADS, id))}
end

function operations.finish(id, token, result, lifetime)
  local job = load_held(id, token)
  if not job then return false end
  remove(job)
  call('HINCRBY', COUNTERS, 'done', 1)
  if (result or job.awaited) and lifetime > 0 then
    call('SET', prefix .. 'result:' .. id, result or cmsgpack.pack(nil), 'PX', milliseconds(lifetime))
  end
  return true
end

function operations.fail(id, token, reason)
  local job = load_held(id, token)
  if job then fail(job, reason, true) end
  return job ~= false
end

function operations.release(token)
  local job = load_by_token(token)
  if not job then return false end
  leave(job)
  job.attempts = job.attempts - 1
  enter(job, 'waiting')
  return true
end

function operations.unstale(age)
  local count = 0
  for _, place in ipairs(call('ZRANGEBYSCORE', prefix .. 'held', NEVER, '+inf')) do
    local job = load_place(place)
    if age == 0 or job.taken <= now - age then
      fail(job, UNSTALED)
      count = count + 1
    end
  end
  return count
end

function operations.requeue(id)
  catch_up()
  local count = 0
  for _, each in ipairs(id and {id} or call('ZRANGE', prefix .. 'dead', 0, -1)) do
    local job = (id and load or load_place)(each)
    if job and job.state == 'dead' then
      leave(job)
      job.attempts = 0
      enter(job, 'waiting')
      count = count + 1
    end
  end
  return count
end

function operations.discard(id, only_untried)
  local job = load(id)
  if not job or job.state == 'held' or (only_untried and job.attempts > 0) then return false end
  remove(job)
  return true
end

function operations.clear()
  local count = call('HLEN', JOBS)
  for _, name in ipairs({'jobs', 'payloads', 'tokens', 'waiting', 'delayed', 'held', 'dead'}) do
    call('UNLINK', prefix .. name)
  end
  return count
end

function operations.stats()
  if call('SISMEMBER', 'callq:queues', queue) == 0 then return nil end
  catch_up()
  local function size(state) return call('ZCARD', prefix .. state) end
  local done = tonumber(call('HGET', COUNTERS, 'done') or 0)
  return {size('waiting'), size('delayed'), size('held'), size('dead'), done, oldest_wait()}
end

function operations.jobs(state, limit)
  catch_up()
  local found = {}
  for index, place in ipairs(call('ZRANGE', prefix .. state, 0, limit - 1)) do
    found[index] = describe(load_place(place))
  end
  return found
end

function operations.inspect(id)
  catch_up()
  local job = load(id)
  if not job then return nil end
  local fields = describe(job)
  table.insert(fields, binary(call('HGET', PAYLOADS, id)))
  return fields
end

function operations.outcomes(ids)
  catch_up()
  local ended, size = {}, 0
  for _, id in ipairs(ids) do
    local job = load(id)
    if not job then
      local result = call('GET', prefix .. 'result:' .. id)
      table.insert(ended, result and {id, 'done', binary(result)} or {id, 'gone', ''})
      size = size + #(result or '')
    elseif job.state == 'dead' then
      table.insert(ended, {id, 'dead', job.errors[#job.errors]})
    end
    if size > BATCH_BYTES then break end
  end
  return ended
end

function operations.forget(ids)
  for _, id in ipairs(ids) do call('UNLINK', prefix .. 'result:' .. id) end
end
