-- The module datetime. A value holds its epoch, its nanoseconds, its offset in minutes, and the number of its zone or 0.
--
-- As in Tarantool, fields and intervals apply to the time on the wall clock, and so does `timestamp` when it is set.

local native, import = ...
local calendar = import('datetime/calendar')
local fields = import('datetime/fields')
local interval = import('interval')
local expect, integer, parts_of = fields.expect, fields.integer, native.datetime_parts
local floor = math.floor

local DAY = calendar.DAY
local MIN_EPOCH, MAX_EPOCH = calendar.MIN_DAY * DAY, calendar.MAX_DAY * DAY
local MIN_OFFSET, MAX_OFFSET = -12 * 60, 14 * 60
local SIZE = 16

local function is_datetime(value)
    return native.kind_of(value) == 'datetime'
end

local function zones()
    return import('datetime/zones')
end

local function zone_name(zone)
    return zone == 0 and '' or zones().name_of(zone)
end

-- A whole second of `nsec` is carried over.
local function create(wall_clock, nsec, offset, zone)
    integer(offset, 'tzoffset', MIN_OFFSET, MAX_OFFSET)
    local epoch = integer(wall_clock - 60 * offset + floor(nsec / 1e9), 'timestamp', MIN_EPOCH, MAX_EPOCH)
    return native.new_cdata('datetime', native.datetime_bytes(epoch, nsec % 1e9, offset, zone))
end

local function create_in(zone, wall_clock, nsec)
    return create(wall_clock, nsec, zone.offset or zones().offset_at(zone.number, wall_clock), zone.number or 0)
end

-- Reading it first proves that it has its full size.
local function overwrite(self, value)
    parts_of(self)
    import('ffi').copy(self, native.bytes_of(value), SIZE)
    return self
end

local function time_of(self)
    local epoch, nsec, offset, zone = parts_of(self)
    local time = calendar.split(epoch + 60 * offset)
    time.nsec, time.tzoffset, time.tz = nsec, offset, zone_name(zone)
    return time
end

local function offset_in(units)
    local offset = units.tzoffset
    if type(offset) == 'string' then
        local zone, after = import('datetime/parse').offset(offset, 1)
        offset = zone and after > #offset and zone.offset or error('invalid time-zone format ' .. offset, 0)
    elseif offset ~= nil and type(offset) ~= 'number' then
        error('tzoffset: string or number expected, but received ' .. tostring(offset), 0)
    end
    return integer(offset, 'tzoffset', MIN_OFFSET, MAX_OFFSET)
end

local function zone_in(units)
    local name = units.tz
    if name == nil then
        return nil
    end
    expect(type(name) == 'string', 'parse_tzname()', 'string', name)
    local zone, after = import('datetime/parse').zone(name, 1)
    return zone and after > #name and zone or error(("could not parse '%s'"):format(name), 0)
end

local function from_timestamp(units, nsec)
    local timestamp = units.timestamp
    if units.year ~= nil or units.month ~= nil or units.day ~= nil then
        error('timestamp is not allowed if year/month/day provided', 0)
    elseif units.hour ~= nil or units.min ~= nil or units.sec ~= nil then
        error('timestamp is not allowed if hour/min/sec provided', 0)
    elseif type(timestamp) ~= 'number' then
        error(("bad timestamp ('number' expected, got '%s')"):format(type(timestamp)), 0)
    elseif nsec and timestamp % 1 ~= 0 then
        error('only integer values allowed in timestamp if nsec, usec, or msecs provided', 0)
    end
    local seconds = integer(floor(timestamp), 'timestamp', MIN_EPOCH, MAX_EPOCH)
    return seconds, nsec or floor((timestamp - seconds) * 1e9)
end

local RANGES = {
    {'year', calendar.MIN_YEAR, calendar.MAX_YEAR}, {'month', 1, 12}, {'day', 1, 31, -1}, {'hour', 0, 23}, {'min', 0, 59}, {'sec', 0, 60},
}

