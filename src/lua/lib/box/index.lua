-- The methods of an index that read and write tuples. A space passes its own on to its primary index.

local native, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local select_tuples, generation = native.select, native.generation

local ITERATORS = {
    EQ = 0, REQ = 1, ALL = 2, LT = 3, LE = 4, GE = 5, GT = 6, BITS_ALL_SET = 7, BITS_ANY_SET = 8,
    BITS_ALL_NOT_SET = 9, OVERLAPS = 10, NEIGHBOR = 11, NP = 12, PP = 13,
}
local NO_LIMIT = 2 ^ 32 - 1
-- An iterator reads up to so many tuples ahead, for as long as nothing is written.
local MAX_AHEAD = 64
local NO_OPTIONS = {}

local Index = {}

local function space_of(index, method)
    return type(index) == 'table' and index.space_id or arguments.misused('index', method)
end

local function is_empty(key)
    return key == nil or (type(key) == 'table' or native.kind_of(key) == 'tuple') and #key == 0
end

-- The options may be an iterator alone.
local function parse(key, options)
    local iterator = options
    if type(options) == 'table' then
        iterator = options.iterator
    else
        options = NO_OPTIONS
    end
    if iterator == nil then
        return is_empty(key) and ITERATORS.ALL or ITERATORS.EQ, options
    elseif type(iterator) == 'number' then
        return iterator, options
    end
    return ITERATORS[tostring(iterator):upper()] or errors.raise(errors.codes.ITERATOR_TYPE, iterator), options
end

local function amount(value, default)
    if value == nil then
        return default
    end
    value = tonumber(value) or errors.illegal('offset and limit should be numbers')
    return value >= 0 and math.min(math.floor(value), NO_LIMIT) or NO_LIMIT
end

local function start_of(options)
    local after = options.after
    if after ~= nil and type(after) ~= 'string' and type(after) ~= 'table' and native.kind_of(after) ~= 'tuple' then
        errors.raise(errors.codes.ITERATOR_POSITION)
    end
    return type(after) == 'table' and next(after) == nil and '' or after
end

function Index:get(key)
    return native.get(space_of(self, 'get'), self.id, key)
end

function Index:select(key, given)
    local space = space_of(self, 'select')
    local iterator, options = parse(key, given)
    local offset, limit = amount(options.offset, 0), amount(options.limit, NO_LIMIT)
    return select_tuples(space, self.id, key, iterator, offset, limit, start_of(options), options.fetch_pos)
end

function Index:count(key, given)
    local space = space_of(self, 'count')
    local iterator, options = parse(key, given)
    return native.count(space, self.id, key, iterator, amount(options.offset, 0))
end

function Index:len()
    return Index.count(self)
end

function Index:bsize()
    local ENTRY_SIZE = 22
    return ENTRY_SIZE * Index.count(self)
end

local function refuse(index, method)
    local space = import('box/objects').spaces[index.space_id].name
    local reason = ("Index '%s' (%s) of space '%s' (memtx) does not support %s()"):format(index.name, index.type, space, method)
    errors.module({code = errors.codes.UNSUPPORTED_INDEX_FEATURE, reason = reason})
end

for name, iterator in pairs({min = ITERATORS.GE, max = ITERATORS.LE}) do
    local equal = name == 'min' and ITERATORS.EQ or ITERATORS.REQ
    Index[name] = function(self, key)
        local space = space_of(self, name)
        if self.type ~= 'TREE' then
            refuse(self, name)
        end
        local found = select_tuples(space, self.id, key, is_empty(key) and iterator or equal, 0, 1)[1]
        if found then
            return found
        end
    end
end

function Index:random(seed)
    local count = Index.count(self)
    if self.type == 'BITSET' or self.type == 'RTREE' then
        refuse(self, 'random')
    end
    if count > 0 then
        return select_tuples(self.space_id, self.id, nil, ITERATORS.ALL, (tonumber(seed) or math.random(count)) % count, 1)[1]
    end
end

function Index:update(key, operations)
    return native.update(space_of(self, 'update'), self.id, key, arguments.operations(operations, 'index:update(key, ops)'))
end

function Index:delete(key)
    return native.delete(space_of(self, 'delete'), self.id, key)
end

-- A position has the key of the index, and then the other parts of the primary key if it needs them to be unique.
local function position_parts(index)
    local parts, is_taken, needs_primary = {}, {}, not index.unique
    for position, part in ipairs(index.parts) do
        parts[position], is_taken[part.fieldno .. (part.path or '')] = part, true
        needs_primary = needs_primary or part.is_nullable
    end
    for _, part in ipairs(needs_primary and import('box/objects').spaces[index.space_id].index[0].parts or {}) do
        if not is_taken[part.fieldno .. (part.path or '')] then
            table.insert(parts, part)
        end
    end
    return parts
end

function Index:tuple_pos(row)
    if self.func then
        errors.raise(errors.codes.UNSUPPORTED, 'Functional index', 'position by tuple')
    end
    local tuple, parts, key = native.tuple_new(row), position_parts(self), {}
    for position, part in ipairs(parts) do
        local path = part.path and part.path:gsub('^[^.%[]', '.%0') or ''
        key[position] = tuple[('[%d]%s'):format(part.fieldno, path)]
        if key[position] == nil then
            key[position] = import('runtime').NULL
        end
    end
    return import('digest').base64_encode(native.encode(key), {nopad = true, nowrap = true})
end

-- In such an index, a tuple does not tell its own position.
local function is_multikey(index)
    for _, part in ipairs(index.parts) do
        if part.path and part.path:find('[*]', 1, true) then
            return true
        end
    end
    return index.func ~= nil
end

local function fetch(scan)
    local index = scan.index
    -- A HASH index takes ALL with any key, and cannot go on from there with that.
    local key = (scan.iterator ~= ITERATORS.ALL or index.type ~= 'HASH') and scan.key or nil
    scan.tuples, scan.position = select_tuples(
        index.space_id, index.id, key, scan.iterator, scan.offset, scan.ahead, scan.after, scan.is_multikey, true)
    scan.taken, scan.generation = 0, generation()
end

-- It goes on from the last tuple that it gave, so that survives any write and any yield.
local function step(scan)
    local is_fresh = scan.generation == generation()
    if not scan.tuples or import('box/objects').is_dropped[scan.index] then
        return nil
    elseif not is_fresh or scan.taken == scan.ahead then
        scan.ahead = is_fresh and not scan.is_multikey and math.min(2 * scan.ahead, MAX_AHEAD) or 1
        fetch(scan)
    end
    local tuple = scan.tuples[scan.taken + 1]
    if not tuple then
        scan.tuples = nil
        return nil
    end
    scan.taken, scan.after, scan.offset = scan.taken + 1, scan.position or tuple, 0
    return scan, tuple
end

function Index:pairs(key, given)
    space_of(self, 'pairs')
    local iterator, options = parse(key, given)
    local scan = {
        index = self, iterator = iterator, offset = amount(options.offset, 0), after = start_of(options),
        ahead = 1, is_multikey = is_multikey(self),
        -- The script may change its table meanwhile.
        key = type(key) == 'table' and native.tuple_new(key) or key,
    }
    fetch(scan)
    return import('fun').wrap(step, scan, scan)
end
Index.iterator = Index.pairs

return {methods = Index, ITERATORS = ITERATORS}
