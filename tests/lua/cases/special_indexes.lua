local s = box.schema.space.create('s')
s:create_index('id')
local bits = s:create_index('bits', {type = 'bitset', parts = {2, 'unsigned'}, unique = false})
local letters = s:create_index('letters', {type = 'bitset', parts = {3, 'string'}, unique = false})
local place = s:create_index('place', {type = 'rtree', parts = {4, 'array'}, unique = false})
s:insert({1, 0, '', {1, 1}})
s:insert({2, 3, 'a', {3, 3, 0, 0}})
s:insert({3, 6, 'ab', {2, 2.5}})

local function ids(tuples, is_sorted)
    local list = {}
    for position, tuple in ipairs(tuples) do list[position] = tuple[1] end
    if is_sorted then table.sort(list) end
    return table.concat(list, ' ')
end

local function found(index, key, iterator)
    return try(function() return ids(index:select(key, {iterator = iterator})), index:count(key, iterator) end)
end

local ITERATORS = {'EQ', 'REQ', 'ALL', 'GE', 'GT', 'LE', 'LT', 'BITS_ALL_SET', 'BITS_ANY_SET', 'BITS_ALL_NOT_SET', 'OVERLAPS', 'NEIGHBOR'}
for _, iterator in ipairs(ITERATORS) do
    case3('bitset, ' .. iterator, function()
        return found(bits, 0, iterator), found(bits, 2, iterator), found(bits, 5, iterator), found(bits, nil, iterator),
            found(letters, '', iterator), found(letters, 'a', iterator), found(letters, 'ab', iterator)
    end)
    case3('rtree, ' .. iterator, function()
        return found(place, {1, 1}, iterator), found(place, {{0, 0, 3, 3}}, iterator), found(place, {4, 4, 2, 2}, iterator),
            found(place, nil, iterator)
    end)
end

for position, key in ipairs({{1}, {1, 2, 3}, {{1}}, {'a', 1}, {{'a', 1}}, {1, box.NULL}, {{1, 1}, {1, 1}}, {}}) do
    case3('a wrong point ' .. position, function()
        return try(place.select, place, key, 'EQ'), try(s.replace, s, {9, 1, '', key})
    end)
end

case3('what they lack', function()
    local outcomes = {try(bits.select, bits, 'a'), try(bits.select, bits, {1, 2})}
    for _, index in ipairs({bits, place}) do
        for _, method in ipairs({'get', 'min', 'max', 'random', 'delete', 'len'}) do
            table.insert(outcomes, try(index[method], index, 1))
        end
        table.insert(outcomes, try(index.select, index, nil, {fetch_pos = true}))
    end
    for _, dimension in ipairs({0, 3, 21}) do
        table.insert(outcomes, try(s.create_index, s, 'other', {type = 'rtree', parts = {4, 'array'}, dimension = dimension}))
    end
    return table.concat(outcomes, '; ')
end)

case('many rows, before and after a rollback', function()
    local space, state = box.schema.space.create('many'), 1
    pcall(require('fiber').set_max_slice, 60)
    local function draw(limit)
        state = state * 48271 % 2147483647
        return state % limit
    end
    local function row(id) return {id, draw(256), {draw(1e6) - 5e5, draw(1e6) / 7}} end
    space:create_index('id')
    local flags = space:create_index('flags', {type = 'bitset', parts = {2, 'unsigned'}, unique = false})
    box.atomic(function() for id = 1, 5000 do space:insert(row(id)) end end)
    local near = space:create_index('near', {type = 'rtree', parts = {3, 'array'}, unique = false})
    local walk = space:create_index('walk', {type = 'rtree', parts = {3, 'array'}, unique = false, distance = 'manhattan'})
    local function answers()
        return table.concat({
            ids(flags:select(254, 'BITS_ALL_SET'), true), flags:count(9, 'BITS_ANY_SET'), flags:count(9, 'BITS_ALL_NOT_SET'),
            ids(near:select({-1e5, 0, 1e5, 9000}, 'LE'), true), ids(near:select({7, 7}, {iterator = 'NEIGHBOR', limit = 9})),
            ids(walk:pairs({0, 7e4}, 'NEIGHBOR'):take(200):totable()), near:pairs({-1e6, 0, 0, 1e5}, 'OVERLAPS'):length(),
            flags:pairs(1, 'BITS_ANY_SET'):length(), near:len(),
        }, '; ')
    end
    local before = answers()
    box.begin()
    for _ = 1, 4000 do
        space:replace(row(draw(6000)))
        space:delete(draw(6000))
    end
    local during = answers()
    box.rollback()
    return before, during, answers() == before
end)

