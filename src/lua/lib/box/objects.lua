-- The tables that stand for spaces, indexes, functions and sequences. They follow the schema, whoever changes it.

local _, import = ...
local runtime = import('runtime')
local space_module = import('box/space')

local function weak(mode)
    return setmetatable({}, {__mode = mode})
end

-- The first three have each object under its id and its name.
local objects = {spaces = {}, functions = {}, sequences = {}, formats = weak('k'), is_dropped = weak('k')}
-- A drop can be undone, so a space that a script still holds is found again by its serial number, with its triggers.
local by_serial, serials, shelved = weak('v'), weak('k'), weak('k')
-- This has the rows of _space_sequence, by space.
local bindings = {}

-- Gives the members under their names alone.
local function named(members)
    local shown = {}
    for key, member in pairs(members) do
        shown[key] = type(key) == 'string' and member or nil
    end
    return shown
end

for _, members in ipairs({objects.spaces, objects.functions, objects.sequences}) do
    setmetatable(members, {__serialize = named})
end

getmetatable(objects.spaces).__index = function(_, key)
    return key == '_gc_consumers' and import('box/consumers') or nil
end

local Index, Space = import('box/index').methods, space_module.methods
local index_mt, space_mt = {__index = Index}, {__index = Space}

local function refill(object, fields)
    for key in pairs(object) do
        object[key] = nil
    end
    for key, value in pairs(fields) do
        object[key] = value
    end
    return object
end

local function collation_name(id)
    local collations = objects.spaces._vcollation or objects.spaces._collation
    local is_read, row = pcall(Space.get, collations, id)
    return is_read and row and row[2] or nil
end

local function describe_part(part, kind)
    return {
        fieldno = (part.field or part[1]) + 1,
        type = part.type or part[2],
        is_nullable = part.is_nullable or false,
        exclude_null = part.exclude_null or false,
        collation = part.collation and collation_name(part.collation),
        path = part.path,
        sort_order = kind == 'TREE' and (part.sort_order or 'asc') or nil,
    }
end

-- The functions are described after the spaces.
local func_mt = {
    __index = function(func, key) return key == 'name' and (objects.functions[func.fid] or {}).name or nil end,
    __serialize = function(func) return {fid = func.fid, name = func.name} end,
}

local function describe_index(row)
    local space_id, id, name, kind, options, parts = unpack(row)
    local fields = {space_id = space_id, id = id, name = name, type = kind:upper(), parts = {}}
    if fields.type == 'TREE' or fields.type == 'HASH' then
        fields.unique = options.unique ~= false
    elseif fields.type == 'RTREE' then
        fields.dimension = options.dimension or 2
    end
    if options.func and options.func ~= 0 then
        fields.func = setmetatable({fid = options.func}, func_mt)
    end
    if fields.type == 'TREE' then
        fields.hint = options.hint ~= false
    end
    for position, part in ipairs(parts) do
        fields.parts[position] = describe_part(part, fields.type)
    end
    return fields
end

local function update_indexes(space, rows)
    local before, indexes = {}, space.index or {}
    for key, index in pairs(indexes) do
        before[index.id], indexes[key], objects.is_dropped[index] = index, nil, true
    end
    for _, row in ipairs(rows) do
        local index = setmetatable(refill(before[row[2]] or {}, describe_index(row)), index_mt)
        indexes[index.id], indexes[index.name], objects.is_dropped[index] = index, index, nil
    end
    space.index, space.enabled = indexes, indexes[0] ~= nil
end

local function remove_space(space)
    objects.spaces[space.id] = nil
    if objects.spaces[space.name] == space then
        objects.spaces[space.name] = nil
    end
end

local function drop_space(space)
    remove_space(space)
    update_indexes(space, {})
    objects.is_dropped[space], shelved[space] = true, space_module.swap_triggers(space.id, nil)
end

local function update_space(serial, format, row, index_rows)
    local id, _, name, engine, field_count, options = unpack(row)
    local space = by_serial[serial] or setmetatable({}, space_mt)
    if objects.is_dropped[space] then
        space_module.swap_triggers(id, shelved[space])
    elseif space.id then
        remove_space(space)
    end
    local kind = options.type or options.temporary and 'data-temporary' or 'normal'
    space.id, space.name, space.engine, space.field_count, space.type = id, name, engine, field_count, kind
    space.temporary, space.is_local = kind ~= 'normal', options.group_id == 1
    space.is_sync, space.state = options.is_sync or false, {is_sync = options.is_sync or false}
    by_serial[serial], serials[space], objects.formats[space] = space, serial, format
    objects.is_dropped[space], shelved[space] = nil, nil
    objects.spaces[id], objects.spaces[name] = space, space
    update_indexes(space, index_rows)
end

-- `kind` is the module that describes the objects of these rows.
local function exchange(members, kind, old_rows, new_rows)
    local before = {}
    for _, row in ipairs(old_rows) do
        local id, _, name = unpack(row)
        before[id], members[id], members[name] = members[id], nil, nil
    end
    for _, row in ipairs(new_rows) do
        local member = setmetatable(refill(before[row[1]] or {}, kind.describe(row)), kind.metatable)
        members[member.id], members[member.name] = member, member
    end
end

local function note_sequence(id)
    local row, index = bindings[id] or {}, objects.spaces[id] and objects.spaces[id].index[0] or {}
    index.sequence_id, index.sequence_fieldno = row[2], row[4] and row[4] + 1
    index.sequence_path = row[5] ~= '' and row[5] or nil
end

-- Each argument but the first has the old rows of a system space, and the new.
runtime.hook('schema_changed', function(changes, function_rows, sequence_rows, binding_rows)
    -- The system spaces come first, since an index names its collations by them.
    table.sort(changes, function(left, right) return left[1] < right[1] end)
    for _, change in ipairs(changes) do
        local id, serial, format, row, index_rows = unpack(change)
        if objects.spaces[id] and serials[objects.spaces[id]] ~= serial then
            drop_space(objects.spaces[id])
        end
        if serial then
            update_space(serial, format, row, index_rows)
            note_sequence(id)
        end
    end
    exchange(objects.functions, import('box/func'), unpack(function_rows))
    exchange(objects.sequences, import('box/sequence'), unpack(sequence_rows))
    for side, rows in ipairs(binding_rows) do
        for _, row in ipairs(rows) do
            bindings[row[1]] = side == 2 and row or nil
            note_sequence(row[1])
        end
    end
end)

return objects
