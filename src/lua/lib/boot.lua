-- Starts the API. Every other file here is given `native` and `import`.
--
-- They all run in an environment of their own, so a script that changes a global does not change them.

local native, is_trusted = ...
local ffi = require('ffi')

local environment = {}
for name, value in pairs(_G) do
    environment[name] = value
    if type(value) == 'table' and name ~= '_G' and name ~= 'package' then
        environment[name] = {}
        for key, member in pairs(value) do
            environment[name][key] = member
        end
    end
end
-- This file too, since a script that replaced `setfenv` would be handed that environment at the next import.
setfenv(1, environment)

local runtime = {
    is_trusted = is_trusted,
    globals = _G,
    environment = environment,
    NULL = ffi.cast('void *', nil),
    -- These are the metatables that say how a table is encoded.
    array_mt = {__serialize = 'seq'},
    map_mt = {__serialize = 'map'},
    hook = native.set_hook,
}
native.set_constants(runtime.NULL, runtime.array_mt, runtime.map_mt)

-- Defines the cdata of one of the codec's kinds. It has no fields, so only a native can read it.
function runtime.define_type(kind, c_name, metatable)
    ffi.cdef(c_name:find(' ') and c_name .. ' {};' or 'typedef struct {} ' .. c_name .. ';')
    native.define_type(kind, tonumber(ffi.metatype(c_name, metatable)))
end

local imported = {
    ffi = ffi,
    runtime = runtime,
    ['table.new'] = require('table.new'),
    ['table.clear'] = require('table.clear'),
}

local function import(name)
    if imported[name] == nil then
        imported[name] = setfenv(assert(native.source(name), name), environment)(native, import) or true
    end
    return imported[name]
end

runtime.hook('tostring', tostring)
runtime.hook('serializer_of', function(value)
    local is_indexable, serializer = pcall(function() return value.__serialize end)
    if not is_indexable or serializer == nil then
        serializer = type(getmetatable(value)) == 'table' and getmetatable(value).__serialize
    end
    return type(serializer) == 'function' and serializer
end)

-- The codec may meet any of these types at once.
for _, name in ipairs({'box/error', 'box/tuple', 'msgpack', 'decimal', 'uuid', 'datetime', 'interval', 'varbinary'}) do
    import(name)
end
import('additions')
import('fiber')
import('box/init')
import('loader')
import(is_trusted and 'main' or 'sandbox')
