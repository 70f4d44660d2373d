-- Foreign keys, constraints, and defaults that functions give.

local function space(name, options, indexes)
    local made = box.schema.space.create(name, options)
    made:create_index('primary')
    for position, index in ipairs(indexes or {}) do
        made:create_index('i' .. position, index)
    end
    return made
end

local ID, NAME = {'id', 'unsigned'}, {'name', 'string'}
local BY_SECOND = {parts = {2}, unique = false}

local function reference(key, is_nullable)
    return {'other', 'any', is_nullable = is_nullable, foreign_key = key}
end

local function func(name, body, options)
    options = options or {is_deterministic = true}
    options.body = body
    box.schema.func.create(name, options)
    return name
end

-- The ids of functions differ.
local function refusal_to_drop(name)
    return (try(box.schema.func.drop, name):gsub('function %d+', 'function'))
end

case3('a field refers to a row', function()
    local cities = space('cities', {format = {ID, NAME}})
    local people = space('people', {
        format = {ID, {'city', 'scalar', is_nullable = true, foreign_key = {space = 'cities', field = 'id'}}},
    }, {BY_SECOND})
    cities:insert({1, 'a'})
    cities:insert({2, 'b'})
    return people:insert({1, 1}), people:insert({2}), people:insert({3, box.NULL}), try(people.insert, people, {4, 9}),
        try(people.insert, people, {1, 9}), try(people.insert, people, {4, 'x'}), try(people.update, people, 1, {{'=', 2, 9}}),
        try(people.upsert, people, {1, 9}, {}), try(cities.delete, cities, 1), cities:replace({1, 'c'}), cities:delete(2),
        try(cities.insert, cities, {1, 'd'}), people:select()
end)
case3('a space that is referred to stays', function()
    local cities, people = box.space.cities, box.space.people
    local refusals = {try(cities.truncate, cities), try(cities.drop, cities), try(cities.index.primary.drop, cities.index.primary)}
    people:truncate()
    local emptied = try(cities.truncate, cities)
    people:drop()
    return refusals, emptied, try(cities.drop, cities)
end)
case3('a key needs an index on each side', function()
    local kinds = space('kinds', {format = {ID, NAME, {'code', 'unsigned'}}}, {{parts = {2}}, {parts = {3}, unique = false}})
    local named = space('named', {format = {ID, reference({by_name = {space = 'kinds', field = 2}})}})
    local coded = space('coded', {format = {ID, reference({space = 'kinds', field = 'code'}, true)}})
    local wrong = space('wrong', {format = {ID, reference({space = 'kinds', field = 'none'}, true)}})
    kinds:insert({1, 'a', 1})
    local outcomes = {try(named.insert, named, {1, 'a'}), try(coded.insert, coded, {1, 1}), try(coded.insert, coded, {2}),
        try(wrong.insert, wrong, {1, 1})}
    coded:drop()
    wrong:drop()
    return outcomes, try(kinds.delete, kinds, 1), try(kinds.update, kinds, 1, {{'=', 3, 2}}), try(kinds.update, kinds, 1, {{'=', 2, 'b'}})
end)
case3('a key of several fields', function()
    local shelves = space('shelves', {format = {ID, NAME, {'row', 'unsigned'}}}, {{parts = {3, 2}}})
    local books = space('books', {
        format = {ID, {'shelf', 'string', is_nullable = true}, {'row', 'unsigned', is_nullable = true}},
        foreign_key = {place = {space = 'shelves', field = {shelf = 'name', row = 'row'}}},
    }, {{parts = {2, 3}, unique = false}})
    shelves:insert({1, 'a', 7})
    return books:insert({1, 'a', 7}), books:insert({2}), try(books.insert, books, {3, 'a', 8}), try(books.insert, books, {3, 'a'}),
        try(shelves.delete, shelves, 1), try(shelves.update, shelves, 1, {{'=', 3, 8}}), books:delete(1), shelves:delete(1)
end)
case3('a space refers to itself', function()
    local tree = space('tree', {format = {ID, {'parent', 'unsigned', is_nullable = true, foreign_key = {field = 'id'}}}}, {BY_SECOND})
    return try(tree.insert, tree, {1, 1}), tree:insert({1}), tree:insert({2, 1}), try(tree.delete, tree, 1), tree:replace({2, 2}),
        try(tree.delete, tree, 2), try(tree.truncate, tree), try(tree.drop, tree)
end)
case3('a new key is held against the rows', function()
    local owners, pets = space('owners', {format = {ID}}), space('pets')
    local format = {ID, reference({space = 'owners', field = 'id'})}
    pets:insert({1, 5})
    local refusal = try(pets.format, pets, format)
    owners:insert({5})
    return refusal, try(pets.format, pets, format), try(pets.insert, pets, {2, 6}), try(pets.format, pets, {}), pets:insert({2, 6})
end)
case3('a key cannot lead to data that lives less long', function()
    space('brief', {temporary = true})
    space('near', {is_local = true})
    local to_none = {foreign_key = {key = {space = 901, field = {a = 'b'}}}}
    return try(space, 'to_brief', {format = {ID, reference({space = 'brief', field = 1})}}),
        try(space, 'to_near', {format = {ID, reference({space = 'near', field = 1})}}),
        try(box.space._space.insert, box.space._space, {900, 1, 'lost', 'memtx', 0, to_none, {}})
end)
case3('a key holds within a transaction', function()
    local parents = space('parents')
    local children = space('children', {format = {ID, {'of', 'unsigned', foreign_key = {space = 'parents', field = 1}}}}, {BY_SECOND})
    return box.atomic(function()
        return try(children.insert, children, {1, 1}), parents:insert({1}), children:insert({1, 1}), try(parents.delete, parents, 1)
    end)
end)

