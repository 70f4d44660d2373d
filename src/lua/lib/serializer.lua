-- What the modules msgpack, json and yaml share: their options, and instances that have their own.

local _, import = ...
local runtime = import('runtime')

local DEFAULTS = {
    encode_sparse_convert = true, encode_sparse_ratio = 2, encode_sparse_safe = 10, encode_max_depth = 128,
    encode_deep_as_nil = false, encode_invalid_numbers = true, encode_number_precision = 14,
    encode_load_metatables = true, encode_use_tostring = false, encode_invalid_as_nil = false,
    encode_error_as_ext = true, decode_invalid_numbers = true, decode_save_metatables = true, decode_max_depth = 128,
}

local serializer = {}

-- Gives `options` over `base`.
function serializer.merged(base, options)
    if options == nil then
        return base
    end
    local merged = {}
    for name, value in pairs(base) do
        merged[name] = value
        if options[name] ~= nil then
            merged[name] = options[name]
        end
    end
    return merged
end

-- Gives a module. `fill` adds the functions of an instance, which read its `cfg` at each call.
function serializer.new(fill)
    local instance = {NULL = runtime.NULL, array_mt = runtime.array_mt, map_mt = runtime.map_mt}
    instance.cfg = setmetatable(serializer.merged(DEFAULTS, {}), {
        __call = function(cfg, options)
            for name, value in pairs(serializer.merged(cfg, options or {})) do
                cfg[name] = value
            end
        end,
    })
    function instance.new()
        return serializer.new(fill)
    end
    fill(instance)
    return instance
end

return serializer
