-- The end of the script: check the format, and run the operation unless its receipt is stored.

local format = call('HGET', 'callq:meta', 'format')
if format and tonumber(format) ~= FORMAT then
  return redis.error_reply('CALLQFORMAT ' .. format)
end

local receipt, number = ARGV[4] and 'callq:receipt:' .. ARGV[4], tonumber(ARGV[5])
if receipt then
  local last = call('HMGET', receipt, 'number', 'reply')
  if tonumber(last[1]) == number then return {milliseconds(now), last[2]} end
  if last[1] and tonumber(last[1]) > number then
    return redis.error_reply('ERR a later request has overtaken this one')
  end
end

-- An argument that is nil leaves a hole, so the table's length cannot be trusted.
local reply = cmsgpack.pack((operations[ARGV[1]](unpack(arguments, 2, table.maxn(arguments)))))

if receipt then
  call('DEL', receipt)
  call('HSET', receipt, 'number', ARGV[5], 'reply', reply)
  call('EXPIRE', receipt, RECEIPT_LIFETIME)
end
return {milliseconds(now), reply}
