local clock = require('clock')
local fiber = require('fiber')
local log = require('log')

local function joinable(...)
    local started = fiber.new(...)
    started:set_joinable(true)
    return started
end

local function nothing() end

case('create runs at once and new runs later', function()
    local order = {}
    local later = joinable(table.insert, order, 'new')
    fiber.create(table.insert, order, 'create')
    table.insert(order, 'parent')
    later:join()
    return order
end)
case('bad arguments', function()
    return try(fiber.create), try(fiber.new, 1), try(fiber.sleep), try(fiber.sleep, 'a'), try(fiber.find), try(fiber.kill, 1e6)
end)
case('statuses', function()
    local sleeper = joinable(fiber.sleep, 100)
    fiber.yield()
    local before = sleeper:status()
    sleeper:cancel()
    sleeper:join()
    return fiber.status(), fiber.self():status(), before, sleeper:status(), fiber.status(sleeper)
end)
case('a dead fiber', function()
    local dead = fiber.create(nothing)
    return dead:status(), try(dead.name, dead), try(dead.cancel, dead), try(dead.wakeup, dead), try(dead.join, dead),
        try(function() return dead.storage end), try(dead.set_joinable, dead, true), fiber.find(dead:id())
end)
case('names', function()
    return joinable(function()
        local first = fiber.name()
        fiber.name('worker')
        local second = fiber.self():name()
        fiber.self():name(('x'):rep(300), {truncate = true})
        return first, second, #fiber.name(), try(fiber.name, ('x'):rep(300))
    end):join()
end)
case('join gives results and errors', function()
    local function fails(raised) return joinable(error, raised, 0):join() end
    return {joinable(function(...) return ... end, 1, nil, 3):join()}, {fails('text')}, {fails(box.error.new(box.error.NO_SUCH_USER, 'u'))}
end)
case('a fiber is joined once', function()
    local once, plain = joinable(nothing), fiber.new(nothing)
    return try(plain.join, plain), once:join(), try(once.join, once)
end)
case('a joinable fiber that has ended', function()
    local ended = joinable(function() return 1 end)
    fiber.yield()
    return ended:status(), ended:name(), fiber.find(ended:id()) == ended, try(ended.cancel, ended), ended:join(), ended:status()
end)
case3('join with a timeout', function()
    local sleeper = joinable(fiber.sleep, 100)
    local first = try(sleeper.join, sleeper, 0.001)
    sleeper:cancel()
    return first, sleeper:join(100)
end)
case('a cancelled fiber stays cancelled', function()
    local seen = {}
    local victim = joinable(function()
        seen = {try(fiber.sleep, 100), try(fiber.testcancel), try(fiber.yield)}
    end)
    fiber.yield()
    victim:cancel()
    victim:join()
    return seen
end)
case('a fiber cancels itself', function()
    local seen = {}
    fiber.create(function() seen = {try(fiber.self().cancel, fiber.self()), try(fiber.testcancel)} end)
    return seen
end)
case('wakeup ends a sleep', function()
    local sleeper = joinable(function() fiber.sleep(100) return 'awake' end)
    fiber.yield()
    sleeper:wakeup()
    return sleeper:join()
end)
case('each fiber has its storage', function()
    fiber.self().storage.mark = 1
    return fiber.self().storage.mark, joinable(function() return fiber.self().storage.mark end):join()
end)
case('find and info', function()
    local id = fiber.id()
    return fiber.find(id) == fiber.self(), fiber.self():id() == id, fiber.find(1e6), fiber.info()[id].fid == id,
        tostring(fiber.self()) == 'fiber: ' .. id, fiber.self().id() == id
end)
case('fibers take turns', function()
    local order, fibers = {}, {}
    for number = 1, 3 do
        fibers[number] = joinable(function() for _ = 1, 2 do table.insert(order, number) fiber.yield() end end)
    end
    for _, running in ipairs(fibers) do running:join() end
    return #order, order[1], order[2], order[3]
end)
case('a yield passes coroutines and sort', function()
    local list = {2, 3, 1}
    table.sort(list, function(a, b) fiber.yield() return a < b end)
    return list, coroutine.wrap(function() fiber.sleep(0) coroutine.yield('inner') end)()
end)
case('clocks', function()
    return math.abs(fiber.time() - clock.time()) < 60, math.abs(tonumber(fiber.time64()) / 1e6 - os.time()) < 60,
        type(fiber.clock64()), type(clock.monotonic()), type(clock.proc64()), type(fiber.time64()),
        clock.bench(math.max, 1, 2)[2]
end)
case3('the signs of the wide clocks', function()
    local istype = require('ffi').istype
    return istype('int64_t', fiber.clock64()), istype('int64_t', fiber.time64()), istype('int64_t', clock.monotonic64())
end)
case('the log takes anything', function()
    return try(log.info, 'a %s', 1), try(log.info, '100%'), try(log.info, nil), try(log.info), (pcall(log.warn, '%d', 'a')),
        try(log.debug, '%d', 'a'), try(log.error, box.error.new({reason = 'a'})), type(log.pid())
end)
case3('the level of the log', function()
    log.level(6)
    local raised = {log.cfg.level, box.cfg.log_level}
    box.cfg({log_level = 'info'})
    return raised, log.cfg.level, box.cfg.log_level, try(log.new('module').info, 'a'), (pcall(log.level, 'loud'))
end)
