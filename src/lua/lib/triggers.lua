-- A list of triggers, with Tarantool's way to add, replace, remove and list them.

local native, import = ...
local runtime = import('runtime')

local List = {}
List.__index = List

-- `on_change` is told whether any are left.
local function new(on_change)
    -- `functions` has the newest first, which is the order that they run in. It is replaced and never changed, so
    -- a trigger may remove itself.
    return setmetatable({functions = {}, keys = {}, on_change = on_change}, List)
end

local function is_callable(value)
    local metatable = getmetatable(value)
    return type(value) == 'function' or type(metatable) == 'table' and metatable.__call ~= nil
end

-- A trigger that has no name is known by its function.
function List:remove(key)
    local functions, keys = {}, {}
    for position, own in ipairs(self.keys) do
        if own ~= key then
            table.insert(functions, self.functions[position])
            table.insert(keys, own)
        end
    end
    self.functions, self.keys = functions, keys
end

function List:find(key)
    for position, own in ipairs(self.keys) do
        if own == key then
            return position
        end
    end
end

-- It takes the place of the trigger that has the same key, and else comes first.
function List:put(key, trigger)
    local position = self:find(key) or 1
    self:remove(key)
    table.insert(self.functions, position, trigger)
    table.insert(self.keys, position, key)
end

function List:set(trigger, old, name)
    if type(trigger) == 'table' and not is_callable(trigger) then
        trigger, name = trigger.func, trigger.name
    end
    if trigger == nil and old == nil and name == nil then
        return {unpack(self.functions)}
    elseif trigger ~= nil and not is_callable(trigger) or old ~= nil and not is_callable(old) then
        error('trigger reset: incorrect arguments', 0)
    elseif name == nil and old ~= nil and not self:find(old) then
        error('trigger reset: Trigger is not found', 0)
    end
    local key = name ~= nil and name or trigger
    if name == nil and old ~= nil then
        self:remove(old)
    end
    if trigger ~= nil then
        self:put(key, trigger)
    else
        self:remove(key)
    end
    if self.on_change then
        self.on_change(#self.functions > 0)
    end
    if trigger ~= nil then
        return trigger
    end
end

-- Gives the function that a script calls to change the list.
function List:setter()
    return function(...)
        native.check_may_set_triggers()
        return self:set(...)
    end
end

function List:run(...)
    for _, trigger in ipairs(self.functions) do
        trigger(...)
    end
end

local function call(callback, ...)
    return callback(...)
end

-- Gives a function that calls a callback for the current user, in whatever fiber. In a sandbox that has only this user's rights.
local function caller()
    if runtime.is_trusted then
        return call
    end
    local user = native.session_user(true)[2]
    return function(...) return native.call_as(user, ...) end
end

return {new = new, is_callable = is_callable, caller = caller}
