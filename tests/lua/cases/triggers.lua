local count = 0

local function fresh()
    count = count + 1
    local space = box.schema.space.create('s' .. count, {format = {{'id', 'unsigned'}}})
    space:create_index('id')
    return space
end

local function write_in_every_way(s)
    s:insert({1, 0})
    s:replace({1, 1})
    s:update(1, {{'+', 2, 1}})
    s:upsert({1, 0}, {{'+', 2, 1}})
    s:upsert({2, 0}, {})
    s:delete(1)
    s:delete(9)
    s:update(9, {})
    s:truncate()
end

for _, event in ipairs({'on_replace', 'before_replace'}) do
    case(event .. ' gets each change', function()
        local s, seen = fresh(), {}
        s[event](s, function(...) table.insert(seen, {...}) end)
        write_in_every_way(s)
        return seen
    end)
    case('an error in ' .. event .. ' undoes the write', function()
        local s = fresh()
        s[event](s, function(_, new) if new[1] == 1 then error('no') else box.error(box.error.NO_SUCH_USER, 'u') end end)
        return (pcall(s.insert, s, {1})), try(s.insert, s, {1}), try(s.insert, s, {2}), s:select()
    end)
end
case3('adding, replacing and removing', function()
    local s, order = fresh(), {}
    local function trigger(name) return function() table.insert(order, name) end end
    local a, b = s:on_replace(trigger('a')), s:on_replace(trigger('b'))
    s:insert({1})
    local listed = s:on_replace()
    s:on_replace(trigger('c'), a)
    s:insert({2})
    s:on_replace(nil, b)
    s:insert({3})
    return order, listed[1] == a, #s:on_replace()
end)
case('bad arguments', function()
    local s = fresh()
    return try(s.on_replace, s, 1), try(s.on_replace, s, nil, print), try(s.on_replace, s, print, 1), try(s.on_replace, print)
end)
case3('the same function twice', function()
    local s = fresh()
    s:on_replace(type)
    s:on_replace(type)
    return #s:on_replace(), #s:on_replace(nil, nil)
end)
case3('named triggers', function()
    local s = fresh()
    s:on_replace(type, nil, 'a')
    s:on_replace({func = rawequal, name = 'a'})
    return s:on_replace()[1] == rawequal, #s:on_replace(), s:on_replace(nil, nil, 'a'), #s:on_replace()
end)
case('before_replace changes, skips and deletes', function()
    local s = fresh()
    s:before_replace(function(old, new)
        local wish = new and new[2]
        if wish == 'change' then return new:update({{'=', 2, 'changed'}}) end
        if wish == 'skip' or not new then return old end
        if wish == 'delete' then return nil end
    end)
    return s:insert({1, 'change'}), s:replace({1, 'skip'}), s:delete(1), s:select(), s:replace({1, 'delete'}), s:select()
end)
case3('bad results of before_replace', function()
    local s, result = fresh(), nil
    s:insert({1})
    s:before_replace(function() return result end)
    local function giving(value) result = value return try(s.replace, s, {1, 'a'}) end
    return giving(1), giving(box.tuple.new({2})), giving(box.tuple.new({'a'})), giving({1, 'table'}), giving(false), s:select()
end)
case3('before_replace and an insert whose key is taken', function()
    local s = fresh()
    s:insert({1})
    s:before_replace(function(old, new) return new[2] == 'old' and old or nil end)
    return s:insert({1, 'old'}), s:insert({1, 'nil'}), s:select()
end)
case('each before_replace gets the last result', function()
    local s = fresh()
    for _, letter in ipairs({'a', 'b'}) do s:before_replace(function(_, new) return new:update({{'!', -1, letter}}) end) end
    return s:insert({1})
end)
case('a trigger writes in the same transaction', function()
    local s, audit = fresh(), fresh()
    s:on_replace(function(_, new) audit:insert({new.id, box.is_in_txn()}) end)
    audit:insert({2})
    return s:insert({1}), try(s.insert, s, {2}), s:select(), audit:select()
end)
case('endless recursion', function()
    local s = fresh()
    s:on_replace(function(_, new) s:insert({new.id + 1}) end)
    return try(s.insert, s, {1}), s:select()
end)
case('a trigger cannot end the transaction', function()
    local s, seen = fresh(), nil
    s:on_replace(function() seen = {try(box.commit), try(box.rollback), try(box.begin)} end)
    return s:insert({1}), seen
end)
case('on_commit from on_replace', function()
    local s, seen = fresh(), {}
    s:on_replace(function(_, new) box.on_commit(function() table.insert(seen, new) end) end)
    s:insert({1})
    return seen
end)
case('run_triggers, and triggers survive an alter', function()
    local s, calls = fresh(), 0
    s:on_replace(function() calls = calls + 1 end)
    s:run_triggers(false)
    s:insert({1})
    s:run_triggers(true)
    s:create_index('other')
    s:rename('renamed')
    s:insert({2})
    return calls
end)
case('a trigger on _space', function()
    local names = {}
    local trigger = box.space._space:on_replace(function(old, new) table.insert(names, (new or old).name) end)
    fresh():drop()
    box.space._space:on_replace(nil, trigger)
    return names
end)
case('removing a trigger gives nothing', function()
    local s = fresh()
    return select('#', s:on_replace(nil, s:on_replace(function() end)))
end)
