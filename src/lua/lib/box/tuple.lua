-- box.tuple.

local native, import = ...
local runtime = import('runtime')
local arguments = import('box/arguments')
local fields_of, new_tuple, is_same = native.tuple_fields, native.tuple_new, native.tuple_is_same

local Tuple = {bsize = native.tuple_size}

local function is_tuple(value)
    return native.kind_of(value) == 'tuple'
end

local function or_null(value)
    if value == nil then
        return runtime.NULL
    end
    return value
end

local names_by_format = setmetatable({}, {
    __index = function(cache, format)
        cache[format] = native.format_names(format)
        return cache[format]
    end,
})

local function names_of(tuple)
    return names_by_format[native.tuple_format(tuple)]
end

function Tuple:totable(first, last)
    if not is_tuple(self) then
        error('Usage: tuple:totable([from[, to]])', 2)
    end
    local fields = fields_of(self)
    if first == nil and last == nil then
        return fields
    end
    if first ~= nil and first < 1 then
        error('tuple.totable: invalid second argument', 2)
    elseif last ~= nil and last < 1 then
        error('tuple.totable: invalid third argument', 2)
    end
    return setmetatable({unpack(fields, first or 1, math.min(last or #fields, #fields))}, runtime.array_mt)
end

function Tuple:unpack(first, last)
    return unpack(Tuple.totable(self, first, last))
end

-- The offsets count from 0, or from the end if they are negative.
function Tuple:slice(start, stop)
    if type(start) ~= 'number' then
        error('tuple.slice(): bad arguments', 2)
    end
    local fields = fields_of(self)
    local function absolute(offset) return offset < 0 and #fields + offset or offset end
    start, stop = absolute(start), absolute(stop or #fields)
    if start < 0 or start >= #fields then
        error('tuple.slice(): start >= field count', 2)
    elseif stop <= 0 or stop > #fields then
        error('tuple.slice(): end > field count', 2)
    elseif stop <= start then
        error('tuple.slice(): start must be less than end', 2)
    end
    return unpack(fields, start + 1, stop)
end

function Tuple:tomap(options)
    if options ~= nil and type(options) ~= 'table' then
        error('Usage: tuple:tomap(opts)', 2)
    end
    local fields, map = fields_of(self), {}
    if not (options and options.names_only) then
        for position = 1, #fields do
            map[position] = fields[position]
        end
    end
    for position, name in ipairs(names_of(self)) do
        map[name] = fields[position]
    end
    return map
end

local function step(fields, position)
    if position < #fields then
        return position + 1, fields[position + 1]
    end
end

function Tuple:pairs(position)
    return import('fun').wrap(step, fields_of(self), position or 0)
end
Tuple.ipairs = Tuple.pairs

function Tuple:next(position)
    position = position or 0
    if position >= #self then
        return nil
    end
    return position + 1, or_null(self[position + 1])
end

function Tuple:findall(...)
    local skipped, wanted, found = select('#', ...) > 1 and (...) or 0, select(-1, ...), {}
    for position, field in Tuple.pairs(self, skipped) do
        if field == wanted then
            table.insert(found, position)
        end
    end
    return found
end

function Tuple:find(...)
    return Tuple.findall(self, ...)[1]
end

function Tuple:transform(start, count, ...)
    if start == nil or count == nil then
        error('tuple.transform(): bad arguments', 2)
    end
    local fields, result, inserted = fields_of(self), {}, {...}
    if start == 0 or -start > #fields then
        error('tuple.transform(): offset is out of bound', 2)
    elseif count < 0 then
        error('tuple.transform(): len is negative', 2)
    end
    start = math.min(start < 0 and #fields + start + 1 or start, #fields + 1)
    for position = 1, start - 1 do
        result[position] = fields[position]
    end
    for position = 1, select('#', ...) do
        result[#result + 1] = or_null(inserted[position])
    end
    for position = start + count, #fields do
        result[#result + 1] = fields[position]
    end
    return new_tuple(result)
end

for name, skips_failures in pairs({update = false, upsert = true}) do
    Tuple[name] = function(self, operations)
        if not is_tuple(self) or type(operations) ~= 'table' then
            error(('Usage: tuple:%s({ { op, field, arg}+ })'):format(name), 2)
        end
        return native.tuple_update(self, operations, skips_failures)
    end
end

function Tuple:format()
    local format = {}
    for position, name in ipairs(names_of(self)) do
        format[position] = {name = name}
    end
    return format
end

Tuple.__serialize = fields_of

-- Splits the first step off a JSON path.
local function split(path)
    local number, rest = path:match('^%[(%d+)%](.*)$')
    if number then
        return tonumber(number), rest
    end
    local _, quoted, after = path:match([=[^%[(["'])(.-)%1%](.*)$]=])
    if quoted then
        return quoted, after
    end
    return path:match('^%.?([^.%[%]]+)(.*)$')
end

-- It is called for a name that is no field's.
runtime.hook('tuple_member', function(tuple, name)
    local method = Tuple[name]
    if method or not name:find('[.%[]') then
        return method
    end
    local value, rest = Tuple.tomap(tuple), name
    while rest ~= '' do
        local key
        key, rest = split(rest)
        if key == nil or type(value) ~= 'table' then
            return nil
        end
        value = value[key]
    end
    -- A name or a path gives nil for box.NULL.
    if value ~= nil then
        return value
    end
end)

runtime.define_type('tuple', 'struct tuple', {
    __index = native.tuple_member,
    __len = native.tuple_len,
    __pairs = Tuple.pairs,
    __ipairs = Tuple.pairs,
    __eq = function(left, right)
        return type(left) == 'cdata' and type(right) == 'cdata' and is_same(left, right)
    end,
    __tostring = function(tuple)
        return (import('yaml').encode(tuple):gsub('^%-%-%-%s*', ''):gsub('%s*%.%.%.\n$', ''):gsub('\n%s+', ' '))
    end,
})
import('ffi').cdef('typedef struct tuple box_tuple_t;')

local function names_in(format)
    local names = {}
    for position, field in ipairs(format) do
        names[position] = field.name or field[1]
    end
    return names
end

-- A format is the list of its fields.
local format_mt = {__index = {}, __tostring = function() return 'box.tuple.format' end}

function format_mt.__index:totable()
    return {unpack(self)}
end

local function of_values(...)
    local fields = {...}
    for position = 1, select('#', ...) do
        fields[position] = or_null(fields[position])
    end
    return new_tuple(fields)
end

-- It takes the fields and perhaps options, or, as the second release did, each field as an argument.
local function new(...)
    local first, options = ...
    local is_whole = type(first) == 'table' or is_tuple(first)
    if is_whole and select('#', ...) <= 2 and (options == nil or type(options) == 'table') then
        local format = options ~= nil and arguments.options(options, {format = 'table'}).format
        return new_tuple(first, format and native.format_of_names(names_in(format)))
    elseif type(first) == 'nil' and select('#', ...) == 1 then
        return new_tuple({})
    end
    return of_values(...)
end

local module = {
    new = new,
    is = is_tuple,
    format = {
        new = function(fields) return setmetatable({unpack(fields)}, format_mt) end,
        is = function(value) return getmetatable(value) == format_mt end,
    },
}
-- A field hides the method of its name, so the methods are here too.
for name, method in pairs(Tuple) do
    if not module[name] and name ~= '__serialize' then
        module[name] = method
    end
end

return module
