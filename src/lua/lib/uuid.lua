-- The module uuid. A value holds its bytes in network order.

local native, import = ...
local bytes_of = native.bytes_of
local byte, char, sub = string.byte, string.char, string.sub

local NIL_BYTES = string.rep('\0', 16)
local PATTERN = '^(........)%-(....)%-(....)%-(....)%-(............)$'
local IS_NETWORK_ORDER = {b = true, n = true, network = true, l = false, h = false, host = false}
-- Each has its first byte and its last.
local FIELDS = {
    time_low = {1, 4}, time_mid = {5, 6}, time_hi_and_version = {7, 8}, clock_seq_hi_and_reserved = {9, 9}, clock_seq_low = {10, 10},
}

local function is_uuid(value)
    return native.kind_of(value) == 'uuid'
end

local function random_bytes()
    local bytes = native.random_bytes(16)
    local version, variant = 0x40 + byte(bytes, 7) % 0x10, 0x80 + byte(bytes, 9) % 0x40
    return sub(bytes, 1, 6) .. char(version, byte(bytes, 8), variant) .. sub(bytes, 10)
end

local function text_of(bytes)
    local hex = native.to_hex(bytes)
    return sub(hex, 1, 8) .. '-' .. sub(hex, 9, 12) .. '-' .. sub(hex, 13, 16) .. '-' .. sub(hex, 17, 20) .. '-' .. sub(hex, 21)
end

local function parse(text)
    return (string.find(text, PATTERN) and native.from_hex(table.concat({string.match(text, PATTERN)})))
end

-- Converts between network order and `order`, either way.
local function reordered(bytes, order)
    local is_network = IS_NETWORK_ORDER[order or 'host']
    if is_network == nil then
        error('invalid byteorder, valid is l, b, h, n', 3)
    end
    local a, b, c, d, e, f, g, h = byte(bytes, 1, 8)
    return is_network and bytes or char(d, c, b, a, f, e, h, g) .. sub(bytes, 9)
end

local function own_bytes(self, usage)
    return is_uuid(self) and bytes_of(self) or error('Usage: ' .. usage, 3)
end

local Uuid = {}

function Uuid:str()
    return text_of(own_bytes(self, 'uuid:str()'))
end

function Uuid:bin(order)
    return (reordered(own_bytes(self, 'uuid:bin([byteorder])'), order))
end

function Uuid:isnil()
    return own_bytes(self, 'uuid:isnil()') == NIL_BYTES
end

local function operand(value)
    return is_uuid(value) and bytes_of(value) or type(value) == 'string' and parse(value)
end

local function ordered(value, position)
    return operand(value) or error(('incorrect value to convert to uuid as %d argument'):format(position), 3)
end

import('runtime').define_type('uuid', 'struct tt_uuid', {
    __index = function(self, key)
        local field = FIELDS[key]
        return field and tonumber(native.to_hex(sub(bytes_of(self), field[1], field[2])), 16) or Uuid[key]
    end,
    __tostring = Uuid.str,
    __eq = function(left, right) return operand(left) == operand(right) end,
    __lt = function(left, right) return ordered(left, 1) < ordered(right, 2) end,
    __le = function(left, right) return ordered(left, 1) <= ordered(right, 2) end,
})

local uuid = {NULL = native.new_cdata('uuid', NIL_BYTES), is_uuid = is_uuid}

function uuid.new()
    return native.new_cdata('uuid', random_bytes())
end

function uuid.str()
    return text_of(random_bytes())
end

function uuid.bin(order)
    return (reordered(random_bytes(), order))
end

function uuid.fromstr(text)
    if type(text) ~= 'string' then
        error('fromstr(str)', 2)
    end
    local bytes = parse(text)
    return bytes and native.new_cdata('uuid', bytes)
end

function uuid.frombin(bytes, order)
    if type(bytes) ~= 'string' or #bytes ~= 16 then
        error('frombin(bin, [byteorder])', 2)
    end
    return native.new_cdata('uuid', reordered(bytes, order))
end

return setmetatable(uuid, {__call = uuid.new})
