-- What Tarantool adds to Lua's own libraries and globals.

local _, import = ...
local globals = import('runtime').globals
local illegal = import('box/error').illegal

for name, addition in pairs(import('strings')) do
    globals.string[name] = addition
end
globals.utf8 = import('utf8')
globals.table.new, globals.table.clear = import('table.new'), import('table.clear')

function globals.table.copy(original)
    if type(original) ~= 'table' then
        return original
    end
    local copy = {}
    for key, value in next, original do
        copy[key] = value
    end
    return setmetatable(copy, getmetatable(original))
end

local function deepcopy(original, copies)
    if type(original) ~= 'table' then
        return original
    elseif not copies[original] then
        local copy = {}
        copies[original] = copy
        for key, value in next, original do
            copy[deepcopy(key, copies)] = deepcopy(value, copies)
        end
        setmetatable(copy, getmetatable(original))
    end
    return copies[original]
end

function globals.table.deepcopy(original)
    return deepcopy(original, {})
end

local function equals(left, right)
    if type(left) ~= 'table' or type(right) ~= 'table' then
        return type(left) == type(right) and left == right
    end
    for key, value in pairs(left) do
        if not equals(value, right[key]) then
            return false
        end
    end
    for key in pairs(right) do
        if type(left[key]) == 'nil' then
            return false
        end
    end
    return true
end
globals.table.equals = equals

local PREFIXES = {['0x'] = 16, ['0b'] = 2}
local MAX_UINT64, MIN_INT64_MAGNITUDE, LEAST_WIDE = 0xffffffffffffffffULL, 0x8000000000000000ULL, 1e14

-- Gives nil unless they are all digits, and fit in 64 bits.
local function magnitude_of(digits, base)
    local magnitude = 0ULL
    for position = 1, #digits do
        local digit = tonumber(string.sub(digits, position, position), 36)
        if not digit or digit >= base or magnitude > (MAX_UINT64 - digit) / base then
            return nil
        end
        magnitude = magnitude * base + digit
    end
    return digits ~= '' and magnitude or nil
end

local function parse_integer(text, base)
    local sign, digits = string.match(string.lower(import('strings').strip(text)), '^([-+]?)(.*)$')
    local prefixed, suffix = PREFIXES[string.sub(digits, 1, 2)], nil
    if base == nil then
        suffix = string.match(digits, 'u?ll$') or string.match(digits, 'llu$')
        digits = string.sub(digits, 1, -1 - #(suffix or ''))
    end
    if prefixed and (base == nil or base == prefixed) then
        digits, base = string.sub(digits, 3), prefixed
    end
    local magnitude = magnitude_of(digits, base or 10)
    if not magnitude then
        return nil
    elseif sign == '-' and (suffix == nil or suffix == 'll') then
        local negative = -import('ffi').cast('int64_t', magnitude)
        return magnitude <= MIN_INT64_MAGNITUDE and (magnitude < LEAST_WIDE and tonumber(negative) or negative) or nil
    end
    magnitude = sign == '-' and -magnitude or magnitude
    return magnitude < LEAST_WIDE and tonumber(magnitude) or magnitude
end

function globals.tonumber64(...)
    local value, base = ...
    base = base ~= nil and math.floor(tonumber(base) or 0) or nil
    if select('#', ...) == 0 then
        illegal('Usage: tonumber64(arg)')
    elseif base and not (base >= 2 and base <= 36) then
        illegal('invalid argument 2, base out of range')
    elseif type(value) == 'string' then
        return parse_integer(value, base)
    elseif base and base ~= 10 then
        illegal('argument 1 is not a string')
    end
    return tonumber(value) and value
end
