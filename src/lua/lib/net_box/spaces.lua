-- The spaces and indexes of a remote node.

local native, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local wire = import('net_box/wire')
local kind, key = wire.kind, wire.key

local NO_LIMIT = 0xffffffff
local ITERATORS = {
    EQ = 0, REQ = 1, ALL = 2, LT = 3, LE = 4, GE = 5, GT = 6, BITS_ALL_SET = 7, BITS_ANY_SET = 8, BITS_ALL_NOT_SET = 9,
    OVERLAPS = 10, NEIGHBOR = 11, NP = 12, PP = 13,
}

local Space, Index = {}, {}

local function key_of(value)
    if value == nil then
        return {}
    end
    local is_list = type(value) == 'table' or native.kind_of(value) == 'tuple' or native.kind_of(value) == 'object'
    return is_list and value or {value}
end

local function iterator_of(options, parts)
    local given = options.iterator
    if given == nil then
        return type(parts) == 'table' and #parts == 0 and ITERATORS.ALL or ITERATORS.EQ
    end
    return type(given) == 'number' and given or ITERATORS[tostring(given):upper()] or errors.raise(errors.codes.ITERATOR_TYPE, given)
end

-- Sends a request whose reply has one tuple at most.
local function request_one(space, request_kind, body, options)
    body[key.SPACE_ID] = space.id
    return space._remote:_request(request_kind, body, options, function(reply)
        local tuples = reply:tuples(space._tuple_format)
        if tuples[2] then
            errors.raise(errors.codes.MORE_THAN_ONE_TUPLE)
        end
        if tuples[1] and options and options.return_raw then
            return import('msgpack').object(tuples[1])
        end
        return tuples[1]
    end)
end

local function selection(index, parts, iterator, limit)
    return {[key.SPACE_ID] = index.space.id, [key.INDEX_ID] = index.id, [key.KEY] = parts, [key.ITERATOR] = iterator, [key.LIMIT] = limit}
end

local function first_of(iterator, limit)
    return function(self, value, options)
        return request_one(self.space, kind.SELECT, selection(self, key_of(value), iterator, limit), options)
    end
end
Index.get, Index.min, Index.max = first_of(ITERATORS.EQ, 2), first_of(ITERATORS.GE, 1), first_of(ITERATORS.LE, 1)

function Index:select(value, options)
    options = type(options) == 'string' and {iterator = options} or options or {}
    local space, parts, after = self.space, key_of(value), options.after
    local body = selection(self, parts, iterator_of(options, parts), options.limit or NO_LIMIT)
    body[key.OFFSET], body[key.FETCH_POSITION] = options.offset or 0, options.fetch_pos or nil
    if after ~= nil and after ~= '' then
        body[type(after) == 'string' and key.AFTER_POSITION or key.AFTER_TUPLE] = after
    end
    local result = space._remote:_request(kind.SELECT, body, options, function(reply)
        local tuples = options.return_raw and reply:raw() or reply:tuples(space._tuple_format)
        return options.fetch_pos and {tuples, reply:get(key.POSITION)} or tuples
    end)
    if options.fetch_pos and not options.is_async then
        return result[1], result[2]
    end
    return result
end

function Index:count(value, options)
    local name = ('box.space.%s.index.%s:count'):format(self.space.name, self.name)
    local body = {[key.FUNCTION_NAME] = name, [key.TUPLE] = {key_of(value), {iterator = options and options.iterator}}}
    return self.space._remote:_request(kind.CALL, body, options, function(reply) return reply:values()[1] end)
end

function Index:delete(value, options)
    return request_one(self.space, kind.DELETE, {[key.INDEX_ID] = self.id, [key.KEY] = key_of(value)}, options)
end

function Index:update(value, operations, options)
    local body = {[key.INDEX_ID] = self.id, [key.KEY] = key_of(value), [key.TUPLE] = operations, [key.INDEX_BASE] = 1}
    return request_one(self.space, kind.UPDATE, body, options)
end

function Space:insert(tuple, options) return request_one(self, kind.INSERT, {[key.TUPLE] = tuple}, options) end
function Space:replace(tuple, options) return request_one(self, kind.REPLACE, {[key.TUPLE] = tuple}, options) end

function Space:upsert(tuple, operations, options)
    return request_one(self, kind.UPSERT, {[key.TUPLE] = tuple, [key.OPERATIONS] = operations, [key.INDEX_BASE] = 1}, options)
end

function Space:format(format)
    if format ~= nil then
        errors.raise(errors.codes.UNSUPPORTED, 'net.box', 'setting space format')
    end
    return self._format
end

for _, name in ipairs({'select', 'get', 'delete', 'update'}) do
    Space[name] = function(self, ...)
        -- Without an index the server says what is wrong.
        return Index[name](self.index[0] or {id = 0, space = self}, ...)
    end
end

-- Each method checks for the colon, and gives nothing rather than a nil, as on a local space.
local function metatable_of(noun, methods, shown)
    local metatable = {__index = {}}
    local function trimmed(...)
        if (...) ~= nil then
            return ...
        end
    end
    for name, method in pairs(methods) do
        metatable.__index[name] = function(self, ...)
            return trimmed(method(getmetatable(self) == metatable and self or arguments.misused(noun, name), ...))
        end
    end
    function metatable.__serialize(self)
        local fields = {}
        for _, name in ipairs(shown) do
            fields[name] = self[name]
        end
        return fields
    end
    return metatable
end
local space_mt = metatable_of('space', Space, {'id', 'name', 'engine', 'field_count', 'temporary', 'is_sync', 'index'})
local index_mt = metatable_of('index', Index, {'id', 'name', 'type', 'unique', 'parts'})

local function parts_of(definition, collations)
    local parts = {}
    for position, part in ipairs(definition) do
        parts[position] = {
            fieldno = (part.field or part[1]) + 1, type = part.type or part[2], is_nullable = part.is_nullable or false,
            exclude_null = part.exclude_null or false, collation = collations[part.collation], path = part.path,
        }
    end
    return parts
end

-- Gives the spaces by their ids and names. `remote` is a connection or a stream, and `schema` has the rows of the views.
local function build(remote, schema)
    local spaces, collations = {}, {}
    for _, row in ipairs(schema.collations) do
        collations[row[1]] = row[2]
    end
    for _, row in ipairs(schema.spaces) do
        local id, _, name, engine, field_count, flags, format = unpack(row)
        spaces[id] = setmetatable({
            id = id, name = name, engine = engine, field_count = field_count, enabled = true, index = {},
            temporary = flags.temporary == true or (flags.type or 'normal') ~= 'normal', is_sync = flags.is_sync == true,
            _remote = remote, _format = format, _tuple_format = wire.format_of(format),
        }, space_mt)
        spaces[name] = spaces[id]
    end
    for _, row in ipairs(schema.indexes) do
        local space_id, id, name, index_type, options, parts = unpack(row)
        local space = spaces[space_id]
        if space then
            space.index[id] = setmetatable({
                id = id, name = name, type = index_type:upper(), unique = options.unique ~= false,
                parts = parts_of(parts, collations), space = space,
            }, index_mt)
            space.index[name] = space.index[id]
        end
    end
    return spaces
end

return {build = build}
