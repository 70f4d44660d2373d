-- From text to a datetime. A parser gives what it has found and the position after it, or nil.
--
-- A `moment` has `wall_clock` and `nsec`, and a `zone` if the text names one. A zone has an `offset`, a `number` or both.

local _, import = ...
local calendar = import('datetime/calendar')
local COMPOSITES = import('datetime/format').COMPOSITES
local lower, match, sub = string.lower, string.match, string.sub

local parse = {}

local function calendar_date(year, month, day)
    local is_valid = month >= 1 and month <= 12 and day >= 1 and day <= calendar.days_in_month(year, month)
    return is_valid and calendar.day_of(year, month, day)
end

local function within(first, after, offset)
    return offset >= 0 and first + offset < after and first + offset
end

local function ordinal_date(year, day)
    return within(calendar.day_of(year, 1, 1), calendar.day_of(year + 1, 1, 1), day - 1)
end

local function week_date(year, week, day)
    return day >= 1 and day <= 7 and within(calendar.first_monday(year), calendar.first_monday(year + 1), 7 * (week - 1) + day - 1)
end

local function quarter_date(year, quarter, day)
    return quarter >= 1 and quarter <= 4
        and within(calendar.day_of(year, 3 * quarter - 2, 1), calendar.day_of(year, 3 * quarter + 1, 1), day - 1)
end

local LONG_YEAR, YEAR = '^(%-?%d%d%d%d?%d?%d?%d?)%-', '^(%d%d%d%d)'
local DATES = {
    {LONG_YEAR .. '(%d%d)%-(%d%d)', calendar_date}, {YEAR .. '(%d%d)(%d%d)', calendar_date},
    {LONG_YEAR .. '(%d%d%d)()', ordinal_date}, {YEAR .. '(%d%d%d)()', ordinal_date},
    {LONG_YEAR .. 'W(%d%d)%-(%d)', week_date}, {YEAR .. 'W(%d%d)(%d)', week_date},
    {LONG_YEAR .. 'Q(%d)%-(%d%d)', quarter_date}, {YEAR .. 'Q(%d)(%d%d)', quarter_date},
}

function parse.date(text)
    for _, form in ipairs(DATES) do
        local year, first, second, after = match(text, form[1] .. '%f[%D]()')
        local day = year and form[2](tonumber(year), tonumber(first), tonumber(second))
        if day then
            return {wall_clock = day * calendar.DAY, nsec = 0}, after
        end
    end
end

local function nanoseconds(digits)
    return tonumber(sub(sub(digits, 1, 9) .. '00000000', 1, 9))
end

local TIMES = {'^(%d%d):(%d%d):(%d%d)', '^(%d%d):(%d%d)(.-)', '^(%d%d)(%d%d)(%d%d)', '^(%d%d)(%d%d)(.-)', '^(%d%d)(.-)(.-)'}

local function add_time(moment, text, position)
    for _, form in ipairs(TIMES) do
        local hour, min, sec, after = match(text, form .. '()', position)
        if hour then
            local digits, after_digits = match(text, '^[.,](%d+)()', after)
            if digits and sec ~= '' then
                moment.nsec, after = nanoseconds(digits), after_digits
            end
            hour, min, sec = tonumber(hour), tonumber(min) or 0, tonumber(sec) or 0
            local seconds = 3600 * hour + 60 * min + sec
            moment.wall_clock = moment.wall_clock + seconds
            return min < 60 and sec < 60 and seconds + moment.nsec / 1e9 <= calendar.DAY and not match(text, '^[%d:]', after) and after
        end
    end
end

function parse.offset(text, position)
    if match(text, '^[Zz]%f[%A]', position) then
        return {offset = 0}, position + 1
    end
    local sign, digits, minutes, after = match(text, '^([-+])(%d+):(%d%d)()', position)
    if not sign then
        sign, digits, after = match(text, '^([-+])(%d+)()', position)
        if sign and #digits == 4 then
            digits, minutes = sub(digits, 1, 2), sub(digits, 3)
        end
    end
    minutes = tonumber(minutes) or 0
    if sign and #digits <= 2 and tonumber(digits) < 24 and minutes < 60 then
        return {offset = (sign == '-' and -1 or 1) * (60 * tonumber(digits) + minutes)}, after
    end
end

local function named_zone(name, text)
    local zone = import('datetime/zones').named(name)
    if zone and zone.is_ambiguous then
        error(("could not parse '%s' - ambiguous timezone"):format(text), 0)
    end
    return zone
end

-- A name takes the rest of the text.
function parse.zone(text, position)
    if match(text, '^%a', position) then
        return named_zone(sub(text, position), text), #text + 1
    end
    return parse.offset(text, position)
end

