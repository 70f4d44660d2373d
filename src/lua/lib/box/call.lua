-- CALL and EVAL. The caller's right has been checked by now.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local is_callable = import('triggers').is_callable
local functions = import('box/objects').functions
local globals = runtime.globals

-- A call of an unknown name waits for up to so many seconds for the script that is still running.
local START_WAIT = 3

local script

local function member(holder, key)
    if type(holder) == 'table' and holder == globals then
        return rawget(holder, key)
    elseif type(holder) == 'table' or type(holder) == 'userdata' or type(holder) == 'cdata' then
        return holder[key]
    end
end

-- Follows a name such as a.b["c"][1]:d. Gives the function, and its object if it is a method.
local function resolve(name)
    local path, method = name:match('^(.*):([^.:%[%]]+)$')
    local value, rest = globals, path or name
    rest = rest:find('^%[') and rest or '.' .. rest
    while rest ~= '' and value ~= nil do
        local key, after = rest:match('^%.([^.:%[]+)(.*)$')
        if not key then
            key, after = select(2, rest:match([=[^%[(["'])(.-)%1%](.*)$]=]))
        end
        if not key then
            key, after = rest:match('^%[(%d+)%](.*)$')
            key = tonumber(key)
        end
        value, rest = key and member(value, key), after
    end
    if method then
        return member(value, method), value
    end
    return value
end

local function await_definition(name)
    local deadline = native.clock(1) + START_WAIT
    while script and script:status() == 'suspended' and not is_callable((resolve(name))) and not native.is_in_txn() do
        if native.clock(1) >= deadline then
            -- It is a script that never ends, so no later call waits for it.
            script = nil
        end
        native.park(0.01)
    end
    return resolve(name)
end

local function call_slowly(name, stored, ...)
    local target, object = stored and import('box/func').body_of(stored), nil
    if not target then
        target, object = resolve(name)
    end
    if not is_callable(target) then
        target, object = await_definition(name)
    end
    if not is_callable(target) then
        errors.raise(errors.codes.NO_SUCH_PROC, name)
    elseif stored and stored.takes_raw_args then
        return target(import('msgpack').object({...}))
    elseif object then
        return target(object, ...)
    end
    return target(...)
end

local function call(name, ...)
    local stored, global = functions[name], rawget(globals, name)
    if type(global) == 'function' and not (stored and (stored.body or stored.takes_raw_args or stored.language ~= 'LUA')) then
        return global(...)
    end
    return call_slowly(name, stored, ...)
end

runtime.hook('call', call)

runtime.hook('stored_function', function(id, ...)
    local stored = functions[id] or errors.raise(errors.codes.NO_SUCH_FUNCTION, id)
    return call_slowly(stored.name, stored, ...)
end)

runtime.hook('eval', function(code, ...)
    local chunk, problem = load(code, '=eval', 't', globals)
    if not chunk then
        error(problem, 0)
    end
    return chunk(...)
end)

return {
    call = call,
    await = function(fiber) script = fiber end,
    -- Each of the host's procedures becomes a global, or a member of one if its name has dots.
    export_procedures = function()
        for _, name in ipairs(native.procedure_names()) do
            local holder, last = globals, name:match('[^.]*$')
            for key in name:gmatch('([^.]*)%.') do
                rawset(holder, key, rawget(holder, key) or {})
                holder = type(holder[key]) == 'table' and holder[key] or {}
            end
            if rawget(holder, last) == nil then
                rawset(holder, last, function(...) return native.run_procedure(name, ...) end)
            end
        end
    end,
}
