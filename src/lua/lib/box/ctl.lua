-- box.ctl, and the moments of a node's life that a script can wait for or set triggers on.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local triggers = import('triggers')
local fiber = import('fiber')
local watch = import('box/watch')

local ctl = {}
local changed = fiber.cond()
local on_shutdown, on_schema_init, on_recovery_state, on_election = triggers.new(), triggers.new(), triggers.new(), triggers.new()
local shutdown_timeout, election, open_box = 3, nil, nil

-- Waits until `is_reached` accepts the node's brief status, which is nil until it has loaded. Gives whether it has.
local function await(is_reached, timeout)
    local deadline = timeout and fiber.clock() + timeout
    while not is_reached(native.brief_status()) do
        if deadline and fiber.clock() >= deadline then
            return false
        end
        changed:wait(deadline and math.max(deadline - fiber.clock(), 0))
    end
    return true
end

for name, is_read_only in pairs({wait_ro = true, wait_rw = false}) do
    ctl[name] = function(timeout)
        if not await(function(status) return (not status or status.ro) == is_read_only end, tonumber(timeout)) then
            errors.typed('TimedOut', 'timed out'):raise()
        end
    end
end

local function built_in(name)
    return function(...)
        local result = native.node_call(name, native.encode({...}))
        if result then
            return (native.decode(result))
        end
    end
end

for _, name in ipairs({'promote', 'demote', 'resume', 'rejoin', 'acknowledge'}) do
    ctl[name] = built_in('box.ctl.' .. name)
end
ctl.clear_synchro_queue = ctl.promote
ctl.on_shutdown, ctl.on_schema_init = on_shutdown:setter(), on_schema_init:setter()
ctl.on_recovery_state, ctl.on_election = on_recovery_state:setter(), on_election:setter()

function ctl.is_recovery_finished()
    return native.brief_status() ~= nil
end

function ctl.set_on_shutdown_timeout(seconds)
    shutdown_timeout = tonumber(seconds) or errors.illegal('Usage: box.ctl.set_on_shutdown_timeout(timeout)')
end

-- These fibers are in box.cfg, unless they have been stopped there.
local changing = {}

local function tell_change()
    import('box/cfg').refresh()
    for caller in pairs(changing) do
        if caller:status() ~= 'dead' then
            return
        end
        changing[caller] = nil
    end
    changed:broadcast()
    watch.refresh()
    local before = election
    election = native.event('box.election')
    if before ~= election then
        on_election:run()
    end
end
runtime.hook('node_changed', tell_change)

-- Tarantool changes an option with no yield. So those who wait for a change hear of it only when the caller yields next.
local function unobserved(change, ...)
    changing[fiber.self()] = true
    local is_done, failure = pcall(change, ...)
    changing[fiber.self()] = nil
    native.tell_change()
    if not is_done then
        error(failure, 0)
    end
end

-- The data has been loaded with no trigger. So the triggers of _space now hear of each space, as if it were new.
local function announce_schema()
    local spaces = import('box/objects').spaces
    on_schema_init:run()
    for _, row in ipairs(#on_schema_init.functions > 0 and spaces._space:select({}) or {}) do
        import('box/transaction').atomic(import('box/space').fire, spaces._space.id, 'on_replace', nil, row, '_space', 'INSERT')
    end
    for _, state in ipairs({'snapshot_recovered', 'wal_recovered', 'indexes_built', 'synced'}) do
        on_recovery_state:run(state)
    end
end

runtime.hook('opened', function()
    if runtime.is_trusted then
        fiber.self()._on_failure = function(failure, traceback) native.exit(1, ('%s\n%s'):format(failure, traceback)) end
    end
    open_box()
    election = native.event('box.election')
    announce_schema()
    changed:broadcast()
    watch.refresh()
end)

-- The triggers run side by side, and the node stops when all have ended or their time is up.
runtime.hook('stopping', function()
    local deadline, fibers = fiber.clock() + shutdown_timeout, {}
    watch.announce_shutdown()
    for position, trigger in ipairs(on_shutdown.functions) do
        fibers[position] = fiber.new(trigger)
        fibers[position]:set_joinable(true)
    end
    for _, running in ipairs(fibers) do
        local is_done, failure = running:join(math.max(deadline - fiber.clock(), 0))
        if not is_done then
            native.log(2, ('an on_shutdown trigger has failed: %s'):format(failure))
        end
    end
    import('box/cfg').remove_pid_file()
end)

return {module = ctl, await = await, built_in = built_in, unobserved = unobserved, on_open = function(open) open_box = open end}