local function from_fields(units, wall_clock)
    local time = calendar.split(wall_clock)
    for _, range in ipairs(RANGES) do
        local name = range[1]
        time[name] = integer(units[name], name, range[2], range[3], range[4]) or time[name]
    end
    local days = calendar.days_in_month(time.year, time.month)
    time.day = time.day == -1 and days or time.day
    local day = calendar.day_of(time.year, time.month, time.day)
    if time.day > days then
        error(('invalid number of days %d in month %d for %d'):format(time.day, time.month, time.year), 0)
    elseif day < calendar.MIN_DAY or day > calendar.MAX_DAY then
        error(('date %d-%02d-%02d is invalid'):format(time.year, time.month, time.day), 0)
    end
    return calendar.join(time)
end

-- Gives the datetime of these parts, with whatever `units` changes.
local function changed(units, epoch, nsec, offset, zone)
    local given_nsec = fields.nanoseconds(units, 0, 1e9)
    local wall_clock
    if units.timestamp ~= nil then
        wall_clock, nsec = from_timestamp(units, given_nsec)
    else
        wall_clock, nsec = from_fields(units, epoch + 60 * offset), given_nsec or nsec
    end
    return create_in(zone_in(units) or {offset = offset_in(units) or offset, number = zone}, wall_clock, nsec)
end

local function add_months(wall_clock, months, adjust)
    if months == 0 then
        return wall_clock
    end
    local time = calendar.split(wall_clock)
    local is_last = time.day == calendar.days_in_month(time.year, time.month)
    months = 12 * time.year + time.month - 1 + months
    time.year, time.month = floor(months / 12), months % 12 + 1
    local days = calendar.days_in_month(time.year, time.month)
    if adjust == 'last' and is_last or adjust ~= 'excess' and time.day > days then
        time.day = days
    end
    return calendar.join(time)
end

local function moved(self, units, sign)
    local epoch, nsec, offset, zone = parts_of(self)
    local wall_clock = add_months(epoch + 60 * offset, sign * 12 * units.year, units.adjust)
    wall_clock = add_months(wall_clock, sign * units.month, units.adjust)
    nsec = nsec + sign * units.nsec
    wall_clock = wall_clock + floor(nsec / 1e9)
        + sign * ((7 * units.week + units.day) * DAY + 3600 * units.hour + 60 * units.min + units.sec)
    epoch = wall_clock - 60 * offset
    if epoch < MIN_EPOCH or epoch > MAX_EPOCH then
        error(('%s makes date %s'):format(sign > 0 and 'addition' or 'subtraction',
            epoch < 0 and 'less than minimum allowed -5879610-06-22' or 'greater than maximum allowed 5879611-07-11'), 0)
    end
    return create(wall_clock, nsec % 1e9, zone ~= 0 and zones().is_region(zone) and zones().offset_at(zone, wall_clock) or offset, zone)
end

local function difference(left, right)
    left, right = time_of(left), time_of(right)
    local units = {week = 0, adjust = 'none'}
    for _, name in ipairs({'year', 'month', 'day', 'hour', 'min', 'sec', 'nsec'}) do
        units[name] = left[name] - right[name]
    end
    units.min = units.min - (left.tzoffset - right.tzoffset)
    return interval.of_units(units)
end

local function add(left, right)
    if not is_datetime(left) then
        left, right = right, left
    end
    local units = interval.units_of(right)
    expect(units, 'operator +', 'interval or table', right)
    return moved(left, units, 1)
end

local function subtract(left, right)
    expect(is_datetime(left), 'operator -', 'datetime or interval', left)
    if is_datetime(right) then
        return difference(left, right)
    end
    local units = interval.units_of(right)
    expect(units, 'operator -', 'datetime, interval or table', right)
    return moved(left, units, -1)
end

local function compare(left, right)
    if not is_datetime(left) or not is_datetime(right) then
        error('incompatible types for datetime comparison', 3)
    end
    local left_epoch, left_nsec = parts_of(left)
    local right_epoch, right_nsec = parts_of(right)
    return left_epoch ~= right_epoch and left_epoch - right_epoch or left_nsec - right_nsec
end

local Datetime = {}

for name, sign in pairs({add = 1, sub = -1}) do
    local caller = 'datetime.' .. name
    Datetime[name] = function(self, amount)
        local units = interval.units_of(amount)
        expect(units, caller, 'interval or table', amount)
        expect(is_datetime(self), caller, 'datetime', self)
        return overwrite(self, moved(self, units, sign))
    end
