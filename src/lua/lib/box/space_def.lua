-- Creating, altering and dropping spaces.

local native, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local system = import('box/system')
local objects = import('box/objects')
local Space = import('box/space').methods
local codes = errors.codes

local FIRST_ID, FIRST_UNRECORDED_ID, ID_LIMIT = 512, 2 ^ 30, 2 ^ 31
local OLD_TYPES = {num = 'unsigned', uint = 'unsigned', str = 'string', int = 'integer', ['*'] = 'any'}

local ALTER_OPTIONS = {
    name = 'string', field_count = 'number', user = 'string, number', format = 'table', type = 'string',
    temporary = 'boolean', is_sync = 'boolean', defer_deletes = 'boolean', constraint = 'string, table', foreign_key = 'table',
}
local CREATE_OPTIONS = setmetatable({if_not_exists = 'boolean', engine = 'string', id = 'number', is_local = 'boolean'}, {
    __index = function(_, name) return name ~= 'name' and ALTER_OPTIONS[name] or nil end,
})

local definitions = {}

function definitions.type_name(name)
    return type(name) == 'string' and (OLD_TYPES[name:lower()] or name:lower()) or name
end

local function constraints(given, place)
    local by_name = system.map({})
    for name, func in pairs(type(given) == 'string' and {given} or given) do
        by_name[type(name) == 'string' and name or func] = system.function_id(func, place .. 'constraint ')
    end
    return by_name
end

local function field_reference(field)
    return type(field) == 'number' and field - 1 or field
end

local function foreign_keys(given, place, own)
    local by_name, is_single = system.map({}), type(given.field) ~= 'nil' and type(given.space) ~= 'table'
    for name, key in pairs(is_single and {given} or given) do
        local space = key.space == nil and own or key.space == own.name and own or objects.spaces[key.space]
        if not space then
            errors.illegal(('%sforeign key: space %s was not found'):format(place, key.space))
        end
        local field = field_reference(key.field)
        if type(field) == 'table' then
            field = system.map({})
            for here, there in pairs(key.field) do
                field[field_reference(here)] = field_reference(there)
            end
        end
        by_name[is_single and space.name or name] = {space = space ~= own and space.id or nil, field = field}
    end
    return by_name
end

local function field_of(given, position, own)
    local place, field = ('format[%d]: '):format(position), system.map({})
    given = type(given) == 'table' and given or {given}
    for key, value in pairs(given) do
        if type(key) == 'string' then
            field[key] = value
        end
    end
    field.name = field.name or given[1]
    field.type = field.type or given[given.name and 1 or 2] or 'any'
    if type(field.name) ~= 'string' then
        errors.illegal(place .. 'name (string) is expected')
    elseif type(field.type) ~= 'string' then
        errors.illegal(place .. 'type must be a string')
    end
    field.collation = field.collation and system.collation_id(field.collation, place:sub(1, -3))
    field.constraint = field.constraint and constraints(field.constraint, place)
    field.foreign_key = field.foreign_key and foreign_keys(field.foreign_key, place, own)
    field.default_func = field.default_func and system.function_id(field.default_func, place .. 'field default ')
    return field
end

local function format_of(given, own)
    local format = {}
    for position, field in ipairs(given) do
        format[position] = field_of(field, position, own)
    end
    return format
end

-- Changes the options in the row of a space.
local function apply(flags, options, own)
    if options.type and options.temporary ~= nil then
        errors.illegal("only one of 'type' or 'temporary' may be specified")
    end
    local kind = options.type or options.temporary ~= nil and (options.temporary and 'data-temporary' or 'normal')
    if kind then
        -- Every release knows the flag, and only the third knows the type.
        flags.temporary = kind == 'data-temporary' or nil
        flags.type = kind ~= 'data-temporary' and kind ~= 'normal' and kind or nil
    end
    if options.is_sync ~= nil then
        flags.is_sync = options.is_sync
    end
    for name, normalized in pairs({constraint = constraints, foreign_key = foreign_keys}) do
        if options[name] then
            flags[name] = normalized(options[name], '', own)
            flags[name] = next(flags[name]) and flags[name]
        end
    end
    return system.map(flags)