local count = 0
local function with_function(body, options, flags)
    count = count + 1
    local name = 'f' .. count
    local space = box.schema.space.create(name, {format = {{'id', 'unsigned'}, {'name', 'any'}}})
    space:create_index('id')
    flags = flags or {}
    box.schema.func.create(name, {
        body = 'function(t) ' .. body .. ' end', is_deterministic = not flags.varies, is_sandboxed = not flags.is_open,
        opts = {is_multikey = flags.is_multikey or false},
    })
    options = options or {}
    options.func, options.parts = name, options.parts or {{1, 'unsigned'}}
    return space, space:create_index('made', options)
end

for _, is_multikey in ipairs({false, true}) do
    for _, body in ipairs({'1', '', 'nil', '{}', '{1}, {2}', '{1, 2}', '{"a"}', '{{1}, {1}, {2}}', '{a = 1}', '{{1, 2}}', '{box.NULL}'}) do
        case3(('a function that returns %s, %s'):format(body, is_multikey), function()
            local space, index = with_function('return ' .. body, nil, {is_multikey = is_multikey})
            return try(space.insert, space, {1, 2}):gsub("(can't evaluate function).*", '%1'), ids(index:select())
        end)
    end
end

case3('an unfit function, or unfit parts', function()
    return try(with_function, 'return {1}', nil, {varies = true}),
        try(with_function, 'return {1}', {parts = {{2, 'unsigned'}}}), try(with_function, 'return {1}', {type = 'hash'})
end)

case3('a function that is not sandboxed', function()
    local space, index = with_function('return {require("digest").crc32(t[2])}', nil, {is_open = true})
    return space:insert({1, 'a'}), index:get(require('digest').crc32('a'))
end)

case('a unique function', function()
    local space, index = with_function('return {t.name:lower()}', {parts = {{1, 'string'}}})
    space:insert({1, 'Wolf'})
    space:insert({2, 'ANT'})
    return try(space.insert, space, {3, 'wOLF'}), space:replace({1, 'WOLF'}), index:get('wolf'), index:min(), index:max(),
        index:update('ant', {{'=', 2, 'Zebra'}}), ids(index:select()), index:delete('wolf'), index:count(), space:len(),
        index.func.name, (try(box.schema.func.drop, index.func.name):gsub('function %d+', ''))
end)

case('a function with many keys', function()
    local words = 'local keys = {} for word in t[2]:gmatch("%S+") do table.insert(keys, {word, #word}) end return keys'
    local space, index = with_function(words, {parts = {{1, 'string'}, {2, 'unsigned'}}, unique = false}, {is_multikey = true})
    for id, text in ipairs({'a b c', 'b b', '', 'c dd'}) do space:insert({id, text}) end
    space:update(1, {{'=', 2, 'b dd'}})
    return ids(index:select('b')), ids(index:select('c', 'GE')), ids(index:pairs(nil, 'LE'):totable()), index:len(),
        space:truncate(), index:len()
end)

case3('pages of a function', function()
    local space, index = with_function('return {t[2] % 2}', {unique = false})
    for id = 1, 5 do space:insert({id, id}) end
    local first, position = index:select(nil, {limit = 3, fetch_pos = true})
    return ids(first), position, ids(index:select(nil, {after = position})), try(index.select, index, nil, {after = first[1]})
end)

case3('a function that gives no key', function()
    local space, index = with_function('return {t[3]}', {parts = {{1, 'unsigned', is_nullable = true}}})
    return try(space.insert, space, {1, 1}), try(space.insert, space, {2, 1, box.NULL}), ids(index:select())
end)
