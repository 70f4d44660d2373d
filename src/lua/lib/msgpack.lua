-- The module msgpack. It works on strings, and takes no buffers of the FFI.

local native, import = ...
local runtime = import('runtime')

local Object = {}

local function is_object(value)
    return native.kind_of(value) == 'object'
end

function Object:decode()
    return (native.decode(native.bytes_of(self)))
end

function Object:get(key)
    local value = self:decode()
    if type(value) ~= 'table' then
        error('not an array or map', 2)
    end
    return value[key]
end

-- Gives the count and the next position, if an array or a map begins at `position`.
local function header(bytes, position, short, long)
    local marker, count = bytes:byte(position), 0
    local width = marker == long and 2 or marker == long + 1 and 4
    if marker and marker >= short and marker < short + 16 then
        return marker - short, position + 1
    elseif not width or position + width > #bytes then
        error('unexpected msgpack type', 3)
    end
    for offset = 1, width do
        count = 256 * count + bytes:byte(position + offset)
    end
    return count, position + 1 + width
end

local function array_header(bytes, position) return header(bytes, position, 0x90, 0xdc) end
local function map_header(bytes, position) return header(bytes, position, 0x80, 0xde) end

function Object:iterator()
    local bytes, position, iterator = native.bytes_of(self), 1, {}
    local function step(read)
        if position > #bytes then
            error('iteration ended', 3)
        end
        local value
        value, position = read(bytes, position)
        return value
    end
    function iterator.decode_array_header() return step(array_header) end
    function iterator.decode_map_header() return step(map_header) end
    function iterator.decode() return step(native.decode) end
    function iterator.take() return step(native.decode_object) end
    function iterator.skip() step(native.decode_object) end
    function iterator.take_array(_, count)
        local items = {}
        for number = 1, count do
            items[number] = step(native.decode_object)
        end
        return (native.decode_object(native.encode(items)))
    end
    return iterator
end

runtime.define_type('object', 'struct msgpack_object', {
    __index = function(self, key)
        if Object[key] or key == '__serialize' then
            return Object[key]
        end
        return self:get(key)
    end,
    __tostring = function() return 'msgpack.object' end,
})

local function object_from_raw(bytes)
    local object, after = native.decode_object(bytes)
    if after <= #bytes then
        error('msgpack.object_from_raw: invalid MsgPack', 2)
    end
    return object
end

return import('serializer').new(function(msgpack)
    function msgpack.encode(...)
        if select('#', ...) == 0 then
            error('msgpack.encode: a Lua object expected', 2)
        elseif select(2, ...) ~= nil then
            error('msgpack.encode: lycosa gives a string, and writes to no buffer', 2)
        end
        return native.encode(..., msgpack.cfg)
    end

    function msgpack.decode(bytes, position)
        if type(bytes) ~= 'string' then
            error("msgpack.decode: a Lua string or 'char *' expected", 2)
        end
        return native.decode(bytes, position, msgpack.cfg)
    end

    function msgpack.object(value)
        return object_from_raw(native.encode(value, msgpack.cfg))
    end

    msgpack.decode_unchecked, msgpack.object_from_raw, msgpack.is_object = msgpack.decode, object_from_raw, is_object
end)
