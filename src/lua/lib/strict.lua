-- The module strict. While it is on, a global must be assigned in a main chunk before a function uses it.

local _, import = ...
local globals = import('runtime').globals

local declared = {}

-- Gives the kind of the function that has set off the metamethod.
local function user_kind()
    local frame = debug.getinfo(3, 'S')
    return frame and frame.what or 'C'
end

local guard = {}

function guard.__index(_, name)
    if not declared[name] and user_kind() ~= 'C' then
        error(("variable '%s' is not declared"):format(name), 2)
    end
end

function guard.__newindex(holder, name, value)
    if not declared[name] and user_kind() == 'Lua' then
        error(("assign to undeclared variable '%s'"):format(name), 2)
    end
    declared[name] = true
    rawset(holder, name, value)
end

local strict = {}

function strict.on()
    local metatable = getmetatable(globals) or {}
    metatable.__index, metatable.__newindex = guard.__index, guard.__newindex
    setmetatable(globals, metatable)
end

function strict.off()
    local metatable = getmetatable(globals)
    if metatable and metatable.__index == guard.__index then
        metatable.__index, metatable.__newindex, declared = nil, nil, {}
    end
end

return strict
