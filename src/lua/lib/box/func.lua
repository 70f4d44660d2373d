-- The functions in _func.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local arguments = import('box/arguments')
local system = import('box/system')
local objects = import('box/objects')
local codes = errors.codes

local OPTIONS = {
    setuid = 'boolean', if_not_exists = 'boolean', language = 'string', body = 'string', is_deterministic = 'boolean',
    is_sandboxed = 'boolean', is_multikey = 'boolean', takes_raw_args = 'boolean', comment = 'string',
    param_list = 'table', returns = 'string', exports = 'table', opts = 'table', aggregate = 'string',
}
-- A body with `is_sandboxed` sees only these.
local SANDBOXED = 'assert error ipairs math next pairs pcall print select string table tonumber tostring type unpack xpcall utf8'

local func = {}
local Function = {}
func.metatable = {__index = Function}

function func.describe(row)
    local exports, options = {lua = row[15] == nil, sql = false}, row[16] or {}
    for _, language in ipairs(row[15] or {}) do
        exports[language:lower()] = true
    end
    local fields = {
        id = row[1], name = row[3], setuid = row[4] == 1, language = (row[5] or 'LUA'):upper(), returns = row[9], aggregate = row[10],
        is_deterministic = row[12] or false, exports = exports, comment = row[17] ~= '' and row[17] or nil,
        is_multikey = options.is_multikey or false, takes_raw_args = options.takes_raw_args or false,
    }
    if row[6] and row[6] ~= '' then
        fields.body, fields.is_sandboxed = row[6], row[13] or false
    end
    return fields
end

local function closed_environment()
    local environment = {}
    for member in SANDBOXED:gmatch('%S+') do
        local value = rawget(runtime.globals, member)
        environment[member] = type(value) == 'table' and runtime.globals.table.copy(value) or value
    end
    return environment
end

local function compile(name, body, is_sandboxed)
    local chunk, problem = load('return ' .. body, '=' .. name, 't', is_sandboxed and closed_environment() or runtime.globals)
    local is_run, made = false, problem
    if chunk then
        is_run, made = pcall(chunk)
    end
    if not is_run or type(made) ~= 'function' then
        errors.raise(codes.LOAD_FUNCTION, name, is_run and "given body doesn't define a function" or made)
    end
    return made
end

local compiled = setmetatable({}, {__mode = 'k'})

-- Gives the Lua function that the row's body makes, or nil if it has none.
function func.body_of(object)
    if object.language ~= 'LUA' then
        local advice = ("write '%s' in Lua, or in Rust with Builder::procedure"):format(object.name)
        errors.raise(codes.UNSUPPORTED, 'lycosa', ('functions in %s: %s'):format(object.language, advice))
    elseif not object.body then
        return nil
    end
    local known = compiled[object]
    if not known or known.body ~= object.body or known.is_sandboxed ~= object.is_sandboxed then
        known = {body = object.body, is_sandboxed = object.is_sandboxed, compile(object.name, object.body, object.is_sandboxed)}
        compiled[object] = known
    end
    return known[1]
end

local key_functions = {}

-- This runs in a sandbox of its own.
runtime.hook('index_key', function(serial, tuple, ...)
    key_functions[serial] = key_functions[serial] or compile(...)
    return key_functions[serial](tuple)
end)

function func.create(name, options)
    arguments.check(name, 'name', 'string')
    options = arguments.options(options, OPTIONS)
    if objects.functions[name] then
        return errors.raise_unless(options.if_not_exists, codes.FUNCTION_EXISTS, name)
    end
    local language, now = (options.language or 'LUA'):upper(), os.date('%Y-%m-%d %H:%M:%S')
    if language == 'LUA' and options.body and options.body ~= '' then
        compile(name, options.body, options.is_sandboxed)
    end
    local id = system.next_id(system.vfunc, native.last_id(system.func.id) + 1)
    local flags = system.map(runtime.globals.table.copy(options.opts or {}))
    flags.is_multikey, flags.takes_raw_args = flags.is_multikey or options.is_multikey or nil, options.takes_raw_args or nil
    system.func:insert(system.fitted(system.func, {
        id, system.euid(), name, options.setuid and 1 or 0, language, options.body or '',
        'function', options.param_list or {}, options.returns or 'any', options.aggregate or 'none', 'none',
        options.is_deterministic or false, options.is_sandboxed or false, true, options.exports or {'LUA'}, flags,
        options.comment or '', now, now, {},
    }))
end

function func.drop(key, options)
    options = arguments.options(options, {if_exists = 'boolean'})
    local object = objects.functions[key]
    if not object then
        return errors.raise_unless(options.if_exists, codes.NO_SUCH_FUNCTION, key)
    end
    system.atomically(function()
        system.revoke_all('function', object.id)
        system.func:delete({object.id})
    end)
end

function func.exists(key)
    return objects.functions[key] ~= nil
end

function Function:call(list)
    if type(self) ~= 'table' or not self.name then
        arguments.misused('func', 'call')
    elseif list ~= nil and type(list) ~= 'table' then
        errors.illegal('Usage: func:call(table)')
    end
    return native.call_checked(self.name, import('box/call').call, self.name, unpack(list or {}, 1, table.maxn(list or {})))
end

function Function:drop(options)
    func.drop(self.id, options)
end

return func
