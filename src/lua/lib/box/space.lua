-- The methods of a space that read and write tuples, and its triggers.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local triggers = import('triggers')
local misused, check_operations = import('box/arguments').misused, import('box/arguments').operations
local Index = import('box/index').methods
local get, insert, replace, update, delete = native.get, native.insert, native.replace, native.update, native.delete

local Space = {}

local function primary(space, method)
    if type(space) ~= 'table' or not space.index then
        misused('space', method)
    end
    return space.index[0]
end

local function existing_primary(space, method)
    return primary(space, method) or errors.raise(errors.codes.NO_SUCH_INDEX_ID, 0, space.name)
end

local function check_exists(space, method)
    if not primary(space, method) and import('box/objects').is_dropped[space] then
        errors.raise(errors.codes.NO_SUCH_SPACE, space.id)
    end
end

local TAKES_KEY = {get = true, update = true, delete = true}

local function refuse(space, method)
    if not TAKES_KEY[method] then
        check_exists(space, method)
    end
    existing_primary(space, method)
end

-- A dropped space has no index, so these cannot reach the next holder of its id.
local function id_of(space, method)
    local index = type(space) == 'table' and space.index
    return index and index[0] and space.id or refuse(space, method)
end

function Space:get(key)
    return get(id_of(self, 'get'), 0, key)
end

function Space:insert(tuple)
    return insert(id_of(self, 'insert'), 0, tuple)
end

function Space:replace(tuple)
    return replace(id_of(self, 'replace'), 0, tuple)
end
Space.put = Space.replace

function Space:update(key, operations)
    return update(id_of(self, 'update'), 0, key, check_operations(operations, 'index:update(key, ops)'))
end

function Space:upsert(tuple, operations)
    return native.upsert(id_of(self, 'upsert'), 0, tuple, check_operations(operations, 'space:upsert(tuple_key, ops)'))
end

function Space:delete(key)
    return delete(id_of(self, 'delete'), 0, key)
end

function Space:select(key, options)
    return Index.select(existing_primary(self, 'select'), key, options)
end

function Space:pairs(key, options)
    local index = primary(self, 'pairs')
    if not index then
        return import('fun').iter({})
    end
    return Index.pairs(index, key, options)
end

function Space:count(key, options)
    local index = primary(self, 'count')
    return index and Index.count(index, key, options) or 0
end

function Space:len()
    local index = primary(self, 'len')
    return index and Index.count(index) or 0
end

function Space:bsize()
    return primary(self, 'bsize') and native.size(self.id, 0, nil, import('box/index').ITERATORS.ALL) or 0
end

function Space:truncate()
    check_exists(self, 'truncate')
    native.truncate(self.id)
end

function Space:auto_increment(tuple)
    local last = Index.max(existing_primary(self, 'auto_increment'))
    table.insert(tuple, 1, last and last[1] + 1 or 1)
    return insert(self.id, 0, tuple)
end

function Space:frommap(map, options)
    if type(self) ~= 'table' or type(map) ~= 'table' then
        error('Usage: space:frommap(map, opts)', 2)
    end
    local format, positions, fields = import('box/objects').formats[self], {}, {}
    for position, name in ipairs(native.format_names(format)) do
        positions[name], fields[position] = position, runtime.NULL
    end
    local last = 0
    for name, value in pairs(map) do
        if not positions[name] then
            return nil, ("Unknown field '%s'"):format(name)
        end
        fields[positions[name]], last = value, math.max(last, positions[name])
    end
    fields = {unpack(fields, 1, last)}
    if options and options.table then
        return fields
    end
    local is_made, tuple = pcall(native.tuple_new, fields, format)
    if is_made then
        return tuple
    end
    return nil, tostring(tuple)
end

-- This has the triggers of each space, by its id.
local watched = {}

local function tell(id)
    local own = watched[id] or {}
    local runs = own.before_replace and not own.is_off
    native.watch_space(id, runs and #own.before_replace.functions > 0 or false, runs and #own.on_replace.functions > 0 or false)
end

local function triggers_of(space, method)
    check_exists(space, method)
    native.check_may_set_triggers()
    local id = space.id
    local function on_change() tell(id) end
    watched[id] = watched[id] or {before_replace = triggers.new(on_change), on_replace = triggers.new(on_change)}
    return watched[id]
end

for _, name in ipairs({'on_replace', 'before_replace'}) do
    Space[name] = function(self, ...)
        if type(self) ~= 'table' then
            error(('usage: space:%s(function | nil, [function | nil], [string])'):format(name), 2)
        end
        return triggers_of(self, name)[name]:set(...)
    end
end

function Space:run_triggers(runs)
    triggers_of(self, 'run_triggers').is_off = not runs
    tell(self.id)
end

local function fire(id, name, ...)
    if watched[id] then
        watched[id][name]:run(...)
    end
end

runtime.hook('on_replace', function(id, old, new, request)
    local space = import('box/objects').spaces[id]
    fire(id, 'on_replace', old, new, space and space.name, request)
end)

-- A trigger that returns nothing leaves the tuple as it is, and one that returns nil deletes it.
local function outcome(wanted, ...)
    local value = ...
    if select('#', ...) == 0 then
        return wanted
    elseif value == nil then
        return nil
    end
    return native.kind_of(value) == 'tuple' and value or errors.raise(errors.codes.BEFORE_REPLACE_RET)
end

runtime.hook('before_replace', function(id, old, new, request)
    local space, wanted = import('box/objects').spaces[id], new
    for _, trigger in ipairs(watched[id] and watched[id].before_replace.functions or {}) do
        wanted = outcome(wanted, trigger(old, wanted, space.name, request))
    end
    if rawequal(wanted, new) then
        return
    end
    -- To an insert, no change means no tuple, even if its key is taken.
    local unchanged = request ~= 'INSERT' and old or nil
    return rawequal(wanted, unchanged) and 'skip' or 'instead', wanted
end)

return {
    methods = Space,
    fire = fire,
    -- Gives the triggers that the id had.
    swap_triggers = function(id, new)
        local old = watched[id]
        watched[id] = new
        tell(id)
        return old
    end,
}
