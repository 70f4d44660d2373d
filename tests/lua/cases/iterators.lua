local fiber = require('fiber')

local count = 0

local function filled(size)
    count = count + 1
    local space = box.schema.space.create('s' .. count)
    space:create_index('id')
    space:create_index('group', {parts = {2, 'unsigned'}, unique = false})
    box.atomic(function() for id = 1, size do space:insert({10 * id, id % 2}) end end)
    return space
end

local function first(tuple) return tuple[1] end

-- Gives the ids that a loop sees, while it calls `disturb` with each.
local function scan(disturb, ...)
    local seen = {}
    for _, tuple in ... do
        table.insert(seen, tuple[1])
        disturb(tuple[1])
    end
    return table.concat(seen, ' ')
end

case('keys and directions', function()
    local s = filled(5)
    return scan(type, s:pairs()), scan(type, s:pairs(30, 'LT')), scan(type, s.index.group:pairs(1, {iterator = 'REQ'})),
        scan(type, s:pairs(99)), try(s.pairs, s, 'a')
end)
case('it has the methods of fun', function()
    local s = filled(6)
    return s:pairs():map(first):take(2):totable(), s:pairs():drop(4):totable(), s:pairs():length(), s:pairs():nth(2),
        s:pairs():take_while(function(tuple) return tuple[1] < 30 end):map(first):sum(), require('fun').iter(s:pairs(20)):totable()
end)
case('it is stepped by hand', function()
    local gen, param, state = filled(2):pairs()
    return select(2, gen(param, state)), select(2, gen(param, state)), gen(param, state), gen(param, state)
end)
case('deleting the current row', function()
    local s = filled(5)
    return scan(function(id) s:delete(id) end, s.index.group:pairs()), s:len()
end)
case('deleting the next row', function()
    local s = filled(9)
    return scan(function(id) s:delete(id + 10) end, s:pairs())
end)
case('inserting ahead and behind', function()
    local s = filled(3)
    return scan(function(id) if id % 10 == 0 then s:insert({id + 1, 0}) s:insert({id - 1, 0}) end end, s:pairs())
end)
case('moving a row ahead', function()
    local s = filled(4)
    return scan(function(id) s:update(id, {{'=', 2, 1}}) end, s.index.group:pairs())
end)
case('another fiber writes during a yield', function()
    local s = filled(200)
    local function thin_out() for gone = 120, 1990, 10 do s:delete(gone) end end
    return scan(function(id) return id == 100 and fiber.create(box.atomic, thin_out) end, s:pairs())
end)
case('a rollback in the middle', function()
    local s = filled(3)
    box.begin()
    s:insert({15, 0})
    s:insert({25, 0})
    return scan(function(id) if id == 15 then box.rollback() end end, s:pairs())
end)
case('a write before the first step', function()
    local s = filled(2)
    local iterator, empty = s:pairs(), s:pairs(5)
    s:insert({5, 0})
    return iterator:map(first):totable(), empty:totable()
end)
case('the index is dropped or the space is emptied', function()
    local s = filled(3)
    return scan(function() s.index.group:drop() end, s.index.group:pairs()), scan(function() s:truncate() end, s:pairs())
end)
case('a hash gives every row once', function()
    local s = filled(300)
    local hash = s:create_index('hash', {type = 'hash'})
    return hash:pairs():map(first):sum(), hash:pairs(20):totable()
end)
case3('an offset', function() return scan(type, filled(4):pairs({}, {offset = 2})) end)
