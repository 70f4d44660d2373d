-- What Tarantool adds to the library string.

local native = ...
local byte, find, rep, sub = string.byte, string.find, string.rep, string.sub

local strings = {}

local function refuse(name, position, expected, found, level)
    error(("bad argument #%d to 'string.%s' (%s expected, got %s)"):format(position, name, expected, found), level or 3)
end

local function check(is_valid, name, position, expected, value)
    if not is_valid then
        refuse(name, position, expected, type(value), 4)
    end
end

local function split_at_spaces(text, max)
    local parts, start = {}, find(text, '%S')
    while start do
        local gap = #parts < max and find(text, '%s', start)
        parts[#parts + 1] = sub(text, start, gap and gap - 1 or -1)
        start = gap and find(text, '%S', gap)
    end
    return parts
end

function strings.split(text, separator, max)
    check(type(text) == 'string', 'split', 1, 'string', text)
    check(separator == nil or type(separator) == 'string', 'split', 2, 'string', separator)
    check(max == nil or type(max) == 'number' and max >= 0, 'split', 3, 'positive integer', max)
    max = max ~= nil and max or #text
    if separator == nil then
        return split_at_spaces(text, max)
    elseif separator == '' then
        refuse('split', 2, 'non-empty string', 'empty string')
    end
    local parts, start = {}, 1
    repeat
        local found = #parts < max and find(text, separator, start, true)
        parts[#parts + 1] = sub(text, start, found and found - 1 or -1)
        start = found and found + #separator
    until not start
    return parts
end

local function set_of(characters)
    local set = {}
    for position = 1, #characters do
        set[byte(characters, position)] = true
    end
    return set
end

local SPACES = set_of(' \t\n\v\f\r')

for name, ends in pairs({strip = {left = true, right = true}, lstrip = {left = true}, rstrip = {right = true}}) do
    strings[name] = function(text, characters)
        check(type(text) == 'string', name, 1, 'string', text)
        check(characters == nil or type(characters) == 'string', name, 2, 'string', characters)
        local stripped, first, last = characters ~= nil and set_of(characters) or SPACES, 1, #text
        while ends.left and first <= last and stripped[byte(text, first)] do
            first = first + 1
        end
        while ends.right and first <= last and stripped[byte(text, last)] do
            last = last - 1
        end
        return sub(text, first, last)
    end
end

-- Each has the share of the padding that goes before the text.
for name, share in pairs({ljust = 0, center = 0.5, rjust = 1}) do
    strings[name] = function(text, width, filler)
        check(type(text) == 'string', name, 1, 'string', text)
        check(type(width) == 'number' and width >= 0, name, 2, 'positive integer', width)
        check(filler == nil or type(filler) == 'string' and #filler == 1, name, 3, 'char', filler)
        local padding = math.max(width - #text, 0)
        local before = math.floor(padding * share)
        filler = filler ~= nil and filler or ' '
        return rep(filler, before) .. text .. rep(filler, padding - before)
    end
end

for name, is_suffix in pairs({startswith = false, endswith = true}) do
    strings[name] = function(text, part, first, last)
        check(type(text) == 'string', name, 1, 'string', text)
        check(type(part) == 'string', name, 2, 'string', part)
        check(first == nil or type(first) == 'number', name, 3, 'integer', first)
        check(last == nil or type(last) == 'number', name, 4, 'integer', last)
        first, last = first ~= nil and first or 1, last ~= nil and last or -1
        first, last = first < 0 and #text + first + 1 or first, math.min(last < 0 and #text + last + 1 or last, #text)
        local start = is_suffix and last - #part + 1 or first
        return part == '' or start >= 1 and last - first + 1 >= #part and sub(text, start, start + #part - 1) == part
    end
end

function strings.hex(text)
    check(type(text) == 'string', 'hex', 1, 'string', text)
    return native.to_hex(text)
end

function strings.fromhex(text)
    check(type(text) == 'string', 'fromhex', 1, 'string', text)
    if #text % 2 == 1 then
        refuse('fromhex', 1, 'even amount of chars', 'odd amount')
    end
    return native.from_hex(text) or refuse('fromhex', 1, 'hex string', 'non hex chars')
end

return strings
