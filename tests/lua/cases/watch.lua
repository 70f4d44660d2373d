local fiber = require('fiber')

-- Gives a function that waits for the next notification, and the watcher.
local function watching(key)
    local channel = fiber.channel(10)
    local watcher = box.watch(key, function(...) channel:put({n = select('#', ...), ...}) end)
    return function() return channel:get(30) end, watcher
end

case3('a watcher is called at once and at each change', function()
    local wait = watching('a')
    return wait(), box.broadcast('a', {1}), wait(), box.broadcast('a', false), wait(), box.broadcast('a'), wait()
end)
case3('only the newest value arrives', function()
    local wait = watching('b')
    wait()
    for value = 1, 3 do box.broadcast('b', value) end
    return wait(), box.broadcast('b', 'last'), wait()
end)
case3('unregister', function()
    local calls = 0
    local watcher = box.watch('c', function() calls = calls + 1 end)
    local wait = watching('c')
    wait()
    watcher:unregister()
    box.broadcast('c', 1)
    return wait(), calls, tostring(watcher), try(watcher.unregister, watcher)
end)
case3('watch_once', function() return box.watch_once('d'), box.broadcast('d', 5), box.watch_once('d'), try(box.watch_once) end)
case3('bad arguments', function()
    return try(box.watch, 'a'), try(box.broadcast), try(box.broadcast, 'box.status', 1), (pcall(box.broadcast, 'a', print))
end)
case3('the status follows read_only', function()
    local wait = watching('box.status')
    local before = wait()
    box.cfg({read_only = true})
    local after = wait()
    box.cfg({read_only = false})
    return before[2].is_ro, after[2].is_ro, after[2].is_ro_cfg, after[2].status
end)
