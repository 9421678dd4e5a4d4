-- The end of the script: run the operation unless its receipt is stored, and send its notices.

-- Redis forgets its scripts when it stops, and nobody could renew a lease while it was down.
if ARGV[1] == '1' then operations.extend_leases(FOREVER) end

local receipt, number = ARGV[5] and 'callq:receipt:' .. ARGV[5], tonumber(ARGV[6])
if receipt then
  local last = call('HMGET', receipt, 'number', 'reply')
  if tonumber(last[1]) == number then return {milliseconds(lease_clock), last[2]} end
  if last[1] and tonumber(last[1]) > number then
    return redis.error_reply('ERR a later request has overtaken this one')
  end
end

local reply = cmsgpack.pack((operations[ARGV[2]]()))

if receipt then
  call('DEL', receipt)
  call('HSET', receipt, 'number', ARGV[6], 'reply', reply)
  call('EXPIRE', receipt, RECEIPT_LIFETIME)
end

local has_announced_jobs = false
for _, notice in ipairs(notices) do
  local subject, name = unpack(notice)
  if subject ~= 'jobs' or not has_announced_jobs then
    has_announced_jobs = has_announced_jobs or subject == 'jobs'
    local stream = prefix .. 'notices:' .. subject
    call('XADD', stream, 'MAXLEN', '~', NOTICES_KEPT, '*', 'name', name)
    call('EXPIRE', stream, 60)
  end
end
return {milliseconds(lease_clock), reply}
