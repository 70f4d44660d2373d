-- Sets rows of a Tarantool that still hold what a comparison has seen. Tuples stay bytes, since Lua changes types.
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
local function get(space, key)
    local found, start, finish = ffi.new('box_tuple_t *[1]'), ends(key)
    check(ffi.C.box_index_get(space, 0, start, finish, found))
    return found[0] == nil and '' or msgpack.encode(ffi.cast('box_tuple_t &', found[0]))
end

local function set(space, key, tuple)
    local start, finish = ends(tuple == '' and key or tuple)
    if tuple == '' then
        check(ffi.C.box_delete(space, 0, start, finish, nil))
    else
        check(ffi.C.box_replace(space, start, finish, nil))
    end
    return 'Done'
end

local function mend(space, key, new, old)
    return get(space, key) == old and set(space, key, new) or 'Spared'
end

-- Rows may have swapped their unique keys. The deletions reach the source too, so none may stand without its new row.
local function mend_together(rows, outcomes)
    local start = box.savepoint()
    local is_done = pcall(function()
        for _, row in pairs(rows) do
            set(row[1], row[2], '')
        end
        for _, row in pairs(rows) do
            set(unpack(row))
        end
    end)
    if not is_done then
        return box.rollback_to_savepoint(start)
    end
    for number in pairs(rows) do
        outcomes[number] = 'Done'
    end
end

-- Within a transaction nothing yields, so no other write comes between a look and its change.
local outcomes, blocked = {}, {}
box.atomic(function(rows)
    for number, row in ipairs(rows) do
        local is_done, outcome = pcall(mend, unpack(row))
        outcomes[number] = is_done and outcome or { Refused = tostring(outcome) }
        blocked[number] = not is_done and outcome.code == box.error.TUPLE_FOUND and row or nil
    end
    mend_together(blocked, outcomes)
end, ...)
return outcomes