case3('a field has a constraint', function()
    func('positive', 'function(value, name) return name == "positive" and value ~= nil and value > 0 end')
    local sums = space('sums', {format = {ID, {'sum', 'scalar', is_nullable = true, constraint = 'positive'}}})
    return sums:insert({1, 5}), try(sums.insert, sums, {2, -1}), try(sums.insert, sums, {2, 'x'}), try(sums.insert, sums, {2}),
        try(sums.insert, sums, {3, box.NULL}), try(sums.update, sums, 1, {{'-', 2, 5}}), try(sums.upsert, sums, {1, -1}, {}),
        try(sums.insert, sums, {1, -1}), sums:delete(1), refusal_to_drop('positive')
end)
case3('a tuple has a constraint', function()
    func('rising', 'function(tuple) return tuple.low < tuple[3] end')
    func('truthy', 'function() return 1 end')
    local ranges = space('ranges', {format = {ID, {'low', 'number'}, {'high', 'number'}}, constraint = {order = 'rising'}})
    local loose = space('loose', {constraint = 'truthy'})
    return ranges:insert({1, 1, 2}), try(ranges.insert, ranges, {2, 2, 1}), try(loose.insert, loose, {1})
end)
case3('a constraint is held against the rows, and against what a trigger makes', function()
    func('short', 'function(tuple) return #tuple < 3 end')
    local rows = space('rows')
    rows:insert({1, 2, 3})
    local refusal = try(rows.alter, rows, {constraint = 'short'})
    rows:replace({1})
    rows:alter({constraint = 'short'})
    rows:before_replace(function(_, new) return box.tuple.new({new[1], new[2], new[2] == 'grow' or nil}) end)
    return refusal, try(rows.insert, rows, {2, 'grow'}), rows:insert({2, 'stay'})
end)
case3('a constraint needs a deterministic body', function()
    func('moody', 'function() return true end', {})
    box.schema.func.create('bodiless', {is_deterministic = true})
    return try(space, 'a', {constraint = 'moody'}), try(space, 'b', {constraint = 'bodiless'}), try(space, 'c', {constraint = 'none'}),
        try(space, 'd', {format = {ID, {'x', default_func = 'bodiless'}}})
end)
case3('a function gives a default', function()
    func('seven', 'function() return 7 end', {})
    func('twice', 'function(text) return text .. text end', {})
    func('failing', 'function() error("no", 0) end', {})
    local filled = space('filled', {
        format = {ID, {'a', default_func = 'seven'}, {'b', 'string', default_func = 'twice', default = 'x'}, {'c', default = 3}},
    })
    local bad = space('bad', {format = {ID, {'a', 'string', default_func = 'seven'}, {'b', default_func = 'failing'}}})
    filled:upsert({3}, {})
    return filled:insert({1}), filled:replace({2, box.NULL, 'own'}), filled:get(3), try(bad.insert, bad, {1, box.NULL, 1}),
        try(bad.insert, bad, {1, 'a'}), refusal_to_drop('seven')
end)
