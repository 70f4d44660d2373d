-- The keys that one connection watches.

local native, import = ...
local errors = import('box/error')
local fiber = import('fiber')
local wire = import('net_box/wire')

local Watchers = {}
Watchers.__index = Watchers

-- Each subscription has a set of watchers, and the newest value once one has come.
local function new(transport)
    return setmetatable({transport = transport, subscriptions = {}}, Watchers)
end

function Watchers:post(kind, name)
    if self.is_live then
        self.transport:post(kind, {[wire.key.EVENT_KEY] = name})
    end
end

-- A new connection has to subscribe again.
function Watchers:set_live(is_live)
    self.is_live = is_live
    for name in pairs(self.subscriptions) do
        self:post(wire.kind.WATCH, name)
    end
end

-- A watcher runs in one fiber at a time, and then gets only the newest value.
local function deliver(name, subscription, watcher)
    while watcher.is_due and subscription.watchers[watcher] do
        watcher.is_due = false
        local is_done, failure = pcall(watcher.callback, name, subscription.value)
        if not is_done then
            native.log(2, ("a watcher of '%s' has failed: %s"):format(name, failure))
        end
    end
    watcher.is_running = false
end

local function notify(name, subscription, watcher)
    watcher.is_due = true
    if not watcher.is_running then
        fiber.new(deliver, name, subscription, watcher)
        watcher.is_running = true
    end
end

function Watchers:take_event(name, value)
    local subscription = self.subscriptions[name]
    if subscription then
        subscription.has_value, subscription.value = true, value
        -- The server sends no other until this is acknowledged.
        self:post(wire.kind.WATCH, name)
        for watcher in pairs(subscription.watchers) do
            notify(name, subscription, watcher)
        end
    end
end

local function describe()
    return 'net.box.watcher'
end

function Watchers:add(name, callback)
    if not self.subscriptions[name] then
        self.subscriptions[name] = {watchers = {}}
        self:post(wire.kind.WATCH, name)
    end
    local subscription, watcher = self.subscriptions[name], {callback = callback}
    subscription.watchers[watcher] = true
    if subscription.has_value then
        notify(name, subscription, watcher)
    end
    local function unregister()
        if not subscription.watchers[watcher] then
            wire.error(errors.codes.PROC_LUA, 'Watcher is already unregistered'):raise()
        end
        subscription.watchers[watcher] = nil
        if next(subscription.watchers) == nil then
            self.subscriptions[name] = nil
            self:post(wire.kind.UNWATCH, name)
        end
    end
    return setmetatable({}, {__index = {unregister = unregister}, __tostring = describe, __serialize = describe})
end

return {new = new}
