-- The module utf8.

local native = ...
local byte, char = string.byte, string.char

local OUT_OF_STRING = 'position is out of string'
-- This has the least code that needs each number of bytes.
local LEAST_CODE = {0, 0x80, 0x800, 0x10000}

local utf8 = {}

local function checked(text, usage)
    if type(text) ~= 'string' and type(text) ~= 'number' then
        error('Usage: utf8.' .. usage, 3)
    end
    return tostring(text)
end

-- Gives the position after the character, and its code. An invalid one has no code, and takes one byte.
local function decode(text, position)
    local lead = byte(text, position)
    if lead < 0x80 then
        return position + 1, lead
    elseif lead < 0xc0 or lead >= 0xf8 then
        return position + 1
    end
    local width = lead < 0xe0 and 2 or lead < 0xf0 and 3 or 4
    local code = bit.band(lead, bit.rshift(0x7f, width))
    for offset = 1, width - 1 do
        local trail = byte(text, position + offset)
        if not trail or trail < 0x80 or trail >= 0xc0 then
            return position + 1
        end
        code = code * 0x40 + trail - 0x80
    end
    if code < LEAST_CODE[width] or code > 0x10ffff or code >= 0xd800 and code < 0xe000 then
        return position + 1
    end
    return position + width, code
end

local function encode(code)
    local function trail(shift)
        return 0x80 + bit.band(bit.rshift(code, shift), 0x3f)
    end
    if code >= 0 and code < 0x80 then
        return char(code)
    elseif code >= 0 and code < 0x800 then
        return char(0xc0 + bit.rshift(code, 6), trail(0))
    elseif code >= 0 and code < 0x10000 then
        return char(0xe0 + bit.rshift(code, 12), trail(6), trail(0))
    end
    return char(0xf0 + bit.band(bit.rshift(code, 18), 0x0f), trail(12), trail(6), trail(0))
end

local function integer(value, position, name)
    local number = tonumber(value)
    if not number then
        error(("bad argument #%d to '%s' (number expected, got %s)"):format(position, name, type(value)), 3)
    end
    return bit.tobit((math.modf(number)))
end

local function from_start(position, len)
    return position >= 0 and position or math.max(len + position + 1, 0)
end

function utf8.len(text, first, last)
    text = checked(text, 'len(<string>, [i, [j]])')
    first, last = from_start(integer(first or 1, 2, 'len'), #text), from_start(integer(last or -1, 3, 'len'), #text)
    if first < 1 or first > #text + 1 or last > #text then
        return nil, OUT_OF_STRING
    end
    local count = 0
    while first <= last do
        local after, code = decode(text, first)
        if not code then
            return nil, first
        end
        first, count = after, count + 1
    end
    return count
end

function utf8.next(text, position)
    text = checked(text, 'next(<string>, [<byte offset>])')
    position = math.max(from_start(integer(position or 1, 2, 'next'), #text), 1)
    if position <= #text then
        local after, code = decode(text, position)
        if code then
            return after, code
        end
    end
end

-- Gives the position that is `count` characters further on, and how many of them there were.
local function advance(text, position, count)
    local passed = 0
    while passed < count and position <= #text do
        position, passed = decode(text, position), passed + 1
    end
    return position, passed
end

function utf8.sub(text, first, last)
    text = checked(first ~= nil and text, 'sub(<string>, [i, [j]])')
    first, last = integer(first, 2, 'sub'), integer(last or #text, 3, 'sub')
    local len = (first < 0 or last < 0) and select(2, advance(text, 1, #text))
    first, last = math.max(from_start(first, len), 1), from_start(last, len)
    local start = advance(text, 1, first - 1)
    return string.sub(text, start, advance(text, start, last - first + 1) - 1)
end

function utf8.char(...)
    if select('#', ...) == 0 then
        error('Usage: utf8.char(<char code>', 2)
    end
    local characters = {...}
    for position = 1, select('#', ...) do
        characters[position] = encode(integer(characters[position], position, 'char'))
    end
    return table.concat(characters)
end

for _, name in ipairs({'upper', 'lower'}) do
    local convert, usage = native['utf8_' .. name], name .. '(<string>)'
    utf8[name] = function(text)
        return convert(checked(text, usage))
    end
end

for name, ignores_case in pairs({cmp = false, casecmp = true}) do
    local usage = name .. '(<string1>, <string2>)'
    utf8[name] = function(left, right)
        return native.utf8_compare(checked(left, usage), checked(right, usage), ignores_case)
    end
end

for _, name in ipairs({'isalpha', 'isdigit', 'islower', 'isupper'}) do
    local test = native['utf8_' .. name]
    utf8[name] = function(text)
        if type(text) == 'nil' then
            error(('Usage: utf8.%s(<string> or <one symbol code>)'):format(name), 2)
        end
        return test(type(text) == 'string' and text or encode(integer(text, 1, name)))
    end
end

return utf8
