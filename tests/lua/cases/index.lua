local s = box.schema.space.create('s', {format = {{'id', 'unsigned'}, {'city', 'string'}, {'age', 'unsigned'}, {'mail', 'string'}}})
local id = s:create_index('id')
local place = s:create_index('place', {parts = {'city', 'age'}, unique = false})
local mail = s:create_index('mail', {type = 'hash', parts = {'mail'}})
for number, city in ipairs({'b', 'a', 'b', 'c', 'a', 'b'}) do
    s:insert({number, city, 20 + number % 3, 'm' .. number})
end

local function ids(tuples)
    local list = {}
    for position, tuple in ipairs(tuples) do list[position] = tuple[1] end
    return table.concat(list, ' ')
end

local function with_parts(name, parts, rows)
    local space = box.schema.space.create(name)
    space:create_index('id')
    local index = space:create_index('second', {parts = parts, unique = false})
    for number, value in ipairs(rows) do space:insert({number, value}) end
    return index
end

case('each iterator', function()
    local found = {}
    for _, name in ipairs({'EQ', 'REQ', 'GE', 'GT', 'LE', 'LT'}) do
        local options = {iterator = name}
        found[name] = {ids(place:select('b', options)), ids(place:select({'b', 20}, options)), ids(place:select(nil, options))}
    end
    return found
end)
case3('the ways to name an iterator', function()
    return ids(id:select(3, 'lt')), ids(id:select(3, box.index.GT)), ids(id:select(3, {iterator = box.index.LE})), id:count(3, 'GT')
end)
case('bad iterators', function()
    return try(id.select, id, 1, {iterator = 'NEAR'}), try(id.select, id, 1, {iterator = 99}), try(id.select, id, 1, {iterator = true}),
        try(id.select, id, 1, 'BITS_ALL_SET'), try(mail.select, mail, 'm1', 'LT'), try(id.pairs, id, 1, 'near')
end)
case('limit and offset', function()
    return ids(id:select(nil, {limit = 2, offset = 1})), ids(id:select({}, {limit = 0})), ids(id:select({}, {offset = 9})),
        ids(id:select({}, {limit = 2ULL})), ids(id:select({}, {limit = -1})), ids(id:select({}, {limit = box.NULL}))
end)
case('get', function()
    return mail:get('m2'), mail:get('none'), try(place.get, place, {'a', 22}), try(mail.get, mail, 1), try(mail.get, mail, {})
end)
case('min and max', function()
    return place:min(), place:max(), place:min('b'), place:max('b'), place:min('aa'), place:max('aa'), try(id.min, id, 'a')
end)
case3('a hash has no extremes', function() return try(mail.min, mail), try(mail.max, mail) end)
case('counts', function()
    return place:count('b'), place:count('b', {iterator = 'LT'}), place:count(), place:len(), mail:count('m1'), mail:len(),
        box.tuple.is(id:random(5)), id:bsize() > 0
end)
case('writes through a secondary index', function()
    s:insert({9, 'z', 1, 'm9'})
    return mail:update('m9', {{'+', 'age', 1}}), try(mail.update, mail, 'm9', {{'=', 'mail', 'm1'}}), try(place.delete, place, {'z', 2}),
        try(place.update, place, {'z', 2}, {}), mail:delete('m9')
end)
case('its members', function()
    return place.id, place.name, place.type, place.unique, place.space_id == s.id, mail.type, s.index[1] == s.index.place,
        place.parts[2].fieldno, place.parts[2].type, place.parts[2].is_nullable
end)
case3('its parts', function() return place.parts, mail.parts, place.hint, mail.hint end)
case('nulls come first', function()
    local index = with_parts('nulls', {{2, 'string', is_nullable = true}}, {'a', box.NULL, 'b'})
    return ids(index:select()), ids(index:select({box.NULL})), ids(index:select({box.NULL}, 'GT'))
end)
case('a collation', function()
    local index = with_parts('collated', {{2, 'string', collation = 'unicode_ci'}}, {'b', 'A', 'a'})
    return ids(index:select()), ids(index:select('a')), index.parts[1].collation
end)
case('a path', function()
    local index = with_parts('paths', {{2, 'unsigned', path = 'a.b'}}, {{a = {b = 2}}, {a = {b = 1}}})
    return ids(index:select()), index.parts[1].path
end)
case('several keys in a row', function()
    local index = with_parts('tags', {{2, 'string', path = '[*]'}}, {{'a', 'c'}, {'b', 'a'}})
    return ids(index:select()), ids(index:pairs():totable()), index:count('a')
end)
case3('pages', function()
    local first, position = place:select({}, {limit = 2, fetch_pos = true})
    return ids(first), ids(place:select({}, {after = position})), ids(place:select({}, {after = first[1], limit = 2})),
        ids(place:select({}, {after = box.NULL, limit = 1})), ids(place:select({}, {after = '', limit = 1})),
        {place:select('none', {fetch_pos = true})}, ids(place:pairs({}, {after = first[2]}):totable())
end)
case3('bad positions', function()
    return try(id.select, id, {}, {after = 1}), try(id.select, id, {}, {after = 'junk'}), try(id.select, id, 1, {after = {5, 'a', 1, 'm'}})
end)
case3('descending parts and excluded nulls', function()
    return ids(with_parts('down', {{2, 'unsigned', sort_order = 'desc'}}, {1, 3, 2}):select()),
        ids(with_parts('sparse', {{2, 'unsigned', exclude_null = true}}, {2, box.NULL, 1}):select())
end)
