local fiber = require('fiber')

-- Starts a call that blocks. Gives a function that waits for its outcome, and the fiber.
local function blocked(...)
    local outcome
    local waiter = fiber.create(function(...) outcome = try(...) end, ...)
    return function()
        while not outcome do fiber.yield() end
        return outcome
    end, waiter
end

local function state(channel)
    return {channel:count(), channel:size(), channel:is_empty(), channel:is_full(), channel:has_readers(), channel:has_writers()}
end

case('a buffer keeps the order', function()
    local channel = fiber.channel(2)
    return state(channel), channel:put(1), channel:put(2), channel:put(3, 0), state(channel), channel:get(), channel:get(), channel:get(0)
end)
case('any value passes', function()
    local channel, value = fiber.channel(4), {}
    return channel:put(false), channel:put(nil), channel:put(box.NULL), channel:put(value), channel:count(),
        channel:get(), channel:get(), channel:get(), channel:get() == value
end)
case('a reader waits', function()
    local channel = fiber.channel()
    local first, second = blocked(channel.get, channel), blocked(channel.get, channel)
    return state(channel), channel:put('a', 0), channel:put('b', 0), channel:put('c', 0), first(), second()
end)
case('a writer waits', function()
    local channel = fiber.channel(1)
    channel:put('a')
    local writer = blocked(channel.put, channel, 'b')
    return state(channel), channel:get(), state(channel), channel:get(), writer()
end)
case('timeouts', function()
    local channel = fiber.channel()
    return channel:get(0.001), channel:put(1, 0.001), state(channel)
end)
case('closing wakes everybody', function()
    local empty, full = fiber.channel(), fiber.channel()
    local reader, writer = blocked(empty.get, empty), blocked(full.put, full, 1)
    empty:close()
    full:close()
    return reader(), writer(), empty:is_closed(), empty:put(1), empty:get(), try(empty.close, empty)
end)
case3('a closed channel gives what it holds', function()
    local channel = fiber.channel(2)
    channel:put(1)
    channel:put(2)
    channel:close()
    return channel:is_closed(), state(channel), tostring(channel), channel:put(3), channel:get(), channel:get(), channel:get(),
        channel:is_closed(), tostring(channel)
end)
case('a cancelled reader takes nothing', function()
    local channel = fiber.channel(1)
    local outcome, reader = blocked(channel.get, channel)
    reader:cancel()
    return outcome(), channel:put(1), channel:get(0)
end)
case('bad arguments', function()
    local channel, cond = fiber.channel(), fiber.cond()
    return try(fiber.channel, -1), try(fiber.channel, 'a'), try(channel.put, channel), try(channel.get, channel, -1),
        try(channel.put, channel, 1, 'a'), try(cond.wait, cond, -1), try(cond.wait, cond, 'a'), try(channel.get), try(cond.signal)
end)
case('signal wakes one and broadcast all', function()
    local cond, woken = fiber.cond(), {}
    local function wait(name) cond:wait() table.insert(woken, name) end
    local first, _, last = blocked(wait, 'a'), blocked(wait, 'b'), blocked(wait, 'c')
    cond:signal()
    first()
    local after_signal = #woken
    cond:broadcast()
    last()
    return after_signal, woken
end)
case('a signal is not kept', function()
    local cond = fiber.cond()
    cond:signal()
    return cond:wait(0.001), cond:wait(0), tostring(cond), tostring(fiber.channel(1))
end)
case3('a wait on a condition is woken or cancelled', function()
    local cond = fiber.cond()
    local woken, first = blocked(cond.wait, cond, 100)
    local cancelled, second = blocked(cond.wait, cond)
    first:wakeup()
    second:cancel()
    return woken(), cancelled()
end)
