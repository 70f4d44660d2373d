-- datetime.interval. A value holds a count, and then the number and the value of each unit that is not zero.

local native, import = ...
local fields = import('datetime/fields')

local UNITS = {'year', 'month', 'week', 'day', 'hour', 'min', 'sec', 'nsec'}
local WORDS = {'years', 'months', 'weeks', 'days', 'hours', 'minutes', 'seconds', 'nanoseconds'}
-- This is the field after the units. It says what adding months does to the last days of one.
local ADJUST = #UNITS
local ADJUSTMENTS = {[0] = 'excess', 'none', 'last', excess = 0, none = 1, last = 2}

local YEARS = 11759221
local DAYS = YEARS * 365.25
local LIMITS = {
    year = YEARS, month = YEARS * 12, week = DAYS / 7, day = DAYS, hour = DAYS * 24, min = DAYS * 1440, sec = DAYS * 86400,
    nsec = 2 ^ 31 - 1,
}

local interval = {}

local function is_interval(value)
    return native.kind_of(value) == 'interval'
end
interval.is_interval = is_interval

local function decode(value)
    local bytes, position = native.bytes_of(value), 2
    local units = {year = 0, month = 0, week = 0, day = 0, hour = 0, min = 0, sec = 0, nsec = 0, adjust = 'excess'}
    while position <= #bytes do
        local field, count, after = string.byte(bytes, position), native.decode(bytes, position + 1)
        position = after
        units[UNITS[field + 1] or 'adjust'] = field == ADJUST and ADJUSTMENTS[count] or tonumber(count)
    end
    return units
end

function interval.of_units(units)
    local encoded = {}
    for field = 0, ADJUST do
        local count = field == ADJUST and ADJUSTMENTS[units.adjust] or units[UNITS[field + 1]]
        if count ~= 0 then
            table.insert(encoded, string.char(field) .. native.encode(count))
        end
    end
    return native.new_cdata('interval', string.char(#encoded) .. table.concat(encoded))
end

local function checked(given)
    local units = {
        nsec = fields.nanoseconds(given, -LIMITS.nsec, LIMITS.nsec) or 0,
        adjust = type(given.adjust) == 'string' and ADJUSTMENTS[given.adjust] and given.adjust or 'none',
    }
    for _, name in ipairs(UNITS) do
        units[name] = units[name] or fields.integer(given[name], name, -LIMITS[name], LIMITS[name]) or 0
    end
    return units
end

-- Gives nil unless the value is an interval or a table.
function interval.units_of(value)
    return is_interval(value) and decode(value) or type(value) == 'table' and checked(value) or nil
end

function interval.new(given)
    fields.expect(given == nil or type(given) == 'table', 'interval.new()', 'table', given)
    return interval.of_units(checked(given ~= nil and given or {}))
end

local function combine(left, right, sign)
    local units, others = decode(left), interval.units_of(right)
    for _, name in ipairs(UNITS) do
        units[name] = units[name] + sign * others[name]
        if math.abs(units[name]) > LIMITS[name] then
            error(('%s moves value %s of %s out of allowed range [%s, %s]'):format(
                sign > 0 and 'addition' or 'subtraction', units[name], name, -LIMITS[name], LIMITS[name]), 3)
        end
    end
    return interval.of_units(units)
end

local function add(left, right)
    if native.kind_of(right) == 'datetime' then
        return right + left
    end
    fields.expect(is_interval(left), 'operator +', 'datetime or interval', left)
    fields.expect(is_interval(right) or type(right) == 'table', 'operator +', 'interval or table', right)
    return (combine(left, right, 1))
end

local function subtract(left, right)
    if native.kind_of(right) == 'datetime' then
        error('datetime:operator -() - incompatible type of arguments', 2)
    end
    fields.expect(is_interval(left), 'operator -', 'datetime or interval', left)
    fields.expect(is_interval(right) or type(right) == 'table', 'operator -', 'datetime, interval or table', right)
    return (combine(left, right, -1))
end

-- The greatest unit that differs decides, so a day is more than 25 hours.
local function compare(left, right)
    if not is_interval(left) or not is_interval(right) then
        error('incompatible types for interval comparison', 3)
    end
    left, right = decode(left), decode(right)
    for _, name in ipairs(UNITS) do
        if left[name] ~= right[name] then
            return left[name] - right[name]
        end
    end
    return 0
end

local function text_of(value)
    local units, parts = decode(value), {}
    for position, name in ipairs(UNITS) do
        if units[name] ~= 0 or name == 'sec' and #parts == 0 then
            table.insert(parts, string.format(#parts == 0 and '%+.0f %s' or '%.0f %s', units[name], WORDS[position]))
        end
    end
    return table.concat(parts, ', ')
end

local function totable(value)
    fields.expect(is_interval(value), 'interval.totable()', 'interval', value)
    return decode(value)
end

local MEMBERS = {
    totable = function() return totable end,
    usec = function(units) return math.floor(units.nsec / 1e3) end,
    msec = function(units) return math.floor(units.nsec / 1e6) end,
    adjust = function(units) return ADJUSTMENTS[units.adjust] end,
}

import('runtime').define_type('interval', 'struct interval', {
    __index = function(self, key)
        local units = decode(self)
        return MEMBERS[key] and MEMBERS[key](units) or units[key]
    end,
    __tostring = text_of,
    __add = add,
    __sub = subtract,
    __eq = function(left, right) return is_interval(left) and is_interval(right) and compare(left, right) == 0 end,
    __lt = function(left, right) return compare(left, right) < 0 end,
    __le = function(left, right) return compare(left, right) <= 0 end,
})

return interval
