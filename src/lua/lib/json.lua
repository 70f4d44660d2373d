-- The module json.

local native, import = ...
local serializer = import('serializer')

local function check_count(name, count)
    if count < 1 or count > 2 then
        error(("bad argument #1 to '%s' (expected 1 or 2 arguments)"):format(name), 3)
    end
end

return serializer.new(function(json)
    json.null = json.NULL

    function json.encode(...)
        check_count('encode', select('#', ...))
        local value, options = ...
        options = serializer.merged(json.cfg, options)
        return native.json_encode(value, options, options.encode_number_precision)
    end

    function json.decode(...)
        check_count('decode', select('#', ...))
        local text, options = ...
        if type(text) ~= 'string' and type(text) ~= 'number' then
            error(("bad argument #1 to 'decode' (string expected, got %s)"):format(type(text)), 2)
        end
        options = serializer.merged(json.cfg, options)
        return native.json_decode(tostring(text), options, options.decode_max_depth, options.decode_invalid_numbers)
    end
end)
