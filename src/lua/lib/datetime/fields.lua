-- The checks on the tables that describe a datetime or an interval.

local fields = {}

local NANOSECONDS = {nsec = 1, usec = 1e3, msec = 1e6}

function fields.expect(is_valid, caller, expected, value)
    if not is_valid then
        error(('%s: expected %s, but received %s'):format(caller, expected, type(value)), 3)
    end
end

-- Gives nil if the value is absent. `special` is one more value that is allowed.
function fields.integer(value, name, min, max, special)
    if value == nil then
        return nil
    elseif type(value) ~= 'number' then
        error('numeric value expected, but received ' .. type(value), 0)
    elseif value ~= special and (value < min or value > max) then
        local range = special and ('%s, %s..%s'):format(special, min, max) or ('%s, %s'):format(min, max)
        error(('value %s of %s is out of allowed range [%s]'):format(value, name, range), 0)
    elseif value % 1 ~= 0 then
        error(name .. ': integer value expected, but received number', 0)
    end
    return value
end

-- Gives the nanoseconds of whichever unit the table has, or nil. `min` and `max` are in nanoseconds.
function fields.nanoseconds(units, min, max)
    if (units.nsec ~= nil and 1 or 0) + (units.usec ~= nil and 1 or 0) + (units.msec ~= nil and 1 or 0) > 1 then
        error('only one of nsec, usec or msecs may be defined simultaneously', 0)
    end
    local name = units.nsec ~= nil and 'nsec' or units.usec ~= nil and 'usec' or 'msec'
    local scale = NANOSECONDS[name]
    local count = fields.integer(units[name], name, math.ceil(min / scale), math.floor(max / scale))
    return count and count * scale
end

return fields
