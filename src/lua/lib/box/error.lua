-- box.error. An error is empty cdata, and its fields are in a table beside it.

local native, import = ...
local runtime = import('runtime')

local codes, names, patterns = {}, {}, {}
for _, entry in ipairs(import('box/codes')) do
    local code, name, pattern = unpack(entry)
    codes[name], names[code], patterns[code] = code, name, pattern
end

-- An error of these types has no code of its own, and gets this one on the wire. Any other gets PROC_LUA.
local WIRE_CODES = {IllegalParams = codes.ILLEGAL_PARAMS, OutOfMemory = codes.MEMORY_ISSUE, SystemError = codes.SYSTEM}
local HAS_CODE = {ClientError = true, CustomError = true, AccessDeniedError = true}
-- These are the keys of one entry in an error stack.
local TYPE, FILE, LINE, MESSAGE, ERRNO, CODE, FIELDS = 0, 1, 2, 3, 4, 5, 6

local errors = {codes = codes}
local fields_of = setmetatable({}, {__mode = 'k'})
local last

local Error = {}

local function is_error(value)
    return fields_of[value] ~= nil
end

-- Gives the first place on the stack that is in a script.
local function caller()
    for level = 3, 12 do
        local info = debug.getinfo(level, 'Sl')
        if info and info.what ~= 'C' and not info.source:find('^@builtin/') then
            return {file = info.short_src, line = info.currentline}
        end
    end
    return {file = '[C]', line = 0}
end

local function create(fields)
    local object = native.new_cdata('error', '')
    fields.code, fields.payload, fields.place = fields.code or 0, fields.payload or {}, fields.place or caller()
    fields_of[object] = fields
    return object
end

function Error:unpack()
    local own = fields_of[self]
    local all = {
        type = self.type, base_type = own.base_type, message = own.message, code = own.code, name = self.name,
        trace = self.trace, errno = self.errno, prev = own.prev,
    }
    for name, value in pairs(own.payload) do
        if all[name] == nil then
            all[name] = value
        end
    end
    return all
end

function Error:raise()
    last = self
    error(self, 0)
end

function Error:match(...)
    return fields_of[self].message:match(...)
end

function Error:set_prev(cause)
    if cause ~= nil and not is_error(cause) then
        errors.illegal('Usage: error1:set_prev(error2)')
    end
    local link = cause
    while link ~= nil do
        if rawequal(link, self) then
            errors.illegal('Cycles are not allowed')
        end
        link = fields_of[link].prev
    end
    fields_of[self].prev = cause ~= nil and cause or nil
end

function Error:__serialize()
    return fields_of[self].message
end

local MEMBERS = {
    type = function(own) return own.payload.custom_type or own.base_type end,
    base_type = function(own) return own.base_type end,
    message = function(own) return own.message end,
    code = function(own) return own.code end,
    remedy = function(own) return own.remedy or own.payload.remedy end,
    prev = function(own) return own.prev end,
    errno = function(own) return own.errno ~= 0 and own.errno or nil end,
    trace = function(own) return {{file = own.place.file, line = own.place.line}} end,
    name = function(own)
        local is_named = HAS_CODE[own.base_type] and own.base_type ~= 'CustomError'
        return own.payload.name or is_named and (not own.is_ad_hoc and names[own.code] or 'UNKNOWN') or nil
    end,
}

runtime.define_type('error', 'struct error', {
    __index = function(self, key)
        local own = fields_of[self]
        if MEMBERS[key] then
            return MEMBERS[key](own)
        end
        local value = Error[key]
        -- A field of its cause is its own too.
        while value == nil and own do
            value, own = own.payload[key], fields_of[own.prev]
        end
        return value
    end,
    __tostring = Error.__serialize,
    __concat = function(left, right)
        return (is_error(left) and left.message or left) .. (is_error(right) and right.message or right)
    end,
})

function errors.typed(base_type, message, errno)
    last = create({base_type = base_type, message = message, errno = errno})
    return last
end

function errors.illegal(message)
    errors.typed('IllegalParams', message):raise()
end

local function with_code(code, ...)
    local arguments, position = {...}, 0
    local message = (patterns[code] or 'Unknown error'):gsub('%%s', function()
        position = position + 1
        if arguments[position] == nil then
            errors.illegal('box.error(): bad arguments')
        end
        return tostring(arguments[position])
    end)
    if code == codes.ILLEGAL_PARAMS then
        return create({base_type = 'IllegalParams', message = message})
    end
    return create({base_type = 'ClientError', code = code, message = message})
end

function errors.raise(code, ...)
    with_code(code, ...):raise()
end

function errors.raise_unless(is_excused, ...)
    if not is_excused then
        errors.raise(...)
    end
end

