-- The module checks, which holds a function's arguments to their types.

local native, import = ...
local globals = import('runtime').globals
local ffi = import('ffi')

local checkers = rawget(globals, 'checkers') or {}

for _, kind in ipairs({'datetime', 'decimal', 'error', 'interval', 'tuple', 'uuid'}) do
    checkers[kind] = function(value) return native.kind_of(value) == kind end
end

local function is_whole(value, low)
    return type(value) == 'number' and value >= low and value < 2 ^ 53 and value == math.floor(value)
end

function checkers.uint64(value)
    if type(value) ~= 'cdata' then
        return is_whole(value, 0)
    end
    return ffi.istype('uint64_t', value) or ffi.istype('int64_t', value) and value >= 0
end

function checkers.int64(value)
    if type(value) ~= 'cdata' then
        return is_whole(value, 1 - 2 ^ 53)
    end
    return ffi.istype('int64_t', value) or ffi.istype('uint64_t', value) and value < 2 ^ 63
end

local UUID_PATTERN = ('^xxxxxxxx%-xxxx%-xxxx%-[0-9a-dA-D]xxx%-xxxxxxxxxxxx$'):gsub('x', '%%x')

function checkers.uuid_str(value)
    return type(value) == 'string' and value:find(UUID_PATTERN) ~= nil
end

function checkers.uuid_bin(value)
    return type(value) == 'string' and #value == 16
end

-- This has the names in each qualifier such as '?string|number'.
local alternatives = setmetatable({}, {
    __mode = 'v',
    __index = function(cache, qualifier)
        local names = {}
        for mark, name in qualifier:gmatch('(%??)([^|]*)') do
            names.is_optional = names.is_optional or mark == '?'
            names[#names + 1] = name ~= '' and name or nil
        end
        cache[qualifier] = names
        return names
    end,
})

local function has_type(value, name)
    local metatable, checker = getmetatable(value), checkers[name]
    return type(value) == name
        or type(metatable) == 'table' and metatable.__type == name
        or type(checker) == 'function' and checker(value)
end

local function matches(value, qualifier)
    local names = alternatives[qualifier]
    if qualifier == '?' or names.is_optional and value == nil then
        return true
    end
    for _, name in ipairs(names) do
        if has_type(value, name) then
            return true
        end
    end
    return false
end

local function step_to(key)
    return (type(key) == 'string' and '.%s' or '[%s]'):format(tostring(key))
end

-- Gives nothing if the value fits. Otherwise it gives the path to the fault, and what is wrong there unless it is an unknown key.
local function find_fault(value, qualifier)
    if type(qualifier) == 'string' then
        if not matches(value, qualifier) then
            return '', ('%s expected, got %s'):format(qualifier, type(value))
        end
        return
    elseif type(qualifier) ~= 'table' then
        error(('checks: type %q is not supported'):format(type(qualifier)), 0)
    elseif value ~= nil and type(value) ~= 'table' then
        return find_fault(value, '?table')
    end
    local options = value == nil and {} or value
    for key, member in pairs(qualifier) do
        local path, fault = find_fault(options[key], member)
        if path then
            return step_to(key) .. path, fault
        end
    end
    for key in pairs(options) do
        if qualifier[key] == nil then
            return step_to(key)
        end
    end
end

-- The second release of checks put an empty table in the place of each missing table of options.
local function filled(value, qualifier)
    local options = value == nil and {} or value
    for key, member in pairs(qualifier) do
        if type(member) == 'table' then
            options[key] = filled(options[key], member)
        end
    end
    return options
end

local function complaint(path, fault, name, position, function_name)
    local argument = path == '' and '#' .. position or name .. path
    if fault then
        return ('bad argument %s to %s (%s)'):format(argument, function_name, fault)
    end
    return ('unexpected argument %s to %s'):format(argument, function_name)
end

-- A number before the qualifiers says how far up the stack the function is.
local function checks(...)
    local skipped = type((...)) == 'number' and 1 or 0
    local level = 1 + (skipped == 1 and (...) or 1)
    -- The locals of the API's own functions would give a sandboxed script the natives. It can replace the methods
    -- of strings, so this calls none.
    local frame = debug.getinfo(level, 'S')
    if not frame or frame.what == 'C' or string.find(frame.source, '^@builtin/') then
        error('checks: it must be called from a function of the script', 2)
    end
    for position = 1, math.huge do
        local qualifier = select(position + skipped, ...)
        local name, value = debug.getlocal(level, position)
        if name == nil and qualifier == nil then
            return
        elseif qualifier == nil then
            error(('checks: argument %q is not checked'):format(name), level)
        elseif name == nil then
            error('checks: excess check, absent argument', level)
        end
        local path, fault = find_fault(value, qualifier)
        if path then
            error(complaint(path, fault, name, position, debug.getinfo(level, 'n').name), level)
        elseif type(qualifier) == 'table' and rawget(globals, '_checks_v2_compatible') then
            debug.setlocal(level, position, filled(value, qualifier))
        end
    end
end

rawset(globals, 'checks', checks)
rawset(globals, 'checkers', checkers)

return setmetatable({checks = checks, _VERSION = '3.3.0'}, {
    -- The tail call leaves no frame, so the levels stay as they are.
    __call = function(_, ...) return checks(...) end,
})
