local new = box.error.new

local function fields(failure)
    return {failure.type, failure.base_type, failure.code, failure.message}
end

case('by a code', function()
    return fields(new(box.error.NO_SUCH_SPACE, 'a')), try(box.error, box.error.NO_SUCH_USER, 'u'), try(box.error, box.error.PROC_LUA, 'a'),
        try(box.error, box.error.NO_SUCH_INDEX_ID, 1, 's'), try(box.error, 9999)
end)
case('by a table', function()
    return fields(new({code = 500, reason = 'a'})), fields(new({reason = 'a'})), try(box.error, {code = 42, reason = '%s'})
end)
case('a type of its own', function()
    local failure = new({type = 'Mine', reason = 'a', code = 7})
    return fields(failure), failure.custom_type, fields(new('Mine', '%d items', 2)), fields(new('Mine', 'a'))
end)
case('bad arguments', function()
    return try(new), try(new, 'Mine'), try(box.error, box.error.NO_SUCH_SPACE), try(box.error, 'text'), try(box.error.set, 1)
end)
case('as text', function()
    local failure = new({reason = 'one two'})
    return tostring(failure), failure .. '!', '!' .. failure, failure:match('t%a+'), ('%s'):format(failure), type(failure),
        (pcall(function() return failure .. {} end))
end)
case('last, set and clear', function()
    box.error.clear()
    local failure = new({reason = 'a'})
    return box.error.last(), try(box.error), box.error.set(failure), box.error.last() == failure, try(box.error), box.error.clear(),
        box.error.last()
end)
case('a failed request sets the last error', function()
    local _, failure = pcall(box.space._space.get, box.space._space, 'a')
    return box.error.last() == failure, failure.code == box.error.KEY_PART_TYPE
end)
case('raising again keeps the object', function()
    local failure = new({reason = 'a'})
    return select(2, pcall(failure.raise, failure)) == failure, select(2, pcall(box.error, failure)) == failure,
        select(2, pcall(error, failure)) == failure
end)
case('causes', function()
    local outer, inner = new({reason = 'outer'}), new({reason = 'inner'})
    outer:set_prev(inner)
    return outer.prev == inner, inner.prev, try(inner.set_prev, inner, outer), try(outer.set_prev, outer, 1),
        outer:set_prev(nil), outer.prev
end)
case('its place', function()
    local failure, line = new({}), debug.getinfo(1, 'l').currentline
    return failure.trace[1].line == line, failure.trace[1].file:match('[^/]*$')
end)
case3('unpack', function()
    local all = {new({code = 5, reason = 'a', on = false}):unpack(), new('Mine', 'a'):unpack(), new(box.error.TIMEOUT):unpack()}
    for _, unpacked in ipairs(all) do unpacked.trace = nil end
    return all
end)
case3('a payload', function()
    local inner = new({'inner', level = 1, on = false})
    local outer = new({message = 'outer', prev = inner, id = 2})
    return outer.message, inner.message, outer.id, outer.level, outer.on, outer.missing,
        box.error.is(outer), box.error.is({}), box.error.is()
end)
case3('a missing reason', function() return new({}).message, new({code = box.error.TIMEOUT}).message, new({type = 'Mine'}).message end)
case3('names', function()
    return new(box.error.NO_SUCH_USER, 'u').name, new({}).name, new('Mine', 'a').name, new({type = 'Mine', name = 'OWN'}).name,
        fields(new(box.error.ILLEGAL_PARAMS, 'a'))
end)
case3('it passes through msgpack', function()
    local msgpack = require('msgpack')
    local failure = msgpack.decode(msgpack.encode(new({type = 'Mine', reason = 'a', id = 1, prev = new(box.error.TIMEOUT)})))
    return fields(failure), failure.id, fields(failure.prev)
end)
