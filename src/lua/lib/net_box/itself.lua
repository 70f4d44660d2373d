-- net.box.self, which looks like a connection and runs everything in the calling fiber.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local globals = runtime.globals

local function yes() return true end
local function nothing() end

local itself = {ping = yes, is_connected = yes, wait_connected = yes, close = nothing, reload_schema = nothing}

function itself:timeout()
    return self
end

-- The results are copied, as they would be by a connection.
local function finish(is_done, ...)
    if not is_done then
        local failure = ...
        if native.is_in_txn() then
            globals.box.rollback()
        end
        error(errors.module.is(failure) and failure or errors.module.new(errors.codes.PROC_LUA, tostring(failure)), 0)
    end
    local results = {...}
    for position = 1, select('#', ...) do
        local value = results[position]
        if native.kind_of(value) ~= 'tuple' then
            results[position] = native.decode(native.encode(value))
        end
    end
    return unpack(results, 1, select('#', ...))
end

local function arguments_of(arguments, options)
    if options and options.is_async then
        error('conn.self does not support is_async', 3)
    end
    arguments = native.decode(native.encode(arguments or {}))
    return unpack(arguments)
end

function itself.call(_, name, arguments, options)
    return finish(pcall(import('box/call').call, tostring(name), arguments_of(arguments, options)))
end

function itself.eval(_, code, arguments, options)
    local chunk, problem = load(code, code, 't', globals)
    if not chunk then
        errors.raise(errors.codes.PROC_LUA, problem)
    end
    return finish(pcall(chunk, arguments_of(arguments, options)))
end

function itself.watch(_, ...) return globals.box.watch(...) end
function itself.watch_once(_, name) return globals.box.watch_once(name) end

return setmetatable(itself, {
    __index = function(_, name)
        return name == 'space' and globals.box.space or nil
    end,
})
