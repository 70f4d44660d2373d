local new = box.tuple.new
local people = box.schema.space.create('people', {format = {{'id', 'unsigned'}, {'name', 'string'}, {'more', 'any', is_nullable = true}}})
people:create_index('id')
local ann = people:insert({1, 'ann', {tags = {'a', 'b'}, on = false}, 'extra'})
local five = new({10, 20, 30, 20, 50})

case3('making one', function() return new({1, 'a'}), new({1}, nil), new(1), new({}), new(five), new(), try(new, {a = 1}) end)
case('fields by number', function()
    return five[1], five[5], five[6], five[0], five[-1], #five, new({false})[1], five:bsize()
end)
case('fields by name', function() return ann.id, ann.name, ann.missing, five.name, people:insert({2, 'bob'}).more end)
case('fields by path', function()
    return ann['more.tags[2]'], ann['[3].tags'], ann['more.on'], ann['more.missing'], ann['[2]'], ann['["name"]'], ann['name.x'],
        new({{a = box.NULL}})['[1].a']
end)
case('a field hides a method', function()
    local space = box.schema.space.create('hiding', {format = {{'update', 'unsigned'}}})
    space:create_index('id')
    return space:insert({7}).update, box.tuple.bsize(five), box.tuple.totable(five)
end)
case('it cannot be changed', function() return (pcall(function() five[1] = 1 end)), five end)
case('is', function() return box.tuple.is(five), box.tuple.is({}), box.tuple.is(nil), box.tuple.is(box.NULL), five == nil end)
case('totable', function()
    return five:totable(), five:totable(2), five:totable(2, 3), five:totable(9), five:totable(3, 2), try(five.totable, five, 0),
        new({1, box.NULL}):totable(), try(five.totable)
end)
case('unpack', function() return {five:unpack()}, {five:unpack(4)}, {five:unpack(2, 3)}, {new({}):unpack()} end)
case('slice', function()
    return try(five.slice, five, 1), try(five.slice, five, 1, 3), try(five.slice, five, -2), try(five.slice, five, 0, -1),
        try(five.slice, five, 9), try(five.slice, five, 3, 2), try(five.slice, five, 0, 9), try(five.slice, five)
end)
case('tomap', function()
    return ann:tomap(), ann:tomap({names_only = true}), five:tomap(), people:replace({3, 'cy', box.NULL}):tomap(),
        people:replace({4, 'di'}):tomap({names_only = true}), try(ann.tomap, ann, 1)
end)
case('pairs', function()
    local seen = {}
    for position, field in new({1, box.NULL, 3}):pairs() do table.insert(seen, {position, field}) end
    for position, field in ipairs(new({4})) do table.insert(seen, {position, field}) end
    for position, field in pairs(new({5})) do table.insert(seen, {position, field}) end
    return seen, five:pairs():map(tostring):totable(), {five:next()}, {five:next(1)}, {five:next(5)}
end)
case('find', function() return five:find(20), five:find(2, 20), five:find(7), five:findall(20), five:findall(7) end)
case('transform', function()
    return five:transform(2, 2), five:transform(1, 0, 'a', 'b'), five:transform(-1, 1, false), five:transform(9, 1, 'z'),
        five:transform(2, 99), try(five.transform, five, 0, 1), try(five.transform, five, 1, -1), try(five.transform, five, 1)
end)
case('update', function()
    return five:update({{'+', 1, 1}, {'=', -1, 'z'}, {'!', 2, 'new'}, {'#', 3, 1}}), ann:update({{'=', 'name', 'an'}}).name,
        ann:update({{'=', 'more.tags[1]', 'c'}})[3].tags, five:update({})
end)
case('bad updates', function()
    return try(five.update, five, {{'+', 9, 1}}), try(five.update, five, {{'?', 1, 1}}), try(five.update, five, {'=', 1, 1}),
        try(five.update, five), try(ann.update, ann, {{'+', 'name', 1}}), try(ann.update, ann, {{'=', 'missing', 1}})
end)
case('upsert skips what fails', function() return five:upsert({{'+', 9, 1}, {'+', 1, 1}}) end)
case('nested tables are copies', function()
    ann[3].tags = nil
    return ann[3].tags
end)
case3('a format of its own', function()
    local format = {{'id', 'unsigned'}, {name = 'name', type = 'string'}}
    local tuple = new({1, 'a'}, {format = format})
    return tuple.name, new({1, 'a'}, {format = box.tuple.format.new(format)}):tomap(), box.tuple.format.is(format),
        box.tuple.format.is(box.tuple.format.new(format)), try(new, {1}, {formt = format})
end)
case('a nil field is box.NULL by its number', function()
    return type(box.tuple.new({box.NULL})[1]), type(box.tuple.new({box.NULL})[2])
end)
case('a decoded table can change its shape', function()
    local json, fields = require('json'), box.tuple.new({{1}, {}})
    local array, map = fields[1], json.decode('{}')
    array.name, map[1] = 'kept', 'first'
    return json.decode(json.encode(array)), json.encode(map)
end)