local function from_options(options)
    local payload = {custom_type = options.type}
    for name, value in pairs(options) do
        if type(name) == 'string' and name ~= 'reason' and (name == 'name' or name == 'remedy' or not MEMBERS[name]) then
            payload[name] = value
        end
    end
    if options.prev ~= nil and not is_error(options.prev) then
        errors.illegal('Invalid argument "prev" (error expected)')
    end
    local code = tonumber(options.code) or 0
    local default = not options.type and (patterns[code] or patterns[codes.UNKNOWN]) or ''
    return create({
        is_ad_hoc = true,
        base_type = options.type and 'CustomError' or 'ClientError',
        code = code,
        message = tostring(options[1] or options.message or options.reason or default),
        payload = payload,
        prev = options.prev,
    })
end

local function new(usage, first, ...)
    if type(first) == 'number' then
        return with_code(first, ...)
    elseif type(first) == 'table' then
        return from_options(first)
    elseif type(first) == 'string' and type((...)) == 'string' then
        return from_options({type = first, reason = string.format(...)})
    end
    errors.illegal(usage .. ': bad arguments')
end

-- Gives the error that stands for whatever has been raised.
function errors.of(raised)
    if is_error(raised) then
        return raised
    elseif raised == 'not enough memory' then
        return errors.typed('OutOfMemory', native.memory_is_full())
    end
    local message = tostring(raised)
    local file, line = message:match('^([^\n]-):(%d+): ')
    return create({base_type = 'LuajitError', message = message, place = file and {file = file, line = tonumber(line)}})
end

local function wire_code(own)
    return (HAS_CODE[own.base_type] or own.code ~= 0) and own.code or WIRE_CODES[own.base_type] or codes.PROC_LUA
end

local function whole_message(own)
    return own.remedy and own.message .. '; ' .. own.remedy or own.message
end

local LENIENT = {encode_use_tostring = true, encode_deep_as_nil = true}

local function encode(object, traceback)
    local stack = {}
    while object ~= nil do
        local own, payload = fields_of[object], {traceback = #stack == 0 and traceback or nil}
        for name, value in pairs(own.payload) do
            payload[name] = value
        end
        table.insert(stack, {
            [TYPE] = own.base_type, [FILE] = own.place.file, [LINE] = math.max(own.place.line, 0), [MESSAGE] = whole_message(own),
            [ERRNO] = own.errno or 0, [CODE] = wire_code(own), [FIELDS] = next(payload) and payload,
        })
        object = own.prev
    end
    return native.encode({[0] = stack}, LENIENT)
end

-- Takes an error stack that has been decoded.
function errors.from_stack(decoded)
    local stack, object = decoded[0], nil
    for position = #stack, 1, -1 do
        local entry = stack[position]
        object = create({
            base_type = entry[TYPE], message = entry[MESSAGE], code = entry[CODE], errno = entry[ERRNO],
            place = entry[FILE] ~= 'lycosa' and {file = entry[FILE], line = entry[LINE]} or nil,
            payload = entry[FIELDS] and setmetatable(entry[FIELDS], nil), prev = object,
        })
    end
    return object
end

function errors.to_wire(object, traceback)
    return wire_code(fields_of[object]), whole_message(fields_of[object]), encode(object, traceback)
end

runtime.hook('encode_error', encode)
runtime.hook('decode_error', function(bytes)
    return errors.from_stack(native.decode(bytes))
end)
runtime.hook('typed_error', errors.typed)
runtime.hook('raised_error', function(bytes)
    last = errors.from_stack(native.decode(bytes))
    local own = fields_of[last]
    -- Scripts compare Tarantool's fixed texts, so a remedy after one of those is kept apart.
    local fixed = patterns[own.code]
    if fixed and own.message:sub(1, #fixed + 2) == fixed .. '; ' then
        own.message, own.remedy = fixed, own.message:sub(#fixed + 3)
    end
    if own.code == codes.ILLEGAL_PARAMS then
        own.base_type = 'IllegalParams'
    end
    own.code = HAS_CODE[own.base_type] and own.code or 0
    return last
end)

-- As in a release build of Tarantool, an injection can be set and has no effect.
local injected = {}
local injection = {
    set = function(name, value)
        injected[name] = value
        return 'ok'
    end,
    get = function(name) return injected[name] end,
}

errors.module = setmetatable({
    injection = injection,
    is = is_error,
    last = function() return last end,
    clear = function() last = nil end,
    new = function(...) return (new('box.error.new()', ...)) end,
    set = function(object)
        last = is_error(object) and object or errors.illegal(('Invalid argument #1 (error expected, got %s)'):format(type(object)))
    end,
}, {
    __call = function(_, ...)
        local first = ...
        if select('#', ...) > 0 then
            Error.raise(is_error(first) and first or new('box.error()', ...))
        elseif last then
            last:raise()
        end
    end,
})
for name, code in pairs(codes) do
    errors.module[name] = code
end

return errors
