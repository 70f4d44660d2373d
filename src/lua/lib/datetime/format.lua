-- From a datetime to text. A `time` is what `calendar.split` gives, with `nsec`, `tzoffset` and `tz`.

local _, import = ...
local calendar = import('datetime/calendar')
local floor, printf, sub = math.floor, string.format, string.sub

local format = {}

-- These stand for other conversions, in parsing too.
format.COMPOSITES = {
    c = '%a %b %e %H:%M:%S %Y', D = '%m/%d/%y', F = '%Y-%m-%d', h = '%b', r = '%I:%M:%S %p', R = '%H:%M', T = '%H:%M:%S',
    v = '%e-%b-%Y', x = '%m/%d/%y', X = '%H:%M:%S', ['+'] = '%a %b %e %H:%M:%S %Z %Y', n = '\n', t = '\t',
}

local function offset_text(time)
    local minutes = math.abs(time.tzoffset)
    return printf('%s%02d%02d', time.tzoffset < 0 and '-' or '+', floor(minutes / 60), minutes % 60)
end

-- Without a width it has as many groups of three digits as it needs.
local function fraction(time, width)
    width = width and width > 0 and width or time.nsec % 1e6 == 0 and 3 or time.nsec % 1e3 == 0 and 6 or 9
    return sub(printf('%09d', time.nsec), 1, math.min(width, 9))
end

-- A week belongs to the year of its Thursday.
local function iso_week(time)
    local thursday = calendar.split((calendar.day_of(time.year, time.month, time.day) + 3 - (time.wday - 2) % 7) * calendar.DAY)
    return thursday.year, floor((thursday.yday - 1) / 7) + 1
end

local function padded(pattern, name)
    return function(time) return printf(pattern, time[name]) end
end

local CONVERSIONS = {
    a = function(time) return sub(calendar.WEEKDAYS[time.wday], 1, 3) end,
    A = function(time) return calendar.WEEKDAYS[time.wday] end,
    b = function(time) return sub(calendar.MONTHS[time.month], 1, 3) end,
    B = function(time) return calendar.MONTHS[time.month] end,
    C = function(time) return sub(printf('%04d', time.year), 1, -3) end,
    d = padded('%02d', 'day'),
    e = padded('%2d', 'day'),
    f = fraction,
    g = function(time) return printf('%02d', math.abs((iso_week(time))) % 100) end,
    G = function(time) return printf('%04d', (iso_week(time))) end,
    H = padded('%02d', 'hour'),
    I = function(time) return printf('%02d', (time.hour - 1) % 12 + 1) end,
    j = padded('%03d', 'yday'),
    k = padded('%2d', 'hour'),
    l = function(time) return printf('%2d', (time.hour - 1) % 12 + 1) end,
    m = padded('%02d', 'month'),
    M = padded('%02d', 'min'),
    p = function(time) return time.hour < 12 and 'AM' or 'PM' end,
    s = function(time) return printf('%.0f', calendar.join(time)) end,
    S = padded('%02d', 'sec'),
    u = function(time) return (time.wday - 2) % 7 + 1 end,
    U = function(time) return printf('%02d', floor((time.yday + 7 - time.wday) / 7)) end,
    V = function(time) return printf('%02d', select(2, iso_week(time))) end,
    w = function(time) return time.wday - 1 end,
    W = function(time) return printf('%02d', floor((time.yday + 6 - (time.wday - 2) % 7) / 7)) end,
    y = function(time) return printf('%02d', math.abs(time.year) % 100) end,
    Y = padded('%04d', 'year'),
    z = offset_text,
    Z = function(time) return time.tz end,
}

-- A conversion that is not known stands for its own letter.
function format.by_pattern(time, pattern)
    return (string.gsub(pattern, '%%[EO]?(%d*)(.?)', function(width, letter)
        if width ~= '' and letter ~= 'f' then
            return width .. letter
        elseif format.COMPOSITES[letter] then
            return format.by_pattern(time, format.COMPOSITES[letter])
        end
        return CONVERSIONS[letter] and CONVERSIONS[letter](time, tonumber(width)) or letter
    end))
end

function format.iso8601(time)
    local zone = time.tz == '' and (time.tzoffset == 0 and 'Z' or offset_text(time)) or #time.tz == 1 and time.tz or ' ' .. time.tz
    return printf('%04d-%02d-%02dT%02d:%02d:%02d%s%s', time.year, time.month, time.day, time.hour, time.min, time.sec,
        time.nsec ~= 0 and '.' .. fraction(time) or '', zone)
end

return format