function parse.iso8601(text)
    local moment, position = parse.date(text)
    if not moment or position > #text then
        return moment, position
    end
    position = match(text, '^[Tt ]()', position)
    position = position and (position > #text and position or add_time(moment, text, position))
    if not position then
        return nil
    end
    position = match(text, '^ ?()', position)
    local zone, after = parse.zone(text, position)
    moment.zone = zone
    -- What is neither a name nor an offset is left unread.
    return (zone or not after) and moment or nil, after or position
end

local function number(name, pattern, min, max)
    pattern = '^%s*(' .. pattern .. ')()'
    return function(found, text, position)
        local digits, after = match(text, pattern, position)
        found[name] = tonumber(digits)
        return digits and found[name] >= min and found[name] <= max and after
    end
end

local function word(name, words, short)
    return function(found, text, position)
        for index, full in ipairs(words) do
            for _, len in ipairs({#full, short}) do
                if lower(sub(text, position, position + len - 1)) == lower(sub(full, 1, len)) then
                    found[name] = index
                    return position + len
                end
            end
        end
    end
end

local full_year = number('year', '%-?%d+', calendar.MIN_YEAR, calendar.MAX_YEAR)
local four_digit_year = number('year', '%d%d%d%d', 0, 9999)

local CONVERSIONS = {
    a = word('wday', calendar.WEEKDAYS, 3),
    b = word('month', calendar.MONTHS, 3),
    C = number('century', '%d%d?', 0, 99),
    d = number('day', '%d%d?', 1, 31),
    H = number('hour', '%d%d?', 0, 23),
    I = number('hour', '%d%d?', 1, 12),
    j = number('yday', '%d%d?%d?', 1, 366),
    m = number('month', '%d%d?', 1, 12),
    M = number('min', '%d%d?', 0, 59),
    p = word('half', {'AM', 'PM'}, 2),
    s = number('epoch', '%-?%d+', calendar.MIN_DAY * calendar.DAY, calendar.MAX_DAY * calendar.DAY),
    S = number('sec', '%d%d?', 0, 60),
    u = number('wday', '%d', 1, 7),
    U = number('week', '%d%d?', 0, 53),
    w = number('wday', '%d', 0, 6),
    y = number('short_year', '%d%d?', 0, 99),
    -- A year that another field follows at once has four digits.
    Y = function(found, text, position, rest)
        return (match(rest, '^%%[^%%nt]') and four_digit_year or full_year)(found, text, position)
    end,
    f = function(found, text, position)
        local digits, after = match(text, '^(%d+)()', position)
        found.nsec = digits and nanoseconds(digits)
        return after
    end,
    z = function(found, text, position)
        found.zone, position = parse.offset(text, position)
        return position
    end,
    Z = function(found, text, position)
        local name, after = match(text, '^([%a/_-]+)()', position)
        found.zone = name and named_zone(name, text)
        return found.zone and after
    end,
    ['%'] = function(_, text, position) return match(text, '^%%()', position) end,
}
for alias, letter in pairs({A = 'a', B = 'b', e = 'd', k = 'H', l = 'I', V = 'U', W = 'U'}) do
    CONVERSIONS[alias] = CONVERSIONS[letter]
end

local function scan(found, text, position, pattern)
    local index = 1
    while position and index <= #pattern do
        local letter, after = match(pattern, '^%%[EO]?%d*(.)()', index)
        local literal = sub(pattern, index, index)
        if COMPOSITES[letter] then
            position = scan(found, text, position, COMPOSITES[letter])
        elseif letter then
            position = CONVERSIONS[letter] and CONVERSIONS[letter](found, text, position, sub(pattern, after, after + 1))
        elseif match(literal, '%s') then
            position = match(text, '^%s*()', position)
        else
            position = sub(text, position, position) == literal and position + 1
        end
        index = after or index + 1
    end
    return position
end

function parse.by_pattern(text, pattern)
    local found = {}
    local after = scan(found, text, 1, pattern)
    if not after then
        return nil
    end
    local year, hour, short_year = found.year or 1970, found.hour or 0, found.short_year
    if found.century or short_year then
        year = 100 * (found.century or short_year < 69 and 20 or 19) + (short_year or 0)
    end
    hour = found.half and hour % 12 + 12 * (found.half - 1) or hour
    local day = calendar_date(year, found.month or 1, found.day or 1)
    if found.yday and not found.month then
        day = ordinal_date(year, found.yday)
    end
    local wall_clock = found.epoch or day and day * calendar.DAY + 3600 * hour + 60 * (found.min or 0) + (found.sec or 0)
    return wall_clock and {wall_clock = wall_clock, nsec = found.nsec or 0, zone = found.zone} or nil, after
end

return parse
