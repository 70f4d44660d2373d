-- Runs a random program that `seed` determines.

local fiber = require('fiber')

local ROUNDS, STEPS, KEYS = 30, 100, 40
local ITERATORS = {'EQ', 'REQ', 'GE', 'GT', 'LE', 'LT'}

-- This is the generator of Park and Miller, whose products a double holds exactly.
local state = (seed or 1) * 7919 % 2147483646 + 1
local function random(limit)
    state = state * 48271 % 2147483647
    return state % limit + 1
end

local function pick(list)
    return list[random(#list)]
end

local s, audit = box.schema.space.create('s'), box.schema.space.create('audit')
audit:create_index('id')
local id = s:create_index('id')
local group = s:create_index('group', {parts = {{2, 'unsigned'}, {3, 'string'}}, unique = false})
local code = s:create_index('code', {parts = {{4, 'integer'}}})
local hash = s:create_index('hash', {type = 'hash', parts = {{4, 'integer'}}})

local function any_id() return random(KEYS) end
local function any_code() return random(3 * KEYS) - KEYS end
local function any_name() return pick({'', 'a', 'ab', 'b'}) end

local function any_row()
    return {any_id(), random(5), any_name(), any_code(), random(100)}
end

local function any_operations()
    return {pick({{'+', 5, random(9)}, {'=', 2, random(5)}, {'=', 3, any_name()}, {'-', 4, random(3)}, {'=', 6, 'more'}, {'+', 3, 1}})}
end

local function any_range()
    local range = pick({{id, {any_id()}}, {id, {}}, {group, {random(5)}}, {group, {random(5), any_name()}}, {code, {any_code()}}})
    return range[1], range[2], {iterator = pick(ITERATORS)}
end

local trace

local function text_of(value)
    if type(value) ~= 'table' and not box.tuple.is(value) then
        return tostring(value)
    end
    local items = {}
    for position = 1, #value do items[position] = text_of(value[position]) end
    return '[' .. table.concat(items, ' ') .. ']'
end

local function note(name, ...)
    table.insert(trace, name .. text_of({...}))
end

-- An error is noted by its code, since the releases word it differently.
local function attempt(name, ...)
    local is_done, result = pcall(...)
    note(name, is_done and (result or 'nothing') or 'error ' .. result.code)
end

local WRITES = {
    function() attempt('insert', s.insert, s, any_row()) end,
    function() attempt('replace', s.replace, s, any_row()) end,
    function() attempt('replace', s.replace, s, random(9) == 1 and {any_id(), 'bad', '', 0, 1} or any_row()) end,
    function() attempt('update', s.update, s, any_id(), any_operations()) end,
    function() attempt('update by code', code.update, code, any_code(), any_operations()) end,
    function() attempt('upsert', s.upsert, s, any_row(), {{'+', 5, 1}}) end,
    function() attempt('delete', s.delete, s, any_id()) end,
    function() attempt('delete by hash', hash.delete, hash, any_code()) end,
}

local function write() pick(WRITES)() end

local READS = {
    function() note('get', s:get(any_id()) or 'none', hash:get(any_code()) or 'none') end,
    function() note('ends', group:min(random(5)) or 'none', code:max() or 'none', s:len()) end,
    function()
        local index, key, options = any_range()
        note('count', index:count(key, options))
    end,
    function()
        local index, key, options = any_range()
        options.limit, options.offset = random(4), random(3) - 1
        note('select', index:select(key, options))
    end,
}

local function read() pick(READS)() end

local function scan()
    local index, key, options = any_range()
    for _, tuple in index:pairs(key, options):take(random(8)) do
        note('scan', tuple)
        if random(3) == 1 then
            pick({write, function() attempt('delete the current', s.delete, s, tuple[1]) end})()
        end
    end
end

local function note_ending(name)
    return function(statements)
        for _, old, new, space_id in statements() do
            -- The releases disagree on whether a statement that has changed nothing is listed.
            if old or new then
                note(name, old or 'none', new or 'none', space_id)
            end
        end
    end
end

local function transaction()
    local savepoints = {}
    local function save() table.insert(savepoints, box.savepoint()) end
    local function go_back()
        if #savepoints > 0 then
            savepoints = {unpack(savepoints, 1, random(#savepoints))}
            attempt('go back', box.rollback_to_savepoint, savepoints[#savepoints])
        end
    end
    box.begin()
    box.on_commit(note_ending('committed'))
    for _ = 1, random(8) do
        pick({write, write, write, read, scan, save, go_back})()
    end
    -- It is set last, since the third release also runs it at each rollback to a savepoint.
    box.on_rollback(note_ending('rolled back'))
    attempt('end', pick({box.commit, box.commit, box.rollback}))
end

local TRIGGERS = {
    {'on_replace', function(old, new) note('on_replace', old or 'none', new or 'none') end},
    {'on_replace', function(old, new) audit:upsert({(new or old)[1] % 4, 1}, {{'+', 2, 1}}) end},
    {'on_replace', function(_, new) return new and new[5] % 11 == 0 and box.error({code = 999, reason = 'refused'}) end},
    {'before_replace', function(old, new, _, request)
        -- The releases differ on an insert that gives way to the old row.
        if new and new[5] % 7 == 0 and request ~= 'INSERT' then
            return old
        end
        return new and new[5] % 5 == 0 and new:update({{'+', 5, 1}}) or new
    end},
}

-- At most one trigger of each kind is set, since the releases run several in different orders.
local installed = {}
local function change_trigger()
    local event, trigger = unpack(pick(TRIGGERS))
    if installed[event] then
        s[event](s, nil, installed[event])
    end
    installed[event] = random(3) > 1 and s[event](s, trigger) or nil
end

-- The consumer alone writes and draws numbers, so the order in which the two fibers run does not show.
local function pipeline()
    local channel, rows = fiber.channel(random(3) - 1), {}
    for position = 1, random(5) do rows[position] = any_row() end
    local consumer = fiber.new(function()
        for row in function() return channel:get() or nil end do
            attempt('consume', s.replace, s, row)
        end
    end)
    consumer:set_joinable(true)
    for _, row in ipairs(rows) do channel:put(row) end
    channel:put(false)
    note('joined', consumer:join())
end

local ACTIONS = {write, write, write, read, read, read, scan, transaction, transaction, change_trigger, pipeline}

for round = 1, ROUNDS do
    for step = 1, STEPS do
        case(('%d.%d'):format(round, step), function()
            trace = {}
            pick(ACTIONS)()
            return table.concat(trace, ' ')
        end)
    end
    case('after round ' .. round, function() return s:select(), group:select(), audit:select() end)
end
