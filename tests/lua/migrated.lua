-- An application that runs unchanged on each node of a replica set while that moves from Tarantool to lycosa.

local fiber = require('fiber')

box.once('schema', function()
    box.schema.space.create('rows', {id = 512}):create_index('primary')
    box.schema.space.create('totals', {id = 513}):create_index('primary', {parts = {1, 'string'}})
end)

local rows, counters = box.space.rows, box.space.totals

local function count(name)
    counters:upsert({name, 1}, {{'+', 2, 1}})
end

-- A replica gets the count with the row.
rows:on_replace(function()
    if box.session.type() ~= 'applier' then
        count('counted')
    end
end)

fiber.create(function()
    while true do
        box.ctl.wait_rw()
        pcall(count, 'beats')
        fiber.sleep(0.5)
    end
end)

rawset(_G, 'add', function(id)
    return rows:insert({id})
end)

rawset(_G, 'totals', function()
    local function value(name) return (counters:get(name) or {name, 0})[2] end
    return {rows = rows:len(), counted = value('counted'), beats = value('beats')}
end)
