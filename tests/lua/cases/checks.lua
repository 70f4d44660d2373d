-- Only the third release has this module.
local checks = release >= 3 and require('checks')

local function against(qualifier, value)
    local function checked(_) checks(qualifier) end
    return try(function() checked(value) end)
end

case3('plain types', function()
    return against('string', 'a'), against('string', 1), against('string', nil), against('nil', nil), against('boolean', false)
end)
case3('optional types and alternatives', function()
    return against('?string', nil), against('?string', box.NULL), against('?string', false), against('?', print),
        against('number|string', 'a'), against('?number|string', nil), against('number|string', {}), against('string', box.NULL)
end)
case3('the type in a metatable', function()
    return against('color', setmetatable({}, {__type = 'color'})), against('color', {})
end)
case3('integers', function()
    local verdicts = {}
    for position, value in ipairs({0, -1, 1.5, 2 ^ 53, 2 ^ 53 - 1, -2 ^ 53, -1LL, 1ULL, -1ULL, '1'}) do
        verdicts[position] = {against('uint64', value), against('int64', value)}
    end
    return verdicts
end)
case3('the types of box', function()
    return against('tuple', box.tuple.new({1})), against('tuple', {1}), against('error', box.error.new({})), against('uuid_bin', 'a'),
        against('uuid_str', '11111111-2222-4333-8444-555555555555'), against('uuid_str', '1111')
end)
case3("a checker of the script's", function()
    rawget(_G, 'checkers').positive = function(value) return type(value) == 'number' and value > 0 end
    return against('positive', 1), against('positive', 0), against('?positive', nil)
end)
case3('tables of options', function()
    local options = {name = '?string', limits = {low = '?number'}}
    return against(options, nil), against(options, {name = 1}), against(options, {nmae = 'a'}), against(options, 1),
        against(options, {limits = {low = 'a'}}), against(options, {limits = {5}}), against({name = 'string'}, nil)
end)
case3('too few or too many qualifiers', function()
    return try(function(_, _unchecked) checks('?') end), try(function(_) checks('?', '?') end), against(true)
end)
case3('methods, varargs and the global', function()
    local object = {}
    function object:method(_, ...) rawget(_G, 'checks')('table', 'number') return ... end
    return object:method(1, 2), try(function() object:method('a') end)
end)
case3('the options of the second release', function()
    local function defaulted(options) checks({inner = {}}) return options end
    rawset(_G, '_checks_v2_compatible', true)
    local filled = defaulted()
    rawset(_G, '_checks_v2_compatible', nil)
    return filled, defaulted()
end)
