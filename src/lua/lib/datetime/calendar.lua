-- The proleptic Gregorian calendar. Tarantool's years run into the millions, far beyond those of any library.
--
-- A day is counted from 1970-01-01, and a wall-clock time in seconds from its start.

local floor = math.floor

local DAY = 86400
local DAYS_BEFORE_MONTH = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365}

local calendar = {
    DAY = DAY,
    MIN_YEAR = -5879610,
    MAX_YEAR = 5879611,
    -- Tarantool counts the days from the year 1 in 32 bits.
    MIN_DAY = -2 ^ 31 - 719163,
    MAX_DAY = 2 ^ 31 - 1 - 719163,
    MONTHS = {
        'January', 'February', 'March', 'April', 'May', 'June', 'July', 'August', 'September', 'October', 'November', 'December',
    },
    WEEKDAYS = {'Sunday', 'Monday', 'Tuesday', 'Wednesday', 'Thursday', 'Friday', 'Saturday'},
}

-- The month may be 13.
local function first_day(year, month)
    local is_leap = year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
    local years = year - 1
    local before_year = 365 * years + floor(years / 4) - floor(years / 100) + floor(years / 400) - 719162
    return before_year + DAYS_BEFORE_MONTH[month] + (is_leap and month > 2 and 1 or 0)
end

function calendar.day_of(year, month, day)
    return first_day(year, month) + day - 1
end

function calendar.days_in_month(year, month)
    return first_day(year, month + 1) - first_day(year, month)
end

-- Sunday is 1.
local function weekday(day)
    return (day + 4) % 7 + 1
end

-- Gives the Monday of a year's first week, by ISO 8601.
function calendar.first_monday(year)
    local day = calendar.day_of(year, 1, 4)
    return day - (weekday(day) - 2) % 7
end

function calendar.split(wall_clock)
    local day, seconds = floor(wall_clock / DAY), wall_clock % DAY
    -- The estimate is off by a year at most.
    local year = 1971 + floor(day / 365.2425)
    while first_day(year, 1) > day do
        year = year - 1
    end
    local yday = day - first_day(year, 1) + 1
    local month = math.min(floor(yday / 29) + 1, 12)
    while first_day(year, month) > day do
        month = month - 1
    end
    return {
        year = year, month = month, day = day - first_day(year, month) + 1, yday = yday, wday = weekday(day),
        hour = floor(seconds / 3600), min = floor(seconds / 60) % 60, sec = seconds % 60,
    }
end

function calendar.join(time)
    return calendar.day_of(time.year, time.month, time.day) * DAY + time.hour * 3600 + time.min * 60 + time.sec
end

return calendar
