-- The module clock.

local native = ...
local read = native.clock

local clock = {}

for number, name in pairs({[0] = 'realtime', 'monotonic', 'proc', 'thread'}) do
    clock[name] = function() return (read(number)) end
    clock[name .. '64'] = function() return (read(number, true)) end
end
clock.time, clock.time64 = clock.realtime, clock.realtime64

function clock.bench(work, ...)
    local started = clock.proc()
    local results = {0, work(...)}
    results[1] = clock.proc() - started
    return results
end

return clock
