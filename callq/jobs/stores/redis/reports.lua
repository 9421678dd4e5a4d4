-- The operations that read jobs and their outcomes. sqlite/reports.py is their twin.

local function describe(job)
  return {job.id, job.state, job.priority, job.attempts, job.added, job.errors}
end

-- The oldest job is the first of some priority, so only those are read.
local function oldest_wait()
  local oldest, after = now, '-inf'
  while true do
    local first = call('ZRANGEBYSCORE', prefix .. 'waiting', after, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if #first == 0 then return now - oldest end
    oldest, after = math.min(oldest, load(id_at(first[1])).added), '(' .. first[2]
  end
end

-- The job with this id, else the ending of the last one, with its `state` and `result`.
local function find(id)
  local job = load(id)
  if job then return job end
  local ending = load_ending(id)
  ending.result = call('GET', prefix .. 'result:' .. id)
  ending.state = ending.stopped or ending.result and 'done' or 'gone'
  return ending
end

local function outcome(id, job, errors)
  return {id, stamp_of(job), job.state, binary(job.result), binary(job.progress), errors or {}}
end

function operations.list_queues()
  return call('SMEMBERS', 'callq:queues')
end

function operations.get_stats()
  if call('SISMEMBER', 'callq:queues', queue) == 0 then return nil end
  catch_up()
  local function size(state) return call('ZCARD', prefix .. state) end
  local done = tonumber(call('HGET', COUNTERS, 'done') or 0)
  return {size('waiting'), size('delayed'), size('held'), size('dead'), done, oldest_wait()}
end

function operations.list_jobs()
  catch_up()
  local found, skip = {}, request.skip
  for index, place in ipairs(call('ZRANGE', prefix .. request.state, skip, skip + request.limit - 1)) do
    found[index] = describe(load(id_at(place)))
  end
  return found
end

function operations.inspect()
  catch_up()
  local job = load(request.id)
  if not job then return nil end
  local fields = describe(job)
  if request.with_payload then table.insert(fields, binary(call('HGET', PAYLOADS, job.id))) end
  return fields
end

function operations.asked_to_stop()
  local tokens = {}
  for _, token in ipairs(request.tokens) do
    local job = load_by_token(token)
    if job and job.stopping then table.insert(tokens, token) end
  end
  return tokens
end

function operations.get_status()
  catch_up()
  local job = find(request.id)
  return outcome(request.id, job, job.errors)
end

function operations.get_outcomes()
  catch_up()
  local unfinished = {waiting = true, delayed = true, held = true}
  local outcomes, size, ids_read = {}, 0, 0
  while ids_read < #request.ids and size <= BATCH_BYTES do
    ids_read = ids_read + 1
    local id, stamp = request.ids[ids_read], request.stamps[ids_read]
    local job = find(id)
    if stamp_of(job) ~= stamp then job = {stamp = stamp, state = 'gone'} end
    if job.progress or not unfinished[job.state] then
      table.insert(outcomes, outcome(id, job, job.state == 'dead' and {job.errors[#job.errors]}))
      size = size + #(job.result or '') + #(job.progress or '')
    end
  end
  return {outcomes, ids_read, time_until('held')}
end
