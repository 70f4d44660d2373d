-- A list of triggers, with Tarantool's way to add, replace, remove and list them.

local List = {}
List.__index = List

-- `on_change` is told whether any are left.
local function new(on_change)
    -- `functions` has the newest first, which is the order that they run in. It is replaced and never changed, so
    -- a trigger may remove itself.
    return setmetatable({functions = {}, names = {}, on_change = on_change}, List)
end

local function is_callable(value)
    local metatable = getmetatable(value)
    return type(value) == 'function' or type(metatable) == 'table' and metatable.__call ~= nil
end

function List:find(old, name)
    for position, own in ipairs(self.functions) do
        if name and self.names[position] == name or not name and own == old then
            return position
        end
    end
end

function List:set(...)
    local new_trigger, old, name = ...
    if select('#', ...) == 0 then
        return {unpack(self.functions)}
    end
    if type(new_trigger) == 'table' and not is_callable(new_trigger) then
        new_trigger, name = new_trigger.func, new_trigger.name
    end
    if new_trigger ~= nil and not is_callable(new_trigger) or old ~= nil and not is_callable(old) then
        error('trigger reset: incorrect arguments', 0)
    end
    local functions, names = {unpack(self.functions)}, {unpack(self.names)}
    local position = (old ~= nil or name ~= nil) and self:find(old, name)
    if not position and new_trigger == nil and old ~= nil then
        error('trigger reset: Trigger is not found', 0)
    end
    if position then
        table.remove(functions, position)
        table.remove(names, position)
    end
    if new_trigger ~= nil then
        table.insert(functions, position or 1, new_trigger)
        table.insert(names, position or 1, name or false)
    end
    self.functions, self.names = functions, names
    if self.on_change then
        self.on_change(#functions > 0)
    end
    return new_trigger
end

-- Gives the function that a script calls to change the list.
function List:setter()
    return function(...) return self:set(...) end
end

function List:run(...)
    for _, trigger in ipairs(self.functions) do
        trigger(...)
    end
end

return {new = new, is_callable = is_callable}
