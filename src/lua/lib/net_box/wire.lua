-- The numbers of the binary protocol, and turning its replies into Lua values.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')

local wire = {
    kind = {
        OK = 0, SELECT = 1, INSERT = 2, REPLACE = 3, UPDATE = 4, DELETE = 5, EVAL = 8, UPSERT = 9, CALL = 10,
        BEGIN = 14, COMMIT = 15, ROLLBACK = 16, PING = 64, ID = 73, WATCH = 74, UNWATCH = 75, EVENT = 76,
        WATCH_ONCE = 77, CHUNK = 128, ERROR = 0x8000,
    },
    key = {
        KIND = 0x00, SYNC = 0x01, SCHEMA_VERSION = 0x05, STREAM_ID = 0x0a, SPACE_ID = 0x10, INDEX_ID = 0x11, LIMIT = 0x12,
        OFFSET = 0x13, ITERATOR = 0x14, INDEX_BASE = 0x15, FETCH_POSITION = 0x1f, KEY = 0x20, TUPLE = 0x21, FUNCTION_NAME = 0x22,
        EXPRESSION = 0x27, OPERATIONS = 0x28, AFTER_POSITION = 0x2e, AFTER_TUPLE = 0x2f, DATA = 0x30, MESSAGE = 0x31,
        POSITION = 0x35, ERROR = 0x52, VERSION = 0x54, FEATURES = 0x55, TIMEOUT = 0x56, EVENT_KEY = 0x57, EVENT_DATA = 0x58,
        ISOLATION = 0x59, TUPLE_FORMATS = 0x60, IS_SYNC = 0x61,
    },
    -- These are in the order of their numbers.
    FEATURES = {
        [0] = 'streams', 'transactions', 'error_extension', 'watchers', 'pagination', 'space_and_index_names', 'watch_once',
        'dml_tuple_extension', 'call_ret_tuple_extension', 'call_arg_tuple_extension', 'fetch_snapshot_cursor', 'is_sync',
        'insert_arrow',
    },
}
local key, array_mt, map_mt = wire.key, runtime.array_mt, runtime.map_mt

local ARRAY, MAP = {short = 0x90, long = 0xdc}, {short = 0x80, long = 0xde}
local EXT_TUPLE = 7
-- This is how far the type of an extension is from its marker.
local EXT_TYPE_OFFSETS = {[0xc7] = 2, [0xc8] = 3, [0xc9] = 5, [0xd4] = 1, [0xd5] = 1, [0xd6] = 1, [0xd7] = 1, [0xd8] = 1}

function wire.encode(kind, sync, stream_id, body)
    return native.encode({[key.KIND] = kind, [key.SYNC] = sync, [key.STREAM_ID] = stream_id}) .. native.encode(setmetatable(body, map_mt))
end

-- Gives the count and the position of the first item, if such a container begins at `position`.
local function container(bytes, position, markers)
    local marker = bytes:byte(position)
    if marker >= markers.short and marker < markers.short + 16 then
        return marker - markers.short, position + 1
    end
    local width, count = marker == markers.long and 2 or marker == markers.long + 1 and 4, 0
    for offset = 1, width or 0 do
        count = 256 * count + bytes:byte(position + offset)
    end
    return width and count, width and position + 1 + width
end

-- Takes a space's format, or any list of fields that have names.
function wire.format_of(fields)
    local names = {}
    for position, field in ipairs(fields) do
        names[position] = field.name
    end
    return native.format_of_names(names)
end

-- A tuple is made of its own bytes, so that a whole double stays a double.
local function decode_tuple(bytes, position, format)
    local object, after = native.decode_object(bytes, position)
    return native.tuple_new(object, format), after
end

-- The codec would drop the formats of the tuples in a value.
local function decode_with_formats(bytes, position, formats)
    local offset = EXT_TYPE_OFFSETS[bytes:byte(position)]
    if offset and bytes:byte(position + offset) == EXT_TUPLE then
        local id, start = native.decode(bytes, position + offset + 1)
        return decode_tuple(bytes, start, formats[id])
    end
    local items, first_item = container(bytes, position, ARRAY)
    local pairs_count, first_pair = container(bytes, position, MAP)
    if not items and not pairs_count then
        return native.decode(bytes, position)
    end
    local result = setmetatable({}, items and array_mt or map_mt)
    position = first_item or first_pair
    for index = 1, items or pairs_count do
        local name = index
        if not items then
            name, position = decode_with_formats(bytes, position, formats)
        end
        result[name], position = decode_with_formats(bytes, position, formats)
    end
    return result, position
end

-- A reply's body, as the position of each key's value in its frame.
local Body = {}
Body.__index = Body

-- Gives the header, and the body.
function wire.decode(frame)
    local header, position = native.decode(frame)
    local body, count = setmetatable({frame = frame}, Body), 0
    if position <= #frame then
        count, position = container(frame, position, MAP)
    end
    for remaining = count, 1, -1 do
        local name, start = native.decode(frame, position)
        body[name] = start
        position = remaining > 1 and select(2, native.decode_object(frame, start))
    end
    return header, body
end

function Body:get(name)
    if self[name] then
        return (native.decode(self.frame, self[name]))
    end
end

-- Gives the data as a msgpack object.
function Body:raw()
    return self[key.DATA] and (native.decode_object(self.frame, self[key.DATA]))
end

-- Gives the results of a call.
function Body:values()
    local formats = self:get(key.TUPLE_FORMATS)
    if not formats or next(formats) == nil then
        return self:get(key.DATA) or {}
    end
    for id, fields in pairs(formats) do
        formats[id] = wire.format_of(fields)
    end
    return (decode_with_formats(self.frame, self[key.DATA], formats))
end

function Body:tuples(format)
    local tuples, count, position = setmetatable({}, array_mt), container(self.frame, self[key.DATA], ARRAY)
    for index = 1, count do
        tuples[index], position = decode_tuple(self.frame, position, format)
    end
    return tuples
end

function wire.error(code, message)
    return errors.module.new({code = code, reason = message})
end

function Body:error(kind)
    local stack = self:get(key.ERROR)
    return stack and errors.from_stack(stack) or wire.error(kind - wire.kind.ERROR, self:get(key.MESSAGE))
end

return wire
