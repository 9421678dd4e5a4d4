-- The operations that change jobs. sqlite/jobs.py is their twin.
--
-- Under a queue's prefix:
--   jobs, payloads   hashes by id: the job's record in msgpack, and its payload
--   tokens           hash from a held job's token to its id
--   waiting, delayed, held, dead
--                    sorted sets of places, scored by -priority, due time, lease's end, -time of death
--   counters         hash: seq, done
--   result:ID        a result, until it expires
--   ending:ID        beside it or in its place, in msgpack: the job's stamp, last progress and
--                    errors, and how it was stopped

local JOBS, PAYLOADS, TOKENS = prefix .. 'jobs', prefix .. 'payloads', prefix .. 'tokens'
local COUNTERS, NEVER = prefix .. 'counters', 1e18

-- Equal scores sort by member, so a place begins with the job's number.
local function place_of(job)
  return string.format('%016.0f', job.seq) .. job.id
end

local function id_at(place)
  return string.sub(place, 17)
end

local function load(id, key)
  local record = call('HGET', key or JOBS, id)
  return record and cmsgpack.unpack(record)
end

local function save(job)
  call('HSET', JOBS, job.id, cmsgpack.pack(job))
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

-- The seconds until the first delay, or the first lease, ends.
local function time_until(state)
  local first = call('ZRANGE', prefix .. state, 0, 0, 'WITHSCORES')[2]
  return math.min((first or NEVER) - (state == 'held' and lease_clock or now), FOREVER)
end

local function enter(job, state, turn)
  job.state = state
  call('ZADD', prefix .. state, turn or -job.priority, place_of(job))
  save(job)
end

local function leave(job)
  call('ZREM', prefix .. job.state, place_of(job))
  if job.token then call('HDEL', TOKENS, job.token) end
  job.token = nil
end

-- Put a job where it will be taken, now or at the time `due`.
local function offer(job, due)
  enter(job, due and 'delayed' or 'waiting', due)
  announce('jobs')
end

local function forget(id)
  call('UNLINK', prefix .. 'result:' .. id, prefix .. 'ending:' .. id)
end

local function load_ending(id)
  local ending = call('GET', prefix .. 'ending:' .. id)
  return ending and cmsgpack.unpack(ending) or {}
end

local function stamp_of(job_or_ending)
  return job_or_ending.stamp or 0
end

local function remove(job)
  leave(job)
  call('HDEL', JOBS, job.id)
  call('HDEL', PAYLOADS, job.id)
  forget(job.id)  -- In formats 1 and 2, an earlier job's result outlasted the adding of this one.
  announce('outcomes', job.id)
end

local function store_ending(job, lifetime, stopped)
  local ending = {stamp = job.stamp, progress = job.progress, errors = job.errors, stopped = stopped}
  call('SET', prefix .. 'ending:' .. job.id, cmsgpack.pack(ending), 'PX', milliseconds(lifetime))
end

local function stop(job, how)
  remove(job)
  store_ending(job, RESULT_LIFETIME, how)
end

local function set_lease(held, place, ends)
  set_meta('seen', lease_clock)
  call('ZADD', held, 'GT', ends, place)
end

local function fail(job, failure, back_off)
  if job.stopping then return stop(job, 'interrupted') end
  leave(job)
  table.insert(job.errors, {failure.text, failure.type or '', failure.message or '', now})
  if #job.errors > ERRORS_KEPT then table.remove(job.errors, 1) end
  if job.attempts >= job.allowed or failure.final then
    enter(job, 'dead', -now)
    announce('outcomes', job.id)
  elseif job.attempts > 1 and back_off then
    offer(job, now + math.min(FIRST_BACKOFF * 2 ^ (job.attempts - 2), LONGEST_BACKOFF))
  else
    offer(job)
  end
end

-- End the delays and leases that are due. No process does that in the background.
local function catch_up()
  for _, place in ipairs(first_due('delayed', now)) do
    local job = load(id_at(place))
    leave(job)
    offer(job)
  end
  for _, place in ipairs(first_due('held', asked_at)) do
    fail(load(id_at(place)), {text = LAPSED})
  end
end

local function renew_job(token)
  local job = load_by_token(token)
  if job then set_lease(prefix .. 'held', place_of(job), lease_clock - request.age + job.lease) end
end

function operations.extend_leases(outage)
  outage = outage or request.outage
  for _, name in ipairs(call('SMEMBERS', 'callq:queues')) do
    local held = prefix_of(name) .. 'held'
    local found = call('ZRANGEBYSCORE', held, '-inf', '(1e18', 'WITHSCORES')
    for index = 1, #found, 2 do
      local lease = load(id_at(found[index]), prefix_of(name) .. 'jobs').lease
      local gained = outage < lease and found[index + 1] + outage or NEVER
      set_lease(held, found[index], math.min(gained, lease_clock + lease))
    end
  end
end

