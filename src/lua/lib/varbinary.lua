-- The module varbinary.

local native, import = ...

local function is_varbinary(value)
    return native.kind_of(value) == 'varbinary'
end

local function operand(value)
    return is_varbinary(value) and native.bytes_of(value) or type(value) == 'string' and value
end

import('runtime').define_type('varbinary', 'struct varbinary', {
    __tostring = native.bytes_of,
    __len = function(self) return #native.bytes_of(self) end,
    __eq = function(left, right) return operand(left) == operand(right) end,
})

local function new(data, size)
    if type(data) == 'cdata' and not native.kind_of(data) and data ~= nil and size and import('runtime').is_trusted then
        data = import('ffi').string(data, size)
    elseif type(data) ~= 'string' and data ~= nil then
        error('Usage: varbinary.new(str) or varbinary.new(ptr, size)', 2)
    end
    return native.new_cdata('varbinary', data ~= nil and data or '')
end

return {new = new, is = is_varbinary}
