local msgpack = require('msgpack')

local function hex(...)
    local all = {}
    for position = 1, select('#', ...) do
        all[position] = msgpack.encode((select(position, ...))):gsub('.', function(byte) return ('%02x'):format(byte:byte()) end)
    end
    return all
end

local function round_trip(value)
    return (msgpack.decode(msgpack.encode(value)))
end

case('scalars', function() return hex(nil, box.NULL, true, false, '', ('a'):rep(32), 1.5, 1 / 0) end)
case('integers', function() return hex(0, 127, 128, 65536, 2 ^ 32, -1, -33, -2 ^ 31 - 1, 2 ^ 63, 2 ^ 64, 1LL, -1ULL) end)
case('wide integers come back as cdata', function() return round_trip({1e14 - 1, 1e14, -1e14, 1 - 1e14, 2 ^ 53, 5ULL, -1ULL}) end)
case('arrays and maps', function()
    return hex({}, {1, nil, 3}, {[20] = 1}, {a = 1}, {[0] = 1}, setmetatable({}, msgpack.map_mt), setmetatable({1}, {__serialize = 'map'}))
end)
case('a decoded table keeps its kind', function()
    return hex(msgpack.decode('\x80'), (msgpack.decode('\x90'))), getmetatable(round_trip({a = 1})).__serialize, round_trip({1, nil, 3})
end)
case('__serialize', function()
    return round_trip(setmetatable({}, {__serialize = function() return {1} end})), round_trip({box.tuple.new({1, {2}})})
end)
case('what cannot be encoded', function()
    local loop = {}
    loop[1] = loop
    return (pcall(msgpack.encode, print)), try(msgpack.encode), (pcall(msgpack.encode, loop))
end)
case('positions', function()
    return {msgpack.decode('\1\2')}, {msgpack.decode('\1\2', 2)}, {msgpack.decode_unchecked('\1\2')}, try(msgpack.decode, '\1', 5)
end)
case('what cannot be decoded', function()
    return (pcall(msgpack.decode, '\x92\1')), (pcall(msgpack.decode, '')), try(msgpack.decode, 1), try(msgpack.decode)
end)
case('an instance has its own options', function()
    local own = msgpack.new()
    own.cfg({encode_invalid_as_nil = true, encode_max_depth = 1, encode_deep_as_nil = true, encode_invalid_numbers = false})
    return own.encode({print, {1}}), own.cfg.encode_max_depth, msgpack.cfg.encode_max_depth, own.NULL == nil
end)
case3('objects', function()
    local object = msgpack.object({1, {a = false}, false})
    return msgpack.is_object(object), msgpack.is_object({}), object:decode(), object[1], object[2], object[3], object:get(4),
        msgpack.object({a = false}).a, hex({object}), box.tuple.new(object), (pcall(msgpack.object_from_raw, '\1\2'))
end)
case3('the iterator of an object', function()
    local cursor = msgpack.object({1, {a = 2}, {3}, 4, 5}):iterator()
    return cursor:decode_array_header(), cursor:decode(), try(cursor.decode_array_header, cursor), cursor:decode_map_header(),
        cursor:skip(), cursor:decode(), cursor:take():decode(), cursor:take_array(2):decode(), try(cursor.decode, cursor)
end)