function operations.create()
  if call('SISMEMBER', 'callq:queues', queue) == 0 then
    call('SADD', 'callq:queues', queue)
    call('HSET', 'callq:meta', 'format', FORMAT)
  end
end

function operations.add()
  local ids = request.ids
  local last = call('HINCRBY', COUNTERS, 'seq', #ids) - #ids
  operations.create()
  -- Consumers sleep only while no job is waiting, so only then do they need a notice.
  if call('EXISTS', prefix .. 'waiting') == 0 then announce('jobs') end
  local duplicates, due = {}, request.delay > 0 and now + request.delay or nil
  for index, id in ipairs(ids) do
    local earlier = load(id)
    if earlier and earlier.state ~= 'dead' then
      table.insert(duplicates, id)
    else
      if earlier then remove(earlier) else forget(id) end
      local job = {
        id = id, seq = last + index, priority = request.priority, added = now, attempts = 0,
        errors = {}, max_attempts = request.max_attempts, awaited = request.awaited,
        stamp = request.stamp,
      }
      call('HSET', PAYLOADS, id, request.payloads[index])
      enter(job, due and 'delayed' or 'waiting', due)
    end
  end
  return duplicates
end

function operations.take()
  catch_up()
  local token, lease = request.token, request.lease
  local id = call('HGET', TOKENS, token)
  if not id then
    local place = call('ZRANGE', prefix .. 'waiting', 0, 0)[1]
    if not place then return {time_until('delayed'), time_until('held')} end
    id = id_at(place)
    local job = load(id)
    leave(job)
    job.token, job.lease, job.taken, job.attempts = token, lease, now, job.attempts + 1
    job.allowed = request.max_attempts or job.max_attempts or DEFAULT_ATTEMPTS
    job.state, job.progress = 'held', nil
    save(job)
    set_lease(prefix .. 'held', place, lease and lease_clock + lease or NEVER)
    if lease then call('HSET', TOKENS, token, id) end
    if job.attempts >= job.allowed then announce('outcomes', id) end
  end
  return {id, binary(call('HGET', PAYLOADS, id))}
end

function operations.finish()
  local job, lifetime = load_held(request.id, request.token), request.lifetime
  if not job then return false end
  remove(job)
  call('HINCRBY', COUNTERS, 'done', 1)
  if (request.result or job.awaited) and lifetime > 0 then
    local result = request.result or cmsgpack.pack(nil)
    call('SET', prefix .. 'result:' .. job.id, result, 'PX', milliseconds(lifetime))
    store_ending(job, lifetime)
  end
  return true
end

function operations.fail()
  local job = load_held(request.id, request.token)
  if job then fail(job, request, true) end
  return job ~= false
end

function operations.release()
  local job = load_by_token(request.token)
  if not job then return false end
  if job.stopping then
    stop(job, 'interrupted')
  else
    leave(job)
    job.attempts = job.attempts - 1
    offer(job)
  end
  return true
end

function operations.report_progress()
  local job = load_by_token(request.token)
  if not job then return end
  job.progress = request.payload
  save(job)
  announce('outcomes', job.id)
end

function operations.cancel()
  catch_up()
  local job = load(request.id)
  if not job or job.state == 'dead' or (request.only_untried and job.attempts > 0) then return end
  if request.stamp and request.stamp ~= stamp_of(job) then return end
  if job.state ~= 'held' then
    stop(job, 'cancelled')
    return 'cancelled'
  end
  job.stopping = true
  call('HDEL', JOBS, job.id)
  save(job)
  announce('stops', job.id)
  announce('outcomes', job.id)
  return 'stopping'
end

function operations.unstale()
  local count = 0
  for _, place in ipairs(call('ZRANGEBYSCORE', prefix .. 'held', NEVER, '+inf')) do
    local job = load(id_at(place))
    if request.age == 0 or job.taken <= now - request.age then
      fail(job, {text = UNSTALED})
      count = count + 1
    end
  end
  return count
end

function operations.requeue()
  catch_up()
  local count, id = 0, request.dead_id
  for _, each in ipairs(id and {id} or call('ZRANGE', prefix .. 'dead', 0, -1)) do
    local job = load(id or id_at(each))
    if job and job.state == 'dead' then
      leave(job)
      job.attempts = 0
      offer(job)
      count = count + 1
    end
  end
  return count
end

function operations.discard()
  local job = load(request.id)
  if not job or job.state == 'held' or (request.only_untried and job.attempts > 0) then
    return false
  end
  remove(job)
  return true
end

function operations.clear()
  local count = call('HLEN', JOBS)
  for _, name in ipairs({'jobs', 'payloads', 'tokens', 'waiting', 'delayed', 'held', 'dead'}) do
    call('UNLINK', prefix .. name)
  end
  announce('outcomes')
  return count
end

function operations.forget()
  for index, id in ipairs(request.ids) do
    if stamp_of(load_ending(id)) == request.stamps[index] then forget(id) end
  end
end
