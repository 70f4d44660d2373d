-- Creating, altering and dropping indexes, with the sequences that fill their keys.

local _, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local system = import('box/system')
local objects = import('box/objects')
local type_name = import('box/space_def').type_name
local Index = import('box/index').methods
local codes = errors.codes

-- These go into the row as they are.
local STORED = {unique = 'boolean', dimension = 'number', distance = 'string', hint = 'boolean'}
local OPTIONS = setmetatable({
    if_not_exists = 'boolean', id = 'number', name = 'string', type = 'string', parts = 'table',
    sequence = 'boolean, number, string, table', func = 'number, string',
    -- These are vinyl's, and mean nothing in memory.
    run_count_per_level = 'number', run_size_ratio = 'number', range_size = 'number', page_size = 'number', bloom_fpr = 'number',
}, {__index = STORED})
local TYPES = {}
for name in ('any unsigned string number double integer boolean varbinary scalar decimal uuid datetime interval array map'
    .. ' int8 uint8 int16 uint16 int32 uint32 int64 uint64 float32 float64'):gmatch('%S+') do
    TYPES[name] = true
end

local definitions = {}

-- Gives the number of the field that a name or a JSON path begins with, counted from 1, and the rest of the path.
local function resolve(format, reference, place)
    if type(reference) == 'number' then
        return reference >= 1 and reference or errors.illegal(place .. ': field (number) must be one-based')
    elseif type(reference) ~= 'string' then
        errors.illegal(place .. ': field (name or number) is expected')
    end
    local number, path = reference:match('^%[(%d+)%](.*)$')
    if number then
        return tonumber(number), path ~= '' and path or nil
    end
    local _, name, rest = reference:match([=[^%[(["'])(.-)%1%](.*)$]=])
    if not name then
        name, rest = reference:match('^%.?([^.%[]+)(.*)$')
    end
    for _, wanted in ipairs({reference, name}) do
        for position, field in ipairs(format) do
            if field.name == wanted then
                return position, wanted ~= reference and rest ~= '' and rest or nil
            end
        end
    end
    errors.illegal(("%s: field was not found by name '%s'"):format(place, reference))
end

-- Gives one table for each part, whichever of the forms the list has.
local function listed(parts)
    if #parts == 0 then
        errors.illegal('options.parts must have at least one part')
    end
    for key in pairs(parts) do
        if type(key) == 'string' then
            return {parts}
        end
    end
    local list, has_types = {}, type(parts[1]) == 'number' and TYPES[type_name(parts[2]) or '']
    for position = 1, #parts, has_types and 2 or 1 do
        local part = parts[position]
        table.insert(list, has_types and {part, parts[position + 1]} or type(part) == 'table' and part or {part})
    end
    return list
end

local function part_of(given, position, format)
    local place, part = ('options.parts[%d]'):format(position), system.map({})
    for key, value in pairs(given) do
        if type(key) == 'string' then
            part[key] = value
        end
    end
    local number, path = resolve(format, given.field or given.fieldno or given[1], place)
    local field = not (path or part.path) and format[number] or {}
    part.field, part.fieldno, part.path = number - 1, nil, path or part.path
    part.type = type_name(part.type or given[(given.field or given.fieldno) and 1 or 2] or field.type or 'scalar')
    if type(part.type) ~= 'string' then
        errors.illegal(place .. ': type (string) is expected')
    end
    part.type = part.type == 'any' and given.type == nil and 'scalar' or part.type
    part.collation = part.collation and system.collation_id(part.collation, place) or field.collation
    if part.is_nullable == nil then
        part.is_nullable = ((format[number] or {}).is_nullable or part.exclude_null) and true or nil
    end
    -- An old release does not know these, and they say nothing.
    part.exclude_null, part.sort_order = part.exclude_null or nil, part.sort_order ~= 'asc' and part.sort_order or nil
    return part
end

local function parts_of(given, space_id)
    local format, parts, short = import('box/space_def').format(space_id), {}, {}
    for position, part in ipairs(listed(given)) do
        parts[position] = part_of(part, position, format)
        for key in pairs(parts[position]) do
            short = (key == 'field' or key == 'type') and short or nil
        end
        if short then
            short[position] = {parts[position].field, parts[position].type}
        end
    end
    return short or parts
end

local function unbind(space_id)
    local binding = objects.spaces[space_id].index[0].sequence_id and system.space_sequence:delete({space_id})
    if binding and binding[3] then
        import('box/sequence').drop(binding[2])
    end
end

-- `wanted` is true for a new sequence, or names one, or is a table that may name the field too.
local function bind(space_id, wanted)
    local space = objects.spaces[space_id]
    if type(wanted) ~= 'table' then
        wanted = {id = wanted ~= true and wanted or nil}
    end
    local id, field, path = wanted.id, space.index[0].parts[1].fieldno, space.index[0].parts[1].path
    if wanted.field then
        field, path = resolve(space:format(), wanted.field, 'sequence field')
    end
    local sequence = id and (objects.sequences[id] or errors.raise(codes.NO_SUCH_SEQUENCE, id))
        or import('box/sequence').create(space.name .. '_seq')
    system.space_sequence:replace(system.fitted(system.space_sequence, {space_id, sequence.id, not id, field - 1, path or ''}))
end

local function check_sequence(options, id, name, space)
    if options.sequence and id ~= 0 then
        errors.raise(codes.MODIFY_INDEX, name, space.name, 'sequence cannot be used with a secondary key')
    end
end

local function store_options(stored, options)
    for name in pairs(STORED) do
        if options[name] ~= nil then
            stored[name] = options[name]
        end
    end
    stored.func = options.func and system.function_id(options.func, '') or stored.func
    return system.map(stored)
end

local function default_parts(kind, space)
    if kind == 'rtree' or kind == 'bitset' then
        return {2, kind == 'rtree' and 'array' or 'unsigned'}
    end
    local first = space:format()[1]
    return first and type_name(first.type or 'any') ~= 'any' and {1} or {1, 'unsigned'}
end

-- Tarantool builds a functional index only when it sees this row.
local function register_function(space_id, id, func)
    local is_done, failure = pcall(system.func_index.insert, system.func_index, {space_id, id, func})
    if not is_done then
        system.index:delete({space_id, id})
        error(failure, 0)
    end
end

function definitions.create(space_id, name, options)
    arguments.check(space_id, 'space_id', 'number')
    arguments.check(name, 'name', 'string')
    options = arguments.options(options, OPTIONS)
    local space = objects.spaces[space_id] or errors.raise(codes.NO_SUCH_SPACE, '#' .. space_id)
    if space.index[name] then
        return options.if_not_exists and space.index[name] or errors.raise(codes.INDEX_EXISTS, name), 'not created'
    end
    local kind, id = (options.type or 'tree'):lower(), options.id or 0
    for key in pairs(options.id and {} or space.index) do
        id = type(key) == 'number' and math.max(id, key + 1) or id
    end
    check_sequence(options, id, name, space)
    local stored = store_options({unique = kind ~= 'rtree' and kind ~= 'bitset'}, options)
    local row = {space_id, id, name, kind, stored, parts_of(options.parts or default_parts(kind, space), space_id)}
    -- Outside a transaction, the others go on while the index is built.
    if not options.sequence then
        system.index:insert(row)
        if stored.func then
            register_function(space_id, id, stored.func)
        end
        return space.index[name]
    end
    system.atomically(function()
        system.index:insert(row)
        bind(space_id, options.sequence)
    end)
    return space.index[name]
end

function definitions.drop(space_id, id)
    local space = objects.spaces[space_id] or errors.raise(codes.NO_SUCH_SPACE, '#' .. space_id)
    local row = system.vindex:get({space_id, id}) or errors.raise(codes.NO_SUCH_INDEX_ID, id, space.name)
    system.atomically(function()
        if id == 0 then
            unbind(space_id)
        elseif row[5].func then
            system.func_index:delete({space_id, id})
        end
        system.index:delete({space_id, id})
    end)
end

function definitions.alter(space_id, id, options)
    options = arguments.options(options, OPTIONS)
    local space = objects.spaces[space_id] or errors.raise(codes.NO_SUCH_SPACE, '#' .. space_id)
    local row = (system.vindex:get({space_id, id}) or errors.raise(codes.NO_SUCH_INDEX_ID, id, space.name)):totable()
    check_sequence(options, id, row[3], space)
    row[3], row[4], row[5] = options.name or row[3], (options.type or row[4]):lower(), store_options(row[5], options)
    row[6] = options.parts and parts_of(options.parts, space_id) or row[6]
    local has_new_id = options.id ~= nil and options.id ~= id
    if options.sequence == nil and not has_new_id then
        system.index:replace(row)
        return
    end
    system.atomically(function()
        if has_new_id then
            row[2] = options.id
            system.index:delete({space_id, id})
        end
        system.index:replace(row)
        if id == 0 and not (options.sequence == true and space.index[0].sequence_id) then
            unbind(space_id)
            return options.sequence and bind(space_id, options.sequence)
        end
    end)
end

function definitions.rename(space_id, id, name)
    system.index:update({space_id, id}, {{'=', 3, arguments.check(name, 'name', 'string')}})
end

for _, method in ipairs({'alter', 'drop', 'rename'}) do
    Index[method] = function(self, argument)
        if type(self) ~= 'table' or not self.space_id then
            arguments.misused('index', method)
        elseif objects.is_dropped[self] then
            errors.raise(codes.NO_SUCH_INDEX_ID, self.id, (objects.spaces[self.space_id] or {name = '#' .. self.space_id}).name)
        end
        definitions[method](self.space_id, self.id, argument)
    end
end

return definitions
