local count = 0

local function fresh(options)
    count = count + 1
    local space = box.schema.space.create('s' .. count, options)
    space:create_index('id')
    return space
end

local FORMAT = {{'id', 'unsigned'}, {'name', 'string'}, {'age', 'number', is_nullable = true}}

case('writes give their tuples', function()
    local s = fresh()
    return s:insert({1, 'a'}), s:replace({1, 'b'}), s:put({2}), s:update(1, {{'=', 2, 'c'}}), s:delete(2), s:get(1), s:select()
end)
case('a missing row gives nothing', function()
    local s = fresh()
    return select('#', s:get(1)), select('#', s:delete(1)), select('#', s:update(1, {})), select('#', s:upsert({1}, {})), s:select(2)
end)
case('a duplicate', function()
    local s = fresh()
    s:insert({1, 'a'})
    return try(s.insert, s, {1, 'b'})
end)
case('bad tuples', function()
    local s = fresh({format = FORMAT})
    return try(s.insert, s, {}), try(s.insert, s, {1}), try(s.insert, s, {-1, 'a'}), try(s.insert, s, {1, 'a', 'b'}),
        try(s.insert, s, {id = 1}), try(s.insert, s, 1), try(s.insert, s), (pcall(s.insert, s, {1, print}))
end)
case('bad keys', function()
    local s = fresh()
    return try(s.get, s, 'a'), try(s.get, s), try(s.get, s, {1, 2}), try(s.delete, s), try(s.select, s, 1.5), try(s.get, s, {box.NULL})
end)
case('a dot for a colon', function()
    local s = fresh()
    return try(s.insert, {1}), try(s.get, 1), try(s.select), try(s.len), try(s.drop), try(s.create_index, 'a'), try(s.index.id.select)
end)
case('a key may be a tuple or cdata', function()
    local s = fresh()
    s:insert({1ULL, 2 ^ 60})
    return s:get(box.tuple.new({1})), s:get(1LL), s:replace(box.tuple.new({2})), s:select(box.NULL)
end)
case('the operations of update', function()
    local s = fresh()
    s:insert({1, 10, 6, 'hello'})
    return s:update(1, {{'-', 2, 11}, {'&', 3, 3}, {':', 4, 2, 3, 'ipp'}}), s:update(1, {{'=', 5, {a = 1}}}),
        s:update(1, {{'+', '[5].a', 0.5}}), s:update(1, {{'#', -2, 2}})
end)
case('bad updates', function()
    local s = fresh({format = FORMAT})
    s:insert({1, 'a'})
    return try(s.update, s, 1), try(s.update, s, 1, {'=', 2, 'b'}), try(s.update, s, 1, {{'=', 1, 2}}), try(s.update, s, 1, {{'=', 2, 2}}),
        try(s.update, s, 1, {{'+', 2, 1}}), try(s.update, s, 1, {{'=', 'nmae', 'b'}}), try(s.update, s, 1, 'a')
end)
case('upsert', function()
    local s = fresh()
    for _ = 1, 3 do s:upsert({1, 0}, {{'+', 2, 1}}) end
    return s:get(1), try(s.upsert, s, {1}), try(s.upsert, s, {'a'}, {}), try(s.upsert, s, {1}, {{'+', 5, 1}}), s:get(1)
end)
case('sizes and truncate', function()
    local s = fresh()
    for id = 1, 3 do s:insert({id, 'abc'}) end
    return s:len(), s:count(), s:count(2), s:count(2, {iterator = 'GE'}), tonumber(s:bsize()), s:truncate(), s:len(), tonumber(s:bsize())
end)
case('auto_increment', function()
    local s = fresh()
    return s:auto_increment({'a'}), s:insert({7}), s:auto_increment({})
end)
case3('frommap', function()
    local s = fresh({format = FORMAT})
    return s:frommap({id = 1, name = 'a'}), s:frommap({id = 1, name = 'a', age = 2}).age, s:frommap({name = 'a', id = 1}, {table = true}),
        {s:frommap({nmae = 1})}, try(s.frommap, s, {id = 1}), try(s.frommap, s, {id = 'a', name = 'a'}), try(s.frommap, s)
end)
case('a space without an index', function()
    local s = box.schema.space.create('bare')
    return s:len(), s:count(), tonumber(s:bsize()), s:pairs():totable(), try(s.insert, s, {1}), try(s.select, s), try(s.get, s, 1),
        try(s.truncate, s), s.enabled
end)
case('a space that has been dropped', function()
    local s = fresh()
    s:drop()
    return box.space[s.name], try(s.insert, s, {1}), try(s.select, s), try(s.len, s), try(s.drop, s), try(s.truncate, s)
end)
case('a count of fields', function()
    local s = fresh({field_count = 2})
    return s.field_count, s:insert({1, 2}), try(s.insert, s, {2})
end)
case("methods of the script's", function()
    local s = fresh()
    function box.schema.space_mt.first(space) return space.index[0]:min() end
    s.note = 'kept'
    s:insert({4})
    s:create_index('other')
    return s:first(), s.note
end)
case3('defaults', function()
    local s = fresh({format = {{'id', 'unsigned'}, {'on', 'boolean', default = false}, {'name', 'string', default = 'x'}}})
    return s:insert({1}), s:insert({2, box.NULL, 'y'}), s:format()
end)
