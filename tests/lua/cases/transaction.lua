local fiber = require('fiber')
local s = box.schema.space.create('s')
s:create_index('id')

local function on_empty(register, name, body)
    register(name, function()
        s:truncate()
        return body()
    end)
end

local function changes(statements)
    local list = {}
    for number, old, new, space_id in statements() do table.insert(list, {number, old, new, space_id == s.id}) end
    return list
end

on_empty(case, 'commit and rollback', function()
    box.begin()
    s:insert({1})
    local is_open = box.is_in_txn()
    box.commit()
    box.begin()
    s:delete(1)
    box.rollback()
    return is_open, box.is_in_txn(), s:select()
end)
on_empty(case, 'calls out of place', function()
    return try(box.commit), try(box.rollback), try(box.savepoint), try(box.on_commit, print), try(box.begin), try(box.begin),
        try(box.atomic, print), box.is_in_txn()
end)
on_empty(case, 'a failed statement leaves the others', function()
    box.begin()
    s:insert({1})
    pcall(s.insert, s, {1})
    s:insert({2})
    box.commit()
    return s:select()
end)
on_empty(case, 'atomic', function()
    return {box.atomic(function(...) s:insert({1}) return ... end, 1, nil, 3)}, try(box.atomic, function() s:insert({2}) error('no') end),
        s:select(), box.is_in_txn()
end)
on_empty(case3, 'a yield aborts it', function()
    box.begin()
    s:insert({1})
    fiber.yield()
    return box.is_in_txn(), try(s.insert, s, {2}), try(box.commit), box.is_in_txn(), s:select()
end)
on_empty(case, 'a yield before the first write', function()
    box.begin()
    fiber.yield()
    return try(s.insert, s, {1}), try(box.commit), s:select()
end)
on_empty(case, 'a fiber that ends rolls back', function()
    fiber.create(function() box.begin() s:insert({1}) end)
    return s:select()
end)
on_empty(case, 'savepoints', function()
    box.begin()
    s:insert({1})
    local first = box.savepoint()
    s:insert({2})
    local second = box.savepoint()
    box.rollback_to_savepoint(first)
    s:insert({3})
    return try(box.rollback_to_savepoint, second), s:select(), try(box.rollback_to_savepoint, first), box.commit(), s:select()
end)
on_empty(case, 'bad savepoints', function()
    local old = box.atomic(box.savepoint)
    return try(box.rollback_to_savepoint, old), box.begin(), try(box.rollback_to_savepoint, old), try(box.rollback_to_savepoint),
        try(box.rollback_to_savepoint, {})
end)
on_empty(case, 'on_commit gets the statements', function()
    local seen
    box.begin()
    s:insert({1})
    box.on_commit(function(statements) seen = changes(statements) end)
    box.on_rollback(function() seen = 'rollback' end)
    s:replace({1, 'a'})
    s:delete(1)
    box.commit()
    return seen
end)
on_empty(case, 'on_rollback', function()
    local seen
    box.begin()
    box.on_rollback(function(statements) seen = changes(statements) end)
    s:insert({1})
    s:insert({2})
    box.rollback()
    return seen
end)
on_empty(case, 'the order of the triggers of the end', function()
    local order = {}
    for event, finish in pairs({on_commit = box.commit, on_rollback = box.rollback}) do
        order[event] = {}
        box.begin()
        s:replace({1})
        for number = 1, 3 do box[event](function() table.insert(order[event], number) end) end
        finish()
    end
    return order
end)
on_empty(case, 'a trigger is removed, or has no statement', function()
    local calls = 0
    local function trigger() calls = calls + 1 end
    box.atomic(function() s:insert({1}) box.on_commit(trigger) box.on_commit(nil, trigger) end)
    box.atomic(box.on_commit, trigger)
    return calls
end)
on_empty(case, 'a savepoint and the triggers after it', function()
    local calls = {}
    box.begin()
    s:insert({1})
    local savepoint = box.savepoint()
    s:insert({2})
    box.on_commit(function(statements) calls.commit = changes(statements) end)
    box.rollback_to_savepoint(savepoint)
    box.commit()
    return calls
end)
on_empty(case, 'others see a write that waits for the log', function()
    fiber.create(s.insert, s, {1})
    return s:get(1)
end)
on_empty(case3, 'options', function()
    return try(box.begin, {timeout = 0}), try(box.begin, {timeout = 'a'}), try(box.begin, {txn_isolation = 'none'}), try(box.begin, 1),
        box.atomic({timeout = 5, txn_isolation = 'read-committed'}, s.insert, s, {1})
end)
on_empty(case3, 'its id', function()
    local first, same = box.atomic(function() return box.txn_id(), box.txn_id() end)
    return box.txn_id(), first == same, box.atomic(box.txn_id) > first
end)
