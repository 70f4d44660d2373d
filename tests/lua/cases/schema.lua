local create = box.schema.space.create

local function parts(index)
    local list = {}
    for position, part in ipairs(index.parts) do list[position] = {part.fieldno, part.type, part.is_nullable, part.path} end
    return list
end

case('a new space', function()
    local s, word = create('first')
    return s.id, s.name, s.engine, s.temporary, s.is_local, s.field_count, s.index, word, box.space[s.id] == s, box.space._space:get(s.id)
end)
case('a name that is taken', function()
    local s, word = create('first', {if_not_exists = true})
    return s == box.space.first, word, try(create, 'first'), try(create, 'other', {id = s.id})
end)
case('bad options of a space', function()
    return try(create), try(create, ''), try(create, 'a', 1), try(create, 'a', {if_not_exist = true}), try(create, 'a', {temporary = 1}),
        try(create, 'a', {engine = 'paper'}), try(create, 'a', {user = 'nobody'})
end)
case('kinds of spaces', function()
    local temporary, own = create('temporary', {temporary = true}), box.schema.create_space('own', {is_local = true, id = 700})
    return temporary.temporary, own.is_local, own.id, box.space._space:get(own.id)[6]
end)
case('the forms of a format', function()
    local s = create('forms')
    s:format({{'a'}, {'b', 'str'}, {name = 'c', type = 'NUMBER'}, {'d', type = 'map', is_nullable = true}, {name = 'e', 'array'}})
    return s:format()
end)
case3('bad formats', function()
    local s = create('bad_formats')
    return try(s.format, s, {{}}), try(s.format, s, {{'a', 1}}), try(s.format, s, {{'a', 'text'}}), try(s.format, s, {{'a'}, {'a'}}),
        try(s.format, s, 'a'), try(s.format, s, {{'a', 'string', collation = 'none such'}}), try(s.format, s, {'a'})
end)
case('a format must fit the rows', function()
    local s = create('fitting')
    s:create_index('id')
    s:insert({1, 'a'})
    return try(s.format, s, {{'id', 'unsigned'}, {'n', 'number'}}), s:format({{'id', 'unsigned'}, {'n', 'string'}}), s:get(1).n,
        try(s.format, s, {{'id', 'string'}}), s:format({}), s:get(1).n
end)
case3('renaming and altering a space', function()
    local s = create('before')
    s:rename('after')
    local renamed = {box.space.before, box.space.after == s, s.name}
    s:alter({name = 'later', field_count = 2, format = {{'a'}}})
    return renamed, s.name, s.field_count, s:format(), select(2, pcall(s.rename, s, 'first')).code,
        try(s.alter, s, {engine = 'vinyl'})
end)
case('the forms of parts', function()
    local s, all = create('parts', {format = {{'a', 'unsigned'}, {'b', 'string'}, {'c', 'map', is_nullable = true}, {'d'}}}), {}
    for position, given in ipairs({
        {1, 'unsigned', 2, 'string'}, {'a', 'b'}, {{'b'}}, {{field = 2, type = 'str'}}, {{5, 'number', is_nullable = true}}, {2},
        {{'c.x', 'string'}}, {'b', 'string'}, {{field = 'a'}, {2}}, {1, 'NUM'}, {{6}},
    }) do
        all[position] = try(function() return parts(s:create_index('i' .. position, {parts = given})) end)
    end
    return all
end)
case3('one part without its braces', function()
    local s = create('braces')
    s:create_index('id')
    return parts(s:create_index('a', {parts = {2, 'string', is_nullable = true}})), try(s.create_index, s, 'b', {parts = {field = 3}})
end)
case('the default parts', function()
    return parts(create('plain'):create_index('id')), parts(create('named', {format = {{'a', 'string'}}}):create_index('id'))
end)
case('the row of an index', function()
    local s = create('rows')
    s:create_index('id')
    s:create_index('b', {parts = {{2, 'string', collation = 'unicode', is_nullable = true}}, unique = false})
    return box.space._index:pairs(s.id):map(function(row) return row:transform(1, 1) end):totable()
end)
case('bad parts', function()
    local s = create('bad_parts')
    local function with(given) return try(s.create_index, s, 'id', {parts = given}) end
    return with({}), with({'missing'}), with({0, 'unsigned'}), with({{1, 'text'}}), with({1, 'map'}), with('a'),
        with({{1, 'unsigned', is_nullable = true}}), with({1, 'unsigned', 1, 'unsigned'}), with({{type = 'string'}})
end)
case('bad options of an index', function()
    local s = create('bad_indexes')
    local function with(options) return try(s.create_index, s, 'id', options) end
    return with({unique = false}), with({type = 'heap'}), with({uniq = true}), with({id = 1}), try(s.create_index, s)
end)
case('an index that exists', function()
    local s = create('twice')
    local index = s:create_index('id')
    return s:create_index('id', {if_not_exists = true}) == index, try(s.create_index, s, 'id')
end)
case('an index is built over the rows', function()
    local s = create('built')
    s:create_index('id')
    s:insert({1, 'a'})
    s:insert({2, 'a'})
    return try(s.create_index, s, 'b', {parts = {2, 'unsigned'}}), (pcall(s.create_index, s, 'b', {parts = {2, 'string'}})), s.index.b,
        s:create_index('b', {parts = {2, 'string'}, unique = false}):select('a')
end)
case('altering and dropping an index', function()
    local s = create('altered')
    local primary, index = s:create_index('id'), s:create_index('b', {parts = {2, 'string'}})
    index:alter({unique = false, parts = {3, 'number'}})
    index:rename('c')
    return s.index.b, s.index.c.unique, parts(s.index.c), try(primary.drop, primary), index:drop(), s.index.c, try(index.select, index)
end)
case('definitions are rolled back', function()
    box.begin()
    create('undone'):create_index('id')
    box.space.undone:insert({1})
    box.space.first:drop()
    box.rollback()
    return box.space.undone, box.space.first.name
end)
case('once', function()
    local calls = {}
    box.once('key', table.insert, calls, 'first')
    box.once('key', table.insert, calls, 'second')
    return calls, box.space._schema:get('oncekey'), try(box.once, 'other'), try(box.once, 'failing', error, 'a', 0),
        box.space._schema:get('oncefailing')
end)
case3('types of spaces', function()
    local s = create('unrecorded', {type = 'temporary'})
    return s.type, s.temporary, s.id, box.space.temporary.type, box.space.first.type, try(create, 'a', {type = 'normal', temporary = true})
end)