end

local function owner_of(user)
    if user == nil then
        return system.euid()
    end
    return (system.find(system.vuser, user) or errors.raise(codes.NO_SUCH_USER, user))[1]
end

function definitions.create(name, options)
    arguments.check(name, 'name', 'string')
    options = arguments.options(options, CREATE_OPTIONS)
    if objects.spaces[name] then
        return options.if_not_exists and objects.spaces[name] or errors.raise(codes.SPACE_EXISTS, name), 'not created'
    end
    local is_unrecorded, engine = options.type == 'temporary', options.engine or 'memtx'
    local id = options.id or is_unrecorded and system.next_id(system.vspace, FIRST_UNRECORDED_ID, ID_LIMIT)
    -- The user may not see every space, and the script's own table has them all.
    if not id then
        id = FIRST_ID
        for key in pairs(objects.spaces) do
            id = type(key) == 'number' and key < FIRST_UNRECORDED_ID and math.max(id, key + 1) or id
        end
        id = system.next_id(system.vspace, id, FIRST_UNRECORDED_ID)
    end
    local own = {id = id, name = name}
    local flags = apply({group_id = options.is_local and 1 or nil}, options, own)
    system.space:insert({
        id, owner_of(options.user), name, engine == 'vinyl' and 'memtx' or engine, options.field_count or 0, flags,
        format_of(options.format or {}, own),
    })
    if engine == 'vinyl' then
        native.log(4, ("the space '%s' is held in memory, since lycosa has no vinyl; it counts towards memtx_memory"):format(name))
    end
    return objects.spaces[id], 'created'
end

local function row_of(id)
    return (system.space:get(id) or errors.raise(codes.NO_SUCH_SPACE, id)):totable()
end

function definitions.alter(id, options)
    options = arguments.options(options, ALTER_OPTIONS)
    local row, own = row_of(id), objects.spaces[id]
    row[2] = options.user and owner_of(options.user) or row[2]
    row[3], row[5], row[6] = options.name or row[3], options.field_count or row[5], apply(row[6], options, own)
    row[7] = options.format and format_of(options.format, own) or row[7]
    system.space:replace(row)
end

function definitions.format(id, format)
    if format == nil then
        return (system.vspace:get(id) or errors.raise(codes.NO_SUCH_SPACE, id))[7]
    end
    definitions.alter(id, {format = arguments.check(format, 'format', 'table')})
end

function definitions.rename(id, name)
    system.space:update({row_of(id)[1]}, {{'=', 3, arguments.check(name, 'space_name', 'string')}})
end

function definitions.drop(id, name, options)
    arguments.check(id, 'space_id', 'number')
    options = arguments.options(options, {if_exists = 'boolean'})
    local space = objects.spaces[id]
    if not space then
        return errors.raise_unless(options.if_exists, codes.NO_SUCH_SPACE, name or '#' .. id)
    end
    system.atomically(function()
        local indexes = system.vindex:select({id})
        for position = #indexes, 1, -1 do
            import('box/index_def').drop(id, indexes[position][2])
        end
        system.revoke_all('space', id)
        system.truncate:delete({id})
        system.space:delete({id})
    end)
end

local function id_of(space, method)
    if type(space) ~= 'table' or not space.id then
        arguments.misused('space', method)
    end
    return objects.is_dropped[space] and errors.raise(codes.NO_SUCH_SPACE, space.name) or space.id
end

for _, method in ipairs({'alter', 'format', 'rename'}) do
    Space[method] = function(self, argument)
        return definitions[method](id_of(self, method), argument)
    end
end

function Space:drop()
    return definitions.drop(id_of(self, 'drop'), self.name)
end

function Space:create_index(name, options)
    return import('box/index_def').create(id_of(self, 'create_index'), name, options)
end

return definitions
