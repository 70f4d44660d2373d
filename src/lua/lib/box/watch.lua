-- box.broadcast and box.watch.

local native, import = ...
local fiber = import('fiber')

local watch = {}

-- The first has the encoded values that scripts have broadcast, and the second the set of each key's watchers.
local values, watchers = {}, {}

local function encoded_value(key)
    return values[key] or native.event(key)
end

local function decoded(bytes)
    if bytes then
        return (native.decode(bytes))
    end
end

-- A watcher runs in one fiber at a time, and then gets only the newest value.
local function deliver(watcher)
    while watcher.is_due and watchers[watcher.key] and watchers[watcher.key][watcher] do
        watcher.is_due, watcher.last = false, encoded_value(watcher.key)
        local is_done, failure = pcall(watcher.call, watcher.callback, watcher.key, decoded(watcher.last))
        if not is_done then
            native.log(2, ("a watcher of '%s' has failed: %s"):format(watcher.key, failure))
        end
    end
    watcher.fiber = nil
end

local function notify(watcher)
    watcher.is_due = true
    if not watcher.fiber or watcher.fiber:status() == 'dead' then
        watcher.fiber = fiber.new(deliver, watcher)
    end
end

local function check_key(key, usage)
    return type(key) == 'string' and key or error('Usage: ' .. usage, 3)
end

function watch.broadcast(key, value)
    if check_key(key, 'box.broadcast(key[, value])'):find('^box%.') or key:find('^internal%.') then
        error("System event can't be override", 2)
    end
    local bytes = value ~= nil and native.encode(value) or nil
    native.broadcast(key, bytes)
    values[key] = bytes
    for watcher in pairs(watchers[key] or {}) do
        notify(watcher)
    end
end

function watch.watch(key, callback)
    check_key(import('triggers').is_callable(callback) and key, 'box.watch(key, function)')
    local watcher = {key = key, callback = callback, call = import('triggers').caller()}
    watchers[key] = watchers[key] or {}
    watchers[key][watcher] = true
    notify(watcher)
    local function unregister()
        if not (watchers[key] and watchers[key][watcher]) then
            error('Watcher is already unregistered', 2)
        end
        watchers[key][watcher] = nil
        watchers[key] = next(watchers[key]) and watchers[key]
    end
    local function name() return 'box.watcher' end
    return setmetatable({}, {__index = {unregister = unregister}, __tostring = name, __serialize = name})
end

function watch.watch_once(key)
    return decoded(encoded_value(check_key(key, 'box.watch_once(key)')))
end

-- The node has changed, and so may have the values of its own keys.
function watch.refresh()
    for key, set in pairs(watchers) do
        local now = key:find('^box%.') and encoded_value(key)
        for watcher in pairs(now and set or {}) do
            if watcher.last ~= now then
                notify(watcher)
            end
        end
    end
end

function watch.announce_shutdown()
    values['box.shutdown'] = native.encode(true)
    watch.refresh()
end

return watch
