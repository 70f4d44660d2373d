-- The module decimal.

local native, import = ...
local compare = native.decimal_compare

local function is_decimal(value)
    return native.kind_of(value) == 'decimal'
end

local function order(left, right)
    if type(left) == 'nil' or type(right) == 'nil' then
        error('attempt to compare decimal with nil', 3)
    end
    return compare(left, right)
end

local function is_null(value)
    return not is_decimal(value) and value == nil
end

import('runtime').define_type('decimal', 'decimal_t', {
    __add = native.decimal_sum,
    __sub = native.decimal_difference,
    __mul = native.decimal_product,
    __div = native.decimal_quotient,
    __mod = native.decimal_remainder,
    __pow = native.decimal_power,
    __unm = native.decimal_negated,
    __tostring = native.decimal_text,
    __eq = function(left, right) return not is_null(left) and not is_null(right) and compare(left, right) == 0 end,
    __lt = function(left, right) return order(left, right) < 0 end,
    __le = function(left, right) return order(left, right) <= 0 end,
})

local decimal = {}

local function define(name, parameters, body)
    local count = parameters == 'decimal, scale' and 2 or 1
    decimal[name] = function(...)
        if select('#', ...) < count then
            error(('usage: decimal.%s(%s)'):format(name, parameters), 2)
        end
        return body(...)
    end
end

define('new', 'value', native.decimal_new)
define('is_decimal', 'value', is_decimal)
for _, name in ipairs({'abs', 'exp', 'ln', 'log10', 'sqrt'}) do
    define(name, 'decimal', native['decimal_' .. name])
end

-- These convert no other value to a decimal.
for name, parameters in pairs({
    precision = 'decimal', scale = 'decimal', trim = 'decimal', round = 'decimal, scale', rescale = 'decimal, scale',
}) do
    local body = native['decimal_' .. name]
    define(name, parameters, function(value, scale)
        if type(value) ~= 'cdata' then
            import('box/error').illegal('expected cdata as 1 argument')
        elseif not is_decimal(value) then
            error('expected decimal as 1 argument', 2)
        end
        return body(value, tonumber(scale) or 0)
    end)
end

return decimal