end

function Datetime:set(units)
    expect(is_datetime(self), 'datetime.set()', 'datetime', self)
    expect(type(units) == 'table', 'datetime.set()', 'table', units)
    return overwrite(self, changed(units, parts_of(self)))
end

function Datetime:format(pattern)
    expect(is_datetime(self), 'datetime.format()', 'datetime', self)
    expect(pattern == nil or type(pattern) == 'string', 'datetime.strftime()', 'string', pattern)
    local format = import('datetime/format')
    return pattern ~= nil and format.by_pattern(time_of(self), pattern) or format.iso8601(time_of(self))
end

function Datetime:totable()
    expect(is_datetime(self), 'datetime.totable()', 'datetime', self)
    local time = time_of(self)
    time.timestamp, time.isdst = self.timestamp, self.isdst
    return time
end

-- Each takes the parts of a value.
local MEMBERS = {
    epoch = function(epoch) return epoch end,
    timestamp = function(epoch, nsec) return epoch + nsec / 1e9 end,
    nsec = function(_, nsec) return nsec end,
    usec = function(_, nsec) return floor(nsec / 1e3) end,
    msec = function(_, nsec) return floor(nsec / 1e6) end,
    tzoffset = function(_, _, offset) return offset end,
    tzindex = function(_, _, _, zone) return zone end,
    tz = function(_, _, _, zone) return zone_name(zone) end,
    isdst = function(epoch, _, _, zone) return zone ~= 0 and zones().is_dst(zone, epoch) end,
}

import('runtime').define_type('datetime', 'struct datetime', {
    __index = function(self, key)
        if MEMBERS[key] then
            return MEMBERS[key](parts_of(self))
        end
        return Datetime[key] or time_of(self)[key]
    end,
    __tostring = function(self) return Datetime.format(self) end,
    __add = add,
    __sub = subtract,
    __eq = function(left, right) return is_datetime(left) and is_datetime(right) and compare(left, right) == 0 end,
    __lt = function(left, right) return compare(left, right) < 0 end,
    __le = function(left, right) return compare(left, right) <= 0 end,
})

local datetime = {is_datetime = is_datetime, interval = {new = interval.new, is_interval = interval.is_interval}}

function datetime.new(units)
    expect(units == nil or type(units) == 'table', 'datetime.new()', 'table', units)
    return changed(units ~= nil and units or {}, 0, 0, 0, 0)
end

function datetime.now()
    local nanoseconds = native.clock(0, true)
    local epoch = tonumber(nanoseconds / 1000000000)
    local offset = native.local_offset(epoch)
    return create(epoch + 60 * offset, tonumber(nanoseconds % 1000000000), offset, 0)
end

function datetime.parse(text, options)
    expect(type(text) == 'string', 'datetime.parse()', 'string', text)
    expect(options == nil or type(options) == 'table', 'datetime.parse()', 'table', options)
    options = options ~= nil and options or {}
    local parse, pattern, moment, after = import('datetime/parse'), options.format
    expect(pattern == nil or type(pattern) == 'string', 'datetime.parse()', 'string', pattern)
    if pattern == nil or pattern == '' or pattern == 'iso8601' or pattern == 'rfc3339' then
        moment, after = parse.iso8601(text)
        moment = moment or error(("could not parse '%s'"):format(text), 2)
    else
        moment, after = parse.by_pattern(text, pattern)
        moment = moment or error(("could not parse '%s' using '%s' format"):format(text, pattern), 2)
    end
    -- Tarantool takes +00:00 for no zone at all.
    local zone = moment.zone and (moment.zone.number or moment.zone.offset ~= 0) and moment.zone
    return create_in(zone or zone_in(options) or {offset = offset_in(options) or 0}, moment.wall_clock, moment.nsec), after - 1
end

function datetime.parse_date(text)
    expect(type(text) == 'string', 'datetime.parse_date()', 'string', text)
    local moment, after = import('datetime/parse').date(text)
    if not moment then
        error('invalid date format ' .. text, 2)
    end
    return create(moment.wall_clock, 0, 0, 0), after - 1
end

-- The table of zones is read only once it is needed.
return setmetatable(datetime, {__index = function(_, key) return key == 'TZ' and zones().TZ or nil end})
