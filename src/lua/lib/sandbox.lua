-- Closes the host to clients' code, on a node that has no script of the operator's.

local _, import = ...
local runtime = import('runtime')
local loader = import('loader')
local globals = runtime.globals

local function refusal(what)
    return ('%s is not available, since the node has no script; start it with --app to allow that'):format(what)
end

local function refuse(what)
    return function()
        error(refusal(what), 2)
    end
end

-- Gives a library that has only the members of `kept`.
local function reduced(name, kept)
    local library = {}
    for member, value in pairs(globals[name]) do
        library[member] = type(value) == 'function' and refuse(name .. '.' .. member) or nil
    end
    for _, member in ipairs(kept) do
        library[member] = globals[name][member]
    end
    globals[name] = library
end

reduced('io', {})
reduced('os', {'clock', 'date', 'difftime', 'time'})
reduced('debug', {'traceback'})
reduced('jit', {'arch', 'os', 'status', 'version', 'version_num'})
reduced('package', {})
-- A finalizer could run for ever, since nothing can interrupt one.
for _, name in ipairs({'dofile', 'loadfile', 'module', 'newproxy'}) do
    globals[name] = refuse(name)
end

-- Bytecode can reach any memory.
local guarded_load = globals.load
function globals.load(chunk, name, _, ...)
    return guarded_load(chunk, name, 't', ...)
end
globals.loadstring = globals.load

-- The API's own functions, and their environment, must stay out of reach.
local function function_of(subject)
    if type(subject) == 'function' then
        return subject
    end
    local level = tonumber(subject or 1)
    return assert(level and level >= 1 and debug.getinfo(level + 2, 'f'), 'invalid level').func
end

local function is_internal(subject)
    return debug.getinfo(subject, 'S').source:find('^@builtin/') or getfenv(subject) == runtime.environment
end

function globals.getfenv(subject)
    local found = subject ~= 0 and function_of(subject)
    return found and not is_internal(found) and getfenv(found) or globals
end

function globals.setfenv(subject, environment)
    local found = function_of(subject)
    if is_internal(found) then
        error("'setfenv' cannot change the environment of a built-in function", 2)
    end
    return (setfenv(found, environment))
end

function globals.print(...)
    local words = {}
    for position = 1, select('#', ...) do
        words[position] = tostring((select(position, ...)))
    end
    import('log').info('%s', table.concat(words, '\t'))
end

local loaded, preload = {tarantool = loader.about, _G = globals}, {}
for _, name in ipairs({'bit', 'coroutine', 'debug', 'io', 'jit', 'math', 'os', 'package', 'string', 'table'}) do
    loaded[name] = globals[name]
end
loaded['table.new'], loaded['table.clear'] = import('table.new'), import('table.clear')
globals.package.loaded, globals.package.preload = loaded, preload

function globals.require(name)
    if loaded[name] == nil and preload[name] then
        loaded[name] = preload[name](name) or loaded[name] or true
    elseif loaded[name] == nil then
        loaded[name] = import(loader.modules[name] or error(refusal(("module '%s'"):format(name)), 2))
    end
    return loaded[name]
end
