-- Checking what a script passes to box.

local _, import = ...
local errors = import('box/error')
local ffi = import('ffi')

local arguments = {}

local function is_among(kind, types)
    return types == 'any' or types:find(kind, 1, true)
end

function arguments.check(value, name, wanted)
    if type(value) ~= wanted then
        errors.illegal(('%s should be a %s'):format(name, wanted))
    end
    return value
end

-- A 64-bit integer counts as a number, and becomes one if it fits.
local function plain(value)
    if not (ffi.istype('int64_t', value) or ffi.istype('uint64_t', value)) then
        return value, type(value)
    end
    return math.abs(tonumber(value)) < 2 ^ 53 and tonumber(value) or value, 'number'
end

-- `known` has the types of each option, with commas between them. Gives a copy without the options that are box.NULL.
function arguments.options(options, known)
    local copy = {}
    for name, given in pairs(options == nil and {} or arguments.check(options, 'options', 'table')) do
        local types = known[name] or errors.illegal(("unexpected option '%s'"):format(name))
        local value, kind = plain(given)
        if value ~= nil and not is_among(kind, types) then
            local wording = types:find(',') and 'one of types: ' or 'of type '
            errors.illegal(("options parameter '%s' should be %s%s"):format(name, wording, types))
        elseif value ~= nil then
            copy[name] = value
        end
    end
    return copy
end

function arguments.operations(list, usage)
    if type(list) ~= 'table' and type(list) ~= 'cdata' then
        errors.illegal('Usage: ' .. usage)
    end
    return list
end

function arguments.misused(kind, method)
    errors.illegal(('Use %s:%s(...) instead of %s.%s(...)'):format(kind, method, kind, method))
end

return arguments
