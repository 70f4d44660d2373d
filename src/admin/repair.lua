-- Sets rows of a Tarantool that still hold what a comparison has seen. Tuples stay bytes, since Lua would change their types.
local ffi, msgpack = require('ffi'), require('msgpack')
for _, declaration in ipairs({
    'int box_replace(uint32_t, const char *, const char *, box_tuple_t **);',
    'int box_delete(uint32_t, uint32_t, const char *, const char *, box_tuple_t **);',
    'int box_index_get(uint32_t, uint32_t, const char *, const char *, box_tuple_t **);',
}) do
    pcall(ffi.cdef, declaration)
end

local function check(status)
    if status ~= 0 then
        box.error()
    end
end

local function ends(bytes)
    local start = ffi.cast('const char *', bytes)
    return start, start + #bytes
end

-- An empty string stands for no tuple.
local function set(space, key, new, old)
    local found, start, finish = ffi.new('box_tuple_t *[1]'), ends(key)
    check(ffi.C.box_index_get(space, 0, start, finish, found))
    if (found[0] == nil and '' or msgpack.encode(ffi.cast('box_tuple_t &', found[0]))) ~= old then
        return 'Spared'
    end
    if new == '' then
        check(ffi.C.box_delete(space, 0, start, finish, nil))
    else
        start, finish = ends(new)
        check(ffi.C.box_replace(space, start, finish, nil))
    end
    return 'Done'
end

-- Within a transaction nothing yields, so no other write comes between a look and its change.
local outcomes = {}
box.atomic(function(rows)
    for number, row in ipairs(rows) do
        local is_done, outcome = pcall(set, unpack(row))
        outcomes[number] = is_done and outcome or { Refused = tostring(outcome) }
    end
end, ...)
return outcomes
