-- Checking what a script passes to box.

local _, import = ...
local errors = import('box/error')

local arguments = {}

local function has_type(value, types)
    return types == 'any' or (' ' .. types:gsub(',', ' ') .. ' '):find(' ' .. type(value) .. ' ', 1, true)
end

function arguments.check(value, name, wanted)
    if type(value) ~= wanted then
        errors.illegal(('%s should be a %s'):format(name, wanted))
    end
    return value
end

-- `known` has the types of each option, with commas between them. Gives a copy without the options that are box.NULL.
function arguments.options(options, known)
    local copy = {}
    for name, value in pairs(options == nil and {} or arguments.check(options, 'options', 'table')) do
        local types = known[name] or errors.illegal(("unexpected option '%s'"):format(name))
        if value ~= nil and not has_type(value, types) then
            local wording = types:find(',') and 'one of types: ' or 'of type '
            errors.illegal(("options parameter '%s' should be %s%s"):format(name, wording, types))
        elseif value ~= nil then
            copy[name] = value
        end
    end
    return copy
end

function arguments.misused(kind, method)
    errors.illegal(('Use %s:%s(...) instead of %s.%s(...)'):format(kind, method, kind, method))
end

return arguments
