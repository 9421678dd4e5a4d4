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

-- Returns the kind of outcome, its content and the progress, or nothing if there is no news.
local function outcome_of(id)
  local job = load(id)
  if job and job.state == 'dead' then
    local failure = job.errors[#job.errors]
    return 'dead', type(failure) == 'table' and failure[1] or failure, job.progress
  elseif job then
    return job.progress and 'unfinished', nil, job.progress
  end
  local result, ending = unpack(call('MGET', prefix .. 'result:' .. id, prefix .. 'ending:' .. id))
  ending = ending and cmsgpack.unpack(ending) or {}
  return ending.stopped or result and 'done' or 'gone', result, ending.progress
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

function operations.get_outcomes()
  catch_up()
  local outcomes, size, ids_read = {}, 0, 0
  while ids_read < #request.ids and size <= BATCH_BYTES do
    ids_read = ids_read + 1
    local id = request.ids[ids_read]
    local kind, content, progress = outcome_of(id)
    if kind then
      table.insert(outcomes, {id, kind, binary(content), binary(progress)})
      size = size + #(content or '') + #(progress or '')
    end
  end
  return {outcomes, ids_read, time_until('held')}
end
